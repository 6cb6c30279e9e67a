"""`affine`, `pointwise`, `gate`, `frame_norm` and `batch_norm` in stock ops, with the arguments of the native ones.

An empty vector stands for an argument that is left out. Padded rows are computed here, on zeros.
"""

from __future__ import annotations

from collections.abc import Callable

import tensorflow as tf

# In the order of RtfPointwiseActivation.
ACTIVATIONS: dict[str, Callable[[tf.Tensor], tf.Tensor]] = {
    "identity": lambda x: x,
    "relu": tf.nn.relu,
    "relu_square": lambda x: tf.square(tf.nn.relu(x)),
    "sigmoid": tf.sigmoid,
    "tanh": tf.tanh,
    "swish": lambda x: x * tf.sigmoid(x),
    "gelu": tf.nn.gelu,
}


def is_given(vector: tf.Tensor) -> bool:
    return vector.shape[0] != 0


def only_rows(x: tf.Tensor, real: tf.Tensor, feature_axes: int = 1) -> tf.Tensor:
    """`x` with zeros in the rows that are not `real`."""
    if not is_given(real):
        return x
    shape = tf.concat([tf.shape(x)[:-feature_axes], [1] * feature_axes], 0)
    return tf.where(tf.reshape(real, shape) > 0, x, tf.zeros([], x.dtype))


def biased(x: tf.Tensor, bias: tf.Tensor) -> tf.Tensor:
    return x + bias if is_given(bias) else x


def affine(
    x: tf.Tensor, w: tf.Tensor, bias: tf.Tensor, real: tf.Tensor, *, transposed: bool, outputs: int
) -> tf.Tensor:
    y = tf.einsum("...i,oi->...o" if transposed else "...i,io->...o", only_rows(x, real), w)
    return only_rows(biased(y, bias), real)


def pointwise(
    x: tf.Tensor, seed: tf.Tensor, real: tf.Tensor, *, shares_mask: bool, activation: int, rate: float, scale: float
) -> tf.Tensor:
    y = _activated(only_rows(x, real), activation) * (scale / (1 - rate))
    if rate:
        y *= tf.cast(tf.random.stateless_uniform(tf.shape(x)[-1 if shares_mask else 0 :], seed) >= rate, x.dtype)
    return only_rows(y, real)


def gate(x: tf.Tensor, real: tf.Tensor, *, activation: int, gate_activation: int) -> tf.Tensor:
    values, gates = tf.split(only_rows(x, real), 2, -1)
    return only_rows(_activated(values, activation) * _activated(gates, gate_activation), real)


def frame_norm(
    x: tf.Tensor, scale: tf.Tensor, bias: tf.Tensor, real: tf.Tensor, *, rms: bool, epsilon: float
) -> tf.Tensor:
    x = only_rows(x, real)
    centred = x if rms else x - tf.reduce_mean(x, -1, keepdims=True)
    y = centred * tf.math.rsqrt(tf.reduce_mean(tf.square(centred), -1, keepdims=True) + epsilon) * scale
    return only_rows(biased(y, bias), real)


def batch_norm(
    x: tf.Tensor, scale: tf.Tensor, bias: tf.Tensor, counted: tf.Tensor, real: tf.Tensor, *, epsilon: float
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    rows = list(range(x.shape.rank - 1))
    count = tf.reduce_sum(counted) if is_given(counted) else tf.reduce_prod(tf.shape(x)[:-1])
    count = tf.cast(tf.maximum(count, 1), x.dtype)
    mean = tf.reduce_sum(only_rows(x, counted), rows) / count
    centred = only_rows(x, real) - mean
    variance = tf.reduce_sum(tf.square(only_rows(centred, counted)), rows) / count
    y = only_rows(centred * (tf.math.rsqrt(variance + epsilon) * scale) + bias, real)
    return y, tf.stop_gradient(mean), tf.stop_gradient(variance)


def _activated(x: tf.Tensor, number: int) -> tf.Tensor:
    return list(ACTIVATIONS.values())[number](x)
