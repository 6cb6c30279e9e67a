"""Attention for a beam search in stock ops."""

from __future__ import annotations

import tensorflow as tf


def cached_attention(
    keys: tf.Tensor, values: tf.Tensor, projected: tf.Tensor, slots: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    query, key, value = tf.split(projected, [keys.shape[-1], keys.shape[-1], values.shape[-1]], -1)
    rows, steps = tf.range(tf.shape(slots)[0]), tf.shape(slots)[2]
    now = tf.stack([rows, tf.fill(tf.shape(rows), steps - 1)], -1)
    keys, values = tf.tensor_scatter_nd_update(keys, now, key), tf.tensor_scatter_nd_update(values, now, value)
    past = tf.stack(
        [tf.broadcast_to(each, tf.shape(slots)) for each in (rows[:, None, None], tf.range(steps), slots)], -1
    )
    weights = tf.nn.softmax(tf.einsum("bkhd,bkthd->bkht", query * keys.shape[-1] ** -0.5, tf.gather_nd(keys, past)))
    return tf.einsum("bkht,bkthv->bkhv", weights, tf.gather_nd(values, past)), keys, values


def additive_energy(
    keys: tf.Tensor, query: tf.Tensor, feedback: tf.Tensor, w_feedback: tf.Tensor, w_energy: tf.Tensor
) -> tf.Tensor:
    total = keys[:, None] + query[:, :, None] + tf.einsum("bktc,cf->bktf", feedback, w_feedback)
    return tf.einsum("bktf,f->bkt", tf.tanh(total), w_energy)
