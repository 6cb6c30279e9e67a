"""One HDF file in RETURNN's layout: what it holds, and fast reads of many row ranges."""

from __future__ import annotations

import json
import logging
import math
import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import h5py
import numpy as np

from returnn_tf.base.errors import UserError, located
from returnn_tf.base.files import PathLike, require_file
from returnn_tf.datasets.core.ragged import ranges
from returnn_tf.datasets.files.open_file import OpenFile

__all__ = ["LABELS_WITH_NUL", "NO_LABELS", "TAGS", "Column", "HDFFile", "Handle", "decode", "reading"]

_log = logging.getLogger(__name__)

TAGS = "seqTags"
NO_LABELS = "dummy-label"
LABELS_WITH_NUL = "labels_with_nul"
"""An attribute of a list of labels: JSON that maps ids to the labels that an HDF string cannot hold."""

_open_objects: dict[object, dict[str, Any]] = {}
"""For each `Handle` with an open file, oldest first: its groups and arrays. The file closes with the last of them."""


@dataclass(frozen=True)
class Column:
    """The array of one data key, in which the sequences lie end to end."""

    path: str
    dim: int
    frame_shape: tuple[int, ...]
    dtype: np.dtype
    labels: list[str]
    lengths: np.ndarray

    @property
    def num_bytes(self) -> int:
        return int(self.lengths.sum()) * math.prod(self.frame_shape) * self.dtype.itemsize


@dataclass(frozen=True)
class _Contiguous:
    """An array that lies in the file in one piece, and so can be read without the overhead of HDF5."""

    file: OpenFile
    offset: int
    dtype: np.dtype
    frame_shape: tuple[int, ...]

    def read(self, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        row_bytes = math.prod(self.frame_shape) * self.dtype.itemsize
        parts = self.file.read(self.offset + starts * row_bytes, (ends - starts) * row_bytes)
        return np.frombuffer(bytearray().join(parts), self.dtype).reshape(-1, *self.frame_shape)


class Handle:
    """Opens an HDF file when it is read. All handles together take at most an eighth of the process's descriptors."""

    def __init__(self, path: PathLike, **options: Any) -> None:
        """`options` are those of `h5py.File`."""
        self.path = require_file(path).absolute()
        self._options, self._key = options, object()
        self._version = self._version_on_disk()
        weakref.finalize(self, _open_objects.pop, self._key, None)

    def __getitem__(self, name: str) -> Any:
        """A group or an array. Keeping it keeps the file open."""
        objects = _open_objects.get(self._key) or self._open()
        if name not in objects:
            objects[name] = objects["/"][name]
        return objects[name]

    def close(self) -> None:
        _open_objects.pop(self._key, None)

    def _open(self) -> dict[str, Any]:
        if self._version_on_disk() != self._version:
            raise UserError("it has changed since the dataset was made.", "Start again once it is complete.")
        objects = _open_objects[self._key] = {"/": h5py.File(self.path, "r", **self._options)}
        if len(_open_objects) > max(os.sysconf("SC_OPEN_MAX") // 8, 1):
            with suppress(RuntimeError, StopIteration):  # another thread has changed the pool
                _open_objects.pop(next(iter(_open_objects)), None)
        return objects

    def _version_on_disk(self) -> tuple[int, int]:
        status = self.path.stat()
        return status.st_size, status.st_mtime_ns


class HDFFile:
    """Reads the layout at once, and opens the file again when rows are first asked for."""

    def __init__(self, path: PathLike) -> None:
        self.where = f"file {str(path)!r}"
        # HDF5's chunk cache would read whole chunks for the few rows that a random order needs of each.
        self._handle = Handle(path, rdcc_nbytes=0)
        self._arrays: dict[str, np.ndarray | _Contiguous | None] = {}  # None: HDF5 has to read it
        with reading(self.where), h5py.File(self._handle.path, "r") as file:
            self.columns = _read_columns(file)
            self.num_seqs = len(file["seqLengths"])

    def read(self, path: str, starts: np.ndarray, counts: np.ndarray, *, keep: bool) -> np.ndarray:
        """These row ranges of the array at `path`, joined. `keep` allows holding the whole array in memory."""
        with reading(self.where):
            if path not in self._arrays:
                self._arrays[path] = self._without_hdf5(path, keep)
            if isinstance(array := self._arrays[path], np.ndarray):
                return array.take(ranges(starts, counts), axis=0)
            starts, ends = _runs(starts, counts)
            if array:
                return array.read(starts, ends)
            rows = self._handle[path]
            return np.concatenate([rows[start:end] for start, end in zip(starts.tolist(), ends.tolist(), strict=True)])

    def _without_hdf5(self, path: str, keep: bool) -> np.ndarray | _Contiguous | None:
        self._handle.close()  # Opening it anew shows whether the file has changed.
        array = self._handle[path]
        self._handle.close()
        offset = array.id.get_offset()
        if offset is not None and array.size > 0 and not array.dtype.hasobject and not array.file.userblock_size:
            with self._handle.path.open("rb") as file:
                return _Contiguous(OpenFile(file, self.where), offset, array.dtype, array.shape[1:])
        return array[...] if keep else None

    def close(self) -> None:
        self._arrays.clear()
        self._handle.close()


@contextmanager
def reading(where: str) -> Iterator[None]:
    """Turn the many errors that h5py has for a damaged file into a UserError."""
    with located(where):
        try:
            yield
        except (OSError, LookupError, RuntimeError, ValueError) as error:
            hint = "Is it an HDF file, and was it written or copied to its end?"
            raise UserError(f"cannot read it: {error}.", hint) from error


def decode(strings: np.ndarray) -> list[str]:
    """HDF strings as text. Some writers leave rubbish behind a NUL."""
    return [string.partition(b"\0")[0].decode(errors="backslashreplace") for string in strings.tolist()]


def _runs(starts: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Starts and ends, with ranges that follow one another merged, since calls cost more than rows do."""
    starts, ends = starts.astype(np.int64), starts.astype(np.int64) + counts
    breaks = np.flatnonzero(starts[1:] != ends[:-1])
    return np.concatenate([starts[:1], starts[breaks + 1]]), np.concatenate([ends[breaks], ends[-1:]])


def _read_columns(file: h5py.File) -> dict[str, Column]:
    for required in ("seqLengths", TAGS):
        if required not in file:
            hint = "Use the class 'NextGenHDFDataset'." if "streams" in file else None
            raise UserError(f"it has no {required!r}, so it is not in the layout of HDFDataset.", hint)
    sizes = dict(file["targets/size"].attrs) if "targets/size" in file else {}
    targets = sorted({*file.get("targets/data", ()), *sizes})
    if "inputs" in file and "data" in targets:
        raise UserError("it has both 'inputs' and a target named 'data'.", "Rename the target.")
    keys = ["data"] * ("inputs" in file) + targets
    columns = {}
    for key, lengths in zip(keys, _read_lengths(file, keys, has_targets=bool(targets)), strict=True):
        if key not in targets:
            columns[key] = _read_column(file, "inputs", "labels", file.attrs.get("inputPattSize"), lengths)
        elif key in file.get("targets/data", ()):
            columns[key] = _read_column(file, f"targets/data/{key}", f"targets/labels/{key}", sizes.get(key), lengths)
    return columns


def _read_lengths(file: h5py.File, keys: list[str], *, has_targets: bool) -> list[np.ndarray]:
    table = file["seqLengths"][...]
    if table.ndim not in (1, 2) or table.dtype.kind not in "iu" or (table < 0).any():
        raise UserError("'seqLengths' is not a table of whole numbers from 0 up.")
    if len(table) != len(file[TAGS]) or file[TAGS].ndim != 1 or file[TAGS].dtype.kind not in "SO":
        raise UserError(f"{TAGS!r} must hold one string for each of the {len(table)} rows of 'seqLengths'.")
    table = table.astype(np.int32 if table.max(initial=0) < 2**31 else np.int64, copy=False)
    if table.ndim == 1:  # The oldest files have one length for all keys.
        return [table] * len(keys)
    # A file without targets has a spare column.
    if table.shape[1] < len(keys) or (has_targets and table.shape[1] > len(keys)):
        raise UserError(f"'seqLengths' has {table.shape[1]} columns, but the data keys are {keys}.")
    return [table[:, column] for column in range(len(keys))]


def _read_column(file: h5py.File, path: str, labels_path: str, size: Any, lengths: np.ndarray) -> Column:
    array, num_frames = file[path], lengths.sum(dtype=np.int64)
    num_rows = array.shape[0] if array.ndim else 0
    if num_rows < num_frames:
        raise UserError(f"{path!r} has {num_rows} rows, but its 'seqLengths' add up to {num_frames}.")
    if num_rows > num_frames:
        _log.warning("%s: no sequence uses the last %d rows of %r.", file.filename, num_rows - num_frames, path)
    has_labels = labels_path in file and file[labels_path].dtype.kind in "SO"
    labels = decode(file[labels_path][...].ravel()) if has_labels else []
    for index, label in json.loads(file[labels_path].attrs.get(LABELS_WITH_NUL, "{}") if labels else "{}").items():
        labels[int(index)] = label
    # Old files give the dim alone, newer ones the dim and the rank.
    dim = array.shape[-1] if array.ndim > 1 else int(np.ravel(size if size is not None else len(labels) or 1)[0])
    if len(labels) == 1 and (dim != 1 or labels == [NO_LABELS]):
        labels = []
    return Column(path, dim, array.shape[1:], array.dtype, labels, lengths)
