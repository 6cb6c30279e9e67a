"""ARPA files as SRILM, KenLM, IRSTLM, HTK and the CMU toolkit write them."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Iterator
from pathlib import Path

from returnn_tf.base.errors import UserError
from returnn_tf.base.files import PathLike, read_head, read_line_blocks

__all__ = ["END", "START", "UNKNOWN", "is_kenlm_binary", "read_arpa", "rewrite_for_kenlm"]

START, END, UNKNOWN = "<s>", "</s>", "<unk>"

_BINARY_MAGIC = b"mmap lm"
_IMPOSSIBLE_LOG10 = -99.0  # as SRILM writes it. With -inf, differences of scores would not be numbers.
_UNKNOWN_SPELLINGS = {"<UNK>": UNKNOWN, "!!UNK": UNKNOWN}
_OTHER_MARKS = {START: ("<S>", "!ENTER"), END: ("</S>", "!EXIT")}

Ngram = tuple[tuple[str, ...], float, float]
"""The words, the log10 of the probability, and that of the back-off weight."""


def is_kenlm_binary(path: PathLike) -> bool:
    return read_head(path, len(_BINARY_MAGIC))[0] == _BINARY_MAGIC


def read_arpa(path: PathLike) -> Iterator[Ngram]:
    """The n-grams, the shortest first. The counts at the file's start are not needed."""
    where, has_begun, order = f"file {str(path)!r}", False, 0
    lines = itertools.chain.from_iterable(block for block, _ in read_line_blocks(path))
    for number, line in enumerate(lines, 1):
        fields = [field for field in line.replace("\t", " ").split(" ") if field]
        if not has_begun:
            # Any text may stand before the model. That of the CMU toolkit describes the format, with its headings.
            has_begun = fields == ["\\data\\"]
            if number == 1 and fields[:1] in (["iARPA"], ["qARPA"]):
                hint = "Convert it with IRSTLM's `compile-lm --text=yes`."
                raise UserError(f"this is IRSTLM's format {fields[0]}, whose numbers mean other things.", hint, where)
        elif fields == ["\\end\\"] and order:
            return
        elif fields == [f"\\{order + 1}-grams:"]:
            order += 1
        elif fields and order:
            try:
                yield _ngram(fields, order)
            except ValueError:
                expected = f"a score, {order} words and perhaps a back-off weight"
                raise UserError(f"expected {expected}, not {line!r:.80}.", where=f"{where}, line {number}") from None
    lacking = "\\end\\" if order else "\\1-grams:" if has_begun else "\\data\\"
    raise UserError(f"this is no complete ARPA file: it lacks the line {lacking}", where=where)


def _ngram(fields: list[str], order: int) -> Ngram:
    words, rest = fields[1 : order + 1], fields[order + 1 :]
    if len(words) < order or len(rest) > 1:
        raise ValueError(fields)
    return tuple(map(_UNKNOWN_SPELLINGS.get, words, words)), _log10(fields[0]), _log10(rest[0]) if rest else 0.0


def _log10(field: str) -> float:
    value = float("-inf" if field.startswith("-1.#INF") else field)  # The first is from programs on Windows.
    if not value < math.inf:
        raise ValueError(field)
    return _IMPOSSIBLE_LOG10 if value == -math.inf else value


def rewrite_for_kenlm(path: PathLike, copy: Path) -> None:
    """Write the same model in the one dialect that KenLM reads: with tabs, its own marks, and at least two orders."""
    counts, marks = collections.Counter[int](), set[str]()
    for words, _, _ in read_arpa(path):
        counts[len(words)] += 1
        marks.update(word for word in words if word[0] in "<!")
    renamed = {other: mark for mark, others in _OTHER_MARKS.items() if mark not in marks for other in others}
    if lacking := {START, END} - {renamed.get(mark, mark) for mark in marks}:
        raise UserError(f"the model lacks the word {min(lacking)}.", where=f"file {str(path)!r}")
    orders, order = range(1, max(*counts, 2) + 1), 0
    with copy.open("w", encoding="utf-8", newline="\n") as file:
        file.write("\\data\\\n" + "".join(f"ngram {n}={counts[n]}\n" for n in orders))
        for words, prob, backoff in read_arpa(path):
            while order < len(words):
                file.write(f"\n\\{(order := order + 1)}-grams:\n")
            weight = f"\t{backoff}" if order < max(counts) else ""
            file.write(f"{min(prob, 0)}\t{' '.join(map(renamed.get, words, words))}{weight}\n")
        file.write("".join(f"\n\\{n}-grams:\n" for n in orders[order:]) + "\n\\end\\\n")
