"""Losses whose value and gradient come from elsewhere: from another layer, or from RASR.

They need no target. Given one, they report the share of frames whose best class is wrong.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from returnn_tf.base.errors import UserError
from returnn_tf.layers.alignment import path_losses, rasr
from returnn_tf.layers.alignment.rows import frames_of, lengths_of, unflattened
from returnn_tf.layers.losses.pairing import frame_errors, in_frames_of, lined_up
from returnn_tf.network import LayerContext, LossTerms, loss
from returnn_tf.network.exclusions import exclude
from returnn_tf.network.graph import Ref
from returnn_tf.tensor import Tensor, ops
from returnn_tf.tensor.ops.activations import with_identity_gradient

__all__ = ["fast_bw", "sprint", "via_layer"]


@loss("via_layer", whole_sequences=True)
def via_layer(
    ctx: LayerContext,
    output: Tensor,
    target: Tensor | None = None,
    *,
    align_layer: Ref | None = None,
    error_signal_layer: Ref | None = None,
    loss_wrt_to_act_in: bool | str = False,
) -> LossTerms:
    """The gradient is `error_signal_layer`, or the output minus `align_layer`; the score is that layer's own loss.

    `loss_wrt_to_act_in` sends the gradient to the input of the output's activation, and may name that for a check.
    A sequence for which the `fast_bw` layer has no path is counted and left out.
    """
    source = align_layer or error_signal_layer
    if not source or (align_layer and error_signal_layer):
        raise UserError("exactly one of 'align_layer' and 'error_signal_layer' is needed.")
    if (own_loss := Ref(source.node, "output_loss")) not in ctx.builder.values:
        hint = "Take a 'fast_bw' layer, or one that passes its loss on by 'eval_for_output_loss'."
        raise UserError(f"the layer {source.node.path!r} has no loss of its own.", hint)
    value, signal = ctx.get(own_loss), in_frames_of(output, ctx.get(source))
    if align_layer:
        signal = ops.elementwise(tf.subtract, output, signal)
    x = _before_activation(output, loss_wrt_to_act_in) if loss_wrt_to_act_in else output
    return LossTerms(_with_gradient(value, x, signal), _errors(output, target))


@loss("fast_bw", whole_sequences=True, mentions=[rasr.TAGS])
def fast_bw(
    ctx: LayerContext,
    output: Tensor,
    target: Tensor | None = None,
    *,
    sprint_opts: Mapping[str, Any],
    tdp_scale: float = 1.0,
) -> LossTerms:
    """Minus the log of the sum over all paths through RASR's automaton. A sequence without one is counted, left out."""
    rows = output.batch_dims
    automata = rasr.automata(ctx, sprint_opts, rows, tdp_scale)
    value, _, unalignable = path_losses.full_sum(*frames_of(ops.log_of(output)), automata)
    score = unflattened(value, rows)
    exclude([score], unflattened(unalignable, rows))
    return LossTerms(score, _errors(output, target))


@loss("sprint", whole_sequences=True, mentions=[rasr.TAGS])
def sprint(
    ctx: LayerContext, output: Tensor, target: Tensor | None = None, *, sprint_opts: Mapping[str, Any]
) -> LossTerms:
    """A criterion that RASR computes from the output of a softmax, such as sMBR. What it skips is left out."""
    logits = _before_activation(output, "softmax")
    rows, time, classes = output.batch_dims, output.require_time_dim(), output.require_feature_dim()
    scores = ops.flatten(ops.log_of(output), [rows, [time], [classes]])
    value, signal, skipped = rasr.loss_and_signal(ctx, sprint_opts, rows, scores, lengths_of(time, rows))
    score = _with_gradient(unflattened(value, rows), logits, unflattened(signal, [*rows, time, classes]))
    exclude([score], unflattened(skipped, rows), "sequences that RASR skipped")
    return LossTerms(score, _errors(output, target))


def _before_activation(output: Tensor, name: bool | str) -> Tensor:
    if not output.activated or name not in (True, output.activated.name):
        found = repr(output.activated.name) if output.activated else "none"
        raise UserError(f"the layer needs {'an' if name is True else f'the {name!r}'} activation, but has {found}.")
    return output.activated.input


def _with_gradient(value: Tensor, x: Tensor, signal: Tensor) -> Tensor:
    """`value`, whose gradient for `x` is `signal`."""
    zeros = x.with_raw(with_identity_gradient(tf.zeros_like(x.raw), x.raw))
    slopes = ops.elementwise(tf.multiply, zeros, ops.masked(signal.with_raw(tf.stop_gradient(signal.raw))))
    slope = ops.reduce(slopes, "sum", slopes.dims_without(*value.dims))
    return ops.elementwise(tf.add, value.with_raw(tf.stop_gradient(value.raw)), slope)


def _errors(output: Tensor, target: Tensor | None) -> Tensor | None:
    return frame_errors(*lined_up(output, target)) if target else None
