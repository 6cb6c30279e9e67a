"""The base of corpora with random access: it keeps the order of the current epoch."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

import numpy as np

from returnn_tf.base.errors import UserError, located
from returnn_tf.datasets.core.dataset import Dataset
from returnn_tf.datasets.files.lists import examples

__all__ = ["PER_SEQUENCE_METHODS", "OrderedDataset", "OrderedReader", "checked_indices"]

PER_SEQUENCE_METHODS = "get_data", "get_seq_length", "get_tag", "load_seqs", "_load_seqs", "is_less_than_num_seqs"
"""If a user's subclass overrides one of these, reading many sequences at once would bypass it."""


class OrderedDataset(Dataset, ABC):
    """The base of a corpus whose sequences can be read in any order. Ordering, filters and shards are built in.

    A subclass sets `num_outputs`, and defines `get_data`, `get_total_num_seqs`, `corpus_tags` and `_sort_lengths`. The
    last gives an array with the length, or a stand-in for it, that each sequence of the corpus is sorted by.

    Args:
        **options: Those of `Dataset`.

    Example:
        >>> from returnn_tf.datasets import OrderedDataset
        >>> class Words(OrderedDataset):
        ...     words = ["three", "a", "to"]
        ...     def __init__(self, **options):
        ...         super().__init__(**options)
        ...         self.num_outputs = {"data": (256, 1)}
        ...     def get_total_num_seqs(self, *, fast=False):
        ...         return len(self.words)
        ...     def corpus_tags(self, indices):
        ...         return [self.words[index] for index in indices]
        ...     def _sort_lengths(self):
        ...         return np.array([len(word) for word in self.words])
        ...     def get_data(self, seq_idx, key):
        ...         return np.array(list(self.words[self.get_corpus_seq_idx(seq_idx)].encode()))
        >>> [seq.seq_tag for seq in Words(seq_ordering="sorted").sequences()]
        ['a', 'to', 'three']
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._order: np.ndarray | None = None
        self._index_by_tag: dict[str, int] = {}

    @abstractmethod
    def get_total_num_seqs(self, *, fast: bool = False) -> int: ...

    @abstractmethod
    def corpus_tags(self, indices: np.ndarray) -> list[str]:
        """The tags of the sequences with these corpus indices."""

    @abstractmethod
    def _sort_lengths(self) -> np.ndarray:
        """For every sequence the signed number that orderings sort by: its length, or a stand-in for that."""

    def locate(self, index: int) -> str:
        """Name the sequence with this corpus index for an error message."""
        return f"sequence {self.corpus_tags(np.array([index]))[0]!r}"

    def init_seq_order(
        self, epoch: int | None = None, seq_list: Sequence[str] | None = None, seq_order: Sequence[int] | None = None
    ) -> bool:
        super().init_seq_order(epoch)
        with located(f"dataset {self.name!r}"):
            if seq_order is not None:
                self._order = checked_indices(seq_order, self.get_total_num_seqs())
            else:
                self._order = None if seq_list is None else self._indices_of_tags(seq_list)
        return True

    def _indices_of_tags(self, tags: Sequence[str]) -> np.ndarray:
        self._index_by_tag = self._index_by_tag or {tag: index for index, tag in enumerate(self.get_all_tags())}
        try:
            return np.array([self._index_by_tag[tag] for tag in tags], np.int64)
        except KeyError as error:
            hint = f"The tags look like {examples(self._index_by_tag)}."
            raise UserError(f"no sequence has the tag {error}.", hint) from None

    def finish_epoch(self, *, free_resources: bool = False) -> None:
        super().finish_epoch(free_resources=free_resources)
        self._order = None
        if free_resources:
            self._index_by_tag = {}

    def get_current_seq_order(self) -> np.ndarray:
        """The corpus indices of this epoch; outside any epoch, those of the first."""
        if self._order is None:
            with located(f"dataset {self.name!r}"):
                self._order = self._order_of_epoch(self.epoch or 1, self.get_total_num_seqs(), self._sort_lengths)
        return self._order

    def supports_sharding(self) -> bool:
        return True

    @property
    def num_seqs(self) -> int:
        return len(self.get_current_seq_order())

    def get_tag(self, seq_idx: int) -> str:
        return self.corpus_tags(self.get_current_seq_order()[[seq_idx]])[0]

    def get_all_tags(self) -> list[str]:
        return self.corpus_tags(np.arange(self.get_total_num_seqs()))

    def have_corpus_seq_idx(self) -> bool:
        return True

    def get_corpus_seq_idx(self, seq_idx: int) -> int:
        return int(self.get_current_seq_order()[seq_idx])


def checked_indices(seq_order: Sequence[int], total: int) -> np.ndarray:
    order = np.array(seq_order, np.int64)
    if len(outside := order[(order < 0) | (order >= total)]):
        raise UserError(f"'seq_order' holds the index {outside[0]}, but there are {total} sequences.")
    return order


_Corpus = TypeVar("_Corpus", bound=OrderedDataset)


class OrderedReader(Generic[_Corpus]):
    """The part of an `EpochReader` that follows from the order alone."""

    def __init__(self, dataset: _Corpus) -> None:
        self._dataset = dataset
        self._order = dataset.get_current_seq_order()[: dataset.num_seqs]

    def tags(self, seqs: np.ndarray) -> list[str]:
        return self._dataset.corpus_tags(self._order[seqs])

    def corpus_indices(self, seqs: np.ndarray) -> np.ndarray:
        return self._order[seqs]

    def fraction_done(self, seq: int) -> float:
        return (seq + 1) / len(self._order)

    def locate(self, seq: int) -> str:
        return self._dataset.locate(int(self._order[seq]))
