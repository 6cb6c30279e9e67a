"""Feed an epoch's batches to TensorFlow, preparing the next ones while a step runs."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from returnn_tf.base.errors import UserError, located, suggest
from returnn_tf.datasets.batching.checksum import EpochChecksum
from returnn_tf.datasets.batching.collate import Collator
from returnn_tf.datasets.batching.options import BatchOptions
from returnn_tf.datasets.batching.pieces import Pieces
from returnn_tf.datasets.batching.planner import BatchPlanner
from returnn_tf.datasets.batching.prefetching import prefetched
from returnn_tf.datasets.batching.stats import EpochStats
from returnn_tf.datasets.batching.windows import Context, PaddingReader
from returnn_tf.datasets.core.dataset import Dataset
from returnn_tf.datasets.core.reader import EpochReader, SequentialReader
from returnn_tf.tensor import Template, feed_spec, lengths_key

__all__ = ["Batch", "Feed"]

_SEQUENCE_KEYS = "seq_tag", "seq_idx"


@dataclass(frozen=True)
class Batch:
    """`tensors` follow `feed_spec`. `tags` and `corpus_indices` have an entry for each row, or each joined sequence."""

    tensors: dict[str, Any]
    tags: list[str]
    corpus_indices: list[int] | None
    fraction_done: float | None


class Feed:
    """The batches of the dataset's current epoch, with the data keys in `templates`. Iterate over it once.

    All batches are planned, but only those are loaded whose number, from 0, `is_wanted`.
    An exception in the dataset comes out of the loop as it was raised, after the batches before it.
    """

    def __init__(
        self,
        dataset: Dataset,
        templates: Mapping[str, Template],
        options: BatchOptions,
        is_wanted: Callable[[int], bool] = lambda number: True,
    ) -> None:
        self._is_wanted = is_wanted
        self._shuffle_buffer, self._epoch = options.shuffle_buffer or 1, dataset.epoch or 0
        self._checksum: EpochChecksum | None = None
        self._is_summed: Callable[[int], bool] = lambda number: False
        self._where = f"dataset {dataset.name!r}"
        self._spec = feed_spec(templates)
        data = {key: template for key, template in templates.items() if key not in _SEQUENCE_KEYS}
        with located(self._where):
            _check_keys(dataset, data)
            # A sequence may wait in its bucket for long, and only this reader can let go of later ones meanwhile.
            self._bucket_reader = options.buckets and SequentialReader(dataset, list(data))
            self._reader = self._bucket_reader or dataset.epoch_reader(list(data))
            if context := _context_in_use(dataset, data):
                self._reader = PaddingReader(self._reader, context)
            self._collators = [_collator(self._reader, key, template) for key, template in data.items()]
            options = _with_own_chunking(options, dataset)
            if any(None in collator.shape[1:] for collator in self._collators):
                options = dataclasses.replace(options, whole_sequences=True)
            timed_keys = [collator.key for collator in self._collators if collator.is_timed]
            self._planner = BatchPlanner(
                options,
                keys=list(data),
                timed_keys=timed_keys,
                locate=self._reader.locate,
                context=context,
                epoch=self._epoch or 1,
                fraction_done=self._reader.fraction_done,
            )
        self._is_used = False

    @property
    def stats(self) -> EpochStats:
        return self._planner.stats

    def sum_up(self, checksum: EpochChecksum, is_summed: Callable[[int], bool]) -> None:
        """Add the batches whose number `is_summed` to `checksum`. They are loaded for that even if not wanted."""
        self._checksum, self._is_summed = checksum, is_summed

    def __iter__(self) -> Generator[Batch, None, None]:
        return self.batches()

    def batches(self, *, prefetch: bool = True) -> Generator[Batch, None, None]:
        """To `prefetch` pays for a corpus. It takes milliseconds to start, which a few arrays in memory never repay."""
        if self._is_used:
            raise RuntimeError("a Feed gives its batches once; call init_seq_order and make a new one")
        self._is_used = True
        if prefetch:
            return prefetched(self._numpy_batches(), self._spec)
        return (self._with_tensors(batch) for batch in self._numpy_batches())

    def _with_tensors(self, batch: Batch) -> Batch:
        tensors = {key: tf.constant(batch.tensors[key], spec.dtype) for key, spec in self._spec.items()}
        return dataclasses.replace(batch, tensors=tensors)

    def _numpy_batches(self) -> Iterator[Batch]:
        with located(self._where):
            plan, first = iter(self._planner.plan(self._reader.length_blocks())), 0
            while buffer := list(itertools.islice(plan, self._shuffle_buffer)):
                for number, batch in self._shuffled(buffer, first):
                    if self._checksum and self._is_summed(number):
                        self._checksum.add(batch.tags, batch.tensors)
                    if self._is_wanted(number):
                        yield batch
                first += len(buffer)
            if self._checksum:
                self._checksum.finish()

    def _shuffled(self, buffer: list[Pieces], first: int) -> list[tuple[int, Batch]]:
        """Those of the batches from number `first` on that are needed. They are read in the dataset's order.

        `fraction_done` goes by the new place, so that shuffling does not make it fall.
        """
        places = np.random.default_rng([self._epoch, first]).permutation(len(buffer)) if len(buffer) > 1 else [0]
        loaded, fractions, buckets = {}, [], self._planner.buckets
        for pieces, number in zip(buffer, (first + int(place) for place in places), strict=True):
            if not self._bucket_reader:
                self._reader.release(int(pieces.seqs[0]))
            if self._is_wanted(number) or self._is_summed(number):
                loaded[number] = self._load(pieces)
            last = int(pieces.seqs[-1])
            fractions.append(buckets.take_fraction(pieces) if buckets else self._reader.fraction_done(last))
        if self._bucket_reader and buckets:
            self._bucket_reader.keep_only(buckets.still_needed())
        return [(n, dataclasses.replace(loaded[n], fraction_done=fractions[n - first])) for n in sorted(loaded)]

    def _load(self, pieces: Pieces) -> Batch:
        joins_frames = self._planner.joins_frames
        arrays = {}
        for collator in self._collators:
            arrays[collator.key], lengths = collator.joined(pieces) if joins_frames else collator.rows(pieces)
            arrays |= {lengths_key(collator.key, axis): values for axis, values in enumerate(lengths)}
        tags = self._reader.tags(pieces.seqs)
        # A row of joined frames goes by its last sequence.
        rows = slice(-1, None) if joins_frames else slice(None)
        if "seq_tag" in self._spec:
            arrays["seq_tag"] = np.array(tags[rows], object)
        if "seq_idx" in self._spec:
            arrays["seq_idx"] = pieces.seqs[rows].astype(self._spec["seq_idx"].dtype.name)
        indices = self._reader.corpus_indices(pieces.seqs)
        return Batch(arrays, tags, None if indices is None else indices.tolist(), None)


def _check_keys(dataset: Dataset, templates: Mapping[str, Template]) -> None:
    available = dataset.get_data_keys()
    for key in templates:
        if key not in available:
            raise UserError(f"the network needs the data key {key!r}, which it does not have.", suggest(key, available))


def _context_in_use(dataset: Dataset, templates: Mapping[str, Template]) -> Context:
    for key in dataset.context_frames:
        if key not in (available := dataset.get_data_keys()):
            raise UserError(f"'context_window' names the data key {key!r}, which it lacks.", suggest(key, available))
        if key in templates and not any(dim.is_dynamic for dim in templates[key].dims[1:2]):
            raise UserError(f"'context_window' names {key!r}, which has no time axis in extern_data.")
    return {key: sides for key, sides in dataset.context_frames.items() if key in templates}


def _with_own_chunking(options: BatchOptions, dataset: Dataset) -> BatchOptions:
    """A dataset's own options win over the config's."""
    own = {"chunking": dataset.chunking, "min_chunk_size": dataset.min_chunk_size}
    return dataclasses.replace(options, **{option: value for option, value in own.items() if value is not None})


def _collator(reader: EpochReader, key: str, template: Template) -> Collator:
    if not template.dims or not template.dims[0].is_batch:
        raise UserError(f"{key!r} does not start with the batch dim in extern_data, so a dataset cannot fill it.")
    shape = tuple(None if dim.is_dynamic else dim.size for dim in template.dims[1:])
    return Collator(reader, key, shape, template.dtype, template.sparse_dim.size if template.sparse_dim else None)
