"""Losses over the alignments of frames with labels, for one row per sequence.

The native ops give one result for two very different cases: a sequence that has no alignment whatever the model says,
and one to which a diverged model gives the probability 0. The functions here tell them apart. Each returns the loss
[N] and, last, which sequences cannot be aligned [N]. Those have the loss 0; in the other case it is infinite or NaN.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import tensorflow as tf

from returnn_tf import native_ops
from returnn_tf.native_ops import Automata

__all__ = ["ctc", "ctc_best_path", "full_sum", "lacks_labels", "lacks_path", "transducer"]

_LEAST_LOG_PROB = -1e4


def ctc(
    logits: tf.Tensor,
    logit_lengths: tf.Tensor,
    targets: tf.Tensor,
    target_lengths: tf.Tensor,
    blank_index: int,
    *,
    label_loop: bool = True,
    logits_normalized: bool = False,
) -> tuple[tf.Tensor, tf.Tensor]:
    """With the arguments of `native_ops.ctc_loss`."""
    op = functools.partial(native_ops.ctc_loss, blank_index=blank_index, label_loop=label_loop)
    alignable = native_ops.ctc_alignable(logit_lengths, targets, target_lengths, label_loop=label_loop)
    return _checked(op, logits, logit_lengths, targets, target_lengths, logits_normalized, alignable, batch_axis=1)


def transducer(
    logits: tf.Tensor,
    logit_lengths: tf.Tensor,
    targets: tf.Tensor,
    target_lengths: tf.Tensor,
    blank_index: int,
    *,
    monotonic: bool = False,
    label_repeats: bool = False,
    logits_normalized: bool = False,
) -> tuple[tf.Tensor, tf.Tensor]:
    """With the arguments of `native_ops.rnnt_loss`."""
    flags = {"monotonic": monotonic, "label_repeats": label_repeats}
    op = functools.partial(native_ops.rnnt_loss, blank_index=blank_index, **flags)
    alignable = tf.greater_equal(logit_lengths, target_lengths if monotonic else tf.minimum(target_lengths, 1))
    return _checked(op, logits, logit_lengths, targets, target_lengths, logits_normalized, alignable, batch_axis=0)


def _checked(
    op: Callable[..., tf.Tensor],
    logits: tf.Tensor,
    logit_lengths: tf.Tensor,
    targets: tf.Tensor,
    target_lengths: tf.Tensor,
    logits_normalized: bool,
    alignable: tf.Tensor,
    *,
    batch_axis: int,
) -> tuple[tf.Tensor, tf.Tensor]:
    """The op's loss of 0 may mean a perfect result, probability 0 or no alignment, so those few rows run once more.

    With a floor under the log probabilities, only a perfect result keeps a loss near 0. A row without an alignment runs
    without its labels, which shows whether its scores hold NaN.
    """
    loss = op(logits, logit_lengths, targets, target_lengths, logits_normalized=logits_normalized)
    places = tf.where(tf.equal(loss, 0))
    rows = places[:, 0]
    scores = tf.stop_gradient(tf.gather(logits, rows, axis=batch_axis))
    scores = tf.maximum(scores if logits_normalized else tf.nn.log_softmax(scores), _LEAST_LOG_PROB)
    rest = [tf.gather(x, rows) for x in (logit_lengths, targets, tf.where(alignable, target_lengths, 0))]
    second = tf.scatter_nd(places, op(scores, *rest, logits_normalized=True), tf.shape(loss, tf.int64))
    is_nan, infinity = tf.math.is_nan(second), tf.constant(math.inf, loss.dtype)
    return tf.where(is_nan, second, tf.where(alignable & (second > 1), infinity, loss)), ~alignable & ~is_nan


def ctc_best_path(
    logits: tf.Tensor,
    logit_lengths: tf.Tensor,
    targets: tf.Tensor,
    target_lengths: tf.Tensor,
    blank_index: int,
    *,
    label_loop: bool,
    logits_normalized: bool,
) -> tuple[tf.Tensor, tf.Tensor]:
    """Like `ctc`, for the best path alone."""
    path = native_ops.ctc_best_path(logits, logit_lengths, targets, target_lengths, blank_index, label_loop=label_loop)
    is_real = tf.transpose(tf.sequence_mask(logit_lengths, tf.shape(logits)[0]))
    scores = tf.where(is_real[..., None], logits, 0.0)
    on_path = tf.gather(scores if logits_normalized else tf.nn.log_softmax(scores), path, batch_dims=2)
    loss = -tf.reduce_sum(tf.where(is_real, on_path, 0.0), 0)
    alignable = native_ops.ctc_alignable(logit_lengths, targets, target_lengths, label_loop=label_loop)
    unalignable = ~alignable & ~tf.math.is_nan(loss)
    loss += tf.where(lacks_labels(path, target_lengths, blank_index % tf.shape(logits)[2]), math.inf, 0.0)
    return tf.where(unalignable, 0.0, loss), unalignable


def lacks_labels(path: tf.Tensor, target_lengths: tf.Tensor, blank: tf.Tensor) -> tf.Tensor:
    """Bool [N]: where `native_ops.ctc_best_path` [T, N] has found no path, and has given blanks in place of labels."""
    return tf.reduce_all(tf.equal(path, blank), 0) & (target_lengths > 0)


def full_sum(scores: tf.Tensor, lengths: tf.Tensor, automata: Automata) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """With the arguments of `native_ops.baum_welch`. The second result is each class's share of each frame."""
    log_prob, occupancy = native_ops.baum_welch(scores, lengths, automata)
    unalignable = lacks_path(log_prob, scores, lengths, automata)
    return tf.where(unalignable, 0.0, -log_prob), occupancy, unalignable


def lacks_path(log_prob: tf.Tensor, scores: tf.Tensor, lengths: tf.Tensor, automata: Automata) -> tf.Tensor:
    """Bool [N]: the rows whose `log_prob` is -infinity, and would be so with any other `scores` [T, N, V]."""
    places = tf.where(tf.equal(log_prob, -math.inf))
    rows = places[:, 0]
    lengths, automata = tf.gather(lengths, rows), Automata(*(tf.gather(each, rows) for each in automata))
    zeros = tf.zeros([tf.maximum(tf.reduce_max(lengths), 0), tf.size(rows), tf.shape(scores)[2]])
    _, best = native_ops.viterbi(zeros, lengths, automata)
    return tf.math.is_inf(tf.scatter_nd(places, best, tf.shape(log_prob, tf.int64)))
