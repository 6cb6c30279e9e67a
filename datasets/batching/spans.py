"""Batches as spans of positions, for scripts that load the sequences of each batch themselves."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from returnn_tf.datasets.batching.options import BatchOptions
from returnn_tf.datasets.batching.planner import BatchPlanner

if TYPE_CHECKING:
    from returnn_tf.datasets.core.dataset import Dataset

__all__ = ["BatchSpan", "BatchSpans"]


class BatchSpan(NamedTuple):
    """A batch takes its frames from the sequences from `start_seq` to before `end_seq`."""

    start_seq: int
    end_seq: int


class BatchSpans:
    """A queue of the batches of the current epoch, which are planned as they are asked for."""

    def __init__(self, dataset: Dataset, options: BatchOptions) -> None:
        self._spans = _plan(dataset, options)
        self._ahead: list[BatchSpan] = []

    def peek_next_n(self, n: int) -> list[BatchSpan]:
        self._ahead += itertools.islice(self._spans, max(n - len(self._ahead), 0))
        return self._ahead[:n]

    def advance(self, n: int) -> None:
        del self._ahead[: len(self.peek_next_n(n))]

    def has_more(self) -> bool:
        return bool(self.peek_next_n(1))


def _plan(dataset: Dataset, options: BatchOptions) -> Iterator[BatchSpan]:
    keys = dataset.get_data_keys()
    positions = itertools.takewhile(dataset.is_less_than_num_seqs, itertools.count())
    # One sequence at a time, because a stream cannot go back to those that a larger block has passed.
    lengths = ({key: np.array([size]) for key, size in dataset.get_seq_length(seq).items()} for seq in positions)
    for pieces in BatchPlanner(options, keys=keys, timed_keys=keys).plan(lengths):
        yield BatchSpan(int(pieces.seqs[0]), int(pieces.seqs[-1]) + 1)
