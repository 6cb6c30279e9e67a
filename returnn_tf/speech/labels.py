"""From a model's labels to words, and back."""

from __future__ import annotations

import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from returnn_tf.base.errors import Unavailable, UserError, located
from returnn_tf.base.text import split_words
from returnn_tf.datasets import Vocabulary
from returnn_tf.datasets.core.labels import require_same_labels
from returnn_tf.datasets.vocabulary import SentencePieces, as_vocabulary
from returnn_tf.decoding.spelling import Spelling
from returnn_tf.engine.model import ModelRuntime
from returnn_tf.engine.vocabularies import BLANK, vocabulary_of
from returnn_tf.speech.features import dataset_encoders

__all__ = ["LabelWord", "Labels", "TimedLabels", "variants"]

LabelWord = tuple[str, int, int]
"""A word, and the start and the stop of its labels in a sequence."""

_UNSPOKEN = "<s>", "</s>", "<pad>", "<eos>", "<sos/eos>", BLANK, "<blk>", "\0"


class TimedLabels(NamedTuple):
    """The labels of a clip.

    Attributes:
        labels: Their ids.
        spans: [labels, 2]: where each starts and ends, from 0 to 1 of the clip's length.
        probabilities: Of each label.
        words: Those of a lexicon, where the labels do not spell words themselves.
        fits: False if the clip has too few frames for the labels, so that the spans are rough.
    """

    labels: Sequence[int]
    spans: np.ndarray
    probabilities: np.ndarray
    words: Sequence[LabelWord] | None = None
    fits: bool = True


class Labels:
    """The labels of the data key `key`.

    Attributes:
        vocabulary: As in training.
        word_separator: A space, or nothing for characters without spaces, each of which then counts as a word.
    """

    def __init__(self, runtime: ModelRuntime, key: str) -> None:
        self.vocabulary = vocabulary = _vocabulary(runtime, key)
        self._spelling = Spelling(vocabulary)
        self.word_separator = "" if self._spelling.lacks_spaces else " "
        self._before, self._after = (
            vocabulary.added_ids if isinstance(vocabulary, SentencePieces) else ([], vocabulary.seq_postfix)
        )
        special = {vocabulary.bos_label_id, vocabulary.eos_label_id, vocabulary.pad_label_id, *self._after}
        self._unspoken = (special | set(map(vocabulary.ids.get, _UNSPOKEN))) - {self._spelling.separator}

    def words(self, labels: Sequence[int]) -> list[LabelWord]:
        """The words that `labels` spell. Those that begin, end or pad a sequence spell nothing."""
        groups: list[list[tuple[int, bytes]]] = [[]]
        for place, label in enumerate(labels):
            if label in self._unspoken or not self.vocabulary.is_id_valid(label):
                continue
            for index, part in enumerate(self._spelling.of_labels[label].split(b" ")):
                groups += [[]] if index else []
                groups[-1] += [(place, part)] if part else []
        return [
            (b"".join(part for _, part in group).decode(errors="replace"), group[0][0], group[-1][0] + 1)
            for group in groups
            if group
        ]

    def spoken(self, labels: Sequence[int]) -> list[int]:
        """Without those that spell nothing."""
        return [label for label in labels if label not in self._unspoken and self.vocabulary.is_id_valid(label)]

    def text(self, words: Sequence[LabelWord]) -> str:
        """The words on one line."""
        return self.word_separator.join(word for word, _, _ in words)

    def spell(self, words: Sequence[str]) -> tuple[list[int], list[LabelWord]]:
        """The labels of a known text, and the place of each word. One that they cannot spell gets no labels."""
        labels, places = list[int](), list[LabelWord]()
        separator = self._spelling.separator if self._spelling.has_letters else None
        for word in words:
            own = self._labels_of(word)
            labels += [separator] if own and labels and separator is not None else []
            places.append((word, len(labels), len(labels) + len(own)))
            labels += own
        return labels, places

    def as_target(self, labels: Sequence[int]) -> tuple[list[int], int]:
        """`labels` with those that began and ended each target in training, and how many stand before them."""
        return [*self._before, *labels, *self._after], len(self._before)

    def _labels_of(self, word: str) -> list[int]:
        for variant in variants(word):
            if (spelt := self._spelling.of(variant)) and (labels := self._encoded(spelt)):
                return labels
        return []

    def _encoded(self, word: str) -> list[int]:
        """Empty unless the labels read as `word` again."""
        vocabulary = self.vocabulary
        try:
            if isinstance(vocabulary, SentencePieces):
                labels = vocabulary.sp.encode(word, enable_sampling=False)
            elif self._spelling.has_letters and vocabulary.unit != "bytes":
                labels = vocabulary.get_seq_indices(word)
            elif vocabulary.has_subwords and type(vocabulary) is Vocabulary:
                labels = self._longest_pieces(word)
            else:
                labels = vocabulary.get_seq(word)
        except UserError:
            return []
        labels = self.spoken(labels)
        spelt = "".join(each for each, _, _ in self.words(labels))
        return labels if spelt == "".join(split_words(word)) else []

    def _longest_pieces(self, word: str) -> list[int]:
        """For a bare list of subwords, which has no rules for splitting."""
        of_labels, labels = self._spelling.of_labels, []
        rest = (f" {word}" if self.vocabulary.piece_spellings else f"{word} ").encode()
        while fitting := [label for label, piece in enumerate(of_labels) if piece and rest.startswith(piece)]:
            labels.append(max(fitting, key=lambda label: len(of_labels[label])))
            rest = rest[len(of_labels[labels[-1]]) :]
        return labels


def variants(word: str) -> list[str]:
    """`word`, and then ever plainer forms of it: a text has capitals, punctuation and accents that a model may lack."""
    composed = unicodedata.normalize("NFC", word.replace("\N{RIGHT SINGLE QUOTATION MARK}", "'"))
    bare = composed.strip("".join(each for each in composed if unicodedata.category(each)[0] in "PS"))
    plain = "".join(filter(str.isalnum, unicodedata.normalize("NFKD", bare)))
    return list(filter(None, dict.fromkeys([word, composed, bare, bare.lower(), bare.upper(), plain, plain.lower()])))


def _vocabulary(runtime: ModelRuntime, key: str) -> Vocabulary:
    """One that the config describes knows how texts were split. A checkpoint has only the list of labels."""
    vocabulary, trained = vocabulary_of(key, runtime.extern_data, None), runtime.labels.recorded().get(key)
    if not vocabulary and (found := next(dataset_encoders(runtime.config, key), None)):
        try:
            with located(f"dataset {found[0]!r}"):
                vocabulary = as_vocabulary(found[1])
        except UserError:
            if not trained:
                raise
    if vocabulary and trained:
        require_same_labels(key, trained, vocabulary.labels, "the checkpoint and the vocabulary")
    if not vocabulary and not trained:
        raise Unavailable(f"nothing says what the labels of {key!r} mean.", f"Give extern_data[{key!r}] a 'vocab'.")
    return vocabulary or Vocabulary.create_vocab_from_labels(trained or ())
