"""What all datasets have in common that take their sequences from other datasets."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from returnn_tf.base.errors import UserError, located, suggest, unknown
from returnn_tf.datasets.core.cached import CachedDataset2
from returnn_tf.datasets.core.dataset import Dataset
from returnn_tf.datasets.core.factory import init_dataset
from returnn_tf.datasets.core.options import dims_and_ranks
from returnn_tf.datasets.core.sequence import DatasetSeq

__all__ = ["Wrapper", "current_order", "load"]

_log = logging.getLogger(__name__)


class Wrapper(CachedDataset2):
    """A dataset made of `parts`. A subclass adds them, says where each key comes from, and defines `_start`."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.parts: list[Dataset] = []
        self._sharded_parts: list[Dataset] = []
        self._keys_of_parts: list[Mapping[str, str]] = []  # from our keys to each part's, if the names differ
        self._origins: dict[str, tuple[Dataset, str]] = {}
        self._stream: Iterator[tuple[int, DatasetSeq]] = iter(())

    # Construction

    def _make_part(self, spec: Any, name: str, **defaults: Any) -> Dataset:
        """A dataset that inherits the seed offset, but not the shard: an epoch must be sharded only once."""
        part = init_dataset(spec, name=name, defaults=defaults | {"_num_shards": 1, "_shard_index": 0}, parent=self)
        if self._used_keys is not None:
            part.use_keys(self._used_keys)
        if part.chunking or part.context_frames:
            _log.warning("'chunking' and 'context_window' have no effect on %r: set them on the outermost one.", part)
        return part

    def _add_part(self, spec: Any, name: str, *, sharded: bool = False, **defaults: Any) -> Dataset:
        """With `sharded`, the part chooses its own sequences, and so it is the one to take this worker's shard."""
        self.parts.append(part := self._make_part(spec, name, **defaults))
        self.rate_choice.include(part.rate_choice)
        if sharded:
            self._sharded_parts.append(part)
            if self._num_shards > 1:
                part.set_sharding(num_shards=self._num_shards, shard_index=self._shard_index)
        return part

    def _add_key(self, key: str, part: Dataset, part_key: str) -> None:
        if part_key not in part.num_outputs and part_key not in (keys := part.get_data_keys()):
            raise UserError(f"the dataset {part.name!r} has no data key {part_key!r}.", suggest(part_key, keys))
        self._origins[key] = part, part_key
        dim, rank = part._dim_and_rank(part_key)
        self.num_outputs[key] = dim, rank
        if part_key in part.labels:
            self.labels[key] = part.labels[part_key]
        if part_key in part.encoders:
            self.encoders[key] = part.encoders[part_key]
        if key == "data":
            self.num_inputs = dim

    def _add_keys_of(self, part: Dataset) -> None:
        for key in part.get_data_keys():
            self._add_key(key, part, key)

    def _declare_dims(self, data_dims: Mapping[str, Any] | None) -> None:
        """The old option `data_dims` replaces what the parts say: for each key a dim, or a dim and a rank."""
        self.num_outputs |= {key: value for key, value in dims_and_ranks(data_dims).items() if key in self.num_outputs}

    def _warn_of_own_order(self, chooser: str) -> None:
        """RETURNN ignores these options without a word. Those that only order and split an epoch do no harm."""
        self.selection.refuse_unused_filters(f"a {type(self).__name__} chooses no sequences", f"Set it on {chooser}.")
        counts = [option for option in ("partition_epoch", "repeat_epoch") if getattr(self, option) > 1]
        for option in counts + self.selection.unused_options():
            _log.warning("%r has no effect on a %s: set it on %s.", option, type(self).__name__, chooser)

    # Epochs

    def _start(
        self, epoch: int, seq_list: Sequence[str] | None, seq_order: Sequence[int] | None
    ) -> Iterator[DatasetSeq]:
        """Order the parts and set `_num_seqs` if it is known. Nothing is to be loaded until the result is read."""
        raise self._lacks("_start")

    def _stop(self) -> None:
        """Give up what is left of the epoch."""
        self._stream = iter(())

    def init_seq_order(
        self, epoch: int | None = None, seq_list: Sequence[str] | None = None, seq_order: Sequence[int] | None = None
    ) -> bool:
        if seq_list is not None or seq_order is not None:
            epoch = epoch or 1
        self._stop()
        super().init_seq_order(epoch)
        if epoch is not None:
            with located(f"dataset {self.name!r}"):
                self._stream = enumerate(self._start(epoch, seq_list, seq_order))
        return True

    def _collect_single_seq(self, seq_idx: int) -> DatasetSeq | None:
        with located(f"dataset {self.name!r}"):
            seq = next((seq for position, seq in self._stream if position == seq_idx), None)
            if seq_idx + 1 == self._num_seqs and next(self._stream, None):
                raise UserError(f"it has more than the {self._num_seqs} sequences that it announced.")
        if seq:
            seq.seq_idx = seq_idx
        return seq

    def finish_epoch(self, *, free_resources: bool = False) -> None:
        self._stop()
        super().finish_epoch(free_resources=free_resources)
        for part in self.parts:
            part.finish_epoch(free_resources=free_resources)

    def use_whole_corpus(self) -> None:
        super().use_whole_corpus()
        for part in self.parts:
            part.use_whole_corpus()

    def use_keys(self, keys: Collection[str]) -> None:
        super().use_keys(keys)
        for number, part in enumerate(self.parts):
            part.use_keys(self._keys_in_part(number, keys))

    def _keys_in_part(self, number: int, keys: Collection[str]) -> Collection[str]:
        """The keys of a part that our `keys` are made of."""
        if not self._keys_of_parts:
            return keys
        return [part_key for key, part_key in self._keys_of_parts[number].items() if key in keys]

    def supports_sharding(self) -> bool:
        return all(part.supports_sharding() for part in self._sharded_parts)

    def set_sharding(self, *, num_shards: int, shard_index: int) -> None:
        for part in self._sharded_parts:
            part.set_sharding(num_shards=num_shards, shard_index=shard_index)
        super().set_sharding(num_shards=num_shards, shard_index=shard_index)

    def have_seqs(self) -> bool:
        return any(part.have_seqs() for part in self.parts) if self.epoch is None else super().have_seqs()

    def _refuse_given_order(self, seq_list: object, seq_order: object, reason: str) -> None:
        if seq_list is not None or seq_order is not None:
            raise UserError(f"another dataset cannot choose its sequences, because {reason}.", "Make it the outer one.")

    # Data keys

    def get_data_keys(self) -> list[str]:
        return sorted(self.num_outputs)

    def get_data_dtype(self, key: str) -> str:
        part, part_key = self._origin(key)
        return part.get_data_dtype(part_key)

    def get_data_shape(self, key: str) -> list[int | None]:
        part, part_key = self._origin(key)
        return part.get_data_shape(part_key)

    def is_data_sparse(self, key: str) -> bool:
        part, part_key = self._origin(key)
        return part.is_data_sparse(part_key)

    def _origin(self, key: str) -> tuple[Dataset, str]:
        if key not in self._origins:
            raise unknown("data key", key, self._origins)
        return self._origins[key]


def load(part: Dataset, seq_idx: int, keys: Mapping[str, str]) -> DatasetSeq:
    """A sequence of `part` under new names; `keys` maps those to the part's. It is a copy, as buffers get reused."""
    part.load_seqs(seq_idx, seq_idx + 1)
    data = {key: np.array(part.get_data(seq_idx, part_key)) for key, part_key in keys.items()}
    return DatasetSeq(seq_idx, data, seq_tag=part.get_tag(seq_idx))


def current_order(part: Dataset, *, needed_for: str, otherwise: str) -> np.ndarray:
    """The corpus indices of the part's epoch. Some classes only tell them one by one."""
    try:
        return np.asarray(part.get_current_seq_order(), np.int64)
    except NotImplementedError:
        if not part.have_corpus_seq_idx():
            message = f"{needed_for} needs the order of the dataset {part.name!r}, which cannot tell it in advance."
            raise UserError(message, otherwise) from None
    positions = itertools.takewhile(part.is_less_than_num_seqs, itertools.count())
    return np.fromiter(map(part.get_corpus_seq_idx, positions), np.int64)
