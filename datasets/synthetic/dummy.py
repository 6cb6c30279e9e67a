"""Sawtooth numbers of any shape, to try out a config."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from returnn_tf.base.errors import UserError
from returnn_tf.datasets.core.sequence import DatasetSeq
from returnn_tf.datasets.synthetic.generating import GeneratingDataset

__all__ = ["DummyDataset", "DummyDatasetMultipleDataKeys", "DummyDatasetMultipleSequenceLength"]

_Lengths = int | Mapping[str, int]


class DummyDataset(GeneratingDataset):
    """One counter starts at the corpus index and runs through all values of all keys.

    A label is the counter modulo the number of classes, and a feature is (counter % input_max_value + input_shift) *
    input_scale, by default between -0.5 and 0.5.
    """

    def __init__(
        self,
        input_dim: int | None,
        output_dim: int | Mapping[str, Any],
        num_seqs: float,
        seq_len: _Lengths = 2,
        input_max_value: float = 10.0,
        input_shift: float | None = None,
        input_scale: float | None = None,
        **options: Any,
    ) -> None:
        super().__init__(input_dim, output_dim, num_seqs, **options)
        self.seq_len = dict(seq_len) if isinstance(seq_len, Mapping) else dict.fromkeys(self.num_outputs, seq_len)
        if self.seq_len.keys() != self.num_outputs.keys():
            raise UserError(f"'seq_len' has the keys {sorted(self.seq_len)}, not {sorted(self.num_outputs)}.")
        self._period = input_max_value
        self._shift = -input_max_value / 2 if input_shift is None else input_shift
        self._scale = 1 / input_max_value if input_scale is None else input_scale

    def generate_seq(self, seq_idx: int) -> DatasetSeq:
        data: dict[str, np.ndarray] = {}
        start = seq_idx
        for key, (dim, rank) in self.num_outputs.items():
            width = 1 if rank == 1 else dim // self.window if key == "data" else dim
            counter = np.arange(start, start := start + self.seq_len[key] * width)
            if rank == 1:
                data[key] = (counter % dim).astype(np.int32)
            else:
                data[key] = ((counter % self._period + self._shift) * self._scale).astype(np.float32).reshape(-1, width)
        return DatasetSeq(seq_idx, data)


class DummyDatasetMultipleSequenceLength(DummyDataset):
    """By default "data" has 10 frames and "classes" 20."""

    def __init__(
        self, input_dim: int, output_dim: Any, num_seqs: float, seq_len: _Lengths | None = None, **options: Any
    ) -> None:
        super().__init__(input_dim, output_dim, num_seqs, seq_len or {"data": 10, "classes": 20}, **options)


class DummyDatasetMultipleDataKeys(DummyDataset):
    """`output_dim` describes all the `data_keys`, which the counter runs through in their order."""

    def __init__(
        self,
        output_dim: Mapping[str, Any],
        num_seqs: float,
        seq_len: _Lengths | None = None,
        data_keys: Sequence[str] | None = None,
        **options: Any,
    ) -> None:
        keys = data_keys or ["data", "classes"]
        if not isinstance(output_dim, Mapping) or set(output_dim) != set(keys):
            raise UserError(f"'output_dim' must be a dict with the keys {list(keys)}, not {output_dim!r}.")
        super().__init__(None, {key: output_dim[key] for key in keys}, num_seqs, seq_len or 20, **options)
