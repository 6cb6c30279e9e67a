"""Attention mechanisms that are one layer each."""

from __future__ import annotations

import math

import tensorflow as tf

from returnn_tf.base.errors import UserError
from returnn_tf.layers.shape.lookup import frames_at
from returnn_tf.network import LayerContext, layer
from returnn_tf.tensor import DimKind, Tensor, ops


@layer("concat_attention", whole_sequences=True)
def concat_attention(ctx: LayerContext, x: Tensor, *, base: Tensor, base_ctx: Tensor) -> Tensor:
    """Additive attention (Bahdanau et al., 2015) over `base`, with the energies v . tanh(base_ctx + x)."""
    time_dim, key_dim = base.require_time_dim(), base_ctx.require_feature_dim()
    keys = ops.with_same_lengths(base_ctx, base_ctx.require_time_dim(), time_dim)
    hidden = ops.outer(lambda a, b: tf.tanh(a + b), keys, ops.alias_dim(x, x.require_feature_dim(), key_dim))
    energy = ops.dot(hidden, Tensor(ctx.param("v", [key_dim]), [key_dim]), [key_dim])
    return ops.dot(ops.softmax(energy, time_dim), base, [time_dim])


@layer("gauss_window_attention", whole_sequences=True)
def gauss_window_attention(
    ctx: LayerContext,
    x: Tensor,
    *,
    base: Tensor,
    window_size: int,
    std: float = 1.0,
    inner_size: int | None = None,
    inner_size_step: float = 0.5,
) -> Tensor:
    """The `window_size` frames of `base` around the position `x`, weighted by the normal density and summed.

    With `inner_size` there is an axis of that many results, centred on x + i * inner_size_step - inner_size / 2.
    """
    if any(dim.size != 1 for dim in x.own_dims):
        raise UserError(f"the input must be one position, but it is {x}.")
    centre, window = ops.squeeze(x, x.own_dims), ctx.new_dim("window", window_size, DimKind.SPATIAL)
    first = centre.with_raw(tf.cast(tf.round(centre.raw), tf.int32) - window_size // 2)
    places = ops.outer(tf.add, first, ops.positions(window))
    if inner_size:
        inner = ops.positions(ctx.new_dim("inner", inner_size, DimKind.SPATIAL)).cast(x.dtype)
        centre = ops.outer(lambda at, i: at + i * inner_size_step - inner_size / 2, centre, inner)

    def density(mean: tf.Tensor, place: tf.Tensor) -> tf.Tensor:
        return tf.exp(-0.5 * tf.square((place - mean) / std)) / (std * math.sqrt(2 * math.pi))

    weights = ops.outer(density, centre, places.cast(x.dtype))
    return ops.dot(weights, frames_at(base, base.require_time_dim(), places), [window])
