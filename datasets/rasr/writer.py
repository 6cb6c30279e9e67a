"""Write caches that RASR and `SprintCacheDataset` read."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import BinaryIO

import numpy as np
from numpy.typing import ArrayLike

from returnn_tf.base.errors import UserError, located
from returnn_tf.base.files import PathLike
from returnn_tf.base.outputs import atomic_path
from returnn_tf.datasets.rasr.archive import ENTRY_END, ENTRY_START, MAGIC

__all__ = ["CacheWriter", "writing_cache"]

_MAX_RUN = 127


class CacheWriter:
    """Made by `writing_cache`. A segment's frames follow each other from time 0, each `frame_seconds` long."""

    def __init__(self, file: BinaryIO, frame_seconds: float) -> None:
        self._file = file
        self._frame_seconds = frame_seconds
        self._table: dict[str, bytes] = {}
        file.write(MAGIC + b"\1")

    def add(self, name: str, frames: ArrayLike) -> None:
        """Floats [time, dim] become feature vectors, and integers [time] an alignment of emission ids."""
        frames = np.asarray(frames)
        with located(f"sequence {name!r}"):
            if frames.ndim == 2:
                kind, items = "vector-f32", self._vectors(frames)
            elif frames.ndim == 1 and frames.dtype.kind in "iu" and frames.min(initial=0) >= 0:
                kind, items = "flow-alignment", self._alignment(frames)
            else:
                raise UserError(f"a cache holds vectors or labels, not {frames.dtype} of the shape {frames.shape}.")
            self._add_entry(name, _text(kind) + items)
            values = {"datatype": kind, "sample-rate": f"{1 / self._frame_seconds:g}"}
            attributes = "".join(f'<flow-attribute name="{key}" value="{value}"/>' for key, value in values.items())
            self._add_entry(f"{name}.attribs", f"<flow-attributes>{attributes}</flow-attributes>".encode())

    def add_batch(self, tags: Sequence[str], padded: np.ndarray, lengths: Sequence[np.ndarray] = ()) -> None:
        """`lengths` has those of axis 1. Without them, a row is one frame. Further axes become one."""
        if len(lengths) > 1:
            raise UserError(f"a cache holds frames of one size, but the output has {len(lengths)} dynamic axes.")
        for row, tag in enumerate(tags):
            frames = padded[row, : lengths[0][row]] if lengths else padded[row, None]
            is_labels = frames.ndim == 1 and frames.dtype.kind in "iu"
            self.add(tag, frames if is_labels else frames.reshape(len(frames), math.prod(frames.shape[1:])))

    def finish(self) -> None:
        """The table of entries, an empty one of free blocks, and where the two start."""
        table_start = self._file.tell()
        self._file.write(struct.pack("<I", len(self._table)) + b"".join(self._table.values()))
        self._file.write(struct.pack("<IQQ", 0, self._file.tell(), table_start))

    def _vectors(self, frames: np.ndarray) -> bytes:
        count, dim = frames.shape
        items = np.empty(count, [("dim", "<u4"), ("vector", "<f4", (dim,)), ("times", "<f8", (2,))])
        items["dim"], items["vector"] = dim, frames
        items["times"] = (np.arange(count)[:, None] + [0, 1]) * self._frame_seconds
        return struct.pack("<I", count) + items.tobytes()

    def _alignment(self, ids: np.ndarray) -> bytes:
        runs = (ids[start : start + _MAX_RUN].astype("<u4") for start in range(0, len(ids), _MAX_RUN))
        body = b"".join(struct.pack("<b", len(run)) + run.tobytes() for run in runs)
        return (
            struct.pack("<I8sI", 1, b"ALIGNEMI", len(ids))
            + body
            + struct.pack("<dd", 0, len(ids) * self._frame_seconds)
        )

    def _add_entry(self, name: str, payload: bytes) -> None:
        if not name or name in self._table:
            raise UserError("each segment of a cache needs a name of its own.")
        if len(payload) >= 2**32:
            raise UserError(f"its {len(payload):,} bytes are more than the 4 GiB that an entry can hold.")
        self._file.write(ENTRY_START + _text(name))
        self._table[name] = _text(name) + struct.pack("<QII", self._file.tell(), len(payload), 0)
        self._file.write(struct.pack("<III", len(payload), 0, 0) + payload + ENTRY_END)


@contextmanager
def writing_cache(path: PathLike, frame_seconds: float = 0.01) -> Iterator[CacheWriter]:
    """The file appears, or replaces an old one, only when the block ends without an error."""
    if not 0 < frame_seconds < math.inf:
        raise UserError(f"a frame must last more than 0 seconds, not {frame_seconds}.")
    with atomic_path(path) as partial, partial.open("wb") as file:
        writer = CacheWriter(file, frame_seconds)
        yield writer
        writer.finish()


def _text(text: str) -> bytes:
    return struct.pack("<I", len(text.encode())) + text.encode()
