"""Layer normalisation."""

from __future__ import annotations

import tensorflow as tf

from returnn_tf.native_ops import _library
from returnn_tf.native_ops._arguments import Arguments, input_gradients
from returnn_tf.native_ops.fallbacks import frames as fallback


@tf.autograph.experimental.do_not_convert
def layer_norm(x: tf.Tensor, scale: tf.Tensor, bias: tf.Tensor, epsilon: float) -> tf.Tensor:
    """(x - mean) / sqrt(variance + epsilon) * scale + bias, over the last axis of `x` [..., F].

    Example:
        >>> from returnn_tf import native_ops
        >>> native_ops.layer_norm(tf.constant([1.0, 5.0]), tf.ones([2]), tf.zeros([2]), 1e-6).numpy().round(3).tolist()
        [-1.0, 1.0]
    """
    args = Arguments("layer_norm")
    inputs = args.floats("x", x, "* F"), args.floats("scale", scale, "F"), args.floats("bias", bias, "F")
    ops = _library.ops_for(args.dtype)
    return args.shaped((ops.returnn_layer_norm if ops else fallback.layer_norm)(*inputs, epsilon), "* F")


@tf.RegisterGradient("ReturnnLayerNorm")
def _gradient(op: tf.Operation, d_y: tf.Tensor) -> list[tf.Tensor | None]:
    x, scale, _, epsilon = op.inputs
    return input_gradients(op, *_library.ops().returnn_layer_norm_grad(x, scale, epsilon, d_y), None)


@tf.RegisterGradient("ReturnnLayerNormGrad")
def _second_gradient(op: tf.Operation, *ds: tf.Tensor) -> list[tf.Tensor | None]:
    x, scale, epsilon, d_y = op.inputs
    bias = tf.zeros_like(scale)
    with tf.GradientTape() as outer:
        outer.watch([x, scale, d_y])
        with tf.GradientTape() as inner:
            inner.watch([x, scale, bias])
            y = fallback.layer_norm(x, scale, bias, epsilon)
        first = inner.gradient(y, [x, scale, bias], d_y)
    return outer.gradient(first, [x, scale, epsilon, d_y], list(ds))
