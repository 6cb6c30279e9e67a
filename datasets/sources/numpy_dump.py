"""A corpus of text files as `numpy.savetxt` writes them, two for each sequence."""

from __future__ import annotations

import io
import itertools
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from returnn_tf.base.errors import UserError, located
from returnn_tf.base.files import PathLike, read_text, require_file
from returnn_tf.base.text import trim
from returnn_tf.datasets.core.on_demand import OnDemandDataset
from returnn_tf.datasets.core.options import dims_and_ranks

__all__ = ["NumpyDumpDataset"]


class NumpyDumpDataset(OnDemandDataset):
    """Sequence N is in PREFIX + "N.data" + POSTFIX and PREFIX + "N.targets" + POSTFIX, from `start_seq` on.

    It ends before `end_seq`, or else at the first number without a data file.
    """

    def __init__(
        self,
        prefix: PathLike,
        postfix: str = ".txt.gz",
        start_seq: int = 0,
        end_seq: int | None = None,
        *,
        num_inputs: int,
        num_outputs: int | Mapping[str, Any],
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self._prefix, self._postfix, self._start = os.fspath(prefix), postfix, start_seq
        self.num_inputs = num_inputs
        self.num_outputs = {"data": (num_inputs, 2)} | dims_and_ranks(num_outputs)
        if self.num_outputs.keys() != {"data", "classes"}:
            raise UserError(f"'num_outputs' must give the number of 'classes' and no other key, not {num_outputs!r}.")
        present = itertools.takewhile(lambda index: os.path.exists(self._path(index, "data")), itertools.count())
        self._total = sum(1 for _ in present) if end_seq is None else end_seq - start_seq
        for index in range(max(self._total, 1)):
            require_file(self._path(index, "data"))
            require_file(self._path(index, "targets"))

    def _path(self, index: int, kind: str) -> str:
        path = f"{self._prefix}{self._start + index}.{kind}{self._postfix}"
        # dump-dataset.py adds the name of the key.
        named = f"{self._prefix}{self._start + index}.{kind}.classes{self._postfix}"
        return named if kind == "targets" and not os.path.exists(path) and os.path.exists(named) else path

    def get_total_num_seqs(self, *, fast: bool = False) -> int:
        return self._total

    def corpus_tags(self, indices: np.ndarray) -> list[str]:
        return [f"seq-{index}" for index in indices.tolist()]

    def _sort_lengths(self) -> np.ndarray:
        return np.array([len(self._table(index, "data", self.num_inputs)) for index in range(self._total)])

    def _read(self, indices: np.ndarray) -> Iterator[dict[str, np.ndarray]]:
        for index in indices:
            labels = self._table(index, "targets", 1)[:, 0]
            if (labels != labels.round()).any():
                raise UserError("labels must be whole numbers.", where=f"file {self._path(index, 'targets')!r}")
            features = self._table(index, "data", self.num_inputs)
            yield {"data": features.astype(np.float32), "classes": labels.astype(np.int32)}

    def _table(self, index: int, kind: str, width: int) -> np.ndarray:
        path = self._path(index, kind)
        with located(self.locate(index)), located(f"file {path!r}"):
            try:
                text = trim(read_text(path))
                table = np.loadtxt(io.StringIO(text), ndmin=2) if text else np.zeros((0, width))
            except ValueError as error:
                raise UserError(f"this is not a table of numbers: {str(error).partition(';')[0]}") from error
            if width == 1 == len(table):
                return table.T
            if table.shape[1] != width:
                raise UserError(f"its rows have {table.shape[1]} numbers, not {width}.")
        return table
