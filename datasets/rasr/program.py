"""A RASR program as a child process, which talks to us through one of the modules in `bridge`."""

from __future__ import annotations

import contextlib
import errno
import logging
import os
import select
import shlex
import signal
import subprocess
import sys
import time
import weakref
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from returnn_tf.base.errors import UserError, located
from returnn_tf.base.stopping import STOP_SIGNALS
from returnn_tf.datasets.rasr.bridge import returnn_tf_messages as messages

__all__ = ["Program", "argument_words", "bridge_options", "checked_timeout"]

_log = logging.getLogger(__name__)

_POLL_SECONDS = 0.2
_WARNING_SECONDS = 120
_MAX_READ_BYTES = 2**20
_MAX_EXPANSIONS = 8


class Program:
    """A child process that ends at `stop`, with this object or with our process, but not on the `STOP_SIGNALS`.

    Its own output goes to our terminal. A subclass says by these three attributes what errors call things.
    """

    _PATH_OPTION: str
    _MESSAGE: str
    _WORK: str

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._when = "before its first sequence"
        self._resources = contextlib.ExitStack()
        self.stop = weakref.finalize(self, _release, self._resources, os.getpid())
        self._child_ends = contextlib.ExitStack()
        self._inherited: list[int] = []
        self._input, self._c2p_fd = self._pipe(to_child=False)

    def _pipe(self, to_child: bool) -> tuple[int, int]:
        """Our end, and the one that the child will inherit."""
        ours, theirs = os.pipe()[:: -1 if to_child else 1]
        os.set_blocking(ours, False)
        self._resources.callback(os.close, ours)
        self._resources.callback(self._child_ends.close)
        self._child_ends.callback(os.close, theirs)
        self._inherited.append(theirs)
        return ours, theirs

    def _start(self, command: Sequence[str]) -> None:
        self._name = command[0]
        _log.debug("starting %s", shlex.join(command))
        errors, errors_of_child = self._pipe(to_child=False)
        os.set_blocking(errors, True)
        launcher = [sys.executable, "-I", "-S", str(Path(__file__).with_name("launcher.py"))]
        launcher += [str(os.getpid()), str(errors_of_child), ",".join(str(number.value) for number in STOP_SIGNALS)]
        # Linux kills the child when the thread that started it ends, so it gets a thread that lasts. The child inherits
        # that thread's blocked signals, which protects it until it ignores them.
        thread = ThreadPoolExecutor(1, "RASR", signal.pthread_sigmask, (signal.SIG_BLOCK, STOP_SIGNALS))
        self._resources.callback(thread.shutdown, wait=False)
        with self._child_ends:
            self._process = thread.submit(
                lambda: subprocess.Popen([*launcher, *command], stdin=subprocess.DEVNULL, pass_fds=self._inherited)
            ).result()
        self._resources.callback(self._process.wait)
        self._resources.callback(self._process.kill)
        if number := int(os.read(errors, 16) or 0):
            self.stop()
            cause = "this RASR program was not found" if number == errno.ENOENT else os.strerror(number)
            raise UserError(f"cannot start {self._name!r}: {cause}.", f"Check {self._PATH_OPTION!r}.")

    def _receive(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        try:
            header, arrays = messages.decode(self._read)
            is_error = header["kind"] == "error"
        except (ValueError, TypeError, KeyError) as error:
            raise self._failure(f"sent something that is not {self._MESSAGE}") from error
        if is_error:
            self.stop()
            raise UserError(header["text"])
        return header, arrays

    def _read(self, size: int) -> bytearray:
        content = bytearray()
        while len(content) < size:
            self._wait(self._input, select.POLLIN)
            if not (more := os.read(self._input, min(size - len(content), _MAX_READ_BYTES))):
                raise self._death()
            content += more
        return content

    def _send(self, pipe: int, header: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
        rest = memoryview(messages.encode(header, arrays))
        with contextlib.suppress(BrokenPipeError):  # The next `_receive` finds out why.
            while rest:
                self._wait(pipe, select.POLLOUT)
                rest = rest[os.write(pipe, rest) :]

    def _wait(self, pipe: int, event: int) -> None:
        poller = select.poll()
        poller.register(pipe, event)
        start, has_warned = time.monotonic(), False
        while not poller.poll(1000 * _POLL_SECONDS):
            # A process that it started may keep the pipe open after its death.
            if self._process.poll() is not None and not poller.poll(0):
                raise self._death()
            if (waited := time.monotonic() - start) > self._timeout:
                raise self._failure(f"sent nothing for {self._timeout:g} s", "If it needs longer, raise 'timeout'.")
            if waited > _WARNING_SECONDS and not has_warned:
                _log.warning("%s has sent nothing for %d s. The limit is %g s.", self._name, waited, self._timeout)
                has_warned = True

    def _exit_status(self) -> int | None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self._process.wait(self._timeout)
        return None

    def _death(self) -> UserError:
        if (status := self._exit_status()) is None:
            return self._failure(f"closed its pipe but did not end within {self._timeout:g} s")
        if status < 0:
            return self._failure(f"was killed by signal {-status} ({signal.strsignal(-status)})")
        return self._failure(f"ended with status {status}" if status else f"ended without finishing {self._WORK}")

    def _failure(self, what: str, hint: str = "Its own messages are above, or in RASR's log file.") -> UserError:
        self.stop()
        return UserError(f"{self._name!r} {what}, {self._when}.", hint)


def _release(resources: contextlib.ExitStack, owner: int) -> None:
    """A forked worker must leave its parent's program and files alone."""
    if os.getpid() == owner:
        resources.close()


def bridge_options(module: str, settings: Mapping[str, object], *, segment_order: bool = True) -> list[str]:
    """The arguments that make RASR load `module` from the folder `bridge`, and then further `settings`."""
    place = {"pymod-path": Path(messages.__file__).absolute().parent, "pymod-name": module}
    order = {"python-segment-order": "true", **{f"python-segment-order-{key}": value for key, value in place.items()}}
    return [f"--*.{key}={value}" for key, value in {**(order if segment_order else {}), **place, **settings}.items()]


def checked_timeout(timeout: object) -> float:
    if not isinstance(timeout, int | float) or not timeout > 0:
        raise UserError(f"'timeout' is a number of seconds above 0, not {timeout!r}.")
    return timeout


def argument_words(arguments: Any, depth: int = 0) -> list[str]:
    """A text is split as by a shell, and a list is not. Functions are called; $NAME gives the words of a variable."""
    with located("option 'sprintConfigStr'"):
        arguments = arguments() if callable(arguments) else arguments
        try:
            items = arguments if isinstance(arguments, list | tuple) else shlex.split(arguments or "")
        except (ValueError, AttributeError) as error:
            raise UserError(f"cannot split {arguments!r:.80} into arguments: {error}.") from error
        words = []
        for word in (item() if callable(item) else item for item in items):
            if not isinstance(word, str):
                raise UserError(f"expected an argument as a string, found {word!r:.60}.")
            if not word.startswith("$"):
                words.append(word)
            elif word[1:] not in os.environ:
                _log.warning("sprintConfigStr names the environment variable %s, which is not set.", word)
            elif depth < _MAX_EXPANSIONS:
                words += argument_words(os.environ[word[1:]], depth + 1)
            else:
                raise UserError(f"{word} refers to environment variables more than {_MAX_EXPANSIONS} deep.")
        return words
