"""Layers that cut a tensor into parts, or put several side by side."""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from returnn_tf.base.errors import UserError
from returnn_tf.network import LayerContext, Mode, layer
from returnn_tf.network.spec import Plan
from returnn_tf.tensor import Dim, DimKind, Template, Tensor, current_run, ops


@layer("split")
def split(
    ctx: LayerContext,
    x: Tensor,
    *,
    axis: ops.AxisSpec = None,
    num_splits: int | None = None,
    size_splits: Sequence[int] | None = None,
    out_dims: Sequence[Dim] | None = None,
) -> Tensor:
    """`x`, cut along a static `axis` (the features by default) into the parts "0", "1", ..."""
    dim = ops.find_dim(x, "F" if axis is None else axis)
    if not (num_splits or size_splits or out_dims):
        raise UserError("the parts are not described.", "Give 'num_splits', 'size_splits' or 'out_dims'.")
    sizes = [(dim.size or 0) // num_splits] * num_splits if num_splits else size_splits
    parts = out_dims or [ctx.new_dim(f"split{number}", size, dim.kind) for number, size in enumerate(sizes or ())]
    found = [part.size or 0 for part in parts]
    if sum(found) != dim.size or found != list(sizes or found):
        raise UserError(f"{dim} cannot be split into {num_splits or list(sizes or parts)} parts.")
    for number, (part, raw) in enumerate(zip(parts, tf.split(x.raw, found, x.axis(dim)), strict=True)):
        ctx.provide(str(number), Tensor.of(x.with_renamed({dim: part}), raw))
    return x


def _plan_concat(options: dict[str, Any], mode: Mode) -> Plan:
    if "axes" in options:
        return Plan(options)
    pairs = options["from"]
    if not pairs or not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
        raise UserError(f"'from' is {pairs!r}.", "Give pairs of a layer and its axis, as in [('a', 'F'), ('b', 'F')].")
    return Plan(options | {"from": [name for name, _ in pairs], "axes": [axis for _, axis in pairs]})


@layer("concat", whole_sequences=True, plan=_plan_concat)
def concat(
    ctx: LayerContext, *sources: Tensor, axes: Sequence[ops.AxisSpec] = (), allow_broadcast: bool = False
) -> Tensor:
    """The sources one after the other, each along its own axis. Sequences are joined without their padding.

    "from" holds pairs of a layer and its axis, unless `axes` lists those. With `allow_broadcast`, a source is repeated
    along the axes that only others have.
    """
    dims = [ops.find_dim(x, axis) for x, axis in zip(sources, axes, strict=True)]
    total, joined = functools.reduce(operator.add, dims), Dim(name="joined")
    parts = [x.renamed({dim: joined}) for x, dim in zip(sources, dims, strict=True)]
    common = ops.common_template(parts)
    if not allow_broadcast and any(len(x.own_dims) < len(common.own_dims) for x in parts):
        raise UserError(f"not every source has all axes of {common}.", "Set 'allow_broadcast'.")
    y = Tensor.of(common, tf.concat(_lined_up(parts, common), common.axis(joined)))
    y = _without_gaps(y, joined, dims, total) if ops.padded_dims(dims[:-1]) else y.renamed({joined: total})
    like = sources[0].with_renamed({dims[0]: total})
    return ops.alias_dim(Tensor.of(like, y.raw, y.dims), total, ctx.common.out_dim)


def _lined_up(sources: Sequence[Tensor], common: Template) -> list[tf.Tensor]:
    return [ops.expand_to(ops.adapt(x, common), common.dims).raw for x in sources]


def _without_gaps(y: Tensor, joined: Dim, dims: Sequence[Dim], total: Dim) -> Tensor:
    run, indices, end = current_run(), ops.positions(total), 0
    for dim in dims[:-1]:
        end += run.width(dim)
        gap = run.sizes(dim).with_raw(run.width(dim) - run.sizes(dim).raw)
        indices = ops.outer(lambda at, gap, end=end: tf.where(at >= end - gap, at + gap, at), indices, gap)
    moved = ops.gather(y, joined, indices.with_raw(tf.minimum(indices.raw, y.width(joined) - 1)))
    return ops.masked(moved, 0, [total]).with_last(*y.dims_replacing(joined, [total]))


@layer("stack")
def stack(ctx: LayerContext, *sources: Tensor, axis: int | None = None, out_spatial_dim: Dim | None = None) -> Tensor:
    """The sources along a new axis: at the position `axis`, or else after the spatial axes and before the features."""
    if not sources:
        raise UserError("this layer needs an input.", "Name one in 'from'.")
    common, dim = ops.common_template(sources), ctx.new_dim("stack", len(sources), DimKind.SPATIAL)
    spatial, counted = ops.find_dims(common, "spatial"), ops.find_dims(common, "*")
    if axis is None:
        position = common.axis(spatial[-1]) + 1 if spatial else len(common.dims) - bool(common.feature_dim)
    elif not -len(counted) - 1 <= axis <= len(counted):
        raise UserError(f"'axis' is {axis}, but the result has {len(counted) + 1} axes.")
    else:
        position = [*map(common.axis, counted), len(common.dims)][axis]
    dims = [*common.dims[:position], dim, *common.dims[position:]]
    return ops.alias_dim(Tensor.of(common, tf.stack(_lined_up(sources, common), position), dims), dim, out_spatial_dim)


@layer("tile")
def tile(
    ctx: LayerContext, x: Tensor, *, multiples: Mapping[Dim | str, int], out_dims: Mapping[Dim | str, Dim] | None = None
) -> Tensor:
    """`x` several times over along static axes: `multiples` says how often for each."""
    for axis, dim in {axis: ops.find_dim(x, axis) for axis, count in multiples.items() if count != 1}.items():
        if dim.size is None:
            raise UserError(f"only static axes can be tiled, and {dim} is none.", "A 'concat' layer joins sequences.")
        raw = tf.tile(x.raw, [multiples[axis] if each is dim else 1 for each in x.dims])
        longer = multiples[axis] * dim
        x = ops.alias_dim(Tensor.of(x.with_renamed({dim: longer}), raw), longer, (out_dims or {}).get(axis))
    return x


@layer("tile_features")
def tile_features(ctx: LayerContext, x: Tensor, *, repetitions: int = 1) -> Tensor:
    """The features `repetitions` times over."""
    return tile(ctx, x, multiples={"F": repetitions})
