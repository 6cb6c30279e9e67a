"""Byte-pair encoding (Sennrich et al., 2016) with the merges that subword-nmt learns."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from typing import Any

from returnn_tf.base.errors import UserError
from returnn_tf.base.files import PathLike, read_text
from returnn_tf.base.text import split_lines, split_words, trim
from returnn_tf.datasets.vocabulary.words import Vocabulary

__all__ = ["CONTINUES", "END", "BytePairEncoding"]

END = "</w>"
CONTINUES = "@@"
_MAX_REMEMBERED_WORDS = 2**19

_Pair = tuple[str, str]


class BytePairEncoding(Vocabulary):
    """Splits words by the merges in `bpe_file`. All pieces of a word but the last end in "@@"."""

    unit = "subwords"

    def __init__(self, vocab_file: PathLike | None = None, bpe_file: PathLike | None = None, **options: Any) -> None:
        super().__init__(vocab_file, **options)
        if not bpe_file:
            raise UserError("the option 'bpe_file' is missing.", where="vocabulary")
        merges, self.end_is_attached = _read_merges(bpe_file)
        # The earliest of several lines counts.
        self.ranks = {pair: rank for rank, pair in reversed(list(enumerate(merges)))}
        self._parts = {"".join(pair): pair for pair in self.ranks}
        self._pieces_of: dict[str, list[str]] = {}

    def split(self, sentence: str) -> list[str]:
        """A category such as `$number`, and the words of a `{` group after it, stay whole."""
        pieces = []
        after_category = in_group = False
        for word in split_words(sentence):
            if word[0] == "$" and word != "$":
                after_category = True
            elif after_category and word[0] == "{":
                in_group = True
            elif not in_group or word[0] == "}":
                after_category = in_group = False
                pieces += self._pieces_of.get(word) or self._split_word(word)
                continue
            pieces.append(word)
        return pieces

    def _split_word(self, word: str) -> list[str]:
        symbols = self._merged([*word[:-1], word[-1] + END] if self.end_is_attached else [*word, END])
        if symbols[-1] == END:
            symbols[-2:] = [symbols[-2] + END]
        pieces = [label for symbol in symbols for label in self.known_labels(symbol)]
        if len(self._pieces_of) < _MAX_REMEMBERED_WORDS:
            self._pieces_of[word] = pieces
        return pieces

    def _merged(self, symbols: list[str]) -> list[str]:
        while candidates := self.ranks.keys() & itertools.pairwise(symbols):
            best = min(candidates, key=self.ranks.__getitem__)
            position = 0
            while (position := position + 1) < len(symbols):
                if (symbols[position - 1], symbols[position]) == best:
                    symbols[position - 1] += symbols.pop(position)
        return symbols

    def known_labels(self, symbol: str) -> Iterator[str]:
        """The label of a symbol. If the vocabulary lacks it, those of the two that were merged into it."""
        label = symbol.removesuffix(END) if symbol.endswith(END) else symbol + CONTINUES
        if label in self.ids or symbol not in self._parts:
            yield label
        else:
            for part in self._parts[symbol]:
                yield from self.known_labels(part)


def _symbols(line: str) -> list[str]:
    """To subword-nmt only the space is one, so a tab or a form feed can be a symbol in its files."""
    symbols = split_words(line)
    return line.split(" ") if len(symbols) != 2 and re.fullmatch("[^ ]+ [^ ]+", line) else symbols


def _read_merges(path: PathLike) -> tuple[list[_Pair], bool]:
    """The merges in order, and whether the end of a word is part of its last character, as from version 0.2 on."""
    merges, version = [], "0.1"
    for number, line in enumerate(split_lines(read_text(path)), 1):
        where = f"file {str(path)!r}, line {number}"
        if number == 1 and trim(line).lower().startswith("#version:"):
            version = re.sub(r"(\.0+)+$", "", trim(line.partition(":")[2]))
            if version not in ("0.1", "0.2"):
                raise UserError(f"BPE codes of version {version!r} are not supported, only 0.1 and 0.2.", where=where)
        elif len(symbols := _symbols(line)) == 2:
            merges.append((symbols[0], symbols[1]))
        elif symbols:
            raise UserError(f"expected the two symbols of a merge, found {line[:60]!r}.", where=where)
    if not merges:
        raise UserError("it holds no merges.", where=f"file {str(path)!r}")
    return merges, version == "0.2"
