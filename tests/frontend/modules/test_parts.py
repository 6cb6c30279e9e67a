"""Lists, options that name parts, and what upstream's recorded values cannot show."""

import numpy as np
import pytest
from rf_models import Inputs, as_array

import returnn_tf.frontend as rf
from returnn_tf.base import UserError


def names(container):
    return [name for name, _ in container.items()]


def test_lists_number_their_entries_anew():
    a, b, c = (rf.Functional(f) for f in (rf.exp, rf.neg, rf.abs))
    modules = rf.Sequential({"0": a, "middle": b}).append(c)
    assert names(modules) == ["0", "middle", "2"] and modules["middle"] is b and modules[-1] is c
    assert type(modules[1:]) is rf.Sequential and names(modules[1:]) == ["middle", "1"]
    del modules[0]
    modules[1:1] = [a, a]
    assert list(modules) == [b, a, a, c] and names(modules) == ["middle", "1", "2", "3"]


def test_sequential_collects_each_result():
    results = {}
    rf.Sequential(rf.neg, rf.square)(rf.convert_to_tensor(3.0), collected_outputs=results)
    assert {name: float(x.raw_tensor) for name, x in results.items()} == {"0": -3, "1": 9}


def test_parameter_lists_give_paths():
    dim = rf.Dim(2)
    parameters = rf.ParameterList(rf.Parameter([dim])).extend(rf.Parameter([dim]) for _ in range(2))
    assert [path for path, _ in parameters.named_parameters()] == ["0", "1", "2"]


def test_layers_start_with_weights_of_their_own():
    d = Inputs(rf)
    encoder = rf.TransformerEncoder(d.vocab, d.width, num_layers=2, ff=rf.FeedForward(d.width))
    first, second = (layer.ff.linear_ff.weight.raw_tensor for layer in encoder.layers)
    assert not np.allclose(first, second)


@pytest.mark.parametrize("version", [16, 24])
@pytest.mark.parametrize("padding", ["same", "valid"])
def test_subsampling_knows_its_time_dim_in_advance(version, padding):
    d = Inputs(rf)
    with rf.use_config({"behavior_version": version}):
        sizes = {"filter_sizes": [2, 1], "strides": [(2, 1), 1], "pool_sizes": [(2, 2)], "padding": padding}
        front = rf.ConformerConvSubsample(d.features, out_dims=[2, 3], **sizes)
        expected = front.get_out_spatial_dim(d.time)
        result, time = front(d.x, in_spatial_dim=d.time)
    assert time is expected and result.dims_set == {d.batch, time, front.out_dim} and front.downsample_factor == 4
    assert time.get_size_tensor().raw_tensor.tolist() == [2, 1]


def test_mask_padding_hides_the_padding_from_an_old_conformer():
    d = Inputs(rf)

    def encoded(config, padding):
        with rf.use_config(config), rf.get_run_ctx().train_flag_ctx(True):
            return as_array(encoder(d.x.copy_masked(padding), in_spatial_dim=d.time)[0])

    with rf.use_config({"behavior_version": 16}):
        calm = {"dropout": 0.0, "att_dropout": 0.0, "input_dropout": 0.0}
        encoder = rf.ConformerEncoder(d.features, 8, num_layers=1, input_layer=None, conv_kernel_size=3, **calm)
    assert not np.allclose(encoded({"mask_padding": False}, 0.0), encoded({"mask_padding": False}, 9.0), atol=1e-3)
    np.testing.assert_allclose(encoded({}, 0.0), encoded({}, 9.0), atol=1e-6)


def test_zoneout_keeps_or_replaces_each_unit_in_training():
    features, units = rf.Dim(2), rf.Dim(400)
    lstm = rf.ZoneoutLSTM(features, units, zoneout_factor_cell=0.25)
    arguments = {"state": rf.LstmState(h=rf.zeros([units]), c=rf.ones([units])), "spatial_dim": rf.single_step_dim}
    with rf.get_run_ctx().train_flag_ctx(True):
        _, state = lstm(rf.zeros([features]), **arguments)
    # Without input the forget gate halves the cell.
    values, counts = np.unique(state.c.raw_tensor.round(5), return_counts=True)
    assert values.tolist() == [0.5, 1] and 60 < counts[1] < 140


def test_a_subclass_can_use_the_parts_of_attention():
    class Attention(rf.SelfAttentionBase, rf.ISeqFramewiseEncoder):
        def __call__(self, source, *, spatial_dim):
            q, k, v = self.forward_qkv(source)
            k, axis = rf.replace_dim(k, in_dim=spatial_dim)
            return self.attention(q, k, rf.replace_dim(v, in_dim=spatial_dim, out_dim=axis)[0], kv_axis=axis)

    d = Inputs(rf)
    options = {"key_dim_total": d.width, "value_dim_total": d.width, "num_heads": 2}
    own, ready = Attention(d.features, None, **options), rf.SelfAttention(d.features, None, **options)
    own.qkv = ready.qkv
    np.testing.assert_allclose(as_array(own(d.x, spatial_dim=d.time)), as_array(ready(d.x, axis=d.time)), atol=1e-6)


def test_the_types_that_users_check_for():
    d = Inputs(rf)
    attention = rf.CausalSelfAttention(d.width, None, key_dim_total=d.width, value_dim_total=d.width, num_heads=2)
    assert isinstance(attention.default_initial_state(batch_dims=[]), rf.CausalSelfAttentionState)
    assert issubclass(rf.ConformerEncoder, rf.ISeqDownsamplingEncoder) and issubclass(rf.IEncoder, rf.Module)


def decoder(d, **options):
    return rf.TransformerDecoder(d.features, d.vocab, d.width, num_layers=1, **options)


def decode(d, module):
    return module(d.labels, spatial_dim=d.label_time, state=module.default_initial_state(batch_dims=[d.batch]))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda d: rf.Linear(6, d.width), "'in_dim' must be a Dim of fixed size, not 6"),
        (lambda d: rf.Linear(rf.Dim(6), d.width)(d.x), "Dims match by identity"),
        (lambda d: rf.Embedding(d.width, d.width)(d.labels), "labels whose sparse_dim is width=8"),
        (lambda d: rf.Conv2d(d.features, d.width, [3], padding="same"), "2 axes, but 'filter_size' is"),
        (lambda d: rf.Conv1d(d.features, d.width, 3, padding="same", groups=4), "in=6 cannot be divided"),
        (lambda d: rf.ZoneoutLSTM(d.features, d.width, parts_order="iffo"), "not 'iffo'"),
        (lambda d: rf.LSTM(d.features, d.width)(d.x, state=None, spatial_dim=d.time), "default_initial_state"),
        (lambda d: rf.ModuleList(rf.Linear), "holds instances of rf.Module"),
        (lambda d: rf.FeedForward(d.width, activation="relu"), "'activation' is a class, a dict"),
        (lambda d: rf.ConformerConvSubsample(d.features, out_dims=[2], filter_sizes=[3, 3]), "one filter size"),
        (lambda d: decoder(d, logits_with_bias=True), "Set share_embedding=False"),
        (lambda d: decoder(d, layer=rf.Module(), layer_opts={"dropout": 0}), "cannot take the options dropout"),
        (lambda d: decoder(d, layer_opts={}, decoder_layer_opts={}), "both are given"),
        (lambda d: decode(d, decoder(d)), "needs an 'encoder'"),
    ],
)
def test_errors(mistake, message):
    with pytest.raises(UserError, match=message):
        mistake(Inputs(rf))
