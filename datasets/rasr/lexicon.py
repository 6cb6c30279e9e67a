"""Pronunciation lexica in RASR's XML format, Bliss."""

from __future__ import annotations

import math
from typing import Any
from xml.etree.ElementTree import Element

from returnn_tf.base.errors import UserError, located, unknown
from returnn_tf.base.files import PathLike
from returnn_tf.base.text import split_words, trim
from returnn_tf.datasets.rasr.xml_events import xml_events

__all__ = ["Lexicon"]

_VARIATIONS = "context", "none"


class Lexicon:
    """The attributes are those that configs read from RETURNN's class, plus `special`.

    phoneme_list: the symbols in order
    phonemes:     symbol -> {"index", "symbol", "variation"}
    lemmas:       spelling -> {"orth", "phons": [{"phon": symbols joined by spaces, "score": -log weight}]}
    special:      kind, such as "silence" -> the lemma's first spelling
    """

    def __init__(self, filename: PathLike) -> None:
        self.phoneme_list: list[str] = []
        self.phonemes: dict[str, dict[str, Any]] = {}
        self.lemmas: dict[str, dict[str, Any]] = {}
        self.special: dict[str, str] = {}
        self._symbols: set[str] = set()  # A phoneme may have several.
        readers = {"phoneme": self._add_phoneme, "lemma": self._add_lemma}
        with located(f"file {str(filename)!r}"):
            for starts, element in xml_events(filename, "lexicon", ("lemma", "phoneme")):
                if not starts and element.tag in readers:
                    readers[element.tag](element)
                    element.clear()

    def _add_phoneme(self, element: Element) -> None:
        symbols, variation = _texts(element, "symbol"), trim(element.findtext("variation") or "context")
        with located(f"phoneme {len(self.phonemes) + 1}"):
            if not symbols or not all(symbols) or self._symbols.intersection(symbols):
                raise UserError(f"it needs a symbol of its own, but has {symbols}.")
            if variation not in _VARIATIONS:
                raise unknown("variation", variation, _VARIATIONS)
        self._symbols.update(symbols)
        self.phonemes[symbols[0]] = {"index": len(self.phonemes), "symbol": symbols[0], "variation": variation}
        self.phoneme_list.append(symbols[0])

    def _add_lemma(self, element: Element) -> None:
        """Lemmas that share a spelling pool their pronunciations."""
        spellings = _texts(element, "orth")
        first = spellings[0] if spellings else ""
        with located(f"lemma {first!r}"):
            pronunciations = [self._pronunciation(phon) for phon in element.findall("phon")]
        for spelling in spellings:
            known = self.lemmas.setdefault(spelling, {"orth": spelling, "phons": []})["phons"]
            known += [pronunciation for pronunciation in pronunciations if pronunciation not in known]
        if kind := element.get("special"):
            self.special[kind] = first

    def _pronunciation(self, phon: Element) -> dict[str, Any]:
        symbols = split_words(phon.text or "")
        for symbol in symbols if self._symbols else ():
            if symbol not in self._symbols:
                raise unknown("phoneme", symbol, self._symbols)
        try:
            score = (
                float(phon.attrib["score"]) if "score" in phon.attrib else math.log(1 / float(phon.get("weight", 1)))
            )
        except (ValueError, ZeroDivisionError) as error:
            raise UserError(f"expected a score, or a weight above 0, found {phon.attrib!r:.60}.") from error
        return {"phon": " ".join(symbols), "score": score}


def _texts(element: Element, tag: str) -> list[str]:
    return [trim(child.text or "") for child in element.findall(tag)]
