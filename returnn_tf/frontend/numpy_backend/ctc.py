"""CTC decoding of arrays. It calls the op that a graph has, since a lexicon and an n-gram model live there."""

from __future__ import annotations

import dataclasses
from typing import Any

from returnn_tf.decoding import ctc
from returnn_tf.decoding.words import WordOptions
from returnn_tf.frontend.numpy_backend.arrays import grouped, infer, sizes, ungrouped
from returnn_tf.frontend.tensor import Tensor
from returnn_tf.tensor import Dim

__all__ = ["ctc_search"]


def ctc_search(
    x: Tensor,
    *,
    input_type: str,
    axis: Dim,
    class_dim: Dim,
    beam_dim: Dim,
    out_spatial_dim: Dim,
    vocab: Any,
    **options: Any,
) -> list[Tensor]:
    rows = x.remaining_dims([axis, class_dim])
    word_options = WordOptions(*(options.pop(field.name) for field in dataclasses.fields(WordOptions)))
    words = word_options.words(vocab, class_dim.dimension, options["blank_index"])
    log_probs = ctc.log_probs_of(grouped(x, [axis], rows, [class_dim]), input_type)
    found = ctc.decode(log_probs, grouped(sizes(axis), rows), words=words, **options)
    ids, lengths, scores = (each.numpy() for each in found[:3])
    infer(out_spatial_dim, ungrouped(lengths, [*rows, beam_dim]))
    frames = ungrouped(log_probs.numpy(), [axis, *rows, class_dim])
    return [ungrouped(ids, [*rows, beam_dim, out_spatial_dim]), ungrouped(scores, [*rows, beam_dim]), frames]
