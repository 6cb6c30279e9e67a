"""`returnn.extern.WarpRna`."""

from __future__ import annotations

import tensorflow as tf

from returnn_tf.compat.helpers.excluding import noting_unalignable
from returnn_tf.layers.alignment import path_losses

__all__ = ["rna_loss"]


def rna_loss(
    log_probs: tf.Tensor, labels: tf.Tensor, input_lengths: tf.Tensor, label_lengths: tf.Tensor, blank_label: int = 0
) -> tf.Tensor:
    """The transducer loss in which each label takes a frame. `log_probs` are [batch, time, labels + 1, classes]."""
    inputs = log_probs, input_lengths, labels, label_lengths, blank_label
    return noting_unalignable(*path_losses.transducer(*inputs, monotonic=True, logits_normalized=True))
