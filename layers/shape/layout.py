"""Layers that change dims or dtypes, and leave the values as they are."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from returnn_tf.base.errors import UserError
from returnn_tf.network import LayerContext, layer
from returnn_tf.tensor import Dim, DimKind, Template, Tensor, current_run, ops


@layer("cast")
def cast(ctx: LayerContext, x: Tensor, *, dtype: str) -> Tensor:
    """The values in another dtype."""
    return x.cast(dtype)


@layer("transpose")
def transpose(ctx: LayerContext, x: Tensor, *, perm: Sequence[ops.AxisSpec] | Mapping[Any, ops.AxisSpec]) -> Tensor:
    """The axes in the order `perm`. A dict says for some axes which other takes their place."""
    if not isinstance(perm, Mapping):
        return x.with_last(*(ops.find_dim(x, axis) for axis in perm))
    moved = {ops.find_dim(x, place): ops.find_dim(x, axis) for place, axis in perm.items()}
    if len(set(moved.values())) < len(perm):
        raise UserError(f"'perm' names an axis of {x} twice.")
    rest = iter(x.dims_without(*moved.values()))
    return x.transposed([moved.get(dim) or next(rest) for dim in x.dims])


@layer("reshape", whole_sequences=True)
def reshape(
    ctx: LayerContext,
    x: Tensor,
    *,
    in_dims: Sequence[ops.AxisSpec],
    out_dims: Sequence[Dim | str],
    extra_deps: Sequence[Tensor] = (),
) -> Tensor:
    """`in_dims`, flattened in this order with their padding, as `out_dims`, to which `extra_deps` may give lengths."""
    old = [ops.find_dim(x, axis) for axis in in_dims]
    rest = x.dims_without(*old)
    position = min(map(x.axis, old), default=len(rest))
    before, after = rest[:position], rest[position:]
    dims = [*before, *(dim if isinstance(dim, Dim) else ops.find_dim(x, dim) for dim in out_dims), *after]
    return x.with_raw(ops.unflatten(x.raw_as([*before, *old, *after]), dims), dims)


@layer("expand_dims")
def expand_dims(ctx: LayerContext, x: Tensor, *, axis: int | str | None = None, dim: Dim | int = 1) -> Tensor:
    """`x` repeated along a new axis.

    That comes after the features for the `axis` "F", before them for "spatial" or "T", and for a number at that place,
    the batch being first. Without `axis`, the kind of `dim` decides between the first two.
    """
    name = axis.lower() if isinstance(axis, str) else axis
    if not isinstance(name, int | None) and name not in ("f", "feature", "spatial", "time", "t"):
        raise UserError(f"'axis' is 'F', 'spatial', 'T' or a number, not {axis!r}.")
    if not isinstance(dim, Dim):
        dim = ctx.new_dim("expand_dims", dim, DimKind.FEATURE if name in ("f", None) else DimKind.SPATIAL)
    if dim in x.dims:
        raise UserError(f"{x} has the dim {dim} already.")
    if isinstance(name, int):
        x = x.with_first(*x.batch_dims)
        hidden = len(x.dims) - len(ops.find_dims(x, "*"))
        position = len(x.dims) + 1 + name if name < 0 else name and name + hidden
    elif name is None:
        position = (
            0 if dim.is_batch else x.axis(x.feature_dim) if x.feature_dim and not dim.is_feature_dim() else len(x.dims)
        )
    elif name in ("f", "feature"):
        position = x.axis(x.feature_dim) + 1 if x.feature_dim else len(x.dims)
    else:
        position = x.axis(x.own_dims[-1]) if x.own_dims and not x.sparse_dim else len(x.dims)
    y = ops.expand_to(x, [*x.dims[:position], dim, *x.dims[position:]])
    if name in ("spatial", "time", "t") and not x.time_dim:
        return y.with_time_dim(dim)
    return y if name is None else _with_features_found_again(x, y)


@layer("squeeze")
def squeeze(
    ctx: LayerContext,
    x: Tensor,
    *,
    axis: ops.AxisSpec,
    enforce_batch_dim_axis: int | None = None,
    allow_no_op: bool = False,
) -> Tensor:
    """Drop axes of size 1, or with "auto" all of them. With `allow_no_op` there need be none."""
    x = x if enforce_batch_dim_axis is None else ops.with_batch_at(x, enforce_batch_dim_axis)
    dims = [dim for dim in x.own_dims if dim.size == 1] if axis == "auto" else ops.find_dims(x, axis)
    if any(dim.size not in (1, None) for dim in dims) or not (dims or allow_no_op or axis == "auto"):
        raise UserError(f"{axis!r} means {dims} in {x}, not axes of size 1.")
    return ops.squeeze(x, dims)


@layer("swap_axes")
def swap_axes(ctx: LayerContext, x: Tensor, *, axis1: ops.AxisSpec, axis2: ops.AxisSpec) -> Tensor:
    """Two axes change places. If "F" meant the last static axis, it means the one that is last now."""
    first, second = ops.find_dim(x, axis1), ops.find_dim(x, axis2)
    return _with_features_found_again(x, x.transposed([{first: second, second: first}.get(d, d) for d in x.dims]))


def _with_features_found_again(x: Tensor, y: Tensor) -> Tensor:
    """`y` with "F" by the default rule, unless `x` had it set against that rule."""
    if x.feature_dim is not Template(x.dims, x.dtype, time_dim=x.time_dim).feature_dim:
        return y
    return Tensor(y.raw, y.dims, sparse_dim=y.sparse_dim, time_dim=y.time_dim)


@layer("crop", whole_sequences=True)
def crop(ctx: LayerContext, x: Tensor, *, axis: ops.AxisSpec, start: int = 0, new_dim: Dim, value: float = 0) -> Tensor:
    """The frames from `start`, which may be negative, as many as `new_dim` holds. Outside the axis they are `value`."""
    return cropped(x, ops.find_dim(x, axis), start, new_dim, value)


def cropped(x: Tensor, dim: Dim, start: int, out_dim: Dim, value: float) -> Tensor:
    """See `crop`."""
    run, axis, raw = current_run(), x.axis(dim), x.raw
    have, wanted = run.width(dim), run.width(out_dim)
    if start or have is not wanted:
        is_static = isinstance(have, int) and isinstance(wanted, int)
        lacking = (max if is_static else tf.maximum)(start + wanted - have, 0)
        if start < 0 or not is_static or lacking:
            raw = ops.pad(x, dim, max(-start, 0), lacking, Dim(name="padded"), value).raw
        raw = raw[(*[slice(None)] * axis, slice(max(start, 0), max(start, 0) + wanted))]
    return Tensor.of(x.with_renamed({dim: out_dim}), raw)


@layer("join", whole_sequences=True)
def join(ctx: LayerContext, *sources: Tensor, axes: Sequence[ops.AxisSpec], new_dim: Dim) -> Tensor:
    """The sources one after the other, each along its one of `axes`, padding included."""
    if len(axes) != len(sources):
        raise UserError(f"'axes' needs one entry for each of the {len(sources)} sources, not {len(axes)}.")
    dims = [ops.find_dim(x, axis) for x, axis in zip(sources, axes, strict=True)]
    first = sources[0]
    raws = [ops.expand_to(x, first.dims_replacing(dims[0], [dim])).raw for x, dim in zip(sources, dims, strict=True)]
    return Tensor.of(first.with_renamed({dims[0]: new_dim}), tf.concat(raws, first.axis(dims[0])))
