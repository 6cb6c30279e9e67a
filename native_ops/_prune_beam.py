"""Choosing the hypotheses of the next step of a beam search."""

from __future__ import annotations

import math

import tensorflow as tf

from returnn_tf.native_ops import _library
from returnn_tf.native_ops._arguments import Arguments, input_gradients

_IMPOSSIBLE = -1e30  # RTF_IMPOSSIBLE of kernels/search_api.h


@tf.autograph.experimental.do_not_convert
def prune_beam(
    logits: tf.Tensor,
    scores: tf.Tensor,
    ended: tf.Tensor,
    weights: tf.Tensor,
    end_label: int,
    *,
    logits_normalized: bool = False,
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """The K best continuations of each sequence's K hypotheses, best first.

    Args:
        logits: Those of the next label: [B, K, V].
        scores: The log probability of each hypothesis so far: [B, K].
        ended: int32 [B, K]. A hypothesis with 1 goes on with `end_label` alone, at no cost. So does one whose score is
            -1e30 or less.
        weights: Positive factors [B, K] of the new scores, which count only for the ranking. NaN ranks first.
        end_label: The label that ends a hypothesis.
        logits_normalized: Whether the logits are log probabilities already.

    Returns:
        For each new hypothesis [B, K]: its log probability, the one that it continues, and its label.

    Example:
        >>> from returnn_tf import native_ops
        >>> logits, scores = [[[0.0, 3.0, 2.0], [0.0, 0.0, 0.0]]], [[-1.0, -9.0]]
        >>> _, sources, labels = native_ops.prune_beam(logits, scores, [[0, 0]], tf.ones([1, 2]), end_label=0)
        >>> sources.numpy().tolist(), labels.numpy().tolist()
        ([[0, 0]], [[1, 2]])
    """
    args = Arguments("prune_beam")
    logits, scores = args.floats("logits", logits, "B K V"), args.floats("scores", scores, "B K")
    ended, weights = args.ints("ended", ended, "B K"), args.floats("weights", weights, "B K")
    if not 0 <= end_label < logits.shape[2]:
        raise ValueError(f"prune_beam: end_label is {end_label}, but the number of classes is {logits.shape[2]}")
    if ops := _library.ops_for(args.dtype):
        found = ops.returnn_prune_beam(logits, scores, ended, weights, end_label, logits_normalized=logits_normalized)
    else:
        log_probs = logits if logits_normalized else tf.nn.log_softmax(logits)
        found = _fallback(log_probs, scores, ended, weights, end_label)
    new_scores, sources, labels = (args.shaped(each, "B K") for each in found)
    return new_scores, sources, labels


def _fallback(
    log_probs: tf.Tensor, scores: tf.Tensor, ended: tf.Tensor, weights: tf.Tensor, end_label: int
) -> tuple[tf.Tensor, ...]:
    _, beam, classes = log_probs.shape
    count = min(beam or classes, classes)
    beam = beam or tf.shape(log_probs)[1]
    goes_on = tf.equal(ended, 0) & (scores > _IMPOSSIBLE)
    has_nan = goes_on & tf.reduce_any(tf.math.is_nan(log_probs), -1)
    scores, has_choice = tf.where(has_nan, math.nan, scores), (goes_on & ~has_nan)[..., None]
    best, labels = tf.math.top_k(log_probs, count)
    totals = scores[..., None] + tf.where(has_choice, best, 0.0)
    totals = tf.where(totals < _IMPOSSIBLE, _IMPOSSIBLE, totals)
    ranks = tf.where(tf.math.is_nan(totals), math.inf, totals * weights[..., None])
    ranks = tf.where(has_choice | tf.equal(tf.range(count), 0), ranks, -math.inf)
    shape = [-1, beam * count]
    _, picks = tf.math.top_k(tf.reshape(ranks, shape), beam)
    labels = tf.where(has_choice, labels, end_label)
    totals, labels = (tf.gather(tf.reshape(each, shape), picks, batch_dims=1) for each in (totals, labels))
    return totals, picks // count, labels


@tf.RegisterGradient("ReturnnPruneBeam")
def _gradient(op: tf.Operation, d_new_scores: tf.Tensor, *_: tf.Tensor) -> list[tf.Tensor | None]:
    (logits, scores, ended), (sources, labels) = op.inputs[:3], op.outputs[1:]
    places = tf.stack([tf.broadcast_to(tf.range(tf.shape(scores)[0])[:, None], tf.shape(scores)), sources, labels], -1)
    d_logits = tf.scatter_nd(places, d_new_scores, tf.shape(logits))
    d_scores = tf.reduce_sum(d_logits, -1)
    if not op.get_attr("logits_normalized"):
        d_logits -= d_scores[..., None] * tf.nn.softmax(logits)
    return input_gradients(op, tf.where(tf.equal(ended, 0)[..., None], d_logits, 0.0), d_scores, None, None, None)
