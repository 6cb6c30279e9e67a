"""Runs the ops through TensorFlow, the real glue and the guard, with the emulated kernels in place of a card.

test_tensorflow.py starts this in a process of its own, because a kernel cannot be unregistered.
"""

import logging
import os
import sys
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf
from cuda_devices import Emulated, assert_close
from cuda_library import CUDA_LIBRARY, KERNELS, emulated_library
from tensorflow.python.framework.kernels import get_all_registered_kernels

from returnn_tf import native_ops
from returnn_tf.native_ops import _library
from returnn_tf.native_ops.gpu import guard
from returnn_tf.native_ops.gpu.__main__ import main
from returnn_tf.native_ops.gpu.placement import DTYPES, Gpu

LABELS = [[0, 2], [1, 0], [2, 2]], [2, 0, 1]


def model(x, w_input, w, h0, lengths, reverse):
    y, h, _ = native_ops.lstm_layer(x, w_input, w, None, lengths, h0, reverse=reverse)
    joint = tf.stack([tf.transpose(y, [1, 0, 2])] * 3, 2)
    return native_ops.ctc_loss(y, lengths, *LABELS) + native_ops.rnnt_loss(joint, lengths, *LABELS) + h[:, 0]


def traced_gradients(arrays, lengths, reverse):
    @tf.function(input_signature=[[tf.TensorSpec([None] * x.ndim, x.dtype) for x in arrays]], autograph=False)
    def step(inputs):
        loss = model(*inputs, lengths, reverse)
        return [loss, *tf.gradients(loss, inputs)]

    return [tensor.numpy().astype(float) for tensor in step(arrays)]


def check_a_traced_model(card):
    """The first use, and so the guard, is inside a trace."""
    tf.config.experimental.enable_tensor_float_32_execution(False)  # Only exact products meet the first tolerance.
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=shape) for shape in [(4, 3, 2), (2, 20), (5, 20), (3, 5)]]
    for dtype, reverse, tolerance in ("float32", False, 2e-5), ("float16", True, 2e-2):
        inputs, launches = [array.astype(dtype) for array in arrays], card.cooperative_launches
        actual = traced_gradients(inputs, [4, 0, 3], reverse)
        assert card.cooperative_launches == launches + 4  # the guard and the model, forward and backward
        wanted = traced_gradients([array.astype(float) for array in inputs], [4, 0, 3], reverse)
        for ours, fallbacks in zip(actual, wanted, strict=True):
            assert_close(ours, fallbacks, tolerance)

    inputs = [tf.constant(array, tf.float32) for array in arrays]
    exact = model(*inputs, [4, 0, 3], False)
    tf.config.experimental.enable_tensor_float_32_execution(True)
    assert 0 < np.abs(model(*inputs, [4, 0, 3], False) - exact).max() < 1e-2


def check_the_choice_of_the_lstm(card):
    """Ours serves only in its persistent form, and below the limit."""
    messages = []
    logging.getLogger("returnn_tf").info = messages.append

    def takes_ours(units):
        with tf.Graph().as_default() as graph:
            native_ops.lstm(tf.zeros([2, 1, 4 * units]), tf.zeros([units, 4 * units]), [2])
        return "ReturnnLstm" in {op.type for op in graph.get_operations()}

    too_many = 16 * card.multiprocessors + 1  # A block has at most 16 units.
    assert not takes_ours(too_many) and "do not fit this card" in messages[-1]
    with mock.patch.dict(os.environ, RETURNN_TF_CUDA_LSTM_UNITS="5"):
        assert not takes_ours(5) and "slower from 5 units on" in messages[-1]
    assert takes_ours(5)


def check_errors():
    logits, automata = tf.zeros([2, 1, 3]), native_ops.ctc_automata([[1]], [1], 5)
    specs = [tf.TensorSpec(None, dtype) for dtype in (tf.float32, tf.int32, tf.int32, tf.int32)]
    any_shapes = tf.function(lambda *inputs: native_ops.ctc_loss(*inputs), input_signature=specs, autograph=False)
    for message, call in {
        "lstm: lengths holds": lambda: native_ops.lstm(tf.zeros([2, 1, 4]), tf.zeros([1, 4]), [3]),
        "ctc_loss: targets holds": lambda: native_ops.ctc_loss(logits, [2], [[2]], [1]),
        "ctc_loss: targets has shape": lambda: any_shapes(tf.zeros([2, 2, 3]), [2, 2], [[0]], [1, 1]),
        "ctc_best_path: blank_index is": lambda: native_ops.ctc_best_path(logits, [2], [[0]], [1], 3),
        "rnnt_loss: logit_lengths holds": lambda: native_ops.rnnt_loss(tf.zeros([1, 2, 2, 3]), [3], [[0]], [1]),
        "viterbi: arcs holds": lambda: native_ops.viterbi(logits, [2], automata),
        "edit_distance: b_lengths holds": lambda: native_ops.edit_distance([[1]], [1], [[1]], [-1]),
    }.items():
        with pytest.raises(tf.errors.InvalidArgumentError, match=message):
            call()


def check_registration_for_a_gpu(library):
    """With the real kernels where nvcc built them: without a card, those must fail with CUDA's own message."""
    real = CUDA_LIBRARY.exists()
    gpu = Gpu(library.ops, library.kernels, CUDA_LIBRARY if real else emulated_library())
    check, guard.check = guard.check, lambda *arguments: None
    assert not any(gpu.fault(name, dtypes[0]) for name, dtypes in DTYPES.items())
    ops = {kernel.op for kernel in get_all_registered_kernels().kernel if kernel.device_type == "GPU"}
    assert len({op for op in ops if op.startswith("Returnn")}) == len(KERNELS)
    guard.check = check
    if real:
        assert "ctc_loss: CUDA: " in gpu.fault("ctc_loss", tf.float16)


if __name__ == "__main__":
    library, emulated = _library._library(), Emulated(emulated_library())
    emulated_gpu = Gpu(library.ops, library.kernels, emulated_library(), "CPU")
    _library.gpu = lambda: emulated_gpu
    guard._large_probes = lambda name, units: []  # The emulation is too slow for them.
    check_a_traced_model(emulated.card)
    check_the_choice_of_the_lstm(emulated.card)
    status = main()
    check_errors()
    check_registration_for_a_gpu(library)
    sys.exit(status)
