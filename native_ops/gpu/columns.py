"""The sequence losses and alignments for logits on a GPU, with the recursions left to the CPU kernels.

A lattice reads few of the classes: a sequence's labels and the blank. So the GPU normalises the logits and gathers
those columns, and the CPU kernel gets them as the log probabilities of a problem with few classes.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from returnn_tf.native_ops.fallbacks.automata import checked_arcs
from returnn_tf.native_ops.fallbacks.common import shifted

_Tensors = tuple[tf.Tensor, ...]


class ColumnOps:
    """Has the methods of TensorFlow's generated wrappers `ops`, for the ops that take scores of all classes."""

    def __init__(self, ops: Any) -> None:
        self._ops = ops

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def returnn_ctc_loss(self, *inputs: tf.Tensor, label_loop: bool, logits_normalized: bool) -> _Tensors:
        def op(*arguments: tf.Tensor) -> _Tensors:
            return self._ops.returnn_ctc_loss(*arguments, label_loop=label_loop, logits_normalized=True)

        classes, rest = _ctc_columns(op, *inputs)
        return op(_log_probs(inputs[0], classes, normalize=not logits_normalized), *rest)

    def returnn_ctc_best_path(self, *inputs: tf.Tensor, label_loop: bool) -> tf.Tensor:
        def op(*arguments: tf.Tensor) -> tf.Tensor:
            return self._ops.returnn_ctc_best_path(*arguments, label_loop=label_loop)

        classes, rest = _ctc_columns(op, *inputs)
        path = op(_log_probs(inputs[0], classes, normalize=False), *rest)
        with tf.device("CPU"):
            return tf.transpose(tf.gather(classes, tf.transpose(path), batch_dims=1))

    def returnn_rnnt_loss(self, *inputs: tf.Tensor, logits_normalized: bool, **flags: bool) -> _Tensors:
        def op(*arguments: tf.Tensor) -> _Tensors:
            return self._ops.returnn_rnnt_loss(*arguments, logits_normalized=True, **flags)

        _, classes, rest = _rnnt_columns(op, *inputs)
        return op(_log_probs(inputs[0], classes[:, None], normalize=not logits_normalized), *rest)

    def returnn_rnnt_best_path(self, *inputs: tf.Tensor, logits_normalized: bool, **flags: bool) -> _Tensors:
        def op(*arguments: tf.Tensor) -> _Tensors:
            return self._ops.returnn_rnnt_best_path(*arguments, logits_normalized=True, **flags)

        labels, classes, rest = _rnnt_columns(op, *inputs)
        path, log_prob = op(_log_probs(inputs[0], classes[:, None], normalize=not logits_normalized), *rest)
        with tf.device("CPU"):
            # The next label has another column than the last one, and a repeat has the same.
            is_label = path > 0
            counts = tf.cumsum(tf.cast(is_label, tf.int32), 1)
            before = tf.where(counts > 1, tf.gather(path, tf.searchsorted(counts, counts - 1), batch_dims=1), 0)
            positions = tf.cumsum(tf.cast(is_label & tf.not_equal(path, before), tf.int32), 1)
            return tf.gather(labels, tf.where(is_label, positions, 0), batch_dims=1), log_prob

    def returnn_baum_welch(self, scores: tf.Tensor, *inputs: tf.Tensor) -> _Tensors:
        classes, rest = _automata_columns("baum_welch", scores, *inputs)
        log_prob, shares = self._ops.returnn_baum_welch(tf.gather(scores, classes, axis=2), *rest)
        with tf.device("CPU"):  # A class without an arc reads a column of zeros, which comes first.
            columns = tf.scatter_nd(classes[:, None], tf.range(1, tf.size(classes) + 1), tf.shape(scores)[2:])
        return log_prob, tf.gather(tf.pad(shares, [[0, 0], [0, 0], [1, 0]]), columns, axis=2)

    def returnn_viterbi(self, scores: tf.Tensor, *inputs: tf.Tensor) -> _Tensors:
        classes, rest = _automata_columns("viterbi", scores, *inputs)
        path, log_prob = self._ops.returnn_viterbi(tf.gather(scores, classes, axis=2), *rest)
        with tf.device("CPU"):
            return tf.gather(classes, path), log_prob


def _blank_and_labels(
    op: Callable[..., Any], shape: list[Any], targets: tf.Tensor, target_lengths: tf.Tensor, blank_index: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """[B, 1 + L], with blanks as padding, and `target_lengths`. A run of `op` on no frames gives the CPU's errors."""
    result = op(tf.zeros(shape), tf.zeros_like(target_lengths), targets, target_lengths, blank_index)
    # Adding what is always 0 makes all that follows wait for that run.
    target_lengths += tf.reduce_sum(tf.cast(tf.math.is_nan(tf.cast(tf.nest.flatten(result)[0], tf.float32)), tf.int32))
    is_label = tf.pad(tf.sequence_mask(target_lengths, tf.shape(targets)[1]), [[0, 0], [1, 0]])
    return tf.where(is_label, tf.pad(targets, [[0, 0], [1, 0]]), blank_index % shape[-1]), target_lengths


def _ctc_columns(
    op: Callable[..., Any], logits: tf.Tensor, lengths: tf.Tensor, targets: tf.Tensor, *rest: tf.Tensor
) -> tuple[tf.Tensor, _Tensors]:
    """The class of each column [B, 1 + L], and the op's arguments after the logits. Equal neighbours share a column."""
    shape = tf.shape(logits)
    with tf.device("CPU"):
        classes, target_lengths = _blank_and_labels(op, [0, shape[1], shape[2]], targets, *rest)
        runs = tf.cumsum(tf.cast(tf.not_equal(classes, shifted(classes, 1, -1)), tf.int32), 1)
        return classes, (lengths, tf.searchsorted(runs, runs)[:, 1:], target_lengths, tf.constant(0))


def _rnnt_columns(
    op: Callable[..., Any], logits: tf.Tensor, lengths: tf.Tensor, targets: tf.Tensor, *rest: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor, _Tensors]:
    """The blank and the labels, the class of each column [B, L + 1, 3], and the op's arguments after the logits.

    The labels take turns in columns 1 and 2, so that a node has both the next one and the last, which it may repeat.
    """
    shape = tf.shape(logits)
    with tf.device("CPU"):
        last, target_lengths = _blank_and_labels(op, [shape[0], 0, shape[2], shape[3]], targets, *rest)
        blank, following = tf.broadcast_to(last[:, :1], tf.shape(last)), tf.roll(last, -1, 1)
        turn = tf.range(shape[2]) % 2
        is_even = tf.equal(turn, 0)
        classes = tf.stack([blank, tf.where(is_even, following, last), tf.where(is_even, last, following)], 2)
        return last, classes, (lengths, tf.zeros_like(targets) + 1 + turn[:-1], target_lengths, tf.constant(0))


def _automata_columns(op: str, scores: tf.Tensor, *inputs: tf.Tensor) -> tuple[tf.Tensor, _Tensors]:
    """The classes that any arc has, after class 0, which pads a path, and the op's arguments after the scores."""
    lengths, arcs, weights, arc_counts, initial, final = inputs
    states, num_classes = tf.shape(initial)[1], tf.shape(scores)[2]
    with tf.device("CPU"):
        arcs = checked_arcs(op, arcs, arc_counts, states, num_classes)
        used = tf.where(tf.sequence_mask(arc_counts, tf.shape(arcs)[1]), arcs[:, :, 2], 0)
        classes, columns = tf.unique(tf.pad(tf.reshape(used, [-1]), [[1, 0]]))
        arcs = tf.concat([arcs[:, :, :2], tf.reshape(columns[1:], tf.shape(used))[:, :, None]], 2)
    return classes, (lengths, arcs, weights, arc_counts, initial, final)


def _log_probs(logits: tf.Tensor, classes: tf.Tensor, *, normalize: bool) -> tf.Tensor:
    """`logits` [..., V] at the `classes` [..., C], which are broadcast; with `normalize`, their log softmax there."""
    shape = tf.shape(logits)
    with tf.device("CPU"):
        size, step = tf.reduce_prod(tf.cast(shape, tf.int64)), tf.cast(shape[-1], tf.int64)
    starts = tf.reshape(tf.range(tf.constant(0, tf.int64), size, step), shape[:-1])
    places = (starts[..., None] + tf.cast(classes, tf.int64))[..., None]

    def gathered(x: tf.Tensor) -> tf.Tensor:
        return tf.gather_nd(tf.reshape(x, [-1]), places)

    @tf.custom_gradient
    def normalized(x: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
        """Stores no softmax, and gives no gradient to rows that the lattice does not read, whatever they hold."""

        def gradient(d_y: tf.Tensor) -> tf.Tensor:
            total = tf.reduce_sum(d_y, -1, keepdims=True)
            with tf.control_dependencies([total]):
                d_x = tf.math.multiply_no_nan(tf.nn.softmax(x), -total)
            return tf.reshape(tf.tensor_scatter_nd_add(tf.reshape(d_x, [-1]), places, d_y), tf.shape(x))

        norm = tf.reduce_logsumexp(x, -1, keepdims=True)
        norm = tf.where(tf.math.is_inf(norm), tf.where(norm > 0, math.nan, 0.0), norm)
        return gathered(x) - norm, gradient

    return normalized(logits) if normalize else gathered(logits)
