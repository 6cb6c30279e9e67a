"""How a dataset applies a vocabulary: it seeds the sampling of subwords, and keeps watch on unknown words."""

from __future__ import annotations

import copy
import functools
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from returnn_tf.base.errors import UserError
from returnn_tf.datasets.vocabulary.words import Vocabulary

__all__ = ["Labeller", "TextEncoder", "UnknownCount", "spread_indices"]

_CHECKED_TEXTS = 256
_CHECKED_CHARACTERS = 2000  # of each text
_MIN_CHECKED_WORDS = 10


class Labeller(Protocol):
    """A `Vocabulary`, or the table of symbols of an `LmDataset`."""

    @property
    def unknown_label_id(self) -> int | None: ...

    @property
    def labels(self) -> list[str]: ...

    @property
    def unit(self) -> str:
        """What its labels are, such as "words" or "characters"."""

    def words(self, sentence: str) -> Sequence[str]: ...

    def get_seq(self, sentence: str) -> list[int]: ...


@dataclass(frozen=True)
class UnknownCount:
    """Of `total` labels, `unknown` were not in the vocabulary."""

    unit: str
    unknown: int = 0
    total: int = 0

    def __add__(self, other: UnknownCount) -> UnknownCount:
        return UnknownCount(self.unit, self.unknown + other.unknown, self.total + other.total)

    def __str__(self) -> str:
        share = f"{self.unknown / max(self.total, 1):.2%} unknown words"
        return f"{share} ({self.unknown:,} of {self.total:,}{'' if self.unit == 'words' else ' ' + self.unit})"


def spread_indices(total: int) -> np.ndarray:
    """The corpus indices of the texts by which a corpus is judged. They are random, as a corpus may be periodic."""
    return np.sort(np.random.default_rng(0).choice(total, min(total, _CHECKED_TEXTS), replace=False))


class TextEncoder:
    """Turns the texts of one data key into ids, after `clean` if that is given.

    A corpus in which more than `max_unknown_share` of the words are unknown is an error. `sample` gives the texts
    that are checked for this, when the first epoch starts. A stream has none, and is judged by its first texts.
    `derived_keys` are further data keys that the dataset makes of these ids.
    """

    def __init__(
        self,
        key: str,
        labeller: Labeller,
        *,
        clean: Callable[[str], str] | None,
        sample: Callable[[], Iterable[str]] | None,
        max_unknown_share: float,
        derived_keys: Collection[str] = (),
    ) -> None:
        self._key, self._clean, self._sample, self._max_unknown_share = key, clean, sample, max_unknown_share
        # Other datasets may use the same vocabulary in other threads, so the seeds go to a copy.
        self._sampler = copy.copy(labeller) if isinstance(labeller, Vocabulary) and labeller.is_random else None
        self._labeller = self._sampler or labeller
        self._epoch_seed = self._num_streamed = self._num_unknown = self._num_labels = 0
        self._first_texts: list[str] | None = None if sample else []
        self._derived_keys, self._is_used = derived_keys, True

    def start_epoch(self, seed: int, used_keys: Collection[str] | None) -> None:
        """Texts are checked only once a key that is made of them is used. Until then they may be placeholders."""
        self._is_used = used_keys is None or any(key in used_keys for key in (self._key, *self._derived_keys))
        self._epoch_seed, self._num_streamed = seed << 32 | zlib.crc32(self._key.encode()), 0
        if self._sample and self._is_used:
            self._check(self._sample())
            self._sample, self._num_unknown, self._num_labels = None, 0, 0

    def __call__(self, text: str, index: int | None = None) -> list[int]:
        """The ids of the text with this corpus index, or of the next one in a stream. They are counted."""
        if index is None:
            index, self._num_streamed = self._num_streamed, self._num_streamed + 1
        if self._first_texts is not None and self._is_used:
            self._first_texts.append(text)
            if len(self._first_texts) == _CHECKED_TEXTS:
                self._check_first_texts()
        ids = self.encode(text, index)
        self.count(np.array(ids), 1)
        return ids

    def encode(self, text: str, index: int) -> list[int]:
        """Sampled subwords depend on the epoch's seed and `index` alone, not on who reads the text, or when."""
        if self._sampler:
            self._sampler.set_random_seed(self._epoch_seed << 64 | int(index))
        return self._labeller.get_seq(self._clean(text) if self._clean else text)

    def encode_each(self, texts: Iterable[str], indices: Iterable[int]) -> Iterator[list[int]]:
        """`encode` for many texts, without a call of its own for each where none is needed."""
        return map(self.encode, texts, indices) if self._sampler or self._clean else map(self._labeller.get_seq, texts)

    def count(self, ids: np.ndarray, num_texts: int) -> None:
        """Add what `encode` gave for some texts, joined, to the count."""
        num_added, num_added_unknown = self._added_to_each_text
        self._num_labels += len(ids) - num_texts * num_added
        if (unknown := self._labeller.unknown_label_id) is not None:
            self._num_unknown += int(np.count_nonzero(ids == unknown)) - num_texts * num_added_unknown

    def count_left_out(self, num_symbols: int) -> None:
        """Add unknown symbols that got no id at all."""
        self._num_labels += num_symbols
        self._num_unknown += num_symbols

    def take_count(self) -> UnknownCount:
        """What has been counted since the last call."""
        if self._first_texts:
            self._check_first_texts()
        count = UnknownCount(self._labeller.unit, self._num_unknown, self._num_labels)
        self._num_unknown = self._num_labels = 0
        return count

    @functools.cached_property
    def _added_to_each_text(self) -> tuple[int, int]:
        """How many labels, such as an end label, stand for no word, and how many of those have the unknown id."""
        ids = list(self._labeller.get_seq(""))
        return len(ids), ids.count(self._labeller.unknown_label_id)  # type: ignore[arg-type]

    def _check_first_texts(self) -> None:
        texts, self._first_texts = self._first_texts or [], None
        self._check(texts)

    def _check(self, texts: Iterable[str]) -> None:
        words: Counter[str] = Counter()
        for text in texts:
            with suppress(UserError):  # It comes again when the text is read, and then names the place.
                words.update(self._labeller.words((self._clean or str)(text[:_CHECKED_CHARACTERS])))
        unknown = Counter({word: count for word, count in words.items() if self._is_unknown(word)})
        if words.total() >= _MIN_CHECKED_WORDS and unknown.total() > self._max_unknown_share * words.total():
            labels = self._labeller.labels
            raise UserError(
                f"{unknown.total():,} of the {words.total():,} words that were checked are not in the vocabulary, "
                f"such as {_listed(word for word, _ in unknown.most_common(5))}.",
                f"Its labels look like {_listed(labels[len(labels) // 2 :][:5])}. Do letter case, language and "
                "subwords fit?\nIf this is meant, set the dataset's 'max_unknown_share' to 1.",
                f"key {self._key!r}",
            )

    def _is_unknown(self, word: str) -> bool:
        """Whether at least half of a word's labels are. A text may well spell out the unknown label itself."""
        unknown = self._labeller.unknown_label_id
        if unknown is not None and word == self._labeller.labels[unknown]:
            return False
        num_added, num_added_unknown = self._added_to_each_text
        try:
            ids = list(self._labeller.get_seq(word))
        except UserError:
            return True
        return 2 * (ids.count(unknown) - num_added_unknown) >= len(ids) - num_added  # type: ignore[arg-type]


def _listed(words: Iterable[str]) -> str:
    return ", ".join(repr(word[:40]) for word in words)
