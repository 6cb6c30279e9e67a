"""Spellings and structures of layer dicts that recipes of today use."""

import numpy as np
import pytest
import tensorflow as tf
from nets import EXTERN_DATA, Net, assert_close, sequences

from returnn_tf.base import UserError
from returnn_tf.tensor import Dim, DimKind, batch_dim
from returnn_tf.tensor.marked_dim import ImplicitSparseDim, OptionalDim

BATCH = sequences()
TIME, FEATURES = Dim(None, name="frames"), Dim(4, name="features")
WITH_DIMS = EXTERN_DATA | {"data": {"dims": [batch_dim, TIME, FEATURES]}}
IMAGE = {"class": "split_dims", "from": "data", "axis": "F", "dims": (-1, 1)}
CONV = {"class": "conv", "from": "image", "filter_size": (1, 2), "padding": "valid", "n_out": 5}


@pytest.mark.parametrize(
    ("layer", "axis", "length"),
    [
        (CONV | {"strides": (2, 1)}, "stag:x:conv:s0", 3),
        (CONV | {"strides": (3, 1)}, "stag:conv:s1", 3),
        (CONV, "stag:time", 5),
        ({"class": "pool", "from": "image", "mode": "max", "pool_size": (1, 2)}, "stag:x:conv:s1", 2),
        ({"class": "pad", "from": "conv", "axes": "stag:conv:s1", "padding": (1, 2)}, "stag:conv:conv:s1", 6),
        ({"class": "slice_nd", "from": "data", "size": 2}, "stag:sliced-time:x", 2),
        ({"class": "split_dims", "from": "data", "axis": "T", "dims": (-1, 2)}, "stag:x_split_dims0_rem", 3),
        ({"class": "split_dims", "from": "data", "axis": "T", "dims": (-1, 2)}, "stag:x_split_dims1", 2),
        ({"class": "shift_axis", "from": "data", "axis": "T", "amount": 1, "pad": False}, "stag:x_shift_axis", 4),
        ({"class": "copy", "from": "image"}, "stag:feature", 4),
    ],
)
def test_axes_are_found_by_upstreams_names(layer, axis, length):
    layers = {"image": IMAGE, "conv": CONV, "x": layer, "output": {"class": "length", "from": "x", "axis": axis}}
    assert Net(layers)(BATCH).output[0] == length


def test_a_viterbi_transducer_pairs_each_frame_with_the_labels_before_it():
    def emitted_loss(source, **_):
        return tf.where(source(1, enforce_batch_major=True), source(0, enforce_batch_major=True), 0.0)

    unit = {
        "embedded": {"class": "linear", "from": "base:labels", "n_out": 2, "with_bias": False},
        "padded": {"class": "pad", "from": "embedded", "axes": "T", "padding": (1, 0), "value": 7},
        "shifted": {"class": "shift_axis", "from": "base:emits", "axis": "T", "amount": 1, "pad": True},
        "spread": {"class": "unmask", "from": "padded", "mask": "shifted", "skip_initial": True},
        "context": {"class": "reinterpret_data", "from": "spread", "size_base": "data:frames"},
        "output": {"class": "copy", "from": ["data:source", "context"]},
        "sum": {"class": "reduce", "from": "output", "mode": "sum", "axis": "F"},
        "emitted": {"class": "eval", "from": ["sum", "base:emits"], "eval": emitted_loss, "loss": "as_is"},
    }
    net = Net(
        {
            "emits": {"class": "compare", "from": "data:frames", "kind": "not_equal", "value": 0},
            "labels": {
                "class": "masked_computation",
                "from": "data:frames",
                "mask": "emits",
                "unit": {"class": "copy"},
            },
            "output": {"class": "rec", "from": "data", "target": "frames", "unit": unit},
        }
    )
    result, table, wanted, loss = net(BATCH), net.params["output/rec/embedded/W"], [], 0
    for seq in BATCH:
        context, rows = [7, 7], []
        for features, label in zip(seq["data"], seq["frames"], strict=True):
            rows.append([*features, *context])
            context, loss = (table[label], loss + sum(rows[-1])) if label else (context, loss)
        wanted.append(np.array(rows))
    assert_close(result.output, wanted)
    assert result.losses["output/emitted"]["score"] == pytest.approx(loss, rel=1e-4)


@pytest.mark.parametrize("moves_out", [True, False])
def test_a_layer_in_a_loop_may_name_the_loops_dim(moves_out):
    unit = {"output": {"class": "cumsum", "from": "data:source", "axis": TIME}}
    loop = {"class": "rec", "from": "data", "unit": unit, "optimize_move_layers_out": moves_out}
    assert_close(Net({"output": loop}, extern_data=WITH_DIMS)(BATCH).output, [s["data"].cumsum(0) for s in BATCH])


@pytest.mark.parametrize(("key", "wanted"), [("*", [1, 1, 2, 2]), ("c", [1, 1]), ("h", [2, 2])])
def test_the_state_before_the_first_step_is_the_initial_state(key, wanted):
    cell = {"class": "rnn_cell", "unit": "standardlstm", "from": ["data:source", "output"], "n_out": 2}
    unit = {
        "output": {"class": "get_last_hidden_state", "from": "prev:cell", "key": key, "n_out": len(wanted)},
        "cell": cell | {"initial_state": {"c": 1.0, "h": 2.0}},
    }
    assert Net({"output": {"class": "rec", "from": "data", "unit": unit}})(BATCH).output[0][0].tolist() == wanted


def test_a_target_may_be_written_as_a_layer():
    def losses(outer, inner):
        unit = {"output": {"class": "softmax", "from": "data:source", "loss": "ce", "target": inner}}
        return Net({"output": {"class": "rec", "from": "data", "target": outer, "unit": unit}})(BATCH).losses

    assert losses("data:frames", "frames") == losses("data:frames", "data:frames") == losses("frames", "frames")


@pytest.mark.parametrize("dtype", ["int8", "uint8", "uint16"])
def test_labels_of_narrow_types(dtype):
    layers = {
        "embedded": {"class": "linear", "from": "data:frames", "n_out": 2},
        "output": {"class": "softmax", "from": "embedded", "loss": "ce", "target": "frames"},
    }
    narrow = EXTERN_DATA | {"frames": {"dim": 3, "sparse": True, "dtype": dtype}}
    assert Net(layers, extern_data=narrow)(BATCH).losses == Net(layers)(BATCH).losses


def test_a_safe_embedding_has_zeros_beyond_its_table():
    layers = {
        "labels": {"class": "reinterpret_data", "from": "data:frames", "set_sparse_dim": 2},
        "output": {"class": "linear", "from": "labels", "n_out": 2, "with_bias": False, "safe_embedding": True},
    }
    net = Net(layers)
    table = np.vstack([net.params["output/W"], [0, 0]])
    assert_close(net(BATCH).output, [table[seq["frames"]] for seq in BATCH])


def test_data_without_a_batch_axis_is_the_same_for_all_sequences():
    layers = {"output": {"class": "combine", "kind": "mul", "from": ["data", "data:gain"]}}
    net = Net(layers, extern_data=WITH_DIMS | {"gain": {"dims": [FEATURES]}})
    assert net.network["data:gain"].dims == (FEATURES,)
    assert_close(net([seq | {"gain": np.arange(4)} for seq in BATCH]).output, [s["data"] * range(4) for s in BATCH])
    with pytest.raises(tf.errors.InvalidArgumentError, match="differ between sequences"):
        net([seq | {"gain": seq["data"][0]} for seq in BATCH])


def test_code_may_sum_over_the_batch():
    out_type = {"shape": (), "batch_dim_axis": None, "time_dim_axis": None}
    net = Net({"output": {"class": "eval", "from": "data", "eval": "tf.reduce_sum(source(0))", "out_type": out_type}})
    assert net.network["output"].dims == ()
    assert net(BATCH).output[0] == pytest.approx(sum(seq["data"].sum() for seq in BATCH), rel=1e-4)


def test_a_time_axis_of_fixed_size_stays_the_time_axis():
    block = Dim(5, name="block", kind=DimKind.SPATIAL)
    layers = {
        "mixed": {"class": "self_attention", "from": "data", "num_heads": 1, "total_key_dim": 2, "n_out": 2},
        "output": {"class": "reduce", "from": "mixed", "mode": "sum", "axis": "T"},
    }
    extern_data = {"data": {"dims": [batch_dim, block, FEATURES], "time_dim_axis": 1}}
    result = Net(layers, outputs=["mixed", "output"], extern_data=extern_data)(BATCH[:1])
    assert_close(result.output, [result.outputs["mixed"][0].sum(0)])


def test_marked_dims_in_out_shape_need_not_be_axes():
    def build(*out_shape):
        Net({"output": {"class": "copy", "from": "data", "out_shape": set(out_shape)}}, extern_data=WITH_DIMS)

    build(batch_dim, TIME, OptionalDim(FEATURES), ImplicitSparseDim(Dim(3)))
    with pytest.raises(UserError, match="'out_shape' is"):
        build(batch_dim, TIME, ImplicitSparseDim(Dim(4)))


def test_a_variable_that_is_not_saved_is_a_constant():
    variable = {"class": "variable", "shape": (2,), "init": 3, "saveable": False}
    net = Net({"output": variable | {"trainable": False}})
    assert net(BATCH).output[0].tolist() == [3, 3] and not net.params
    with pytest.raises(UserError, match="would be lost"):
        Net({"output": variable})


def test_a_layer_works_out_the_size_of_a_dim_that_the_config_leaves_open():
    bands, channels = Dim(None, name="bands"), Dim(5, name="channels")
    layers = {
        "image": IMAGE,
        "conv": CONV | {"out_spatial_dims": [TIME, bands], "out_dim": channels},
        "flat": {"class": "merge_dims", "from": "conv", "axes": [bands, channels], "out_dim": bands * channels},
        "output": {"class": "linear", "from": "flat", "n_out": 2},
    }
    assert Net(layers, extern_data=WITH_DIMS).params["output/W"].shape == (15, 2)


def test_an_end_without_a_batch_axis_gives_a_result_without_one():
    unit = {
        "one": {"class": "constant", "value": 1},
        "output": {"class": "combine", "kind": "add", "from": ["one", "prev:output"], "initial_output": 0},
        "end": {"class": "compare", "from": "output", "kind": "greater_equal", "value": 3},
    }
    net = Net({"output": {"class": "rec", "from": [], "max_seq_len": 9, "include_eos": True, "unit": unit}})
    assert batch_dim not in net.network["output"].dims
    assert net(BATCH).output[0].tolist() == [1, 2, 3]
