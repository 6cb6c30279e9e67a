"""A user's corpus that works like a list of dicts."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from returnn_tf.base.errors import UserError
from returnn_tf.datasets.core.formatted import FormattedDataset
from returnn_tf.datasets.core.ordered import checked_indices

__all__ = ["FromListDataset", "MapDatasetBase", "MapDatasetWrapper"]


class MapDatasetBase:
    """A subclass defines `__len__` and `__getitem__`. `data_types` describes each key as `extern_data` does."""

    def __init__(self, data_types: Mapping[str, Mapping[str, Any]] | None = None) -> None:
        self.data_types = data_types or {}

    def __len__(self) -> int:
        raise NotImplementedError(f"{type(self).__name__} does not define __len__")

    def __getitem__(self, seq_idx: int) -> Mapping[str, Any]:
        raise NotImplementedError(f"{type(self).__name__} does not define __getitem__")

    def get_seq_len(self, seq_idx: int) -> float:
        """What orderings sort by. Define it if the length is known without reading the sequence."""
        return len(np.atleast_1d(self[seq_idx][next(iter(self.data_types))]))

    def get_seq_tag(self, seq_idx: int) -> str:
        return f"seq-{seq_idx}"

    def get_seq_order(self, epoch: int | None = None) -> Sequence[int] | None:
        """An order that replaces the one that the wrapper's options ask for."""
        return None


class FromListDataset(MapDatasetBase):
    def __init__(
        self, data_list: Sequence[Mapping[str, Any]], sort_data_key: str | None = None, **options: Any
    ) -> None:
        super().__init__(**options)
        self._items, self._sort_key = data_list, sort_data_key

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, seq_idx: int) -> Mapping[str, Any]:
        return self._items[seq_idx]

    def get_seq_len(self, seq_idx: int) -> float:
        return len(self[seq_idx][self._sort_key]) if self._sort_key else super().get_seq_len(seq_idx)


class MapDatasetWrapper(FormattedDataset):
    """Makes a dataset of a `MapDatasetBase`, or of a function that returns one."""

    def __init__(self, map_dataset: MapDatasetBase | Callable[[], MapDatasetBase], **options: Any) -> None:
        self.map_dataset = map_dataset() if callable(map_dataset) else map_dataset
        if not isinstance(self.map_dataset, MapDatasetBase):
            raise UserError(f"'map_dataset' must be a MapDatasetBase, not {self.map_dataset!r:.60}.")
        super().__init__(self.map_dataset.data_types, **options)

    def get_total_num_seqs(self, *, fast: bool = False) -> int:
        return len(self.map_dataset)

    def corpus_tags(self, indices: np.ndarray) -> list[str]:
        return list(map(self.map_dataset.get_seq_tag, indices.tolist()))

    def _sort_lengths(self) -> np.ndarray:
        return np.fromiter(map(self.map_dataset.get_seq_len, range(len(self.map_dataset))), np.float64)

    def _order_of_epoch(self, epoch: int, num_seqs: int, get_lengths: Callable[[], np.ndarray]) -> np.ndarray:
        if (own := self.map_dataset.get_seq_order(epoch=epoch)) is None:
            return super()._order_of_epoch(epoch, num_seqs, get_lengths)
        return self._epoch_sampler.shard_of_fixed_order(checked_indices(own, num_seqs))

    def _read(self, indices: np.ndarray) -> Iterator[dict[str, np.ndarray]]:
        return (self._converted(index, self.map_dataset[index]) for index in map(int, indices))
