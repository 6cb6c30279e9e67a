"""Bad arguments give an error that names the op and the argument, from the kernels and the fallbacks alike."""

import inspect

import numpy as np
import pytest
import tensorflow as tf

from returnn_tf import native_ops


def floats(*shape):
    return np.zeros(shape, np.float32)


def ints(*values):
    return np.array(values, np.int32)


GOOD = {
    "x": floats(3, 2, 8),
    "weights": floats(8, 5),
    "w_recurrent": floats(2, 8),
    "bias": floats(8),
    "lengths": ints(3, 1),
    "h0": floats(2, 2),
    "c0": floats(2, 2),
    "gates": floats(2, 8),
    "c": floats(2, 2),
    "logits": floats(3, 2, 4),
    "logit_lengths": ints(3, 1),
    "targets": ints([0, 1], [2, 9]),
    "target_lengths": ints(2, 1),
    "blank_index": np.int32(3),
    "a": ints([0, 1], [2, 9]),
    "a_lengths": ints(2, 1),
    "b": ints([0], [2]),
    "b_lengths": ints(1, 0),
}

BAD_VALUES = [
    ("lstm", "lengths", ints(4, 1), r"holds\D*4\D.*between 0 and\D*3"),
    ("lstm", "lengths", ints(3, -1), r"holds\D*-1"),
    ("linear", "lengths", ints(4, 1), r"holds\D*4"),
    ("ctc_loss", "logit_lengths", ints(3, 4), r"holds\D*4"),
    ("ctc_loss", "target_lengths", ints(3, 1), r"holds\D*3"),
    ("ctc_loss", "targets", ints([0, 3], [2, 9]), r"holds\D*3.*not the blank\D*3"),
    ("ctc_loss", "targets", ints([0, 4], [2, 9]), r"holds\D*4"),
    ("ctc_loss", "targets", ints([0, 1], [-1, 9]), r"holds\D*-1"),
    ("ctc_loss", "blank_index", np.int32(4), r"is\D*4"),
    ("ctc_best_path", "targets", ints([0, 3], [2, 9]), r"holds\D*3"),
    ("ctc_best_path", "logit_lengths", ints(-1, 1), r"holds\D*-1"),
    ("ctc_greedy_decode", "logit_lengths", ints(3, 4), r"holds\D*4"),
    ("ctc_greedy_decode", "blank_index", np.int32(-5), r"is\D*-5"),
    ("ctc_alignable", "target_lengths", ints(3, 1), r"holds\D*3"),
    ("edit_distance", "a_lengths", ints(3, 1), r"holds\D*3"),
    ("edit_distance", "b_lengths", ints(1, -2), r"holds\D*-2"),
]

BAD_SHAPES = [
    ("lstm", "x", floats(3, 2, 9)),
    ("lstm", "w_recurrent", floats(3, 8)),
    ("lstm", "bias", floats(1)),
    ("lstm", "lengths", ints(1)),
    ("lstm", "c0", floats(1, 2)),
    ("linear", "weights", floats(4, 8)),
    ("lstm_step", "c", floats(2, 1)),
    ("ctc_loss", "targets", ints([0, 1])),
    ("ctc_best_path", "target_lengths", ints(1)),
    ("ctc_greedy_decode", "logit_lengths", ints(1, 1, 1)),
    ("edit_distance", "b", ints([0])),
]


def arguments(op, **changes):
    return {
        name: GOOD[name] for name in inspect.signature(getattr(native_ops, op)).parameters if name in GOOD
    } | changes


def run_in_graph(op, values):
    """With no size known before the run. A plain graph also skips every check that no output depends on."""
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        inputs = {name: tf.compat.v1.placeholder(value.dtype, [None] * value.ndim) for name, value in values.items()}
        return session.run(getattr(native_ops, op)(**inputs), {inputs[name]: values[name] for name in values})


@pytest.mark.parametrize(("op", "name", "value", "message"), BAD_VALUES)
def test_bad_values(backend, op, name, value, message):
    with pytest.raises(tf.errors.InvalidArgumentError, match=rf"(?s){op}: {name} {message}"):
        getattr(native_ops, op)(**arguments(op, **{name: value}))
    with pytest.raises(tf.errors.InvalidArgumentError, match=rf"(?s){op}: {name} {message}"):
        run_in_graph(op, arguments(op, **{name: value}))


@pytest.mark.parametrize(("op", "name", "value"), BAD_SHAPES)
def test_bad_shapes(backend, op, name, value):
    with pytest.raises(ValueError, match=rf"{op}: {name} has shape \[{value.shape[0]}.*but must be"):
        getattr(native_ops, op)(**arguments(op, **{name: value}))
    with pytest.raises(tf.errors.InvalidArgumentError, match=rf"{op}: \w+ has shape\D*{value.shape[0]}.*but must be"):
        run_in_graph(op, arguments(op, **{name: value}))


@pytest.mark.parametrize(
    ("op", "name", "value", "error", "message"),
    [
        ("lstm", "x", floats(3, 8), ValueError, r"has shape \[3, 8\], but must be \[T, B, 4H\]"),
        ("lstm", "lengths", tf.constant([3, 1], tf.int64), TypeError, "is int64, but must be int32"),
        ("lstm", "h0", tf.zeros([2, 2], tf.float64), TypeError, "is float64, but must be float32"),
        ("ctc_loss", "logits", tf.zeros([3, 2, 4], tf.int32), TypeError, "is int32, but must be a float type"),
    ],
)
def test_bad_ranks_and_types(op, name, value, error, message):
    with pytest.raises(error, match=f"{op}: {name} {message}"):
        getattr(native_ops, op)(**arguments(op, **{name: value}))


@pytest.mark.parametrize("op", ["ctc_loss", "ctc_best_path", "ctc_greedy_decode"])
def test_logits_without_classes(backend, op):
    with pytest.raises(tf.errors.InvalidArgumentError, match=f"{op}: blank_index is"):
        getattr(native_ops, op)(**arguments(op, logits=floats(3, 2, 0), blank_index=-1))


def test_an_empty_input_cannot_ask_for_an_impossible_output(kernel):
    with pytest.raises(tf.errors.InvalidArgumentError, match="too large"):
        native_ops.lstm_layer(floats(2**38, 1, 0), floats(0, 1024), floats(256, 1024), None, [0])
