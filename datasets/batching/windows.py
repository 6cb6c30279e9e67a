"""Neighbouring frames: `window` stacks them as features, and `context_window` adds them around each row of a batch."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np

from returnn_tf.base.errors import UserError
from returnn_tf.datasets.core.ragged import offsets, ranges
from returnn_tf.datasets.core.reader import EpochReader, Lengths

__all__ = ["Context", "PaddingReader", "parse_context", "read_windows", "sliding_window"]

Context = dict[str, tuple[int, int]]
"""For some data keys, the number of frames to add on the left and on the right."""

_Read = Callable[[np.ndarray, np.ndarray], np.ndarray]


def sliding_window(frames: np.ndarray, window: int) -> np.ndarray:
    """[T, F] -> [T, window * F]: each frame amid its neighbours, with zeros beyond the ends. `window` is odd."""
    if window == 1:
        return frames
    lengths = np.array([len(frames)])
    return read_windows(lambda *_: frames, np.zeros(1, np.int64), lengths, lengths, window)


def read_windows(read: _Read, starts: np.ndarray, counts: np.ndarray, lengths: np.ndarray, window: int) -> np.ndarray:
    """`sliding_window` for stretches of many sequences, whose plain frames `read(starts, counts)` gives."""
    widened = counts + window - 1
    frames = _read_padded(read, starts - window // 2, widened, lengths)
    if frames.ndim != 2:
        raise UserError(f"'window' needs feature vectors, but a frame of 'data' has the shape {frames.shape[1:]}.")
    rows = ranges(offsets(widened)[:-1], counts)[:, None] + np.arange(window)
    return frames[rows].reshape(len(rows), window * frames.shape[1])


def _read_padded(read: _Read, starts: np.ndarray, counts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Read stretches that may reach beyond their sequences, where the frames are zero."""
    first, end = starts.clip(0, lengths), (starts + counts).clip(0, lengths)
    inside = read(first, end - first)
    padded = np.zeros((counts.sum(), *inside.shape[1:]), inside.dtype)
    padded[ranges(offsets(counts)[:-1] + first - starts, end - first)] = inside
    return padded


def parse_context(option: Any) -> Context:
    """`context_window`: a width for "data", a dict of key to width, or two dicts of frames on the left and right."""
    widths: Any = {"data": option or 0} if isinstance(option, numbers.Integral | None) else option
    if isinstance(option, list | tuple) and len(option) == 2 and all(map(_is_counts, option)):
        left, right = option
        sides = {key: (left.get(key, 0), right.get(key, 0)) for key in {**left, **right}}
    elif _is_counts(widths):
        sides = {key: ((width - 1) // 2, width // 2) for key, width in widths.items() if width}
    else:
        hint = "Give a number of frames, a dict of data key to one, or two such dicts for left and right."
        raise UserError(f"cannot use {option!r} as 'context_window'.", hint)
    return {key: frames for key, frames in sides.items() if any(frames)}


def _is_counts(value: object) -> bool:
    return isinstance(value, Mapping) and all(isinstance(n, numbers.Integral) and int(n) >= 0 for n in value.values())


class PaddingReader:
    """An `EpochReader` that gives zeros for the frames of `keys` before and after a sequence."""

    def __init__(self, reader: EpochReader, keys: Collection[str]) -> None:
        self._reader = reader
        self._lengths = {key: np.zeros(0, np.int64) for key in keys}
        self._first_kept = 0
        self.tags, self.corpus_indices = reader.tags, reader.corpus_indices
        self.fraction_done, self.locate = reader.fraction_done, reader.locate

    def length_blocks(self) -> Iterator[Lengths]:
        for block in self._reader.length_blocks():
            self._lengths = {key: np.concatenate([kept, block[key]]) for key, kept in self._lengths.items()}
            yield block

    def frames(self, key: str, seqs: np.ndarray, starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
        if key not in self._lengths:
            return self._reader.frames(key, seqs, starts, counts)
        lengths = self._lengths[key][seqs - self._first_kept]
        return _read_padded(lambda *inside: self._reader.frames(key, seqs, *inside), starts, counts, lengths)

    def release(self, seq: int) -> None:
        self._reader.release(seq)
        self._lengths = {key: kept[seq - self._first_kept :] for key, kept in self._lengths.items()}
        self._first_kept = seq
