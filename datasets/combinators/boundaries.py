"""Read sequences that are made of several members end to end, which may be cut or stretched where they meet."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from returnn_tf.base.errors import UserError, unknown
from returnn_tf.datasets.combinators.readers import CombinedReader, Cursor
from returnn_tf.datasets.core.options import at_least
from returnn_tf.datasets.core.ragged import offsets, ranges
from returnn_tf.datasets.core.reader import Lengths

__all__ = ["Boundaries", "JoinedReader"]


@dataclass(frozen=True)
class Boundaries:
    """By data key, what happens to each member but the last, in this order. Stretching repeats the last frame."""

    postfixes: Mapping[str, int]  # It must end with this label, which is removed.
    multiples: Mapping[str, int]  # It is stretched to a multiple of this length.
    rates: Mapping[str, tuple[str, int]]  # It is cut or stretched to so many frames for each frame of another key.

    def check(self, keys: Collection[str]) -> None:
        for key in (*self.postfixes, *self.multiples, *self.rates, *(other for other, _ in self.rates.values())):
            if key not in keys:
                raise unknown("data key", key, keys)
        for multiple in self.multiples.values():
            at_least(1, "repeat_in_between_last_frame_up_to_multiple_of", multiple)
        for _, rate in self.rates.values():
            at_least(1, "pad_narrow_data_to_multiple_of_target_len", rate)

    def lengths(self, key: str, original: Lengths, is_inner: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each member, how many of its frames may be used, and how many it takes up in the whole."""
        usable = taken = original[key] - (is_inner & (key in self.postfixes))
        if key in self.multiples:
            taken = usable + -usable % self.multiples[key]
        if key in self.rates:
            other, rate = self.rates[key]
            taken = original[other] * rate
        return usable, np.where(is_inner, taken, usable)


class JoinedReader(CombinedReader):
    """The `EpochReader` of sequences with `num_members` each, which `cursor` gives in turn."""

    def __init__(
        self, cursor: Cursor, boundaries: Boundaries, num_members: np.ndarray, order: np.ndarray, corpus_tags: list[str]
    ) -> None:
        super().__init__([cursor], len(order), order)
        self._members = cursor.reader
        self._boundaries = boundaries
        self._tags = [corpus_tags[index] for index in order.tolist()]
        self._num_members = num_members
        self._bounds = offsets(num_members)
        self._is_inner = np.ones(self._bounds[-1], bool)
        self._is_inner[self._bounds[1:] - 1] = False
        self._usable_and_taken: dict[str, np.ndarray] = {}

    def length_blocks(self) -> Iterator[Lengths]:
        for span in self._spans():
            first, end = self._bounds[span.start], self._bounds[span.stop]
            original, block = self.cursors[0].take(end - first), {}
            for key in original:
                usable, taken = self._boundaries.lengths(key, original, self._is_inner[first:end])
                if (is_short := usable < (taken > 0)).any():
                    where = f"{self._members.locate(first + is_short.argmax())}, key {key!r}"
                    raise UserError("it is empty, so it has no last frame to remove or repeat.", where=where)
                if key not in self._usable_and_taken:
                    self._usable_and_taken[key] = np.zeros((2, self._bounds[-1]), np.int64)
                self._usable_and_taken[key][:, first:end] = usable, taken
                block[key] = np.add.reduceat(taken, self._bounds[span] - first)
            yield block

    def frames(self, key: str, seqs: np.ndarray, starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
        num_members = self._num_members[seqs]
        members = ranges(self._bounds[seqs], num_members)
        usable, taken = self._usable_and_taken[key][:, members]
        if key in self._boundaries.postfixes and (is_inner := self._is_inner[members]).any():
            self._check_postfix(key, members[is_inner], usable[is_inner])
        # The stretch that is asked for, as each member sees it.
        ahead = offsets(taken)[:-1]
        begin = np.repeat(starts + ahead[offsets(num_members)[:-1]], num_members) - ahead
        begin, end = begin.clip(0, taken), (begin + np.repeat(counts, num_members)).clip(0, taken)
        last = np.maximum(usable - 1, 0)
        first_read = np.minimum(begin, last)
        num_read = np.where(end > begin, np.minimum(end, usable) - first_read, 0)
        rows = np.minimum(ranges(begin, end - begin), np.repeat(last, end - begin))
        rows += np.repeat(offsets(num_read)[:-1] - first_read, end - begin)
        return self._members.frames(key, members, first_read, num_read)[rows]

    def _check_postfix(self, key: str, members: np.ndarray, positions: np.ndarray) -> None:
        found, expected = (
            self._members.frames(key, members, positions, np.ones_like(members)),
            self._boundaries.postfixes,
        )
        if (differs := (found != expected[key]).reshape(len(members), -1).any(axis=1)).any():
            raise UserError(
                f"it ends with {found[differs][0]}, but 'remove_in_between_postfix' expects {expected[key]}.",
                where=f"{self._members.locate(members[differs][0])}, key {key!r}",
            )

    def tags(self, seqs: np.ndarray) -> list[str]:
        return [self._tags[seq] for seq in seqs.tolist()]

    def locate(self, seq: int) -> str:
        return f"sequence {self._tags[seq]!r}, which starts with {self._members.locate(int(self._bounds[seq]))}"

    def release(self, seq: int) -> None:
        self._members.release(int(self._bounds[seq]))
