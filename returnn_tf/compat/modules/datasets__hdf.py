"""`returnn.datasets.hdf`."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from returnn_tf.base import UserError
from returnn_tf.base.files import PathLike
from returnn_tf.base.outputs import claimed, reserved
from returnn_tf.datasets import Dataset, HDFDataset, HDFWriter, NextGenHDFDataset
from returnn_tf.datasets.hdf.dumping import dump_epoch

__all__ = ["HDFDataset", "HDFDatasetWriter", "NextGenHDFDataset", "SimpleHDFWriter"]

_EXTEND = "extend_existing_file=True"


class SimpleHDFWriter:
    """Writes padded batches. The file appears at `close`. `ndim` and the dtypes follow from the arrays themselves.

    An existing file is an error, unless `extend_existing_file` asks to keep its sequences and add to them.
    """

    def __init__(
        self,
        filename: PathLike,
        dim: int | None,
        labels: Sequence[str] | None = None,
        ndim: int | None = None,
        extra_type: Mapping[str, tuple[int, int, str]] | None = None,
        *,
        extend_existing_file: bool = False,
        extra_labels: Mapping[str, Sequence[str]] | None = None,
    ) -> None:
        self.filename = filename
        dims = {"data": dim} | {key: kind[0] for key, kind in (extra_type or {}).items()}
        with ExitStack() as stack:
            stack.enter_context(reserved(filename) if extend_existing_file else claimed(filename, option=_EXTEND))
            self._writer = HDFWriter(filename, dims=dims, labels={"data": labels, **(extra_labels or {})})
            stack.enter_context(self._writer)
            if extend_existing_file and os.path.exists(filename) and os.path.getsize(filename):
                self._writer.add_file(filename)
            self._held = stack.pop_all()

    def insert_batch(
        self, inputs: np.ndarray, seq_len: Any, seq_tag: Sequence[str | bytes], extra: Mapping[str, Any] | None = None
    ) -> None:
        """`seq_len` has a length for each row, or is a dict of axis to such lengths. `extra` arrays are not cut."""
        lengths = [seq_len[axis] for axis in sorted(seq_len)] if isinstance(seq_len, Mapping) else [seq_len]
        if any(len(values) != len(seq_tag) for values in (inputs, *lengths, *(extra or {}).values())):
            raise UserError(f"each array needs a row for each of the {len(seq_tag)} tags.", where="insert_batch")
        tags = [tag.decode() if isinstance(tag, bytes) else tag for tag in seq_tag]
        self._writer.add_batch(tags, np.asarray(inputs), lengths, extra)

    def close(self) -> None:
        self._held.close()

    def __enter__(self) -> SimpleHDFWriter:
        return self

    def __exit__(self, *failure: Any) -> None:
        self._held.__exit__(*failure)


class HDFDatasetWriter:
    """Copies one epoch of a dataset to a file. An existing one is an error, unless `overwrite` is set."""

    def __init__(self, filename: PathLike, *, overwrite: bool = False) -> None:
        self.filename, self._overwrite = filename, overwrite

    def dump_from_dataset(
        self,
        dataset: Dataset,
        epoch: int = 1,
        start_seq: int = 0,
        end_seq: float = math.inf,
        use_progress_bar: bool = True,
    ) -> None:
        """Write the sequences from position `start_seq` to `end_seq`. The file appears when it is complete."""
        with claimed(self.filename, overwrite=self._overwrite, option="overwrite=True"):
            last = -1 if math.isinf(end_seq) else int(end_seq)
            dump_epoch(dataset, self.filename, epoch=epoch, first=start_seq, last=last)

    def close(self) -> None:
        """`dump_from_dataset` leaves nothing open."""
