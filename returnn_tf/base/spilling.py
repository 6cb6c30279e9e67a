"""Arrays that wait in a temporary file, because they may be needed again but should take no memory until then."""

from __future__ import annotations

import functools
import io
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable

import numpy as np

__all__ = ["SpillFile"]


class SpillFile:
    """The file has no name, and goes with the last of its readers. It never takes more than half of the free space."""

    def __init__(self) -> None:
        self._size = 0

    def put(self, values: np.ndarray) -> Callable[[], np.ndarray] | None:
        """The function that reads `values` back. None if they cannot be written, so that the caller must keep them."""
        start, data = self._size, np.ascontiguousarray(values).reshape(-1).view(np.uint8)
        try:
            if shutil.disk_usage(tempfile.gettempdir()).free < start + 2 * data.size:
                return None
            done = 0
            while done < data.size:
                done += os.pwrite(self._file.fileno(), data[done:].data, start + done)
        except OSError:
            return None
        self._size += data.size
        return functools.partial(self._read, start, values.shape, values.dtype)

    @functools.cached_property
    def _file(self) -> io.FileIO:
        file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    def _read(self, start: int, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        values = np.empty(shape, dtype)
        data, done = values.reshape(-1).view(np.uint8), 0
        while done < data.size:
            if not (count := os.preadv(self._file.fileno(), [data[done:].data], start + done)):
                raise OSError("a temporary file has lost its end")
            done += count
        return values
