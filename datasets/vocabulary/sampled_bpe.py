"""Random splits of words into the labels of a subword vocabulary. No merges and no scores are needed."""

from __future__ import annotations

from random import Random
from typing import Any

from returnn_tf.base.errors import UserError
from returnn_tf.base.files import PathLike
from returnn_tf.base.text import split_words
from returnn_tf.datasets.vocabulary.bpe import CONTINUES
from returnn_tf.datasets.vocabulary.words import Vocabulary

__all__ = ["SamplingBytePairEncoding"]

_MAX_REMEMBERED_WORDS = 2**17
_NOT_GIVEN: Any = object()

_Lattice = list[list[tuple[int, str]]]
"""For each place in a word, the labels that can start there, shortest first, each after the place where it ends."""


class SamplingBytePairEncoding(Vocabulary):
    """Splits each word from the left, and mostly takes the longest label after which the rest can still be split.

    A word that has no split becomes one unknown label.

    Args:
        vocab_file: As for `Vocabulary`.
        breadth_prob: The probability of stopping at each shorter label on the way. With 0 nothing is random.
        label_postfix_merge_symbol: What all labels of a word but the last end in, by default "@@".
        word_prefix_symbol: In its place, what the first label of a word starts with, such as SentencePiece's "▁".
        **options: Those of `Vocabulary`.
    """

    unit = "subwords"

    def __init__(
        self,
        vocab_file: PathLike | None = None,
        breadth_prob: float | None = None,
        *,
        label_postfix_merge_symbol: str | None = _NOT_GIVEN,
        word_prefix_symbol: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__(vocab_file, **options)
        if not isinstance(breadth_prob, int | float) or not 0 <= breadth_prob <= 1:
            raise UserError(f"'breadth_prob' must be a number from 0 to 1, not {breadth_prob!r}.", where="vocabulary")
        if label_postfix_merge_symbol is _NOT_GIVEN:
            label_postfix_merge_symbol = None if word_prefix_symbol else CONTINUES
        if bool(label_postfix_merge_symbol) == bool(word_prefix_symbol):
            raise UserError("give one of 'label_postfix_merge_symbol' and 'word_prefix_symbol'.", where="vocabulary")
        self.breadth_prob, self.is_random = breadth_prob, breadth_prob > 0
        self._word_start, self._continues = word_prefix_symbol or "", label_postfix_merge_symbol or ""
        self._longest_label = max(map(len, self.labels))
        self._lattices: dict[str, _Lattice] = {}
        self._random = Random(0)

    def set_random_seed(self, seed: int) -> None:
        self._random = Random(int(seed))

    def split(self, sentence: str) -> list[str]:
        return [label for word in split_words(sentence) for label in self._split_word(self._word_start + word)]

    def _split_word(self, word: str) -> list[str]:
        lattice = self._lattices.get(word) or self._lattice(word)
        if not lattice[0]:
            return [word]
        labels, start = [], 0
        while start < len(word):
            *shorter, longest = lattice[start]
            start, label = next((arc for arc in shorter if self._random.random() < self.breadth_prob), longest)
            labels.append(label)
        return labels

    def _lattice(self, word: str) -> _Lattice:
        """It is filled from the end, so that it has no dead ends."""
        lattice: _Lattice = [[] for _ in word]
        for start in reversed(range(len(word))):
            for end in range(start + 1, min(start + self._longest_label, len(word)) + 1):
                is_last = end == len(word)
                label = word[start:end] if is_last else word[start:end] + self._continues
                if label in self.ids and (is_last or lattice[end]):
                    lattice[start].append((end, label))
        if len(self._lattices) < _MAX_REMEMBERED_WORDS:
            self._lattices[word] = lattice
        return lattice
