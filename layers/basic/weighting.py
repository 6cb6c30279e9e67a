"""Layers with a learned weight for each position along some axes."""

from __future__ import annotations

import math
from collections.abc import Sequence

import tensorflow as tf

from returnn_tf import nn
from returnn_tf.base.errors import UserError
from returnn_tf.layers.conv.sliding import make_slides
from returnn_tf.network import LayerContext, layer
from returnn_tf.tensor import Dim, Tensor, ops


@layer("elemwise_prod")
def elemwise_prod(ctx: LayerContext, x: Tensor, *, axes: ops.AxisSpec, size: Sequence[int] | None = None) -> Tensor:
    """`x` times weights over the static `axes`, which start as 1. `size` is only checked against those."""
    dims = sorted(ops.find_dims(x, axes), key=x.axis)
    if size is not None and list(size) != [dim.size for dim in dims]:
        raise UserError(f"'size' is {tuple(size)}, but the axes are {dims}.")
    return ops.elementwise(tf.multiply, x, Tensor(ctx.param("W", dims, 1.0), dims))


@layer("weighted_sum", whole_sequences=True)
def weighted_sum(
    ctx: LayerContext,
    x: Tensor,
    *,
    axes: ops.AxisSpec,
    padding: str | None = None,
    size: Sequence[int] | None = None,
    keep_dims: bool | None = None,
) -> Tensor:
    """A weighted sum, at first the mean, over whole static `axes` or over a window of `size` that slides along them.

    A window needs `padding`, and keeps the axes by default.
    """
    dims = sorted(ops.find_dims(x, axes), key=x.axis)
    if size is None and any(dim.size is None for dim in dims):
        raise UserError(f"the axes {dims} have no fixed size.", "Give a window by 'size' and 'padding'.")
    if size is not None and padding is None:
        raise UserError("the option 'padding' is missing.")
    shape = list(size or [dim.size or 0 for dim in dims])
    weights = ctx.param("W", shape, 1 / math.prod(shape))[..., None, None]
    slides, channel = make_slides(dims, shape, 1, 1, padding or "valid"), Dim(1, name="channel")
    signal = Tensor(x.raw[..., None], [*x.dims, channel], time_dim=x.time_dim, feature_dim=channel)
    y = nn.conv(signal, weights, slides, channel, use_mask=ctx.run.mask_padding)
    out_dims = {slide.dim: slide.out_dim for slide in slides}
    like = x.with_renamed(out_dims)
    y = Tensor.of(like, ops.squeeze(y, [channel]).raw_as(like.dims))
    if size is not None if keep_dims is None else keep_dims:
        return y
    if any(dim.size != 1 for dim in out_dims.values()):
        raise UserError(f"the axes of {y} are left with more than one entry.", "Set 'keep_dims'.")
    return ops.squeeze(y, list(out_dims.values()))
