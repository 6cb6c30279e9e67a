"""Rules for which of several datasets gives the next sequence. Each keeps the order within a dataset.

The `*_order` functions plan a whole epoch from the datasets' sizes, as positions in the datasets laid end to end.
The `*_picks` generators decide as they go, so they also serve streams; they yield the datasets' numbers.
"""

from __future__ import annotations

import math
import random
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.random import RandomState

from returnn_tf.base.errors import UserError
from returnn_tf.datasets.core.dataset import Dataset
from returnn_tf.datasets.core.ragged import offsets

__all__ = [
    "PartStream",
    "interleaved_order",
    "interleaved_picks",
    "random_order",
    "random_picks",
    "sample",
    "serial_picks",
]


def random_order(sizes: np.ndarray, seed: int) -> np.ndarray:
    picks = np.repeat(np.arange(len(sizes)), sizes).tolist()
    random.Random(seed).shuffle(picks)  # Python's generator, because RETURNN's order comes from it.
    order = np.empty(len(picks), np.int64)
    order[np.argsort(picks, kind="stable")] = np.arange(len(picks))
    return order


def interleaved_order(sizes: np.ndarray) -> np.ndarray:
    return np.argsort(np.concatenate([np.arange(1, size + 1) / size for size in sizes]), kind="stable")


def sample(sizes: np.ndarray, counts: Sequence[int], epoch: int) -> np.ndarray:
    """`counts` sequences of each dataset, going on where the last epoch stopped and starting over at the end."""
    spans = zip(offsets(sizes), sizes, counts, strict=False)
    return np.concatenate([first + ((epoch - 1) * count + np.arange(count)) % size for first, size, count in spans])


class PartStream:
    """One of the datasets that are mixed, with the number of sequences that have been `taken` from its epoch."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        self.taken = 0

    def has_more(self) -> bool:
        return self.dataset.is_less_than_num_seqs(self.taken)

    def next_fraction(self) -> float:
        """The share of the dataset's epoch that is done after its next sequence."""
        self.dataset.load_seqs(self.taken, self.taken + 1)
        if (fraction := self.dataset.get_complete_frac(self.taken, allow_only_lr_suitable=True)) is None:
            message = f"'interleave' needs to know how far the dataset {self.dataset.name!r} is, which it cannot tell."
            raise UserError(message, "Use the seq_ordering 'random_dataset', and give it 'estimated_num_seqs'.")
        return fraction

    def expected_rest(self, fraction: float) -> float:
        total: float | None = self.dataset._finite_num_seqs()
        if total is None:
            total = self.taken / fraction if self.taken and fraction else self.dataset.estimated_num_seqs or 1
        return max(total - self.taken, 1.0)


def serial_picks(streams: Sequence[PartStream], numbers: Sequence[int]) -> Iterator[int]:
    for number in numbers:
        while streams[number].has_more():
            yield number


def random_picks(streams: Sequence[PartStream], rng: RandomState) -> Iterator[int]:
    """In proportion to what each dataset is estimated to have left; past all estimates, with equal chances."""
    left = np.array([stream.dataset.estimated_num_seqs or 0 for stream in streams], np.int64)
    while left.any():
        number = int(rng.choice(len(streams), p=left / left.sum()))
        if streams[number].has_more():
            left[number] -= 1
            yield number
        else:
            left[number] = 0
    while numbers := _unfinished(streams):
        yield int(rng.choice(numbers))


def interleaved_picks(streams: Sequence[PartStream], rng: RandomState, noise: float | str | None) -> Iterator[int]:
    """From the dataset that is least far. With `noise` s, by chances in proportion to (sequences left) ** (1 / s)."""
    while numbers := _unfinished(streams):
        fractions = [streams[number].next_fraction() for number in numbers]
        if not noise:
            yield numbers[fractions.index(min(fractions))]
            continue
        scale = 1 - max(fractions) if isinstance(noise, str) else noise
        scores = [math.log(streams[n].expected_rest(fraction)) for n, fraction in zip(numbers, fractions, strict=True)]
        yield numbers[np.argmax(scores + scale * rng.gumbel(size=len(numbers)))]


def _unfinished(streams: Sequence[PartStream]) -> list[int]:
    return [number for number, stream in enumerate(streams) if stream.has_more()]
