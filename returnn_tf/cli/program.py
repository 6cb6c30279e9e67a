"""The entry point, where every failure becomes a short message and an exit status."""

from __future__ import annotations

import os
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from returnn_tf.base import UserError
from returnn_tf.base.blame import config_mistakes
from returnn_tf.base.log import log, log_files, log_stacks, terminal_logging
from returnn_tf.base.outputs import NO_ROOM
from returnn_tf.base.process import leftovers_removed_on_signals, thread_errors_raised
from returnn_tf.base.stopping import RUN_AGAIN, RunAgain
from returnn_tf.cli.arguments import parse_arguments
from returnn_tf.cli.commands import COMMANDS
from returnn_tf.cli.tools import TOOLS, run_tool

__all__ = ["exit_status", "main"]

_FAILED, _USER_ERROR, _INTERRUPTED, _BROKEN_PIPE = 1, 2, 130, 141


def main(words: Sequence[str] | None = None) -> int:
    """Run the command line `words` (by default the process's own), and return the exit status."""
    given = sys.argv[1:] if words is None else words
    if given and given[0] in TOOLS:
        return run_tool(given[0], given[1:])

    def run_command() -> int | None:
        arguments = parse_arguments(given)
        return COMMANDS[arguments.command](arguments)

    return exit_status(run_command)


def exit_status(action: Callable[[], int | None]) -> int:
    """Call `action` with logging to the terminal, and report how it ended. It may return a status of its own."""
    with leftovers_removed_on_signals(), terminal_logging():
        try:
            with thread_errors_raised(), config_mistakes(), _full_disk_reported():
                status = action() or 0
                sys.stdout.flush()
                return status
        except UserError as error:
            log.error("%s", error, exc_info=True)
            return _USER_ERROR
        except RunAgain as stop:
            log.error("%s", stop)
            return RUN_AGAIN
        except KeyboardInterrupt:
            log.error("interrupted.", exc_info=True)
            log_stacks()
            return _INTERRUPTED
        except BrokenPipeError as error:
            _give_up_stdout()
            log.error("stopped: %s.", error)
            return _BROKEN_PIPE
        except Exception as error:
            log.error("%s", _unexpected(error), exc_info=True)
            log_stacks()
            return _FAILED


@contextmanager
def _full_disk_reported() -> Iterator[None]:
    """For writers that do not name their file themselves, such as those of stdout and of temporary files."""
    try:
        yield
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise
        try:
            sys.stdout.flush()
        except OSError:
            _give_up_stdout()
        what = repr(error.filename) if error.filename else "the standard output, or a temporary file"
        raise UserError(f"cannot write {what}: {error.strerror}.") from error


def _give_up_stdout() -> None:
    """Or Python would complain again while it exits."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)


def _unexpected(error: Exception) -> str:
    """Without a log file, the terminal is the only place where the traceback can be kept."""
    if files := log_files():
        return f"unexpected {type(error).__name__}: {error}\n  The traceback is in {files[0]}."
    return "".join(traceback.format_exception(error)).rstrip()
