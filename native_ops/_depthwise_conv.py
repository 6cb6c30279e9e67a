"""A convolution over time that keeps the channels apart."""

from __future__ import annotations

import tensorflow as tf

from returnn_tf.native_ops import _library
from returnn_tf.native_ops._arguments import Arguments, input_gradients
from returnn_tf.native_ops.fallbacks import frames as fallback


@tf.autograph.experimental.do_not_convert
def depthwise_conv(x: tf.Tensor, weights: tf.Tensor, left: int) -> tf.Tensor:
    """y[b, t] = the sum over k of x[b, t + k - left] * weights[k], for `x` [B, T, C] with zeros on both sides.

    Example:
        >>> from returnn_tf import native_ops
        >>> native_ops.depthwise_conv(tf.ones([1, 3, 1]), tf.ones([2, 1]), left=1).numpy().tolist()
        [[[1.0], [2.0], [2.0]]]
    """
    args = Arguments("depthwise_conv")
    x, weights = args.floats("x", x, "B T C"), args.floats("weights", weights, "W C")
    ops = _library.ops_for(args.dtype)
    return args.shaped((ops.returnn_depthwise_conv if ops else fallback.depthwise_conv)(x, weights, left), "B T C")


def _transposed(d_y: tf.Tensor, weights: tf.Tensor, left: tf.Tensor) -> tf.Tensor:
    return _library.ops().returnn_depthwise_conv(d_y, tf.reverse(weights, [0]), tf.shape(weights)[0] - 1 - left)


@tf.RegisterGradient("ReturnnDepthwiseConv")
def _gradient(op: tf.Operation, d_y: tf.Tensor) -> list[tf.Tensor | None]:
    x, weights, left = op.inputs
    d_weights = _library.ops().returnn_depthwise_conv_weight_grad(x, d_y, tf.shape(weights)[0], left)
    return input_gradients(op, _transposed(d_y, weights, left), d_weights, None)


@tf.RegisterGradient("ReturnnDepthwiseConvWeightGrad")
def _second_gradient(op: tf.Operation, d: tf.Tensor) -> list[tf.Tensor | None]:
    x, d_y, _, left = op.inputs
    return input_gradients(op, _transposed(d_y, d, left), _library.ops().returnn_depthwise_conv(x, d, left), None, None)
