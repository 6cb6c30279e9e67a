"""Back-off n-gram models over words."""

from __future__ import annotations

import importlib.util
import math
import sys
from collections.abc import Hashable
from contextlib import suppress
from typing import Any, Protocol

from returnn_tf.base.errors import UserError
from returnn_tf.base.files import PathLike
from returnn_tf.decoding.arpa import UNKNOWN, is_kenlm_binary, read_arpa

_MISSING_LOG10 = -100.0
_SENTENCE_STARTS = "<s>", "<S>", "!ENTER"


class NgramModel(Protocol):
    """`start` is the state at the beginning of a sentence."""

    start: Any

    def advance(self, state: Any, word: str) -> tuple[float, Hashable]:
        """The natural log of the word's probability, and the state after it."""


def load_ngram_model(path: PathLike) -> NgramModel:
    """By the package `kenlm` if it is installed and takes the file. Otherwise ARPA text is read into memory."""
    is_binary = is_kenlm_binary(path)
    has_kenlm = importlib.util.find_spec("kenlm") is not None
    if is_binary and not has_kenlm:
        hint = "pip install 'returnn-tf[kenlm]'"
        raise UserError("reading KenLM's binary format needs its package.", hint, f"file {str(path)!r}")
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
    """For installs without KenLM. A state is the words that a longest n-gram could look back at."""

    def __init__(self, path: PathLike) -> None:
        self._entries: dict[tuple[str, ...], tuple[float, float]] = {(UNKNOWN,): (_MISSING_LOG10, 0.0)}
        for words, prob, backoff in read_arpa(path):
            self._entries[tuple(map(sys.intern, words))] = prob, backoff
        self._order = max(map(len, self._entries))
        self.start = (next((word for word in _SENTENCE_STARTS if (word,) in self._entries), "<s>"),)

    def advance(self, state: tuple[str, ...], word: str) -> tuple[float, Hashable]:
        ngram = following = (*state, word if (word,) in self._entries else UNKNOWN)
        log10 = 0.0
        while ngram not in self._entries:
            log10 += self._entries.get(ngram[:-1], (0.0, 0.0))[1]
            ngram = ngram[1:]
        return (log10 + self._entries[ngram][0]) * math.log(10), following[max(len(following) + 1 - self._order, 0) :]
