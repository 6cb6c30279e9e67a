"""CTC decoding on plain tensors, for the layer `ctc_search` and for rf on NumPy."""

from __future__ import annotations

import math
from typing import NamedTuple

import tensorflow as tf

from returnn_tf import native_ops
from returnn_tf.base.errors import UserError, unknown

__all__ = ["MAX_BEAM_SIZE", "Decoded", "checked_beam_size", "decode", "log_probs_of"]

MAX_BEAM_SIZE = 10_000
_INPUT_TYPES = "auto", "logits", "log_prob", "prob"


class Decoded(NamedTuple):
    """The n-best lists: `ids` [B, W, N] with their `lengths` [B, W], and the `scores` [B, W]."""

    ids: tf.Tensor
    lengths: tf.Tensor
    scores: tf.Tensor


def checked_beam_size(beam_size: object) -> int:
    if not isinstance(beam_size, int) or not 1 <= beam_size <= MAX_BEAM_SIZE:
        raise UserError(f"'beam_size' must be a whole number from 1 to {MAX_BEAM_SIZE}, not {beam_size!r:.40}.")
    return beam_size


def log_probs_of(scores: tf.Tensor, input_type: str) -> tf.Tensor:
    """Normalised over the last axis. With "auto", a frame of numbers from 0 up that sum to 1 holds probabilities."""
    if input_type not in _INPUT_TYPES:
        raise unknown("input_type", input_type, _INPUT_TYPES)
    scores = tf.cast(scores, tf.float32)
    if input_type in ("auto", "prob"):
        logs = tf.math.log(tf.maximum(scores, 1e-37))
        sums_to_one = tf.abs(tf.reduce_sum(scores, -1, keepdims=True) - 1) < 1e-3
        is_prob = sums_to_one & (tf.reduce_min(scores, -1, keepdims=True) >= 0)
        scores = logs if input_type == "prob" else tf.where(is_prob, logs, scores)
    return tf.nn.log_softmax(scores)


def decode(
    log_probs: tf.Tensor,
    lengths: tf.Tensor,
    *,
    blank_index: int,
    beam_size: int,
    beam_threshold: float | None,
    label_loop: bool,
) -> Decoded:
    """Search `log_probs` [T, B, V]. A beam of 1 takes each frame's best class, and scores that one path."""
    num_classes = log_probs.shape[-1]
    if not -num_classes <= blank_index < num_classes:
        raise UserError(f"the blank index is {blank_index}, but there are {num_classes} classes.")
    if beam_threshold is not None and not beam_threshold > 0:
        raise UserError(f"'beam_threshold' must be above 0, not {beam_threshold}.")
    if beam_size == 1:
        labels, counts = native_ops.ctc_greedy_decode(log_probs, lengths, blank_index, label_loop=label_loop)
        is_real = tf.range(tf.shape(log_probs)[0])[:, None] < lengths
        scores = tf.reduce_sum(tf.where(is_real, tf.reduce_max(log_probs, 2), 0.0), 0)
        return Decoded(labels[:, None], counts[:, None], scores[:, None])
    threshold = math.inf if beam_threshold is None else beam_threshold
    found = native_ops.ctc_prefix_search(
        log_probs, lengths, blank_index, beam_size=beam_size, beam_threshold=threshold, label_loop=label_loop
    )
    return Decoded(found.labels[..., : tf.maximum(tf.reduce_max(found.lengths), 0)], found.lengths, found.scores)
