"""Losses that have a kernel of their own."""

from __future__ import annotations

import tensorflow as tf

from returnn_tf import native_ops
from returnn_tf.nn import kernels
from returnn_tf.tensor.gpu import builds_for_gpu
from returnn_tf.tensor.gpu.index_checks import checked_indices


def cross_entropy(logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    """-log softmax(`logits` [..., classes]) at the `labels` [...]."""
    if builds_for_gpu():
        classes = logits.shape[-1] or tf.shape(logits)[-1]
        with kernels.target_ops():
            labels = checked_indices(labels, classes, lambda labels: native_ops.checked_labels(labels, classes))
        return tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)
    with kernels.optional_ops():
        return native_ops.cross_entropy(logits, labels)
