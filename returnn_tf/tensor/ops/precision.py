"""Mixed precision. Only products and convolutions work in 16 bits, so every layer still takes and gives float32."""

from __future__ import annotations

from collections.abc import Callable

import tensorflow as tf

from returnn_tf.tensor.hoisting import hoisted
from returnn_tf.tensor.run import current_run

Product = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]


def autocast(product: Product, a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    """`product(a, b)`, computed in the target's `compute_dtype` if the factors are float32."""
    run = current_run()
    dtype = run.target.compute_dtype
    if dtype == tf.float32 or a.dtype != tf.float32 or run.site.is_scratch:
        return product(a, b)
    if any(tf.is_symbolic_tensor(x) and x.graph is not tf.compat.v1.get_default_graph() for x in (a, b)):
        return _in_loop_body(product, a, b, dtype)
    return tf.cast(product(tf.cast(a, dtype), tf.cast(b, dtype)), tf.float32)


def _in_loop_body(product: Product, a: tf.Tensor, b: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """A factor from outside the loop is cast once, but its gradient is cast back in each step.

    So the loop adds that gradient up in float32, and stores no copy of the weights for each step.
    """

    def rounded(x: tf.Tensor) -> tf.Tensor:
        with hoisted(x):
            return tf.stop_gradient(tf.cast(x, dtype))

    factors = [rounded(a), rounded(b)]

    def gradients(d_y: tf.Tensor) -> list[tf.Tensor]:
        with tf.GradientTape() as tape:
            tape.watch(watched := [tf.identity(x) for x in factors])
            y = product(*watched)  # Only its gradient runs.
        return [
            tf.cast(d_x, tf.float32) for d_x in tape.gradient(y, watched, tf.cast(tf.convert_to_tensor(d_y), dtype))
        ]

    return tf.custom_gradient(lambda *_: (tf.cast(product(*factors), tf.float32), gradients))(a, b)
