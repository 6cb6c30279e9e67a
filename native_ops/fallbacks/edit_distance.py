"""Edit distance in stock ops."""

from __future__ import annotations

import tensorflow as tf

from returnn_tf.native_ops.fallbacks.common import checked_lengths


def edit_distance(a: tf.Tensor, a_lengths: tf.Tensor, b: tf.Tensor, b_lengths: tf.Tensor) -> tf.Tensor:
    """The distances [B]."""
    distance = tf.edit_distance(_sparse("a", a, a_lengths), _sparse("b", b, b_lengths), normalize=False)
    return tf.cast(distance[:-1], tf.int32)


def _sparse(name: str, labels: tf.Tensor, lengths: tf.Tensor) -> tf.SparseTensor:
    """The real labels, and one more, empty, sequence: tf.edit_distance refuses a batch of none."""
    lengths = checked_lengths("edit_distance", f"{name}_lengths", lengths, tf.shape(labels)[1])
    places = tf.where(tf.sequence_mask(lengths, tf.shape(labels)[1]))
    return tf.SparseTensor(places, tf.gather_nd(labels, places), tf.shape(labels, tf.int64) + 1)
