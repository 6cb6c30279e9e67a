"""By default a sequence gets in a batch what it gets alone, where there is no padding to mask, at any version."""

import numpy as np
import pytest
import tensorflow as tf

import returnn_tf.frontend as rf
from returnn_tf.base import UserError

FEATURES, SIX, PAIR = rf.Dim(4, name="features"), rf.Dim(6, name="six"), rf.Dim(2, name="pair")
SEQUENCES = [np.random.default_rng(n).normal(size=(n, 4)).astype("float32") for n in (7, 4, 2, 5)]


def batched(sequences):
    lengths = np.int32([len(each) for each in sequences])
    values = np.full((len(sequences), max(lengths), 4), 30, "float32")
    for row, each in zip(values, sequences, strict=True):
        row[: len(each)] = each
    batch = rf.batch_dim
    batch.dyn_size_ext = rf.convert_to_tensor(np.int32(len(sequences)), dims=[])
    time = rf.Dim(rf.convert_to_tensor(lengths, dims=[batch]), name="time")
    return rf.convert_to_tensor(values, dims=[batch, time, FEATURES]), time


def unbatched(y, time):
    rest = sorted(y.remaining_dims([rf.batch_dim, time]), key=lambda dim: dim.size)
    values = y.copy_transpose([rf.batch_dim, time, *rest]).raw_tensor
    lengths = np.broadcast_to(time.get_size_tensor().raw_tensor, len(values))
    return [row[:length] for row, length in zip(values, lengths, strict=True)]


def convolution(size, stride):
    taps, out = rf.Dim(size, name="taps"), rf.Dim(3, name="out")
    weights = np.random.default_rng(0).normal(size=(size, 4, 3)).astype("float32")
    options = {"in_dim": FEATURES, "out_dim": out, "filter_size": [taps], "padding": "same", "strides": stride}

    def call(x, time):
        kernel = rf.convert_to_tensor(weights, dims=[taps, FEATURES, out])
        y, [dim] = rf.conv(x, in_spatial_dims=[time], filter=kernel, **options)
        return y, dim

    return call, lambda x: tf.nn.conv1d(x[None], weights, stride, "SAME")[0]


def pooling(mode, size, stride):
    def call(x, time):
        return rf.pool1d(x, mode=mode, pool_size=size, strides=stride, padding="same", in_spatial_dim=time)

    return call, lambda x: getattr(tf.nn, f"{mode}_pool1d")(x[None], size, stride, "SAME")[0]


def pairs(x, time):
    half = time.ceildiv(2)
    return rf.split_dims(x, axis=time, dims=[half, PAIR]), half


def halves(x, time):
    half = rf.Dim(None, name="half")
    return rf.split_dims(x, axis=time, dims=[PAIR, half]), half


def zeros_after(x, count):
    return np.pad(x, [(0, count), (0, 0)])


CASES = {
    **{f"conv {size} by {stride}": convolution(size, stride) for size, stride in [(3, 1), (3, 2), (5, 3)]},
    **{f"{mode} pool by {stride}": pooling(mode, 3, stride) for mode in ("max", "avg") for stride in (1, 2)},
    "a longer dim": (
        lambda x, time: (rf.replace_dim_v2(x, in_dim=time, out_dim=time + 2), time + 2),
        lambda x: zeros_after(x, 2),
    ),
    "a fixed dim": (
        lambda x, time: (rf.replace_dim_v2(x, in_dim=time, out_dim=SIX), SIX),
        lambda x: zeros_after(x, 6)[:6],
    ),
    "a slice past the end": (
        lambda x, time: rf.slice(x, axis=time, start=1, size=SIX),
        lambda x: zeros_after(x, 7)[1:7],
    ),
    "a split with a rest": (pairs, lambda x: zeros_after(x, len(x) % 2).reshape(-1, 2, 4)),
    "a split with the rest inside": (halves, lambda x: zeros_after(x, len(x) % 2).reshape(2, -1, 4).swapaxes(0, 1)),
    "positions past the end": (
        lambda x, time: (rf.gather(x, indices=rf.range_over_dim(SIX) * 2, axis=time), SIX),
        lambda x: zeros_after(x, 12)[:12:2],
    ),
    "a window": (
        lambda x, time: rf.window(x, spatial_dim=time, window_dim=PAIR),
        lambda x: np.stack([x, zeros_after(x, 1)[1:]], 1),
    ),
    "batch norm without running statistics": (
        lambda x, time: (rf.BatchNorm(FEATURES, affine=False, track_running_stats=False)(x), time),
        lambda x: (x - x.mean(0)) / np.sqrt(x.var(0) + 1e-3),
    ),
}


@pytest.mark.parametrize(("function", "reference"), CASES.values(), ids=CASES)
def test_an_old_version_gives_each_sequence_its_own_result(function, reference):
    rf.init_forward_step_run_ctx()
    with rf.use_config({"behavior_version": 16}):
        arguments = batched(SEQUENCES)
        for results in function(*arguments), rf.compile(function, *arguments)(*arguments):
            for found, sequence in zip(unbatched(*results), SEQUENCES, strict=True):
                np.testing.assert_allclose(found, reference(sequence), atol=1e-5)
    rf.reset_run_ctx()


def test_a_call_that_turns_its_mask_off_is_obeyed_by_both_back_ends():
    def total(x, time):
        return rf.reduce_sum(x, axis=[time, FEATURES], use_mask=False)

    x, time = batched(SEQUENCES)
    for y in total(x, time), rf.compile(total, x, time)(x, time):
        np.testing.assert_allclose(y.raw_tensor, x.raw_tensor.sum((1, 2)), rtol=1e-5)


@pytest.mark.parametrize(
    "read",
    [bool, int, float, np.all, np.asarray, lambda raw: raw == 0, lambda raw: raw != 0, lambda raw: 0 < raw],  # noqa: SIM300
    ids=["bool", "int", "float", "all", "asarray", "==", "!=", "<"],
)
def test_python_cannot_read_a_value_of_a_graph(read):
    x, _ = batched(SEQUENCES)
    with pytest.raises(UserError, match="Python cannot read its value"):
        rf.compile(lambda x: read(rf.reduce_sum(x, axis=x.dims).raw_tensor), x)
