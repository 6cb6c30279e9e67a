"""The transducer in stock ops. A step is one arc: after n of them, a path at position u is in frame n - u, or in frame
n if it is monotonic. So a step can reach only a band of W = min(T, L) + 1 positions, and the tables hold only that.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from returnn_tf.native_ops.fallbacks.common import (
    IMPOSSIBLE,
    checked_blank,
    checked_lengths,
    checked_targets,
    finished,
    floored,
    frame_mask,
    log_weight,
    shifted,
)

_LABEL = 2  # The kinds of arc are blank, repeat and label, in the order in which they win ties.


class _Lattice(NamedTuple):
    arcs: tf.Tensor  # [N, B, W, 3] the log probability of leaving each place of the band in each step
    first: tf.Tensor  # [N + 1] the position at which the band begins after 0, 1, ..., N steps
    classes: tf.Tensor  # [B, L + 1, 3] what the arcs from each position emit
    real: tf.Tensor  # [N, B] which steps count
    last: tf.Tensor  # [B] the position at the end
    is_finite: tf.Tensor  # [B] whether no arc is NaN or +infinity
    blank: tf.Tensor


def rnnt_loss(*inputs: tf.Tensor, **flags: bool) -> tf.Tensor:
    """The loss [B]."""
    lattice = _lattice("rnnt_loss", *inputs, **flags)
    log_prob = _at_end(_forward(lattice, tf.reduce_logsumexp), lattice)
    return tf.cast(tf.where(tf.math.is_inf(log_prob), tf.zeros_like(log_prob), -log_prob), inputs[0].dtype)


def rnnt_best_path(logits: tf.Tensor, *inputs: tf.Tensor, **flags: bool) -> tuple[tf.Tensor, tf.Tensor]:
    """The best path [B, T + L], or [B, T] if it is monotonic, and its log probability [B]."""
    lattice = _lattice("rnnt_best_path", tf.stop_gradient(logits), *inputs, **flags)
    forward = _forward(lattice, tf.reduce_max)
    log_prob = _at_end(forward, lattice)

    def step_back(later: tuple[tf.Tensor, tf.Tensor], step: tuple[tf.Tensor, ...]) -> tuple[tf.Tensor, tf.Tensor]:
        before, arcs, first, real = step
        place = tf.clip_by_value(later[0] - first, 0, tf.shape(before)[1])
        kind = tf.argmax(tf.gather(_arrivals(before, arcs), place, batch_dims=1), 1, tf.int32)
        position = tf.maximum(later[0] - tf.cast(real & tf.equal(kind, _LABEL), tf.int32), 0)
        label = tf.gather_nd(lattice.classes, tf.stack([position, kind], 1), batch_dims=1)
        return tf.ensure_shape(position, later[0].shape), tf.ensure_shape(label, later[1].shape)

    steps = forward[:-1], lattice.arcs, lattice.first[:-1], lattice.real
    _, path = tf.scan(step_back, steps, (lattice.last,) * 2, reverse=True)
    path = tf.where(lattice.real & tf.math.is_finite(log_prob), path, lattice.blank)
    return tf.transpose(path[:-1]), tf.cast(log_prob, logits.dtype)


def _lattice(
    op: str,
    logits: tf.Tensor,
    logit_lengths: tf.Tensor,
    targets: tf.Tensor,
    target_lengths: tf.Tensor,
    blank_index: tf.Tensor,
    *,
    monotonic: bool,
    label_repeats: bool,
    logits_normalized: bool,
) -> _Lattice:
    batch, num_frames, positions, num_classes = tf.unstack(tf.shape(logits))
    blank = checked_blank(op, blank_index, num_classes)
    logit_lengths = checked_lengths(op, "logit_lengths", logit_lengths, num_frames)
    target_lengths = checked_lengths(op, "target_lengths", target_lengths, positions - 1)
    labels = tf.pad(checked_targets(op, targets, target_lengths, blank, num_classes), [[0, 0], [0, 1]])
    classes = tf.stack([tf.zeros_like(labels) + blank, shifted(labels, 1, 0), labels], 2)

    t, u = tf.range(num_frames)[:, None], tf.range(positions)
    frames_left, labels_left = logit_lengths[:, None, None] - t, target_lengths[:, None, None] - u
    is_read = (frames_left > 0) & (labels_left >= 0)
    if monotonic:
        is_read &= (u <= t) & (labels_left <= frames_left)
    exists = tf.stack([is_read, is_read & (u > 0) & label_repeats, is_read & (labels_left > 0)], 3)
    scores = tf.where(is_read[..., None], logits, tf.zeros([], logits.dtype))
    scores = scores if logits_normalized else tf.nn.log_softmax(scores)
    scores = tf.gather(scores, tf.broadcast_to(classes[:, None], [batch, num_frames, positions, 3]), batch_dims=3)
    scores = tf.where(exists, floored(scores), tf.constant(IMPOSSIBLE, tf.float64))

    # One step more than any path has, because tf.scan cannot run over nothing.
    num_steps = num_frames + (1 if monotonic else positions)
    first = tf.maximum(tf.range(num_steps + 1) - num_frames, 0)
    band = first[:-1, None] + tf.range(tf.minimum(num_frames + 1, positions))
    frames = tf.range(num_steps)[:, None] - band * (0 if monotonic else 1)
    # What is out of range reads one more node, which has no arcs.
    in_range = (frames >= 0) & (frames < num_frames) & (band < positions)
    nodes = tf.where(in_range, frames * positions + band, num_frames * positions)
    by_node = tf.reshape(tf.transpose(scores, [1, 2, 0, 3]), [num_frames * positions, batch, 3])
    by_node = tf.concat([by_node, log_weight(tf.zeros([1, batch, 3], tf.bool))], 0)
    arcs = tf.transpose(tf.gather(by_node, nodes), [0, 2, 1, 3])
    real = frame_mask(logit_lengths if monotonic else logit_lengths + target_lengths, num_steps)
    return _Lattice(arcs, first, classes, real, target_lengths, tf.reduce_all(scores < math.inf, [1, 2, 3]), blank)


def _forward(lattice: _Lattice, combine: Callable[..., tf.Tensor]) -> tf.Tensor:
    """[N + 1, B, W]: the score of each place in the band after 0, 1, ..., N steps. `combine` merges paths that meet."""

    def step(before: tf.Tensor, inputs: tuple[tf.Tensor, ...]) -> tf.Tensor:
        arcs, band_moves, real = inputs
        reached = combine(_arrivals(before, arcs), axis=2)
        now = tf.where(band_moves, reached[:, 1:], reached[:, :-1])
        return tf.ensure_shape(tf.where(real[:, None], now, before), before.shape)

    start = log_weight(tf.equal(tf.zeros_like(lattice.arcs[0, :, :, 0], tf.int32), tf.range(tf.shape(lattice.arcs)[2])))
    steps = lattice.arcs, lattice.first[1:] > lattice.first[:-1], lattice.real
    return tf.concat([start[None], tf.scan(step, steps, start)], 0)


def _arrivals(before: tf.Tensor, arcs: tf.Tensor) -> tf.Tensor:
    """[B, W + 1, 3]: the score by each kind of arc at the places of this step's band, and at the one after them."""
    blank, repeat, label = tf.unstack(_with_one_more_place(before[:, :, None] + arcs), num=3, axis=2)
    return tf.stack([blank, repeat, shifted(label, 1, IMPOSSIBLE)], 2)


def _at_end(forward: tf.Tensor, lattice: _Lattice) -> tf.Tensor:
    first = tf.gather(lattice.first, tf.reduce_sum(tf.cast(lattice.real, tf.int32), 0))
    place = tf.minimum(lattice.last - first, tf.shape(forward)[2])
    return finished(tf.gather(_with_one_more_place(forward[-1]), place, batch_dims=1), lattice.is_finite)


def _with_one_more_place(scores: tf.Tensor) -> tf.Tensor:
    widths = [[0, 0], [0, 1]] + [[0, 0]] * (scores.shape.rank - 2)
    return tf.pad(scores, widths, constant_values=tf.constant(IMPOSSIBLE, tf.float64))
