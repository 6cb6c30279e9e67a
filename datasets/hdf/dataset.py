"""A corpus in one or more HDF files."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from typing import Any

import numpy as np

from returnn_tf.base.errors import UserError
from returnn_tf.base.files import PathLike
from returnn_tf.datasets.batching.windows import read_windows
from returnn_tf.datasets.core.indexed import IndexedDataset
from returnn_tf.datasets.core.labels import require_same_labels
from returnn_tf.datasets.core.options import file_names
from returnn_tf.datasets.core.ragged import joined, offsets, ranges
from returnn_tf.datasets.core.sequence import dtype_name
from returnn_tf.datasets.hdf.file import TAGS, Column, HDFFile, decode

__all__ = ["HDFDataset"]

_log = logging.getLogger(__name__)

# Arrays that are chunked or compressed are kept in memory if, over all files, they are no larger than this.
_MAX_KEPT_BYTES = 256 * 2**20
_BYTES_PER_TAG = 128


class HDFDataset(IndexedDataset):
    """The sequences in HDF files, as `HDFWriter` and the task "forward" write them.

    Args:
        files: One file, or several that are read one after the other. The first decides the data keys.
        cache_byte_size: Has no effect: the operating system's page cache does that job.
        use_cache_manager: Has no effect.
        **options: Those of `Dataset`.

    Example:
        >>> from returnn_tf.datasets import HDFDataset, HDFWriter
        >>> with HDFWriter("train.hdf") as writer:
        ...     writer.add("long", {"data": [1, 2, 3]})
        ...     writer.add("short", {"data": [4]})
        >>> dataset = HDFDataset(["train.hdf"], seq_ordering="sorted")
        >>> [(seq.seq_tag, seq.features["data"].tolist()) for seq in dataset.sequences()]
        [('short', [4]), ('long', [1, 2, 3])]
    """

    applies_window = True

    def __init__(
        self,
        files: PathLike | Iterable[PathLike],
        *,
        cache_byte_size: int = 0,
        use_cache_manager: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.files = file_names(files)
        opened = [HDFFile(path) for path in self.files]
        self._files = [file for file in opened if file.num_seqs and file.columns]
        if not self._files:
            raise UserError("it holds no sequences.", where=opened[0].where)
        self._columns = self._files[0].columns
        for file in self._files[1:]:
            _check_same_layout(file, self._files[0])
        self._first_seqs = offsets(np.array([file.num_seqs for file in self._files]))
        self._lengths, self._first_rows, self._keep, self._dtypes = {}, {}, {}, {}
        for key, column in self._columns.items():
            parts = [file.columns[key] for file in self._files]
            self._lengths[key] = joined([part.lengths for part in parts])
            self._first_rows[key] = joined([_first_rows(part.lengths) for part in parts])
            self._keep[key] = sum(part.num_bytes for part in parts) <= _MAX_KEPT_BYTES
            self._dtypes[key] = np.result_type(*{part.dtype for part in parts})
            self.num_outputs[key] = column.dim, 1 + len(column.frame_shape)
        self.labels = {key: labels for key in self._columns if (labels := _common_labels(self._files, key))}
        self.num_inputs = self._columns["data"].dim if "data" in self._columns else 0
        if self.window > 1:
            if "data" not in self._columns or len(self._columns["data"].frame_shape) != 1:
                raise UserError("'window' needs feature vectors as its 'inputs'.", where=self._files[0].where)
            self.num_outputs["data"] = self.window * self.num_inputs, 2

    def get_total_num_seqs(self, *, fast: bool = False) -> int:
        return int(self._first_seqs[-1])

    def get_data_keys(self) -> list[str]:
        return list(self._columns)

    def get_data_dtype(self, key: str) -> str:
        return dtype_name(self._dtypes[key])

    def get_data_shape(self, key: str) -> list[int | None]:
        return [self.get_data_dim(key)] if self._is_windowed(key) else list(self._columns[key].frame_shape)

    def _is_windowed(self, key: str) -> bool:
        return key == "data" and self.window > 1

    def is_data_sparse(self, key: str) -> bool:
        return self._columns[key].dtype.kind in "iu" and not self._columns[key].frame_shape

    def corpus_lengths(self, key: str) -> np.ndarray:
        return self._lengths[key]

    def corpus_tags(self, indices: np.ndarray) -> list[str]:
        numbers = self._file_numbers(indices)
        keep = self.get_total_num_seqs() * _BYTES_PER_TAG <= _MAX_KEPT_BYTES
        return decode(self._gather(TAGS, numbers, indices - self._first_seqs[numbers], np.ones_like(indices), keep))

    def corpus_frames(self, key: str, indices: np.ndarray, starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
        def read(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
            rows = self._first_rows[key][indices].astype(np.int64) + starts
            return self._gather(self._columns[key].path, self._file_numbers(indices), rows, counts, self._keep[key])

        if self._is_windowed(key):
            return read_windows(read, starts, counts, self._lengths[key][indices], self.window)
        return read(starts, counts)

    def _gather(self, path: str, numbers: np.ndarray, rows: np.ndarray, counts: np.ndarray, keep: bool) -> np.ndarray:
        """Read row ranges from the files with these `numbers`, with one read for each file."""
        parts = []
        for number in np.unique(numbers).tolist():
            chosen = numbers == number
            parts.append(self._files[number].read(path, rows[chosen], counts[chosen], keep=keep))
        if len(parts) == 1:
            return parts[0]
        by_file = np.argsort(numbers, kind="stable")
        positions = np.empty_like(by_file)
        positions[by_file] = offsets(counts[by_file])[:-1]
        return np.concatenate(parts)[ranges(positions, counts)]

    def _file_numbers(self, indices: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._first_seqs, indices, side="right") - 1

    def locate(self, index: int) -> str:
        return f"{self._files[self._file_numbers(np.array([index]))[0]].where}, {super().locate(index)}"

    def finish_epoch(self, *, free_resources: bool = False) -> None:
        super().finish_epoch(free_resources=free_resources)
        if free_resources:
            for file in self._files:
                file.close()


def _first_rows(lengths: np.ndarray) -> np.ndarray:
    """In the smallest integer type that holds them."""
    rows = np.cumsum(lengths, dtype=np.int32 if lengths.sum(dtype=np.int64) < 2**31 else np.int64)
    return np.subtract(rows, lengths, out=rows)


def _common_labels(files: list[HDFFile], key: str) -> list[str]:
    """The labels of those files that have any."""
    first, *others = [file for file in files if file.columns[key].labels] or files[:1]
    for file in others:
        between = f"the {first.where} and the {file.where}"
        require_same_labels(key, first.columns[key].labels, file.columns[key].labels, between)
    return first.columns[key].labels


def _check_same_layout(file: HDFFile, first: HDFFile) -> None:
    for key, expected in first.columns.items():
        if key not in file.columns or file.columns[key].path != expected.path:
            raise UserError(f"it lacks {expected.path!r}, which the {first.where} has.", where=file.where)
        found = file.columns[key]
        if _describe(found) != _describe(expected):
            message = f"{key!r} holds {_describe(found)}, but in the {first.where} it holds {_describe(expected)}."
            raise UserError(message, where=file.where)
    if extra := sorted(file.columns.keys() - first.columns.keys()):
        _log.warning("The keys %s of the %s are not used, because the %s lacks them.", extra, file.where, first.where)


def _describe(column: Column) -> str:
    if column.dtype.kind in "SO":
        return "strings"
    return f"frames of shape {column.frame_shape}" if column.frame_shape else f"single values with dim {column.dim}"
