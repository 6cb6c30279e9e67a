"""Layers that cut frames out of an axis. Whatever lies outside a sequence reads as 0."""

from __future__ import annotations

import tensorflow as tf

from returnn_tf.base.errors import UserError
from returnn_tf.network import LayerContext, layer
from returnn_tf.tensor import Dim, DimKind, Tensor, ops


@layer("slice")
def slice_layer(
    ctx: LayerContext,
    x: Tensor,
    *,
    axis: ops.AxisSpec,
    slice_start: int | None = None,
    slice_end: int | None = None,
    slice_step: int | None = None,
) -> Tensor:
    """`x[slice_start:slice_end:slice_step]` along `axis`. A `slice_end` from 0 up gives a dynamic axis a fixed size."""
    dim, start, step = ops.find_dim(x, axis), slice_start or 0, slice_step or 1
    if dim.size is not None:
        picked = slice(slice_start, slice_end, step)
        size = len(range(dim.size)[picked])
        out_dim = dim if size == dim.size else ctx.new_dim("slice", size, dim.kind)
    elif start < 0 or (step < 0 and (start or slice_end is not None)):
        raise UserError(f"along the dynamic {dim}, a slice starts from 0 up, and can be reversed only as a whole.")
    elif step < 0 or (slice_end is not None and slice_end >= 0):
        out_dim = (
            ctx.new_dim("slice-end", len(range(start, slice_end, step)), dim.kind)
            if slice_end
            else dim.ceildiv(abs(step))
        )
        first = ctx.run.sizes(dim).with_raw(ctx.run.sizes(dim).raw - 1) if step < 0 else start
        indices = ops.elementwise(lambda at, offset: offset + at * step, ops.positions(out_dim), first)
        y = ops.gather_within(x, dim, indices).transposed(x.dims_replacing(dim, [out_dim]))
        return ops.alias_dim(Tensor.of(x.with_renamed({dim: out_dim}), y.raw), out_dim, ctx.common.out_dim)
    else:
        picked = slice(start, slice_end, step)
        out_dim = ((dim.sub_left(start) if start else dim) - -(slice_end or 0)).ceildiv(step)
    y = Tensor.of(x.with_renamed({dim: out_dim}), x.raw[(*[slice(None)] * x.axis(dim), picked)])
    return ops.alias_dim(y, out_dim, ctx.common.out_dim)


@layer("slice_nd", whole_sequences=True)
def slice_nd(
    ctx: LayerContext,
    x: Tensor,
    *,
    size: Tensor | Dim | int | None,
    start: Tensor | int | None = None,
    min_size: int | None = None,
    axis: ops.AxisSpec = "T",
    out_spatial_dim: Dim | None = None,
) -> Tensor:
    """`size` frames from `start`, both of which may differ between sequences. A `size` of None means all the rest.

    The frames of a `size` that is a layer or None are filled up to `min_size`.
    """
    run, dim = ctx.run, ops.find_dim(x, axis)
    first = start.cast(tf.int32) if isinstance(start, Tensor) else Tensor(tf.constant(start or 0))
    if size is None and dim.size is not None and not isinstance(start, Tensor):
        size = dim.size - (start or 0)
    if isinstance(size, Dim) and min_size:
        size = run.sizes(size) if size.size is None else max(size.size, min_size)
    if isinstance(size, Dim):
        out_dim = size
    elif isinstance(size, int):
        out_dim = ctx.new_dim("sliced-time", size, DimKind.SPATIAL)
    else:
        out_dim, counts = ctx.new_dim("sliced-time"), size or ops.elementwise(tf.subtract, run.sizes(dim), first)
        run.bind(out_dim, Tensor(tf.maximum(tf.cast(counts.raw, tf.int32), min_size or 0), counts.dims))
    if out_dim is not size:
        ctx.name_axis(out_dim, "sliced-time:{}")
    y = ops.gather_within(x, dim, ops.outer(tf.add, first, ops.positions(out_dim)))
    y = y.with_time_dim(first.time_dim or out_dim) if dim is x.time_dim else y
    return ops.alias_dim(y, out_dim, out_spatial_dim)


@layer("gather_nd")
def gather_nd(ctx: LayerContext, x: Tensor, *, position: Tensor) -> Tensor:
    """For each sequence, `x` at `position` along its first axis after the batch."""
    if not x.own_dims:
        raise UserError(f"the input {x} has no axis to pick from.")
    y = ops.gather_within(x, x.own_dims[0], position.cast(tf.int32))
    y = y.with_first(*y.batch_dims)
    return y.with_time_dim(position.time_dim) if position.time_dim else y
