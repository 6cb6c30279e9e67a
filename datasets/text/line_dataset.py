"""The base of corpora whose lines become label ids only when they are needed, many at a time."""

from __future__ import annotations

import itertools
from abc import abstractmethod
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from returnn_tf.base.errors import UserError, located
from returnn_tf.datasets.core.on_demand import OnDemandDataset
from returnn_tf.datasets.core.ordered import PER_SEQUENCE_METHODS, OrderedReader
from returnn_tf.datasets.core.ragged import offsets, ranges
from returnn_tf.datasets.core.reader import EpochReader, Lengths
from returnn_tf.datasets.text.lines import Lines

__all__ = ["Labels", "LineDataset"]

_BLOCK_SIZE = 512


class Labels(NamedTuple):
    """The ids of some sequences, end to end."""

    ids: np.ndarray
    lengths: np.ndarray


class LineDataset(OnDemandDataset):
    """A sequence's tag is `tag_prefix` and its corpus index."""

    tag_prefix = "line-"

    @abstractmethod
    def read_labels(self, indices: np.ndarray) -> dict[str, Labels]:
        """For each data key, the sequences with these corpus indices."""

    def _encode(self, key: str, lines: Lines, indices: np.ndarray) -> Labels:
        encoder, texts = self._text_encoders[key], lines.read(indices)
        seqs: list[list[int]] = []
        try:
            seqs.extend(encoder.encode_each(texts, indices.tolist()))
        except UserError:
            index = indices[len(seqs)]
            with located(lines.locate(index)), located(self.locate(index)):
                raise
        lengths = np.fromiter(map(len, seqs), np.int64, len(seqs))
        ids = np.fromiter(itertools.chain.from_iterable(seqs), self.get_data_dtype(key), lengths.sum())
        encoder.count(ids, len(seqs))
        return Labels(ids, lengths)

    def _read(self, indices: np.ndarray) -> Iterator[dict[str, np.ndarray]]:
        for start in range(0, len(indices), _BLOCK_SIZE):
            block = self.read_labels(indices[start : start + _BLOCK_SIZE])
            columns = [np.split(ids, offsets(lengths)[1:-1]) for ids, lengths in block.values()]
            yield from (dict(zip(block, arrays, strict=True)) for arrays in zip(*columns, strict=True))

    def epoch_reader(self, keys: Collection[str]) -> EpochReader:
        if self._overrides(LineDataset, *PER_SEQUENCE_METHODS):
            return super().epoch_reader(keys)
        return _BlockReader(self)

    def corpus_tags(self, indices: np.ndarray) -> list[str]:
        return [f"{self.tag_prefix}{index}" for index in indices.tolist()]

    def _indices_of_tags(self, tags: Sequence[str]) -> np.ndarray:
        """The tag holds the index, so there is no need for a table of all tags."""
        indices, total = np.zeros(len(tags), np.int64), self.get_total_num_seqs()
        for position, tag in enumerate(tags):
            number = tag.removeprefix(self.tag_prefix)
            if not number.isdecimal() or tag != f"{self.tag_prefix}{int(number)}" or int(number) >= total:
                hint = f"The tags run from '{self.tag_prefix}0' to '{self.tag_prefix}{total - 1}'."
                raise UserError(f"no sequence has the tag {tag!r}.", hint)
            indices[position] = int(number)
        return indices


class _BlockReader(OrderedReader[LineDataset]):
    """Keeps the ids of the sequences that are not released, so that a batch is a few array operations."""

    def __init__(self, dataset: LineDataset) -> None:
        super().__init__(dataset)
        self._kept: dict[str, Labels] = {}
        self._offsets: dict[str, np.ndarray] = {}
        self._first_kept = self._first_needed = 0

    def length_blocks(self) -> Iterator[Lengths]:
        for start in range(0, len(self._order), _BLOCK_SIZE):
            block = self._dataset.read_labels(self._order[start : start + _BLOCK_SIZE])
            self._kept = {key: self._appended(key, labels) for key, labels in block.items()}
            self._offsets = {key: offsets(labels.lengths) for key, labels in self._kept.items()}
            self._first_kept = self._first_needed
            yield {key: labels.lengths for key, labels in block.items()}

    def _appended(self, key: str, new: Labels) -> Labels:
        if key not in self._kept:
            return new
        old, released = self._kept[key], self._first_needed - self._first_kept
        ids = np.concatenate([old.ids[self._offsets[key][released] :], new.ids])
        return Labels(ids, np.concatenate([old.lengths[released:], new.lengths]))

    def frames(self, key: str, seqs: np.ndarray, starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
        return self._kept[key].ids[ranges(self._offsets[key][seqs - self._first_kept] + starts, counts)]

    def release(self, seq: int) -> None:
        self._first_needed = seq
