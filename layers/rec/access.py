"""Layers that pass values into a loop, or read what a loop or a search has made."""

from __future__ import annotations

from typing import Any

from returnn_tf.base.errors import UserError
from returnn_tf.layers.shape.lookup import frames_at
from returnn_tf.network import LayerContext, Mode, layer
from returnn_tf.network.beams import select_hypotheses
from returnn_tf.network.options import as_list
from returnn_tf.network.spec import Plan
from returnn_tf.tensor import Dim, DimKind, Tensor, ops


def _plan_last_output(options: dict[str, Any], mode: Mode) -> Plan:
    return Plan(options | {"from": f"{options['rec_layer']}/{options['sub_layer_name']}"})


@layer("rec_last_output", whole_sequences=True, plan=_plan_last_output)
def rec_last_output(ctx: LayerContext, x: Tensor, *, rec_layer: str, sub_layer_name: str) -> Tensor:
    """The layer `sub_layer_name` in the unit of `rec_layer`, in the last step that each sequence's length covers."""
    dim = x.require_time_dim()
    lengths = ctx.run.sizes(dim)
    return frames_at(x, dim, lengths.with_raw(lengths.raw - 1))


def _plan_accumulated(options: dict[str, Any], mode: Mode) -> Plan:
    return Plan(options | {"from": [f"{name}/{options['sub_layer']}" for name in as_list(options["from"])]})


@layer("get_rec_accumulated", plan=_plan_accumulated)
def get_rec_accumulated(ctx: LayerContext, x: Tensor, *, sub_layer: str) -> Tensor:
    """The layer `sub_layer` in the unit of the source, in all steps. The name "source/sub_layer" means the same."""
    return x


def _plan_unstack(options: dict[str, Any], mode: Mode) -> Plan:
    if options.get("declare_rec_time"):
        raise UserError("'declare_rec_time' is not implemented.", "Give the rec layer that dim as its 'axis'.")
    return Plan(options)


@layer("rec_unstack", stateful=True, plan=_plan_unstack)
def rec_unstack(ctx: LayerContext, x: Tensor, *, axis: ops.AxisSpec = None, declare_rec_time: bool = False) -> Tensor:
    """In a loop: this step's frame of a sequence from outside, along `axis` or else along that of the rec layer."""
    if not ctx.node.owner:
        raise UserError("this layer has a meaning only in the unit of a 'rec' layer.")
    dim = ops.find_dim(x, axis or ctx.node.owner.options.get("axis") or "T")
    return ops.with_same_lengths(x, dim, ctx.step_dim) if ctx.step_dim else frames_at(x, dim, ctx.step_index())


@layer("split_batch_beam")
def split_batch_beam(ctx: LayerContext, x: Tensor, *, beam_dim: Dim | None = None) -> Tensor:
    """The hypotheses of a search along an ordinary axis, after the batch. The result has no beam."""
    if not x.beam_dim:
        raise UserError(f"the input {x} has no beam.", "Set 'only_on_search' on the layers that need one.")
    dim = beam_dim or ctx.new_dim("beam", x.beam_dim.size, DimKind.SPATIAL)
    if dim.size != x.beam_dim.size:
        raise UserError(f"'beam_dim' is {dim}, but the input is {x}.")
    y = select_hypotheses(x, ops.positions(dim), ctx.node.path)
    return y.with_first(*y.batch_dims, dim)


@layer("select_search_sources")
def select_search_sources(ctx: LayerContext, x: Tensor, *, search_choices: Tensor) -> Tensor:
    """`x` for each hypothesis of the layer `search_choices`."""
    y = ops.ensure_dims(x, *filter(None, [search_choices.beam_dim]))
    return y.with_first(*sorted(y.batch_dims, key=lambda dim: not dim.is_batch))
