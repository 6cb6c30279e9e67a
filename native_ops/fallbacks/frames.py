"""`layer_norm` and `depthwise_conv` in stock ops."""

from __future__ import annotations

import functools

import tensorflow as tf


def layer_norm(x: tf.Tensor, scale: tf.Tensor, bias: tf.Tensor, epsilon: float) -> tf.Tensor:
    mean = functools.partial(tf.raw_ops.Mean, axis=tf.constant(-1), keep_dims=True)
    centred = x - mean(input=x)
    return centred * tf.math.rsqrt(mean(input=tf.square(centred)) + epsilon) * scale + bias


def depthwise_conv(x: tf.Tensor, weights: tf.Tensor, left: int) -> tf.Tensor:
    padded = tf.pad(x, [[0, 0], [left, weights.shape[0] - 1 - left], [0, 0]])
    return tf.nn.depthwise_conv2d(padded[:, None], weights[None, :, :, None], [1, 1, 1, 1], "VALID")[:, 0]
