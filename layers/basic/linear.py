"""Linear maps."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

import tensorflow as tf

from returnn_tf import nn
from returnn_tf.base.errors import UserError
from returnn_tf.network import LayerContext, layer
from returnn_tf.network.builder import on_param_device
from returnn_tf.network.graph import Ref
from returnn_tf.network.initializers import InitSpec
from returnn_tf.tensor import Dim, Tensor, ops
from returnn_tf.tensor.hoisting import hoisted


@layer("forward")
@layer("hidden")
@layer("linear")
def linear(
    ctx: LayerContext,
    x: Tensor,
    *,
    activation: str | None = None,
    with_bias: bool = True,
    forward_weights_init: InitSpec = "glorot_uniform",
    bias_init: InitSpec = 0.0,
    use_transposed_weights: bool = False,
    grad_filter: float | None = None,
    safe_embedding: bool = False,
) -> Tensor:
    """activation(x W + b) over the features. For labels, W is an embedding table.

    A sequence in which the square of a gradient reaches `grad_filter` passes no gradient back. With
    `safe_embedding`, a label beyond the table, such as a decoder's first input, has a row of zeros.
    """
    in_dim, out_dim = x.sparse_dim or x.require_feature_dim(), ctx.out_dim()
    weights = ctx.param("W", [out_dim, in_dim] if use_transposed_weights else [in_dim, out_dim], forward_weights_init)
    if use_transposed_weights:
        with hoisted(weights):
            weights = tf.transpose(weights)
    bias = ctx.param("b", [out_dim], bias_init) if with_bias else None
    if Ref(ctx.node, "weights") in ctx.node.parts:
        ctx.provide("weights", Tensor(weights, map(Dim, weights.shape)))
    if safe_embedding and x.sparse_dim:
        y = _embedded_or_zeros(ctx, x, weights, out_dim)
        y = y if bias is None else y.with_raw(y.raw + bias)
    elif ctx.node.fusion and (y := ctx.node.fusion(ctx, x, weights, out_dim)):
        y = y if bias is None else y.with_raw(y.raw + bias)
    else:
        y = apply_weights(ctx, x, weights, out_dim, bias)
    y = nn.activate(_with_filtered_gradient(y, grad_filter) if grad_filter else y, activation)
    return y if x.sparse_dim else y.transposed(x.dims_replacing(in_dim, [out_dim]))


def apply_weights(ctx: LayerContext, x: Tensor, weights: tf.Tensor, out_dim: Dim, bias: tf.Tensor | None) -> Tensor:
    """`nn.linear` with a layer's own weights. Labels are looked up where those lie: the rows travel, not the table."""
    with on_param_device(ctx.node) if x.sparse_dim else contextlib.nullcontext():
        return nn.linear(x, weights, out_dim, bias)


def _embedded_or_zeros(ctx: LayerContext, labels: Tensor, table: tf.Tensor, out_dim: Dim) -> Tensor:
    is_known = Tensor(tf.cast(labels.raw, tf.int64) < table.shape[0], labels.dims)
    return ops.where(is_known, apply_weights(ctx, ops.where(is_known, labels, 0), table, out_dim, None), 0)


def _with_filtered_gradient(x: Tensor, threshold: float) -> Tensor:
    axes = [x.axis(dim) for dim in x.own_dims]

    @tf.custom_gradient
    def filtered(raw: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
        return tf.identity(raw), lambda g: tf.where(tf.reduce_max(tf.square(g), axes, True) < threshold, g, 0.0)

    return x.with_raw(filtered(x.raw))


@layer("softmax")
def softmax(
    ctx: LayerContext,
    x: Tensor,
    *,
    with_bias: bool = True,
    forward_weights_init: InitSpec = "glorot_uniform",
    bias_init: InitSpec = 0.0,
    use_transposed_weights: bool = False,
    grad_filter: float | None = None,
) -> Tensor:
    """A `linear` layer whose activation is the softmax."""
    return linear(
        ctx,
        x,
        activation="softmax",
        with_bias=with_bias,
        forward_weights_init=forward_weights_init,
        bias_init=bias_init,
        use_transposed_weights=use_transposed_weights,
        grad_filter=grad_filter,
    )


@layer("weighted_linear")
def weighted_linear(
    ctx: LayerContext, x: Tensor, *, weights: Tensor, bias: Tensor | None = None, axis: ops.AxisSpec = "F", new_dim: Dim
) -> Tensor:
    """x W + b over `axis`, with layers as `weights` and `bias`. `new_dim` is one of the two axes of `weights`."""
    in_dim = ops.find_dim(x, axis)
    if [dim.size for dim in weights.dims_without(new_dim)] != [in_dim.size] or new_dim not in weights.dims:
        raise UserError(f"the weights {weights} do not map {in_dim} to {new_dim}.")
    x = Tensor(x.raw, x.dims, feature_dim=in_dim)
    return nn.linear(x, weights.raw, new_dim, bias and bias.raw_as([new_dim]), transposed=weights.dims[0] is new_dim)
