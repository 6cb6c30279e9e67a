"""Layers that read the result of a search."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from returnn_tf.base.errors import UserError
from returnn_tf.network import LayerContext, Mode, layer
from returnn_tf.network.beams import Beam, select_hypotheses
from returnn_tf.network.spec import Plan
from returnn_tf.tensor import Tensor, batch_dim, ops


def _plan_in_loop(options: dict[str, Any], mode: Mode) -> Plan:
    return Plan(options, stays_in_loop=mode.search)


@layer("decide")
def decide(ctx: LayerContext, x: Tensor, *, length_normalization: bool = False) -> Tensor:
    """The best hypothesis, by its score or by that over its length. An input without a beam is passed on.

    "<layer>/scores" is the score that it has won with.
    """
    if not x.beam_dim:
        return x
    scores = _beam(ctx, x).scores
    if length_normalization:
        lengths = ctx.run.sizes(x.require_time_dim())
        scores = ops.elementwise(
            lambda score, length: score / tf.cast(tf.maximum(length, 1), tf.float32), scores, lengths
        )
    ctx.provide("scores", ops.reduce(scores, "max", [x.beam_dim]))
    best = select_hypotheses(x, ops.reduce(scores, "argmax", [x.beam_dim]), ctx.node.path).with_first(batch_dim)
    time_dim = best.time_dim
    if not time_dim or time_dim is x.time_dim:
        return best
    ctx.run.bind(time_dim, ctx.run.sizes(time_dim))
    return ops.gather(best, time_dim, ops.positions(time_dim))


@layer("decide_keep_beam", plan=_plan_in_loop)
def decide_keep_beam(ctx: LayerContext, x: Tensor) -> Tensor:
    """In a loop: the beam as it is in each step, not traced back from the final hypotheses."""
    return x


@layer("choice_get_beam_scores", plan=_plan_in_loop)
def choice_get_beam_scores(ctx: LayerContext, x: Tensor) -> Tensor:
    """The score of each hypothesis of the source."""
    return _beam(ctx, x).scores


@layer("choice_get_src_beams", plan=_plan_in_loop)
def choice_get_src_beams(ctx: LayerContext, x: Tensor) -> Tensor:
    """For each hypothesis of the source, the number of the one that it continues."""
    beam = _beam(ctx, x)
    assert beam.sources
    return beam.sources


def _beam(ctx: LayerContext, x: Tensor) -> Beam:
    if not x.beam_dim:
        raise UserError(f"the input {x} has no beam.", "Set 'only_on_search' on the layers that need one.")
    return ctx.builder.beams[x.beam_dim]
