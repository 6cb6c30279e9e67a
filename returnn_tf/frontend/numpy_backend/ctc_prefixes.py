"""CTC's prefix scores at once, by the code that graphs have."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from returnn_tf.decoding import ctc
from returnn_tf.frontend.numpy_backend.arrays import grouped, sizes, ungrouped
from returnn_tf.frontend.tensor import Tensor
from returnn_tf.nn.ctc_prefix_scores import CtcPrefixScorer, Prefixes
from returnn_tf.tensor import Dim

__all__ = ["ctc_prefix_scores"]


def ctc_prefix_scores(
    x: Tensor,
    *,
    labels: Tensor,
    state: Sequence[Tensor],
    input_type: str,
    label_dim: Dim,
    axis: Dim,
    class_dim: Dim,
    **options: Any,
) -> list[Tensor]:
    rows = x.remaining_dims([axis, class_dim])
    hypotheses = labels.remaining_dims(rows)
    dims = [*rows, *hypotheses]
    with tf.init_scope():
        log_probs = ctc.log_probs_of(grouped(x, rows, [axis], [class_dim]), input_type)
        scorer = CtcPrefixScorer(log_probs, grouped(sizes(axis), rows), num_labels=label_dim.dimension, **options)
        total, in_blank = (grouped(each, rows, hypotheses, [axis]) for each in state[:2])
        old = Prefixes(total, in_blank, grouped(state[2], rows, hypotheses))
        scores, new = scorer.step(old, grouped(labels, rows, hypotheses))
    layouts = [*dims, label_dim], [*dims, axis], [*dims, axis], dims
    return [ungrouped(each.numpy(), layout) for each, layout in zip([scores, *new], layouts, strict=True)]
