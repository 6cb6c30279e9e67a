"""Layers that count."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from returnn_tf.base.errors import UserError
from returnn_tf.layers.basic.sources import find_axis
from returnn_tf.network import LayerContext, layer
from returnn_tf.tensor import Dim, DimKind, Tensor, ops


@layer("range")
def range_layer(
    ctx: LayerContext,
    *,
    limit: float,
    start: float = 0,
    delta: float = 1,
    dtype: str | None = None,
    sparse: bool = False,
    out_spatial_dim: Dim | None = None,
) -> Tensor:
    """The numbers from `start` in steps of `delta`, short of `limit`: int32 if these three are whole, else float32."""
    if not delta:
        raise UserError("'delta' must not be 0.")
    is_whole = all(number == int(number) for number in (start, limit, delta))
    values = np.arange(start, limit, delta).astype(dtype or ("int32" if is_whole else "float32"))
    dim = ctx.new_dim("range", len(values), DimKind.SPATIAL)
    labels = ctx.new_dim("range-indices", int(values.max(initial=0)) + 1) if sparse else None
    return ops.alias_dim(Tensor(tf.constant(values), [dim], sparse_dim=labels), dim, out_spatial_dim)


@layer("range_in_axis", whole_sequences=True)
def range_in_axis(
    ctx: LayerContext,
    *sources: Tensor,
    axis: ops.AxisSpec,
    dtype: str = "int32",
    sparse: bool = False,
    keepdims: bool = False,
    unbroadcast: bool = False,
) -> Tensor:
    """0, 1, 2, ... along `axis`, which may also be "sparse_dim". A Dim needs no source.

    The result has no other axis, so `keepdims` and `unbroadcast` must be off.
    """
    if keepdims or unbroadcast:
        name = "keepdims" if keepdims else "unbroadcast"
        raise UserError(f"{name!r} is not implemented.", "Leave it out: layers broadcast by dim.")
    return _positions(find_axis(sources, axis), dtype, sparse)


@layer("range_from_length", whole_sequences=True)
def range_from_length(
    ctx: LayerContext,
    x: Tensor,
    *,
    dtype: str = "int32",
    sparse: bool = False,
    out_spatial_dim: Dim | None = None,
    min_width: int = 0,
) -> Tensor:
    """0, 1, 2, ... along a dim whose lengths are `x`, padded to at least `min_width`. A given dim keeps known ones."""
    dim = out_spatial_dim or _measured_dim(ctx, x) or ctx.new_dim("input_len")
    if not ctx.run.is_bound(dim):
        sizes = x.with_raw(tf.maximum(x.cast(tf.int32).raw, 0)).with_sparse_dim(None)
        ctx.run.bind(dim, sizes, tf.maximum(tf.reduce_max(ops.masked(sizes).raw), min_width))
    return _positions(dim, dtype, sparse)


def _measured_dim(ctx: LayerContext, lengths: Tensor) -> Dim | None:
    """The dim whose very lengths these are, if a "length" layer gave them."""
    inputs = (ctx.builder.values.get(ref) for ref in ctx.node.sources[0].node.sources)
    dims = (dim for x in inputs if x for dim in x.dims if dim.is_dynamic and ctx.run.is_bound(dim))
    return next((dim for dim in dims if ctx.run.sizes(dim).raw is lengths.raw), None)


def _positions(dim: Dim, dtype: str, sparse: bool) -> Tensor:
    positions = ops.positions(dim).cast(dtype)
    return positions.with_sparse_dim(dim) if sparse else positions
