"""Layers that pick values by index, or put them there."""

from __future__ import annotations

import functools
import operator

import tensorflow as tf

from returnn_tf.base.errors import UserError, unknown
from returnn_tf.network import LayerContext, layer
from returnn_tf.tensor import Dim, Tensor, ops

_SCATTER_MODES = ("sum", "max", "min")


@layer("scatter_nd", whole_sequences=True)
def scatter_nd(
    ctx: LayerContext,
    x: Tensor,
    *,
    position: Tensor,
    position_axis: ops.AxisSpec,
    out_spatial_dim: Dim | None = None,
    output_dim_via_time_from: Tensor | None = None,
    filter_invalid_indices: bool = False,
    mode: str = "sum",
) -> Tensor:
    """The sum, max or min of the frames along `position_axis` that have the same `position`, unless it is negative.

    The result runs along `out_spatial_dim`, or along the time of the layer `output_dim_via_time_from`, in which case
    padded frames are left out. With `filter_invalid_indices`, so are positions beyond the end.
    """
    if mode not in _SCATTER_MODES:
        raise unknown("mode", mode, _SCATTER_MODES)
    if output_dim_via_time_from and not out_spatial_dim:
        out_spatial_dim = output_dim_via_time_from.require_time_dim()
        x, position = ops.adapt(x, position), ops.masked(position, -1)
    elif output_dim_via_time_from or not out_spatial_dim:
        raise UserError("give either 'out_spatial_dim' or 'output_dim_via_time_from'.")
    dim, size = ops.find_dim(position, position_axis), ctx.run.width(out_spatial_dim)
    position = ops.ensure_dims(position.cast(tf.int32), *x.batch_dims) if output_dim_via_time_from else position
    if filter_invalid_indices:
        position = position.with_raw(tf.where(position.raw < size, position.raw, -1))
    shared, rest = position.dims_without(dim), x.dims_without(*position.dims)
    indices = ops.flatten(position, [shared, [dim]])
    num_rows = functools.reduce(operator.mul, map(ctx.run.width, shared), 1)
    # An index beyond its own row is made one beyond all rows, which TensorFlow refuses.
    segments = tf.where(indices < size, indices + tf.range(num_rows)[:, None] * size, num_rows * size)
    raw = into_segments(
        mode, ops.flatten(x, [shared, [dim], rest]), tf.where(indices < 0, -1, segments), num_rows * size
    )
    dims = [*shared, out_spatial_dim, *rest]
    y = x.with_raw(ops.unflatten(raw, dims), dims)
    if output_dim_via_time_from:
        return y.transposed([*position.dims_replacing(dim, [out_spatial_dim]), *rest])
    return y.transposed(x.dims_replacing(dim, [out_spatial_dim])) if set(position.dims) <= set(x.dims) else y


def into_segments(mode: str, values: tf.Tensor, segments: tf.Tensor, count: tf.Tensor | int) -> tf.Tensor:
    """`tf.math.unsorted_segment_<mode>`, whose gradient would fail if `count` were 0."""
    reduced = getattr(tf.math, f"unsorted_segment_{mode}")(values, segments, tf.maximum(count, 1))
    rest = reduced.shape.rank - 1
    return tf.slice(reduced, [0] * (1 + rest), [count, *[-1] * rest])
