"""One step of beam search: the candidates that continue each hypothesis, and pruning them to the beam."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import tensorflow as tf

from returnn_tf import native_ops
from returnn_tf.base.errors import UserError
from returnn_tf.nn import kernels
from returnn_tf.tensor import Dim, Tensor, ops

IMPOSSIBLE = -1e30
"""The score of continuing a hypothesis that has ended. Those at or below half of it only fill up a wide beam."""


def log_add(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    """The logarithm of the sum of two probabilities, from theirs. It is never below `IMPOSSIBLE`."""
    a = tf.maximum(a, IMPOSSIBLE)
    return tf.maximum(a, b) + tf.math.softplus(-tf.abs(a - b))


class Picks(NamedTuple):
    """The new hypotheses [batch, beam]: their scores, the hypotheses they continue, and by which candidates."""

    scores: tf.Tensor
    sources: tf.Tensor
    candidates: tf.Tensor


class Candidates(NamedTuple):
    """The ways to continue each hypothesis: their scores, and their labels for each source (None: all, in order)."""

    scores: tf.Tensor
    labels: list[tf.Tensor] | None

    @staticmethod
    def all(log_probs: tf.Tensor) -> Candidates:
        return Candidates(log_probs, None)

    @staticmethod
    def combined(tops: Sequence[tuple[tf.Tensor, tf.Tensor]]) -> Candidates:
        """All combinations of the best scores and labels of each source. What follows is cheap for any vocabulary."""
        scores, labels = tops[0][0], [tops[0][1]]
        for values, indices in tops[1:]:
            old, new = scores.shape[-1], values.shape[-1]
            scores = tf.repeat(scores, new, -1) + tf.tile(values, [1, 1, old])
            labels = [*(tf.repeat(each, new, -1) for each in labels), tf.tile(indices, [1, 1, old])]
        return Candidates(scores, labels)

    def after_end(self, ended: tf.Tensor, end_label: int = 0) -> Candidates:
        """A hypothesis that has ended goes on in one way only: with `end_label`, at no cost."""
        ended = ended[..., None]
        scores = tf.where(ended, tf.one_hot(0, self.scores.shape[-1], 0.0, IMPOSSIBLE), self.scores)
        return Candidates(scores, self.labels and [tf.where(ended, end_label, each) for each in self.labels])

    def labels_of(self, picks: Picks) -> list[tf.Tensor]:
        """The labels of the new hypotheses, for each source. Those that only fill up the beam have label 0."""
        _, beam, count = self.scores.shape
        at = picks.sources * count + picks.candidates
        rows = [tf.reshape(each, [-1, beam * count]) for each in self.labels or []]
        labels = [tf.gather(each, at, batch_dims=1) for each in rows] or [picks.candidates]
        return [tf.where(picks.scores > IMPOSSIBLE / 2, each, 0) for each in labels]


def beam_step(
    log_probs: Tensor,
    scores: Tensor,
    ended: Tensor,
    *,
    beam_dim: Dim,
    vocab_dim: Dim,
    end_label: int,
    weights: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Continue each hypothesis by a label, and keep as many of the best results as the beam holds.

    Args:
        log_probs: Those of the next label, over the sequences, `beam_dim` and `vocab_dim`.
        scores: The log probability of each hypothesis so far.
        ended: Which hypotheses have ended. They go on with `end_label` alone, at no cost.
        beam_dim: The hypotheses, old and new.
        vocab_dim: The labels.
        end_label: The label that ends a hypothesis.
        weights: For length normalisation, a positive factor for each hypothesis. It counts only for the ranking.

    Returns:
        For each new hypothesis, best first: its log probability, the one that it continues, and its label.
    """
    rows = log_probs.dims_without(beam_dim, vocab_dim)

    def flat(x: Tensor) -> tf.Tensor:
        return ops.flatten(x, [rows, [beam_dim], *([[vocab_dim]] if vocab_dim in x.dims else [])])

    log_probs = log_probs.with_last(vocab_dim)
    logits, totals, dims = _logits_of(log_probs), flat(scores), [*rows, beam_dim]
    with native_ops.twins_only(not kernels.may_fuse_search()):
        totals, sources, labels = native_ops.prune_beam(
            flat(logits or log_probs),
            totals,
            tf.cast(flat(ended), tf.int32),
            flat(weights) if weights else tf.ones_like(totals),
            end_label,
            logits_normalized=not logits,
        )

    def shaped(raw: tf.Tensor, sparse_dim: Dim | None = None) -> Tensor:
        return Tensor(raw if len(rows) == 1 else ops.unflatten(raw, dims), dims, sparse_dim=sparse_dim)

    return shaped(totals), shaped(sources, beam_dim), shaped(labels, vocab_dim)


def _logits_of(log_probs: Tensor) -> Tensor | None:
    """What `log_probs` is the log softmax of, over its last axis, if that is known."""
    made = log_probs.activated
    return made.input if made and made.name == "log_softmax" and made.input.dims == log_probs.dims else None


def best_labels(log_probs: Tensor, count: int, flat: Callable[[Tensor], tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor]:
    """The log probabilities and the labels [batch, beam, count] of each hypothesis's best labels.

    `log_probs` has the labels last, and `flat` lays it out as [batch, beam, labels]. If it came out of a log softmax,
    one op takes the place of both, and writes no score for the other labels.
    """
    count, logits = min(count, log_probs.raw.shape[-1]), _logits_of(log_probs)
    if logits and kernels.may_fuse_search():
        return native_ops.best_labels(flat(logits), count)
    return tf.math.top_k(flat(log_probs), count)


def best_of(scores: tf.Tensor, size: int) -> Picks:
    """The `size` best of the candidates [batch, beam, candidates] of all hypotheses, best first."""
    _, beam, count = scores.shape
    flat = tf.reshape(scores, [-1, beam * count])
    if beam * count < size:
        flat = tf.pad(flat, [[0, 0], [0, size - beam * count]], constant_values=2 * IMPOSSIBLE)
    values, indices = tf.math.top_k(flat, size)
    return Picks(tf.maximum(values, 2 * IMPOSSIBLE), indices // count % beam, indices % count)


def best_of_each(scores: tf.Tensor, size: int, live: int | tf.Tensor) -> Picks:
    """The same number of continuations for each of the `live` hypotheses."""
    _, beam, count = scores.shape
    if size % beam:
        raise UserError(f"with 'keep_beams', the beam size {size} must be a multiple of the previous one, {beam}.")
    each = best_of(tf.reshape(scores, [-1, 1, count]), size)
    sources, ranks = tf.range(size) // (size // live), tf.range(size) % (size // live)
    values, candidates = (
        tf.gather(tf.reshape(x, [-1, beam * size]), sources * size + ranks, axis=1)
        for x in (each.scores, each.candidates)
    )
    return Picks(values, tf.broadcast_to(sources, tf.shape(values)), candidates)


def with_true_label(
    scores: tf.Tensor, size: int, labels: tf.Tensor, parents: tf.Tensor | None, live: int | tf.Tensor, exclusive: bool
) -> Picks:
    """Like `best_of`, but the last hypothesis follows the target's `labels`. If `exclusive`, no other one does.

    If an earlier choice in this step did not follow the target, `parents` has the sources of its hypotheses.
    """
    _, beam, count = scores.shape
    labels = tf.clip_by_value(labels, 0, count - 1)
    of_label = tf.gather(scores, labels, axis=2, batch_dims=1)
    source = tf.broadcast_to(live - 1, tf.shape(labels))
    if parents is not None:  # Take the best of those that it made of the true hypothesis.
        follows = tf.equal(parents, tf.reduce_max(parents, -1, keepdims=True))
        source = tf.argmax(tf.where(follows, of_label, 4 * IMPOSSIBLE), -1, tf.int32)
    true = Picks(tf.gather(of_label, source, batch_dims=1), source, labels)
    if exclusive:
        is_true = tf.one_hot(source, beam, True, False)[..., None] & tf.one_hot(labels, count, True, False)[:, None]
        scores = tf.where(is_true, 2 * IMPOSSIBLE, scores)
    return Picks(*(tf.concat([a[:, :-1], b[:, None]], 1) for a, b in zip(best_of(scores, size), true, strict=True)))
