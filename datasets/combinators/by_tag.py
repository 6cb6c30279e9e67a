"""Reading datasets by lists of sequence tags, as `MetaDataset` and `ConcatSeqsDataset` do."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from returnn_tf.base.errors import UserError
from returnn_tf.datasets.combinators.readers import Cursor
from returnn_tf.datasets.combinators.wrapper import Wrapper, load
from returnn_tf.datasets.core.dataset import Dataset
from returnn_tf.datasets.core.ordered import OrderedDataset, checked_indices
from returnn_tf.datasets.core.reader import Lengths
from returnn_tf.datasets.core.sequence import DatasetSeq
from returnn_tf.datasets.files.lists import examples

__all__ = ["TagListDataset", "TagLookup", "find_tags", "given_order"]


class TagLookup:
    """Makes `dataset` give the sequences with some of `tags`, and checks that it does.

    A row is a position in `tags`. `source` says in error messages where the tags are from.
    """

    def __init__(self, dataset: Dataset, tags: list[str], source: str) -> None:
        self.dataset = dataset
        self.tags = tags
        self.rows = np.zeros(0, np.int64)
        self._source = source

    @cached_property
    def _corpus_indices(self) -> np.ndarray | None:
        """Looked up once, so that an epoch costs one array look-up. A stream may not know its tags."""
        try:
            return find_tags(self.tags, self.dataset.get_all_tags())
        except NotImplementedError:
            return None

    def init_seq_order(self, epoch: int, rows: np.ndarray) -> None:
        """Start an epoch of the dataset that holds these rows."""
        self.rows = rows
        indices = None if self._corpus_indices is None else self._corpus_indices[rows]
        if indices is not None and (indices < 0).any():
            raise UserError(
                f"the dataset {self.dataset.name!r} lacks the sequence {self._tag(indices.argmin())!r} of "
                f"{self._source}; in all it lacks {(indices < 0).sum()} of this epoch's {len(rows)}.",
                f"Its tags look like {examples(self.dataset.get_all_tags())}.",
            )
        if isinstance(self.dataset, OrderedDataset):
            self.dataset.init_seq_order(epoch, seq_order=indices)
        else:
            self.dataset.init_seq_order(epoch=epoch, seq_list=[self.tags[row] for row in rows.tolist()])

    def load(self, seq_idx: int, keys: Mapping[str, str]) -> DatasetSeq:
        if not self.dataset.is_less_than_num_seqs(seq_idx):
            raise self.mismatch(seq_idx, None)
        seq = load(self.dataset, seq_idx, keys)
        self.check(seq_idx, [seq.seq_tag])
        return seq

    def cursor(self, keys: Sequence[str]) -> Cursor:
        is_reliable = isinstance(self.dataset, OrderedDataset)
        return Cursor(self.dataset, keys) if is_reliable else _CheckingCursor(self, keys)

    def check(self, first: int, found: Sequence[str]) -> None:
        for seq_idx, tag in enumerate(found, first):
            if tag != self._tag(seq_idx):
                raise self.mismatch(seq_idx, tag)

    def mismatch(self, seq_idx: int, found: str | None) -> UserError:
        return UserError(
            f"the dataset {self.dataset.name!r} {'ends' if found is None else f'gives {found!r}'} "
            f"where the sequence {self._tag(seq_idx)!r} of {self._source} is due.",
            "Either it lacks that sequence, or its class cannot follow a list of tags.",
        )

    def _tag(self, seq_idx: int | np.integer) -> str:
        return self.tags[self.rows[seq_idx]]


class _CheckingCursor(Cursor):
    def __init__(self, lookup: TagLookup, keys: Sequence[str]) -> None:
        super().__init__(lookup.dataset, keys)
        self._lookup = lookup

    def take(self, count: int) -> Lengths:
        first, lengths = self.position, super().take(count)
        self._check(first, self.position)
        return lengths

    def _ended(self, position: int) -> UserError:
        self._check(self.position, position)  # A skipped sequence would be the real cause.
        return self._lookup.mismatch(position, None)

    def _check(self, start: int, end: int) -> None:
        if start < end:
            self._lookup.check(start, self.reader.tags(np.arange(start, end)))


def find_tags(tags: Sequence[str], among: Sequence[str]) -> np.ndarray:
    """The position of each tag, or -1. Equal lists pair up one to one, also where a tag occurs twice."""
    if tags == among:
        return np.arange(len(tags))
    positions = dict(zip(among, itertools.count()))
    return np.fromiter(map(positions.get, tags, itertools.repeat(-1)), np.int64, len(tags))


def given_order(dataset: Dataset, seq_list: Sequence[str] | None, seq_order: Sequence[int] | None) -> np.ndarray | None:
    """The corpus indices that these arguments of `init_seq_order` ask for, if any."""
    if seq_order is not None:
        return checked_indices(seq_order, dataset.get_total_num_seqs())
    if seq_list is None:
        return None
    order = find_tags(seq_list, tags := dataset.get_all_tags())
    if (order < 0).any():
        missing = seq_list[int(order.argmin())]
        raise UserError(f"no sequence has the tag {missing!r}.", f"The tags look like {examples(tags)}.")
    return order


class TagListDataset(Wrapper):
    """A wrapper whose corpus is a list of tags, and whose epoch is an order of the rows of that list.

    A subclass defines `get_all_tags`, `_start_parts` and `_sequences_of_epoch`.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._order = np.zeros(0, np.int64)

    def _start_parts(self, epoch: int, given: np.ndarray | None) -> np.ndarray:
        """Start the parts on the `given` order, or else on one of its own, and return that order."""
        raise self._lacks("_start_parts")

    def _sequences_of_epoch(self) -> Iterator[DatasetSeq]:
        raise self._lacks("_sequences_of_epoch")

    def _start(
        self, epoch: int, seq_list: Sequence[str] | None, seq_order: Sequence[int] | None
    ) -> Iterator[DatasetSeq]:
        self._order = self._start_parts(epoch, given_order(self, seq_list, seq_order))
        self._num_seqs = len(self._order)
        return self._sequences_of_epoch()

    def get_current_seq_order(self) -> np.ndarray:
        return self._order

    def have_corpus_seq_idx(self) -> bool:
        return True

    def get_corpus_seq_idx(self, seq_idx: int) -> int:
        return int(self._order[seq_idx])

    def get_tag(self, seq_idx: int) -> str:
        return self.get_all_tags()[self._order[seq_idx]]
