"""Layers that cut sequences into overlapping pieces, and add such pieces up again."""

from __future__ import annotations

import tensorflow as tf

from returnn_tf.base.errors import UserError, unknown
from returnn_tf.layers.shape.indexing import into_segments
from returnn_tf.layers.shape.rebatching import into_batch, out_of_batch
from returnn_tf.network import LayerContext, layer
from returnn_tf.network.graph import Ref
from returnn_tf.tensor import Dim, Tensor, current_run, ops


@layer("time_chunking", whole_sequences=True)
def time_chunking(
    ctx: LayerContext, x: Tensor, *, chunk_size: int, chunk_step: int, axis: ops.AxisSpec = "T"
) -> Tensor:
    """Pieces of `chunk_size` frames, one every `chunk_step`, as the sequences of a larger batch. Time comes first.

    Each sequence has as many as the longest needs. With `mask_padding`, those that it does not need itself are empty.
    """
    run, dim = ctx.run, ops.find_dim(x, axis)
    chunks, frames = ctx.new_dim("chunks"), ctx.new_dim("frames")
    ctx.name_axis(frames, "{}:chunking")
    run.bind(chunks, Tensor(tf.maximum(run.width(dim) - chunk_size + chunk_step - 1, 0) // chunk_step + 1))
    starts = Tensor(ops.positions(chunks).raw * chunk_step, [chunks])

    def lengths(length: tf.Tensor, start: tf.Tensor) -> tf.Tensor:
        is_needed = tf.equal(start, 0) | (start - chunk_step + chunk_size < length) | (not run.mask_padding)
        return tf.where(is_needed, tf.clip_by_value(length - start, 0, chunk_size), 0)

    run.bind(frames, ops.outer(lengths, run.sizes(dim), starts), chunk_size)
    last = tf.maximum(run.width(dim) - 1, 0)
    indices = ops.outer(lambda start, at: tf.minimum(start + at, last), starts, ops.positions(frames))
    y = into_batch(ctx, ops.masked(ops.gather(x, dim, indices), 0, [frames]).with_time_dim(frames), chunks)
    time_dim = y.require_time_dim()
    return ops.alias_dim(y.with_first(time_dim, ops.find_dim(y, "B")), time_dim, ctx.common.out_dim)


@layer("time_unchunking", whole_sequences=True)
def time_unchunking(ctx: LayerContext, x: Tensor, *, chunking_layer: Ref) -> Tensor:
    """The inverse of the `time_chunking` layer `chunking_layer`. Where pieces overlap, it gives their mean."""
    node = chunking_layer.node
    if node.spec.function is not time_chunking:
        raise UserError(f"{chunking_layer!r} is no 'time_chunking' layer.")
    dim = ops.find_dim(ctx.get(node.sources[0]), node.options.get("axis", "T"))
    x, chunks, frames = out_of_batch(ctx, x.with_time_dim(ctx.get(chunking_layer).require_time_dim()))
    y = _overlapped(x, chunks, frames, dim, node.options["chunk_step"], 0, mean=True)
    return y.with_first(dim, ops.find_dim(y, "B"))


@layer("fold", whole_sequences=True)
def fold(
    ctx: LayerContext,
    x: Tensor,
    *,
    mode: str,
    in_spatial_dim: ops.AxisSpec,
    window_dim: ops.AxisSpec,
    out_spatial_dim: Dim | None = None,
    padding: str = "same",
    window_left: int | None = None,
    window_right: int | None = None,
    stride: int = 1,
) -> Tensor:
    """The inverse of `window`: for each frame, the "sum" or "mean" over the windows that hold it. Time comes first."""
    if mode not in ("sum", "mean"):
        raise unknown("mode", mode, ["sum", "mean"])
    if padding.lower() not in ("same", "valid"):
        raise unknown("padding", padding, ["same", "valid"])
    windows, frames = ops.find_dim(x, in_spatial_dim), ops.find_dim(x, window_dim)
    reach = ctx.run.width(frames) - 1
    if padding.lower() == "valid":
        left, out_dim = 0, windows * stride + (reach if isinstance(reach, int) else frames - 1)
    else:
        left = window_left if window_left is not None else reach // 2 if window_right is None else reach - window_right
        out_dim = windows * stride
    if out_spatial_dim and ctx.run.is_bound(out_spatial_dim):
        out_dim = out_spatial_dim
    y = _overlapped(x, windows, frames, out_dim, stride, left, mean=mode == "mean")
    return ops.alias_dim(y, out_dim, out_spatial_dim)


def _overlapped(
    x: Tensor, pieces: Dim, frames: Dim, out_dim: Dim, step: int, left: int | tf.Tensor, *, mean: bool
) -> Tensor:
    """The sum or mean of real frames, where the n-th piece begins at `n * step - left` along `out_dim`."""
    width = current_run().width(out_dim)
    places = ops.positions(pieces).raw[:, None] * step - left + ops.positions(frames).raw
    places = tf.where(places < width, places, -1)

    def summed(values: Tensor) -> Tensor:
        values = ops.masked(values, 0, [pieces, frames]).with_first(pieces, frames)
        like = values.with_dims(values.dims_without(frames)).with_renamed({pieces: out_dim})
        return Tensor.of(like, into_segments("sum", values.raw, places, width))

    y = summed(x).with_time_dim(out_dim) if x.time_dim in (pieces, frames) else summed(x)
    if not mean:
        return y
    return ops.elementwise(tf.math.divide_no_nan, y, summed(Tensor(tf.ones_like(places, x.dtype), [pieces, frames])))
