"""Attention over sequences in a graph: which ops it takes, and the dropout on its weights."""

import numpy as np
import pytest
from nets import Net, sequences
from rf_models import Inputs

import returnn_tf.frontend as rf
from returnn_tf import native_ops


@pytest.mark.parametrize("shared", [False, True])
def test_dropout_zeroes_weights_and_scales_up_the_rest(shared):
    queries, keys, places, width = rf.Dim(40, name="q"), rf.Dim(50, name="k"), rf.Dim(50, name="v"), rf.Dim(2, name="w")

    def weights(identity):
        options = {"key_dim": width, "axis": keys, "att_dropout": 0.25, "att_dropout_broadcast": shared}
        y = rf.dot_attention(rf.ones([queries, width]), rf.ones([keys, width]), identity, **options)
        return y.copy_transpose([queries, places])

    identity = rf.convert_to_tensor(np.eye(50, dtype="float32"), dims=[keys, places])
    found = rf.compile(weights, identity, train=True)(identity).raw_tensor
    np.testing.assert_allclose(found[found != 0], 1 / 50 / 0.75, rtol=1e-5)
    assert 0.05 < (found == 0).mean() < 0.45
    assert (found == found[0]).all() == shared
    np.testing.assert_allclose(rf.compile(weights, identity)(identity).raw_tensor, 1 / 50, rtol=1e-5)


@pytest.mark.skipif(not native_ops.is_set_up(), reason="the native ops are not built")
@pytest.mark.parametrize(
    "kind",
    [rf.SelfAttention, rf.RelPosSelfAttention, rf.RelPosCausalSelfAttention, rf.RotaryPosCausalSelfAttention, "cross"],
)
def test_a_module_is_one_op(kind):
    d = Inputs(rf)
    sizes = {"key_dim_total": d.width, "value_dim_total": d.width, "num_heads": 2}
    if kind == "cross":
        module = rf.CrossAttention(d.features, d.features, None, **sizes)
    else:
        module = kind(d.features, None, **sizes)

    def attend(x, y):
        result = module(y, module.transform_encoder(x, axis=d.time)) if kind == "cross" else module(x, axis=d.time)
        return result[0] if isinstance(result, tuple) else result

    graph = rf.compile(attend, d.x, d.y, model=module, train=True).graph
    assert [op.type for op in graph.get_operations()].count("ReturnnAttention") == 1
    assert "Softmax" not in {op.type for op in graph.get_operations()}


@pytest.mark.skipif(not native_ops.is_set_up(), reason="the native ops are not built")
def test_a_key_shift_is_the_same_from_its_table_and_from_any_layer():
    def network(key_shift):
        attention = {"class": "self_attention", "num_heads": 2, "total_key_dim": 4, "n_out": 6, "key_shift": key_shift}
        shift = {"class": "relative_positional_encoding", "n_out": 2, "clipping": 2}
        return Net(
            {"shift": shift, "same": {"class": "eval", "from": "shift", "eval": "source(0)"}, "output": attention}
        )

    fused, general = network("shift"), network("same")
    has_op = ["ReturnnAttention" in {op.type for op in net.function.graph.get_operations()} for net in (fused, general)]
    assert has_op == [True, False]
    for found, wanted in zip(fused(sequences()).output, general(sequences()).output, strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-5)


def test_the_shift_that_subclasses_use():
    queries, distances, keys = rf.Dim(3, name="queries"), rf.Dim(5, name="distances"), rf.Dim(3, name="keys")
    by_distance = rf.convert_to_tensor(np.tile(np.arange(-2, 3, dtype="float32"), (3, 1)), dims=[queries, distances])
    shifted = rf.RelPosSelfAttention._rel_shift(by_distance, queries, distances, keys).copy_transpose([queries, keys])
    np.testing.assert_array_equal(shifted.raw_tensor, np.arange(3) - np.arange(3)[:, None])


@pytest.mark.parametrize("is_native", [True, False])
def test_any_further_dims_are_paired_or_broadcast(is_native):
    """Time-major queries with a dim of their own, keys without heads, and values with two feature dims."""
    d, rng = Inputs(rf), np.random.default_rng(0)
    heads, group, size, left, right = (rf.Dim(count, name=f"size{count}") for count in (2, 3, 4, 5, 6))

    def random(*dims):
        return rf.convert_to_tensor(rng.normal(size=[dim.get_dim_value() for dim in dims]).astype("float32"), dims=dims)

    def attend(query, keys, values):
        y = rf.dot_attention(query, keys, values, key_dim=size, axis=d.time)
        return y.copy_masked(0).copy_transpose([d.batch, d.label_time, heads, group, left, right])

    query, keys = random(group, d.label_time, size, d.batch, heads), random(d.batch, size, d.time)
    values = random(left, heads, d.time, d.batch, right)
    with native_ops.twins_only(not is_native):
        found = rf.compile(attend, query, keys, values)(query, keys, values)
    np.testing.assert_allclose(found.raw_tensor, attend(query, keys, values).raw_tensor, atol=1e-5)
