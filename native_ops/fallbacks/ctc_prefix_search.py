"""The n-best prefix search of CTC in stock ops that ONNX has too. It knows labels only, and no words."""

from __future__ import annotations

from typing import NamedTuple

import tensorflow as tf

from returnn_tf.native_ops.fallbacks.common import (
    IMPOSSIBLE,
    checked_blank,
    checked_lengths,
    compacted,
    floored,
    frame_mask,
)

NO_LABEL = -1
_NO_SCORE = -1e30
# ONNX has no integer overflow to rely on, so the product of a hash and the factor stays below 2^63.
_HASH_FACTOR, _HASH_MODULUS = 131071, 2**46 - 21


class Beam(NamedTuple):
    """What the search keeps of the frames so far. Each is [B, W], best first; the first two are log probabilities."""

    ending_in_blank: tf.Tensor
    ending_in_label: tf.Tensor
    hash: tf.Tensor  # of the labels; it tells hypotheses apart
    parent_hash: tf.Tensor  # of all labels but the last
    last: tf.Tensor


def ctc_prefix_search(
    log_probs: tf.Tensor,
    logit_lengths: tf.Tensor,
    blank_index: tf.Tensor,
    *,
    beam_size: int,
    beam_threshold: float,
    label_loop: bool,
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """The labels [B, W, T], padded with 0, their lengths [B, W] and the scores [B, W]."""
    num_frames, batch, num_classes = tf.unstack(tf.shape(log_probs))
    blank = checked_blank("ctc_prefix_search", blank_index, num_classes)
    logit_lengths = checked_lengths("ctc_prefix_search", "logit_lengths", logit_lengths, num_frames)
    log_probs = tf.cast(log_probs, tf.float32)
    is_nan = ~(log_probs < float("inf")) & frame_mask(logit_lengths, num_frames)[..., None]
    has_nan = tf.reduce_any(is_nan, [0, 2])[:, None]
    beam, _, path = advance(
        first_beam(batch, beam_size), tf.where(is_nan, 0.0, log_probs), logit_lengths, blank, beam_threshold, label_loop
    )
    scores = tf.where(has_nan, float("nan"), scores_of(beam))
    is_label = tf.not_equal(path, NO_LABEL) & (scores > _NO_SCORE)[..., None]
    labels, lengths = compacted(*(tf.reshape(each, [batch * beam_size, num_frames]) for each in (path, is_label)))
    return tf.reshape(labels, [batch, beam_size, num_frames]), tf.reshape(lengths, [batch, beam_size]), scores


def first_beam(batch: tf.Tensor, beam_size: int) -> Beam:
    """The empty hypothesis alone."""
    slots = tf.zeros([batch, 1], tf.int32) + tf.range(beam_size)
    zeros, hashes = tf.zeros_like(slots, tf.float64), tf.zeros_like(slots, tf.int64)
    last = tf.zeros_like(slots) + NO_LABEL
    return Beam(_only_where(slots < 1, zeros), _only_where(slots < 0, zeros), hashes + 1, hashes - 1, last)


def scores_of(beam: Beam) -> tf.Tensor:
    """Float32 [B, W], with -1e30 for an empty slot."""
    totals = _log_add(beam.ending_in_blank, beam.ending_in_label)
    return tf.where(_is_possible(totals), tf.cast(totals, tf.float32), _NO_SCORE)


def advance(
    beam: Beam, log_probs: tf.Tensor, lengths: tf.Tensor, blank: tf.Tensor, threshold: float, label_loop: bool
) -> tuple[Beam, tf.Tensor, tf.Tensor]:
    """Search further frames [T, B, V], of which `lengths` are real.

    Returns:
        The new beam; the slot of the old one that each hypothesis continues [B, W]; and the label that it has gained in
        each frame, or `NO_LABEL` [B, W, T].
    """
    num_frames, batch, num_classes = tf.unstack(tf.shape(log_probs))
    width = beam.last.shape[1]
    scalar, shape = tf.TensorShape([]), tf.TensorShape([None, width])
    only_blank = tf.where(tf.equal(tf.range(num_classes), blank), 0.0, float("-inf"))  # It changes no score.
    log_probs = tf.where(frame_mask(lengths, num_frames)[..., None], log_probs, only_blank)

    def step(t: tf.Tensor, beam: Beam, origins: tf.TensorArray) -> tuple[tf.Tensor, Beam, tf.TensorArray]:
        beam, origin = _advance(beam, floored(log_probs[t]), blank, threshold, label_loop)
        return t + 1, Beam(*(tf.ensure_shape(each, shape) for each in beam)), origins.write(t, origin)

    def step_back(t: tf.Tensor, slots: tf.Tensor, path: tf.TensorArray) -> tuple[tf.Tensor, tf.Tensor, tf.TensorArray]:
        earlier, labels = tf.unstack(tf.gather(origins.read(t), slots, batch_dims=1), 2, axis=2)
        return t - 1, tf.ensure_shape(earlier, shape), path.write(t, labels)

    origins = tf.TensorArray(tf.int32, num_frames, element_shape=[None, width, 2])
    shapes = scalar, Beam(*[shape] * len(beam)), None
    _, beam, origins = tf.while_loop(lambda t, *_: t < num_frames, step, (0, beam, origins), shapes)
    slots = tf.zeros([batch, 1], tf.int32) + tf.range(width)
    last = num_frames - 1, slots, tf.TensorArray(tf.int32, num_frames, element_shape=shape)
    _, slots, path = tf.while_loop(lambda t, *_: t >= 0, step_back, last, (scalar, shape, None))
    labels = tf.cond(num_frames > 0, path.stack, lambda: slots[None][:0])
    return beam, slots, tf.transpose(tf.reshape(labels, [num_frames, batch, width]), [1, 2, 0])


def _advance(
    beam: Beam, log_probs: tf.Tensor, blank: tf.Tensor, threshold: float, label_loop: bool
) -> tuple[Beam, tf.Tensor]:
    """The beam after a frame [B, V], and the origins [B, W, 2]: each one's earlier slot, and its new label if any."""
    width, num_classes = beam.last.shape[1], tf.shape(log_probs)[1]
    total, classes = _log_add(beam.ending_in_blank, beam.ending_in_label), tf.range(num_classes)
    is_last = tf.equal(beam.last[..., None], classes)
    before = tf.where(is_last, beam.ending_in_blank[..., None], total[..., None]) if label_loop else total[..., None]
    extended = _only_where(tf.not_equal(classes, blank), before + log_probs[:, None])

    # An extension that is in the beam already adds to that hypothesis, and is no candidate of its own.
    is_live, last = _is_possible(total), tf.maximum(beam.last, 0)
    is_parent = tf.equal(beam.parent_hash[..., None], beam.hash[:, None]) & is_live[..., None] & is_live[:, None]
    parent = tf.argmax(tf.cast(is_parent, tf.int32), 2, tf.int32)
    is_in_beam = tf.matmul(tf.cast(is_parent, tf.float32), tf.cast(is_last, tf.float32), transpose_a=True) > 0
    flat_shape = [tf.shape(total)[0], width * num_classes]
    inherited = tf.gather(tf.reshape(extended, flat_shape), parent * num_classes + last, batch_dims=1)
    ending_in_label = _only_where(tf.reduce_any(is_parent, 2), inherited)
    if label_loop:
        ending_in_label = _log_add(ending_in_label, beam.ending_in_label + tf.gather(log_probs, last, batch_dims=1))
    ending_in_blank = total + tf.gather(log_probs, blank, axis=1)[:, None]

    fresh = tf.reshape(_only_where(~is_in_beam, extended), flat_shape)
    best, chosen = tf.math.top_k(tf.concat([_log_add(ending_in_blank, ending_in_label), fresh], 1), width)
    is_kept, stays, extension = best >= best[:, :1] - threshold, chosen < width, tf.maximum(chosen - width, 0)
    slots, labels = tf.where(stays, chosen, extension // num_classes), extension % num_classes

    def taken(values: tf.Tensor) -> tf.Tensor:
        return tf.gather(values, slots, batch_dims=1)

    hashes = taken(beam.hash)
    new = Beam(
        _only_where(is_kept & stays, taken(ending_in_blank)),
        _only_where(is_kept, tf.where(stays, taken(ending_in_label), best)),
        tf.where(stays, hashes, (hashes * _HASH_FACTOR + tf.cast(labels, tf.int64) + 1) % _HASH_MODULUS),
        tf.where(stays, taken(beam.parent_hash), hashes),
        tf.where(stays, taken(beam.last), labels),
    )
    return new, tf.stack([slots, tf.where(stays, NO_LABEL, labels)], 2)


def _is_possible(log_probs: tf.Tensor) -> tf.Tensor:
    return log_probs > tf.constant(IMPOSSIBLE / 2, tf.float64)


def _only_where(condition: tf.Tensor, log_probs: tf.Tensor) -> tf.Tensor:
    return tf.where(condition, log_probs, tf.constant(IMPOSSIBLE, tf.float64))


def _log_add(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    high = tf.maximum(a, b)
    return high + tf.math.log(1 + tf.exp(tf.minimum(a, b) - high))
