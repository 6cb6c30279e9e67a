"""Load the sequences of a slow dataset in several processes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from returnn_tf.base.errors import UserError, unknown
from returnn_tf.datasets.combinators.round_robin import receive_all, round_robin, send_all
from returnn_tf.datasets.combinators.unknown_words import UnknownCounts, add_counts, take_unknown_counts
from returnn_tf.datasets.combinators.worker import Channel, Worker
from returnn_tf.datasets.combinators.wrapper import Wrapper, current_order
from returnn_tf.datasets.core.dataset import Dataset
from returnn_tf.datasets.core.options import at_least
from returnn_tf.datasets.core.sequence import DatasetSeq

__all__ = ["MultiProcDataset"]

_SEQS_PER_COUNT = 256  # A wrapper may not read an epoch to its end, so the counts travel as they grow.
_METHODS = "seq_order", "dedicated"
_OWN_OPTIONS = (
    "name",
    "chunking",
    "min_chunk_size",
    "context_window",
    "random_seed_offset",
    "_num_shards",
    "_shard_index",
)


class _Task(NamedTuple):
    """A worker's share of an epoch: either these corpus indices, or this shard."""

    epoch: int
    seq_order: list[int] | None = None
    num_shards: int = 1
    shard_index: int = 0
    is_whole_corpus: bool = False
    used_keys: frozenset[str] | None = None


class MultiProcDataset(Wrapper):
    """Each of `num_workers` processes makes its own `dataset`, and loads up to `buffer_size` sequences ahead.

    With the `sharding_method` "seq_order" they share out the dataset's order, which so stays as it is. With
    "dedicated" each reads a shard. Options that order or filter are handed on to `dataset`.
    """

    def __init__(
        self, dataset: Any, num_workers: int, buffer_size: int, *, sharding_method: str = "seq_order", **options: Any
    ) -> None:
        super().__init__(**{option: options.pop(option) for option in _OWN_OPTIONS if option in options})
        if sharding_method not in _METHODS:
            raise unknown("sharding_method", sharding_method, _METHODS)
        if isinstance(dataset, Dataset):
            raise UserError("each worker must open the files itself, so 'dataset' cannot be an object.", "Give a dict.")
        self.num_workers = at_least(1, "num_workers", num_workers)
        self.buffer_size = at_least(1, "buffer_size", buffer_size)
        self._spec, self._defaults = dataset, options
        self._is_dedicated = sharding_method == "dedicated"
        self.dataset = self._add_part(dataset, "in workers", sharded=True, **options)
        self._add_keys_of(self.dataset)
        self._estimated_num_seqs = self.dataset._estimated_num_seqs
        self._is_whole_corpus = False
        self._workers: list[Worker] = []
        self._num_busy = 0
        self._order: np.ndarray | None = None
        self._unknown_counts: UnknownCounts = {}

    # In a worker

    def _serve(self, channel: Channel) -> None:
        """For each task send the number of sequences if it is known, then the sequences and their unknown words."""
        dataset = self._make_part(self._spec, self.dataset.name, **self._defaults)
        while True:
            task: _Task = channel.receive()
            if task.is_whole_corpus:
                dataset.use_whole_corpus()
            if task.used_keys is not None:
                dataset.use_keys(task.used_keys)
            dataset.set_sharding(num_shards=task.num_shards, shard_index=task.shard_index)
            dataset.init_seq_order(epoch=task.epoch, seq_order=task.seq_order)
            channel.send(dataset._finite_num_seqs())
            send_all(channel, self._sequences_and_counts(dataset, channel))

    @staticmethod
    def _sequences_and_counts(dataset: Dataset, channel: Channel) -> Iterator[DatasetSeq]:
        for number, seq in enumerate(dataset.sequences(), 1):
            yield seq
            if number % _SEQS_PER_COUNT == 0 and (counts := take_unknown_counts(dataset)):
                channel.send(counts)
        channel.send(take_unknown_counts(dataset))

    # In the parent

    def _start(
        self, epoch: int, seq_list: Sequence[str] | None, seq_order: Sequence[int] | None
    ) -> Iterator[DatasetSeq]:
        numbers = range(self.num_workers)
        if self._is_dedicated and seq_list is None and seq_order is None:
            self._order = None
            total, first = self._num_shards * self.num_workers, self._shard_index * self.num_workers
            tasks = [_Task(epoch, None, total, first + number, self._is_whole_corpus) for number in numbers]
        else:
            self.dataset.init_seq_order(epoch=epoch, seq_list=seq_list, seq_order=seq_order)
            hint = "Set 'sharding_method' to 'dedicated'."
            self._order = current_order(self.dataset, needed_for="sharing out the work", otherwise=hint)
            tasks = [_Task(epoch, self._order[number :: self.num_workers].tolist()) for number in numbers]
        self._num_seqs = self._hand_out(tasks)
        return round_robin(map(self._results, numbers))

    def _hand_out(self, tasks: list[_Task]) -> int | None:
        """Returns the number of sequences, if the workers know it."""
        while len(self._workers) < self.num_workers:
            name = f"worker {len(self._workers) + 1} of {self.num_workers}"
            self._workers.append(Worker(self._serve, name=name, buffer_size=self.buffer_size))
        self._num_busy = self.num_workers
        for worker, task in zip(self._workers, tasks, strict=True):
            worker.send(task._replace(used_keys=self._used_keys))
        counts = [worker.receive(lambda: "its first sequence") for worker in self._workers]
        if self._order is None:
            return None if None in counts else sum(counts)
        if any(count not in (None, len(task.seq_order or ())) for count, task in zip(counts, tasks, strict=True)):
            message = f"{type(self.dataset).__name__} does not follow the 'seq_order' that it is given."
            raise UserError(message, "Set 'sharding_method' to 'dedicated'.")
        return len(self._order)

    def _results(self, number: int) -> Iterator[DatasetSeq]:
        source = None if self._order is None else self.dataset
        positions = slice(number, None, self.num_workers)
        for seq in receive_all(self._workers[number], source, positions, on_other=self._add_unknown_counts):
            if self._num_seqs is not None:
                seq.complete_frac = None  # The position in the whole epoch tells it better.
            yield seq
        self._num_busy -= 1

    def _add_unknown_counts(self, counts: UnknownCounts) -> None:
        add_counts(self._unknown_counts, counts)

    def _take_unknown_counts(self) -> UnknownCounts:
        counts, self._unknown_counts = self._unknown_counts, {}
        return counts

    def _stop(self) -> None:
        """Workers in the middle of an epoch are replaced; idle ones are kept, with their indexes."""
        super()._stop()
        if self._num_busy:
            self._dismiss()

    def _dismiss(self) -> None:
        self._num_busy = 0
        while self._workers:
            self._workers.pop().stop()

    def finish_epoch(self, *, free_resources: bool = False) -> None:
        super().finish_epoch(free_resources=free_resources)
        if free_resources:
            self._dismiss()

    def use_whole_corpus(self) -> None:
        super().use_whole_corpus()
        self._is_whole_corpus = True

    def have_corpus_seq_idx(self) -> bool:
        return self._order is not None

    def get_current_seq_order(self) -> np.ndarray:
        if self._order is None:
            raise NotImplementedError(f"the workers of {self!r} choose their sequences themselves")
        return self._order

    def get_corpus_seq_idx(self, seq_idx: int) -> int:
        return int(self.get_current_seq_order()[seq_idx])

    def get_all_tags(self) -> list[str]:
        return self.dataset.get_all_tags()

    def get_total_num_seqs(self, *, fast: bool = False) -> int:
        return self.dataset.get_total_num_seqs(fast=fast)
