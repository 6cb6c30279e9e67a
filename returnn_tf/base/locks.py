"""Lock files, which keep an output or a model folder to one job."""

from __future__ import annotations

import errno
import fcntl
import os
import re
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

from returnn_tf.base.errors import UserError
from returnn_tf.base.leftovers import removed_afterwards

__all__ = ["Locked", "folder_locked", "history_locked", "locked"]

_RETRY_SECONDS = 0.05

# The system's locks belong to a whole process, so they keep no second user within it out.
_held: set[Path] = set()
_held_guard = threading.Lock()
os.register_at_fork(after_in_child=_held.clear)


class Locked(Exception):
    """Someone else holds the lock. `holder` names them, and `remedy` says what to do if they may be dead."""

    def __init__(self, holder: str, remedy: str = "") -> None:
        super().__init__(holder)
        self.holder, self.remedy = holder, remedy


@contextmanager
def locked(path: Path, wait_seconds: float = 0) -> Iterator[bool]:
    """Hold the lock file `path` for the block, or raise `Locked`. Yields whether a killed job had left it behind.

    The lock is the system's: it ends with the process, however that ends, and no forked child holds it. On a file
    system without locks, the file itself is the lock, until it is removed or its holder is known to be dead.
    """
    path = path.parent.resolve() / path.name
    deadline = time.monotonic() + wait_seconds
    while True:
        try:
            descriptor, was_left = _acquire(path)
            break
        except Locked:
            if time.monotonic() >= deadline:
                raise
            time.sleep(_RETRY_SECONDS)
    try:
        with removed_afterwards(path):
            yield was_left
    finally:
        os.close(descriptor)
        _held.discard(path)


def folder_locked(folder: Path) -> AbstractContextManager[None]:
    """Keep other training runs out of a model folder."""
    where = f"model folder {str(folder.absolute())!r}"
    return _locked_for_training(folder / ".returnn_tf.lock", where, "give `model` another folder")


def history_locked(path: Path) -> AbstractContextManager[None]:
    """Keep other training runs from a learning-rate file. Evaluations may still add to it."""
    lock, where = path.with_name(f".{path.name}.training.lock"), f"learning-rate file {str(path)!r}"
    return _locked_for_training(lock, where, "give this one its own `learning_rate_file`")


@contextmanager
def _locked_for_training(lock: Path, where: str, way_out: str) -> Iterator[None]:
    with ExitStack() as held:
        try:
            lock.parent.mkdir(parents=True, exist_ok=True)
            held.enter_context(locked(lock))
        except OSError as error:
            raise UserError(f"cannot write there: {error.strerror}.", where=where) from error
        except Locked as error:
            hint = f"Wait for that run to end, or {way_out}.{error.remedy}"
            raise UserError(f"{error.holder} is training there.", hint, where) from None
        yield


def _acquire(path: Path) -> tuple[int, bool]:
    with _held_guard:
        if path in _held:
            raise Locked("another part of this process")
        while True:
            try:
                descriptor, existed = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666), False
            except FileExistsError:
                try:
                    descriptor, existed = os.open(path, os.O_RDWR | os.O_NOFOLLOW), True
                except FileNotFoundError:
                    continue
            try:
                _lock(descriptor, path, existed)
                if _is_at(descriptor, path):
                    break
            except BaseException:
                os.close(descriptor)
                raise
            os.close(descriptor)  # Its holder removed it between our opening and our locking.
        _held.add(path)
    with suppress(OSError):  # The name is only for messages, and the disk may be full.
        os.ftruncate(descriptor, 0)
        os.pwrite(descriptor, f"process {os.getpid()} on {socket.gethostname()}\n".encode(), 0)
    return descriptor, existed


def _lock(descriptor: int, path: Path, existed: bool) -> None:
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        holder = os.pread(descriptor, 300, 0).decode(errors="replace").strip() or "another process"
        if error.errno in (errno.EACCES, errno.EAGAIN):
            raise Locked(holder) from None
        if existed and not _has_ended(holder):
            remedy = f"\nThis file system has no locks. If that process has ended, delete {str(path)!r}."
            raise Locked(holder, remedy) from None


def _is_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False


def _has_ended(holder: str) -> bool:
    """That can be known only of a process on this machine."""
    match = re.fullmatch(r"process (\d{1,9}) on (.*)", holder)
    if not match or match[2] != socket.gethostname():
        return False
    try:
        os.kill(int(match[1]), 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False
