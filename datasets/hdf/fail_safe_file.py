"""A file for HDF5 to write to, which never tells it of a failure."""

from __future__ import annotations

import io
import os
from pathlib import Path
from typing import Any

__all__ = ["FailSafeFile"]


class FailSafeFile(io.RawIOBase):
    """HDF5 cannot close a file after a failed write, and crashes the process when it tries again.

    So from the first failure on, such as a full disk, writes go to memory. Call `raise_failure` after each use of HDF5.
    """

    def __init__(self, path: Path) -> None:
        self._file = io.FileIO(path, "w+")
        self._position = self._size = 0
        self._failure: BaseException | None = None
        self._unwritten: list[tuple[int, bytes]] = []

    def raise_failure(self) -> None:
        if self._failure:
            raise self._failure

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}[whence]
        return self._position

    def tell(self) -> int:
        return self._position

    def write(self, data: Any) -> int:
        data, start, done = memoryview(data).cast("B"), self._position, 0
        try:
            while done < len(data) and not self._failure:
                done += os.pwrite(self._file.fileno(), data[done:], start + done)
        except BaseException as error:  # Ctrl-C too
            self._failure = error.with_traceback(None)
        if self._failure:
            self._unwritten.append((start, bytes(data)))
        self._position = start + len(data)
        self._size = max(self._size, self._position)
        return len(data)

    def readinto(self, buffer: Any) -> int:
        buffer, start = memoryview(buffer).cast("B"), self._position
        end = self._position = start + len(buffer)
        buffer[:] = os.pread(self._file.fileno(), len(buffer), start).ljust(len(buffer), b"\0")
        for offset, data in self._unwritten:
            if (first := max(start, offset)) < (last := min(end, offset + len(data))):
                buffer[first - start : last - start] = data[first - offset : last - offset]
        return len(buffer)

    def truncate(self, size: int | None = None) -> int:
        self._size = self._position if size is None else size
        try:
            self._file.truncate(self._size)
        except OSError as error:
            self._failure = self._failure or error
        return self._size

    def close(self) -> None:
        self._file.close()
        super().close()
