"""`returnn-tf launch`: start workers on this machine, and see that they end together."""

from __future__ import annotations

import ctypes
import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack

from returnn_tf.base import UserError
from returnn_tf.base.config import compile_config
from returnn_tf.base.log import log
from returnn_tf.base.stopping import RUN_AGAIN, StopSignals

__all__ = ["free_addresses", "launch", "tf_config"]

_SECONDS_PER_POLL = 0.1
_GRACE_SECONDS = 20.0
_PR_SET_PDEATHSIG = 1  # of prctl(2)


def launch(num_workers: int, configs: Sequence[str], overrides: Mapping[str, str]) -> int:
    """Returns the exit status of the first worker that fails, or else the chief's."""
    if num_workers < 1:
        raise UserError(f"expected 1 or more, got {num_workers}.", where="--workers")
    for path in configs:
        compile_config(path)
    words = [*map(os.path.abspath, configs), *(f"++{key}={value}" for key, value in overrides.items())]
    command = [sys.executable, "-m", "returnn_tf", *words]
    addresses, workers = free_addresses(num_workers), []
    with StopSignals() as signals:
        try:
            for rank in range(num_workers):
                environment = {**os.environ, "TF_CONFIG": tf_config(addresses, rank)}
                workers.append(subprocess.Popen(command, env=environment, preexec_fn=_dying_with_this_process()))
            return _supervise(workers, signals)
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()


def _dying_with_this_process() -> Callable[[], None] | None:
    """A function for a new child to call. The system then kills the child when this process ends, even by SIGKILL."""
    if sys.platform != "linux":
        return None  # Several workers refuse to start there.
    parent, prctl = os.getpid(), ctypes.CDLL(None).prctl

    def tie_to_parent() -> None:
        prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        if os.getppid() != parent:  # It has ended already.
            os._exit(1)

    return tie_to_parent


def free_addresses(count: int) -> list[str]:
    """Addresses on this machine that are not in use. They name the workers, and tell this job from others."""
    with ExitStack() as held:
        sockets = [held.enter_context(socket.socket()) for _ in range(count)]
        for each in sockets:
            each.bind(("127.0.0.1", 0))
        return [f"127.0.0.1:{each.getsockname()[1]}" for each in sockets]


def tf_config(addresses: Sequence[str], rank: int) -> str:
    return json.dumps({"cluster": {"worker": addresses}, "task": {"type": "worker", "index": rank}})


def _supervise(workers: Sequence[subprocess.Popen[bytes]], signals: StopSignals) -> int:
    failure, deadline, has_passed_on = 0, float("inf"), False
    while time.monotonic() < deadline:
        statuses = [worker.poll() for worker in workers]
        for rank, status in enumerate(statuses):
            if not failure and status and status != RUN_AGAIN:
                how = f"died of signal {-status}" if status < 0 else f"ended with status {status}"
                log.error("worker %d %s.", rank, how)
                # The others notice by themselves, unless it happened before they had met.
                failure, deadline = 128 - status if status < 0 else status, time.monotonic() + _GRACE_SECONDS
        if None not in statuses:
            break
        if signals.received and not has_passed_on:
            has_passed_on = True
            for worker in workers:
                worker.terminate()
        time.sleep(_SECONDS_PER_POLL)
    return failure or workers[0].returncode
