"""CTC decoding of arrays. It calls the op that a graph has, since a lexicon and an n-gram model live there."""

from __future__ import annotations

from typing import Any

from returnn_tf.decoding import ctc
from returnn_tf.frontend.numpy_backend.arrays import grouped, infer, sizes, ungrouped
from returnn_tf.frontend.tensor import Tensor
from returnn_tf.tensor import Dim

__all__ = ["ctc_search"]


def ctc_search(
    x: Tensor, *, input_type: str, axis: Dim, class_dim: Dim, beam_dim: Dim, out_spatial_dim: Dim, **options: Any
) -> list[Tensor]:
    rows = x.remaining_dims([axis, class_dim])
    log_probs = ctc.log_probs_of(grouped(x, [axis], rows, [class_dim]), input_type)
    ids, lengths, scores = (each.numpy() for each in ctc.decode(log_probs, grouped(sizes(axis), rows), **options))
    infer(out_spatial_dim, ungrouped(lengths, [*rows, beam_dim]))
    frames = ungrouped(log_probs.numpy(), [axis, *rows, class_dim])
    return [ungrouped(ids, [*rows, beam_dim, out_spatial_dim]), ungrouped(scores, [*rows, beam_dim]), frames]
