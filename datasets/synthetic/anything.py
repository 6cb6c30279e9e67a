"""Zeros for whatever sequences are asked for."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from returnn_tf.base.errors import UserError
from returnn_tf.datasets.core.dataset import Dataset

__all__ = ["AnythingDataset"]


class AnythingDataset(Dataset):
    """Zeros under any tag, to fill a key of a `MetaDataset` that a network declares but does not need.

    `data_keys` has for each key a dict with "shape", "dim", "dtype" and perhaps "sparse". An axis of size None gets one
    frame. On its own, the dataset has no end.
    """

    def __init__(self, *, data_keys: Mapping[str, Mapping[str, Any]], **options: Any) -> None:
        super().__init__(**options)
        for key, described in data_keys.items():
            if missing := [option for option in ("shape", "dim", "dtype") if option not in described]:
                raise UserError(f"the option {missing[0]!r} is missing.", where=f"data_keys[{key!r}]")
        self._described = data_keys
        self.num_outputs = {key: (each["dim"], len(each["shape"])) for key, each in data_keys.items()}
        self._tags: Sequence[str] | None = None

    def init_seq_order(
        self, epoch: int | None = None, seq_list: Sequence[str] | None = None, seq_order: Sequence[int] | None = None
    ) -> bool:
        super().init_seq_order(epoch)
        self._tags = seq_list if seq_order is None else [f"seq-{index}" for index in seq_order]
        return True

    @property
    def num_seqs(self) -> int:
        if self._tags is None:
            raise NotImplementedError(f"{self!r} has no end")
        return len(self._tags)

    def is_less_than_num_seqs(self, n: int) -> bool:
        return self._tags is None or n < len(self._tags)

    def get_tag(self, seq_idx: int) -> str:
        return super().get_tag(seq_idx) if self._tags is None else self._tags[seq_idx]

    def get_data(self, seq_idx: int, key: str) -> np.ndarray:
        shape, dtype = [size or 1 for size in self._described[key]["shape"]], self.get_data_dtype(key)
        return np.zeros(shape, str if dtype == "string" else dtype)

    def get_data_shape(self, key: str) -> list[int | None]:
        return list(self._described[key]["shape"][1:])

    def get_data_dtype(self, key: str) -> str:
        return self._described[key]["dtype"]

    def is_data_sparse(self, key: str) -> bool:
        return self._described[key].get("sparse", False)
