"""`returnn.tf.native_op`: the ops that config code calls itself."""

from __future__ import annotations

import tensorflow as tf

from returnn_tf.compat.helpers.excluding import noting_unalignable
from returnn_tf.layers.alignment import path_losses
from returnn_tf.native_ops import edit_distance

__all__ = ["ctc_loss", "edit_distance"]


def ctc_loss(
    logits: tf.Tensor,
    logits_seq_lens: tf.Tensor,
    logits_time_major: bool,
    targets: tf.Tensor,
    targets_seq_lens: tf.Tensor,
    *,
    blank_index: int = -1,
) -> tf.Tensor:
    logits = logits if logits_time_major else tf.transpose(logits, [1, 0, 2])
    inputs = logits, logits_seq_lens, targets, targets_seq_lens, blank_index % logits.shape[-1]
    return noting_unalignable(*path_losses.ctc(*inputs))
