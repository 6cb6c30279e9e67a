"""Baum-Welch and Viterbi in stock ops. The automata of a batch become one, whose states are numbered through."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from returnn_tf.native_ops.fallbacks.common import (
    after,
    at_least_one_frame,
    checked_lengths,
    finished,
    floored,
    frame_mask,
    log_weight,
)

_Merge = Callable[[tf.Tensor, tf.Tensor, tf.Tensor], tf.Tensor]


class _Union(NamedTuple):
    rows: tf.Tensor  # [E] the sequence of each real arc
    sources: tf.Tensor  # [E]
    targets: tf.Tensor  # [E]
    classes: tf.Tensor  # [E]
    scores: tf.Tensor  # [T, E] weight and frame score together
    initial: tf.Tensor  # [B, S]
    final: tf.Tensor  # [B, S]
    real: tf.Tensor  # [T, B]
    is_finite: tf.Tensor  # [B] whether nothing is NaN or +infinity


def baum_welch(scores: tf.Tensor, *inputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The log probability [B] and the occupancy [T, B, V]."""
    union = _union("baum_welch", scores, *inputs)
    alpha = _sweep(union, _segment_logsumexp)
    beta = _sweep(union, _segment_logsumexp, reverse=True)
    log_prob = finished(tf.reduce_logsumexp(alpha[-1] + union.final, 1), union.is_finite)
    through = _at(alpha[:-1], union.sources) + union.scores + _at(beta[1:], union.targets)
    shares = tf.exp(through - tf.gather(log_prob, union.rows))
    num_frames, batch, num_classes = tf.unstack(tf.shape(scores))
    sums = tf.math.unsorted_segment_sum(
        tf.transpose(shares), union.rows * num_classes + union.classes, batch * num_classes
    )
    occupancy = tf.reshape(tf.transpose(sums), [tf.shape(shares)[0], batch, num_classes])
    occupancy = tf.where(union.is_finite[:, None], occupancy, log_prob[:, None])
    counts = union.real & ~tf.math.is_inf(log_prob)
    occupancy = tf.where(counts[..., None], occupancy, tf.zeros([], tf.float64))[:num_frames]
    occupancy = tf.cast(occupancy, scores.dtype)
    # This term is 0, and its gradient is the occupancy.
    finite = tf.where(tf.math.is_finite(scores), scores, tf.zeros([], scores.dtype))
    slope = tf.reduce_sum(occupancy * (finite - tf.stop_gradient(finite)), [0, 2])
    return tf.cast(log_prob, scores.dtype) + slope, occupancy


def viterbi(scores: tf.Tensor, *inputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The best path [T, B] and its log probability [B]."""
    union = _union("viterbi", scores, *inputs)
    best = _sweep(union, _segment_max)
    ends = best[-1] + union.final
    log_prob = finished(tf.reduce_max(ends, 1), union.is_finite)
    batch, states, no_arc = tf.shape(ends)[0], tf.shape(ends)[1], tf.size(union.rows)
    is_best = tf.equal(_at(best[:-1], union.sources) + union.scores, _at(best[1:], union.targets))
    sources, classes = (tf.pad(each, [[0, 1]]) for each in (union.sources, union.classes))

    def step_back(later: tuple[tf.Tensor, tf.Tensor], frame: tuple[tf.Tensor, tf.Tensor]) -> tuple[tf.Tensor, ...]:
        state, (wins, real) = later[0], frame
        numbers = tf.where(wins & tf.equal(union.targets, tf.gather(state, union.rows)), tf.range(no_arc), no_arc)
        arc = tf.minimum(tf.math.unsorted_segment_min(numbers, union.rows, batch), no_arc)
        earlier = tf.where(real, tf.gather(sources, arc), state)
        return tf.ensure_shape(earlier, state.shape), tf.ensure_shape(tf.gather(classes, arc), state.shape)

    last = tf.range(batch) * states + tf.argmax(ends, 1, tf.int32)
    _, path = tf.scan(step_back, (is_best, union.real), (last, last), reverse=True)
    path = tf.where(union.real & tf.math.is_finite(log_prob), path, 0)
    return path[: tf.shape(scores)[0]], tf.cast(log_prob, scores.dtype)


def checked_arcs(op: str, arcs: tf.Tensor, counts: tf.Tensor, states: tf.Tensor, num_classes: tf.Tensor) -> tf.Tensor:
    """`arcs` [B, E, 3], of which the first `counts` must name states and classes that exist."""
    bad = tf.reduce_any((arcs < 0) | (arcs >= [states, states, num_classes]), 2)
    bad &= tf.sequence_mask(counts, tf.shape(arcs)[1])
    message = [f"{op}: arcs holds", arcs[bad], "but there are", states, "states and", num_classes, "classes"]
    return after([tf.debugging.Assert(~tf.reduce_any(bad), message)], arcs)[0]


def _union(
    op: str,
    scores: tf.Tensor,
    lengths: tf.Tensor,
    arcs: tf.Tensor,
    weights: tf.Tensor,
    arc_counts: tf.Tensor,
    initial: tf.Tensor,
    final: tf.Tensor,
) -> _Union:
    (num_frames, batch, num_classes), states = tf.unstack(tf.shape(scores)), tf.shape(initial)[1]
    lengths = checked_lengths(op, "lengths", lengths, num_frames)
    arc_counts = checked_lengths(op, "arc_counts", arc_counts, tf.shape(arcs)[1])
    places = tf.cast(tf.where(tf.sequence_mask(arc_counts, tf.shape(arcs)[1])), tf.int32)
    rows, arcs = places[:, 0], checked_arcs(op, arcs, arc_counts, states, num_classes)
    sources, targets, classes = tf.unstack(tf.gather_nd(arcs, places), 3, 1)

    real = frame_mask(lengths, tf.maximum(num_frames, 1))
    scores = tf.where(real[..., None], at_least_one_frame(scores), tf.zeros([], scores.dtype))
    scores, weights = _at(scores, rows * num_classes + classes), tf.gather_nd(weights, places)
    # One more state, which nothing reaches, keeps the reductions from being empty.
    unused = log_weight(tf.zeros([batch, 1], tf.bool))
    initial, final = (tf.concat([floored(tf.stop_gradient(each)), unused], 1) for each in (initial, final))
    scores = tf.stop_gradient(floored(scores) + floored(weights))
    faults = tf.math.unsorted_segment_sum(tf.cast(~tf.reduce_all(scores < math.inf, 0), tf.int32), rows, batch)
    is_finite = tf.equal(faults, 0) & tf.reduce_all((initial < math.inf) & (final < math.inf), 1)
    offsets = rows * (states + 1)
    return _Union(rows, offsets + sources, offsets + targets, classes, scores, initial, final, real, is_finite)


def _sweep(union: _Union, merge: _Merge, reverse: bool = False) -> tf.Tensor:
    """[T + 1, B, S]: the score of the paths that reach each state after 0, 1, ..., T frames, or that go on from it."""
    near, far = (union.sources, union.targets) if reverse else (union.targets, union.sources)

    def step(known: tf.Tensor, frame: tuple[tf.Tensor, tf.Tensor]) -> tf.Tensor:
        scores, real = frame
        merged = merge(tf.gather(tf.reshape(known, [-1]), far) + scores, near, tf.size(known))
        return tf.ensure_shape(tf.where(real[:, None], tf.reshape(merged, tf.shape(known)), known), known.shape)

    start = union.final if reverse else union.initial
    parts = [start[None], tf.scan(step, (union.scores, union.real), start, reverse=reverse)]
    return tf.concat(parts[::-1] if reverse else parts, 0)


def _segment_max(values: tf.Tensor, segments: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    return floored(tf.math.unsorted_segment_max(values, segments, count))


def _segment_logsumexp(values: tf.Tensor, segments: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    peaks = _segment_max(values, segments, count)
    sums = tf.math.unsorted_segment_sum(tf.exp(values - tf.gather(peaks, segments)), segments, count)
    return floored(peaks + tf.math.log(sums))


def _at(table: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
    """[T, B, N] -> [T, E], by indices that run through B and N."""
    shape = tf.shape(table)
    return tf.gather(tf.reshape(table, [shape[0], shape[1] * shape[2]]), indices, axis=1)
