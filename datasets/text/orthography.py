"""LmDataset's own way from text to ids, by a table of symbols in place of a `Vocabulary`."""

from __future__ import annotations

import itertools
import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from returnn_tf.base.errors import UserError, located
from returnn_tf.base.files import PathLike, read_text
from returnn_tf.base.json_text import read_json_object
from returnn_tf.base.literals import parse_literal
from returnn_tf.base.registry import check_options, keyword_options
from returnn_tf.base.text import SPACES, split_lines, split_words, trim
from returnn_tf.datasets.files.pickles import is_pickle, read_pickle
from returnn_tf.datasets.vocabulary.files import is_dict, labels_of_dict, read_labels

__all__ = ["Splitter", "SymbolEncoder", "SymbolTable", "id_of"]

_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Splitter:
    """Splits text into characters or words. Text in square brackets is one symbol. The fields are `parse_orth_opts`."""

    word_based: bool = False
    prefix: Sequence[str] = ()
    postfix: Sequence[str] = ()
    remove_chars: str = "(){}"
    collapse_spaces: bool = True
    final_strip: bool = True
    square_brackets_for_specials: bool = True
    upper_case_special: bool = True

    def __call__(self, text: str) -> list[str]:
        for character in self.remove_chars:
            text = text.replace(character, "")
        if self.word_based and self.collapse_spaces and "[" not in text:
            return [*self.prefix, *split_words(text), *self.postfix]
        if self.collapse_spaces:
            text = " ".join(split_words(text))
        return [*self.prefix, *self.symbols(trim(text) if self.final_strip else text), *self.postfix]

    def symbols(self, text: str) -> list[str]:
        """The symbols of a text as it is. With words, each white-space character starts a new one."""
        symbols: list[str] = []
        for part, is_special in _bracketed_parts(text) if self.square_brackets_for_specials else [(text, False)]:
            if is_special:
                symbols[len(symbols) - (symbols[-1:] == [""]) :] = [part.upper() if self.upper_case_special else part]
            elif self.word_based:
                first, *others = re.split(f"[{SPACES}]", part)
                symbols[-1:] = ["".join([*symbols[-1:], first])] if first else symbols[-1:]
                symbols += others
            else:
                symbols += part
        return symbols


def _bracketed_parts(text: str) -> Iterator[tuple[str, bool]]:
    """The stretches outside and inside the outermost square brackets, each with whether it is inside."""
    start = depth = 0
    for bracket in re.finditer(r"[\[\]]", text):
        if bracket[0] == "[" and (depth := depth + 1) == 1:
            yield text[start : bracket.start()], False
            start = bracket.start()
        elif bracket[0] == "]" and depth and (depth := depth - 1) == 0:
            yield text[start : bracket.end()], True
            start = bracket.end()
    yield text[start:], depth > 0


@dataclass(kw_only=True)
class SymbolEncoder:
    """Splits, replaces symbols, merges runs of `space`, and looks up the ids.

    A symbol without an id becomes the symbols in `stand_in`, or if that is None, is an error. `on_removed` hears
    how many symbols an empty `stand_in` has removed.
    """

    labels: list[str]
    ids: Mapping[str, int]
    split: Splitter
    replacements: Mapping[str, Sequence[str]]
    space: str | None
    stand_in: Sequence[str] | None
    max_logged: float
    on_removed: Callable[[int], None] | None = None

    def __post_init__(self) -> None:
        self._logged: set[str] = set()
        self.unknown_label_id = self.ids[self.stand_in[0]] if self.stand_in else None
        self.unit = "words" if self.split.word_based else "characters"

    def words(self, sentence: str) -> list[str]:
        return [word for word in Splitter(word_based=True, upper_case_special=False)(sentence) if word]

    def get_seq(self, sentence: str) -> list[int]:
        symbols = self.split(sentence)
        if self.replacements:
            symbols = [new for symbol in symbols for new in self.replacements.get(symbol, (symbol,))]
        try:
            return self._look_up(symbols)
        except KeyError as error:
            if self.stand_in is None:
                hint = "Add it, or set 'auto_replace_unknown_symbol' and 'unknown_symbol'."
                raise UserError(f"the symbol {error} is not in the vocabulary.", hint) from None
            self._report(error.args[0])
            if self.on_removed and not self.stand_in:
                self.on_removed(sum(symbol not in self.ids for symbol in symbols))
            return self._look_up([new for old in symbols for new in ((old,) if old in self.ids else self.stand_in)])

    def _look_up(self, symbols: list[str]) -> list[int]:
        if self.space:
            pairs = itertools.pairwise([None, *symbols])
            symbols = [str(symbol) for before, symbol in pairs if not before == symbol == self.space]
        return list(map(self.ids.__getitem__, symbols))

    def _report(self, symbol: str) -> None:
        if len(self._logged) < self.max_logged and symbol not in self._logged:
            self._logged.add(symbol)
            _log.info("The symbol %r is not in the vocabulary, and becomes %s.", symbol, self.stand_in or "nothing")


@dataclass(frozen=True, kw_only=True)
class SymbolTable:
    """LmDataset's options about symbols. One of `symbols_file` and `map_file` has the labels."""

    symbols_file: PathLike | None
    map_file: PathLike | None
    replace_file: PathLike | None
    word_based: bool
    word_end: str | None
    seq_end: str | None
    split_options: Mapping[str, Any]
    unknown: str | None
    replaces_unknown: bool
    max_logged: float

    def encoder(self) -> SymbolEncoder:
        path = self.symbols_file or self.map_file
        assert path
        with located(f"file {str(path)!r}"):
            labels, ids = read_labels(path) if self.symbols_file else _read_symbol_map(path)
        word_end = None if self.word_based else self.word_end
        replacements = _read_replacements(self.replace_file, word_based=self.word_based) if self.replace_file else {}
        return SymbolEncoder(
            labels=labels,
            ids=ids,
            split=self._splitter([word_end, self.seq_end]),
            replacements=replacements | ({" ": [word_end]} if word_end else {}),
            space=None if self.word_based else word_end or " ",
            stand_in=self._stand_in(ids) if self.replaces_unknown else None,
            max_logged=self.max_logged,
        )

    def _splitter(self, end_symbols: list[str | None]) -> Splitter:
        with located("'parse_orth_opts'"):
            check_options(self.split_options, keyword_options(Splitter))
        postfix = [symbol for symbol in end_symbols if symbol is not None]
        return Splitter(**{"word_based": self.word_based, "postfix": postfix, **self.split_options})

    def _stand_in(self, ids: Mapping[str, int]) -> list[str]:
        if self.unknown is None:
            return []
        id_of(ids, "unknown_symbol", self.unknown)
        return [self.unknown]


def id_of(ids: Mapping[str, int], option: str, symbol: str) -> int:
    """The id of the symbol that an option names."""
    if symbol not in ids:
        raise UserError(f"the {option} {symbol!r} is not in the vocabulary.", f"Set {option!r} to one of its labels.")
    return ids[symbol]


def _read_symbol_map(path: PathLike) -> tuple[list[str], dict[str, int]]:
    """Labels and their ids from lines of "symbol id", or from a dict, which may be pickled."""
    with located(where := f"file {str(path)!r}"):
        if is_pickle(path):
            return labels_of_dict(read_pickle(path))
        if is_dict(text := read_text(path)):
            return labels_of_dict(parse_literal(text, where))
        ids = {}
        for number, line in enumerate(split_lines(text), 1):
            if len(fields := split_words(line)) == 2 and fields[1].isdecimal():
                ids[fields[0]] = int(fields[1])
            elif fields:
                raise UserError(f"expected a symbol and its id, found {line[:60]!r}.", where=f"line {number}")
        return labels_of_dict(ids)


def _read_replacements(path: PathLike, *, word_based: bool) -> dict[str, list[str]]:
    """A JSON object of symbol to the text that replaces it. Comments are allowed."""
    entries = read_json_object(path)
    if not all(isinstance(new, str) for new in entries.values()):
        raise UserError(f"expected an object of symbol to text, found {entries!r:.60}.", where=f"file {str(path)!r}")
    return {symbol: Splitter(word_based=word_based).symbols(new) for symbol, new in entries.items()}
