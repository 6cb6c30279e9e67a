"""Linear maps with gradients: of many frames at once, and of a few rows in each step of a loop."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import tensorflow as tf

from returnn_tf.native_ops import _library
from returnn_tf.native_ops._arguments import Arguments, input_gradients
from returnn_tf.native_ops._packed_linear import PackedLinear
from returnn_tf.native_ops.fallbacks import lstm as fallback


@tf.autograph.experimental.do_not_convert
def linear(x: tf.Tensor, weights: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
    """`x` [T, B, I] times `weights` [I, O]. The frames beyond `lengths` [B] cost nothing, and give 0.

    Example:
        >>> from returnn_tf import native_ops
        >>> native_ops.linear(tf.ones([2, 1, 3]), tf.ones([3, 1]), lengths=[1]).numpy().tolist()
        [[[3.0]], [[0.0]]]
    """
    args = Arguments("linear")
    inputs = args.floats("x", x, "T B I"), args.floats("weights", weights, "I O"), args.ints("lengths", lengths, "B")
    ops = _library.ops_for(args.dtype)
    return args.shaped(ops.returnn_project(*inputs) if ops else fallback.project(*args.checked(*inputs)), "T B O")


@tf.RegisterGradient("ReturnnProject")
def _project_gradient(op: tf.Operation, d_y: tf.Tensor) -> list[tf.Tensor | None]:
    x, w, lengths = op.inputs
    ops = _library.ops()
    d_x, d_w = ops.returnn_project_input_grad(d_y, w, lengths), ops.returnn_project_weight_grad(x, d_y, lengths)
    return input_gradients(op, d_x, d_w, None)


@tf.RegisterGradient("ReturnnProjectInputGrad")
def _input_gradient_gradient(op: tf.Operation, d: tf.Tensor) -> list[tf.Tensor | None]:
    (d_y, w, lengths), ops = op.inputs, _library.ops()
    return input_gradients(op, linear(d, w, lengths), ops.returnn_project_weight_grad(d, d_y, lengths), None)


@tf.RegisterGradient("ReturnnProjectWeightGrad")
def _weight_gradient_gradient(op: tf.Operation, d: tf.Tensor) -> list[tf.Tensor | None]:
    (x, d_y, lengths), ops = op.inputs, _library.ops()
    return input_gradients(op, ops.returnn_project_input_grad(d_y, d, lengths), linear(x, d, lengths), None)


class LoopedLinear:
    """`x @ weights` for one `x` [rows, I] in each of `steps` steps. Make it outside the loop, and call it inside.

    A plain product adds a matrix as large as the weights to their gradient in each step. Here a step only notes its
    input and the gradient of its output, and one product after the loop gives the gradient of the weights. The notes
    travel as the gradient of a list of zeros, from which each step reads.

    Example:
        >>> from returnn_tf import native_ops
        >>> product = native_ops.LoopedLinear(tf.ones([3, 1]), steps=5, rows=2)
        >>> product(tf.ones([2, 3]), step=0).numpy().tolist()
        [[3.0], [3.0]]
    """

    def __init__(self, weights: tf.Tensor, steps: int | tf.Tensor, rows: int | tf.Tensor) -> None:
        self._weights = tf.stop_gradient(weights)
        self._forward = PackedLinear(self._weights)
        self._graph = weights.graph if tf.is_symbolic_tensor(weights) else None
        inputs, outputs = weights.shape

        def gradient(notes: tf.Tensor) -> tf.Tensor:
            x, d_y = tf.split(tf.reshape(notes, [-1, 1, inputs + outputs]), [inputs, outputs], -1)
            ops = _library.ops_for(x.dtype)
            return ops.returnn_project_weight_grad(x, d_y, tf.shape(x)[:1]) if ops else tf.einsum("nbi,nbo->io", x, d_y)

        zeros = tf.custom_gradient(lambda _: (tf.zeros([steps, rows, inputs + outputs], weights.dtype), gradient))
        self._notes = tf.TensorArray(weights.dtype, steps).unstack(zeros(weights))

    def __call__(self, x: tf.Tensor, step: tf.Tensor) -> tf.Tensor:
        @tf.custom_gradient
        def product(x: tf.Tensor, note: tf.Tensor) -> tuple[tf.Tensor, Any]:
            return self._forward(x), lambda d_y: (self._backward(d_y), tf.concat([x, d_y], -1))

        return product(x, self._notes.read(step))

    @functools.cached_property
    def _backward(self) -> PackedLinear:
        with self._graph.as_default() if self._graph else contextlib.nullcontext():
            return PackedLinear(tf.transpose(self._weights))
