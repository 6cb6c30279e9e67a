"""Turn a corpus that is not plain UTF-8 text, such as a gzipped or a Bliss file, into lines, block by block."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from returnn_tf.base.files import is_gzipped, read_head, read_line_blocks
from returnn_tf.base.text import SPACES, decode

__all__ = ["Block", "Kind", "kind_of", "line_blocks"]

Kind = Literal["plain", "recoded", "gzipped", "bliss"]
"""Only the lines of a plain file can be read where they lie."""

_HEAD_BYTES = 2**16
_SEGMENTS_PER_BLOCK = 1024
_BLISS_START = re.compile(r"(\s|<!--([^-]|-(?!->))*-->|<(\?|!(?!--))[^>]*>)*<corpus[\s/>]")


class Block(NamedTuple):
    """Whole lines, and the share of the file that has been read with them."""

    lines: list[str]
    share: float


def kind_of(path: Path) -> Kind:
    head = read_head(path, _HEAD_BYTES)[0]
    text = decode(head, f"file {str(path)!r}", errors="replace")  # XML may declare any encoding.
    if _BLISS_START.match(text):
        return "bliss"
    with path.open("rb") as file:
        if is_gzipped(file):
            return "gzipped"
    return "plain" if text and head.startswith(text[0].encode()) else "recoded"


def line_blocks(path: Path, kind: Kind) -> Iterator[Block]:
    if kind == "bliss":
        yield from _bliss_blocks(path)
        return
    size = path.stat().st_size
    for lines, position in read_line_blocks(path):
        # RETURNN trims only the lines of a gzipped file. That decides which lines are empty, and so the others' tags.
        yield Block([line.strip(SPACES) for line in lines] if kind == "gzipped" else lines, position / size)


def _bliss_blocks(path: Path) -> Iterator[Block]:
    """A line for each segment. The share is a guess from how densely the segments lie at the start of the file."""
    from returnn_tf.datasets.rasr.bliss import read_segments

    head, position = read_head(path, _HEAD_BYTES)
    estimate = decode(head, f"file {str(path)!r}", errors="replace").count("<segment") * path.stat().st_size / position
    segments, count = read_segments(path), 0
    while lines := [segment.orth or "" for segment in itertools.islice(segments, _SEGMENTS_PER_BLOCK)]:
        count += len(lines)
        yield Block(lines, count / max(estimate, count))
