"""A function that runs in a child process and exchanges messages with its parent. Neither outlives the other."""

from __future__ import annotations

import ctypes
import gc
import mmap
import multiprocessing
import os
import pickle
import queue
import signal
import sys
import threading
import time
import traceback
import warnings
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, NoReturn

from returnn_tf.base.errors import UserError

__all__ = ["Channel", "Worker"]

_MAX_SILENT_SECONDS = 30 * 60.0
_POLL_SECONDS = 0.5
_FORK = multiprocessing.get_context("fork")

# A child closes its copies of these, because an end that is open anywhere would hide its owner's death.
_open_ends: weakref.WeakSet[Connection] = weakref.WeakSet()
_forking = threading.Lock()


class Worker:
    """Runs `job` in a fork of this process, which so has the config, its functions and the exception hooks.

    The job waits while `buffer_size` of its messages are unread. Sending to it never waits for the job. `progress`
    is a number in shared memory for the job to keep. Unlike its unsent messages, that survives the job's death.
    """

    def __init__(self, job: Callable[[Channel], None], *, name: str, buffer_size: int) -> None:
        self._name = name
        self.progress = ctypes.c_int64.from_buffer(mmap.mmap(-1, 8))
        with _forking, warnings.catch_warnings():
            # Python warns of forks among threads. Those are TensorFlow's, which the child is kept from using.
            warnings.simplefilter("ignore", DeprecationWarning)
            self._connection, child_end = _FORK.Pipe()
            _open_ends.add(self._connection)
            arguments = job, child_end, buffer_size, self.progress
            self._process = _FORK.Process(target=_run_child, args=arguments, daemon=True)
            self._process.start()
            child_end.close()
        self._end = weakref.finalize(self, _kill, os.getpid(), self._process, self._connection)

    def send(self, message: object) -> None:
        with suppress(ConnectionError):  # `receive` tells why.
            self._connection.send(message)

    def receive(self, awaited: Callable[[], str]) -> Any:
        """The job's next message, or its exception. `awaited` names what is missing if the worker fails to answer."""
        try:
            self._wait(awaited)
            message = self._connection.recv()
        except (EOFError, OSError):
            self._process.join(_POLL_SECONDS)  # Its own exit code says more than that of our kill.
            raise _death(self._name, self._end(), awaited()) from None
        if isinstance(message, _Failure):
            raise message.error from _InWorker(message.trace)
        return message

    def _wait(self, awaited: Callable[[], str]) -> None:
        deadline = time.monotonic() + _MAX_SILENT_SECONDS
        while not self._connection.poll(_POLL_SECONDS):
            # A process that the worker forked may hold the connection open after the worker's death.
            if not self._process.is_alive() and not self._connection.poll():
                raise EOFError
            if time.monotonic() > deadline:
                self.stop()
                raise UserError(f"{self._name} did not give {awaited()} in {_MAX_SILENT_SECONDS / 60:g} minutes.")

    def stop(self) -> None:
        self._end()


class Channel:
    """The job's end of the connection. Threads move the messages, so the job works while they travel."""

    def __init__(self, connection: Connection, buffer_size: int, progress: ctypes.c_int64) -> None:
        self.progress = progress
        self._inbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._outbox: queue.Queue[bytes] = queue.Queue(buffer_size)
        for source, sink in ((connection.recv_bytes, self._inbox.put), (self._outbox.get, connection.send_bytes)):
            threading.Thread(target=_pump, args=(source, sink), daemon=True).start()

    def send(self, message: object) -> None:
        self._outbox.put(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))

    def receive(self) -> Any:
        return pickle.loads(self._inbox.get())


@dataclass(frozen=True)
class _Failure:
    error: Exception
    trace: str

    @classmethod
    def of(cls, error: Exception) -> _Failure:
        trace = "".join(traceback.format_exception(error))
        try:
            return cls(pickle.loads(pickle.dumps(error)), trace)
        except Exception:  # Its class may be one of the config's, or its arguments may not be plain data.
            return cls(RuntimeError(f"{type(error).__name__}: {error}"), trace)


class _InWorker(Exception):
    """Carries a worker's traceback into the log file."""


def _run_child(
    job: Callable[[Channel], None], connection: Connection, buffer_size: int, progress: ctypes.c_int64
) -> None:
    _detach_from_parent()
    _open_ends.add(connection)
    channel = Channel(connection, buffer_size, progress)
    try:
        job(channel)
    except Exception as error:
        channel.send(_Failure.of(error))
    threading.Event().wait()  # The last messages are still on their way.


def _detach_from_parent() -> None:
    gc.freeze()  # The parent's garbage must not be finalised twice.
    # The job may start workers of its own.
    _forking.release()
    multiprocessing.current_process().daemon = False
    for connection in list(_open_ends):
        connection.close()
    for stop_signal in (signal.SIGINT, signal.SIGTERM):  # What these mean for the run is the parent's business.
        signal.signal(stop_signal, signal.SIG_DFL)
    # Another thread of the parent may have held a lock of its streams.
    sys.stdout, sys.stderr = (os.fdopen(number, "w", buffering=1, closefd=False) for number in (1, 2))
    if sys.modules.get("tensorflow"):
        from returnn_tf.tensor.tf_internals import replace_eager_execution

        replace_eager_execution(_refuse_op)


def _refuse_op(*_: object) -> NoReturn:
    """An op would wait for ever for the threads of TensorFlow, which a fork does not have."""
    raise UserError("TensorFlow ops cannot run in a worker process.", "Use NumPy there, or do without workers.")


def _pump(source: Callable[[], bytes], sink: Callable[[bytes], None]) -> NoReturn:
    try:
        while True:
            sink(source())
    finally:
        os._exit(1)  # The parent is gone.


def _kill(parent: int, process: BaseProcess, connection: Connection) -> int | None:
    """End the worker and return its exit code. Forks of the parent inherit this finaliser, but not the worker."""
    if os.getpid() != parent:
        return None
    process.kill()
    process.join()
    connection.close()
    return process.exitcode


def _death(name: str, code: int | None, awaited: str) -> UserError:
    if code is None:
        return UserError(f"{name} was stopped before it gave {awaited}.")
    if code >= 0:
        return UserError(f"{name} ended with the exit status {code} before it gave {awaited}.")
    hint = "The system does this when memory runs out: try fewer workers." if code == -signal.SIGKILL else None
    return UserError(f"{name} died of {signal.Signals(-code).name} before it gave {awaited}.", hint)
