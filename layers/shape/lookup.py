"""Layers that look values up: by their position, by their rank, or in a sorted sequence."""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf

from returnn_tf import nn
from returnn_tf.base.errors import UserError, unknown
from returnn_tf.network import LayerContext, layer
from returnn_tf.tensor import Dim, Tensor, current_run, ops
from returnn_tf.tensor.ops.broadcast import match_dims


@layer("gather", whole_sequences=True)
def gather(
    ctx: LayerContext, x: Tensor, *, position: Tensor | int, axis: ops.AxisSpec, clip_to_valid: bool = False
) -> Tensor:
    """`x` at `position` along `axis`. Dims of both are matched up; the other dims of `position` replace `axis`.

    With `clip_to_valid`, a position outside the sequence means its nearest frame. Without, one past the end of a
    sequence gives 0, and a negative one, or one past the end of a fixed axis, is an error.
    """
    dim = ops.find_dim(x, axis)
    indices = position if isinstance(position, Tensor) else Tensor(tf.constant(position))
    if not indices.raw.dtype.is_integer:
        raise UserError(f"the positions are {indices}, not whole numbers.", "Put a 'cast' layer before this one.")
    pairs = match_dims(indices.with_dims(indices.dims_without(dim)), x.with_dims(x.dims_without(dim)))
    indices = indices.renamed({a: b for a, b in pairs.items() if a.size == b.size and b is not x.feature_dim})
    if clip_to_valid:
        y = frames_at(x, dim, indices)
    elif ctx.run.mask_padding and ops.padded_dims([dim]) and set(ctx.run.sizes(dim).dims) <= {*x.dims, *indices.dims}:
        y = _frames_or_zeros(x, dim, _with_harmless_padding(indices, x, dim).cast(tf.int32))
    else:
        indices = _with_harmless_padding(indices, x, dim)
        y = ops.gather(x, dim, indices, nn.embedded if nn.is_embedding(x.raw, indices.raw) else None)
    new = [each for each in indices.own_dims if each is dim or each not in x.dims]
    # `ops.gather` puts the new dims right after the shared ones. Configs expect them in the place of the axis.
    before = [each for each in x.dims[: x.axis(dim)] if each not in indices.dims and not each.is_batch_like]
    rest = [each for each in y.own_dims if each not in (*indices.dims, *before)]
    return y.with_last(*before, *new, *rest) if new and before else y


def frames_at(x: Tensor, dim: Dim, indices: Tensor) -> Tensor:
    """`ops.gather`, where an index outside a sequence means its nearest frame. An empty one gives zeros."""

    def clipped(index: tf.Tensor, length: tf.Tensor) -> tf.Tensor:
        return tf.maximum(tf.minimum(tf.cast(index, tf.int32), length - 1), 0)

    return zero_where_empty(ops.gather(x, dim, ops.outer(clipped, indices, current_run().sizes(dim))), dim)


def zero_where_empty(y: Tensor, dim: Dim) -> Tensor:
    """`y` was taken from frames along `dim`. Of an empty sequence, that was its padding."""
    if not ops.padded_dims([dim]):
        return y
    has_frames = ops.outer(lambda length: length > 0, current_run().sizes(dim))
    return ops.where(has_frames, y, Tensor(tf.zeros([], y.raw.dtype)))


def _frames_or_zeros(x: Tensor, dim: Dim, indices: Tensor) -> Tensor:
    """`ops.gather`, with zeros past the end of a sequence, whether or not the batch has padding there."""
    y = ops.gather(x, dim, indices.with_raw(tf.minimum(indices.raw, tf.maximum(x.width(dim) - 1, 0))))
    is_inside = ops.outer(tf.less, indices, current_run().sizes(dim))
    return y.with_raw(tf.where(is_inside.raw_as(y.dims), y.raw, tf.zeros([], y.raw.dtype)))


def _with_harmless_padding(indices: Tensor, x: Tensor, dim: Dim) -> Tensor:
    """Padding may hold anything, but TensorFlow refuses an index that is out of range even there."""
    run = current_run()
    bound = [d for d in indices.dims if run.is_bound(d)]
    padded = [d for d in ops.padded_dims(bound) if set(run.sizes(d).dims) <= set(indices.dims)]
    if not padded:
        return indices
    inside = tf.clip_by_value(indices.raw, 0, tf.cast(tf.maximum(x.width(dim) - 1, 0), indices.dtype))
    return ops.where(ops.sequence_mask(*padded), indices, indices.with_raw(inside))


@layer("top_k", whole_sequences=True)
def top_k(
    ctx: LayerContext,
    x: Tensor,
    *,
    axis: ops.AxisSpec,
    k: Tensor | int | None = None,
    k_dim: Dim | None = None,
    sorted: bool = True,
) -> Tensor:
    """The `k` greatest values along `axis`, in descending order if `sorted`.

    The part "indices" says where they are. For a list of axes there are the parts "indices0", "indices1", ...
    A sequence with fewer than `k` values is filled up with the lowest number.
    """
    is_list = isinstance(axis, Sequence) and not isinstance(axis, str)
    dims = ops.find_dims(x, axis) if is_list else [ops.find_dim(x, axis)]
    k_dim = _k_dim(ctx, k, k_dim)
    lowest, count = x.raw.dtype.min if x.raw.dtype.is_integer else -float("inf"), ctx.run.width(k_dim)
    x = ops.masked(x, lowest, dims).with_last(*dims)
    rest = x.dims_without(*dims)
    flat = ops.flatten(x, [*([d] for d in rest), dims])
    if ops.padded_dims(dims):
        missing = tf.maximum(count - tf.shape(flat)[-1], 0)
        flat = tf.pad(flat, [*[[0, 0]] * len(rest), [0, missing]], constant_values=lowest)
    values, indices = tf.math.top_k(flat, count, sorted)
    for number, dim in reversed(list(enumerate(dims))):
        width = tf.maximum(x.width(dim), 1) if dim.size is None and number else x.width(dim)
        indices, along = (indices // width, indices % width) if number else (indices, indices)
        ctx.provide(f"indices{number}" if is_list else "indices", Tensor(along, [*rest, k_dim], sparse_dim=dim))
    return Tensor(values, [*rest, k_dim])


def _k_dim(ctx: LayerContext, k: Tensor | int | None, given: Dim | None) -> Dim:
    if k is None and not given:
        raise UserError("the option 'k' is missing.")
    dim = given or ctx.new_dim("top-k", k if isinstance(k, int) else None)
    if isinstance(k, int) and dim.size not in (None, k):
        raise UserError(f"'k' is {k}, but 'k_dim' is {dim}.")
    if k is not None and not ctx.run.is_bound(dim):
        ctx.run.bind(dim, k.cast(tf.int32) if isinstance(k, Tensor) else Tensor(tf.constant(k)))
    return dim


@layer("search_sorted", whole_sequences=True)
def search_sorted(
    ctx: LayerContext, *, sorted_sequence: Tensor, values: Tensor, axis: ops.AxisSpec = "T", side: str = "left"
) -> Tensor:
    """Where each of `values` would go in `sorted_sequence`, which ascends along `axis`: on the `side` of its equals."""
    if side.lower() not in ("left", "right"):
        raise unknown("side", side, ["left", "right"])
    dim = ops.find_dim(sorted_sequence, axis)
    values = ops.adapt(values, sorted_sequence.with_dims(sorted_sequence.dims_without(dim)))
    places = insertion_points(ops.masked(sorted_sequence, sorted_sequence.raw.dtype.max, [dim]), dim, values, side)
    return ops.outer(tf.minimum, places, ctx.run.sizes(dim))


def insertion_points(ascending: Tensor, dim: Dim, values: Tensor, side: str) -> Tensor:
    """`tf.searchsorted` along `dim`, padding included. The result has the other dims, then those of `values`."""
    rows = ascending.dims_without(dim)
    rest = values.dims_without(*rows)
    raw = tf.searchsorted(ops.flatten(ascending, [rows, [dim]]), ops.flatten(values, [rows, rest]), side.lower())
    return Tensor(ops.unflatten(raw, [*rows, *rest]), [*rows, *rest], time_dim=values.time_dim)
