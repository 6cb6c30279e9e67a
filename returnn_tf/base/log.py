"""Where the messages of the logger "returnn_tf" go: the terminal and the config's log files."""

from __future__ import annotations

import faulthandler
import logging
import signal
import string
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from returnn_tf.base.config import Config
from returnn_tf.base.errors import UserError, located
from returnn_tf.base.outputs import NO_ROOM, refuse_if_input
from returnn_tf.base.settings import Settings

__all__ = [
    "FILE_ONLY",
    "RESULT",
    "STEP",
    "configure",
    "log",
    "log_as_worker",
    "log_files",
    "log_stacks",
    "terminal_logging",
    "thread_stacks",
]

log = logging.getLogger("returnn_tf")

RESULT = logging.INFO + 5
"""The level of scores and of the names of written files."""
STEP = logging.DEBUG - 5
"""The level of one line per batch."""
FILE_ONLY = {"file_only": True}
"""Pass this as `extra` to keep a message off the terminal."""

_LEVEL_OF_VERBOSITY = [logging.ERROR, RESULT, RESULT, logging.INFO, logging.DEBUG, STEP]
(_DEFAULT_VERBOSITY,) = Settings.log_verbosity.default
_STDERR = 2
_KEYS_WITH_INPUTS = "train", "dev", "eval", "eval_datasets", "forward_data", "search_data", "learning_rate_file"


def _text(record: logging.LogRecord) -> str:
    return ("warning: " if record.levelno == logging.WARNING else "") + record.getMessage()


class _Terminal(logging.Handler):
    """Prints without tracebacks. Looks up the streams for each message, because a progress bar replaces them."""

    def emit(self, record: logging.LogRecord) -> None:
        if getattr(record, "file_only", False):
            return
        try:
            print(_text(record), file=sys.stderr if record.levelno >= logging.WARNING else sys.stdout, flush=True)
        except OSError as error:
            # Where a scheduler sends them to a full disk, that must not cost the epoch that is about to be saved.
            if error.errno not in NO_ROOM:
                raise


class _File(logging.FileHandler):
    """A full disk costs the log, with one line to say so, but does not stop the run."""

    _has_failed = False

    def handleError(self, record: logging.LogRecord) -> None:
        if not isinstance(error := sys.exc_info()[1], OSError):
            super().handleError(record)
        elif not self._has_failed:
            self._has_failed = True
            with suppress(OSError):
                print(f"warning: cannot write the log {self.baseFilename!r}: {error.strerror}.", file=sys.stderr)


class _FileFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return f"{self.formatTime(record, '%Y-%m-%d %H:%M:%S')} {_text(record)}"


@contextmanager
def terminal_logging() -> Iterator[None]:
    """Print messages for the length of the block, and close all log files after it."""
    level, propagate = log.level, log.propagate
    log.setLevel(STEP)
    log.propagate = False
    _replace_handlers([_Terminal(level_of(_DEFAULT_VERBOSITY))])
    try:
        yield
    finally:
        _replace_handlers([])
        log.setLevel(level)
        log.propagate = propagate


def configure(config: Config) -> None:
    """Follow `log` (files) and `log_verbosity` (one number, or one for each file and then the terminal)."""
    targets = [str(target) for target in config.settings.log if target]
    with located("config key 'log'"):  # A log is appended to, which would ruin any of these.
        for target in targets:
            refuse_if_input(target, [config.files, *map(config.typed_value, _KEYS_WITH_INPUTS)])
    if "stdout" not in targets:
        targets.append("stdout")
    verbosities = config.settings.log_verbosity
    verbosities += (verbosities if len(verbosities) == 1 else [_DEFAULT_VERBOSITY]) * len(targets)
    levels = [level_of(verbosity) for verbosity in verbosities]
    _replace_handlers([_handler(target, level) for target, level in zip(targets, levels, strict=False)])


def log_as_worker(rank: int) -> None:
    """Leave the log files to the chief and write others beside them, and show only warnings and errors."""
    files = [each for each in log.handlers if isinstance(each, _File)]
    if terminals := [
        _Terminal(max(each.level, logging.WARNING)) for each in log.handlers if isinstance(each, _Terminal)
    ]:
        _replace_handlers([*(_handler(f"{each.baseFilename}.worker{rank}", each.level) for each in files), *terminals])


def thread_stacks() -> str:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    return "".join(
        f"thread {names.get(number, number)!r}:\n{''.join(traceback.format_stack(frame))}"
        for number, frame in sys._current_frames().items()
    )


def log_stacks(stacks: str | None = None) -> None:
    """Write what each thread is doing to the log files."""
    log.error("the stacks of all threads:\n%s", (stacks or thread_stacks()).rstrip(), extra=FILE_ONLY)


def log_files() -> list[str]:
    """The paths of the open log files."""
    return [handler.baseFilename for handler in log.handlers if isinstance(handler, logging.FileHandler)]


def level_of(verbosity: object) -> int:
    if not str(verbosity).isdecimal():
        raise UserError(f"expected a number from 0 to 5, got {verbosity!r}.", where="config key 'log_verbosity'")
    return _LEVEL_OF_VERBOSITY[min(int(str(verbosity)), 5)]


def _handler(target: str, level: int) -> logging.Handler:
    if target == "stdout":
        return _Terminal(level)
    if target.startswith("|"):
        raise UserError(f"logging to a command ({target!r}) is not supported.", where="config key 'log'")
    path = Path(string.Template(target).safe_substitute(date=time.strftime("%Y-%m-%d-%H-%M-%S", time.gmtime())))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        handler = _File(path, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise UserError(f"cannot write {str(path)!r}: {error.strerror}.", where="config key 'log'") from error
    handler.setLevel(level)
    handler.setFormatter(_FileFormatter())
    return handler


def _replace_handlers(handlers: list[logging.Handler]) -> None:
    streams = [handler.stream for handler in handlers if isinstance(handler, _File) and handler.stream]
    _dump_stacks_to(streams[0].fileno() if streams else _STDERR)
    for old in log.handlers[:]:
        log.removeHandler(old)
        with suppress(OSError):
            old.close()
    for new in handlers:
        log.addHandler(new)


def _dump_stacks_to(descriptor: int) -> None:
    """On a crash, on SIGTERM, and on SIGQUIT, which then does not end the process. Python may be stuck meanwhile."""
    faulthandler.enable(descriptor)
    faulthandler.register(signal.SIGQUIT, descriptor)
    faulthandler.unregister(signal.SIGTERM)
    if descriptor != _STDERR:
        faulthandler.register(signal.SIGTERM, descriptor, chain=True)
