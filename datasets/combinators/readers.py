"""Building blocks of the readers that combine the `EpochReader`s of a dataset's parts, block by block."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from returnn_tf.base.errors import UserError
from returnn_tf.datasets.core.dataset import Dataset
from returnn_tf.datasets.core.reader import EpochReader, Lengths, SequentialReader

__all__ = ["CombinedReader", "Cursor", "count_of", "loads_for_lengths", "sort_lengths"]

_BLOCK_SIZE = 8192
_LOADED_BLOCK_SIZE = 64


class Cursor:
    """Hands out the lengths of a dataset's epoch in portions of any size. `reader` has the frames that go with them."""

    def __init__(self, dataset: Dataset, keys: Sequence[str]) -> None:
        self.reader = dataset.epoch_reader(keys)
        self.position = 0
        self._name = dataset.name
        self._blocks = self.reader.length_blocks()
        self._rest: Lengths = {}

    def take(self, count: int) -> Lengths:
        blocks, available = [self._rest] if self._rest else [], count_of(self._rest)
        while available < count:
            if (block := next(self._blocks, None)) is None:
                raise self._ended(self.position + available)
            blocks.append(block)
            available += count_of(block)
        joined = {key: np.concatenate([b[key] for b in blocks]) for key in blocks[0]} if blocks[1:] else blocks[0]
        self._rest = {key: lengths[count:] for key, lengths in joined.items()}
        self.position += count
        return {key: lengths[:count] for key, lengths in joined.items()}

    def _ended(self, position: int) -> UserError:
        return UserError(f"the dataset {self._name!r} ends early, after {position} sequences.")


class CombinedReader:
    """The half of an `EpochReader` that follows from the epoch's length and, if known, its corpus indices."""

    def __init__(self, cursors: Sequence[Cursor], num_seqs: int, order: np.ndarray | None) -> None:
        self.cursors = cursors
        self._num_seqs = num_seqs
        self._order = order

    def _spans(self) -> Iterator[slice]:
        size = _LOADED_BLOCK_SIZE if loads_for_lengths(self) else _BLOCK_SIZE
        return (slice(start, min(start + size, self._num_seqs)) for start in range(0, self._num_seqs, size))

    def corpus_indices(self, seqs: np.ndarray) -> np.ndarray | None:
        return None if self._order is None else self._order[seqs]

    def fraction_done(self, seq: int) -> float:
        return (seq + 1) / self._num_seqs


def loads_for_lengths(reader: EpochReader | CombinedReader) -> bool:
    """Whether the reader learns a length by loading the sequence, which it then keeps until it is released."""
    if isinstance(reader, CombinedReader):
        return any(loads_for_lengths(cursor.reader) for cursor in reader.cursors)
    return isinstance(reader, SequentialReader)


def count_of(block: Lengths) -> int:
    return len(next(iter(block.values()), ()))


def sort_lengths(dataset: Dataset) -> np.ndarray:
    """The lengths of "data", or else of the first key, over the current epoch. This uses the epoch up."""
    reader, blocks, count = dataset.epoch_reader([]), [np.zeros(0, np.int64)], 0
    for block in reader.length_blocks():
        blocks.append(block["data" if "data" in block else next(iter(block))])
        count += count_of(block)
        reader.release(count)
    return np.concatenate(blocks)
