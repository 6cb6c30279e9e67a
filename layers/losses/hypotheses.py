"""Losses on the results of a search."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import tensorflow as tf

from returnn_tf.base.errors import UserError, unknown
from returnn_tf.layers.alignment.rows import labels_of, unflattened
from returnn_tf.network import LayerContext, LossTerms, loss
from returnn_tf.network.graph import Ref
from returnn_tf.network.options import parse_loss
from returnn_tf.tensor import Tensor, ops

__all__ = ["bleu", "expected_loss", "search_score"]

_BLEU_ORDER = 4


@loss("expected_loss", whole_sequences=True)
def expected_loss(
    ctx: LayerContext,
    output: Tensor,
    target: Tensor,
    *,
    loss: Mapping[str, Any],
    loss_kind: str,
    norm_scores: bool = True,
    norm_scores_stop_gradient: bool = True,
    divide_beam_size: bool = True,
    subtract_average_loss: bool = True,
    loss_correction_grad_only: bool = False,
) -> LossTerms:
    """Minimum risk: the "value" or "error" of another `loss` for each hypothesis, weighted by its probability."""
    scores = _beam_scores(ctx, output)
    if loss_kind not in ("value", "error"):
        raise unknown("loss_kind", loss_kind, ["value", "error"])
    spec, shared, options = parse_loss(loss.get("class"), {key: v for key, v in loss.items() if key != "class"})
    terms = spec.function(ctx, output, *[target][: spec.takes_target], **options)
    inner = terms.score if loss_kind == "value" else terms.error
    if inner is None or shared.changes_the_sum:
        raise UserError(f"the inner loss {dict(loss)} has no plain {loss_kind} for each hypothesis.")
    risks = ops.reduce(inner.cast(tf.float32), "sum", inner.own_dims).raw_as(scores.dims)
    log_weights = scores.raw
    if norm_scores:
        total = tf.reduce_logsumexp(log_weights, -1, keepdims=True)
        log_weights -= tf.stop_gradient(total) if norm_scores_stop_gradient else total
    weights = tf.exp(log_weights)
    baseline = tf.stop_gradient(tf.reduce_mean(risks, -1, keepdims=True)) if subtract_average_loss else 0.0
    value = tf.reduce_sum((risks - baseline) * weights, -1)
    if loss_correction_grad_only:
        value += tf.stop_gradient(tf.reduce_sum(baseline * weights, -1))
    return LossTerms(Tensor(value / scores.dims[-1].size if divide_beam_size else value, scores.dims[:-1]))


@loss("search_score")
def search_score(ctx: LayerContext, output: Tensor) -> LossTerms:
    """Minus the scores of the layer's hypotheses or, on a `decide` layer, of the best one."""
    decided = ctx.builder.values.get(Ref(ctx.node.sources[0].node, "scores"))
    scores = decided if decided and not output.beam_dim else _beam_scores(ctx, output)
    return LossTerms(scores.with_raw(-scores.raw))


def _beam_scores(ctx: LayerContext, output: Tensor) -> Tensor:
    if not output.beam_dim:
        hint = "Take it from a search, as in 'extra.search:output'."
        raise UserError(f"the layer's output {output} has no beam.", hint)
    return ctx.builder.beams[output.beam_dim].scores


@loss("bleu", whole_sequences=True)
def bleu(ctx: LayerContext, output: Tensor, target: Tensor) -> LossTerms:
    """Minus each sequence's BLEU (Papineni et al., 2002) on labels, as an error. It has no score.

    The k-th order without a match counts 2^-k matches, and an order longer than the hypothesis has precision 1.
    """
    rows = output.batch_dims
    (found, length), (wanted, wanted_length) = labels_of(output, rows), labels_of(target, rows)
    log_precision, discount = 0.0, 1.0
    for order, matches in enumerate(_ngram_matches(found, length, wanted, wanted_length)):
        possible = tf.cast(length - order, tf.float32)
        discount = tf.where(matches > 0, discount, discount / 2)
        log_precision += tf.where(possible > 0, tf.math.log(tf.where(matches > 0, matches, discount) / possible), 0.0)
    log_brevity = tf.minimum(1 - tf.cast(wanted_length / length, tf.float32), 0.0)
    return LossTerms(
        error=unflattened(tf.where(length > 0, -tf.exp(log_precision / _BLEU_ORDER + log_brevity), 0.0), rows)
    )


def _ngram_matches(a: tf.Tensor, a_lengths: tf.Tensor, b: tf.Tensor, b_lengths: tf.Tensor) -> Iterator[tf.Tensor]:
    """For each order from 1 up: how many n-grams each row of `a` shares with that of `b`, as floats [N]."""
    labels = tf.concat([a, b], 1)
    remaining = tf.concat([n[:, None] - tf.range(tf.shape(x)[1]) for x, n in [(a, a_lengths), (b, b_lengths)]], 1)
    rows = tf.zeros_like(labels) + tf.range(tf.size(a_lengths))[:, None]
    is_in_a = tf.zeros_like(labels) + tf.range(tf.shape(labels)[1]) < tf.shape(a)[1]
    labels, remaining, rows, is_in_a = (tf.reshape(x, [-1]) for x in (labels, remaining, rows, is_in_a))
    ids = rows  # equal just for the places in one row at which equal n-grams begin
    for order in range(_BLEU_ORDER):
        last = tf.cast(tf.pad(labels, [[0, order]])[order:], tf.int64)
        distinct, ids = tf.unique(tf.cast(ids, tf.int64) * 2**32 + last)
        in_a, in_b = (
            tf.math.unsorted_segment_sum(tf.cast(side & (remaining > order), tf.float32), ids, tf.size(distinct))
            for side in (is_in_a, ~is_in_a)
        )
        owners = tf.math.unsorted_segment_max(rows, ids, tf.size(distinct))
        yield tf.math.unsorted_segment_sum(tf.minimum(in_a, in_b), owners, tf.size(a_lengths))
