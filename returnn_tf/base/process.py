"""Process-wide plumbing for commands: output streams, signals that end it, and exceptions in other threads."""

from __future__ import annotations

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from returnn_tf.base.leftovers import remove_leftovers

__all__ = ["leftovers_removed_on_signals", "redirected_descriptor", "thread_errors_raised"]

_WAKE_UP = signal.SIGURG  # No scheduler sends it, and by default it does nothing.
_ENDING_SIGNALS = signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU
_PATIENCE_SECONDS = 3.0


@contextmanager
def redirected_descriptor(descriptor: int, target: int) -> Iterator[None]:
    """Send what is written to a file descriptor to `target`. This also holds for C++ code and child processes."""
    _flush()
    saved = os.dup(descriptor)
    os.dup2(target, descriptor)
    try:
        yield
    finally:
        _flush()
        os.dup2(saved, descriptor)
        os.close(saved)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__):
        if stream:
            stream.flush()


@contextmanager
def leftovers_removed_on_signals() -> Iterator[None]:
    """A signal that ends the process during the block first removes its partial files. Call this in the main thread.

    Signals that are ignored, as under `nohup`, or that have a handler, stay as they are.
    """
    numbers = [number for number in _ENDING_SIGNALS if signal.getsignal(number) == signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, _clean_up_and_die)
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    old_writer, ended = signal.set_wakeup_fd(writer, warn_on_full_buffer=False), threading.Event()
    threading.Thread(target=_watch_signals, args=(reader, ended), name="signal watch", daemon=True).start()
    try:
        yield
    finally:
        ended.set()
        signal.set_wakeup_fd(old_writer)
        os.close(writer)
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


def _clean_up_and_die(number: int, _: object) -> None:
    remove_leftovers()
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    os._exit(128 + number)  # The first process of a container does not die of a signal.


def _watch_signals(reader: int, ended: threading.Event) -> None:
    """Python runs handlers in the main thread alone, which may be stuck in TensorFlow. Then this one steps in."""
    with open(reader, "rb", buffering=0) as pipe:
        while number := pipe.read(1):
            if signal.getsignal(number[0]) is _clean_up_and_die and not ended.wait(_PATIENCE_SECONDS):
                remove_leftovers()
                os._exit(128 + number[0])


os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))  # or a child's signal would end its parent


@contextmanager
def thread_errors_raised() -> Iterator[None]:
    """Raise the first exception that ends another thread in the main thread, which must be the one that calls this.

    A signal carries it over, because that also wakes a main thread that is waiting for the one that died.
    """
    errors: list[BaseException] = []
    main_thread = threading.get_ident()

    def forward(failure: threading.ExceptHookArgs) -> None:
        if failure.exc_value and not isinstance(failure.exc_value, SystemExit) and not errors:
            errors.append(failure.exc_value)
            signal.pthread_kill(main_thread, _WAKE_UP)

    def raise_first(*_: object) -> None:
        if errors:
            raise errors[0]

    old_handler = signal.signal(_WAKE_UP, raise_first)
    old_hook, threading.excepthook = threading.excepthook, forward
    try:
        yield
        raise_first()  # in case some `except` on the way swallowed it
    finally:
        threading.excepthook = old_hook
        signal.signal(_WAKE_UP, old_handler)
