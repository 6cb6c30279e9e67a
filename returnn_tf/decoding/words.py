"""From a search's lexicon, n-gram model and boosts to the tables of the native op."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import numbers
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from returnn_tf import native_ops
from returnn_tf.base import Settings
from returnn_tf.base.errors import UserError, located, suggest
from returnn_tf.decoding.arpa import END, START, UNKNOWN
from returnn_tf.decoding.boosts import Boosts, read_boosts
from returnn_tf.decoding.kenlm_file import open_ngram_model, version_of
from returnn_tf.decoding.lexicon import Entry, parse_lexicon, read_lexicon
from returnn_tf.decoding.spelling import SEPARATORS, Spelling
from returnn_tf.native_ops.word_tables import SILENCE, NgramModel, Ragged, WordKind, WordTables
from returnn_tf.tensor import Dim

if TYPE_CHECKING:
    from returnn_tf.datasets.vocabulary.words import Vocabulary

__all__ = ["NO_WORDS", "WordOptions", "Words", "lexicon_of", "refuse_word_keys"]

_WORD_DIM = "words of the lexicon"
_NO_LABEL = [-1]


class Words(NamedTuple):
    """The `tables` of a search. If its hypotheses are words of a lexicon, and not labels, `dim` counts those."""

    tables: WordTables
    dim: Dim | None

    def has_pronunciation(self, word: str) -> bool:
        return self.dim is not None and _in_any_case(word, self.dim.vocab.ids) is not None

    def pronunciation(self, word: str) -> list[int]:
        """The labels of the likeliest one, and of equally likely ones the first."""
        assert self.dim
        if (known := _in_any_case(word, self.dim.vocab.ids)) is None:
            raise _no_pronunciation(word, self.dim.vocab.ids)
        rows = np.flatnonzero(self.tables.entry_words == known)
        row, (starts, labels) = rows[self.tables.entry_scores[rows].argmax()], self.tables.entries
        return labels[starts[row] : starts[row + 1]].tolist()


def _no_pronunciation(word: str, known: Mapping[str, int]) -> UserError:
    return UserError(f"the lexicon has no pronunciation of {word!r:.60}.", suggest(word, known))


def lexicon_of(dim: Dim | None) -> Vocabulary | None:
    """The words, if `dim` is that of `Words`."""
    return dim.vocab if dim and dim.name == _WORD_DIM else None


@dataclasses.dataclass(frozen=True)
class WordOptions:
    """The options of a CTC search that concern words. None stands for the config key, and then False for none."""

    lexicon: Any = None
    lm: Any = None
    lm_scale: float | None = None
    word_score: float | None = None
    boost: Any = None

    def completed(self, settings: Settings) -> WordOptions:
        given = {name: x for name, x in vars(self).items() if x is not None}
        return WordOptions(
            given.get("lexicon", settings.search_lexicon),
            given.get("lm", settings.search_lm),
            given.get("lm_scale", settings.search_lm_scale),
            given.get("word_score", settings.search_word_score),
            given.get("boost", settings.search_boost),
        )

    @property
    def in_use(self) -> list[str]:
        """The names of those that make the search one over words."""
        lexicon = ["lexicon"] if self.lexicon not in (None, False, "") else []  # An empty list is a mistake.
        return lexicon + [name for name in ("lm", "word_score", "boost") if getattr(self, name)]

    def words(self, vocab: Any, num_classes: int, blank_index: int) -> Words | None:
        """None if no option is in use. `vocab` is a vocabulary or its dict."""
        if not self.in_use:
            return None
        if not native_ops.is_set_up():
            raise UserError(f"a search with {self.in_use[0]!r} needs the native ops, which were not built.")
        for name, least in {"lm_scale": 0, "word_score": -1e6}.items():
            if not isinstance(value := getattr(self, name), numbers.Real) or not least <= float(value) <= 1e6:
                raise UserError(f"{name!r} must be a number from {least:.0f} to 1000000, not {value!r:.40}.")
        if self.lm and not isinstance(self.lm, str | os.PathLike):
            raise UserError(f"'lm' must be the file of an n-gram model, not {self.lm!r:.60}.")
        with located("the boosts"):
            boosts = read_boosts(self.boost) if self.boost else ()
        labels = _Labels(_vocabulary(vocab, num_classes, self.in_use[0]), num_classes, blank_index % num_classes)
        lexicon = _lexicon_source(self.lexicon) if "lexicon" in self.in_use else None
        words = _words(labels, lexicon, version_of(self.lm) if self.lm else None, boosts)
        tables = words.tables._replace(lm_scale=float(self.lm_scale or 0), word_score=float(self.word_score or 0))
        return Words(tables, words.dim)


NO_WORDS = WordOptions(lexicon=False, lm=False, lm_scale=0.0, word_score=0.0, boost=False)


def refuse_word_keys(settings: Settings) -> None:
    """For a search that is not that of CTC, and would ignore them."""
    for name in WordOptions().completed(settings).in_use:
        message = "it is implemented for the search of a CTC output, and this search is another."
        raise UserError(message, "Remove the key.", f"config key 'search_{name}'")


def _vocabulary(vocab: Any, num_classes: int, option: str) -> Vocabulary:
    from returnn_tf.datasets.vocabulary.words import as_vocabulary

    if vocab is None:
        hint = "Give the target a 'vocab' in extern_data, or the search its option 'vocab'."
        raise UserError(f"a search with {option!r} needs the vocabulary of the labels.", hint)
    vocabulary = as_vocabulary(vocab)
    if vocabulary.num_labels not in (num_classes, num_classes - 1):
        raise UserError(f"the vocabulary has {vocabulary.num_labels} labels, but there are {num_classes} classes.")
    return vocabulary


class _Lines(tuple[str, ...]):
    """A lexicon that is given as a list."""


def _lexicon_source(lexicon: Any) -> Any:
    if isinstance(lexicon, str | os.PathLike):
        return version_of(lexicon)
    if not isinstance(lexicon, Sequence) or not all(isinstance(line, str) for line in lexicon):
        raise UserError(f"'lexicon' must be a file or a list of its lines, not {lexicon!r:.60}.")
    return _Lines(lexicon)


class _Labels:
    """The classes of a model, as a key for the cache."""

    def __init__(self, vocabulary: Vocabulary, num_classes: int, blank: int) -> None:
        self.vocabulary, self.num_classes, self.blank = vocabulary, num_classes, blank
        self._key = type(vocabulary), tuple(vocabulary.labels), num_classes, blank

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Labels) and self._key == other._key


@functools.lru_cache(maxsize=1)
def _words(labels: _Labels, lexicon: Any, lm_version: tuple[str, int, int] | None, boosts: Boosts) -> Words:
    """A model is traced several times, and an eager step asks for each batch."""
    builder = _Builder(labels, open_ngram_model(lm_version[0]) if lm_version else None)
    if lexicon is not None:
        is_list = isinstance(lexicon, _Lines)
        with located("the lexicon" if is_list else f"file {lexicon[0]!r}"):
            ids = labels.vocabulary.ids
            builder.add_lexicon(parse_lexicon(lexicon, ids) if is_list else read_lexicon(lexicon[0], ids))
    elif lm_version:
        builder.add_words_of_lm()
    if lm_version:
        with located(f"file {lm_version[0]!r}"):
            builder.require_words_in_lm()
    with located("the boosts"):
        phrases = [builder.boosted(words) for words, _ in boosts]
    return builder.finish(phrases, [score for _, score in boosts])


class _Builder:
    """Collects words, and the entries that spell or pronounce them."""

    def __init__(self, labels: _Labels, lm: NgramModel | None) -> None:
        self._labels, self._lm, self._spelling = labels, lm, Spelling(labels.vocabulary)
        self._lm_ids = {word: index for index, word in enumerate(lm.words())} if lm else {}
        self._kind = WordKind.ANY
        self._ids: dict[str, int] = {}
        self._spelt: dict[str, int] = {}  # the word that each spelling stands for
        self._pronounced: dict[tuple[tuple[int, ...], int], float] = {}
        self._has_word_list = False

    def add_lexicon(self, entries: Sequence[Entry]) -> None:
        if not any(entry.word for entry in entries):
            raise UserError("it has no words.")
        entries = [entry for entry in entries if entry.word or self._has_labels_for(entry)]
        self._has_word_list = not entries[0].units or all(map(self._only_spells, entries))
        is_spelt = self._has_word_list and self._spelling.gives_words
        self._kind = WordKind.LISTED if is_spelt else WordKind.PRONOUNCED
        for entry in entries:
            try:
                self._add_word(entry.word or "") if self._has_word_list else self._add_pronunciation(entry)
            except UserError as error:
                error.where += [f"line {entry.line}"] if entry.line else []
                raise

    def _has_labels_for(self, entry: Entry) -> bool:
        """Lexicons list silence, though a CTC model seldom has a label for it."""
        ids, unusable = self._labels.vocabulary.ids, (None, self._labels.blank, self._spelling.separator)
        return all(ids.get(unit) not in unusable for unit in entry.units)

    def _only_spells(self, entry: Entry) -> bool:
        """Whether the units are just the word's letters, as in flashlight's lexicons."""
        spelling, letters = self._spelling, "".join(unit for unit in entry.units if unit not in SEPARATORS)
        is_plain = spelling.has_letters and spelling.gives_words and not entry.log_prob
        return is_plain and entry.word is not None and letters == spelling.of(entry.word)

    def add_words_of_lm(self) -> None:
        """Of words that differ only in their letter case, the one in the labels' case counts."""
        spelt = {word: self._spelling.of(word) for word in self._lm_ids if word not in (START, END, UNKNOWN)}
        if self._spelling.lacks_spaces and any(len(word) > 1 for word in filter(spelt.get, spelt)):
            self._kind, self._has_word_list = WordKind.PRONOUNCED, True  # Only known words can tell where one ends.
        for word in sorted(filter(spelt.get, spelt), key=lambda word: word != spelt[word]):
            self._add_word(word)

    def require_words_in_lm(self) -> None:
        if not any(_in_any_case(word, self._lm_ids) for word in self._ids):
            example = next((word for word in self._lm_ids if word not in (START, END, UNKNOWN)), None)
            hint = "It must be a model of words. For labels such as phonemes, give a lexicon with pronunciations."
            raise UserError(f"the search can find none of its words, such as {example!r:.60}.", hint)

    def boosted(self, phrase: Sequence[str]) -> list[int]:
        """The ids of its words. Those that are new join a word list."""
        is_by_character = self._spelling.lacks_spaces and self._kind is WordKind.ANY
        return list(map(self._boosted_word, "".join(phrase) if is_by_character else phrase))

    def _boosted_word(self, word: str) -> int:
        if self._kind is not WordKind.PRONOUNCED:
            return self._add_word(word)
        if (known := _in_any_case(word, self._ids)) is not None:
            return known
        if not self._has_word_list:
            raise _no_pronunciation(word, self._ids)
        return self._add_word(word)

    def _add_word(self, word: str) -> int:
        if (spelt := self._spelling.of(word)) is None:
            labels = self._labels.vocabulary.labels
            hint = f"Its labels are {', '.join(map(repr, labels[:8]))}, and so on."
            raise UserError(f"the model cannot spell {word!r:.60}.", hint)
        if self._kind is WordKind.PRONOUNCED:
            self._add_pronunciation(Entry(word, spelt, 0.0, 0))
            return self._ids[word]
        if spelt not in self._spelt:
            self._spelt[spelt] = self._ids.setdefault(word, len(self._ids))
        return self._spelt[spelt]

    def _add_pronunciation(self, entry: Entry) -> None:
        """The separator may be written as "|", and is left out at the ends."""
        ids, separator = self._labels.vocabulary.ids, self._spelling.separator
        units = [ids.get(unit, separator if unit == "|" else None) for unit in entry.units]
        if None in units or self._labels.blank in units:
            unit = next(each for each, id_ in zip(entry.units, units, strict=True) if id_ in (None, self._labels.blank))
            raise UserError(f"the model has no label {unit!r:.40}, which {entry.word!r:.60} needs.", suggest(unit, ids))
        inner = [index for index, unit in enumerate(units) if unit != separator]
        if not inner:
            raise UserError(f"{entry.word!r:.60} has no units but the label between words.")
        word = SILENCE if entry.word is None else self._ids.setdefault(entry.word, len(self._ids))
        key: Any = tuple(units[inner[0] : inner[-1] + 1]), word
        self._pronounced[key] = max(entry.log_prob, self._pronounced.get(key, -math.inf))

    def finish(self, phrases: Sequence[Sequence[int]], boosts: Sequence[float]) -> Words:
        """Words that the n-gram model lacks share its probability of the unknown word."""
        from returnn_tf.datasets.vocabulary.words import Vocabulary

        is_pronounced, separator = self._kind is WordKind.PRONOUNCED, self._spelling.separator
        entries: Mapping[Any, float] = self._pronounced or {(x.encode(), word): 0.0 for x, word in self._spelt.items()}
        spellings = itertools.chain(self._spelling.of_labels, itertools.repeat(_NO_LABEL))
        lm_ids = np.array([_in_any_case(word, self._lm_ids) or 0 for word in self._ids], np.int32)
        tables = WordTables(
            kind=self._kind,
            spellings=Ragged.of(list(itertools.islice(spellings, self._labels.num_classes))),
            separator=-1 if separator is None else separator,
            entries=Ragged.of([symbols for symbols, _ in entries]),
            entry_words=np.array([word for _, word in entries], np.int32),
            entry_scores=np.array(list(entries.values()), np.float32),
            lm_ids=lm_ids,
            lm_shares=np.where(lm_ids, 0, -math.log(max(np.sum(lm_ids == 0), 1))).astype(np.float32),
            phrases=Ragged.of(phrases),
            boosts=np.array(boosts, np.float32),
            lm=self._lm,
            lm_end_id=self._lm_ids.get(END, 0),
        )
        if not is_pronounced:
            return Words(tables, None)
        vocabulary = Vocabulary(labels=list(self._ids), unknown_label=None)
        return Words(tables, Dim(len(self._ids), name=_WORD_DIM, vocab=vocabulary))


def _in_any_case(word: str, ids: Mapping[str, int]) -> int | None:
    return ids[word] if word in ids else ids.get(word.lower(), ids.get(word.upper()))
