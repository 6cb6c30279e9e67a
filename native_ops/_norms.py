"""Layer, RMS and batch normalisation that leave out padded rows."""

from __future__ import annotations

import tensorflow as tf

from returnn_tf.native_ops import _library
from returnn_tf.native_ops._arguments import Arguments, input_gradients
from returnn_tf.native_ops._gradients import Gradients, register_gradients, register_second_gradients
from returnn_tf.native_ops.fallbacks import rows as fallback


@tf.autograph.experimental.do_not_convert
def frame_norm(
    x: tf.Tensor,
    scale: tf.Tensor,
    bias: tf.Tensor | None,
    epsilon: float,
    *,
    rms: bool = False,
    real: tf.Tensor | None = None,
) -> tf.Tensor:
    """`layer_norm` of `x` [..., F] or, with `rms`, the same without subtracting the mean. `real` is as for `affine`.

    Example:
        >>> from returnn_tf import native_ops
        >>> native_ops.frame_norm(tf.constant([3.0, 3.0]), tf.ones([2]), None, 0.0, rms=True).numpy().tolist()
        [1.0, 1.0]
    """
    args = Arguments("frame_norm")
    x, scale = args.floats("x", x, "* F"), args.floats("scale", scale, "F")
    inputs = x, scale, args.floats_or_empty("bias", bias, "F"), args.ints_or_empty("real", real, "R")
    ops = _library.ops_for(args.dtype)
    function = ops.returnn_frame_norm if ops else fallback.frame_norm
    return args.shaped(function(*inputs, rms=rms, epsilon=epsilon), "* F")


@tf.autograph.experimental.do_not_convert
def batch_norm(
    x: tf.Tensor,
    scale: tf.Tensor,
    bias: tf.Tensor,
    epsilon: float,
    *,
    counted: tf.Tensor | None = None,
    real: tf.Tensor | None = None,
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """(x - mean) / sqrt(variance + epsilon) * scale + bias, with the moments of each feature over the rows.

    Args:
        x: [..., F].
        scale: [F].
        bias: [F].
        epsilon: Added to the variance.
        counted: Like `real`, the rows that the moments are taken over; by default all real ones.
        real: As for `affine`.

    Returns:
        The result, and the mean and the variance [F]. These two have no gradient, and are 0 if no row counts.

    Example:
        >>> from returnn_tf import native_ops
        >>> y, mean, variance = native_ops.batch_norm(tf.constant([[1.0], [5.0]]), tf.ones([1]), tf.zeros([1]), 0.0)
        >>> y.numpy().tolist(), float(mean[0]), float(variance[0])
        ([[-1.0], [1.0]], 3.0, 4.0)
    """
    args = Arguments("batch_norm")
    floats = args.floats("x", x, "* F"), args.floats("scale", scale, "F"), args.floats("bias", bias, "F")
    counted = real if counted is None else counted
    masks = args.ints_or_empty("counted", counted, "R"), args.ints_or_empty("real", real, "R")
    ops = _library.ops_for(args.dtype)
    y, mean, variance = (ops.returnn_batch_norm if ops else fallback.batch_norm)(*floats, *masks, epsilon=epsilon)
    return args.shaped(y, "* F"), args.shaped(mean, "F"), args.shaped(variance, "F")


@tf.RegisterGradient("ReturnnBatchNorm")
def _batch_norm_gradient(op: tf.Operation, d_y: tf.Tensor | None, *_: tf.Tensor) -> Gradients:
    if d_y is None:
        return [None] * len(op.inputs)
    found = _library.ops().returnn_batch_norm_grad(*op.inputs, *op.outputs[1:], d_y, epsilon=op.get_attr("epsilon"))
    return input_gradients(op, *found, None, None)


def _batch_norm_with_own_moments(*inputs: tf.Tensor, epsilon: float) -> tf.Tensor:
    return fallback.batch_norm(*inputs[:-2], epsilon=epsilon)[0]


register_second_gradients("ReturnnBatchNormGrad", _batch_norm_with_own_moments, ["epsilon"], [0, 1, 2])
register_gradients("ReturnnFrameNorm", fallback.frame_norm, ["rms", "epsilon"], {"ReturnnFrameNormGrad": [0, 1, 2]})
