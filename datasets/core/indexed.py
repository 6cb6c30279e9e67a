"""The base of corpora whose lengths are known, which are batched and read with array operations."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Collection, Iterator

import numpy as np

from returnn_tf.base.errors import unknown
from returnn_tf.datasets.core.ordered import PER_SEQUENCE_METHODS, OrderedDataset, OrderedReader
from returnn_tf.datasets.core.reader import EpochReader, Lengths
from returnn_tf.datasets.core.sequence import DatasetSeq

__all__ = ["IndexedDataset"]

_BLOCK_SIZE = 8192


class IndexedDataset(OrderedDataset):
    """The base of a corpus whose lengths are known before its data is read. It is the fastest one.

    Batches are planned from the lengths, and each is read with one call. A subclass sets `num_outputs`, and defines
    `get_total_num_seqs`, `corpus_tags`, `corpus_lengths` and `corpus_frames`, which take arrays of corpus indices.

    Args:
        **options: Those of `Dataset`.

    Example:
        >>> from returnn_tf.datasets import IndexedDataset
        >>> class Ramps(IndexedDataset):
        ...     def __init__(self, **options):
        ...         super().__init__(**options)
        ...         self.num_outputs, self.lengths = {"data": (3, 1)}, np.array([3, 1, 2])
        ...     def get_total_num_seqs(self, *, fast=False):
        ...         return len(self.lengths)
        ...     def corpus_tags(self, indices):
        ...         return [f"ramp-{index}" for index in indices]
        ...     def corpus_lengths(self, key):
        ...         return self.lengths
        ...     def corpus_frames(self, key, indices, starts, counts):
        ...         return np.concatenate([np.arange(start, start + count) for start, count in zip(starts, counts)])
        >>> [seq.features["data"].tolist() for seq in Ramps(seq_ordering="sorted").sequences()]
        [[0], [0, 1], [0, 1, 2]]
    """

    @abstractmethod
    def corpus_lengths(self, key: str) -> np.ndarray:
        """The length of every sequence, as signed integers. This is called often, so keep the array."""

    @abstractmethod
    def corpus_frames(self, key: str, indices: np.ndarray, starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Of each sequence `count` frames from `start` on, joined along axis 0."""

    def _sort_lengths(self) -> np.ndarray:
        return self.corpus_lengths(self.get_data_keys()[0])

    def epoch_reader(self, keys: Collection[str]) -> EpochReader:
        # Reading in bulk would skip a subclass's own handling of single sequences.
        if self._overrides(IndexedDataset, *PER_SEQUENCE_METHODS):
            return super().epoch_reader(keys)
        return _BulkReader(self)

    def get_num_timesteps(self) -> int:
        """The frames of the first data key in the whole corpus."""
        return int(self._sort_lengths().sum())

    def get_data(self, seq_idx: int, key: str) -> np.ndarray:
        if key not in self.get_data_keys():
            raise unknown("data key", key, self.get_data_keys())
        return self._whole(key, self.get_corpus_seq_idx(seq_idx))

    def _whole(self, key: str, index: int) -> np.ndarray:
        indices = np.array([index])
        return self.corpus_frames(key, indices, np.zeros(1, np.int64), self.corpus_lengths(key)[indices])

    def have_get_corpus_seq(self) -> bool:
        return True

    def get_corpus_seq(self, corpus_seq_idx: int) -> DatasetSeq:
        data = {key: self._whole(key, corpus_seq_idx) for key in self.get_data_keys()}
        return DatasetSeq(corpus_seq_idx, data, seq_tag=self.corpus_tags(np.array([corpus_seq_idx]))[0])

    def get_seq_length(self, seq_idx: int) -> dict[str, int]:
        index = self.get_corpus_seq_idx(seq_idx)
        return {key: int(self.corpus_lengths(key)[index]) for key in self.get_data_keys()}


class _BulkReader(OrderedReader[IndexedDataset]):
    def length_blocks(self) -> Iterator[Lengths]:
        lengths = {key: self._dataset.corpus_lengths(key) for key in self._dataset.get_data_keys()}
        for start in range(0, len(self._order), _BLOCK_SIZE):
            indices = self._order[start : start + _BLOCK_SIZE]
            yield {key: values[indices].astype(np.int64) for key, values in lengths.items()}

    def frames(self, key: str, seqs: np.ndarray, starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
        return self._dataset.corpus_frames(key, self._order[seqs], starts, counts)

    def release(self, seq: int) -> None:
        """Nothing is kept."""
