"""An assertion that every format of export keeps. The translation to ONNX drops TensorFlow's own."""

from __future__ import annotations

import tensorflow as tf

from returnn_tf.nn.kernels import marked


@marked
def checked(x: tf.Tensor, faults: tf.Tensor, message: str) -> tf.Tensor:
    """`x`, if the number of `faults` is 0. The mark keeps the assertion in the ONNX file."""
    with tf.control_dependencies([tf.debugging.Assert(tf.equal(faults, 0), [message])]):
        return tf.identity(x)
