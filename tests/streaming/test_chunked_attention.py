"""Chunked attention, against full attention on just the frames that a chunk may see."""

import numpy as np
import pytest

import returnn_tf
import returnn_tf.frontend as rf
from returnn_tf import UserError

WIDTH = rf.Dim(8, name="width")
SIZES = {"key_dim_total": WIDTH, "value_dim_total": WIDTH, "num_heads": 2}
FRAMES = np.random.default_rng(0).normal(size=(11, 8)).astype("float32")


def chunk_by_chunk(full_attention, size, left):
    parts = []
    for start in range(0, len(FRAMES), size):
        first = 0 if left is None else max(start - left, 0)
        parts.append(full_attention(FRAMES[first : start + size])[start - first :])
    return np.concatenate(parts)


def applied(module, frames, compiled=False):
    time = rf.Dim(len(frames), name="time")
    x = rf.convert_to_tensor(frames, dims=[time, WIDTH])

    def call(x):
        return module(x, axis=time).copy_transpose([time, WIDTH])

    return (rf.compile(call, x, model=module) if compiled else call)(x).raw_tensor


@pytest.mark.parametrize(
    ("kind", "size", "left"),
    [(rf.SelfAttention, 4, None), (rf.RelPosSelfAttention, 3, 4), (rf.RotaryPosSelfAttention, 1, 2)],
)
def test_modules(kind, size, left):
    full, chunked = kind(WIDTH, WIDTH, **SIZES), kind(WIDTH, WIDTH, **SIZES, chunk_size=size, left_context=left)
    for ours, theirs in zip(chunked.parameters(), full.parameters(), strict=True):
        ours.initial = theirs.raw_tensor
    expected = chunk_by_chunk(lambda frames: applied(full, frames), size, left)
    np.testing.assert_allclose(applied(chunked, FRAMES), expected, atol=1e-5)
    np.testing.assert_allclose(applied(chunked, FRAMES, compiled=True), expected, atol=1e-5)


def test_the_layer():
    layer = {"class": "self_attention", "from": "data", "n_out": 8, "num_heads": 2, "total_key_dim": 8}
    layer |= {"key_shift": "distances", "name_scope": "shared"}
    network = {
        "distances": {"class": "relative_positional_encoding", "from": "data", "n_out": 4, "clipping": 3},
        "full": layer,
        "output": layer | {"chunk_size": 3, "left_context": 2},
    }
    model = returnn_tf.load({"extern_data": {"data": {"dim": 8}}, "network": network, "allow_random_model_init": True})
    expected = chunk_by_chunk(lambda frames: model.forward("full", data=[frames])[0], 3, 2)
    whole, short = model.forward(data=[FRAMES, FRAMES[:3]])
    np.testing.assert_allclose(whole, expected, atol=1e-5)
    np.testing.assert_allclose(short, expected[:3], atol=1e-5)


def test_a_causal_convolution_has_all_its_zeros_on_the_left():
    time, taps, one, out = rf.Dim(4, name="time"), rf.Dim(2, name="taps"), rf.Dim(1, name="in"), rf.Dim(1, name="out")
    x = rf.convert_to_tensor(np.float32([[1], [2], [4], [8]]), dims=[time, one])
    weights = {"filter": rf.ones([out, one, taps]), "filter_size": [taps], "in_dim": one, "out_dim": out}
    y, [dim] = rf.conv(x, in_spatial_dims=[time], padding="causal", dilation_rate=2, **weights)
    assert dim is time and y.raw_tensor.ravel().tolist() == [1, 2, 5, 10]


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (rf.SelfAttention, {"left_context": 4}, "'left_context' needs a 'chunk_size'"),
        (rf.SelfAttention, {"chunk_size": 0}, "'chunk_size' is a number of frames from 1 up, not 0"),
        (rf.RelPosCausalSelfAttention, {"chunk_size": 2}, "RelPosCausalSelfAttention does not implement 'chunk_size'"),
    ],
)
def test_bad_options(kind, options, message):
    with pytest.raises(UserError, match=message):
        kind(WIDTH, WIDTH, **SIZES, **options)
