"""Which batches of a pass go to this worker's devices, step by step."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing

from returnn_tf.base import UserError
from returnn_tf.base.log import log
from returnn_tf.datasets import BatchOptions, EpochStats
from returnn_tf.datasets.batching.feed import Batch, Feed
from returnn_tf.engine.data import Source
from returnn_tf.engine.device_prefetch import copied, copied_ahead
from returnn_tf.engine.strategy import Strategy
from returnn_tf.tensor import Template

__all__ = ["BatchSharding"]


class BatchSharding:
    """The batches from step `steps_done` on. Earlier ones are loaded only for a checksum, other workers' never.

    A device that has run out of batches must still take part in each step, and gets the epoch's first as a filler.
    With `gpus`, which names each device, the batches are copied there ahead of their step.
    """

    def __init__(
        self,
        source: Source,
        templates: Mapping[str, Template],
        options: BatchOptions,
        strategy: Strategy,
        steps_done: int,
        gpus: Sequence[str] = (),
    ) -> None:
        self._source, self._strategy = source, strategy
        self._turn, self._num_turns = (strategy.rank, strategy.num_workers) if source.split == "batches" else (0, 1)
        if source.split == "sequences":
            # Each worker cuts its shard out of the order that it has drawn itself.
            dataset, what = source.dataset, f"the seed of the dataset {source.name!r}"
            seed = dataset.random_seed_offset if dataset.fixed_random_seed is None else dataset.fixed_random_seed
            strategy.require_same(
                seed, what, "Their shards would overlap and leave data out. Do not set it by the rank."
            )
        self._start = steps_done * len(strategy.devices) * self._num_turns
        self._feed = Feed(source.dataset, templates, options, lambda number: not number or self._is_own(number))
        if source.checksum:
            source.checksum.begin(source.dataset)
            self._feed.sum_up(source.checksum, lambda number: number % self._num_turns == self._turn)
        self._batches = self._own_batches()
        self._first: Batch | None = None
        self._gpus = gpus
        self._copied = copied_ahead(self._take_from_host, gpus) if gpus else None

    def take(self) -> list[Batch]:
        """A batch for each device. At the end there are fewer, and then none."""
        return next(self._copied, []) if self._copied else self._take_from_host()

    def filled_up(self, batches: list[Batch]) -> list[Batch]:
        if not self._first:
            hint = "Use fewer workers, or 'data': 'batches' in tf_distribute."
            raise UserError("this worker's shard has no batch.", hint, f"dataset {self._source.name!r}")
        if self._gpus:  # TensorFlow optimises a step anew for arguments on other devices.
            return batches + [copied(self._first, gpu) for gpu in self._gpus[len(batches) :]]
        return batches + [self._first] * (len(self._strategy.devices) - len(batches))

    def stats(self) -> EpochStats:
        """Of all workers, once they are through."""
        own = self._feed.stats
        counts = {name: value for name, value in vars(own).items() if name not in ("dropped", "lengths")}
        first_tags = self._first.tags if self._first else []
        if self._source.split == "batches":
            hint = "Workers that take turns need the same data in the same order. Is a seed set by the worker's rank?"
            what = f"the plan of the dataset {self._source.name!r}"
            self._strategy.require_same([*counts.values(), *first_tags], what, hint)
            return own
        if self._source.split == "seeds" and self._strategy.exchange(first_tags).count(first_tags) > 1:
            log.warning("workers with different seeds began with the same sequences. Is the seq_ordering random?")
        totals: Counter[str] = Counter()
        dropped: Counter[tuple[str, str]] = Counter()
        for their_counts, their_dropped in self._strategy.exchange([counts, list(own.dropped.items())]):
            totals.update(their_counts)
            dropped.update({(unit, reason): count for (unit, reason), count in their_dropped})
        return EpochStats(**totals, dropped=dropped, lengths=own.lengths)

    def close(self) -> None:
        if self._copied:
            self._copied.close()
        self._batches.close()

    def _take_from_host(self) -> list[Batch]:
        return list(itertools.islice(self._batches, len(self._strategy.devices)))

    def _is_own(self, number: int) -> bool:
        return number >= self._start and number % self._num_turns == self._turn

    def _own_batches(self) -> Generator[Batch, None, None]:
        with closing(self._feed.batches(prefetch=self._source.prefetch)) as batches:
            self._first = next(batches, None)
            if self._first and self._is_own(0):
                yield self._first
            yield from batches
