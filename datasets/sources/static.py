"""A corpus that the config holds in memory."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from returnn_tf.base.errors import UserError, located, unknown
from returnn_tf.datasets.core.options import dims_and_ranks
from returnn_tf.datasets.core.ordered import OrderedDataset
from returnn_tf.datasets.core.sequence import DatasetSeq, dtype_name

__all__ = ["StaticDataset"]


class StaticDataset(OrderedDataset):
    """`data` has a dict of arrays for each sequence. `output_dim` gives the class counts, which arrays do not show."""

    def __init__(
        self,
        data: Sequence[Mapping[str, ArrayLike]],
        target_list: Sequence[str] | None = None,
        input_dim: int | None = None,
        output_dim: int | Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        if not isinstance(data, Sequence) or not data or not all(isinstance(seq, Mapping) and seq for seq in data):
            raise UserError(f"'data' must be a list with a dict of arrays for each sequence, not {data!r:.60}.")
        self.data = [{key: np.asarray(value) for key, value in seq.items()} for seq in data]
        first = self.data[0]
        for index, seq in enumerate(self.data):
            if missing := sorted(first.keys() - seq.keys()):
                raise UserError(f"it lacks the keys {missing}, which the first one has.", where=self.locate(index))
        self._keys = sorted(first, key=lambda key: (key != "data", key))
        self._targets = [key for key in self._keys if key != "data"] if target_list is None else list(target_list)
        declared = dims_and_ranks(output_dim)
        if input_dim is not None:
            declared.setdefault("data", (input_dim, np.ndim(first.get("data", 0))))
        for key in {*declared, *self._targets} - first.keys():
            raise unknown("data key", key, first)
        self.num_outputs = {key: _dim_and_rank(key, first[key], declared.get(key)) for key in self._keys}
        self.num_inputs = self.num_outputs[self._keys[0]][0]

    def get_total_num_seqs(self, *, fast: bool = False) -> int:
        return len(self.data)

    def corpus_tags(self, indices: np.ndarray) -> list[str]:
        return [f"seq-{index}" for index in indices.tolist()]

    def _sort_lengths(self) -> np.ndarray:
        return np.array([len(np.atleast_1d(seq[self._keys[0]])) for seq in self.data], np.int64)

    def get_data(self, seq_idx: int, key: str) -> np.ndarray:
        if key not in self._keys:
            with located(f"dataset {self.name!r}"):
                raise unknown("data key", key, self._keys)
        return self.data[self.get_corpus_seq_idx(seq_idx)][key]

    def have_get_corpus_seq(self) -> bool:
        return True

    def get_corpus_seq(self, corpus_seq_idx: int) -> DatasetSeq:
        return DatasetSeq(corpus_seq_idx, self.data[corpus_seq_idx])

    def get_data_keys(self) -> list[str]:
        return list(self._keys)

    def get_target_list(self) -> list[str]:
        return list(self._targets)

    def get_data_dtype(self, key: str) -> str:
        return dtype_name(self.data[0][key].dtype)


def _dim_and_rank(key: str, array: np.ndarray, declared: tuple[int, int] | None) -> tuple[int, int]:
    dim = array.shape[-1] if array.ndim > 1 else declared[0] if declared else 0
    if declared and declared != (dim, array.ndim):
        raise UserError(f"{key!r} is declared with the dim and rank {declared}, but has the shape {array.shape}.")
    return dim, array.ndim
