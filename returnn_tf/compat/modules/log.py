"""`returnn.log`: `print(..., file=log.v3)` writes to our log."""

from __future__ import annotations

import io
import logging
from collections.abc import Sequence

import returnn_tf.base.log as ours
from returnn_tf.base import Config

__all__ = ["log"]


class _Stream(io.TextIOBase):
    def __init__(self, verbosity: int) -> None:
        self._level = ours.level_of(verbosity)
        self._unfinished = ""

    def write(self, text: str) -> int:
        *lines, self._unfinished = (self._unfinished + text).split("\n")
        for line in lines:
            ours.log.log(self._level, "%s", line)
        return len(text)


class _Log:
    """A stream for each verbosity. A program that imports this itself says by `initialize` where the lines go."""

    def __init__(self) -> None:
        self.v1, self.v2, self.v3, self.v4, self.v5 = map(_Stream, range(1, 6))

    @property
    def verbose(self) -> list[bool]:
        """For each verbosity from 0 to 5, whether its lines are shown or kept anywhere."""
        lowest = min((handler.level for handler in ours.log.handlers), default=logging.WARNING)
        return [ours.level_of(verbosity) >= lowest for verbosity in range(6)]

    def initialize(self, logs: Sequence[str] | None = None, verbosity: Sequence[int] | None = None) -> None:
        self.init_by_config(Config({"log": logs, "log_verbosity": verbosity}))

    def init_by_config(self, config: Config) -> None:
        ours.log.setLevel(ours.STEP)
        ours.log.propagate = False
        ours.configure(config)

    def print_warning(self, text: str) -> None:
        ours.log.warning("%s", text)

    def flush(self) -> None:
        for handler in ours.log.handlers:
            handler.flush()


log = _Log()
