"""Computation on some of the frames only."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from returnn_tf.base.errors import UserError
from returnn_tf.layers.rec.stepping import take_nested_step
from returnn_tf.layers.rec.unit import export, known_length, prepend_initial, run_unit, steps_along
from returnn_tf.layers.shape.lookup import frames_at
from returnn_tf.network import LayerContext, Mode, layer
from returnn_tf.network.builder import Builder
from returnn_tf.network.graph import Ref, Role
from returnn_tf.network.spec import Plan, Unit
from returnn_tf.tensor import Dim, Template, Tensor, ops


def _plan(options: dict[str, Any], mode: Mode) -> Plan:
    if options.get("masked_from"):
        options = options | {"from": options["masked_from"], "mask": None}
    elif not options.get("mask"):
        raise UserError("the option 'mask' is missing.")
    return Plan(options, Unit(Unit.Kind.WRAPPED, {"output": options["unit"]}))


@layer("masked_computation", stateful=True, plan=_plan)
def masked_computation(
    ctx: LayerContext,
    x: Tensor | None = None,
    *,
    unit: Mapping[str, Any],
    mask: Tensor | None = None,
    masked_from: str | None = None,
    in_spatial_dim: Dim | None = None,
    out_spatial_dim: Dim | None = None,
) -> Tensor:
    """Apply the layer `unit` to the frames where `mask` is true.

    In a loop, the output and the state stay as they were in the other steps. Outside, the result is shorter: it has
    only those frames. `masked_from` gives them ready-packed, in place of "from" and `mask`.
    """
    if mask and mask.dtype != "bool":
        raise UserError(f"the mask is {mask}, not bool.", "Put a 'compare' layer before it.")
    dim = mask and ctx.sequence_dim(mask, in_spatial_dim or "T")
    if not mask:
        _run_on_sequence(ctx, x, {})
    elif not dim:
        take_nested_step(ctx, x, mask)
    else:
        mask = ops.masked(ops.ensure_dims(mask, dim), False, [dim])
        packed_dim = (
            ctx.new_dim("masked:time", kind=dim.kind) if dim is ctx.step_dim or not out_spatial_dim else out_spatial_dim
        )
        indices = _true_frames(ctx, mask, dim, packed_dim)

        def packed(value: Tensor) -> Tensor:
            """Its padding is zeros, not frames that were masked away: the unit may be unable to take those."""
            return ops.masked(ops.gather(value, dim, indices), 0, [packed_dim]) if dim in value.dims else value

        if x and x.time_dim and dim not in x.dims and dim is not ctx.step_dim:
            x = ops.with_same_lengths(x, x.time_dim, dim)
        x, imports = x and packed(x), {ref: packed(ctx.get(ref)) for ref in ctx.node.imports}
        if dim is ctx.step_dim:
            builder = run_unit(ctx, x, packed_dim, known_length(ctx, packed_dim), imports=imports)
            for ref in ctx.node.exports:
                holder = Ref(ctx.node) if ref == ctx.node.roots["output"] else ref
                ctx.builder.values[ref] = _spread(builder, holder, builder.get(ref), packed_dim, _counts(mask, dim))
        else:
            _run_on_sequence(ctx, x, imports)
    return ctx.builder.get(ctx.node.roots["output"])


@layer("unmask", stateful=True)
def unmask(ctx: LayerContext, x: Tensor, *, mask: Tensor, skip_initial: bool = False) -> Tensor:
    """Spread packed frames out to where `mask` is true, repeating the latest, after the source's initial output.

    With `skip_initial`, the source's first frame stands in for that output. In a loop, a mask from outside with a time
    axis has a frame for each step.
    """
    if mask.time_dim and ctx.node.owner and ctx.node.owner.spec.name == "rec" and ctx.step_dim not in mask.dims:
        mask = _along_steps(ctx, mask, mask.time_dim)
    dim = ctx.sequence_dim(mask)
    if not x.time_dim or x.time_dim is dim:
        return x
    if dim:
        counts = _counts(ops.ensure_dims(mask, dim), dim)
    else:
        counts = ops.elementwise(tf.add, mask.cast(tf.int32), ctx.state("count", Template(mask.dims, "int32")))
        ctx.set_state("count", counts)
    if skip_initial:
        y = frames_at(x, x.time_dim, counts)
    else:
        y = _spread(ctx.builder, ctx.node.sources[0], x, x.time_dim, counts)
    return y.with_first(dim) if dim else y


def _along_steps(ctx: LayerContext, x: Tensor, dim: Dim) -> Tensor:
    return ops.with_same_lengths(x, dim, ctx.step_dim) if ctx.step_dim else frames_at(x, dim, ctx.step_index())


def _run_on_sequence(ctx: LayerContext, x: Tensor | None, imports: Mapping[Ref, Tensor]) -> None:
    node = ctx.node
    if x and any(inner.origin for inner in node.body):
        time_dim = x.require_time_dim()
        step_dim = steps_along(ctx, time_dim)
        builder = run_unit(ctx, x.renamed({time_dim: step_dim}), step_dim, known_length(ctx, step_dim))
        return export(ctx, builder, step_dim, time_dim)
    builder = ctx.builder.child()
    builder.values.update(imports)
    for inner in node.body:
        builder.build(inner, (lambda _: x) if inner.role is Role.SOURCE else None)
    return ctx.builder.values.update({ref: builder.get(ref) for ref in node.exports})


def _true_frames(ctx: LayerContext, mask: Tensor, dim: Dim, packed_dim: Dim) -> Tensor:
    """The positions at which `mask` is true, along `packed_dim`, which gets its lengths here."""
    mask = mask.with_last(dim)
    ctx.run.bind(packed_dim, ops.reduce(mask.cast(tf.int32), "sum", [dim]))
    order = tf.argsort(tf.cast(~mask.raw, tf.int32), stable=True)
    return Tensor(order[..., : ctx.run.width(packed_dim)], [*mask.dims[:-1], packed_dim])


def _counts(mask: Tensor, dim: Dim) -> Tensor:
    return mask.with_raw(tf.cumsum(tf.cast(mask.raw, tf.int32), mask.axis(dim)))


def _spread(builder: Builder, ref: Ref, x: Tensor, packed_dim: Dim, counts: Tensor) -> Tensor:
    """The `counts`-th frames of `x`, where the 0th is the initial output of `ref`."""
    frames, longer = prepend_initial(builder, ref, x, packed_dim)
    return ops.gather(frames, longer, counts.with_raw(tf.minimum(counts.raw, frames.width(longer) - 1)))
