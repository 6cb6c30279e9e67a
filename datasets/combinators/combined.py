"""Corpora mixed into one: `CombinedDataset` with keys of their own, and `ConcatDataset` with the same keys."""

from __future__ import annotations

import logging
import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.random import RandomState

from returnn_tf.base.errors import UserError, unknown
from returnn_tf.datasets.combinators import mixing
from returnn_tf.datasets.combinators.mixing import PartStream
from returnn_tf.datasets.combinators.mixture import Mixture
from returnn_tf.datasets.combinators.readers import loads_for_lengths
from returnn_tf.datasets.core.options import at_least
from returnn_tf.datasets.core.sequence import DatasetSeq

__all__ = ["CombinedDataset", "ConcatDataset"]

_log = logging.getLogger(__name__)

_MIXING_RULES = "random_dataset", "interleave", "reversed"


class CombinedDataset(Mixture):
    """Mixes `datasets`, in the order of their names. `data_map` maps a dataset's name and key to a key of the whole.

    `seq_ordering` is a joint ordering of all sequences, or a mixing rule that keeps each dataset's own order.
    """

    def __init__(
        self,
        datasets: Mapping[str, Any],
        data_map: Mapping[tuple[str, str], str],
        *,
        seq_ordering: Any = "default",
        sampling_sizes: int | Mapping[str, int] | None = None,
        interleave_gumbel_scale: float | str | None = None,
        data_dims: Mapping[str, Any] | None = None,
        data_dtypes: Mapping[str, str] | None = None,
        **options: Any,
    ) -> None:
        self._rule = rule if (rule := str(seq_ordering).strip().lower()) in _MIXING_RULES else None
        super().__init__(seq_ordering="default" if self._rule else seq_ordering, **options)
        self.datasets = {}
        for name, keys in _keys_by_dataset(datasets, data_map).items():
            self.datasets[name] = self._add_part(datasets[name], name, sharded=True)
            self._add_keys(self.datasets[name], keys)
        self._declare_dims(data_dims)
        self._dtypes = data_dtypes or {}
        self._noise = _checked_noise(interleave_gumbel_scale, self._rule)
        self._sample_sizes = _checked_sample_sizes(sampling_sizes, list(self.datasets))
        if self._sample_sizes and (self._rule or self.partition_epoch > 1):
            raise UserError(f"'sampling_sizes' does not go with {self._rule or 'partition_epoch'!r}.")

    def get_data_dtype(self, key: str) -> str:
        return self._dtypes.get(key) or super().get_data_dtype(key)

    def _plan(self, epoch: int, sizes: np.ndarray) -> np.ndarray | None:
        if self._rule == "random_dataset":
            pool = mixing.random_order(sizes, self._get_random_seed_for_epoch(epoch))
        elif self._rule == "interleave" and not self._noise and self._progress_is_even():
            pool = mixing.interleaved_order(sizes)
        elif self._rule:
            self._num_seqs = int(sizes.sum())
            return None
        else:
            pool = self._sample(epoch, sizes) if self._sample_sizes else np.arange(sizes.sum())
        return pool[self._order_of_epoch(epoch, len(pool), lambda: self._lengths_of_parts(epoch)[pool])]

    def _progress_is_even(self) -> bool:
        """A dataset that makes its sequences one by one may have its own idea of how far it is."""
        return not any(loads_for_lengths(part.epoch_reader([])) for part in self.parts)

    def _sample(self, epoch: int, sizes: np.ndarray) -> np.ndarray:
        if not sizes.all():
            raise UserError(f"the dataset {self.parts[sizes.argmin()].name!r} has no sequences to sample from.")
        counts = [len(range(self._shard_index, count, self._num_shards)) for count in self._sample_sizes]
        return mixing.sample(sizes, counts, epoch)

    def _mix_online(self, epoch: int, streams: Sequence[PartStream]) -> Iterator[DatasetSeq]:
        _refuse_without_plan(self, sampling_sizes=bool(self._sample_sizes))
        rng = RandomState(self._get_random_seed_for_epoch(epoch))
        if self._rule == "interleave":
            return self._interleave(streams, rng)
        if self._rule != "random_dataset":
            return self._take(streams, mixing.serial_picks(streams, range(len(streams))[:: -1 if self._rule else 1]))
        for part in self.parts:
            if not part.estimated_num_seqs:
                _log.warning("%r has no 'estimated_num_seqs', so 'random_dataset' takes its sequences last.", part)
        return self._take(streams, mixing.random_picks(streams, rng))

    def _interleave(self, streams: Sequence[PartStream], rng: RandomState) -> Iterator[DatasetSeq]:
        """The whole is as far as the part that is least far."""
        for number in mixing.interleaved_picks(streams, rng, self._noise):
            done = min(stream.next_fraction() for stream in streams if stream.has_more())
            (seq,) = self._take(streams, [number])
            seq.complete_frac = done if self._num_seqs is None else None
            yield seq


class ConcatDataset(Mixture):
    """`datasets` with the same keys, one after the other, or in a joint `seq_ordering`."""

    def __init__(self, datasets: Sequence[Any], **options: Any) -> None:
        super().__init__(**options)
        if not isinstance(datasets, list | tuple) or not datasets:
            raise UserError(f"'datasets' must be a list of one or more datasets, not {datasets!r:.60}.")
        self._warn_of_own_order("its datasets")
        self.partition_epoch = self.repeat_epoch = 1
        for number, spec in enumerate(datasets):
            part = self._add_part(spec, f"datasets[{number}]", sharded=True)
            keys = sorted(part.get_data_keys())
            if number and keys != self.get_data_keys():
                message = f"the dataset {part.name!r} has the keys {keys}, but the first has {self.get_data_keys()}."
                raise UserError(message, "A CombinedDataset mixes datasets with different keys.")
            self._add_keys(part, {key: key for key in keys})
        self.datasets = self.parts

    def _plan(self, epoch: int, sizes: np.ndarray) -> np.ndarray:
        return self._order_of_epoch(epoch, int(sizes.sum()), lambda: self._lengths_of_parts(epoch))

    def _mix_online(self, epoch: int, streams: Sequence[PartStream]) -> Iterator[DatasetSeq]:
        _refuse_without_plan(self)
        return self._take(streams, mixing.serial_picks(streams, range(len(streams))))


def _refuse_without_plan(dataset: Mixture, *, sampling_sizes: bool = False) -> None:
    is_set = {
        f"the seq_ordering {dataset.seq_ordering!r}": dataset.seq_ordering != "default",
        "'partition_epoch'": dataset.partition_epoch > 1,
        "'repeat_epoch'": dataset.repeat_epoch > 1,
        "'sampling_sizes'": sampling_sizes,
    }
    for option in filter(is_set.get, is_set):
        streams = [part.name for part in dataset.parts if part._finite_num_seqs() is None]
        cause = f"the length of the dataset {streams[0]!r} is unknown" if streams else "this mix is made as it goes"
        hint = "Order and split the datasets by their own options; 'seq_ordering': 'default' then joins them."
        raise UserError(f"{option} needs the whole epoch in advance, but {cause}.", hint)


def _keys_by_dataset(datasets: object, data_map: object) -> dict[str, dict[str, str]]:
    """For each dataset in use, the keys of the whole with its own."""
    example = "For example: 'datasets': {'text': {...}}, 'data_map': {('text', 'data'): 'classes'}"
    if not isinstance(datasets, Mapping) or not isinstance(data_map, Mapping) or not data_map:
        raise UserError("'datasets' and 'data_map' must be dicts.", example)
    keys: dict[str, dict[str, str]] = {}
    for origin, key in data_map.items():
        if not isinstance(key, str) or not isinstance(origin, tuple) or len(origin) != 2:
            raise UserError(f"'data_map' must map a dataset and its key to a key, not {origin!r} to {key!r}.", example)
        name, part_key = origin
        if name not in datasets:
            raise unknown("dataset", name, datasets)
        if keys.setdefault(name, {}).setdefault(key, part_key) != part_key:
            raise UserError(f"'data_map' maps two keys of the dataset {name!r} to {key!r}.")
    return dict(sorted(keys.items()))


def _checked_sample_sizes(sizes: int | Mapping[str, int] | None, names: list[str]) -> list[int]:
    if not sizes:
        return []
    by_name = sizes if isinstance(sizes, Mapping) else dict.fromkeys(names, sizes)
    if sorted(by_name) != names:
        raise UserError(f"'sampling_sizes' must have the datasets {names}, not {sorted(by_name)}.")
    return [at_least(0, "sampling_sizes", by_name[name]) for name in names]


def _checked_noise(scale: float | str | None, rule: str | None) -> float | str | None:
    if scale and rule != "interleave":
        raise UserError("'interleave_gumbel_scale' needs the seq_ordering 'interleave'.")
    if scale and scale != "remaining" and not (isinstance(scale, numbers.Real) and float(scale) > 0):
        raise UserError(f"'interleave_gumbel_scale' must be a number from 0 up or 'remaining', not {scale!r}.")
    return scale
