"""CTC's search on NumPy arrays, for transcribing and streaming. It finds the best hypothesis of `ctc.decode`."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import tensorflow as tf

from returnn_tf import native_ops
from returnn_tf.base.errors import UserError
from returnn_tf.decoding.ctc import checked_blank
from returnn_tf.decoding.words import NO_WORDS, WordOptions, Words
from returnn_tf.native_ops.ctc_stream import CtcStream, StreamHypothesis, WordModel
from returnn_tf.native_ops.fallbacks import ctc_prefix_search as fallback
from returnn_tf.native_ops.word_tables import WordTables

__all__ = ["CtcDecoder", "CtcResult", "CtcSearch"]


class CtcResult(NamedTuple):
    """`labels` without blanks. With pronunciations, each of `words` has the start and the stop of its labels."""

    labels: list[int]
    score: float
    words: list[tuple[str, int, int]] | None = None


class _Stream(Protocol):
    def feed(self, log_probs: np.ndarray) -> None: ...

    def read(self, only_settled: bool) -> StreamHypothesis: ...


class CtcDecoder:
    """The options are those of the layer `ctc_search`, and `vocab` is needed only for word `options`."""

    def __init__(
        self,
        vocab: Any,
        num_classes: int,
        blank_index: int,
        *,
        beam_size: int,
        beam_threshold: float | None = None,
        label_loop: bool = True,
        options: WordOptions = NO_WORDS,
    ) -> None:
        self.blank_index, self.label_loop = checked_blank(blank_index, num_classes), label_loop
        self.beam_size, self.beam_threshold = beam_size, math.inf if beam_threshold is None else beam_threshold
        self.options, self._num_classes = options, num_classes
        self._words = options.words(vocab, num_classes, blank_index)

    def start(self) -> CtcSearch:
        """A search of one sequence, which takes its frames in pieces."""
        rules = self.blank_index, self.beam_size, self.beam_threshold, self.label_loop
        if self.beam_size == 1 and not self._words:
            return CtcSearch(_GreedyStream(self.blank_index, self.label_loop), None)
        if native_ops.is_set_up():
            return CtcSearch(CtcStream(self._word_model, self._num_classes, *rules), self._words)
        return CtcSearch(_StockStream(*rules), None)

    def decode(self, sequences: Sequence[np.ndarray]) -> list[CtcResult]:
        """The best hypothesis for each array of log probabilities [frames, classes]."""
        return [self.start().feed(log_probs).best() for log_probs in sequences]

    def has_pronunciation(self, word: str) -> bool:
        """Whether `pronounce` takes it."""
        return self._words is not None and self._words.has_pronunciation(word)

    def pronounce(self, words: Sequence[str]) -> CtcResult | None:
        """The likeliest pronunciation of each word, with the score 0. None if the labels spell words themselves."""
        if not self._words or not self._words.dim:
            return None
        labels, spans, separator = list[int](), [], self._words.tables.separator
        for word in words:
            labels += [separator] if labels and separator >= 0 else []
            units = self._words.pronunciation(word)
            spans.append((word, len(labels), len(labels) + len(units)))
            labels += units
        return CtcResult(labels, 0.0, spans)

    @functools.cached_property
    def _word_model(self) -> WordModel:
        return WordModel(self._words.tables if self._words else WordTables())


class CtcSearch:
    """The state of a search between pieces of a sequence. Its results do not depend on where those are cut."""

    def __init__(self, stream: _Stream, words: Words | None) -> None:
        self._stream, self._lexicon = stream, words.dim.vocab.labels if words and words.dim else None

    def feed(self, log_probs: np.ndarray) -> CtcSearch:
        """Search further frames [frames, classes]."""
        if not (log_probs < np.inf).all():
            raise UserError("the model's CTC output holds NaN.")
        self._stream.feed(log_probs)
        return self

    def best(self) -> CtcResult:
        """The best hypothesis if the sequence ends here."""
        return self._result(self._stream.read(False))

    def settled(self) -> CtcResult:
        """The part that no later frame can change, with the score 0. Its labels may end within a word."""
        return self._result(self._stream.read(True))._replace(score=0.0)

    def _result(self, found: StreamHypothesis) -> CtcResult:
        if self._lexicon is None:
            return CtcResult(found.labels, found.score)
        stops = {word: index + 1 for index, word in enumerate(found.label_words)}
        starts = {word: index for index, word in reversed(list(enumerate(found.label_words)))}
        words = [(self._lexicon[word], starts[index], stops[index]) for index, word in enumerate(found.words)]
        return CtcResult(found.labels, found.score, words)


class _GreedyStream:
    def __init__(self, blank: int, label_loop: bool) -> None:
        self._blank, self._label_loop = blank, label_loop
        self._labels, self._score, self._last = list[int](), 0.0, blank

    def feed(self, log_probs: np.ndarray) -> None:
        path = np.append(self._last, log_probs.argmax(1))
        is_new = (path[1:] != path[:-1]) | (not self._label_loop)
        self._labels += path[1:][is_new & (path[1:] != self._blank)].tolist()
        self._score += float(log_probs.max(1).sum(dtype=float))
        self._last = path[-1]

    def read(self, only_settled: bool) -> StreamHypothesis:
        return StreamHypothesis(list(self._labels), self._score, [], [])


class _StockStream:
    """For an install without the native ops."""

    _advance = staticmethod(tf.function(fallback.advance, autograph=False, reduce_retracing=True))

    def __init__(self, blank: int, beam_size: int, threshold: float, label_loop: bool) -> None:
        self._rules = tf.constant(blank), threshold, label_loop
        self._beam, self._labels = fallback.first_beam(1, beam_size), [list[int]()] * beam_size

    def feed(self, log_probs: np.ndarray) -> None:
        frames, lengths = tf.constant(log_probs[:, None], tf.float32), tf.constant([len(log_probs)])
        self._beam, slots, paths = self._advance(self._beam, frames, lengths, *self._rules)
        gained = (path[path != fallback.NO_LABEL].tolist() for path in paths.numpy()[0])
        self._labels = [self._labels[slot] + labels for slot, labels in zip(slots.numpy()[0], gained, strict=True)]

    def read(self, only_settled: bool) -> StreamHypothesis:
        scores = fallback.scores_of(self._beam).numpy()[0]
        live = [labels for labels, score in zip(self._labels, scores, strict=True) if score > -1e29]
        shared = itertools.takewhile(lambda column: len(set(column)) == 1, zip(*live, strict=False))
        labels = [column[0] for column in shared] if only_settled else list(self._labels[0])
        return StreamHypothesis(labels, float(scores[0]), [], [])
