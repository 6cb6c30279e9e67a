"""What a conformance case cannot show: random numbers, changed gradients, side effects and errors."""

import contextlib

import numpy as np
import pytest
import tensorflow as tf
from nets import Net, assert_close, sequences

from returnn_tf.base import UserError

BATCH = sequences()
YES = {"class": "constant", "value": True}


def drawn(**options):
    return {"class": "random", "shape": [4000], **options}


def test_distributions():
    layers = {
        "normal": drawn(distribution="normal", mean=3.0, stddev=2.0),
        "even": drawn(distribution="uniform", mean=3.0, stddev=2.0),
        "bounded": drawn(distribution="uniform", bound=5.0),
        "cut": drawn(distribution="truncated_normal", stddev=2.0),
        "whole": {"class": "rand_int", "shape": [4000], "minval": 2, "maxval": "five"},
        "five": {"class": "constant", "value": 5},
    }
    found = {name: rows[0] for name, rows in Net(layers, outputs=list(layers))(BATCH).outputs.items()}
    for name in ("normal", "even"):
        assert (found[name].mean(), found[name].std()) == pytest.approx((3, 2), abs=0.12)
    assert (found["bounded"].min(), found["bounded"].max()) == pytest.approx((-5, 5), abs=0.05)
    assert 3.8 < np.abs(found["cut"]).max() <= 4
    assert set(found["whole"]) == {2, 3, 4}


def test_seeds():
    options = {"a": {"seed": 1}, "b": {"seed": 1}, "c": {"seed": 2}, "fixed": {"static": True}}
    net = Net({name: drawn(distribution="normal", **each) for name, each in options.items()}, outputs=list(options))
    first, second = ({name: rows[0][0] for name, rows in net(BATCH, step=step).outputs.items()} for step in (0, 1))
    assert first["a"] == first["b"] != first["c"]
    assert first["a"] != second["a"]
    assert first["fixed"] == second["fixed"]


@pytest.mark.parametrize("move_out", [False, True])
def test_each_step_of_a_loop_draws_anew(move_out):
    unit = {"output": drawn(distribution="normal", shape=[2])}
    frames = Net({"output": {"class": "rec", "unit": unit, "optimize_move_layers_out": move_out}})(BATCH).output[1]
    assert len(np.unique(frames)) == 14


def test_fill_dropout_drops_only_new_frames():
    layer = {"class": "resize", "axis": "T", "factor": 5, "kind": "fill", "fill_value": 9.0, "fill_dropout": 0.75}
    batch = sequences([200, 40])
    for frames, sequence in zip(Net({"output": layer})(batch).output, batch, strict=True):
        assert_close(frames[frames[:, 0] != 9], sequence["data"])
        assert len(frames) / len(sequence["data"]) == pytest.approx(2, abs=0.4)


def test_scaled_grad_clips_to_the_greatest_gradient():
    layers = {
        "v": {"class": "variable", "shape": [3]},
        "scaled": {"class": "scaled_grad", "from": "v", "scale": 2.0, "clip_max_axis": "F"},
        "output": {"class": "eval", "from": "scaled", "eval": "source(0) * [1.0, -3.0, 4.0]", "loss": "as_is"},
    }
    assert_close(Net(layers, gradients=True)(BATCH[:1]).gradients["v/v"], np.array([2, -4, 4]))


def test_assignments_add_up():
    layers = {
        "v": {"class": "variable", "shape": [2]},
        "one": {"class": "constant", "value": 1.0},
        "first": {"class": "variable_assign", "var": "v", "value": "one", "op": "add"},
        "output": {"class": "variable_assign", "var": "first", "value": "one", "op": "add"},
    }
    net = Net(layers)
    assert_close(list(net(BATCH).updates.values()), [net.params["v/v"] + 2])


@pytest.mark.parametrize("train", [False, True])
def test_cond_computes_one_branch_alone(train):
    layers = {
        "far": {"class": "constant", "value": -1},
        "output": {
            "class": "cond",
            "condition": {"class": "train_flag"},
            "true_layer": {"class": "gather", "from": "data", "position": "far", "axis": "T"},
            "false_layer": {"class": "gather", "from": "data", "position": 0, "axis": "T"},
        },
    }
    net = Net(layers, train=train)
    with pytest.raises(tf.errors.InvalidArgumentError) if train else contextlib.nullcontext():
        assert_close(net(BATCH).output, [sequence["data"][0] for sequence in BATCH])


def test_print(capfd):
    layers = {"c": {"class": "constant", "value": [7, 8]}, "output": {"class": "print", "from": "c"}}
    layers["output"]["extra_print_args"] = ["seen"]
    Net(layers)(BATCH)
    assert "int32: [7 8] seen" in capfd.readouterr().err


def test_chunks_are_sequences_of_the_batch():
    """Without `mask_padding`, short sequences get all the chunks that the longest one needs."""
    layers = {
        "chunks": {"class": "time_chunking", "from": "data", "chunk_size": 4, "chunk_step": 2},
        "sums": {"class": "cumsum", "from": "chunks"},
        "output": {"class": "time_unchunking", "from": "sums", "chunking_layer": "chunks"},
    }
    x = BATCH[0]["data"]
    assert_close(Net(layers, mask_padding=False)(BATCH).output[0][4], (x[2:5].sum(0) + x[4]) / 2)


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        ({"class": "split", "num_splits": 3}, "cannot be split into 3 parts"),
        ({"class": "split", "axis": "T", "num_splits": 2}, "cannot be split"),
        ({"class": "concat", "from": ["data", "data"]}, "pairs of a layer and its axis"),
        ({"class": "concat", "from": [("data", "F"), ("data:speaker", "F")]}, "allow_broadcast"),
        ({"class": "tile", "multiples": {"T": 2}}, "only static axes"),
        ({"class": "gather", "position": "data", "axis": "T"}, "not whole numbers"),
        ({"class": "range_in_axis", "axis": "T", "keepdims": True}, "'keepdims' is not implemented"),
        ({"class": "resize", "axis": "T", "factor": 1.5, "kind": "fill"}, "need a whole number"),
        ({"class": "remove", "symbol": 0}, "takes labels"),
        ({"class": "stft", "frame_size": 4, "frame_shift": 2}, "one channel"),
        ({"class": "mel_filterbank"}, "gives 513 bins"),
        ({"class": "unflatten_batch"}, "does not come from a 'flatten_batch' layer"),
        ({"class": "batch_median_pooling"}, "no layer has moved an axis"),
        (drawn(distribution="normal", bound=1), "'bound' does not go with"),
        (drawn(distribution="normal", explicit_state="data"), "unknown option 'explicit_state'"),
        ({"class": "gradient", "y": "data:speaker", "x": "data"}, "does not depend on"),
        ({"class": "cond", "condition": "data", "true_layer": "data", "false_layer": "data"}, "not one bool"),
        ({"class": "cond", "condition": YES, "true_layer": "data", "false_layer": "data:frames"}, "do not fit"),
        ({"class": "split_batch_beam"}, "has no beam"),
    ],
)
def test_mistakes(layer, message):
    with pytest.raises(UserError, match=message) as caught:
        Net({"output": layer})
    assert "layer 'output'" in str(caught.value)


@pytest.mark.parametrize("out_type", [{"time_dim_axis": 2}, {"time_dim_axis": 2, "batch_dim_axis": 1}])
def test_eval_marks_the_time_axis_that_out_type_names(out_type):
    layers = {
        "windows": {"class": "window", "from": "data", "window_size": 1},
        "marked": {"class": "eval", "from": "windows", "eval": "2 * source(0)", "out_type": out_type},
        "output": {"class": "reduce", "from": "marked", "mode": "sum", "axis": "T"},
    }
    assert_close(Net(layers)(BATCH).output, [2 * each["data"] for each in BATCH])
