"""The base of datasets in which each sequence comes from one of several parts."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from returnn_tf.base.errors import UserError
from returnn_tf.datasets.combinators.by_tag import given_order
from returnn_tf.datasets.combinators.mixing import PartStream
from returnn_tf.datasets.combinators.readers import CombinedReader, Cursor, sort_lengths
from returnn_tf.datasets.combinators.wrapper import Wrapper, current_order, load
from returnn_tf.datasets.core.dataset import Dataset
from returnn_tf.datasets.core.labels import require_same_labels
from returnn_tf.datasets.core.ordered import OrderedDataset
from returnn_tf.datasets.core.ragged import offsets, ranges
from returnn_tf.datasets.core.reader import EpochReader, Lengths
from returnn_tf.datasets.core.sequence import DatasetSeq
from returnn_tf.datasets.sampling.sampler import Sampler

__all__ = ["Mixture"]


class Mixture(Wrapper):
    """Its corpus is that of the parts, laid end to end. A key that a sequence's part lacks is empty.

    The parts order, split and shard their epochs first. A subclass then mixes them: in advance with `_plan`, or
    where it cannot, sequence by sequence with `_mix_online`.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        for option in self.selection.unused_options():
            raise UserError(f"a {type(self).__name__} does not take {option!r}.", "Set it on its datasets.")
        self._picks: np.ndarray | None = None  # the part of each sequence of a planned epoch
        self._order: np.ndarray | None = None

    def _plan(self, epoch: int, sizes: np.ndarray) -> np.ndarray | None:
        """The epoch, as positions in the parts' epochs laid end to end, or None to mix online."""
        raise self._lacks("_plan")

    def _mix_online(self, epoch: int, streams: Sequence[PartStream]) -> Iterator[DatasetSeq]:
        raise self._lacks("_mix_online")

    # Construction

    def _add_keys(self, part: Dataset, keys: Mapping[str, str]) -> None:
        """`keys` maps our keys to those of the part that was added last."""
        self._keys_of_parts.append(keys)
        for key, part_key in keys.items():
            earlier, layout, labels = self._origins.get(key), self.num_outputs.get(key), self.labels.get(key)
            self._add_key(key, part, part_key)
            if not earlier or not layout:
                continue
            found = self.num_outputs[key]
            both = f"the datasets {earlier[0].name!r} and {part.name!r}"
            if found != layout and max(found[1], layout[1]) > 1:
                raise UserError(f"the dim and rank of {key!r} differ between {both}: {layout} and {found}.")
            require_same_labels(key, labels or (), part.labels.get(part_key, ()), both)
            if layout > found:
                self._add_key(key, *earlier)

    # Epochs

    @property
    def _epoch_sampler(self) -> Sampler:
        """The parts are sharded, which gives each worker the same mix, so the joint order must not be."""
        return dataclasses.replace(super()._epoch_sampler, num_shards=1, shard_index=0)

    def _start(
        self, epoch: int, seq_list: Sequence[str] | None, seq_order: Sequence[int] | None
    ) -> Iterator[DatasetSeq]:
        self._picks = self._order = None
        given = given_order(self, seq_list, seq_order)
        self._picks = self._mix(epoch) if given is None else self._follow(epoch, given)
        streams = [PartStream(part) for part in self.parts]
        if self._picks is None:
            return self._mix_online(epoch, streams)
        self._num_seqs = len(self._picks)
        return self._take(streams, self._picks)

    def _follow(self, epoch: int, order: np.ndarray) -> np.ndarray:
        picks, indices = _split(order, self._corpus_sizes())
        for number, part in enumerate(self.parts):
            part.init_seq_order(epoch=epoch, seq_order=indices[picks == number].tolist())
        return picks

    def _mix(self, epoch: int) -> np.ndarray | None:
        for part in self.parts:
            part.init_seq_order(epoch=epoch)
        self._estimated_num_seqs = sum(part.estimated_num_seqs or 0 for part in self.parts) or None
        sizes = [part._finite_num_seqs() for part in self.parts]
        if None in sizes or (plan := self._plan(epoch, np.array(sizes))) is None:
            return None
        picks, positions = _split(plan, np.array(sizes))
        for number, part in enumerate(self.parts):
            if not np.array_equal(chosen := positions[picks == number], np.arange(part.num_seqs)):
                part.init_seq_order(epoch=epoch, seq_order=_order_of(part)[chosen].tolist())
        return picks

    def _lengths_of_parts(self, epoch: int) -> np.ndarray:
        """What to sort the parts' epochs by."""
        lengths = []
        for part in self.parts:
            if isinstance(part, OrderedDataset):
                lengths.append(part._sort_lengths()[part.get_current_seq_order()])
            else:
                lengths.append(sort_lengths(part))
                part.init_seq_order(epoch=epoch)
        return np.concatenate(lengths)

    def _take(self, streams: Sequence[PartStream], picks: Iterable[int]) -> Iterator[DatasetSeq]:
        for number in picks:
            stream = streams[number]
            seq = load(stream.dataset, stream.taken, self._keys_of_parts[number])
            stream.taken += 1
            seq.features |= {key: self._empty(key) for key in self.num_outputs if key not in seq.features}
            yield seq

    def _empty(self, key: str) -> np.ndarray:
        dtype = self.get_data_dtype(key)
        shape = [0, *(size or 0 for size in self.get_data_shape(key))]
        return np.zeros(shape, object if dtype == "string" else dtype)

    def epoch_reader(self, keys: Collection[str]) -> EpochReader:
        if self._picks is None:
            return super().epoch_reader(keys)
        cursors = [
            Cursor(part, [part_keys[key] for key in keys if key in part_keys])
            for part, part_keys in zip(self.parts, self._keys_of_parts, strict=True)
        ]
        order = self.get_current_seq_order() if self.have_corpus_seq_idx() else None
        return _MixedReader(cursors, self._keys_of_parts, self._picks, order)

    def have_corpus_seq_idx(self) -> bool:
        if self._picks is None or not all(part.have_corpus_seq_idx() for part in self.parts):
            return False
        try:
            self.get_current_seq_order()
        except NotImplementedError:
            return False
        return True

    def get_current_seq_order(self) -> np.ndarray:
        if self._picks is None:
            raise NotImplementedError(f"{self!r} chooses its sequences as it goes")
        if self._order is None:
            order = offsets(self._corpus_sizes())[self._picks]
            for number, part in enumerate(self.parts):
                order[self._picks == number] += np.asarray(part.get_current_seq_order(), np.int64)
            self._order = order
        return self._order

    def get_corpus_seq_idx(self, seq_idx: int) -> int:
        return int(self.get_current_seq_order()[seq_idx])

    # The corpus

    def _corpus_sizes(self, *, fast: bool = False) -> np.ndarray:
        return np.array([part.get_total_num_seqs(fast=fast) for part in self.parts])

    def get_total_num_seqs(self, *, fast: bool = False) -> int:
        return int(self._corpus_sizes(fast=fast).sum())

    def get_all_tags(self) -> list[str]:
        return [tag for part in self.parts for tag in part.get_all_tags()]


def _order_of(part: Dataset) -> np.ndarray:
    hint = "Order and split that dataset by its own options, and mix with 'random_dataset' or 'interleave'."
    return current_order(part, needed_for="a joint order", otherwise=hint)


def _split(indices: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For indices into parts of these sizes laid end to end: the part, and the index in it."""
    bounds = offsets(sizes)
    picks = np.searchsorted(bounds, indices, side="right") - 1
    return picks, indices - bounds[picks]


class _MixedReader(CombinedReader):
    def __init__(
        self, cursors: list[Cursor], keys_of_parts: list[Mapping[str, str]], picks: np.ndarray, order: np.ndarray | None
    ) -> None:
        super().__init__(cursors, len(picks), order)
        self._keys_of_parts = keys_of_parts
        self._picks = picks
        self._positions = [np.flatnonzero(picks == number) for number in range(len(cursors))]
        self._places = np.empty(len(picks), np.int64)  # of each sequence in the epoch of its part
        for positions in self._positions:
            self._places[positions] = np.arange(len(positions))

    def _by_part(self, seqs: np.ndarray | slice) -> Iterator[tuple[int, np.ndarray]]:
        """Each part that occurs among `seqs`, and where."""
        picks = self._picks[seqs]
        return ((number, np.flatnonzero(picks == number)) for number in np.unique(picks).tolist())

    def length_blocks(self) -> Iterator[Lengths]:
        for span in self._spans():
            block = {key: np.zeros(span.stop - span.start, np.int64) for keys in self._keys_of_parts for key in keys}
            for number, chosen in self._by_part(span):
                lengths = self.cursors[number].take(len(chosen))
                for key, part_key in self._keys_of_parts[number].items():
                    block[key][chosen] = lengths.get(part_key, 0)
            yield block

    def frames(self, key: str, seqs: np.ndarray, starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
        found: list[np.ndarray] = []
        firsts = np.zeros(len(seqs), np.int64)
        for number, chosen in self._by_part(seqs):
            if counts[chosen].any():
                firsts[chosen] = sum(map(len, found)) + offsets(counts[chosen])[:-1]
                reader, part_key = self.cursors[number].reader, self._keys_of_parts[number][key]
                found.append(reader.frames(part_key, self._places[seqs[chosen]], starts[chosen], counts[chosen]))
        if len(found) < 2:
            return found[0] if found else np.zeros(0)
        return np.concatenate(found)[ranges(firsts, counts)]

    def tags(self, seqs: np.ndarray) -> list[str]:
        tags = np.empty(len(seqs), object)
        for number, chosen in self._by_part(seqs):
            tags[chosen] = self.cursors[number].reader.tags(self._places[seqs[chosen]])
        return tags.tolist()

    def locate(self, seq: int) -> str:
        return self.cursors[self._picks[seq]].reader.locate(int(self._places[seq]))

    def release(self, seq: int) -> None:
        for cursor, positions in zip(self.cursors, self._positions, strict=True):
            cursor.reader.release(int(np.searchsorted(positions, seq)))
