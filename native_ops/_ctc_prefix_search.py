"""The n-best prefix beam search of CTC (Hannun et al., 2014)."""

from __future__ import annotations

import math
from typing import NamedTuple

import tensorflow as tf

from returnn_tf.native_ops._arguments import Arguments
from returnn_tf.native_ops.fallbacks import ctc_prefix_search as fallback


class CtcHypotheses(NamedTuple):
    labels: tf.Tensor
    lengths: tf.Tensor
    scores: tf.Tensor


@tf.autograph.experimental.do_not_convert
def ctc_prefix_search(
    logits: tf.Tensor,
    logit_lengths: tf.Tensor,
    blank_index: int = -1,
    *,
    beam_size: int,
    beam_threshold: float = math.inf,
    label_loop: bool = True,
) -> CtcHypotheses:
    """The `beam_size` best hypotheses for logits [T, B, V].

    Example:
        >>> from returnn_tf import native_ops
        >>> log_probs = tf.math.log([[[0.9, 0.1]], [[0.2, 0.8]]])  # two frames; label 0 and the blank
        >>> found = native_ops.ctc_prefix_search(log_probs, [2], beam_size=2)
        >>> found.lengths.numpy().tolist(), [round(float(p), 2) for p in tf.exp(found.scores[0])]
        ([[1, 0]], [0.92, 0.08])
    """
    args = Arguments("ctc_prefix_search", W=beam_size)
    inputs = (
        args.floats("logits", logits, "T B V"),
        args.ints("logit_lengths", logit_lengths, "B"),
        args.ints("blank_index", blank_index, ""),
    )
    options = {"beam_size": beam_size, "beam_threshold": beam_threshold, "label_loop": label_loop}
    found = fallback.ctc_prefix_search(*args.checked(*inputs), **options)
    return CtcHypotheses(*map(args.shaped, found, ["B W T", "B W", "B W"]))
