"""The ops as a GPU runs them. A CUDA kernel cannot report a bad length or label, so stock ops check those first."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from returnn_tf.native_ops.fallbacks.automata import checked_arcs
from returnn_tf.native_ops.fallbacks.common import after, checked_blank, checked_lengths, checked_targets

_Tensors = tuple[tf.Tensor, ...]


class GpuOps:
    """Has the methods of TensorFlow's generated wrappers `ops`, for the ops that have CUDA kernels."""

    def __init__(self, ops: Any) -> None:
        self._ops = ops

    def returnn_lstm(self, x: tf.Tensor, w: tf.Tensor, bias: tf.Tensor, *rest: tf.Tensor, reverse: bool) -> _Tensors:
        lengths, h0, c0 = rest
        lengths = _on_cpu(checked_lengths, "lstm", "lengths", lengths, tf.shape(x)[0])
        return self._ops.returnn_lstm(x, w, bias, lengths, h0, c0, reverse=reverse)

    def returnn_lstm_grad(self, *inputs: tf.Tensor, reverse: bool) -> _Tensors:
        """The kernel gives the gradient for the gates. That for the weights is one large product."""
        _, lengths, h0, _, y, *_ = inputs
        d_x, d_h0, d_c0 = self._ops.returnn_lstm_gate_grad(*inputs, reverse=reverse)
        frames, batch, units = tf.unstack(tf.shape(y), 3)
        # The h that each frame started from. In padding it does not matter, as d_x is 0 there.
        if reverse:
            is_first = tf.equal(tf.range(frames)[:, None], lengths - 1)
            before = tf.where(is_first[:, :, None], h0, tf.concat([y, h0[None]], 0)[1:])
        else:
            before = tf.concat([h0[None], y], 0)[:-1]
        rows = tf.reshape(d_x, [frames * batch, 4 * units])
        d_w = tf.matmul(tf.reshape(before, [frames * batch, units]), rows, transpose_a=True)
        return d_x, d_w, tf.cast(tf.reduce_sum(tf.cast(rows, tf.float32), 0), rows.dtype), d_h0, d_c0

    def returnn_ctc_loss(self, *inputs: tf.Tensor, **flags: bool) -> _Tensors:
        loss, log_norm = self._ops.returnn_ctc_loss(*_alignment("ctc_loss", 0, *inputs), **flags)
        return tf.cast(loss, inputs[0].dtype), log_norm

    def returnn_ctc_best_path(self, *inputs: tf.Tensor, **flags: bool) -> tf.Tensor:
        return self._ops.returnn_ctc_best_path(*_alignment("ctc_best_path", 0, *inputs), **flags)

    def returnn_rnnt_loss(self, *inputs: tf.Tensor, **flags: bool) -> _Tensors:
        loss, *rest = self._ops.returnn_rnnt_loss(*_alignment("rnnt_loss", 1, *inputs), **flags)
        return tf.cast(loss, inputs[0].dtype), *rest

    def returnn_rnnt_best_path(self, *inputs: tf.Tensor, **flags: bool) -> _Tensors:
        path, log_prob = self._ops.returnn_rnnt_best_path(*_alignment("rnnt_best_path", 1, *inputs), **flags)
        return path, tf.cast(log_prob, inputs[0].dtype)

    def returnn_baum_welch(self, *inputs: tf.Tensor) -> _Tensors:
        return self._ops.returnn_baum_welch(*_automata("baum_welch", *inputs))

    def returnn_viterbi(self, *inputs: tf.Tensor) -> _Tensors:
        return self._ops.returnn_viterbi(*_automata("viterbi", *inputs))

    def returnn_edit_distance(
        self, a: tf.Tensor, a_lengths: tf.Tensor, b: tf.Tensor, b_lengths: tf.Tensor
    ) -> tf.Tensor:
        a_lengths = _on_cpu(checked_lengths, "edit_distance", "a_lengths", a_lengths, tf.shape(a)[1])
        b_lengths = _on_cpu(checked_lengths, "edit_distance", "b_lengths", b_lengths, tf.shape(b)[1])
        return self._ops.returnn_edit_distance(a, a_lengths, b, b_lengths)


def _on_cpu(check: Callable[..., tf.Tensor], *arguments: Any) -> tf.Tensor:
    """On the GPU, a check would make the host wait for the card."""
    with tf.device("CPU"):
        return check(*arguments)


def _alignment(op: str, time_axis: int, logits: tf.Tensor, *inputs: tf.Tensor) -> _Tensors:
    logit_lengths, targets, target_lengths, blank_index = inputs
    shape = tf.shape(logits)
    with tf.device("CPU"):
        blank = checked_blank(op, blank_index, shape[-1])
        logit_lengths = checked_lengths(op, "logit_lengths", logit_lengths, shape[time_axis])
        target_lengths = checked_lengths(op, "target_lengths", target_lengths, tf.shape(targets)[1])
        # The check's own result might be broadcast, which would hide a wrong shape from the op.
        (targets,) = after([checked_targets(op, targets, target_lengths, blank, shape[-1])], targets)
    return logits, logit_lengths, targets, target_lengths, blank


def _automata(op: str, scores: tf.Tensor, *inputs: tf.Tensor) -> _Tensors:
    lengths, arcs, weights, arc_counts, initial, final = inputs
    shape, states = tf.shape(scores), tf.shape(initial)[1]
    with tf.device("CPU"):
        lengths = checked_lengths(op, "lengths", lengths, shape[0])
        arc_counts = checked_lengths(op, "arc_counts", arc_counts, tf.shape(arcs)[1])
        arcs = checked_arcs(op, arcs, arc_counts, states, shape[2])
    return scores, lengths, arcs, weights, arc_counts, initial, final
