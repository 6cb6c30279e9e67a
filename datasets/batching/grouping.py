"""The rules of RETURNN's PyTorch engine that place one sequence at a time: limits that vary, and length buckets."""

from __future__ import annotations

import bisect
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from returnn_tf.base.blame import user_code
from returnn_tf.base.errors import unknown
from returnn_tf.datasets.batching.options import UNLIMITED, BatchOptions, Buckets, value_for
from returnn_tf.datasets.batching.pieces import Pieces

__all__ = ["BucketFilling", "split_by_limits"]


def split_by_limits(
    pieces: Pieces, options: BatchOptions, progress: Callable[[int], dict[str, Any]]
) -> Iterator[Pieces]:
    """Runs of `pieces`. One ends before the piece that would break a limit, as that is at the piece's `progress`."""
    start, longest, totals = 0, Counter[str](), Counter[str]()
    for index, seq in enumerate(pieces.seqs.tolist()):
        limits = options.at(**progress(seq))
        lengths = {key: int(counts[index]) for key, counts in pieces.counts.items()}
        with user_code("config key 'packed_batch_cost'"):
            amounts = lengths | {name: cost(lengths) for name, cost in (options.packed_batch_cost or {}).items()}
        rows = index - start + 1
        fits = (
            rows <= limits.max_rows
            and all(max(longest[k], n) * rows <= value_for(limits.batch_size, k, UNLIMITED) for k, n in lengths.items())
            and all(totals[k] + n <= value_for(limits.packed_batch_size, k, UNLIMITED) for k, n in amounts.items())
        )
        if rows > 1 and not fits:
            yield pieces[start:index]
            start, longest, totals = index, Counter(), Counter()
        longest |= Counter(lengths)
        totals.update(amounts)
    yield pieces[start:]


class BucketFilling:
    """One epoch's way through `buckets`. A bucket becomes a batch when it is full, or when the epoch ends."""

    def __init__(self, buckets: Buckets, epoch: int, fraction_done: Callable[[int], float | None]) -> None:
        self._buckets, self._fraction_done = buckets, fraction_done
        self._fractions_in_order: deque[float | None] = deque()
        self._bounds, self._capacities = zip(*sorted(map(tuple, buckets.buckets)), strict=True)
        self._contents: list[list[Pieces]] = [[] for _ in self._bounds]
        self._random = np.random.default_rng([epoch, (buckets.seed or 0) % 2**32])
        self._newest_seq = 0

    def is_too_long(self, pieces: Pieces) -> np.ndarray:
        if self._buckets.length_key not in pieces.counts:
            raise unknown("length_key", self._buckets.length_key, pieces.counts)
        return pieces.counts[self._buckets.length_key] > self._bounds[-1]

    def batches(self, blocks: Iterable[Pieces]) -> Iterator[Pieces]:
        for pieces in blocks:
            for index, length in enumerate(pieces.counts[self._buckets.length_key].tolist()):
                bucket = bisect.bisect_left(self._bounds, length)
                if self._random.random() < self._buckets.random_bucket_prob:
                    bucket = int(self._random.integers(bucket, len(self._bounds)))
                self._newest_seq = int(pieces.seqs[index])
                self._fractions_in_order.append(self._fraction_done(self._newest_seq))
                self._contents[bucket].append(pieces[index : index + 1])
                if len(self._contents[bucket]) == self._capacities[bucket]:
                    yield self._emptied(bucket)
        yield from (self._emptied(bucket) for bucket, content in enumerate(self._contents) if content)

    def take_fraction(self, batch: Pieces) -> float | None:
        """The share of the epoch that is done after `batch`. Call it once for each batch, in their order."""
        in_order = [self._fractions_in_order.popleft() for _ in range(len(batch))]
        return in_order[-1] if self._buckets.monotonic else self._fraction_done(int(batch.seqs[-1]))

    def still_needed(self) -> Callable[[int], bool]:
        """Tells the sequences that can be in a later batch."""
        waiting = {int(piece.seqs[0]) for content in self._contents for piece in content}
        return lambda seq: seq >= self._newest_seq or seq in waiting

    def _emptied(self, bucket: int) -> Pieces:
        (first, *others), self._contents[bucket] = self._contents[bucket], []
        return sum(others, first)
