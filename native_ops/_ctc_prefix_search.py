"""The n-best prefix beam search of CTC (Hannun et al., 2014)."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import tensorflow as tf

from returnn_tf.native_ops import _library
from returnn_tf.native_ops._arguments import Arguments
from returnn_tf.native_ops.fallbacks import ctc_prefix_search as fallback
from returnn_tf.native_ops.word_tables import WordKind, WordTables


class CtcHypotheses(NamedTuple):
    """`labels` [B, W, T] with their `lengths` [B, W], and the `scores` [B, W].

    With pronunciations also `words` [B, W, T] with their `word_counts` [B, W], and `label_words` [B, W, T]: the
    position of each label's word, or -1 between words.
    """

    labels: tf.Tensor
    lengths: tf.Tensor
    scores: tf.Tensor
    words: tf.Tensor | None = None
    word_counts: tf.Tensor | None = None
    label_words: tf.Tensor | None = None


@tf.autograph.experimental.do_not_convert
def ctc_prefix_search(
    log_probs: tf.Tensor,
    logit_lengths: tf.Tensor,
    blank_index: int = -1,
    *,
    beam_size: int,
    beam_threshold: float = math.inf,
    label_loop: bool = True,
    words: WordTables | None = None,
) -> CtcHypotheses:
    """The `beam_size` best hypotheses for log probabilities [T, B, V], best first, each summed over its paths.

    Those whose score is more than `beam_threshold` below the best one's are dropped in each frame. Slots without a
    hypothesis are empty, with the score -1e30. The padding is 0. A search with `words` has no fallback.

    Example:
        >>> from returnn_tf import native_ops
        >>> log_probs = tf.math.log([[[0.9, 0.1]], [[0.2, 0.8]]])  # two frames; label 0 and the blank
        >>> found = native_ops.ctc_prefix_search(log_probs, [2], beam_size=2)
        >>> found.lengths.numpy().tolist(), [round(float(p), 2) for p in tf.exp(found.scores[0])]
        ([[1, 0]], [0.92, 0.08])
    """
    if beam_size < 1 or not beam_threshold > 0:
        raise ValueError("ctc_prefix_search: beam_size and beam_threshold must be above 0")
    args = Arguments("ctc_prefix_search", W=beam_size)
    inputs = (
        args.floats("log_probs", log_probs, "T B V"),
        args.ints("logit_lengths", logit_lengths, "B"),
        args.ints("blank_index", blank_index, ""),
    )
    options: dict[str, Any] = {"beam_size": beam_size, "beam_threshold": beam_threshold, "label_loop": label_loop}
    tables = words or WordTables()
    has_words = tables.kind is WordKind.PRONOUNCED
    if ops := _library.ops() if words else _library.cpu_ops_for(args.dtype):
        max_words = tf.shape(inputs[0])[0] if has_words else 0
        found = ops.returnn_ctc_prefix_search(*inputs, max_words, *tables.inputs(), **tables.attributes(), **options)
    else:
        found = fallback.ctc_prefix_search(*args.checked(*inputs), **options)
    layouts = ["B W T", "B W", "B W", *(["B W T", "B W", "B W T"] if has_words else [])]
    return CtcHypotheses(*map(args.shaped, found, layouts))


tf.no_gradient("ReturnnCtcPrefixSearch")
