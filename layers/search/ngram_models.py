"""Back-off n-gram models over words."""

from __future__ import annotations

import importlib.util
import itertools
import math
import sys
from collections.abc import Hashable
from contextlib import suppress
from typing import Any, Protocol

from returnn_tf.base.errors import UserError
from returnn_tf.base.files import PathLike, read_line_blocks, require_file

_BINARY_MAGIC = b"mmap lm"
_UNKNOWN, _MISSING_LOG10 = "<unk>", -100.0
_IMPOSSIBLE_LOG10 = -99.0  # as SRILM writes it. With -inf, differences of scores would not be numbers.
_SPELLINGS = {"<UNK>": _UNKNOWN, "!!UNK": _UNKNOWN}
_SENTENCE_STARTS = "<s>", "<S>", "!ENTER"


class NgramModel(Protocol):
    """`start` is the state at the beginning of a sentence."""

    start: Any

    def advance(self, state: Any, word: str) -> tuple[float, Hashable]:
        """The natural log of the word's probability, and the state after it."""


def load_ngram_model(path: PathLike) -> NgramModel:
    """By the package `kenlm` if it is installed and takes the file. Otherwise ARPA text is read into memory."""
    with require_file(path).open("rb") as file:
        is_binary = file.read(len(_BINARY_MAGIC)) == _BINARY_MAGIC
    has_kenlm = importlib.util.find_spec("kenlm") is not None
    if is_binary and not has_kenlm:
        raise UserError("reading KenLM's binary format needs its package.", "pip install kenlm", f"file {str(path)!r}")
    if is_binary:
        return KenLmModel(path)
    if has_kenlm:
        with suppress(UserError):  # It is stricter than other toolkits, for one about text before the model.
            return KenLmModel(path)
    return ArpaModel(path)


class KenLmModel:
    def __init__(self, path: PathLike) -> None:
        import kenlm

        try:
            self._model, self._new_state = kenlm.Model(str(path)), kenlm.State
        except OSError as error:
            raise UserError(f"KenLM cannot read it: {error}", where=f"file {str(path)!r}") from error
        self.start = kenlm.State()
        self._model.BeginSentenceWrite(self.start)

    def advance(self, state: Any, word: str) -> tuple[float, Hashable]:
        following = self._new_state()
        return self._model.BaseScore(state, word, following) * math.log(10), following


class ArpaModel:
    """A state is the words that a longest n-gram could look back at."""

    def __init__(self, path: PathLike) -> None:
        self._entries: dict[tuple[str, ...], tuple[float, float]] = {(_UNKNOWN,): (_MISSING_LOG10, 0.0)}
        self._order = 0
        self._read(path)
        self.start = (next((word for word in _SENTENCE_STARTS if (word,) in self._entries), "<s>"),)

    def _read(self, path: PathLike) -> None:
        where, has_begun = f"file {str(path)!r}", False
        lines = itertools.chain.from_iterable(block for block, _ in read_line_blocks(path))
        for number, line in enumerate(lines, 1):
            fields = [field for field in line.replace("\t", " ").split(" ") if field]
            if not has_begun:
                # Any text may stand before the model. That of the CMU toolkit describes the format, with its headings.
                has_begun = fields == ["\\data\\"]
                if number == 1 and fields[:1] in (["iARPA"], ["qARPA"]):
                    hint = "Convert it with IRSTLM's `compile-lm --text=yes`."
                    raise UserError(
                        f"this is IRSTLM's format {fields[0]}, whose numbers mean other things.", hint, where
                    )
            elif fields == ["\\end\\"] and self._order:
                return
            elif fields == [f"\\{self._order + 1}-grams:"]:
                self._order += 1
            elif fields and self._order and not self._add(fields):
                expected = f"a score, {self._order} words and perhaps a back-off weight"
                raise UserError(f"expected {expected}, not {line!r:.80}.", where=f"{where}, line {number}")
        lacking = "\\end\\" if self._order else "\\1-grams:" if has_begun else "\\data\\"
        raise UserError(f"this is no complete ARPA file: it lacks the line {lacking}", where=where)

    def _add(self, fields: list[str]) -> bool:
        """Returns whether the fields are an n-gram of the current order."""
        words, rest = fields[1 : self._order + 1], fields[self._order + 1 :]
        if len(words) < self._order or len(rest) > 1:
            return False
        try:
            scores = _log10(fields[0]), _log10(rest[0]) if rest else 0.0
        except ValueError:
            return False
        self._entries[tuple(map(sys.intern, map(_SPELLINGS.get, words, words)))] = scores
        return True

    def advance(self, state: tuple[str, ...], word: str) -> tuple[float, Hashable]:
        ngram = following = (*state, word if (word,) in self._entries else _UNKNOWN)
        log10 = 0.0
        while ngram not in self._entries:
            log10 += self._entries.get(ngram[:-1], (0.0, 0.0))[1]
            ngram = ngram[1:]
        return (log10 + self._entries[ngram][0]) * math.log(10), following[max(len(following) + 1 - self._order, 0) :]


def _log10(field: str) -> float:
    value = float("-inf" if field.startswith("-1.#INF") else field)  # The first is from programs on Windows.
    if not value < math.inf:
        raise ValueError(field)
    return _IMPOSSIBLE_LOG10 if value == -math.inf else value
