"""Vocabularies whose lines hold a number beside the label: a count, a score or an id."""

from __future__ import annotations

import csv
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from returnn_tf.base.errors import UserError

__all__ = ["ids_in_column", "split_column"]

_JUDGED_LINES = 2000
_NUMBER = re.compile(r"[-+]?(\d[\d,.' \xa0\u202f]*|\.\d+|inf)([eE][-+]?\d+)?", re.ASCII)
_INDENTED_COUNT = re.compile(r" +[0-9]+[ \t]")
_SPECIAL_LABEL = re.compile(r"<[^ \t]*>|\[[^ \t]*\]|UNK")

_Row = tuple[str, str | None]
"""A label, and its number if it has one."""


def split_column(lines: Sequence[str], labels_have_spaces: bool) -> list[_Row] | None:
    """The rows, or None if each whole line is a label.

    The lines are a table if most of them have a number in the same way. Special labels such as "<unk>" are often added
    by hand, so they need none, and have no say in this. A table's empty rows do not count.
    """
    sample = lines[:: len(lines) // _JUDGED_LINES + 1]
    ordinary = [line for line in sample if line and not _SPECIAL_LABEL.fullmatch(line)]
    is_indented = 2 * sum(bool(_INDENTED_COUNT.match(line)) for line in ordinary) > len(ordinary)
    for delimiter, split in _layouts(labels_have_spaces, is_indented):
        labels = [fields[0] for fields in map(split, ordinary) if _has_number(fields)]
        # Without a tab, the numbers may be part of the labels: "class 1", "class 2", or "0,5", "1,5".
        names = labels if delimiter == "\t" else {x for x in labels if delimiter != "," or not _NUMBER.fullmatch(x)}
        if 2 * len(names) > len(ordinary):
            rows = [_row(number, line, fields) for number, line in enumerate(lines, 1) if (fields := split(line))]
            if delimiter == "\t" or 2 * len({label for label, _ in rows}) > len(rows):
                return rows
    return None


def ids_in_column(rows: Sequence[_Row]) -> dict[str, int] | None:
    """The id of each label if the numbers are ids, as in Kaldi's and RASR's files. None for counts and scores."""
    numbered = [(label, int(text)) for label, text in rows if text and text.isdecimal() and len(text) < 19]
    if len(numbered) < len(rows):
        return None
    ordinary = [idx for label, idx in numbered if not _SPECIAL_LABEL.fullmatch(label)]
    if len(set(ordinary)) < len(ordinary) or (len(ordinary) > 1 and ordinary == sorted(ordinary, reverse=True)):
        return None
    ids = {idx for _, idx in numbered}
    # Counts would not rise by one from line to line. Ids that do not start at 0 get their own error later.
    rises = len(ordinary) > 3 and ordinary == list(range(ordinary[0], ordinary[0] + len(ordinary)))
    return dict(numbered) if rises or max(ids) == len(ids) - 1 else None


def _layouts(labels_have_spaces: bool, is_indented: bool) -> Iterator[tuple[str, Callable[[str], list[str]]]]:
    """Each delimiter, with a function from a line to its fields, the label first.

    If labels are numbers too, only the indentation of `uniq -c` shows that the count comes first.
    """
    for delimiter in "\t" if labels_have_spaces else "\t ":
        for fields in (
            (_fields_of_count_first, _plain_fields) if is_indented else (_plain_fields, _fields_of_count_first)
        ):
            yield delimiter, partial(fields, delimiter)
    for delimiter in "\t,;":
        yield delimiter, partial(_quoted_fields, delimiter)


def _plain_fields(delimiter: str, line: str) -> list[str]:
    """As tools write them, to which a quotation mark is a word like any other. The label may be the space itself."""
    fields = _trimmed(line.split(delimiter))
    is_space = line.startswith(2 * delimiter) and len(fields) == 1
    return [delimiter, *fields] if is_space else fields if line.strip(" \t") else []


def _fields_of_count_first(delimiter: str, line: str) -> list[str]:
    """As `uniq -c` writes them."""
    return _plain_fields(delimiter, line.lstrip(" "))[::-1]


def _quoted_fields(delimiter: str, line: str) -> list[str]:
    try:
        return _trimmed(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))
    except csv.Error:  # a field that is too long for a table
        return [line]


def _trimmed(fields: list[str]) -> list[str]:
    return [field.strip(" ") or field for field in fields if field]


def _has_number(fields: Sequence[str]) -> bool:
    return len(fields) > 1 and all(map(_NUMBER.fullmatch, fields[1:]))


def _row(number: int, line: str, fields: Sequence[str]) -> _Row:
    if len(fields) == 1 and (_SPECIAL_LABEL.fullmatch(fields[0]) or (fields[0] == line and " " not in line)):
        return fields[0], None
    if not _has_number(fields):
        hint = "Most lines have that form. If this one is a heading, remove it; if not, give it a number."
        raise UserError(f"expected a label and a number, found {line[:60]!r}.", hint, f"line {number}")
    return fields[0], fields[1]
