"""The LSTM over whole sequences, and its single step.

Gates lie side by side in the order candidate, input gate, forget gate, output gate, and there is no forget bias:

    c = sigmoid(forget gate) * c_before + sigmoid(input gate) * tanh(candidate)
    h = sigmoid(output gate) * tanh(c)
"""

from __future__ import annotations

import tensorflow as tf

from returnn_tf.native_ops import _library
from returnn_tf.native_ops._arguments import Arguments, input_gradients
from returnn_tf.native_ops._linear import linear
from returnn_tf.native_ops.fallbacks import lstm as fallback
from returnn_tf.native_ops.gpu import stock_lstm
from returnn_tf.native_ops.gpu.ops import GpuOps


@tf.autograph.experimental.do_not_convert
def lstm(
    x: tf.Tensor,
    w_recurrent: tf.Tensor,
    lengths: tf.Tensor,
    h0: tf.Tensor | None = None,
    c0: tf.Tensor | None = None,
    reverse: bool = False,
    *,
    bias: tf.Tensor | None = None,
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Run over projected inputs `x` [T, B, 4H], with gates `x[t] + bias + h @ w_recurrent`.

    Returns y [T, B, H], which is 0 in padded frames, and the h and c [B, H] after each sequence's own last step.
    With `reverse`, a sequence runs from its last real frame to its first. `h0`, `c0` and `bias` default to zeros.

    Example:
        >>> from returnn_tf import native_ops
        >>> y, h, c = native_ops.lstm(tf.ones([5, 2, 32]), tf.ones([8, 32]), lengths=[5, 3])
        >>> y.shape.as_list(), h.shape.as_list()
        ([5, 2, 8], [2, 8])
    """
    args = Arguments("lstm")
    inputs = (
        args.floats("x", x, "T B 4H"),
        args.floats("w_recurrent", w_recurrent, "H 4H"),
        args.floats_or_zeros("bias", bias, "4H"),
        args.ints("lengths", lengths, "B"),
        args.floats_or_zeros("h0", h0, "B H"),
        args.floats_or_zeros("c0", c0, "B H"),
    )
    if ops := _library.ops_for(args.dtype, "lstm", units=_units(inputs[1])):
        y, h, c, _, _ = ops.returnn_lstm(*inputs, reverse=reverse)
    elif _fits_stock_kernels(inputs[1]):
        y, h, c = _on_stock_kernel(args, None, *inputs, reverse=reverse)
    else:
        y, h, c = fallback.lstm(*args.checked(*inputs), reverse=reverse)
    return args.shaped(y, "T B H"), args.shaped(h, "B H"), args.shaped(c, "B H")


@tf.autograph.experimental.do_not_convert
def lstm_layer(
    inputs: tf.Tensor,
    w_input: tf.Tensor,
    w_recurrent: tf.Tensor,
    bias: tf.Tensor | None,
    lengths: tf.Tensor,
    h0: tf.Tensor | None = None,
    c0: tf.Tensor | None = None,
    reverse: bool = False,
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """`lstm` of `inputs` [T, B, I] times `w_input` [I, 4H]. That product too leaves out the padded frames.

    Example:
        >>> from returnn_tf import native_ops
        >>> y, h, c = native_ops.lstm_layer(tf.ones([5, 2, 3]), tf.ones([3, 32]), tf.ones([8, 32]), None, [5, 3])
        >>> y.shape.as_list()
        [5, 2, 8]
    """
    args = Arguments("lstm_layer")
    factors = (
        args.floats("inputs", inputs, "T B I"),
        args.floats("w_input", w_input, "I 4H"),
        args.ints("lengths", lengths, "B"),
    )
    w_recurrent = args.floats("w_recurrent", w_recurrent, "H 4H")
    if not _fits_stock_kernels(w_recurrent) or _library.ops_for(args.dtype, "lstm", units=_units(w_recurrent)):
        return lstm(linear(*factors), w_recurrent, lengths, h0, c0, reverse, bias=bias)
    (x, w_input, lengths), bias = factors, args.floats_or_zeros("bias", bias, "4H")
    state = args.floats_or_zeros("h0", h0, "B H"), args.floats_or_zeros("c0", c0, "B H")
    y, h, c = _on_stock_kernel(args, w_input, x, w_recurrent, bias, lengths, *state, reverse=reverse)
    return args.shaped(y, "T B H"), args.shaped(h, "B H"), args.shaped(c, "B H")


def _fits_stock_kernels(w_recurrent: tf.Tensor) -> bool:
    return _library.is_for_gpu() and w_recurrent.dtype == tf.float32 and w_recurrent.shape.is_fully_defined()


def _on_stock_kernel(
    args: Arguments, w_input: tf.Tensor | None, *inputs: tf.Tensor, reverse: bool
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    x, w_recurrent, bias, *rest = args.checked(*inputs)
    weights = stock_lstm.Weights(w_input, w_recurrent, bias)
    return stock_lstm.lstm(stock_lstm.best_kernel(), x, weights, *rest, reverse=reverse)


def _units(w_recurrent: tf.Tensor) -> int | None:
    return w_recurrent.shape[0] if w_recurrent.shape.rank else None


@tf.autograph.experimental.do_not_convert
def lstm_step(gates: tf.Tensor, c: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The pointwise part of one step: `gates` [B, 4H] before their activations and `c` [B, H] -> the new h and c.

    Example:
        >>> from returnn_tf import native_ops
        >>> h, c = native_ops.lstm_step(tf.zeros([1, 4]), tf.ones([1, 1]))
        >>> round(float(c[0, 0]), 3)
        0.5
    """
    args = Arguments("lstm_step")
    inputs = args.floats("gates", gates, "B 4H"), args.floats("c", c, "B H")
    ops = _library.ops_for(args.dtype)
    h, c = ops.returnn_lstm_step(*inputs) if ops else fallback.lstm_step(*args.checked(*inputs))
    return args.shaped(h, "B H"), args.shaped(c, "B H")


@tf.RegisterGradient("ReturnnLstm")
def _lstm_gradient(
    op: tf.Operation, d_y: tf.Tensor, d_h: tf.Tensor, d_c: tf.Tensor, *_unused: tf.Tensor
) -> list[tf.Tensor | None]:
    _, w, _, lengths, h0, c0 = op.inputs
    y, _, _, gates, cells = op.outputs
    ops, gpu = _library.ops(), _library.gpu()
    gradient = (GpuOps(ops) if gpu and "lstm" in gpu.registered else ops).returnn_lstm_grad
    d_x, d_w, d_bias, d_h0, d_c0 = gradient(
        w, lengths, h0, c0, y, gates, cells, d_y, d_h, d_c, reverse=op.get_attr("reverse")
    )
    return input_gradients(op, d_x, d_w, d_bias, None, d_h0, d_c0)


@tf.RegisterGradient("ReturnnLstmStep")
def _lstm_step_gradient(op: tf.Operation, d_h: tf.Tensor, d_c: tf.Tensor) -> list[tf.Tensor | None]:
    return input_gradients(op, *_library.ops().returnn_lstm_step_grad(*op.inputs, d_h, d_c))
