"""The base of corpora with random access whose lengths show only when a sequence is read."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from returnn_tf.base.errors import unknown
from returnn_tf.datasets.core.ordered import OrderedDataset
from returnn_tf.datasets.core.sequence import DatasetSeq

__all__ = ["OnDemandDataset"]


class OnDemandDataset(OrderedDataset):
    """A subclass reads runs of sequences, so it can work ahead. Any position can be asked for at any time."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._rewind()

    @abstractmethod
    def _read(self, indices: np.ndarray) -> Iterator[dict[str, np.ndarray]]:
        """The data of the sequences with these corpus indices, lazily."""

    def _rewind(self) -> None:
        self._loaded: dict[int, DatasetSeq] = {}
        self._runs: dict[int, Iterator[dict[str, np.ndarray]]] = {}  # at most one, by the position that it gives next

    def init_seq_order(
        self, epoch: int | None = None, seq_list: Sequence[str] | None = None, seq_order: Sequence[int] | None = None
    ) -> bool:
        self._rewind()
        return super().init_seq_order(epoch, seq_list, seq_order)

    def finish_epoch(self, *, free_resources: bool = False) -> None:
        super().finish_epoch(free_resources=free_resources)
        self._rewind()

    def _load_seqs(self, start: int, end: int) -> None:
        wanted = range(start, min(end, self.num_seqs))
        self._loaded = {seq_idx: self._loaded.get(seq_idx) or self._next(seq_idx) for seq_idx in wanted}

    def _next(self, seq_idx: int) -> DatasetSeq:
        run = self._runs.pop(seq_idx, None) or self._read(self.get_current_seq_order()[seq_idx:])
        seq = DatasetSeq(seq_idx, next(run), seq_tag=self.get_tag(seq_idx))
        self._runs = {seq_idx + 1: run}
        return seq

    def _seq(self, seq_idx: int) -> DatasetSeq:
        if not 0 <= seq_idx < self.num_seqs:
            raise IndexError(f"this epoch of {self!r} has no sequence {seq_idx}")
        if seq_idx not in self._loaded:
            self.load_seqs(seq_idx, seq_idx + 1)
        return self._loaded[seq_idx]

    def get_data(self, seq_idx: int, key: str) -> np.ndarray:
        if key not in self.get_data_keys():
            raise unknown("data key", key, self.get_data_keys())
        return self._seq(seq_idx).features[key]

    def get_seq_length(self, seq_idx: int) -> dict[str, int]:
        return self._seq(seq_idx).num_frames

    def have_get_corpus_seq(self) -> bool:
        return True

    def get_corpus_seq(self, corpus_seq_idx: int) -> DatasetSeq:
        indices = np.array([corpus_seq_idx])
        return DatasetSeq(corpus_seq_idx, next(self._read(indices)), seq_tag=self.corpus_tags(indices)[0])
