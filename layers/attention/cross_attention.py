"""The parts of attention over another sequence."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from returnn_tf import nn
from returnn_tf.base.errors import UserError
from returnn_tf.base.log import log
from returnn_tf.network import LayerContext, layer
from returnn_tf.tensor import Dim, DimKind, Tensor, ops
from returnn_tf.tensor.ops.broadcast import match_dims

_UNSET: Any = object()


@layer("dot")
def dot(
    ctx: LayerContext,
    *sources: Tensor,
    reduce: ops.AxisSpec = None,
    red1: ops.AxisSpec = None,
    red2: ops.AxisSpec = None,
    var1: ops.AxisSpec = _UNSET,
    var2: ops.AxisSpec = _UNSET,
    add_var2_if_empty: bool | None = None,
    use_mask: bool = True,
    debug: bool = False,
) -> Tensor:
    """The product of two sources, summed over `red1` of the first and `red2` of the second (or `reduce` of both).

    `var1` and `var2` are the axes that only one of them has; all others are paired. Before behaviour version 3 the
    defaults are those of a matrix product, with an axis of size 1 for an empty `var2`; from then on, "auto".
    `debug` logs the dims.
    """
    if len(sources) != 2:
        raise UserError(f"this layer takes two sources, not {len(sources)}.")
    a, b = sources
    is_old = ctx.run.behavior_version < 3 and "auto" not in (var1, var2)
    red1, red2 = (next((axis for axis in axes if axis is not None), None) for axes in [(reduce, red1), (reduce, red2)])
    if not is_old and None in (red1, red2):
        raise UserError("the option 'reduce' is missing.")
    reduced_a, reduced_b = (
        ops.find_dims(a, -1 if red1 is None else red1),
        ops.find_dims(b, -2 if red2 is None else red2),
    )
    if [dim.size for dim in reduced_a] != [dim.size for dim in reduced_b]:
        raise UserError(f"the axes to sum over do not match: {reduced_a} of {a}, and {reduced_b} of {b}.")
    free_a, free_b = [], []
    if is_old or not any(var is _UNSET or var == "auto" for var in (var1, var2)):
        free_a = [dim for dim in ops.find_dims(a, -2 if var1 is _UNSET else var1) if not dim.is_batch_like]
        free_b = [dim for dim in ops.find_dims(b, -1 if var2 is _UNSET else var2) if not dim.is_batch_like]
    # Axes of the second source that must stay apart from the first's, though they have the same dim, get their own.
    for index, dim in enumerate(free_b):
        if dim in a.dims:
            free_b[index] = ctx.new_dim(f"{dim.name}:var2", dim.size, dim.kind)
            b = ops.alias_dim(b, dim, free_b[index])
    b = b.renamed(dict(zip(reduced_b, reduced_a, strict=True)))
    rest_a, rest_b = a.with_dims(a.dims_without(*free_a)), b.with_dims(b.dims_without(*free_b))
    b = b.renamed({old: new for old, new in match_dims(rest_b, rest_a).items() if old.size == new.size})
    is_matrix = len(b.dims) == 2 and None not in b.shape and reduced_a == [b.dims[0]] and b.dims[1] not in a.dims
    if is_matrix and a.dtype == "float32" and b.dims[0] in a.own_dims and a.time_dim is not b.dims[0]:
        y = nn.linear(a.with_feature_dim(b.dims[0]), b.raw, b.dims[1])
    else:
        y = nn.dot(a, b, reduced_a, use_mask=use_mask)
    if debug and not ctx.builder.is_scratch:
        log.info("%s: %s times %s over %s gives %s", ctx.node.path, a, b, reduced_a, y)
    if is_old and not free_b and add_var2_if_empty is not False:
        free_b = [ctx.new_dim("dummy-var2", 1, DimKind.SPATIAL)]
    return _ending_with(y, [*free_a, *free_b])


def _ending_with(y: Tensor, dims: Sequence[Dim]) -> Tensor:
    """`y` with `dims` as its last own dims. Beams and steps stay where they are, which saves a transposition."""
    y = ops.expand_to(y, [*y.dims, *(dim for dim in dims if dim not in y.dims)])
    y = y if y.own_dims[len(y.own_dims) - len(dims) :] == list(dims) else y.with_last(*dims)
    return Tensor(y.raw, y.dims, time_dim=y.time_dim)


@layer("softmax_over_spatial", whole_sequences=True)
def softmax_over_spatial(
    ctx: LayerContext,
    x: Tensor,
    *,
    axis: ops.AxisSpec = "T",
    energy_factor: float | None = None,
    start: Tensor | None = None,
    window_start: Tensor | int | None = None,
    window_size: Tensor | int | None = None,
    use_time_mask: bool | None = None,
    log_space: bool = False,
) -> Tensor:
    """Attention weights: the softmax over `axis`, which comes last, of the frames from `start` or in the window."""
    dim = ops.find_dim(x, axis)
    if (window_start is None) != (window_size is None):
        raise UserError("'window_start' and 'window_size' go together.")
    x = x.with_raw(x.raw * energy_factor) if energy_factor else x
    positions, never = ops.positions(dim), x.raw.dtype.min
    if start:
        x = ops.where(ops.elementwise(tf.greater_equal, positions, start), x, never)
    if window_start is not None and window_size is not None:
        first = window_start.cast(tf.int32) if isinstance(window_start, Tensor) else window_start
        offsets = ops.elementwise(tf.subtract, positions, first)
        x = ops.where(ops.elementwise(lambda at, size: (at >= 0) & (at < size), offsets, window_size), x, never)
    return ops.softmax(x, dim, log=log_space, use_mask=use_time_mask is not False or ctx.run.mask_padding)


@layer("generic_attention", whole_sequences=True)
def generic_attention(ctx: LayerContext, *, weights: Tensor, base: Tensor, auto_squeeze: bool = True) -> Tensor:
    """The sum of the frames of `base`, by `weights`. Further axes of `base`, such as heads, pair with the weights'."""
    time_dim, feature_dim = base.require_time_dim(), base.require_feature_dim()
    if time_dim not in weights.dims:
        weights = weights.renamed({weights.require_time_dim(): time_dim})
    unpaired = [dim for dim in base.own_dims if dim not in (time_dim, feature_dim) and dim not in weights.dims]
    pairs, singles = {}, []
    for dim in reversed([dim for dim in weights.own_dims if dim not in base.dims_without(feature_dim)]):
        if unpaired and unpaired[-1].size == dim.size:
            pairs[dim] = unpaired.pop()
        elif dim.size == 1 and auto_squeeze:
            singles.append(dim)
    if unpaired:
        raise UserError(f"the weights {weights} have no axis for {unpaired[-1]} of the base {base}.")
    weights = ops.squeeze(weights, singles).renamed(pairs)
    weights = weights.with_first(*(dim for dim in weights.dims if dim.is_batch))
    return nn.dot(weights, base, [time_dim]).with_feature_dim(feature_dim)


@layer("dot_attention", whole_sequences=True)
def dot_attention(
    ctx: LayerContext, x: Tensor, *, base: Tensor, base_ctx: Tensor, energy_factor: float | None = None
) -> Tensor:
    """Attention with the input as the query, `base_ctx` as the keys and `base` as the values."""
    time_dim, key_dim = base.require_time_dim(), base_ctx.require_feature_dim()
    keys = ops.with_same_lengths(base_ctx, base_ctx.require_time_dim(), time_dim)
    energy = nn.dot(ops.alias_dim(x, x.require_feature_dim(), key_dim), keys, [key_dim])
    weights = ops.softmax(energy.with_raw(energy.raw * (energy_factor or 1)), time_dim)
    return nn.dot(weights, base, [time_dim])
