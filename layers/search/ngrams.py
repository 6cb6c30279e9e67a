"""Scores from an n-gram language model, for labels that are words or pieces of words."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from returnn_tf.base.errors import UserError
from returnn_tf.layers.rec.windows import remember
from returnn_tf.layers.search.ngram_models import NgramModel, load_ngram_model
from returnn_tf.network import LayerContext, layer
from returnn_tf.tensor import Tensor, ops
from returnn_tf.tensor.host import call_python

_CACHED_CONTEXTS = 256


@layer("kenlm", stateful=True)
def kenlm(
    ctx: LayerContext,
    x: Tensor,
    *,
    lm_file: str | Callable[[], str],
    vocab_file: str,
    vocab_unknown_label: str | None = "UNK",
    bpe_merge_symbol: str | None = None,
    axis: ops.AxisSpec = "T",
    input_step_offset: int = 0,
    dense_output: bool = False,
) -> Tensor:
    """How much each label adds to the log probability of the text so far; with `dense_output`, each next one would.

    `lm_file` is an ARPA file or, with the package `kenlm`, a binary one. It is read when it is first needed. A label
    that ends in `bpe_merge_symbol` is joined to the next, and the first `input_step_offset` labels are left out.
    """
    if not x.sparse_dim:
        raise UserError(f"this layer takes labels, not {x}.")
    classes = x.sparse_dim

    @functools.cache
    def scorer() -> LabelScorer:
        labels = _read_labels(vocab_file, vocab_unknown_label)
        if len(labels) != classes.size:
            raise UserError(f"it has {len(labels)} labels, but the input is {x}.", where=f"file {vocab_file!r}")
        model = load_ngram_model(lm_file() if callable(lm_file) else lm_file)
        return LabelScorer(model, labels, bpe_merge_symbol, dense_output)

    if dim := ctx.sequence_dim(x, axis):
        labels, along, starts = ops.masked(ops.ensure_dims(x, dim)), dim, Tensor(tf.constant(0))
    else:
        labels, along = remember(ctx, "labels", x, before=[])
        index = ctx.step_index()
        starts = index.with_raw(ctx.require_step().count - index.raw)
    rows = labels.dims_without(along)

    def score(sequences: np.ndarray, firsts: np.ndarray) -> list[Any]:
        count = sequences.shape[1] if dim else 1
        scores = [scorer().last_scores(row, first, count) for row, first in zip(sequences, firsts, strict=True)]
        return [np.reshape(scores, [len(sequences), count, *spec.shape[2:]])]

    inputs = [ops.flatten(labels, [rows, [along]]), ops.flatten(starts, [rows]) + input_step_offset]
    vocab = [ctx.new_dim("vocab", classes.size)] if dense_output else []
    spec = tf.TensorSpec([None, None, *(each.size for each in vocab)], tf.float32)
    dims = [*rows, *filter(None, [dim]), *vocab]
    return Tensor(ops.unflatten(call_python(score, inputs, [spec], ctx.node.where)[0], dims), dims, time_dim=dim)


def _read_labels(path: str, unknown_label: str | None) -> list[str]:
    from returnn_tf.datasets.vocabulary.words import Vocabulary

    return Vocabulary(path, unknown_label=unknown_label).labels


class LabelScorer:
    """Until a word is complete, what there is of it is scored as if it were one."""

    def __init__(self, model: NgramModel, labels: Sequence[str], merge_symbol: str | None, dense: bool) -> None:
        self._model = model
        self._labels = labels
        self._merge_symbol = merge_symbol
        self._dense = dense
        self._of_each_label = functools.lru_cache(_CACHED_CONTEXTS)(self._of_each_label)  # type: ignore[method-assign]

    def last_scores(self, sequence: np.ndarray, first: int, count: int) -> list[Any]:
        """The scores at the last `count` positions of a text that begins at the position `first`."""
        state, stem, advanced, scores = self._model.start, "", 0.0, []
        for position, label in enumerate(sequence):
            gain = 0.0
            if position >= first:
                word = stem + self._labels[label]
                stem = word.removesuffix(self._merge_symbol) if self._is_piece(word) else ""
                score, following = self._model.advance(state, stem or word)
                gain = score - advanced
                state, advanced = (state, score) if stem else (following, 0.0)
            if position >= len(sequence) - count:
                scores.append(self._of_each_label(state, stem) if self._dense else gain)
        return scores

    def _is_piece(self, word: str) -> bool:
        return bool(self._merge_symbol and word.endswith(self._merge_symbol))

    def _of_each_label(self, state: Any, stem: str) -> np.ndarray:
        """Here a piece keeps its merge symbol, so a model of whole words scores it as unknown."""
        already = self._model.advance(state, f"{stem}{self._merge_symbol}")[0] if stem else 0.0
        return np.array([self._model.advance(state, stem + label)[0] for label in self._labels]) - already
