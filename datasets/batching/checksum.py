"""Checksums of the batches that an epoch has had, by which a resumed run notices that its data has changed."""

from __future__ import annotations

import enum
from array import array
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import xxhash

from returnn_tf.datasets.core.dataset import Dataset

__all__ = ["Change", "DataChanged", "EpochChecksum", "Sums"]


class Sums(NamedTuple):
    """Of the order of the whole epoch, where the dataset knows it ahead, and of the batches up to some point."""

    order: int
    tags: int
    values: int


class Change(enum.IntEnum):
    """What a second reading of the batches has found, from the harmless to the certain."""

    NONE = 0
    UNSURE = 1
    """The same sequences have other values. Only a further reading shows whether the dataset draws them at random."""
    CERTAIN = 2


class DataChanged(Exception):
    """Comes out of a feed in place of the first batch that has not been trained on."""

    def __init__(self, change: Change) -> None:
        super().__init__(change)
        self.change = change


class EpochChecksum:
    """A feed calls `begin`, then `add` for each batch of this worker from the epoch's first, and then `finish`."""

    def __init__(self) -> None:
        self._order = 0
        self._tags, self._values = array("Q", [0]), array("Q", [0])  # after 0, 1, 2, ... batches
        self._expected: tuple[int, Sums] | None = None
        self._earlier_reading: Sums | None = None

    def after(self, num_batches: int) -> Sums:
        """The sums of the first `num_batches`, or of all if the epoch has fewer."""
        index = min(num_batches, len(self._values) - 1)
        return Sums(self._order, self._tags[index], self._values[index])

    def expect(self, num_batches: int, sums: Sums | None) -> None:
        """Let the next feed raise `DataChanged` unless its first `num_batches` have these `sums`."""
        self._expected = (num_batches, sums) if sums and num_batches else None

    def begin(self, dataset: Dataset) -> None:
        self._order, self._tags, self._values = 0, array("Q", [0]), array("Q", [0])
        with suppress(NotImplementedError):
            order = dataset.get_current_seq_order()
            self._order = _hash(len(order) if isinstance(order, range) else np.asarray(order, np.int64), 0)

    def add(self, tags: Sequence[str], arrays: Mapping[str, np.ndarray]) -> None:
        values = self._values[-1]
        for key in sorted(arrays):
            values = _hash(arrays[key], values)
        self._tags.append(_hash(list(tags), self._tags[-1]))
        self._values.append(values)
        if self._expected and self._expected[0] < len(self._values):
            self.finish()

    def finish(self) -> None:
        if self._expected:
            (num_batches, expected), self._expected = self._expected, None
            if change := self._compare(self.after(num_batches), expected):
                raise DataChanged(change)

    def _compare(self, found: Sums, expected: Sums) -> Change:
        earlier, self._earlier_reading = self._earlier_reading, found
        if found.order != expected.order:
            return Change.CERTAIN
        if found.values == expected.values:  # Tags may be paths, which change when a job copies its data.
            return Change.NONE
        if found.tags != expected.tags or found == earlier:
            return Change.CERTAIN
        return Change.NONE if earlier else Change.UNSURE


def _hash(value: object, seed: int) -> int:
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return xxhash.xxh3_64_intdigest(np.ascontiguousarray(value).data, seed)
    return xxhash.xxh3_64_intdigest(ascii(value.tolist() if isinstance(value, np.ndarray) else value).encode(), seed)
