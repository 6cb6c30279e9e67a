"""The base of datasets that make one sequence at a time."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from returnn_tf.base.errors import UserError, located, unknown
from returnn_tf.datasets.core.dataset import Dataset
from returnn_tf.datasets.core.sequence import DatasetSeq, dtype_name

__all__ = ["CachedDataset2"]


class CachedDataset2(Dataset):
    """The base of a dataset that makes one sequence at a time. It is the simplest one to subclass.

    A subclass defines `_collect_single_seq(seq_idx)`, which returns a `DatasetSeq`, or None after the last. That is
    called once for each position, in order, except those that the caller skips. If the subclass knows the length of
    an epoch, it sets `_num_seqs` after calling `init_seq_order` of this class. Only the sequences from the start of
    the last `load_seqs` on are kept, so an epoch can only be read forwards.

    Args:
        **options: Those of `Dataset`.

    Example:
        >>> from returnn_tf.datasets import CachedDataset2, DatasetSeq
        >>> class Counting(CachedDataset2):
        ...     def _collect_single_seq(self, seq_idx):
        ...         return DatasetSeq(seq_idx, {"data": range(seq_idx + 1)}) if seq_idx < 3 else None
        >>> dataset = Counting()
        >>> _ = dataset.init_seq_order(epoch=1)
        >>> [seq.features["data"].tolist() for seq in dataset.sequences()]
        [[0], [0, 1], [0, 1, 2]]
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._example: DatasetSeq | None = None
        self._rewind()

    def _collect_single_seq(self, seq_idx: int) -> DatasetSeq | None:
        """The sequence at this position of the epoch, or None past its end."""
        raise self._lacks("_collect_single_seq")

    def _rewind(self) -> None:
        self.added_data: list[DatasetSeq] = []
        self.expected_load_seq_start = 0
        self.reached_final_seq = False
        self._num_seqs: int | None = None
        self._num_frames: Counter[str] = Counter()

    def init_seq_order(
        self, epoch: int | None = None, seq_list: Sequence[str] | None = None, seq_order: Sequence[int] | None = None
    ) -> bool:
        super().init_seq_order(epoch, seq_list, seq_order)
        self._rewind()
        return True

    def finish_epoch(self, *, free_resources: bool = False) -> None:
        super().finish_epoch(free_resources=free_resources)
        self.added_data = []

    @property
    def num_seqs(self) -> int:
        if self._num_seqs is not None:
            return self._num_seqs
        if self.epoch is None:
            return 0
        raise NotImplementedError(f"the length of an epoch of {self!r} is not known before its end")

    def is_less_than_num_seqs(self, n: int) -> bool:
        if n < self.expected_load_seq_start:
            return True
        try:
            return n < self.num_seqs
        except NotImplementedError:
            self._load_seqs(self.expected_load_seq_start, n + 1)
            return self._get_seq(n) is not None

    def get_num_timesteps(self) -> Any:
        """What the subclass has set as `_num_timesteps`, or after a whole epoch the frames of each key."""
        if self._num_timesteps:
            return self._num_timesteps
        if not self.reached_final_seq:
            raise NotImplementedError(f"the frames of {self!r} are not known before the end of an epoch")
        return dict(self._num_frames)

    def get_complete_frac(self, seq_idx: int, *, allow_only_lr_suitable: bool = False) -> float | None:
        if (seq := self._get_seq(seq_idx)) and seq.complete_frac is not None:
            return seq.complete_frac
        return super().get_complete_frac(seq_idx, allow_only_lr_suitable=allow_only_lr_suitable)

    # Sequences

    def _load_seqs(self, start: int, end: int) -> None:
        if start < self.expected_load_seq_start:
            raise RuntimeError(f"{self!r} is at sequence {self.expected_load_seq_start} and cannot go back to {start}")
        del self.added_data[: start - self.expected_load_seq_start]
        self.expected_load_seq_start = start
        for seq_idx in range(start + len(self.added_data), end):
            if self.reached_final_seq or not self._collect(seq_idx):
                return

    def _collect(self, seq_idx: int) -> bool:
        promised = self._finite_num_seqs() if self.epoch is not None else None
        if promised is not None and seq_idx >= promised:
            return False
        if (seq := self._collect_single_seq(seq_idx)) is None:
            # The subclass may just have learnt the true length.
            if promised is not None and seq_idx < (promised := self.num_seqs):
                raise UserError(f"it ends after {seq_idx} of its {promised} sequences.", where=f"dataset {self.name!r}")
            self._num_seqs, self.reached_final_seq = seq_idx, True
            return False
        self.added_data.append(seq)
        self._example = self._example or seq
        for key, count in seq.num_frames.items():
            self._num_frames[key] += count
        self.reached_final_seq = seq_idx + 1 == promised
        return True

    def _get_seq(self, seq_idx: int) -> DatasetSeq | None:
        """The sequence, if it is loaded."""
        position = seq_idx - self.expected_load_seq_start
        return self.added_data[position] if 0 <= position < len(self.added_data) else None

    def _seq(self, seq_idx: int) -> DatasetSeq:
        if (seq := self._get_seq(seq_idx)) is None:
            self.load_seqs(min(self.expected_load_seq_start, seq_idx), seq_idx + 1)
            if (seq := self._get_seq(seq_idx)) is None:
                raise IndexError(f"this epoch of {self!r} has no sequence {seq_idx}")
        return seq

    def get_data(self, seq_idx: int, key: str) -> np.ndarray:
        seq = self._seq(seq_idx)
        if key not in seq.features:
            with located(f"sequence {seq.seq_tag!r}"):
                raise unknown("data key", key, seq.features)
        return seq.features[key]

    def get_seq_length(self, seq_idx: int) -> dict[str, int]:
        return self._seq(seq_idx).num_frames

    def get_tag(self, seq_idx: int) -> str:
        return self._seq(seq_idx).seq_tag

    # Data keys: what `num_outputs` does not say, the first sequence shows.

    def _example_data(self) -> dict[str, np.ndarray]:
        if self._example is None:
            self.load_seqs(self.expected_load_seq_start, self.expected_load_seq_start + 1)
        return self._example.features if self._example else {}

    def get_data_keys(self) -> list[str]:
        return sorted(self._example_data() or self.num_outputs)

    def get_target_list(self) -> list[str]:
        return [key for key in self.get_data_keys() if key != "data"]

    def get_data_dtype(self, key: str) -> str:
        if (array := self._example_data().get(key)) is None:
            return super().get_data_dtype(key)
        return dtype_name(array.dtype)

    def _dim_and_rank(self, key: str) -> tuple[int, int]:
        if key in self.num_outputs or (array := self._example_data().get(key)) is None:
            return super()._dim_and_rank(key)
        return array.shape[-1] if array.ndim > 1 else 1, array.ndim
