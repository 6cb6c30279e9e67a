"""Datasets that choose, for each of their epochs, which epochs of which other dataset it consists of."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from returnn_tf.base.errors import UserError
from returnn_tf.datasets.combinators.wrapper import Wrapper
from returnn_tf.datasets.core.dataset import Dataset
from returnn_tf.datasets.core.labels import require_same_labels
from returnn_tf.datasets.core.options import at_least, takes_keyword
from returnn_tf.datasets.core.reader import EpochReader
from returnn_tf.datasets.core.sequence import DatasetSeq

__all__ = ["MultiEpochDataset", "VariableDataset"]


class VariableDataset(Wrapper):
    """Each epoch is that epoch of the dataset which `get_dataset(epoch=...)` describes.

    The last `dataset_lru_cache_size` datasets are kept, and used again for an equal description. Only with
    `always_same_tags` can it list its tags, as a `MetaDataset` needs.
    """

    def __init__(
        self,
        *,
        get_dataset: Callable[..., Any],
        dataset_lru_cache_size: int = 1,
        always_same_tags: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        if not callable(get_dataset):
            raise UserError("'get_dataset' must be a function from the keyword 'epoch' to a dataset.")
        self._warn_of_own_order("the dataset that 'get_dataset' gives")
        self._describe, self._has_fixed_tags = get_dataset, always_same_tags
        self._num_kept = max(at_least(0, "dataset_lru_cache_size", dataset_lru_cache_size), 1)
        self._kept: dict[Hashable, Dataset] = {}  # the one that was used last comes last
        first = self._switch_to(1)
        self._add_keys_of(first)
        self.rate_choice.include(first.rate_choice)

    def _switch_to(self, epoch: int) -> Dataset:
        spec = self._describe(epoch=epoch, **({"self": self} if takes_keyword(self._describe, "self") else {}))
        key = _snapshot(spec)
        dataset = self._kept.pop(key) if key in self._kept else self._make_part(spec, f"dataset of epoch {epoch}")
        self._kept[key] = dataset
        while len(self._kept) > self._num_kept:
            self._kept.pop(next(iter(self._kept))).finish_epoch(free_resources=True)
        self.parts = self._sharded_parts = [dataset]
        self._origins = {key: (dataset, key) for key in self._origins}
        return dataset

    def _start(
        self, epoch: int, seq_list: Sequence[str] | None, seq_order: Sequence[int] | None
    ) -> Iterator[DatasetSeq]:
        dataset = self._switch_to(epoch)
        for key, labels in dataset.labels.items():
            require_same_labels(key, self.labels.get(key, ()), labels, f"the datasets of epochs 1 and {epoch}")
        if self._uses_whole_corpus:
            dataset.use_whole_corpus()
        if self._used_keys is not None:
            dataset.use_keys(self._used_keys)
        if self._num_shards > 1:
            dataset.set_sharding(num_shards=self._num_shards, shard_index=self._shard_index)
        dataset.init_seq_order(epoch=epoch, seq_list=seq_list, seq_order=seq_order)
        self._num_seqs, self._estimated_num_seqs = dataset._finite_num_seqs(), dataset.estimated_num_seqs
        return Dataset.sequences(dataset)

    def epoch_reader(self, keys: Collection[str]) -> EpochReader:
        return self.parts[0].epoch_reader(keys)

    def get_current_seq_order(self) -> Sequence[int] | np.ndarray:
        return self.parts[0].get_current_seq_order()

    def get_all_tags(self) -> list[str]:
        if not self._has_fixed_tags:
            raise NotImplementedError(f"the tags of {self!r} may change, unless it has 'always_same_tags'")
        return self.parts[0].get_all_tags()

    def get_total_num_seqs(self, *, fast: bool = False) -> int:
        return self.parts[0].get_total_num_seqs(fast=fast)


def _snapshot(spec: Any) -> Hashable:
    """Equal for equal descriptions, and safe from later changes to a dict that is returned again."""
    if isinstance(spec, Mapping):
        return frozenset((key, _snapshot(value)) for key, value in spec.items())
    if isinstance(spec, list | tuple):
        return tuple(map(_snapshot, spec))
    return spec if isinstance(spec, Hashable) else object()


class MultiEpochDataset(Wrapper):
    """Each epoch is `multi_epoch` successive epochs of `dataset`."""

    def __init__(self, *, dataset: Any, multi_epoch: int, **options: Any) -> None:
        super().__init__(**options)
        self._warn_of_own_order("its 'dataset'")
        self._num_inner_epochs = at_least(1, "multi_epoch", multi_epoch)
        self._inner = self._add_part(dataset, f"inner dataset of {self.name}", sharded=True)
        self._add_keys_of(self._inner)

    def _start(
        self, epoch: int, seq_list: Sequence[str] | None, seq_order: Sequence[int] | None
    ) -> Iterator[DatasetSeq]:
        first = (epoch - 1) * self._num_inner_epochs + 1
        self._inner.init_seq_order(epoch=first, seq_list=seq_list, seq_order=seq_order)
        is_order_given = seq_list is not None or seq_order is not None
        return self._sequences_of(first, 1 if is_order_given else self._num_inner_epochs)

    def _sequences_of(self, first_epoch: int, num_epochs: int) -> Iterator[DatasetSeq]:
        for done in range(num_epochs):
            if done:
                self._inner.init_seq_order(epoch=first_epoch + done)
            for seq in Dataset.sequences(self._inner):
                if seq.complete_frac is not None:
                    seq.complete_frac = (done + seq.complete_frac) / num_epochs
                yield seq

    def use_whole_corpus(self) -> None:
        """Nothing changes: this class is the way to read all partitions of a corpus that is too large for one."""

    def get_all_tags(self) -> list[str]:
        return self._inner.get_all_tags()

    def get_total_num_seqs(self, *, fast: bool = False) -> int:
        return self._inner.get_total_num_seqs(fast=fast)
