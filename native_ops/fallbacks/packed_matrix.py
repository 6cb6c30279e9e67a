"""Rounding weights, and the product with its epilogue."""

from __future__ import annotations

import string
from collections.abc import Callable

import tensorflow as tf

ACTIVATIONS: dict[str | None, Callable[[tf.Tensor], tf.Tensor]] = {
    None: lambda x: x,
    "relu": tf.nn.relu,
    "gelu": tf.nn.gelu,
    "gelu_tanh": lambda x: tf.nn.gelu(x, approximate=True),
    "silu": lambda x: x * tf.sigmoid(x),
    "sigmoid": tf.sigmoid,
    "tanh": tf.tanh,
    "relu_square": lambda x: tf.nn.relu(x) * x,
}


def rounded(weights: tf.Tensor, dtype: str) -> tf.Tensor:
    """`weights` [I, O] with only the values that `dtype` can hold."""
    if dtype == "bfloat16":
        return tf.cast(tf.cast(weights, tf.bfloat16), weights.dtype)
    if dtype == "int8":
        scales = tf.reduce_max(tf.abs(weights), axis=0) / 127
        return tf.round(tf.math.divide_no_nan(weights, scales)) * scales
    return weights


def product(
    x: tf.Tensor,
    weights: tf.Tensor,
    bias: tf.Tensor | None,
    activation: str | None,
    gating: str | None,
    residual: tf.Tensor | None,
) -> tf.Tensor:
    # Not "...": with oneDNN, TensorFlow 2.16 broadcasts a matrix over several axes wrongly, and can crash.
    rows = string.ascii_uppercase[: x.shape.rank - 1]
    y = tf.einsum(f"{rows}i,io->{rows}o", x, weights)
    if bias is not None:
        y += bias
    if gating:
        first, second = tf.split(y, 2, axis=-1)
        y = ACTIVATIONS[activation](first) * second if gating == "first" else first * ACTIVATIONS[activation](second)
    else:
        y = ACTIVATIONS[activation](y)
    return y if residual is None else y + residual
