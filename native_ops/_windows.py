"""Convolution and max pooling over time and one more axis, for sequences of uneven lengths."""

from __future__ import annotations

from typing import NamedTuple

import tensorflow as tf

from returnn_tf.native_ops import _library
from returnn_tf.native_ops._arguments import Arguments, input_gradients
from returnn_tf.native_ops._gradients import Gradients, attributes_of, register_gradients
from returnn_tf.native_ops._packed_matrix import MatrixForm, PackedMatrix
from returnn_tf.native_ops.fallbacks import windows as fallback


class Windows(NamedTuple):
    """The windows along one axis. The tap k of the window u reads the input `u * stride + k * dilation - before`.

    Args:
        outputs: The number of windows. Along time it may be a tensor.
        taps: The inputs in each.
        stride: The step from one window to the next.
        dilation: The step from one tap to the next.
        before: The padding before the first input, or -1 for TensorFlow's "SAME" on each sequence alone.

    Example:
        >>> from returnn_tf import native_ops
        >>> native_ops.Windows(outputs=40, taps=2, stride=2).before
        0
    """

    outputs: int | tf.Tensor = 1
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0


_FIELDS = Windows._fields[1:]
_ATTRIBUTES = [*(f"{axis}_{field}" for axis in ("time", "width") for field in _FIELDS), "out_width"]
_PACKED_ATTRIBUTES = ["taps", "stride", "before", "groups", "outputs"]


@tf.autograph.experimental.do_not_convert
def conv(
    x: tf.Tensor,
    weights: tf.Tensor,
    bias: tf.Tensor | None,
    time: Windows,
    width: Windows,
    *,
    lengths: tf.Tensor | None = None,
    real: tf.Tensor | None = None,
) -> tf.Tensor:
    """The convolution of `x` [B, T, F, C], with zeros around each sequence: [B, time.outputs, width.outputs, O].

    Args:
        x: The input.
        weights: [time.taps, width.taps, C, O]. With F = 1, [time.taps, 1, 1, C] gives a depthwise convolution, which
            takes no stride or dilation.
        bias: [O].
        time: The windows along T.
        width: Those along F.
        lengths: [B], along T.
        real: As for `affine`, with an entry for each of the B * time.outputs frames of the result.

    Example:
        >>> from returnn_tf import native_ops
        >>> time, width = native_ops.Windows(outputs=3, taps=2, before=1), native_ops.Windows()
        >>> y = native_ops.conv(tf.ones([1, 3, 1, 1]), tf.ones([2, 1, 1, 1]), None, time, width, lengths=[2])
        >>> y.numpy().ravel().tolist()
        [1.0, 2.0, 1.0]
    """
    args = Arguments("conv")
    x, weights = args.floats("x", x, "B T F C"), args.floats("weights", weights, "P Q G O")
    inputs = x, weights, args.floats_or_empty("bias", bias, "O"), *_frames(args, lengths, time, real)
    ops = _library.ops_for(args.dtype)
    y = (ops.returnn_conv if ops else fallback.conv)(*inputs, **_attributes(time, width))
    return _shaped(y, x, time, width, weights.shape[-1])


@tf.autograph.experimental.do_not_convert
def packed_conv(
    x: tf.Tensor,
    weights: PackedMatrix,
    bias: tf.Tensor | None,
    time: Windows,
    *,
    groups: int = 1,
    lengths: tf.Tensor | None = None,
    real: tf.Tensor | None = None,
) -> tf.Tensor:
    """`conv` of `x` [B, T, C] over time alone, without dilation: [B, time.outputs, O]. The weights get no gradient.

    Args:
        x: The input.
        weights: [time.taps * C / groups, O].
        bias: [O].
        time: The windows.
        groups: How many groups of neighbouring channels are convolved apart.
        lengths: As for `conv`.
        real: As for `conv`.

    Example:
        >>> from returnn_tf import native_ops
        >>> weights, time = native_ops.PackedMatrix(tf.ones([2, 1])), native_ops.Windows(outputs=3, taps=2, before=1)
        >>> native_ops.packed_conv(tf.ones([1, 3, 1]), weights, None, time, lengths=[2]).numpy().ravel().tolist()
        [1.0, 2.0, 1.0]
    """
    if time.dilation != 1:
        raise ValueError(f"packed_conv: the dilation is {time.dilation}, but must be 1")
    args = Arguments("packed_conv", O=weights.outputs)
    x = args.floats("x", x, "B T C")
    rest = args.floats_or_empty("bias", bias, "O"), *_frames(args, lengths, time, real)
    values = time.taps, time.stride, time.before, groups, weights.outputs
    attributes = dict(zip(_PACKED_ATTRIBUTES, map(int, values), strict=True))
    if weights.words is None:
        y = fallback.packed_conv(x, weights.values(), *rest, **attributes)
    else:
        y = _library.ops().returnn_packed_conv(x, weights.words, *rest, **attributes)
    y.set_shape([x.shape[0], None if tf.is_tensor(time.outputs) else time.outputs, weights.outputs])
    return y


@tf.autograph.experimental.do_not_convert
def max_pool(
    x: tf.Tensor, time: Windows, width: Windows, *, lengths: tf.Tensor | None = None, real: tf.Tensor | None = None
) -> tf.Tensor:
    """The greatest input of each window, channel by channel. The arguments are those of `conv`; padding gives 0.

    Example:
        >>> from returnn_tf import native_ops
        >>> x, time = tf.reshape([1.0, 3.0, -2.0, 9.0], [1, 4, 1, 1]), native_ops.Windows(outputs=2, taps=2, stride=2)
        >>> native_ops.max_pool(x, time, native_ops.Windows(), lengths=[3]).numpy().ravel().tolist()
        [3.0, -2.0]
    """
    args = Arguments("max_pool")
    x = args.floats("x", x, "B T F C")
    ops = _library.ops_for(args.dtype)
    function = ops.returnn_max_pool if ops else fallback.max_pool
    y = function(x, *_frames(args, lengths, time, real), **_attributes(time, width))
    return _shaped(y, x, time, width, x.shape[-1])


def _frames(args: Arguments, lengths: tf.Tensor | None, time: Windows, real: tf.Tensor | None) -> list[tf.Tensor]:
    outputs = args.ints("time.outputs", time.outputs, "")
    return [args.ints_or_empty("lengths", lengths, "B"), outputs, args.ints_or_empty("real", real, "R")]


def _attributes(time: Windows, width: Windows) -> dict[str, int]:
    return dict(zip(_ATTRIBUTES, map(int, [*time[1:], *width[1:], width.outputs]), strict=True))


def _shaped(y: tf.Tensor, x: tf.Tensor, time: Windows, width: Windows, channels: int | None) -> tf.Tensor:
    y.set_shape([x.shape[0], None if tf.is_tensor(time.outputs) else time.outputs, width.outputs, channels])
    return y


@tf.RegisterGradient("ReturnnPackedConv")
def _packed_conv_gradient(op: tf.Operation, d_y: tf.Tensor) -> Gradients:
    """By the fallback, since it serves only networks that differentiate in a forward pass."""
    (x, words, bias, *frames), options = op.inputs, attributes_of(op, _PACKED_ATTRIBUTES)
    shape = [options["taps"] * x.shape[-1] // options["groups"], options["outputs"]]
    with tf.GradientTape() as tape:
        tape.watch([x, bias])
        y = fallback.packed_conv(x, MatrixForm("auto", False).unpack(words, shape), bias, *frames, **options)
    d_x, d_bias = tape.gradient(y, [x, bias], d_y)
    return input_gradients(op, tf.convert_to_tensor(d_x), None, d_bias, None, None, None)


register_gradients(
    "ReturnnConv", fallback.conv, _ATTRIBUTES, {"ReturnnConvInputGrad": [0], "ReturnnConvWeightGrad": [1, 2]}
)
register_gradients("ReturnnMaxPool", fallback.max_pool, _ATTRIBUTES, {"ReturnnMaxPoolGrad": [0]})
