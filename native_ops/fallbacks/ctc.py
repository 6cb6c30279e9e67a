"""CTC in stock ops. The lattice has S = 2L + 1 states: blank, first label, blank, second label, ..., blank."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from returnn_tf.native_ops.fallbacks.common import (
    IMPOSSIBLE,
    after,
    at_least_one_frame,
    checked_blank,
    checked_lengths,
    checked_targets,
    compacted,
    floored,
    frame_mask,
    log_weight,
    shifted,
)


class _Lattice(NamedTuple):
    labels: tf.Tensor  # [B, S] what each state emits
    arcs: tf.Tensor  # [3, B, S] log weight of arriving from 0, 1 or 2 states back
    final: tf.Tensor  # [B, S] log weight of ending here
    real: tf.Tensor  # [T, B] which frames count: none of a sequence that cannot be aligned
    blank: tf.Tensor


def ctc_loss(
    logits: tf.Tensor,
    logit_lengths: tf.Tensor,
    targets: tf.Tensor,
    target_lengths: tf.Tensor,
    blank_index: tf.Tensor,
    *,
    label_loop: bool,
    logits_normalized: bool,
) -> tf.Tensor:
    """The loss [B]."""
    lattice = _lattice("ctc_loss", logits, logit_lengths, targets, target_lengths, blank_index, label_loop)
    scores = _scores(logits, lattice)
    if not logits_normalized:
        scores = tf.nn.log_softmax(scores)
    forward = _forward(scores, lattice, tf.reduce_logsumexp)
    log_prob = tf.reduce_logsumexp(forward[-1] + lattice.final, axis=1)
    return tf.cast(tf.where(log_prob < IMPOSSIBLE / 2, tf.zeros_like(log_prob), -log_prob), logits.dtype)


def ctc_best_path(
    logits: tf.Tensor,
    logit_lengths: tf.Tensor,
    targets: tf.Tensor,
    target_lengths: tf.Tensor,
    blank_index: tf.Tensor,
    *,
    label_loop: bool,
) -> tf.Tensor:
    """The best path [T, B]. Ties go to the later state."""
    lattice = _lattice("ctc_best_path", logits, logit_lengths, targets, target_lengths, blank_index, label_loop)
    forward = _forward(_scores(tf.stop_gradient(logits), lattice), lattice, tf.reduce_max)
    ends = forward[-1] + lattice.final
    last_state = tf.shape(ends)[1] - 1 - tf.argmax(ends[:, ::-1], axis=1, output_type=tf.int32)

    def step_back(state: tf.Tensor, frame: tuple[tf.Tensor, tf.Tensor]) -> tf.Tensor:
        before, real = frame
        jumps = tf.argmax(_arrivals(before, lattice), axis=0, output_type=tf.int32)
        earlier = tf.where(real, tf.maximum(state - tf.gather(jumps, state, batch_dims=1), 0), state)
        return tf.ensure_shape(earlier, state.shape)

    earlier_states = tf.scan(step_back, (forward[:-1], lattice.real), last_state, reverse=True)
    states = tf.concat([earlier_states[1:], last_state[None]], axis=0)
    path = tf.transpose(tf.gather(lattice.labels, tf.transpose(states), batch_dims=1))
    aligned = tf.reduce_max(ends, axis=1) > IMPOSSIBLE / 2
    return tf.where(lattice.real & aligned, path, lattice.blank)[: tf.shape(logits)[0]]


def ctc_greedy_decode(
    logits: tf.Tensor, logit_lengths: tf.Tensor, blank_index: tf.Tensor, *, label_loop: bool
) -> tuple[tf.Tensor, tf.Tensor]:
    """The labels [B, T], padded with 0, and their lengths [B]."""
    num_frames = tf.shape(logits)[0]
    blank = checked_blank("ctc_greedy_decode", blank_index, tf.shape(logits)[2])
    logit_lengths = checked_lengths("ctc_greedy_decode", "logit_lengths", logit_lengths, num_frames)
    best = tf.transpose(tf.argmax(after([blank], logits)[0], axis=2, output_type=tf.int32))
    keep = tf.sequence_mask(logit_lengths, num_frames) & tf.not_equal(best, blank)
    if label_loop:
        keep &= tf.not_equal(best, shifted(best, 1, -1))
    return compacted(best, keep)


def ctc_alignable(
    logit_lengths: tf.Tensor, targets: tf.Tensor, target_lengths: tf.Tensor, *, label_loop: bool
) -> tf.Tensor:
    """Bool [B]: whether there is a frame for each label, and for each blank that must separate equal labels."""
    needed = checked_lengths("ctc_alignable", "target_lengths", target_lengths, tf.shape(targets)[1])
    if label_loop:
        repeats = tf.equal(targets, shifted(targets, 1, -1)) & tf.sequence_mask(needed, tf.shape(targets)[1])
        needed += tf.reduce_sum(tf.cast(repeats, tf.int32), axis=1)
    return logit_lengths >= needed


def _lattice(
    op: str,
    logits: tf.Tensor,
    logit_lengths: tf.Tensor,
    targets: tf.Tensor,
    target_lengths: tf.Tensor,
    blank_index: tf.Tensor,
    label_loop: bool,
) -> _Lattice:
    num_frames, num_classes, max_labels = tf.shape(logits)[0], tf.shape(logits)[2], tf.shape(targets)[1]
    blank = checked_blank(op, blank_index, num_classes)
    logit_lengths = checked_lengths(op, "logit_lengths", logit_lengths, num_frames)
    target_lengths = checked_lengths(op, "target_lengths", target_lengths, max_labels)
    targets = checked_targets(op, targets, target_lengths, blank, num_classes)

    state = tf.range(2 * max_labels + 1)
    is_label = tf.equal(state % 2, 1)
    labels = tf.where(is_label, tf.gather(tf.pad(targets, [[0, 0], [0, 1]]), state // 2, axis=1), blank)
    anywhere = tf.ones_like(labels, tf.bool)
    stay = anywhere if label_loop else anywhere & ~is_label
    skip = is_label & (tf.not_equal(labels, shifted(labels, 2, -1)) if label_loop else anywhere)
    last = 2 * target_lengths[:, None]
    final = tf.equal(state, last) | tf.equal(state, last - 1)
    alignable = ctc_alignable(logit_lengths, targets, target_lengths, label_loop=label_loop)
    real = frame_mask(logit_lengths, tf.maximum(num_frames, 1)) & alignable
    return _Lattice(labels, log_weight(tf.stack([stay, anywhere, skip])), log_weight(final), real, blank)


def _scores(logits: tf.Tensor, lattice: _Lattice) -> tf.Tensor:
    """The logits with padding cleared, in float32 or wider. Only the sums over many frames need float64."""
    logits = tf.cast(at_least_one_frame(logits), tf.float64 if logits.dtype == tf.float64 else tf.float32)
    return tf.where(lattice.real[:, :, None], logits, tf.zeros([], logits.dtype))


def _forward(scores: tf.Tensor, lattice: _Lattice, combine: Callable[..., tf.Tensor]) -> tf.Tensor:
    """[T + 1, B, S]: the score of each state after 0, 1, ..., T frames. `combine` merges paths that meet."""
    emissions = tf.transpose(tf.gather(tf.transpose(scores, [1, 2, 0]), lattice.labels, batch_dims=1), [2, 0, 1])
    emissions = floored(emissions)

    def step(before: tf.Tensor, frame: tuple[tf.Tensor, tf.Tensor]) -> tf.Tensor:
        emission, real = frame
        now = combine(_arrivals(before, lattice), axis=0) + emission
        return tf.ensure_shape(tf.where(real[:, None], now, before), before.shape)

    start = log_weight(tf.equal(tf.zeros_like(lattice.labels), tf.range(tf.shape(lattice.labels)[1])))
    return tf.concat([start[None], tf.scan(step, (emissions, lattice.real), start)], axis=0)


def _arrivals(before: tf.Tensor, lattice: _Lattice) -> tf.Tensor:
    return tf.stack([before, shifted(before, 1, IMPOSSIBLE), shifted(before, 2, IMPOSSIBLE)]) + lattice.arcs
