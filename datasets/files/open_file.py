"""Reads at given places in any number of files, with a bounded number of descriptors."""

from __future__ import annotations

import io
import os
import resource
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

import numpy as np

from returnn_tf.base.errors import UserError

__all__ = ["OpenFile", "temporary_space"]

_pool: dict[object, io.FileIO] = {}
"""The open files, oldest first. One that leaves the pool closes when the last read of it ends."""

_MAX_TEMPORARY_FILES = 16
_temporary_files: weakref.WeakValueDictionary[int, OpenFile] = weakref.WeakValueDictionary()
"""Those that are in use and that nobody is writing to, oldest first. A fork must not write to its parent's."""
os.register_at_fork(after_in_child=_temporary_files.clear)


class OpenFile:
    """A file to read from for as long as this object lives. Threads and forked processes can share it.

    All such objects together take at most a quarter of the descriptors that the process may have. Beyond that, files
    are closed, and opened again by name when they are read. A temporary file has no name, and so stays open.

    A memory map would be no faster for scattered reads. It would count the pages around each read as this process's
    memory, and kill the process if the file got shorter.
    """

    def __init__(self, file: IO[bytes], where: str) -> None:
        """`file` is open for reading. The caller may close it afterwards."""
        self._where, self._key = where, object()
        self._path = None if isinstance(file.name, int) else os.path.realpath(file.name)
        self._version = _version(file.fileno())
        self.size = self._version[0]
        own = _unbuffered(os.dup(file.fileno()))
        self._nameless = None if self._path else own
        if self._path:
            _add_to_pool(self._key, own)
            weakref.finalize(self, _pool.pop, self._key, None)

    def read(self, starts: np.ndarray, sizes: np.ndarray) -> list[bytes]:
        """`size` bytes from each `start` on, at most 2 GiB each."""
        spans = zip(starts.tolist(), sizes.tolist(), strict=True)
        try:
            file = self._file()
            descriptor = file.fileno()
            parts = [os.pread(descriptor, size, start) for start, size in spans]
        except OSError as error:
            raise UserError(f"cannot read it: {error}.", where=self._where) from error
        if sum(map(len, parts)) < sizes.sum():
            raise UserError(
                "it has become shorter since it was opened.", "Start again once it is complete.", self._where
            )
        return parts

    def stream(self) -> IO[bytes]:
        """A seekable file object that holds no descriptor, for a library such as `zipfile`."""
        return io.BufferedReader(_Stream(self))

    def _file(self) -> io.FileIO:
        if file := self._nameless or _pool.get(self._key):
            return file
        assert self._path
        file = _unbuffered(os.open(self._path, os.O_RDONLY))
        if _version(file.fileno()) != self._version:
            raise UserError("it has changed since it was opened.", "Start again once it is complete.", self._where)
        _add_to_pool(self._key, file)
        return file


@contextmanager
def temporary_space() -> Iterator[tuple[IO[bytes], OpenFile]]:
    """A temporary file to append to during the block, and the same file to read from afterwards.

    Each such file holds a descriptor until its last reader is gone. So if there are many, the newest is shared.
    """
    known = _temporary_files.valuerefs()
    newest = known[-1]() if len(known) >= _MAX_TEMPORARY_FILES else None
    if (content := _temporary_files.pop(id(newest), None)) is None:
        with tempfile.TemporaryFile() as new:
            content = OpenFile(new, "the temporary file of the unpacked text")
    with open(os.dup(content._file().fileno()), "r+b") as file:
        yield file, content
        content.size = file.seek(0, os.SEEK_END)
    _temporary_files[id(content)] = content


class _Stream(io.RawIOBase):
    def __init__(self, file: OpenFile) -> None:
        self._file, self._position = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._file.size}[whence]
        if position < 0:
            raise OSError("cannot seek before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        size = max(0, min(len(buffer), self._file.size - self._position, 2**30))
        buffer[:size] = self._file.read(np.array([self._position]), np.array([size]))[0]
        self._position += size
        return size


def _unbuffered(descriptor: int) -> io.FileIO:
    """An object that closes the descriptor when nothing refers to it any more."""
    file = io.FileIO(descriptor, closefd=False)
    weakref.finalize(file, os.close, descriptor)
    return file


def _version(descriptor: int) -> tuple[int, int]:
    status = os.fstat(descriptor)
    return status.st_size, status.st_mtime_ns


def _add_to_pool(key: object, file: io.FileIO) -> None:
    # There is no lock, which a fork could copy while it is held. Each operation on a dict is atomic.
    _pool[key] = file
    allowed = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if allowed != resource.RLIM_INFINITY and len(_pool) > allowed // 4:
        with suppress(RuntimeError, StopIteration):  # another thread has changed the pool
            _pool.pop(next(iter(_pool)), None)
