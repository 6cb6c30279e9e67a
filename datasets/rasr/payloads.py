"""What RASR stores for a segment: blocks of feature vectors or of alignments. See docs/guide/rasr-data.md."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from returnn_tf.base.errors import UserError
from returnn_tf.datasets.rasr.binary import Cursor

__all__ = ["Alignment", "parse_alignments", "parse_features"]

_WEIGHTED = 2**31
_TIMES_BYTES = 16


class Alignment(NamedTuple):
    """An id for each frame: of an emission, or else of an allophone state, which `symbols` may spell out."""

    ids: np.ndarray
    are_emissions: bool
    symbols: dict[int, str]


def parse_features(payload: bytes) -> tuple[np.ndarray, np.ndarray]:
    """The float32 vectors [frames, dim], and their start and end in seconds [frames, 2]."""
    cursor, blocks, dim = Cursor(payload), [], None
    for count in filter(None, _block_sizes(cursor, "vector-f32")):
        dim = dim or Cursor(payload, cursor.position).u32()
        # Words of four bytes: the dim, the vector, and two times of eight bytes each.
        blocks.append(cursor.array("<u4", count * (dim + 5)).reshape(count, -1))
        if (blocks[-1][:, 0] != dim).any():
            raise UserError(f"its first vector has {dim} values, but a later one does not.")
    words = np.concatenate(blocks) if blocks else np.zeros((0, 5), "<u4")
    return words[:, 1:-4].copy().view("<f4"), words[:, -4:].copy().view("<f8")


def parse_alignments(payload: bytes) -> list[Alignment]:
    """Usually one. Each must give every frame exactly one label."""
    cursor = Cursor(payload)
    return [_alignment(cursor) for count in _block_sizes(cursor, "flow-alignment") for _ in range(count)]


def _block_sizes(cursor: Cursor, kind: str) -> Iterator[int]:
    """The caller reads each block's items before it asks for the next."""
    while cursor.remaining:
        if (found := cursor.text()) != kind:
            raise UserError(f"it holds {found!r:.40}, not {kind!r}.", "Check 'filename' and 'data_type'.")
        yield cursor.u32()


def _alignment(cursor: Cursor) -> Alignment:
    magic, size = cursor.take(8), cursor.u32()
    if magic not in (b"ALIGNRLE", b"AALPHRLE", b"ALIGNEMI"):
        raise UserError(f"it holds an alignment of the unknown kind {magic!r}.")
    ids = _runs(cursor, size) if size < _WEIGHTED else _weighted(cursor, size - _WEIGHTED)
    symbols = {cursor.varint(): cursor.text() for _ in range(cursor.varint())} if magic == b"AALPHRLE" else {}
    cursor.skip(_TIMES_BYTES)
    return Alignment(np.array(ids, np.int64), magic == b"ALIGNEMI", symbols)


def _runs(cursor: Cursor, size: int) -> list[int]:
    ids: list[int] = []
    while len(ids) < size:
        [count] = cursor.numbers("b")
        if count:
            ids += cursor.numbers(f"{count}I") if count > 0 else [cursor.u32()] * -count
        else:
            _check_next_frame(cursor.u32(), len(ids))
    if len(ids) > size:
        raise UserError(f"it is damaged: the alignment has {len(ids)} labels, but states {size}.")
    return ids


def _weighted(cursor: Cursor, version: int) -> list[int]:
    if version not in (1, 2):
        raise UserError(f"it holds a weighted alignment of the unknown version {version}.")
    layout, one = ("H", 65535) if version == 1 else ("f", 1)
    ids: list[int] = []
    for frame in range(cursor.varint()):
        count, has_frame = divmod(cursor.varint(), 2)
        if has_frame:
            _check_next_frame(cursor.varint(), frame)
        ids.append(cursor.varint())
        if count != 1 or cursor.numbers(layout)[0] != one:
            raise UserError(f"frame {frame} lacks a single label of weight 1, and soft alignments are not implemented.")
    return ids


def _check_next_frame(found: int, expected: int) -> None:
    if found != expected:
        raise UserError(f"the alignment jumps to frame {found} where {expected} is due; each frame needs one label.")
