"""`returnn.extern.HawkAaronWarpTransducer`."""

from __future__ import annotations

import tensorflow as tf

from returnn_tf.compat.helpers.excluding import noting_unalignable
from returnn_tf.layers.alignment import path_losses

__all__ = ["rnnt_loss"]


def rnnt_loss(
    acts: tf.Tensor, labels: tf.Tensor, input_lengths: tf.Tensor, label_lengths: tf.Tensor, blank_label: int = 0
) -> tf.Tensor:
    """The loss of each sequence. `acts` [batch, time, labels + 1, classes] are logits or log probabilities."""
    return noting_unalignable(*path_losses.transducer(acts, input_lengths, labels, label_lengths, blank_label))
