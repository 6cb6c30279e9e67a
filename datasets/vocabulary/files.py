"""The file formats of vocabularies."""

from __future__ import annotations

import logging
import numbers
import re
from collections.abc import Sequence
from typing import Any

from returnn_tf.base.errors import UserError, located, unknown
from returnn_tf.base.files import PathLike, read_text
from returnn_tf.base.literals import parse_literal, read_literal
from returnn_tf.base.text import split_lines
from returnn_tf.datasets.files.pickles import is_pickle, read_pickle
from returnn_tf.datasets.vocabulary.columns import ids_in_column, split_column

__all__ = ["is_dict", "labels_of_dict", "number_labels", "read_labels", "read_special_symbols"]

_log = logging.getLogger(__name__)

_SPECIAL_OPTIONS = "unknown_label", "bos_label", "eos_label", "pad_label", "control_symbols", "user_defined_symbols"
_DICT_START = re.compile(r"""\s*(#.*\n\s*)*\{\s*(#.*\n\s*)*(u?["'].+:|\d+:|\}\s*\Z)""", re.ASCII)


def read_special_symbols(path: PathLike) -> dict[str, Any]:
    """A dict with some of the options that name special labels."""
    options = read_literal(path)
    with located(f"file {str(path)!r}"):
        if not isinstance(options, dict):
            raise UserError(f"expected a dict such as {{'eos_label': '</s>'}}, found {options!r:.60}.")
        for option in options.keys() - _SPECIAL_OPTIONS:
            raise unknown("option", option, _SPECIAL_OPTIONS)
    return options


def is_dict(text: str) -> bool:
    """Whether a file is a Python dict, and not a list whose first label is "{"."""
    return bool(_DICT_START.match(text))


def read_labels(path: PathLike, labels_have_spaces: bool = False) -> tuple[list[str], dict[str, int]]:
    """The label of each id, and the id of each label."""
    if is_pickle(path):
        return labels_of_dict(read_pickle(path))
    if is_dict(text := read_text(path)):
        return labels_of_dict(parse_literal(text, f"file {str(path)!r}"))
    # A line of exactly one space is the label " ".
    lines = [line if len(line) == 1 else line.rstrip(" \t") for line in split_lines(text)]
    while lines and not lines[-1]:
        lines.pop()
    if rows := split_column(lines, labels_have_spaces):
        if ids := ids_in_column(rows):
            return labels_of_dict(ids)
        lines = [label for label, _ in rows]
    elif "" in lines:
        _log.warning("%s, line %d: this empty line counts as a label and has an id.", path, lines.index("") + 1)
    return number_labels(lines)


def number_labels(labels: Sequence[str]) -> tuple[list[str], dict[str, int]]:
    if not len(labels):
        raise UserError("it has no labels.")
    return list(labels), {label: idx for idx, label in enumerate(labels)}


def labels_of_dict(ids: object) -> tuple[list[str], dict[str, int]]:
    if not isinstance(ids, dict) or not ids:
        raise UserError(f"expected a dict of label to id, found {ids!r:.60}.")
    for label, idx in ids.items():
        if not isinstance(label, str) or not isinstance(idx, numbers.Integral):
            raise UserError(f"expected a label and its id, found {label!r:.40}: {idx!r:.40}.")
    # Labels may share an id, which then stands for the one that sorts last.
    by_id = {idx: label for label, idx in sorted(ids.items())}
    for idx in range(len(by_id)):
        if idx not in by_id:
            raise UserError(f"no label has the id {idx}.", "Number the labels from 0 without gaps.")
    return [by_id[idx] for idx in range(len(by_id))], dict(ids)
