"""Cut sequences into windows."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping

import numpy as np

from returnn_tf.base.errors import UserError
from returnn_tf.datasets.batching.options import UNLIMITED, PerKey, value_for
from returnn_tf.datasets.batching.pieces import Pieces
from returnn_tf.datasets.batching.stats import EpochStats
from returnn_tf.datasets.core.ragged import ranges

__all__ = ["Chunker"]


class Chunker:
    """Starts a window of `size` frames every `step` frames, as long as more than `min_size` frames are left.

    The main key, "data" if it is in use, sets the pace. Keys without a time axis, keys without a step, and any other
    key of at most one frame go whole into each chunk.
    """

    def __init__(
        self, size: PerKey, step: PerKey, min_size: PerKey, *, keys: Collection[str], timed_keys: Collection[str]
    ) -> None:
        for key in timed_keys:
            if any(isinstance(option, Mapping) and key not in option for option in (size, step)):
                raise UserError(f"'chunking' gives no size or no step for the data key {key!r}.", "Add it to both.")
        self._keys = keys
        self._steps = {key: frames for key in sorted(timed_keys) if (frames := value_for(step, key, 0))}
        if not self._steps:
            raise UserError("'chunking' gives no step for any data key with a time axis.", "Remove 'chunking'.")
        self._sizes = {key: value_for(size, key, UNLIMITED) for key in self._steps}
        self._min_sizes = {key: value_for(min_size, key, 0) for key in self._steps}
        self._main_key = "data" if "data" in self._steps else next(iter(self._steps))

    def cut(self, seqs: Pieces, stats: EpochStats, locate: Callable[[int], str]) -> Pieces:
        """The chunks of whole sequences, for the keys in use."""
        is_empty = seqs.counts[self._main_key] == 0
        stats.drop(is_empty.sum(), "sequence", "without frames")
        seqs = seqs[~is_empty]
        is_cut = {key: self._is_cut(key, seqs) for key in self._steps}
        num_chunks = np.full(len(seqs), UNLIMITED)
        for key, step in self._steps.items():
            self._check_in_step(key, seqs[is_cut[key]], locate)
            fitting = np.maximum(-((self._min_sizes[key] - seqs.counts[key]) // step), 1)
            num_chunks = np.where(is_cut[key], np.minimum(num_chunks, fitting), num_chunks)
        stats.drop(self._frames_left_out(seqs.counts[self._main_key], num_chunks), "frame", "outside every chunk")

        owner, number = np.repeat(np.arange(len(seqs)), num_chunks), ranges(0, num_chunks)
        starts = dict.fromkeys(self._keys, np.zeros_like(owner))
        counts = {key: seqs.counts[key][owner] for key in self._keys}
        for key, step in self._steps.items():
            starts[key] = number * step * is_cut[key][owner]
            counts[key] = np.minimum(counts[key] - starts[key], self._sizes[key])
        return Pieces(seqs.seqs[owner], starts, counts)

    def _is_cut(self, key: str, seqs: Pieces) -> np.ndarray:
        return (seqs.counts[key] > 1) | (key == self._main_key)

    def _check_in_step(self, key: str, seqs: Pieces, locate: Callable[[int], str]) -> None:
        """Chunks of keys that run out at different times would pair frames with the wrong labels."""
        main_key = self._main_key
        if self._steps[key] == self._steps[main_key]:
            differs = seqs.counts[key] != seqs.counts[main_key]
        else:
            differs = self._num_steps(key, seqs) != self._num_steps(main_key, seqs)
        if differs.any():
            bad = differs.argmax()
            raise UserError(
                f"cannot chunk {seqs.counts[main_key][bad]} frames of {main_key!r} in steps of {self._steps[main_key]} "
                f"together with {seqs.counts[key][bad]} frames of {key!r} in steps of {self._steps[key]}.",
                "Give 'chunking' a size and a step for each key, in the ratio of their lengths, or remove it.",
                locate(seqs.seqs[bad]),
            )

    def _num_steps(self, key: str, seqs: Pieces) -> np.ndarray:
        return (seqs.counts[key] - max(self._min_sizes[key], 1)) // self._steps[key]

    def _frames_left_out(self, lengths: np.ndarray, num_chunks: np.ndarray) -> int:
        size, step = self._sizes[self._main_key], self._steps[self._main_key]
        last_start = (num_chunks - 1) * step
        covered = (num_chunks - 1) * min(size, step) + np.minimum(lengths - last_start, size)
        return int((lengths - covered).sum())
