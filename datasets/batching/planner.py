"""Decide from lengths alone which frames go into which batch."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from returnn_tf.base.errors import UserError, suggest
from returnn_tf.datasets.batching.chunking import Chunker
from returnn_tf.datasets.batching.grouping import BucketFilling, split_by_limits
from returnn_tf.datasets.batching.options import UNLIMITED, BatchOptions, round_size, value_for
from returnn_tf.datasets.batching.pieces import Pieces
from returnn_tf.datasets.batching.stats import EpochStats, LengthStats
from returnn_tf.datasets.batching.windows import Context
from returnn_tf.datasets.core.ragged import offsets
from returnn_tf.datasets.core.reader import Lengths

__all__ = ["BatchPlanner"]

_log = logging.getLogger(__name__)


class BatchPlanner:
    """Plans one epoch, greedily in the dataset's order. The plan does not depend on how the lengths come in blocks.

    `keys` are the data keys in use, and `timed_keys` those of them that can be cut along axis 0. `locate` names the
    sequence at a position for an error message. With `context`, pieces reach beyond their chunk or sequence.
    `fraction_done` is the share of the `epoch` that ends with the sequence at a position, if that is known.
    """

    def __init__(
        self,
        options: BatchOptions,
        *,
        keys: Collection[str],
        timed_keys: Collection[str],
        locate: Callable[[int], str] = "sequence {}".format,
        context: Context | None = None,
        epoch: int = 1,
        fraction_done: Callable[[int], float | None] = lambda seq: None,
    ) -> None:
        self.stats = EpochStats()
        self.buckets = options.buckets and BucketFilling(options.buckets, epoch, fraction_done)
        self._epoch, self._fraction_done = epoch, fraction_done
        # What belongs to a sequence as a whole has no place in a row of joined frames.
        needs_rows = options.whole_sequences or context or options.buckets or not options.has_fixed_rectangles
        self.joins_frames = not needs_rows and 0 < len(keys) == len(timed_keys)
        self._options = options
        self._keys = keys
        self._timed_keys = timed_keys
        self._locate = locate
        self._context = context or {}
        self._chunker = None
        if (chunking := options.chunk_size_and_step) and not self.joins_frames:
            self._chunker = Chunker(*chunking, options.min_chunk_size, keys=keys, timed_keys=timed_keys)
        if self.joins_frames and (chunking or options.max_seq_length or options.min_seq_length):
            _log.info("The network needs no whole sequences, so chunking and limits on their length do not apply.")

    def plan(self, blocks: Iterable[Lengths]) -> Iterator[Pieces]:
        """The batches, lazily. Each piece is a row, unless `joins_frames`: then a batch's pieces are one row."""
        group = self.buckets.batches if self.buckets else self._in_order
        yield from map(self._counted, group(self._pieces(blocks)))
        if self.stats.num_seqs and not self.stats.num_batches:
            raise UserError(f"nothing is left of it: {self.stats}.", "Check 'max_seq_length' and 'min_seq_length'.")

    def _pieces(self, blocks: Iterable[Lengths]) -> Iterator[Pieces]:
        for lengths in blocks:
            seqs = Pieces.whole(self.stats.num_seqs, lengths)
            if len(seqs) and not self.stats.num_seqs:
                self._check_option_keys(self._options.at(**self._progress(0)), lengths.keys())
            self.stats.num_seqs += len(seqs)
            yield self._joinable(seqs) if self.joins_frames else self._rows(seqs)

    def _in_order(self, blocks: Iterable[Pieces]) -> Iterator[Pieces]:
        split = self._split_frames if self.joins_frames else self._split_rows
        unfinished = None
        for pieces in blocks:
            # Only the next block can tell whether the last batch is full.
            *finished, unfinished = split(pieces if unfinished is None else unfinished + pieces)
            yield from finished
        if unfinished:
            yield unfinished

    def _progress(self, seq: int) -> dict[str, Any]:
        """The arguments of a limit that is a function."""
        fraction = self._fraction_done(seq)
        continuous = None if fraction is None else self._epoch - 1 + fraction
        return {"epoch": self._epoch, "seq_idx": seq, "epoch_continuous": continuous}

    def _check_option_keys(self, options: BatchOptions, known: Collection[str]) -> None:
        # Not an error, because one config serves datasets with and without targets.
        names = {*known, *(options.packed_batch_cost or ())}
        for option, value in options.per_key_options():
            for key in value.keys() - names if isinstance(value, Mapping) else ():
                _log.warning("%r names the data key %r, which the dataset lacks. %s", option, key, suggest(key, known))
        limited = self._keys if self.joins_frames or self._chunker else known
        sizes = [value_for(options.batch_size, key, UNLIMITED) for key in limited]
        if min([options.max_rows, *sizes]) == UNLIMITED and not (options.packed_batch_size or options.buckets):
            raise UserError("nothing limits the size of a batch.", f"Set 'batch_size' for one of {sorted(limited)}.")

    def _batch_size(self, key: str) -> int:
        return value_for(self._options.batch_size, key, UNLIMITED)

    def _counted(self, batch: Pieces) -> Pieces:
        self.stats.num_batches += 1
        self.stats.num_chunks += len(batch) if self._chunker else 0
        for key in self._timed_keys:
            num_frames = int(batch.counts[key].sum())
            self.stats.num_frames += num_frames
            if not self.joins_frames:
                self.stats.num_padded_frames += int(batch.counts[key].max()) * len(batch) - num_frames
                self.stats.lengths.setdefault(key, LengthStats()).add(batch.counts[key])
        return batch

    # A row for each sequence or chunk

    def _rows(self, seqs: Pieces) -> Pieces:
        pieces = self._chunker.cut(seqs, self.stats, self._locate) if self._chunker else seqs
        pieces = pieces.widened(self._context)
        unit = "chunk" if self._chunker else "sequence"
        for key in pieces.counts:
            longest = value_for(self._options.longest, key, UNLIMITED)
            pieces = self._drop(pieces, pieces.counts[key] > longest, unit, f"with {key!r} over max_seq_length")
            shortest = value_for(self._options.min_seq_length, key, 0)
            pieces = self._drop(pieces, pieces.counts[key] < shortest, unit, f"with {key!r} under min_seq_length")
        if self.buckets:
            pieces = self._drop(pieces, self.buckets.is_too_long(pieces), unit, "too long for the largest bucket")
        return pieces

    def _drop(self, pieces: Pieces, is_dropped: np.ndarray, unit: str, reason: str) -> Pieces:
        self.stats.drop(is_dropped.sum(), unit, reason)
        return pieces[~is_dropped] if is_dropped.any() else pieces

    def _split_rows(self, pieces: Pieces) -> Iterator[Pieces]:
        if not self._options.has_fixed_rectangles:
            yield from split_by_limits(pieces, self._options, self._progress)
            return
        # A piece's capacity is the most rows that a batch with it can have. Keys that are not in use count too.
        capacity = np.full(len(pieces), min(self._options.max_rows, len(pieces)))
        for key, counts in pieces.counts.items():
            np.minimum(capacity, self._batch_size(key) // np.maximum(counts, 1), out=capacity, where=counts > 0)
        start = 0
        while True:
            candidates = capacity[start : start + capacity[start]] if start < len(pieces) else capacity[:0]
            fits = np.minimum.accumulate(candidates) > np.arange(len(candidates))
            count = max(int(fits.sum()), 1)
            if self._options.round_num_seqs and start + count < len(pieces) and count < self._options.max_rows:
                count = round_size(count, up=False)
            end = start + count
            yield pieces[start:end]
            if end >= len(pieces):
                return
            start = end

    # One row of frames

    def _joinable(self, seqs: Pieces) -> Pieces:
        main_key, *others = self._keys
        for key in others:
            if (differs := seqs.counts[key] != seqs.counts[main_key]).any():
                bad = differs.argmax()
                raise UserError(
                    f"{main_key!r} has {seqs.counts[main_key][bad]} frames and {key!r} has {seqs.counts[key][bad]}, "
                    "but the network treats frames one by one, so they must pair up.",
                    "Use a target with one label for each frame, or a loss such as 'ctc'.",
                    self._locate(seqs.seqs[bad]),
                )
        in_use = Pieces.whole(seqs.seqs[0], {key: seqs.counts[key] for key in self._keys})
        return self._drop(in_use, in_use.counts[main_key] == 0, "sequence", "without frames")

    def _split_frames(self, pieces: Pieces) -> Iterator[Pieces]:
        main_key, batch_size = next(iter(self._keys)), min(map(self._batch_size, self._keys))
        bounds = offsets(pieces.counts[main_key])
        start = 0
        while start < bounds[-1]:
            first = np.searchsorted(bounds, start, side="right") - 1
            # RETURNN closes such a batch once it holds more than `max_seqs` sequences, so with one too many.
            last_allowed = np.searchsorted(pieces.seqs, pieces.seqs[first] + self._options.max_rows)
            end = min(start + batch_size, bounds[min(last_allowed + 1, len(pieces))])
            stop = np.searchsorted(bounds, end)
            edges = bounds[first : stop + 1].clip(start, end)
            starts = pieces.starts[main_key][first:stop] + edges[:-1] - bounds[first:stop]
            counts = np.diff(edges)
            yield Pieces(pieces.seqs[first:stop], dict.fromkeys(self._keys, starts), dict.fromkeys(self._keys, counts))
            start = end
        if not len(pieces):
            yield pieces
