"""Recordings that cannot be entered in the middle are decoded once, into a temporary file."""

from __future__ import annotations

import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

import numpy as np

from returnn_tf.base.errors import UserError
from returnn_tf.datasets.audio.samples import BLOCK_SAMPLES, Audio, resampled_blocks
from returnn_tf.datasets.audio.seeking import cut

__all__ = ["MAX_KEPT_BYTES", "DecodedRecordings"]

MAX_KEPT_BYTES = 2**32
"""Once the file has this size it starts anew. No recording may be larger."""

_SAMPLE_BYTES = 4


class _Recording(NamedTuple):
    offset: int
    length: int
    channels: int
    sample_rate: int


class DecodedRecordings:
    def __init__(self) -> None:
        self._spool: _Spool | None = None

    def segment(
        self, key: Hashable, decode: Callable[[], Iterator[Audio]], start: float, end: float | None
    ) -> Iterator[Audio]:
        """A part of the recording `key`, which `decode` gives whole if it is not kept yet."""
        spool = self._spool
        # A forked process must not write to its parent's file.
        if not spool or spool.owner != os.getpid() or (spool.is_full and key not in spool.recordings):
            spool = self._spool = _Spool()
        recording = spool.recording(key, decode)
        rate = recording.sample_rate
        first = min(round(start * rate), recording.length)
        last = recording.length if end is None else min(round(end * rate), recording.length)
        return cut(spool.read(recording, first, last), first / rate, start, end)


class _Spool:
    """A file without a name, which is gone when its last reader is."""

    def __init__(self) -> None:
        self.owner, self._lock = os.getpid(), threading.Lock()
        self.recordings: dict[Hashable, _Recording] = {}
        self._file, self._size = tempfile.TemporaryFile(), 0  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    @property
    def is_full(self) -> bool:
        return self._size >= MAX_KEPT_BYTES

    def recording(self, key: Hashable, decode: Callable[[], Iterator[Audio]]) -> _Recording:
        with self._lock:
            if key not in self.recordings:
                self.recordings[key] = self._append(decode())
            return self.recordings[key]

    def _append(self, blocks: Iterator[Audio]) -> _Recording:
        offset, length, channels, rate = self._file.seek(self._size), 0, 1, 0
        for samples, rate in resampled_blocks(blocks, None):  # noqa: B007
            if self._file.tell() - offset + samples.size * _SAMPLE_BYTES > MAX_KEPT_BYTES:
                raise UserError(f"it decodes to more than {MAX_KEPT_BYTES:,} bytes.", "Convert it to FLAC or WAV.")
            self._file.write(samples.astype(np.float32, copy=False).tobytes())
            length, channels = length + len(samples), samples.shape[1] if samples.ndim > 1 else 1
        if not length:
            raise UserError("it has no samples.")
        self._file.flush()
        self._size = self._file.tell()
        return _Recording(offset, length, channels, rate)

    def read(self, recording: _Recording, first: int, last: int) -> Iterator[Audio]:
        offset, _, channels, rate = recording
        step, width = BLOCK_SAMPLES // channels, channels * _SAMPLE_BYTES
        for start in range(first, last, step):
            content = os.pread(self._file.fileno(), min(step, last - start) * width, offset + start * width)
            samples = np.frombuffer(content, np.float32).copy()
            yield Audio(samples if channels == 1 else samples.reshape(-1, channels), rate)
