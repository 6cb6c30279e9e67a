"""CTC decoding on plain tensors, for the layer `ctc_search` and for rf on NumPy."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import tensorflow as tf

from returnn_tf import native_ops
from returnn_tf.base import Settings
from returnn_tf.base.errors import UserError, unknown
from returnn_tf.decoding.words import WordOptions, Words

__all__ = ["MAX_BEAM_SIZE", "Decoded", "beam_size_for", "checked_blank", "decode", "log_probs_of", "vocab_of_key"]

MAX_BEAM_SIZE = 10_000
_BEAM_SIZE_FOR_WORDS = 50
_INPUT_TYPES = "auto", "logits", "log_prob", "prob"


class Decoded(NamedTuple):
    """The n-best lists: `ids` [B, W, N] with their `lengths` [B, W], and the `scores` [B, W].

    Where the ids are words of a lexicon, `labels` has the labels [B, W, L] that pronounce them, their numbers [B, W],
    and for each label the position of its word, or -1.
    """

    ids: tf.Tensor
    lengths: tf.Tensor
    scores: tf.Tensor
    labels: tuple[tf.Tensor, tf.Tensor, tf.Tensor] | None = None


def beam_size_for(given: int | None, options: WordOptions, settings: Settings) -> int:
    """`given`, or else the config's. If that sets none, a search over words gets a beam, and any other is greedy."""
    if given is None:
        is_open = options.in_use and not settings.is_set(Settings.beam_size)
        given = _BEAM_SIZE_FOR_WORDS if is_open else settings.beam_size
    if not isinstance(given, int) or not 1 <= given <= MAX_BEAM_SIZE:
        raise UserError(f"'beam_size' must be a whole number from 1 to {MAX_BEAM_SIZE}, not {given!r:.40}.")
    return given


def vocab_of_key(settings: Settings, key: Any) -> Any:
    """The vocabulary that `extern_data` gives for a data key, if any."""
    described = settings.extern_data.get(key) if isinstance(settings.extern_data, Mapping) else None
    if not isinstance(described, Mapping):
        return None
    return described.get("vocab") or getattr(described.get("sparse_dim"), "vocab", None)


def checked_blank(blank_index: int, num_classes: int) -> int:
    """Counted from the start."""
    if not -num_classes <= blank_index < num_classes:
        raise UserError(f"the blank index is {blank_index}, but there are {num_classes} classes.")
    return blank_index % num_classes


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
    words: Words | None,
) -> Decoded:
    """Search `log_probs` [T, B, V]. Without `words`, a beam of 1 takes and scores each frame's best class."""
    blank_index = checked_blank(blank_index, log_probs.shape[-1])
    if beam_threshold is not None and not beam_threshold > 0:
        raise UserError(f"'beam_threshold' must be above 0, not {beam_threshold}.")
    if beam_size == 1 and not words:
        labels, counts = native_ops.ctc_greedy_decode(log_probs, lengths, blank_index, label_loop=label_loop)
        is_real = tf.range(tf.shape(log_probs)[0])[:, None] < lengths
        scores = tf.reduce_sum(tf.where(is_real, tf.reduce_max(log_probs, 2), 0.0), 0)
        return Decoded(labels[:, None], counts[:, None], scores[:, None])
    found = native_ops.ctc_prefix_search(
        log_probs,
        lengths,
        blank_index,
        beam_size=beam_size,
        beam_threshold=math.inf if beam_threshold is None else beam_threshold,
        label_loop=label_loop,
        words=words.tables if words else None,
    )
    labels = _cut(found.labels, found.lengths)
    if found.words is None:
        return Decoded(labels, found.lengths, found.scores)
    pronounced = labels, found.lengths, _cut(found.label_words, found.lengths)
    return Decoded(_cut(found.words, found.word_counts), found.word_counts, found.scores, pronounced)


def _cut(values: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
    return values[..., : tf.maximum(tf.reduce_max(lengths), 0)]
