"""What the fallbacks share. Their run-time checks raise InvalidArgumentError, as the kernels do.

The fallbacks compare with tf.equal, because in a plain tf.Graph `==` asks whether two tensors are the same object.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import tensorflow as tf

from returnn_tf.base.exporting import is_exporting

# Stands for log 0. It is finite so that no gradient is NaN, and below any sum of float32 scores.
IMPOSSIBLE = -1e100


def on_host() -> AbstractContextManager[object]:
    """For checks of sizes and lengths. The host has those, and would have to wait for a GPU's verdict on them."""
    return tf.device("CPU") if _is_for_gpu() else nullcontext()


def is_step_on_gpu() -> bool:
    """Whether this is the body of a loop or branch for a GPU. Any op of the CPU there makes the host wait."""
    return getattr(tf.compat.v1.get_default_graph(), "is_control_flow_graph", False) and _is_for_gpu()


def _is_for_gpu() -> bool:
    return bool(tf.config.get_visible_devices("GPU")) and not is_exporting()


def after(asserts: Sequence[tf.Operation], *tensors: tf.Tensor) -> list[tf.Tensor]:
    """`tensors`, readable only once `asserts` have passed. A plain graph drops an assert that nothing uses."""
    with tf.control_dependencies(asserts):
        return [tf.identity(tensor) for tensor in tensors]


def checked_lengths(op: str, name: str, lengths: tf.Tensor, limit: tf.Tensor) -> tf.Tensor:
    """`lengths`, each of which must be in 0..limit."""
    with on_host():
        bad = (lengths < 0) | (lengths > limit)
        message = [f"{op}: {name} holds", lengths[bad], "but must be between 0 and", limit]
        return after([tf.debugging.Assert(~tf.reduce_any(bad), message)], lengths)[0]


def at_least_one_frame(x: tf.Tensor) -> tf.Tensor:
    """`x` [T, ...] with one frame of zeros if T is 0, because tf.scan cannot run over nothing."""
    if x.shape[0]:
        return x
    padded = tf.pad(x, [[0, tf.maximum(1 - tf.shape(x)[0], 0)]] + [[0, 0]] * (x.shape.rank - 1))
    padded.set_shape([None, *x.shape[1:]])
    return padded


def frame_mask(lengths: tf.Tensor, num_frames: tf.Tensor) -> tf.Tensor:
    """Bool [T, B]: which frames are real."""
    return tf.range(num_frames)[:, None] < lengths


def checked_blank(op: str, blank_index: tf.Tensor, num_classes: tf.Tensor) -> tf.Tensor:
    """`blank_index` as a class, counted from the start."""
    fits = (blank_index >= -num_classes) & (blank_index < num_classes)
    message = [f"{op}: blank_index is", blank_index, "but the number of classes is", num_classes]
    with tf.control_dependencies([tf.debugging.Assert(fits, message)]):
        return blank_index % num_classes


def checked_targets(
    op: str, targets: tf.Tensor, lengths: tf.Tensor, blank: tf.Tensor, num_classes: tf.Tensor
) -> tf.Tensor:
    """`targets` with blank as padding."""
    real = tf.sequence_mask(lengths, tf.shape(targets)[1])
    bad = real & ((targets < 0) | (targets >= num_classes) | tf.equal(targets, blank))
    message = [f"{op}: targets holds", targets[bad], "but a label must be in 0 ..", num_classes - 1]
    check = tf.debugging.Assert(~tf.reduce_any(bad), [*message, "and not the blank", blank])
    return after([check], tf.where(real, targets, blank))[0]


def shifted(x: tf.Tensor, steps: int, fill: float) -> tf.Tensor:
    """`x` [B, N] moved right by `steps`."""
    return tf.pad(x, [[0, 0], [steps, 0]], constant_values=tf.constant(fill, x.dtype))[:, :-steps]


def compacted(labels: tf.Tensor, keep: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Those `labels` [B, N] that are to `keep`, moved to the front and padded with 0, and their numbers [B]."""
    lengths = tf.reduce_sum(tf.cast(keep, tf.int32), axis=1)
    places = tf.where(tf.sequence_mask(lengths, tf.shape(labels)[1]))
    return tf.tensor_scatter_nd_update(tf.zeros_like(labels), places, labels[keep]), lengths


def log_weight(allowed: tf.Tensor) -> tf.Tensor:
    """0 where `allowed`, else IMPOSSIBLE."""
    return tf.cast(~allowed, tf.float64) * tf.constant(IMPOSSIBLE, tf.float64)


def floored(log_probs: tf.Tensor) -> tf.Tensor:
    """In float64, with IMPOSSIBLE for -infinity. NaN stays."""
    log_probs = tf.cast(log_probs, tf.float64)
    return tf.where(log_probs < IMPOSSIBLE, tf.constant(IMPOSSIBLE, tf.float64), log_probs)


def finished(log_prob: tf.Tensor, is_finite: tf.Tensor) -> tf.Tensor:
    """`log_prob` with -infinity for what is impossible, and with NaN unless its inputs were all finite."""
    never, broken = tf.constant(-math.inf, tf.float64), tf.constant(math.nan, tf.float64)
    return tf.where(is_finite, tf.where(log_prob < IMPOSSIBLE / 2, never, log_prob), broken)
