"""CTC prefix beam search in stock ops. A hypothesis is a label sequence, and its score sums over its alignments.

`tf.nn.ctc_beam_search_decoder` would keep every extension of every hypothesis: memory for frames x beam x classes.
This takes one sequence at a time, and holds the extensions of one frame.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import tensorflow as tf

from returnn_tf.native_ops.fallbacks.common import checked_blank, checked_lengths, compacted

_NO_LABEL = -1


class _Beam(NamedTuple):
    """Each is [W], best first. An empty slot has the log probabilities -infinity."""

    ending_in_blank: tf.Tensor
    ending_in_label: tf.Tensor
    hash: tf.Tensor  # of the labels; it tells hypotheses apart
    parent_hash: tf.Tensor  # of all labels but the last
    last: tf.Tensor


def ctc_beam_search(
    logits: tf.Tensor, logit_lengths: tf.Tensor, blank_index: tf.Tensor, *, width: int
) -> tuple[tf.Tensor, tf.Tensor]:
    """The labels [B, T], padded with 0, and their lengths [B]."""
    num_frames, _, num_classes = tf.unstack(tf.shape(logits))
    blank = checked_blank("ctc_beam_search", blank_index, num_classes)
    logit_lengths = checked_lengths("ctc_beam_search", "logit_lengths", logit_lengths, num_frames)

    def search(row: tf.Tensor) -> tf.Tensor:
        path = _best_path(logits[: logit_lengths[row], row], blank, width)
        return tf.pad(path, [[0, num_frames - tf.size(path)]], constant_values=_NO_LABEL)

    batch = tf.size(logit_lengths)
    rows = tf.range(batch)
    paths = tf.cond(batch > 0, lambda: tf.map_fn(search, rows, parallel_iterations=1), lambda: rows[:, None])
    paths = tf.reshape(paths, [batch, num_frames])
    return compacted(paths, tf.not_equal(paths, _NO_LABEL))


def _best_path(logits: tf.Tensor, blank: tf.Tensor, width: int) -> tf.Tensor:
    """For logits [T, V]: the label that the best hypothesis gained in each frame, or _NO_LABEL."""
    num_frames, slots = tf.shape(logits)[0], tf.range(width)

    def advance(t: tf.Tensor, beam: _Beam, origins: tf.TensorArray) -> tuple[tf.Tensor, _Beam, tf.TensorArray]:
        log_probs = tf.cast(tf.nn.log_softmax(logits[t]), tf.float64)
        beam, origin = _advance(beam, _only_where(log_probs < math.inf, log_probs), blank, width)
        return t + 1, _Beam(*(tf.ensure_shape(each, [width]) for each in beam)), origins.write(t, origin)

    def step_back(t: tf.Tensor, slot: tf.Tensor, path: tf.TensorArray) -> tuple[tf.Tensor, tf.Tensor, tf.TensorArray]:
        earlier, label = tf.unstack(origins.read(t)[slot])
        return t - 1, earlier, path.write(t, label)

    zeros, hashes = tf.zeros([width], tf.float64), tf.zeros([width], tf.int64)
    beam = _Beam(_only_where(slots < 1, zeros), zeros - math.inf, hashes + 1, hashes, tf.fill([width], _NO_LABEL))
    origins = tf.TensorArray(tf.int32, num_frames, element_shape=[width, 2])
    _, beam, origins = tf.while_loop(lambda t, *_: t < num_frames, advance, (0, beam, origins))
    path = tf.TensorArray(tf.int32, num_frames, element_shape=[])
    *_, path = tf.while_loop(lambda t, *_: t >= 0, step_back, (num_frames - 1, 0, path))
    return tf.where(tf.maximum(beam.ending_in_blank[0], beam.ending_in_label[0]) > -math.inf, path.stack(), _NO_LABEL)


def _advance(beam: _Beam, log_probs: tf.Tensor, blank: tf.Tensor, width: int) -> tuple[_Beam, tf.Tensor]:
    """The beam after a frame [V], and each hypothesis's origin [W, 2]: its earlier slot, and its new label if any."""
    total, classes = _log_add(beam.ending_in_blank, beam.ending_in_label), tf.range(tf.size(log_probs))
    repeats = tf.equal(beam.last[:, None], classes)
    extended = tf.where(repeats, beam.ending_in_blank[:, None], total[:, None])
    extended += _only_where(tf.not_equal(classes, blank), log_probs)

    # An extension that is in the beam already adds to that hypothesis, and is no candidate of its own.
    is_live, last = total > -math.inf, tf.maximum(beam.last, 0)
    is_parent = tf.equal(beam.parent_hash[:, None], beam.hash) & is_live[:, None] & is_live
    has_parent, parent = tf.reduce_any(is_parent, 1), tf.argmax(tf.cast(is_parent, tf.int32), 1, tf.int32)
    as_extension = tf.stack([parent, last], 1)
    inherited = _only_where(has_parent, tf.gather_nd(extended, as_extension))
    ending_in_label = _log_add(beam.ending_in_label + tf.gather(log_probs, last), inherited)
    ending_in_blank = total + log_probs[blank]
    staying = _log_add(ending_in_blank, ending_in_label)
    extended = tf.tensor_scatter_nd_update(extended, as_extension[has_parent], inherited[has_parent] - math.inf)

    count = tf.minimum(width, tf.size(classes))
    scores, labels = tf.math.top_k(extended, count)
    earlier_siblings = _only_where(classes < last[:, None], tf.gather(extended, parent))
    is_pruned = _pruned(staying, scores, earlier_siblings, tf.where(has_parent, parent, width))
    candidates = tf.concat([staying, tf.reshape(_only_where(~is_pruned[:, None], scores), [-1])], 0)
    best, chosen = tf.math.top_k(candidates, width)
    stays, extension = chosen < width, tf.maximum(chosen - width, 0)
    slots, new_labels = tf.where(stays, chosen, extension // count), tf.gather(tf.reshape(labels, [-1]), extension)
    hashes = tf.gather(beam.hash, slots)
    new = _Beam(
        _only_where(stays, tf.gather(ending_in_blank, slots)),
        tf.where(stays, tf.gather(ending_in_label, slots), best),
        tf.where(stays, hashes, _extended_hash(hashes, new_labels)),
        tf.where(stays, tf.gather(beam.parent_hash, slots), hashes),
        tf.where(stays, tf.gather(beam.last, slots), new_labels),
    )
    return new, tf.stack([slots, tf.where(stays, _NO_LABEL, new_labels)], 1)


def _pruned(staying: tf.Tensor, extensions: tf.Tensor, earlier_siblings: tf.Tensor, parent: tf.Tensor) -> tf.Tensor:
    """Bool [W]: the hypotheses that TensorFlow's decoder does not extend in this frame.

    It extends them best first, by labels in their order, and skips one that was pushed out of the beam before its
    parent got to its label. The scores are those of each hypothesis if it stays [W], of its best extensions [W, K], and
    of its parent's extensions by earlier labels [W, V]. `parent` is W where the beam has none.
    """
    width = tf.size(staying)
    slots = tf.range(width)
    rivals = _count(staying > staying[:, None]) + _count(earlier_siblings > staying[:, None])
    # [i, j]: how many extensions of j beat i, if j comes before the parent of i.
    rivals_from = tf.transpose(tf.searchsorted(-extensions, tf.broadcast_to(-staying, [width, width])))
    rivals_from = tf.where(slots < parent[:, None], rivals_from, 0)

    def refine(_: tf.Tensor, is_pruned: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        is_out = (rivals + tf.reduce_sum(tf.where(is_pruned, 0, rivals_from), 1) >= width) | (staying <= -math.inf)
        new = is_out & (parent < slots) & ~tf.gather(is_pruned, tf.minimum(parent, slots))
        return tf.reduce_any(tf.not_equal(new, is_pruned)), tf.ensure_shape(new, is_pruned.shape)

    # Each slot depends on earlier ones alone, so this settles.
    return tf.while_loop(lambda changed, _: changed, refine, (True, tf.zeros_like(staying, tf.bool)))[1]


def _count(flags: tf.Tensor) -> tf.Tensor:
    return tf.math.count_nonzero(flags, 1, dtype=tf.int32)


def _extended_hash(hashes: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    mixed = (hashes + tf.cast(labels, tf.int64) + 1) * 0x5851F42D4C957F2D
    return tf.bitwise.bitwise_xor(mixed, tf.bitwise.right_shift(mixed, 29) & (2**35 - 1))


def _only_where(condition: tf.Tensor, log_probs: tf.Tensor) -> tf.Tensor:
    return tf.where(condition, log_probs, tf.constant(-math.inf, tf.float64))


def _log_add(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    low, high = tf.minimum(a, b), tf.maximum(a, b)
    return tf.where(low > -math.inf, high + tf.math.log1p(tf.exp(low - high)), high)
