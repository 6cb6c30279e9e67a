"""A model that looks ahead is refused, with the place where it does."""

import pytest
import tensorflow as tf
from stream_models import AUDIO, BANDS, RATE, TIME, VOCAB, of_layers, of_module, stepper_of

import returnn_tf.frontend as rf
from returnn_tf import UserError
from returnn_tf.datasets.audio import ExtractAudioFeatures
from returnn_tf.network.spec import LAYERS, LayerSpec
from returnn_tf.streaming.features import CausalFeatures

CONV = {"class": "conv", "filter_size": [3], "n_out": 4}
ROWS = rf.Dim(100, name="rows")


@pytest.mark.parametrize(
    ("layer", "cause"),
    [
        ({"class": "rec", "unit": "nativelstm2", "n_out": 4, "direction": -1}, "runs backwards"),
        ({"class": "self_attention", "n_out": 4, "num_heads": 1, "total_key_dim": 4}, "sees all later frames"),
        ({"class": "norm", "axes": "T"}, "looks at the whole recording"),
        ({"class": "reduce", "mode": "mean", "axis": "T"}, "looks at the whole recording"),
        ({"class": "slice", "axis": "T", "slice_step": -1}, "looks at the whole recording"),
        (CONV | {"padding": "same", "strides": 2}, "padding depends on the length"),
        ({"class": "copy", "batch_norm": {"force_sample": True}}, "statistics of the whole recording"),
        ({"class": "eval", "eval": lambda source, **_: source(0) - tf.reduce_max(source(0), 1, True)}, "the op Max"),
        ({"class": "activation", "activation": "l2_normalize"}, "the op Sum"),
        ({"class": "resize", "axis": "F", "factor": 1}, "not known how far the class 'resize' looks ahead"),
        ({"class": "dropout"}, "not known how far the class 'dropout' looks ahead"),  # a user's own of this name
    ],
)
def test_layers(layer, cause, monkeypatch):
    monkeypatch.setitem(LAYERS._entries, "dropout", ("dropout", LayerSpec("dropout", lambda ctx, x: x)))
    network = {"culprit": layer | {"from": "data"}}
    network["encoder"] = {"class": "combine", "kind": "add", "from": ["data", "culprit"]}
    network["encoder"] |= {"from": ["culprit"]} if "strides" in layer else {}
    with pytest.raises(UserError, match=rf"(?s)layer 'culprit'.*{cause}.*cannot stream"):
        stepper_of(of_layers(network))


class Outer(rf.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.logits = function, rf.Linear(BANDS, VOCAB + 1)
        self.blocks = rf.ModuleList(
            [rf.SelfAttention(BANDS, BANDS, key_dim_total=BANDS, value_dim_total=BANDS, num_heads=1)]
        )

    def __call__(self, x):
        self.logits(self.function(self, x)).mark_as_default_output()


def positions():
    return rf.range_over_dim(TIME)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda m, x: m.blocks[0](x, axis=TIME), r"module 'blocks.0' \(SelfAttention\).*all later frames"),
        (lambda m, x: x - rf.reduce_mean(x, axis=TIME), "whole recording"),
        (lambda m, x: x / rf.cast(TIME.get_size_tensor(), "float32"), "needs the length"),
        (lambda m, x: rf.where(positions() + 1 < TIME.get_dim_value_tensor(), x, 0.0), "needs the length"),
        (lambda m, x: x * rf.cumsum(rf.ones([TIME]), spatial_dim=TIME), "needs the length"),
        (lambda m, x: rf.reverse_sequence(x, axis=TIME), "no windows of a fixed size"),
        (lambda m, x: rf.top_k(x, axis=TIME, k_dim=TIME)[0], "whole recording"),
        (lambda m, x: x + rf.slice(rf.range_over_dim(ROWS, dtype="float32"), axis=ROWS, size=TIME)[0], "fits values"),
        (lambda m, x: rf.gather(x, indices=positions() * 2, axis=TIME, clip_to_valid=True), "moves frames"),
    ],
)
def test_modules(function, cause):
    with pytest.raises(UserError, match=rf"(?s){cause}.*cannot stream") as error:
        stepper_of(of_module(lambda: Outer(function), Outer.__call__))
    assert f"test_refusals.py', line {function.__code__.co_firstlineno}" in str(error.value)


def test_the_last_state_of_an_lstm():
    network = {
        "lstm": {"class": "rec", "unit": "nativelstm2", "from": "data", "n_out": 2},
        "last": {"class": "get_last_hidden_state", "from": "lstm"},
        "encoder": {"class": "combine", "kind": "add", "from": ["data", "last"]},
    }
    with pytest.raises(UserError, match=r"(?s)layer 'last'.*known only when the recording has ended"):
        stepper_of(of_layers(network))


def test_an_attention_decoder():
    choice = {"class": "choice", "from": "probs", "target": "classes", "beam_size": 2}
    unit = {"probs": {"class": "softmax", "from": "base:mean", "target": "classes"}, "output": choice}
    network = {
        "mean": {"class": "reduce", "from": "data", "mode": "mean", "axis": "T"},
        "output": {"class": "rec", "from": [], "unit": unit, "target": "classes", "max_seq_len": 3},
    }
    with pytest.raises(UserError, match=r"(?s)layer 'output/output'.*whole recording for each label"):
        stepper_of(of_layers(network))


@pytest.mark.parametrize(
    "option", [{"peak_normalization": True}, {"features": "mfcc"}, {"norm_mean": "per_seq"}, {"pre_process": abs}]
)
def test_features(option):
    with pytest.raises(UserError, match=rf"(?s)audio option '{next(iter(option))}'.*cannot stream"):
        CausalFeatures(ExtractAudioFeatures(**AUDIO | option), RATE)
