"""The kernel of `ctc_prefix_search` on NumPy arrays, for one sequence that comes in pieces."""

from __future__ import annotations

import ctypes
import os
import threading
import weakref
from ctypes import c_bool, c_char_p, c_float, c_int32, c_int64, c_void_p
from typing import NamedTuple

import numpy as np

from returnn_tf.native_ops import _library
from returnn_tf.native_ops.word_tables import Ragged, WordTables, call_kernel

__all__ = ["CtcStream", "StreamHypothesis", "WordModel"]


# These mirror the structs of kernels/decoding_api.h.
class _Ragged(ctypes.Structure):
    _fields_ = (("count", c_int64), ("num_values", c_int64), ("starts", c_void_p), ("values", c_void_p))


class _WordTables(ctypes.Structure):
    _fields_ = (
        *(("kind", ctypes.c_int), ("spellings", _Ragged), ("separator", c_int32)),
        *(("entries", _Ragged), ("entry_words", c_void_p), ("entry_scores", c_void_p)),
        *(("words", c_int64), ("lm_ids", c_void_p), ("lm_shares", c_void_p)),
        *(("phrases", _Ragged), ("boosts", c_void_p)),
        *(("lm_path", c_char_p), ("lm_end_id", c_int32), ("lm_scale", c_float), ("word_score", c_float)),
    )


class _Rules(ctypes.Structure):
    _fields_ = (
        *(("classes", c_int64), ("beam", c_int64), ("blank_index", c_int32)),
        *(("label_loop", c_bool), ("beam_threshold", c_float), ("word_model", c_void_p)),
    )


class _Hypothesis(ctypes.Structure):
    _fields_ = (
        *(("labels", c_void_p), ("words", c_void_p), ("label_words", c_void_p)),
        *(("length", c_int32), ("word_count", c_int32), ("score", c_float)),
    )


class StreamHypothesis(NamedTuple):
    """As one row of `CtcHypotheses`, without padding."""

    labels: list[int]
    score: float
    words: list[int]
    label_words: list[int]


class WordModel:
    """`tables` in the form for searching. Any number of streams may share it."""

    def __init__(self, tables: WordTables) -> None:
        fields = {name: _as_c(value) for name, value in tables._asdict().items() if name != "lm"}
        path = os.fsencode(tables.lm.path if tables.lm else "")
        described = _WordTables(words=len(tables.lm_ids), lm_path=path, **fields)
        self.handle = c_void_p()
        call_kernel("rtf_make_word_model", ctypes.byref(described), ctypes.byref(self.handle))
        weakref.finalize(self, _library.kernels().rtf_delete_word_model, self.handle).atexit = False


def _as_c(value: object) -> object:
    if isinstance(value, Ragged):
        return _Ragged(len(value.starts) - 1, len(value.values), value.starts.ctypes.data, value.values.ctypes.data)
    return value.ctypes.data if isinstance(value, np.ndarray) else value


class CtcStream:
    """A search that has seen no frame yet. The options are those of `ctc_prefix_search`."""

    def __init__(
        self, words: WordModel, classes: int, blank_index: int, beam_size: int, beam_threshold: float, label_loop: bool
    ) -> None:
        rules = _Rules(classes, beam_size, blank_index, label_loop, beam_threshold, words.handle)
        self._words, self._classes, self._frames = words, classes, 0
        self._handle, self._lock = c_void_p(), threading.Lock()
        call_kernel("rtf_start_ctc_stream", ctypes.byref(rules), ctypes.byref(self._handle))
        weakref.finalize(self, _library.kernels().rtf_delete_ctc_stream, self._handle).atexit = False

    def feed(self, log_probs: np.ndarray) -> None:
        """Search further frames [T, V]."""
        frames = np.ascontiguousarray(log_probs, np.float32)
        assert frames.shape[1:] == (self._classes,)
        with self._lock:
            self._frames += len(frames)
            call_kernel("rtf_feed_ctc_stream", self._handle, c_void_p(frames.ctypes.data), c_int64(len(frames)))

    def read(self, only_settled: bool) -> StreamHypothesis:
        """The best hypothesis if the sequence ends here or, with the score 0, what no later frame can change."""
        with self._lock:
            labels, words, label_words = arrays = np.empty((3, self._frames + 1), np.int32)
            found = _Hypothesis(*(each.ctypes.data for each in arrays))
            call_kernel("rtf_read_ctc_stream", self._handle, c_bool(only_settled), ctypes.byref(found))
        length, count = found.length, found.word_count
        return StreamHypothesis(
            labels[:length].tolist(), found.score, words[:count].tolist(), label_words[:length].tolist()
        )
