"""Layers that lay the real frames of several axes along one, and take them apart again."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import tensorflow as tf

from returnn_tf.base.errors import UserError
from returnn_tf.network import LayerContext, layer
from returnn_tf.tensor import Dim, DimKind, Tensor, current_run, ops


class _Packing(NamedTuple):
    """`indices` [frames, 1] says where each packed frame came from, in the flattened `dims`."""

    dims: list[Dim]
    indices: tf.Tensor


@layer("boolean_mask", whole_sequences=True)
def boolean_mask(ctx: LayerContext, x: Tensor, *, mask: Tensor, dims: Sequence[ops.AxisSpec]) -> Tensor:
    """The real entries along `dims` for which `mask`, which has those dims, is true. They make the first axis."""
    order = [ops.find_dim(mask, axis) for axis in dims]
    if mask.dtype != "bool" or set(order) != set(mask.dims):
        raise UserError(f"the mask must be bool over {order}, but it is {mask}.")
    out_dim = ctx.common.out_dim or ctx.new_dim("mask")
    return _packed(x, _packing(ops.masked(mask, False), order, out_dim), out_dim)


@layer("flatten_batch", whole_sequences=True)
def flatten_batch(ctx: LayerContext, x: Tensor, *, axis: ops.AxisSpec = "T", batch_major: bool = True) -> Tensor:
    """The real frames along `axis` of all sequences as one batch: sequence by sequence, or else frame by frame."""
    batch, dim = ops.find_dim(x, "B"), ops.find_dim(x, axis)
    rows = list(dict.fromkeys([batch, *ctx.run.sizes(dim).dims]))
    order = [*rows, dim] if batch_major else [dim, *rows]

    def new_batch() -> Dim:
        packed = ctx.new_dim("packed-batch", kind=DimKind.BATCH)
        ctx.run.memo(("packing", packed), lambda: _packing(ops.sequence_mask(dim), order, packed))
        return packed

    # Layers that flatten the same dims give the same batch, so that their results can be combined.
    packed = ctx.run.memo(("packed batch", *order), new_batch)
    return _packed(x, _packing_of(packed), packed)


@layer("unflatten_batch", whole_sequences=True)
def unflatten_batch(ctx: LayerContext, x: Tensor) -> Tensor:
    """The inverse of `flatten_batch`."""
    packed = ops.find_dim(x, "B")
    (dims, indices), x = _packing_of(packed), x.with_first(packed)
    widths, rest = list(map(ctx.run.width, dims)), list(map(x.width, x.dims[1:]))
    flat = tf.scatter_nd(indices, x.raw, [tf.reduce_prod(widths), *rest])
    return x.with_raw(tf.reshape(flat, [*widths, *rest]), [*dims, *x.dims[1:]])


@layer("split_batch_time", whole_sequences=True)
def split_batch_time(ctx: LayerContext, x: Tensor, *, base: Tensor) -> Tensor:
    """Undo a `merge_dims` of batch and time, which are those of `base`."""
    time_dim = base.require_time_dim()
    x = x.with_first(merged := ops.find_dim(x, "B"))
    return ops.split_dim(x, merged, [ops.find_dim(base, "B"), time_dim]).with_time_dim(time_dim)


@layer("unflatten_nd", whole_sequences=True)
def unflatten_nd(
    ctx: LayerContext,
    x: Tensor,
    *,
    sizes: Tensor,
    num_axes: int,
    in_dim: ops.AxisSpec = "T",
    out_dims: Sequence[Dim] | None = None,
    declare_same_sizes_as: Mapping[int, Tensor] | None = None,
) -> Tensor:
    """Each sequence as an array with `num_axes` axes, of its own `sizes` [batch, num_axes], filled row by row.

    The new axes are `out_dims` or, by their numbers, the time axes of the layers in `declare_same_sizes_as`.
    """
    dim = ops.find_dim(x, in_dim)
    if len(sizes.own_dims) != 1 or sizes.own_dims[0].size not in (None, num_axes):
        raise UserError(f"'sizes' must hold {num_axes} numbers for each sequence, but it is {sizes}.")
    dims = list(out_dims or [ctx.new_dim(f"unflatten-nd:{number}") for number in range(num_axes)])
    for number, other in (declare_same_sizes_as or {}).items():
        dims[number] = other.require_time_dim()
    indices = Tensor(tf.constant(0))
    for number, new in enumerate(dims):
        lengths = ops.gather(sizes, sizes.own_dims[0], Tensor(tf.constant(number))).cast(tf.int32).with_sparse_dim(None)
        if not ctx.run.is_bound(new):
            ctx.run.bind(new, lengths)
        indices = ops.outer(lambda before, length, at: before * length + at, indices, lengths, ops.positions(new))
    y = ops.masked(ops.gather(x, dim, ops.masked(indices)), 0, dims)
    return y.with_first(*y.batch_dims, *dims)


def _packing(mask: Tensor, dims: list[Dim], out_dim: Dim) -> _Packing:
    indices = tf.cast(tf.where(ops.flatten(mask, [dims])), tf.int32)
    current_run().bind(out_dim, Tensor(tf.shape(indices)[0]))
    return _Packing(dims, indices)


def _packing_of(batch: Dim) -> _Packing:
    def refuse() -> _Packing:
        raise UserError(f"the batch {batch} does not come from a 'flatten_batch' layer.")

    return current_run().memo(("packing", batch), refuse)


def _packed(x: Tensor, packing: _Packing, out_dim: Dim) -> Tensor:
    rest = x.dims_without(*packing.dims)
    for dim in ops.padded_dims(rest):
        if set(current_run().sizes(dim).dims) & set(packing.dims):
            raise UserError(f"the lengths along {dim} would be lost by packing {packing.dims}.")
    flat = ops.flatten(x, [packing.dims, *([dim] for dim in rest)])
    return x.with_raw(tf.gather(flat, packing.indices[:, 0]), [out_dim, *rest])
