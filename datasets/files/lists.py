"""Files that list sequence tags, their lengths, or other files. They are parsed, never run."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from returnn_tf.base.errors import UserError
from returnn_tf.base.files import PathLike, read_text
from returnn_tf.base.literals import parse_literal
from returnn_tf.base.text import SPACES, split_lines, trim
from returnn_tf.datasets.files.pickles import is_pickle, read_pickle

__all__ = [
    "examples",
    "lengths_of_tags",
    "named_file",
    "numbered_items",
    "read_items",
    "read_seq_lens",
    "read_seq_list",
    "read_tag_dict",
]


def read_seq_list(path: PathLike) -> list[str]:
    """The tags in a text file with one on each line, or in a pickled list. Either may be gzipped."""
    if not is_pickle(path):
        return [tag for line in split_lines(read_text(path)) if (tag := line.strip(SPACES))]
    tags = read_pickle(path)
    if not isinstance(tags, list | tuple) or not all(isinstance(tag, str) for tag in tags):
        raise UserError(f"expected a list of sequence tags, found {tags!r:.60}.", where=f"file {str(path)!r}")
    return list(tags)


def read_seq_lens(path: PathLike) -> dict[str, float]:
    """A Python dict of tag to length. Lengths may be fractions, such as seconds."""
    lengths = read_tag_dict(path)
    for tag, length in lengths.items():
        if not isinstance(length, int | float) or not length >= 0:
            raise UserError(f"expected a length, found {length!r:.40}.", where=f"file {str(path)!r}, sequence {tag!r}")
    return lengths


def lengths_of_tags(path: PathLike, tags: Iterable[str]) -> np.ndarray:
    """What the file of `read_seq_lens` gives for each tag."""
    lengths = read_seq_lens(path)
    try:
        return np.array([lengths[tag] for tag in tags], np.float64)
    except KeyError as error:
        where = f"file {str(path)!r}"
        raise UserError(f"it has no length for sequence {error}.", f"It has {examples(lengths)}.", where) from None


def read_tag_dict(path: PathLike) -> dict[str, Any]:
    """A Python dict of tag to any plain value."""
    where = f"file {str(path)!r}"
    if not trim(text := read_text(path)):
        raise UserError("it is empty.", where=where)
    entries = parse_literal(text, where)
    if not isinstance(entries, dict) or not all(isinstance(tag, str) for tag in entries):
        raise UserError(f"expected a dict with sequence tags as keys, found {entries!r:.60}.", where=where)
    return entries


def examples(tags: Any) -> str:
    """The first few tags, for an error message."""
    return ", ".join(repr(tag) for tag, _ in zip(tags, range(3), strict=False)) or "nothing"


def numbered_items(path: PathLike) -> Iterator[tuple[int, str]]:
    """The trimmed lines with their numbers, without the empty ones and those that start with "#"."""
    lines = enumerate(map(trim, split_lines(read_text(path))), start=1)
    return ((number, line) for number, line in lines if line and not line.startswith("#"))


def read_items(path: PathLike) -> list[str]:
    return [item for _, item in numbered_items(path)]


def named_file(name: str, inside: PathLike) -> Path:
    """A relative `name` starts at the folder of the file that it stands in, or failing that at the working directory.

    RASR and RETURNN disagree on this, and each has written such files.
    """
    beside = Path(inside).parent / name
    return beside if Path(name).is_absolute() or beside.exists() or not Path(name).exists() else Path(name)
