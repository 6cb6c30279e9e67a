"""Each behaviour version that changes what a network dict computes, beside the version before it.

Version 16 is in tests/tensor/test_dims.py, and 17 among the cases of the cells.
"""

import numpy as np
import pytest
from layer_cases import softmax
from nets import Net, assert_close, sequences

BATCH = sequences()
INPUTS = [np.float64(sequence["data"]) for sequence in BATCH]


def around(version, layer, *, train=False, **others):
    """The network just before `version`, and at it."""
    layers = {**others, "output": layer}
    return [Net(layers, behavior_version=each, mask_padding=False, train=train) for each in (version - 1, version)]


def test_3_dot_adds_no_axis():
    layer = {"class": "dot", "from": ["data", "data"], "red1": "F", "red2": "F", "var1": None, "var2": None}
    old, new = around(3, layer)
    assert_close(old(BATCH).output, [(x * x).sum(1, keepdims=True) for x in INPUTS])
    assert_close(new(BATCH).output, [(x * x).sum(1) for x in INPUTS])


def test_6_merge_dims_keeps_the_order_given():
    grid = {"class": "split_dims", "axis": "F", "dims": (2, 2)}
    old, new = around(6, {"class": "merge_dims", "from": "grid", "axes": ["F", "static:0"]}, grid=grid)
    assert_close(old(BATCH).output, INPUTS)
    assert_close(new(BATCH).output, [x[:, [0, 2, 1, 3]] for x in INPUTS])


def test_10_conv_has_a_bias():
    old, new = around(10, {"class": "conv", "filter_size": (1,), "padding": "same", "n_out": 2})
    assert_close(old(BATCH).output, [x @ old.params["output/W"][0] for x in INPUTS])
    assert_close(new(BATCH).output, [x @ new.params["output/W"][0] + new.params["output/bias"] for x in INPUTS])


def test_11_an_axis_of_size_one_stays_apart():
    mean = {"class": "reduce", "mode": "mean", "axis": "T", "keep_dims": True}
    old, new = around(11, {"class": "combine", "kind": "sub", "from": ["data", "mean"]}, mean=mean)
    assert_close(old(BATCH).output, [x - x.mean(0) for x in INPUTS])
    assert_close(new(BATCH).output, [(x - x.mean(0))[:, None] for x in INPUTS])


@pytest.mark.parametrize("train", [False, True])
def test_12_batch_norm_learns_slowly(train):
    old, new = around(12, {"class": "batch_norm", "masked_time": True}, train=train)
    mean = np.vstack(INPUTS).mean(0)
    old_mean, new_mean = (next(iter(net(BATCH).updates.values()), None) for net in (old, new))
    before = old.params["output/batch_norm/output_output_output_mean"]
    assert_close(old_mean, 0.01 * before + 0.99 * mean if train else None)
    assert_close(new_mean, 0.9 * new.params["output/batch_norm/v2_mean"] + 0.1 * mean if train else None)


def test_18_window_comes_first():
    old, new = around(18, {"class": "window", "window_size": 2, "window_right": 0})
    windows = [np.stack([np.vstack([np.zeros(4), x[:-1]]), x], 1) for x in INPUTS]
    assert_close(old(BATCH).output, windows)
    assert_close(new(BATCH).output, [each.swapaxes(0, 1) for each in windows])


def test_21_pad_follows_the_end_of_each_sequence():
    old, new = around(21, {"class": "pad", "axes": "T", "padding": (0, 1), "value": 1.0})
    assert [y[-1, 0] for y in old(BATCH, padding=9.0).output] == [9, 1, 9]
    assert [y[-1, 0] for y in new(BATCH, padding=9.0).output] == [1, 1, 1]


def test_padded_frames_attend_like_any_other():
    """Without `mask_padding` a later layer, here an old `pad`, may read what they give."""
    attention = {"class": "self_attention", "n_out": 2, "num_heads": 1, "total_key_dim": 1}
    layers = {"attention": attention, "output": {"class": "pad", "from": "attention", "axes": "T", "padding": (0, 1)}}
    net = Net(layers, mask_padding=False)
    weights = net.params["attention/QKV"]
    query, keys, values = 2 * weights[:, 0].sum(), INPUTS[0] @ weights[:, 1], INPUTS[0] @ weights[:, 2:]
    assert_close(net(BATCH, padding=2.0).output[0][-1], softmax(query * keys) @ values)
