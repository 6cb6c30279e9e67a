"""Signals that ask a run to save its state and end."""

from __future__ import annotations

import signal
import threading
from typing import Any

from returnn_tf.base.log import log_stacks, thread_stacks

__all__ = ["RUN_AGAIN", "STOP_SIGNALS", "RunAgain", "StopSignals"]

RUN_AGAIN = 75
"""The exit status of a run that has stopped in good order: EX_TEMPFAIL of sysexits.h."""

STOP_SIGNALS = signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT
"""How schedulers and users ask for that. Grid Engine announces a suspension with SIGUSR1, and a kill with SIGUSR2."""


class RunAgain(Exception):
    """The run was asked to stop, and the same command would go on with it."""


class StopSignals:
    """A context manager in which the `STOP_SIGNALS` are only noted, in `received`. A second Ctrl-C acts as usual."""

    def __init__(self) -> None:
        self.received = ""
        self._stacks = ""
        self._old_handlers: dict[signal.Signals, Any] = {}

    def __enter__(self) -> StopSignals:
        if threading.current_thread() is threading.main_thread():  # No other can have handlers.
            self._old_handlers = {number: signal.signal(number, self._note) for number in STOP_SIGNALS}
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._old_handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if self.received:
            log_stacks(self._stacks)

    def _note(self, number: int, _: object) -> None:
        # No logging here, because the signal may have come in the middle of a message.
        self.received, self._stacks = signal.Signals(number).name, thread_stacks()
        if number == signal.SIGINT:
            signal.signal(number, signal.default_int_handler)
