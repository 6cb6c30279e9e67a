"""The sum over all paths of a weighted automaton (Baum-Welch), and the best of them (Viterbi)."""

from __future__ import annotations

import math
from typing import NamedTuple

import tensorflow as tf

from returnn_tf.native_ops import _library
from returnn_tf.native_ops._arguments import Arguments, input_gradients
from returnn_tf.native_ops.fallbacks import automata as fallback
from returnn_tf.native_ops.fallbacks.common import checked_lengths, shifted


class Automata(NamedTuple):
    """An automaton for each sequence. A path takes one arc per frame. Weights are logarithms, and may be -infinity.

    Example:
        >>> from returnn_tf import native_ops
        >>> one_loop = native_ops.Automata.of_allowed(tf.zeros([1, 1, 3], tf.int32), tf.constant([[True]]), [[True]])
        >>> one_loop.arc_counts.numpy().tolist()
        [1]
    """

    arcs: tf.Tensor  # int32 [B, E, 3]: source state, target state and class
    weights: tf.Tensor  # [B, E]
    arc_counts: tf.Tensor  # int32 [B]; further arcs are padding
    initial: tf.Tensor  # [B, S] the weight of starting in each state
    final: tf.Tensor  # [B, S] the weight of ending in it

    @staticmethod
    def of_allowed(arcs: tf.Tensor, allowed: tf.Tensor, is_final: tf.Tensor) -> Automata:
        """Those `arcs` [B, E, 3] that are `allowed` [B, E], without weights, from state 0 to `is_final` [B, S]."""
        order = tf.argsort(tf.cast(~allowed, tf.int32), stable=True)
        is_first = tf.equal(tf.zeros_like(is_final, tf.int32), tf.range(tf.shape(is_final)[1]))
        initial, final = (tf.where(each, 0.0, -math.inf) for each in (is_first, is_final))
        counts = tf.reduce_sum(tf.cast(allowed, tf.int32), 1)
        return Automata(tf.gather(arcs, order, batch_dims=1), tf.zeros_like(order, tf.float32), counts, initial, final)


@tf.autograph.experimental.do_not_convert
def baum_welch(scores: tf.Tensor, lengths: tf.Tensor, automata: Automata) -> tuple[tf.Tensor, tf.Tensor]:
    """The log of the summed scores of all paths [B], and each class's share of that in each frame [T, B, V].

    `scores` [T, B, V] are logarithms. The shares are the gradient of the first result; nothing else has one.
    A sequence without a path gets -infinity and shares of 0.

    Example:
        >>> from returnn_tf import native_ops
        >>> log_probs = tf.math.log([[[0.9, 0.1]], [[0.2, 0.8]]])  # two frames; label 0 and the blank
        >>> automata = native_ops.ctc_automata([[0]], [1], blank_index=1)
        >>> total, shares = native_ops.baum_welch(log_probs, [2], automata)
        >>> round(float(tf.exp(total[0])), 2)
        0.92
    """
    args = Arguments("baum_welch")
    inputs = _inputs(args, scores, lengths, automata)
    ops = _library.ops_for(args.dtype, "baum_welch")
    log_prob, occupancy = ops.returnn_baum_welch(*inputs) if ops else fallback.baum_welch(*args.checked(*inputs))
    return args.shaped(log_prob, "B"), tf.stop_gradient(args.shaped(occupancy, "T B V"))


@tf.autograph.experimental.do_not_convert
def viterbi(scores: tf.Tensor, lengths: tf.Tensor, automata: Automata) -> tuple[tf.Tensor, tf.Tensor]:
    """The class of each frame on the best path, int32 [T, B], and that path's log score [B].

    The padding is 0. A sequence without a path is all 0, with the score -infinity.

    Example:
        >>> from returnn_tf import native_ops
        >>> log_probs = tf.math.log([[[0.9, 0.1]], [[0.2, 0.8]]])  # two frames; label 0 and the blank
        >>> automata = native_ops.ctc_automata([[0]], [1], blank_index=1)
        >>> native_ops.viterbi(log_probs, [2], automata)[0].numpy().tolist()
        [[0], [1]]
    """
    args = Arguments("viterbi")
    inputs = _inputs(args, scores, lengths, automata)
    ops = _library.ops_for(args.dtype, "viterbi")
    path, log_prob = ops.returnn_viterbi(*inputs) if ops else fallback.viterbi(*args.checked(*inputs))
    return args.shaped(path, "T B"), args.shaped(log_prob, "B")


@tf.autograph.experimental.do_not_convert
def ctc_automata(
    targets: tf.Tensor, target_lengths: tf.Tensor, blank_index: int, *, label_loop: bool = True
) -> Automata:
    """The CTC alignments of `targets` [B, L]. Without `label_loop`, each label takes one frame (the RNA topology).

    Example:
        >>> from returnn_tf import native_ops
        >>> native_ops.ctc_automata([[0, 1], [1, 0]], [2, 1], blank_index=2).arcs.shape[0]
        2
    """
    args = Arguments("ctc_automata")
    targets, lengths = args.checked(
        args.ints("targets", targets, "B L"), args.ints("target_lengths", target_lengths, "B")
    )
    batch, max_labels = tf.shape(targets)[0], tf.shape(targets)[1]
    last = 2 * checked_lengths("ctc_automata", "target_lengths", lengths, max_labels)[:, None]
    # The states are blank, first label, blank, ..., blank. Arcs stay in a state, move on by one, or skip a blank.
    state = tf.tile(tf.range(2 * max_labels + 1)[None], [batch, 1])
    is_label = tf.equal(state % 2, 1)
    classes = tf.where(is_label, tf.gather(tf.pad(targets, [[0, 0], [0, 1]]), state // 2, batch_dims=1), blank_index)
    can_skip = is_label & (tf.not_equal(classes, shifted(classes, 2, -1)) | (not label_loop))
    kinds = enumerate([~is_label | bool(label_loop), tf.ones_like(is_label), can_skip])
    allowed = tf.concat([can & (jump <= state) & (state <= last) for jump, can in kinds], 1)
    arcs = tf.concat([tf.stack([state - jump, state, classes], 2) for jump in range(3)], 1)
    return Automata.of_allowed(arcs, allowed, tf.equal(state, last) | tf.equal(state, last - 1))


def _inputs(args: Arguments, scores: tf.Tensor, lengths: tf.Tensor, automata: Automata) -> tuple[tf.Tensor, ...]:
    scores = args.floats("scores", scores, "T B V")
    weights, initial, final = (tf.cast(each, args.dtype) for each in (automata.weights, *automata[3:]))
    return (
        scores,
        args.ints("lengths", lengths, "B"),
        args.ints("arcs", automata.arcs, "B E 3"),
        args.floats("weights", weights, "B E"),
        args.ints("arc_counts", automata.arc_counts, "B"),
        args.floats("initial", initial, "B S"),
        args.floats("final", final, "B S"),
    )


@tf.RegisterGradient("ReturnnBaumWelch")
def _baum_welch_gradient(op: tf.Operation, d_log_prob: tf.Tensor, _: tf.Tensor) -> list[tf.Tensor | None]:
    return input_gradients(op, d_log_prob[:, None] * op.outputs[1], *[None] * 6)


tf.no_gradient("ReturnnViterbi")
