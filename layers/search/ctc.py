"""The search for the output of a CTC model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from returnn_tf.base.errors import UserError
from returnn_tf.base.files import PathLike
from returnn_tf.decoding import ctc
from returnn_tf.decoding.words import WordOptions
from returnn_tf.layers.alignment.rows import lengths_of, unflattened
from returnn_tf.network import LayerContext, layer
from returnn_tf.network.beams import Beam
from returnn_tf.tensor import Dim, DimKind, Tensor, ops

__all__ = ["ctc_search"]


@layer("ctc_search", whole_sequences=True)
def ctc_search(
    ctx: LayerContext,
    x: Tensor,
    *,
    blank_index: int = -1,
    beam_size: int | None = None,
    beam_threshold: float | None = None,
    lexicon: PathLike | Sequence[str] | bool | None = None,
    lm: PathLike | bool | None = None,
    lm_scale: float | None = None,
    word_score: float | None = None,
    boost: PathLike | Sequence[str] | Mapping[str, float] | bool | None = None,
    vocab: Any = None,
    input_type: str = "auto",
    label_loop: bool = True,
    labels_skip_blank: bool = False,
    axis: ops.AxisSpec = "T",
    class_dim: ops.AxisSpec = "F",
    beam_dim: Dim | None = None,
    out_spatial_dim: Dim | None = None,
) -> Tensor:
    """The best label sequences of a CTC model, as a beam; with a lexicon of pronunciations, the best word sequences.

    `beam_size` is by default the config key of that name, and `lexicon`, `lm`, `lm_scale`, `word_score` and `boost` are
    the keys `search_lexicon` and so on; False takes none. These need the labels' `vocab`, by default the target's.
    `input_type` is "prob", "log_prob", "logits" or "auto", which tells probabilities by their sum. With
    `labels_skip_blank`, the classes after the blank stand for the labels one lower. With a `beam_dim`, the hypotheses
    lie along that ordinary axis.

    The parts are "scores", and the frames' "log_probs", in which class i is label i. With pronunciations there
    are also the words' "labels" and, for each label, the position of its word or -1, as "label_words".
    """
    if x.beam_dim:
        raise UserError(f"the input {x} has a beam already.", "Put a 'decide' layer before this one.")
    time, classes = ops.find_dim(x, axis), ops.find_dim(x, class_dim)
    if classes.size is None or x.sparse_dim:
        raise UserError(f"this layer takes a score for each class in each frame, not {x}.")
    rows = x.dims_without(time, classes)
    logits = ops.logits_of(x) if classes is x.feature_dim else None
    frames = ops.flatten(logits or x, [[time], rows, [classes]])
    log_probs = ctc.log_probs_of(frames, "logits" if logits else input_type)
    if labels_skip_blank:
        log_probs, blank_index = _with_blank_last(log_probs, blank_index), -1
    normalized = ops.unflatten(log_probs, [time, *rows, classes])
    ctx.provide("log_probs", Tensor(normalized, [time, *rows, classes], time_dim=time, feature_dim=classes))

    options = WordOptions(lexicon, lm, lm_scale, word_score, boost).completed(ctx.settings)
    if options.in_use and ctx.run.target.ops != "native":
        names = " and ".join(repr(f"search_{name}") for name in options.in_use)
        hint = "Export a SavedModel with --native-ops, or leave the search out with --signatures forward."
        raise UserError(f"this format cannot hold a CTC search with {names}.", hint)
    vocab = vocab or classes.vocab or ctc.vocab_of_key(ctx.settings, ctx.common.target or ctx.settings.target)
    words = options.words(vocab, classes.size, blank_index)
    size = ctc.beam_size_for(beam_size, options, ctx.settings)
    found = ctc.decode(
        log_probs,
        lengths_of(time, rows),
        blank_index=blank_index,
        beam_size=size,
        beam_threshold=beam_threshold,
        label_loop=label_loop,
        words=words,
    )
    dims = [*rows, beam_dim or ctx.new_dim("beam", size, DimKind.BEAM)]
    scores = unflattened(found.scores, dims)
    if not beam_dim:
        ctx.builder.beams[dims[-1]] = Beam(scores)
    ctx.provide("scores", scores)
    if found.labels:
        labels, lengths, label_words = found.labels
        label_dim = ctx.new_dim("labels")
        ctx.provide("labels", _sequences(ctx, labels, lengths, [*dims, label_dim]).with_sparse_dim(classes))
        ctx.provide("label_words", _sequences(ctx, label_words, lengths, [*dims, label_dim]))
    output = _sequences(ctx, found.ids, found.lengths, [*dims, out_spatial_dim or ctx.new_dim("hypothesis")])
    return output.with_sparse_dim((words and words.dim) or classes)


def _sequences(ctx: LayerContext, values: tf.Tensor, lengths: tf.Tensor, dims: Sequence[Dim]) -> Tensor:
    ctx.run.bind(dims[-1], unflattened(lengths, dims[:-1]), tf.shape(values)[-1])
    return Tensor(ops.unflatten(values, dims), dims, time_dim=dims[-1])


def _with_blank_last(log_probs: tf.Tensor, blank_index: int) -> tf.Tensor:
    size = log_probs.shape[-1]
    blank = ctc.checked_blank(blank_index, size)
    return tf.gather(log_probs, [*range(blank), *range(blank + 1, size), blank], axis=2)
