"""A linear map for the steps of a search."""

from __future__ import annotations

import string

import tensorflow as tf

from returnn_tf.native_ops import _library
from returnn_tf.native_ops._arguments import Arguments


class PackedLinear:
    """`x @ weights + bias` for `weights` [I, O] of a static shape. It has no gradient.

    `tf.matmul` copies the weights into the order of its kernel in every call, which takes long beside a product with
    few rows. Here that happens once, in the constructor: call it outside the loop.

    Example:
        >>> from returnn_tf import native_ops
        >>> native_ops.PackedLinear(tf.ones([3, 1]), tf.ones([1]))(tf.ones([2, 3])).numpy().tolist()
        [[4.0], [4.0]]
    """

    def __init__(self, weights: tf.Tensor, bias: tf.Tensor | None = None) -> None:
        args = Arguments("PackedLinear")
        self._weights = args.floats("weights", weights, "I O")
        self._bias = args.floats_or_zeros("bias", bias, "O")
        self._ops = _library.ops_for(args.dtype)
        if self._ops:
            padded = tf.pad(self._weights, [[0, 0], [0, -self._weights.shape[1] % 32]])
            self._packed = self._ops.returnn_pack_weights(padded)

    @tf.autograph.experimental.do_not_convert
    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        """[..., I] -> [..., O]"""
        args = Arguments("PackedLinear")
        weights, x = args.floats("weights", self._weights, "I O"), args.floats("x", x, "* I")
        if self._ops:
            return args.shaped(self._ops.returnn_packed_linear(x, self._packed, self._bias), "* O")
        # Not "...": with oneDNN, TensorFlow 2.16 broadcasts a matrix over several axes wrongly, and can crash.
        rows = string.ascii_uppercase[: x.shape.rank - 1]
        return tf.einsum(f"{rows}i,io->{rows}o", x, weights) + self._bias


tf.no_gradient("ReturnnPackWeights")  # LoopedLinear finds that of the weights by itself.
