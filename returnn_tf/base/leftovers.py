"""Temporary files and folders that must not outlive the process, not even when a signal ends it."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

__all__ = ["remove", "remove_leftovers", "removed_afterwards", "scratch_folder"]

_paths: list[Path] = []
os.register_at_fork(after_in_child=_paths.clear)


@contextmanager
def removed_afterwards(path: Path) -> Iterator[Path]:
    """Remove the file or folder `path`, if there is one, when the block ends or `remove_leftovers` is called."""
    absolute = path.absolute()
    _paths.append(absolute)
    try:
        yield path
    finally:
        if absolute in _paths:
            _paths.remove(absolute)
            remove(absolute)


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A private folder among the system's temporary files, for the block."""
    with removed_afterwards(Path(tempfile.mkdtemp(prefix="returnn-tf-"))) as folder:
        yield folder


def remove_leftovers() -> None:
    """Remove the paths of all open blocks, innermost first. For a process that is about to end without unwinding."""
    with suppress(IndexError):
        while True:
            remove(_paths.pop())


def remove(path: Path) -> None:
    """Remove a file or a folder as far as that is possible."""
    with suppress(OSError):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink()
