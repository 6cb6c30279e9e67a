"""Lexicons: word lists, and pronunciations in the formats of flashlight, Kaldi, CMUdict and RASR."""

from __future__ import annotations

import math
import re
from collections.abc import Container, Sequence
from typing import NamedTuple

from returnn_tf.base.errors import UserError
from returnn_tf.base.files import PathLike, read_head, read_text
from returnn_tf.base.text import decode, split_lines, split_words

__all__ = ["MAX_ENTRIES", "Entry", "parse_lexicon", "read_lexicon"]

MAX_ENTRIES = 5_000_000

_SILENCES = {"<eps>", "<sil>", "<SIL>", "!SIL", "!sil"}
_MARK = re.compile(r"</?[sS]>|<unk>|<UNK>|#\d+")
_VARIANT = re.compile(r"(?<=.)\(\d+\)$")
_NUMBER = re.compile(r"\d+\.?\d*([eE][-+]?\d+)?|\.\d+")


class Entry(NamedTuple):
    """A `word` of None is silence. In a word list there are no `units`. `line` is 0 for a file without lines."""

    word: str | None
    units: Sequence[str]
    log_prob: float
    line: int


def read_lexicon(path: PathLike, labels: Container[str]) -> list[Entry]:
    """The entries of a file. A column of numbers holds ids, counts or probabilities, unless they are `labels`."""
    head = decode(read_head(path, 4096)[0], "", errors="replace")
    if re.match(r"\s*<(\?xml|!--|lexicon[\s>])", head):
        return _bliss_entries(path)
    return parse_lexicon(split_lines(read_text(path)), labels)


def parse_lexicon(lines: Sequence[str], labels: Container[str]) -> list[Entry]:
    """Each line has a word and, unless this is a word list, its units."""
    if len(lines) > MAX_ENTRIES:
        raise UserError(f"it has more than {MAX_ENTRIES:,} lines.")
    rows = [(n, fields) for n, fields in enumerate(map(split_words, lines), 1) if fields and fields[0][:3] != ";;;"]
    has_numbers = all(len(fields) > 1 and _NUMBER.fullmatch(fields[1]) for _, fields in rows)
    has_numbers = has_numbers and not all(fields[1] in labels for _, fields in rows)
    rows = [(number, fields) for number, fields in rows if not _MARK.fullmatch(fields[0])]
    if all(len(fields) == 1 + has_numbers for _, fields in rows):
        return [Entry(fields[0], (), 0.0, number) for number, fields in rows if fields[0] not in _SILENCES]
    return [_pronunciation(number, fields, has_numbers, labels) for number, fields in rows]


def _pronunciation(number: int, fields: list[str], has_probability: bool, labels: Container[str]) -> Entry:
    word, units, probability = fields[0], fields[1 + has_probability :], float(fields[1]) if has_probability else 1
    for index, unit in enumerate(units):
        if unit[0] == "#" and unit not in labels:  # Kaldi's disambiguation symbols, and comments
            units = units[:index]
            break
    if not units:
        raise UserError(f"{word!r:.60} has no units, though other words do.", where=f"line {number}")
    if not 0 < probability <= 1:
        raise UserError(f"expected a probability above 0 and up to 1, not {fields[1]}.", where=f"line {number}")
    return Entry(None if word in _SILENCES else _VARIANT.sub("", word), units, math.log(probability), number)


def _bliss_entries(path: PathLike) -> list[Entry]:
    """Of the special lemmas, only silence is taken."""
    from returnn_tf.datasets.rasr.lexicon import Lexicon

    lexicon = Lexicon(path)
    silence, special = lexicon.special.get("silence"), set(lexicon.special.values())
    return [
        Entry(None if word == silence or not word else word, split_words(each["phon"]), -each["score"], 0)
        for word, lemma in lexicon.lemmas.items()
        if word == silence or word not in special
        for each in lemma["phons"]
        if each["phon"]
    ]
