"""A stream gives what the whole recording does, wherever it is cut."""

import numpy as np
import pytest
from stream_models import (
    AUDIO,
    BANDS,
    RATE,
    TIME,
    VOCAB,
    WIDTH,
    joined,
    of_layers,
    of_module,
    pieces_of,
    run,
    sound,
    stepper_of,
    unoptimized,  # noqa: F401
)

import returnn_tf.frontend as rf
from returnn_tf.datasets.audio import ExtractAudioFeatures
from returnn_tf.streaming.features import CausalFeatures


def chain(**layers):
    """Each reads the one before, unless it says otherwise."""
    names = ["data", *layers]
    return {name: {"from": source} | layers[name] for source, name in zip(names, layers, strict=False)}


def conv(size, padding, **options):
    return {"class": "conv", "filter_size": [size], "padding": padding, "n_out": 4, "activation": "tanh", **options}


ATTENTION = {"class": "self_attention", "n_out": 4, "num_heads": 2, "total_key_dim": 4}
LAYERS = chain(
    spectrum={"class": "stft", "frame_size": 6, "frame_shift": 2},
    size={"class": "activation", "activation": "abs"},
    level={"class": "eval", "eval": lambda source, **_: source(0) / (1 + source(0) ** 2)},
    padded={"class": "pad", "axes": "T", "padding": (2, 1), "value": 0.5},
    valid=conv(3, "valid", strides=2),
    same=conv(4, "same", dilation_rate=2, batch_norm=True),
    late={"class": "shift_axis", "from": "valid", "axis": "T", "amount": 2},
    both={"class": "combine", "kind": "add", "from": ["valid", "same", "late"]},
    pool={"class": "pool", "mode": "max", "pool_size": [3], "strides": 1, "padding": "same"},
    lstm={"class": "rec", "unit": "nativelstm2", "n_out": 4, "initial_state": {"c": 0.5, "h": "ones"}},
    placed={"class": "positional_encoding", "add_to_input": True},
    distances={"class": "relative_positional_encoding", "n_out": 2, "clipping": 3},
    chunks=ATTENTION | {"from": "placed", "chunk_size": 3, "left_context": 4, "key_shift": "distances"},
    pairs={"class": "split_dims", "from": ["placed", "chunks"], "axis": "T", "dims": (-1, 2)},
    stacked={"class": "merge_dims", "axes": ["dim:2", "F"]},
    cut={"class": "slice", "axis": "T", "slice_start": 1},
    gru={"class": "rec", "unit": "gru", "n_out": 4},
    window={"class": "window", "window_size": 3},
    encoder={"class": "reduce", "mode": "mean", "axis": "dim:3"},
)


class Modules(rf.Module):
    def __init__(self):
        super().__init__()
        heads = {"key_dim_total": WIDTH, "value_dim_total": WIDTH, "num_heads": 2}
        self.conv = rf.Conv1d(BANDS, WIDTH, 3, padding="valid")
        self.strided = rf.Conv1d(WIDTH, WIDTH, 5, padding="same", strides=2)
        self.rotary = rf.RotaryPosSelfAttention(WIDTH, WIDTH, **heads, chunk_size=2, left_context=3)
        self.learned = rf.RelPosSelfAttention(
            WIDTH, WIDTH, **heads, chunk_size=1, left_context=2, learnable_pos_emb=True
        )
        self.lstm, self.logits = rf.LSTM(WIDTH, WIDTH), rf.Linear(WIDTH, VOCAB + 1)

    def __call__(self, samples):
        sizes = {"sampling_rate": 1000, "window_len": 0.012, "step_len": 0.003}
        x, time = rf.audio.log_mel_filterbank_from_raw(samples, in_spatial_dim=TIME, out_dim=BANDS, **sizes)
        x, [padded] = rf.pad(rf.tanh(x / 4), axes=[time], padding=[(2, 0)], value=0.25)
        x, _ = self.conv(x, in_spatial_dim=padded, out_spatial_dim=time)
        x, time = self.strided(
            x + rf.sinusoidal_positional_encoding(spatial_dim=time, feat_dim=WIDTH), in_spatial_dim=time
        )
        x = x + self.rotary(x, axis=time) + rf.shift_left(x, axis=time, pad_value=1.0, amount=3)
        x = x + self.learned(x, axis=time)
        x, _ = self.lstm(x, state=self.lstm.default_initial_state(batch_dims=[rf.batch_dim]), spatial_dim=time)
        x, time = rf.window(x, spatial_dim=time, window_dim=(three := rf.Dim(3)))
        x, time = rf.slice(x, axis=time, start=1, step=2)
        rf.log_softmax(self.logits(rf.reduce_max(x, axis=three)) * 4, axis=VOCAB + 1).mark_as_default_output()


def assert_streams(stepper, wholes, expected, largest):
    rng = np.random.default_rng(0)
    for whole, log_probs in zip(wholes, expected, strict=True):
        for pieces in [whole], pieces_of(whole, rng, largest):
            found = joined(run(stepper, pieces), "log_probs")
            assert found.shape == log_probs.shape
            np.testing.assert_allclose(found, log_probs, atol=3e-4)


def assert_bounded(stepper, piece, delay):
    """After the start, each piece brings as many frames, and the state stops growing."""
    steps = run(stepper, [piece] * (delay + 4))[delay:-1]
    assert len({(len(step["log_probs"]), step["state"]) for step in steps}) == 1 and len(steps[0]["log_probs"])


def test_layers():
    model, wholes = of_layers(LAYERS, size=1), [sound(length, length)[:, None] * 3 for length in (3, 30, 133)]
    stepper = stepper_of(model)
    assert_streams(stepper, wholes, [np.log(each) for each in model.forward(data=wholes)], 30)
    assert_bounded(stepper, sound(48)[:, None], 3)


def test_modules():
    model, wholes = (
        of_module(Modules, Modules.__call__, dims=()),
        [sound(length, length) for length in (5, 12, 170)],
    )
    stepper = stepper_of(model)
    assert_streams(stepper, wholes, model.forward(data=wholes), 40)
    assert_bounded(stepper, sound(48), 3)


def test_a_causal_model_gives_each_frame_at_once():
    network = chain(
        padded={"class": "pad", "axes": "T", "padding": (2, 0)},
        conv=conv(3, "valid"),
        total={"class": "cumsum"},
        encoder=ATTENTION | {"attention_left_only": True},
    )
    model, whole = of_layers(network), np.random.default_rng(0).normal(size=(9, 4)).astype("float32")
    steps = run(stepper_of(model), [*whole[:, None], whole[:0]])
    assert [len(step["log_probs"]) for step in steps] == [1] * 9 + [0]
    np.testing.assert_allclose(np.exp(joined(steps, "log_probs")), model.forward(data=[whole])[0], atol=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"with_delta": 1, "join_frames": 2, "preemphasis": 0.9},
        {"feature_options": {"center": False}, "step_len": 0.01},
    ],
)
def test_features_of_a_dataset(options):
    extractor = ExtractAudioFeatures(**AUDIO | options)
    model = of_layers({"encoder": {"class": "copy", "from": "data"}}, extractor.get_feature_dimension())
    wholes = [sound(length, length) for length in (270, 703, 736)]
    expected = model.forward(data=[extractor.get_audio_features(each, RATE) for each in wholes])
    assert_streams(stepper_of(model, CausalFeatures(extractor, RATE)), wholes, map(np.log, expected), 200)


@pytest.mark.parametrize("beam_size", [1, 4])
def test_the_search_of_ctc(beam_size):
    model, rng = (
        of_layers({"encoder": {"class": "copy", "from": "data"}}, beam_size=beam_size),
        np.random.default_rng(1),
    )
    stepper, wholes = stepper_of(model, searches=True), [np.float32(rng.normal(size=(n, 4))) for n in (1, 9, 60)]
    for whole, (best, *_) in zip(wholes, model.search(data=wholes), strict=True):
        steps = run(stepper, pieces := pieces_of(whole, rng, 5))
        assert joined(steps, "labels").tolist() == best.labels
        assert steps[-1]["score"] == pytest.approx(best.score, abs=1e-4)
    half = len(pieces) // 2
    [[so_far, *_]] = model.search(data=[np.concatenate(pieces[:half])])
    settled = joined(steps[:half], "labels").tolist()
    assert settled and settled + steps[half - 1]["tentative_labels"].tolist() == so_far.labels
