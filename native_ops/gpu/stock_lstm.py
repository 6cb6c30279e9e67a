"""The LSTM over whole sequences in one of TensorFlow's own GPU kernels: cuDNN's, or else `BlockLSTM`.

Both multiply the inputs by their weights themselves. `BlockLSTMV2` would need no other order of the gates than cuDNN,
but its gradient is wrong.
"""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import NamedTuple

import tensorflow as tf

from returnn_tf.native_ops.fallbacks.common import checked_lengths, frame_mask
from returnn_tf.native_ops.gpu import guard

_Results = tuple[tf.Tensor, tf.Tensor, tf.Tensor]
_CANDIDATE, _INPUT, _FORGET, _OUTPUT = range(4)


class Weights(NamedTuple):
    """[I, 4H], [H, 4H] and [4H]. Without `input`, the inputs are projected already."""

    input: tf.Tensor | None
    recurrent: tf.Tensor
    bias: tf.Tensor


Kernel = Callable[[tf.Tensor, Weights, tf.Tensor, tf.Tensor, tf.Tensor], _Results]
"""Runs forward over inputs [T, B, I] with lengths from 1 to T, from h and c. Gives y, and the last h and c."""


def lstm(
    kernel: Kernel, x: tf.Tensor, weights: Weights, lengths: tf.Tensor, h0: tf.Tensor, c0: tf.Tensor, *, reverse: bool
) -> _Results:
    """What `native_ops.lstm_layer` gives. It adds what `kernel` lacks: the other direction, and empty inputs."""
    frames, batch, gates = tf.shape(x)[0], tf.shape(x)[1], weights.recurrent.shape[1]
    with tf.device("CPU"):
        lengths = checked_lengths("lstm", "lengths", lengths, frames)
        more_frames, more_rows = [0, tf.maximum(1 - frames, 0)], [0, tf.maximum(1 - batch, 0)]
        run_lengths = tf.maximum(tf.pad(lengths, [more_rows]), 1)
    real = frame_mask(lengths, frames)[:, :, None]
    x = tf.pad(tf.where(real, x, 0.0), [more_frames, more_rows, [0, 0]])
    x = tf.reverse_sequence(x, run_lengths, 0, 1) if reverse else x
    weights = weights._replace(input=tf.eye(gates)) if weights.input is None else weights
    y, h, c = kernel(x, weights, run_lengths, *(tf.pad(state, [more_rows, [0, 0]]) for state in (h0, c0)))
    y = tf.reverse_sequence(y, run_lengths, 0, 1) if reverse else y
    has_frames = (lengths > 0)[:, None]
    h, c = tf.where(has_frames, h[:batch], h0), tf.where(has_frames, c[:batch], c0)
    return tf.where(real, y[:frames, :batch], 0.0), h, c


def block_lstm(x: tf.Tensor, weights: Weights, lengths: tf.Tensor, h0: tf.Tensor, c0: tf.Tensor) -> _Results:
    """It knows no lengths, so it runs on through the padding. The last states are picked from those of all frames."""
    order = _INPUT, _CANDIDATE, _FORGET, _OUTPUT
    matrix = tf.concat(_gates(tf.concat([weights.input, weights.recurrent], 0), order), 1)
    no_peephole = tf.zeros(weights.recurrent.shape[:1])
    shape = tf.shape(x, tf.int64)
    with tf.device("CPU"):
        frames = shape[0]
    _, cells, _, _, _, _, y = tf.raw_ops.BlockLSTM(
        seq_len_max=frames,
        x=x,
        cs_prev=c0,
        h_prev=h0,
        w=matrix,
        wci=no_peephole,
        wcf=no_peephole,
        wco=no_peephole,
        b=tf.concat(_gates(weights.bias, order), 0),
        forget_bias=0.0,
        cell_clip=-1.0,
    )
    last = tf.stack([lengths - 1, tf.range(tf.size(lengths))], 1)
    return y, tf.gather_nd(y, last), tf.gather_nd(cells, last)


def cudnn_lstm(x: tf.Tensor, weights: Weights, lengths: tf.Tensor, h0: tf.Tensor, c0: tf.Tensor) -> _Results:
    """cuDNN takes one vector: each gate's matrix [H, I], each gate's matrix [H, H], and the eight biases."""
    order = _INPUT, _FORGET, _CANDIDATE, _OUTPUT
    matrices = [tf.transpose(gate) for matrix in weights[:2] for gate in _gates(matrix, order)]
    parts = [*matrices, *_gates(weights.bias, order), tf.zeros_like(weights.bias)]
    y, h, c, _, _ = tf.raw_ops.CudnnRNNV3(
        input=x,
        input_h=h0[None],
        input_c=c0[None],
        params=tf.concat([tf.reshape(part, [-1]) for part in parts], 0),
        sequence_lengths=lengths,
    )
    return y, h[0], c[0]


@functools.cache
def best_kernel() -> Kernel:
    """cuDNN's, if it passes the check before first use."""

    def projected(x: tf.Tensor, w: tf.Tensor, bias: tf.Tensor, *rest: tf.Tensor, reverse: bool) -> _Results:
        return lstm(cudnn_lstm, x, Weights(None, w, bias), *rest, reverse=reverse)

    # A new thread runs eagerly, outside the caller's graph, tape and device scope.
    with ThreadPoolExecutor(1) as thread:
        error = thread.submit(
            guard.check, "lstm", SimpleNamespace(returnn_lstm=projected), tf.float32, "GPU"
        ).exception()
    log = logging.getLogger("returnn_tf")
    if error:
        log.warning(f"The slower BlockLSTM stands in for cuDNN's LSTM: {str(error).strip() or repr(error):.300}")
        return block_lstm
    log.info("LSTMs run on cuDNN.")
    return cudnn_lstm


def _gates(x: tf.Tensor, order: tuple[int, ...]) -> list[tf.Tensor]:
    quarters = tf.split(x, 4, -1)
    return [quarters[gate] for gate in order]
