"""Norms, and normalisation over any axes of one example."""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf

from returnn_tf.base.errors import UserError
from returnn_tf.layers.basic.reduction import reduce
from returnn_tf.network import LayerContext, layer
from returnn_tf.tensor import Dim, Tensor, ops


@layer("norm", whole_sequences=True)
def norm(
    ctx: LayerContext,
    x: Tensor,
    *,
    axes: ops.AxisSpec = None,
    axis: ops.AxisSpec = None,
    param_shape: Dim | str | Sequence[Dim | str] = "F",
    scale: bool = True,
    bias: bool = True,
    epsilon: float = 1e-6,
) -> Tensor:
    """Zero mean and unit variance over `axes`, padding left out; then a learned `scale` and `bias` over `param_shape`.

    Over "F" this is layer normalisation, and over "TF" group normalisation with one group.
    """
    if (axes is None) == (axis is None):
        raise UserError("give either 'axes' or 'axis'.")
    dims = ops.find_dims(x, axis if axes is None else axes)
    centred = ops.elementwise(tf.subtract, x, ops.reduce(x, "mean", dims))
    variance = ops.reduce(centred.with_raw(tf.square(centred.raw)), "mean", dims)
    y = ops.elementwise(tf.multiply, centred, variance.with_raw(tf.math.rsqrt(variance.raw + epsilon)))
    shape = ops.find_dims(x, param_shape) if scale or bias else []
    if scale:
        y = ops.elementwise(tf.multiply, y, Tensor(ctx.param("scale", shape, 1), shape))
    return ops.elementwise(tf.add, y, Tensor(ctx.param("bias", shape, 0), shape)) if bias else y


@layer("math_norm", whole_sequences=True)
def math_norm(
    ctx: LayerContext,
    x: Tensor,
    *,
    p: float,
    axes: ops.AxisSpec = None,
    axis: ops.AxisSpec = None,
    keep_dims: bool = False,
) -> Tensor:
    """sum(|x| ** p) ** (1 / p) over `axes`."""
    # A root has no gradient at 0. Without `mask_padding`, later layers may read the norm of the padding as it is.
    powers = x.with_raw(tf.abs((ops.masked(x, 1) if ctx.run.mask_padding else x).raw_as(x.dims)) ** p)
    total = reduce(ctx, powers, mode="sum", axes=axes, axis=axis, keep_dims=keep_dims)
    is_zero = tf.equal(total.raw, 0)
    return total.with_raw(
        tf.where(is_zero, total.raw, tf.where(is_zero, tf.ones_like(total.raw), total.raw) ** (1 / p))
    )


@layer("batch_softmax", whole_sequences=True)
def batch_softmax(ctx: LayerContext, x: Tensor) -> Tensor:
    """One softmax over all frames and features of each sequence."""
    x = ops.masked(x.with_first(*x.batch_dims), x.raw.dtype.min, x.own_dims)
    return ops.elementwise(lambda raw, total: tf.exp(raw - total), x, ops.reduce(x, "logsumexp", x.own_dims))
