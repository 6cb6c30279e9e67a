"""Split and merge axes."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence

import tensorflow as tf

from returnn_tf.base.errors import UserError
from returnn_tf.network import LayerContext, layer
from returnn_tf.tensor import Dim, DimKind, Tensor, ops


@layer("split_dims")
def split_dims(
    ctx: LayerContext,
    x: Tensor,
    *,
    axis: ops.AxisSpec,
    dims: Sequence[int | Dim],
    pad_to_multiples: bool | None = None,
    pad_value: float = 0,
) -> Tensor:
    """Reshape `axis` into `dims`, of which one may be -1 for the rest. A dynamic axis is first padded to fit."""
    x = x.with_first(*x.batch_dims) if isinstance(axis, int) else x
    dim = ops.find_dim(x, axis)
    sizes = [part.size or -1 if isinstance(part, Dim) else part for part in dims]
    if dim.is_batch and x.beam_dim and sizes == [-1, x.beam_dim.size]:
        # RETURNN folds the beam into the batch, and this is how a config gets the hypotheses along an axis.
        hypotheses = dims[1] if isinstance(dims[1], Dim) else ctx.new_dim("split_dims1", sizes[1], DimKind.SPATIAL)
        return x.with_first(dim, x.beam_dim).renamed({x.beam_dim: hypotheses})
    fixed = math.prod(size for size in sizes if size > 0)
    if sizes.count(-1) > 1 or (dim.size is None and -1 not in sizes):
        raise UserError(f"{dim} cannot be split into {list(dims)}.", "Give -1 for exactly one of them.")
    rest = dim.ceildiv(fixed)
    is_ragged = ctx.run.mask_padding and not dim.is_batch and bool(ops.padded_dims([dim]))
    if -1 in sizes and fixed > 1 and (dim.is_dynamic if pad_to_multiples is None else pad_to_multiples):
        x = ops.masked(x, pad_value, [dim]) if ctx.run.mask_padding else x
        x = ops.pad(x, dim, 0, -x.width(dim) % fixed, padded := rest * fixed, pad_value)
        dim = padded
    elif fixed > 1 and is_ragged:
        x = _checked_for_multiples(ctx, x, dim, fixed)
    parts = [rest if size < 0 else ctx.new_dim(f"split_dims{i}", size, dim.kind) for i, size in enumerate(sizes)]
    if -1 in sizes and fixed > 1 and dim.kind is DimKind.SPATIAL:
        ctx.name_axis(rest, f"{{}}_split_dims{sizes.index(-1)}_rem")
    if is_ragged and math.prod(sizes[: sizes.index(-1)]) > 1:
        x = _open_gaps(ctx, x, dim, parts)
    y = ops.split_dim(x, dim, parts)
    for part, given in zip(parts, dims, strict=True):
        y = ops.alias_dim(y, part, given if isinstance(given, Dim) else None)
    return y


def _checked_for_multiples(ctx: LayerContext, x: Tensor, dim: Dim, factor: int) -> Tensor:
    """`x`. When the graph runs, it fails unless each sequence's own length is a multiple of `factor`."""
    lengths = ctx.run.sizes(dim).raw
    message = [f"without 'pad_to_multiples', the lengths along {dim} must be multiples of {factor}, but are", lengths]
    with tf.control_dependencies([tf.debugging.Assert(tf.reduce_all(tf.equal(lengths % factor, 0)), message, 20)]):
        return x.with_raw(tf.identity(x.raw))


def _open_gaps(ctx: LayerContext, x: Tensor, dim: Dim, parts: Sequence[Dim]) -> Tensor:
    """Move the frames to where a reshape into `parts` looks for them, so that a sequence splits by its own length."""
    frames = ops.positions(parts[0])
    for part in parts[1:]:
        frames = ops.outer(lambda at, size, inner: at * size + inner, frames, ctx.run.sizes(part), ops.positions(part))
    y = ops.gather(x, dim, ops.merge_dims(frames.with_last(*parts), parts, dim))
    return Tensor.of(x, y.with_last(*x.dims).raw, [*y.dims_without(*x.dims), *x.dims])


@layer("merge_dims")
def merge_dims(ctx: LayerContext, x: Tensor, *, axes: ops.AxisSpec, keep_order: bool | None = None) -> Tensor:
    """Reshape `axes` into one: in the order given with `keep_order` (default from version 6), else as they lie."""
    dims = ops.find_dims(x, axes)
    if not (ctx.run.behavior_version >= 6 if keep_order is None else keep_order):
        dims.sort(key=lambda dim: (not dim.is_batch, x.axis(dim)))
    if len(dims) < 2:
        return x
    merged = functools.reduce(operator.mul, dims)
    if merged.is_batch:
        ops.note_padding_read(dims)
    y = ops.merge_dims(x, dims, merged, at=x.feature_dim if x.feature_dim in dims else None)
    if not merged.is_batch and ops.padded_dims(dims[1:]):
        y = _close_gaps(y, merged, dims)
    return y if merged.is_batch else ops.alias_dim(y, merged, ctx.common.out_dim)


def _close_gaps(y: Tensor, merged: Dim, dims: Sequence[Dim]) -> Tensor:
    """Move the real frames to the front, as the padding of inner dims lies between them after a reshape."""
    real = ops.merge_dims(ops.ensure_dims(ops.sequence_mask(*ops.padded_dims(dims)), *dims), dims, merged)
    real = real.with_last(merged)
    order = real.with_raw(tf.argsort(tf.cast(~real.raw, tf.int32), stable=True))
    return ops.gather(y, merged, order).transposed(y.dims)
