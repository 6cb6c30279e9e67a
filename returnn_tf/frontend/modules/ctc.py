"""CTC decoding."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import returnn_tf.frontend as rf
from returnn_tf.base.errors import UserError
from returnn_tf.base.files import PathLike
from returnn_tf.decoding import ctc
from returnn_tf.decoding.words import WordOptions
from returnn_tf.frontend.backend import primitive_with_parts
from returnn_tf.frontend.modules.ctc_fusion import search_with_neural_lm
from returnn_tf.frontend.modules.fusion import ShallowFusion
from returnn_tf.frontend.modules.search import SearchResult
from returnn_tf.frontend.search_keys import given_or_key
from returnn_tf.frontend.settings import current_settings

__all__ = ["ctc_search"]


def ctc_search(
    logits: rf.Tensor,
    *,
    in_spatial_dim: rf.Dim,
    blank_index: int,
    beam_size: int | None = None,
    beam_threshold: float | None = None,
    lexicon: PathLike | Sequence[str] | bool | None = None,
    lm: PathLike | bool | None = None,
    lm_scale: float | None = None,
    word_score: float | None = None,
    boost: PathLike | Sequence[str] | Mapping[str, float] | bool | None = None,
    neural_lm: ShallowFusion | None = None,
    vocab: Any = None,
    label_loop: bool = True,
    input_type: str = "logits",
    class_dim: rf.Dim | None = None,
    target_dim: rf.Dim | None = None,
) -> SearchResult:
    """The best label sequences of a CTC model.

    Args:
        logits: The scores of the classes, blank included, in each frame.
        in_spatial_dim: The dim of the frames.
        blank_index: The class of the blank. Negative numbers count from the end.
        beam_size: The number of hypotheses; by default the config's. Without words, 1 is greedy.
        beam_threshold: Drop hypotheses whose score is this far below the best one's.
        lexicon: The words that may be found: a file, or its lines. By default `search_lexicon`; False takes none.
        lm: An n-gram model of words, as an ARPA file or KenLM's binary. By default `search_lm`.
        lm_scale: The factor of its log probabilities. By default `search_lm_scale`.
        word_score: Added for each word. By default `search_word_score`.
        boost: Phrases to prefer: a list, a dict of phrases to scores, or a file. By default `search_boost`.
        neural_lm: A language model of the labels, in place of the options for words. By default `search_neural_lm`.
        vocab: What the labels spell; by default the vocabulary of `target_dim`, `class_dim` or the config's target.
        label_loop: Whether a label may last several frames.
        input_type: "logits", "log_prob", "prob", or "auto", which tells probabilities by their sum.
        class_dim: The dim of the classes; by default the feature dim.
        target_dim: The `sparse_dim` of the result; by default `class_dim`. The labels keep their numbers.

    Returns:
        The hypotheses. If there are fewer than `beam_size`, the rest are empty, with the score -1e30. With a lexicon of
        pronunciations the labels are words, which the `vocab` of their `sparse_dim` names.

    Example:
        >>> time, classes = rf.Dim(2, name="time"), rf.Dim(2, name="classes")
        >>> logits = rf.convert_to_tensor(np.log(np.float32([[0.4, 0.6], [0.4, 0.6]])), dims=[time, classes])
        >>> found = rf.ctc_search(logits, in_spatial_dim=time, blank_index=1, beam_size=2)
        >>> found.spatial_dim.dyn_size.tolist(), [round(float(p), 2) for p in np.exp(found.scores.raw_tensor)]
        ([1, 0], [0.64, 0.36])
    """
    others = [dim for dim in logits.remaining_dims(in_spatial_dim) if dim.size is not None]
    classes = class_dim or (logits.feature_dim if logits.feature_dim in others else others[-1] if others else None)
    if classes not in others:
        raise UserError(f"the logits {logits} have no dim of classes.", "Name it as 'class_dim'.")
    return search_classes(
        logits,
        WordOptions(lexicon, lm, lm_scale, word_score, boost),
        vocab=vocab or (target_dim and target_dim.vocab) or classes.vocab,
        class_dim=classes,
        target_dim=target_dim,
        axis=in_spatial_dim,
        blank_index=blank_index,
        beam_size=beam_size,
        beam_threshold=beam_threshold,
        label_loop=label_loop,
        input_type=input_type,
        neural_lm=neural_lm,
    )


def search_classes(
    x: rf.Tensor,
    word_options: WordOptions,
    *,
    vocab: Any,
    class_dim: rf.Dim,
    target_dim: rf.Dim | None = None,
    beam_size: int | None = None,
    neural_lm: ShallowFusion | None = None,
    **options: Any,
) -> SearchResult:
    """The layer `ctc_search` with its further `options`. A `forward_step` notes it in its `RunCtx`."""
    settings = current_settings()
    word_options, neural_lm = word_options.completed(settings), given_or_key(neural_lm, "search_neural_lm")
    if neural_lm is not None and (word_options.in_use or options.get("beam_threshold")):
        other = next(iter(word_options.in_use), "beam_threshold")
        raise UserError(f"a neural language model cannot be combined with {other!r}.", "Use one of the two.")
    vocab = (vocab or ctc.vocab_of_key(settings, settings.target)) if word_options.in_use else None
    blank = -1 if options.get("labels_skip_blank") else options["blank_index"]
    words = word_options.words(vocab, class_dim.dimension, blank)
    size = ctc.beam_size_for(beam_size, word_options, settings)
    beam_dim, spatial_dim = rf.Dim(size, name="beam"), rf.Dim(None, name="hypothesis")
    options |= {"class_dim": class_dim, "beam_dim": beam_dim, "out_spatial_dim": spatial_dim, "beam_size": size}
    options |= {name: False if value is None else value for name, value in vars(word_options).items()}
    ids, scores, log_probs = primitive_with_parts("ctc_search", ("scores", "log_probs"), x, vocab=vocab, **options)
    if rf.get_run_ctx().stage == "forward_step":
        rf.get_run_ctx().ctc_searches.append((log_probs, {**options, "vocab": vocab}))
    if neural_lm is not None:  # Of the layer, only the normalised frames are then computed.
        dims = {"time": options["axis"], "class_dim": class_dim, "label_dim": target_dim or class_dim}
        rules = {"blank_index": blank, "label_loop": options.get("label_loop", True), "beam_size": beam_size}
        return search_with_neural_lm(log_probs, neural_lm, **dims, **rules)
    ids = rf.set_sparse_dim(ids, (words and words.dim) or target_dim or class_dim)
    return SearchResult(ids, scores, spatial_dim, beam_dim)
