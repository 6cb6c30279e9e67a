"""What `ctc_prefix_search` knows about words. kernels/decoding_api.h describes the fields."""

from __future__ import annotations

import ctypes
import enum
import itertools
import os
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf
import xxhash

from returnn_tf.base.exporting import is_exporting
from returnn_tf.native_ops import _library

__all__ = ["SILENCE", "NgramModel", "Ragged", "WordKind", "WordTables", "assets_of", "call_kernel"]

SILENCE = -1

_assets: dict[str, tf.saved_model.Asset] = {}


class WordKind(enum.IntEnum):
    NONE = 0
    ANY = 1
    LISTED = 2
    PRONOUNCED = 3


class Ragged(NamedTuple):
    starts: np.ndarray
    values: np.ndarray

    @classmethod
    def of(cls, rows: Sequence[Sequence[int]]) -> Ragged:
        starts = np.cumsum([0, *map(len, rows)], dtype=np.int32)
        return cls(starts, np.fromiter(itertools.chain.from_iterable(rows), np.int32, starts[-1]))


def call_kernel(name: str, *arguments: object) -> None:
    """Call a function of the C ABI that returns a status. A failure is a `ValueError` with its message."""
    kernels = _library.kernels()
    if getattr(kernels, name)(*arguments):
        kernels.rtf_last_error.restype = ctypes.c_char_p
        raise ValueError(kernels.rtf_last_error().decode(errors="replace"))


class NgramModel:
    """A file that KenLM has read. While this lives, ops share it. Raises a `ValueError` with KenLM's message."""

    def __init__(self, path: str) -> None:
        self.path, self._handle = path, ctypes.c_void_p()
        call_kernel("rtf_open_ngram_model", os.fsencode(path), ctypes.byref(self._handle))
        weakref.finalize(self, _library.kernels().rtf_close_ngram_model, self._handle).atexit = False

    def words(self) -> list[str]:
        """By their ids."""
        function = _library.kernels().rtf_ngram_model_words
        function.restype = ctypes.c_char_p
        return function(self._handle).decode(errors="replace").split("\n")[:-1]

    def path_bytes(self) -> tf.Tensor:
        """The op's input. In an export it follows the file to its place among the assets."""
        if not is_exporting():
            return tf.constant(list(os.fsencode(self.path)), tf.int32)
        if self.path not in _assets:
            _assets[self.path] = tf.saved_model.Asset(self.path)
        return tf.cast(tf.io.decode_raw(_assets[self.path].asset_path, tf.uint8), tf.int32)


def assets_of(captured: Sequence[tf.Tensor]) -> list[tf.saved_model.Asset]:
    """The n-gram models among the tensors that exported functions have captured."""
    return [asset for asset in _assets.values() if any(asset.asset_path is each for each in captured)]


_NO_INTS, _NO_FLOATS, _NO_ROWS = np.zeros(0, np.int32), np.zeros(0, np.float32), Ragged.of([])


class WordTables(NamedTuple):
    """The defaults are those of a search that knows only labels."""

    kind: WordKind = WordKind.NONE
    spellings: Ragged = _NO_ROWS
    separator: int = -1
    entries: Ragged = _NO_ROWS
    entry_words: np.ndarray = _NO_INTS
    entry_scores: np.ndarray = _NO_FLOATS
    lm_ids: np.ndarray = _NO_INTS
    lm_shares: np.ndarray = _NO_FLOATS
    phrases: Ragged = _NO_ROWS
    boosts: np.ndarray = _NO_FLOATS
    lm: NgramModel | None = None
    lm_end_id: int = 0
    lm_scale: float = 0.0
    word_score: float = 0.0

    def inputs(self) -> list[np.ndarray | tf.Tensor]:
        """The op's constant inputs."""
        return [*self._arrays(), self.lm.path_bytes() if self.lm else _NO_INTS]

    def attributes(self) -> dict[str, float]:
        digest = xxhash.xxh3_64(repr((self.lm.path, os.stat(self.lm.path).st_ctime_ns) if self.lm else ()).encode())
        for array in self._arrays():
            digest.update(np.int64(array.size).tobytes() + array.tobytes())
        numbers = {name: getattr(self, name) for name in ("separator", "lm_end_id", "lm_scale", "word_score")}
        return {"kind": int(self.kind), "fingerprint": digest.intdigest() >> 1, **numbers}

    def _arrays(self) -> list[np.ndarray]:
        words = self.entry_words, self.entry_scores, self.lm_ids, self.lm_shares
        return [*self.spellings, *self.entries, *words, *self.phrases, self.boosts]
