"""Show how far a pass over a dataset has come: a bar on a terminal, and plain lines elsewhere."""

from __future__ import annotations

import datetime
import logging
import sys
import time
from collections.abc import Callable

from returnn_tf.base.log import FILE_ONLY, STEP, log
from returnn_tf.base.progress_bar import SECONDS_PER_LINE, SECONDS_PER_REDRAW, progress_bar

__all__ = ["Progress"]


class Progress:
    """A context manager. `describe` gives the scores so far, and is called only when they are shown."""

    def __init__(self, title: str, describe: Callable[[], str]) -> None:
        self._title = title
        self._describe = describe
        self._start = self._last_redraw = self._last_line = time.monotonic()
        self._steps = self._sequences = 0
        self._bar = progress_bar() if sys.stdout.isatty() else None

    def __enter__(self) -> Progress:
        if self._bar:
            self._bar.add_task(self._title, total=1.0, status="")
            self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar:
            self._bar.stop()

    def advance(self, num_sequences: int, fraction_done: float | None) -> None:
        """Count one batch."""
        self._steps += 1
        self._sequences += num_sequences
        now = time.monotonic()
        if self._bar and now - self._last_redraw >= SECONDS_PER_REDRAW:
            self._last_redraw = now
            status = self._status(now, fraction_done)
            self._bar.update(self._bar.task_ids[0], completed=fraction_done, status=status, refresh=True)
        level = logging.INFO if now - self._last_line >= SECONDS_PER_LINE else STEP
        if level == logging.INFO:
            self._last_line = now
        if any(handler.level <= level for handler in log.handlers):
            done = f" ({fraction_done:.0%})" if fraction_done else ""
            line = f"{self._title}, step {self._steps}{done}: {self._status(now, fraction_done)}"
            log.log(level, line, extra=FILE_ONLY if self._bar else None)

    def _status(self, now: float, fraction_done: float | None) -> str:
        seconds = max(now - self._start, 1e-9)
        parts = [self._describe(), f"{self._sequences / seconds:.0f} seqs/s"]
        if fraction_done:
            parts.append(f"{datetime.timedelta(seconds=round(seconds * (1 / fraction_done - 1)))} left")
        return ", ".join(filter(None, parts))
