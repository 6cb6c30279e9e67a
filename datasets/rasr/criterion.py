"""RASR as a training criterion: it gives the automaton of a segment, or a loss and its error signal."""

from __future__ import annotations

import math
import os
import queue
import shutil
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import numpy as np

from returnn_tf.base.errors import UserError
from returnn_tf.datasets.core.options import file_names, whole_number
from returnn_tf.datasets.rasr.program import Program, argument_words, bridge_options, checked_timeout

__all__ = ["Automaton", "Criterion"]

T = TypeVar("T")

_RASR_INFINITY = float(np.finfo(np.float32).max)  # its score of what is impossible
_SOFTMAX = (
    "--layer-type=softmax"  # what its segment loop takes our output for. Without "*.", no layer of its own sees it
)


class Automaton(NamedTuple):
    """Paths lead from the first of its states to the last."""

    states: int
    arcs: np.ndarray  # [E, 3] source, target and class
    costs: np.ndarray  # [E] negative log weights


class Criterion:
    """Up to `numInstances` programs, each started when it is first needed. The arguments are a config's `sprint_opts`.

    `timeout` is the most seconds that a program may stay silent. Any number of threads may ask at once.
    """

    def __init__(
        self,
        *,
        sprintExecPath: Any,
        sprintConfigStr: Any = "",
        sprintControlConfig: Mapping[str, Any] | None = None,
        minPythonControlVersion: int = 2,
        usePythonSegmentOrder: bool = True,
        numInstances: int = 1,
        timeout: float = 1800,
    ) -> None:
        self._command = list(map(str, file_names(sprintExecPath, "sprintExecPath")))
        self._arguments, self._segment_order = sprintConfigStr, usePythonSegmentOrder
        version = whole_number("minPythonControlVersion", minPythonControlVersion) or 0
        self._settings = {"minPythonControlVersion": version, **(sprintControlConfig or {})}
        self._timeout = checked_timeout(timeout)
        self._count = whole_number("numInstances", numInstances) or 1
        self._idle: queue.LifoQueue[_Server | None] = queue.LifoQueue()
        for _ in range(self._count):
            self._idle.put(None)

    def automata(self, names: Sequence[str]) -> list[Automaton]:
        return self._ask(_Server.automaton, names)

    def losses(
        self, names: Sequence[str], log_posteriors: Sequence[np.ndarray]
    ) -> list[tuple[float, np.ndarray] | None]:
        """For each segment's [T, V]: the loss and its gradient before the softmax, or None if RASR skips it.

        If the model has diverged, the loss is NaN or infinite: also where RASR skips a segment for such scores.
        """
        return self._ask(_Server.loss, names, log_posteriors)

    def _ask(self, request: Callable[..., T], *columns: Sequence[Any]) -> list[T]:
        failures: list[UserError] = []

        def ask(*arguments: Any) -> T:
            server = self._idle.get()
            try:
                if failures:
                    raise failures[0]
                server = server if server and server.stop.alive else self._start()
                return request(server, *arguments)
            except UserError as error:
                failures.append(error)
                raise
            finally:
                self._idle.put(server)

        with ThreadPoolExecutor(self._count) as threads:
            return list(threads.map(ask, *columns))

    def _start(self) -> _Server:
        # Before the arguments, which are often a function that looks for RASR's other files.
        if not (os.path.exists(self._command[0]) or shutil.which(self._command[0])):
            raise UserError(f"the RASR program {self._command[0]!r} was not found.", "Check 'sprintExecPath'.")
        words = argument_words(self._arguments)
        return _Server(self._command, words, self._settings, self._segment_order, self._timeout)


class _Server(Program):
    _PATH_OPTION, _MESSAGE, _WORK = "sprintExecPath", "an answer", "its answer"

    def __init__(
        self, command: list[str], words: list[str], settings: Mapping[str, Any], segment_order: bool, timeout: float
    ) -> None:
        super().__init__(timeout)
        self._output, p2c_fd = self._pipe(to_child=True)
        config = ",".join(f"{k}:{v}" for k, v in {**settings, "c2p_fd": self._c2p_fd, "p2c_fd": p2c_fd}.items())
        ours = {"python-control-enabled": "true", "pymod-config": config}
        if segment_order:
            ours |= {"python-segment-order-config": config, "python-segment-order-allow-copy": "false"}
        options = bridge_options("returnn_tf_criterion", ours, segment_order=segment_order)
        # The user's arguments come last, because many switch the segment order off again.
        self._start([*command, *options, _SOFTMAX, *words])

    def automaton(self, name: str) -> Automaton:
        header, arrays = self._request("automaton", name, {})
        states, arcs, costs = header["states"], arrays["arcs"].T.astype(np.int64), arrays["weights"]
        if states < 1 or costs.shape != arcs.shape[:1] or arcs[:, :2].max(initial=0) >= states:
            raise self._failure("sent an automaton whose arcs, weights and states do not fit together")
        return Automaton(states, arcs, costs)

    def loss(self, name: str, log_posteriors: np.ndarray) -> tuple[float, np.ndarray] | None:
        if not len(log_posteriors):
            return None
        if not log_posteriors.max() < math.inf:
            return math.nan, np.zeros_like(log_posteriors)
        header, arrays = self._request("loss", name, {"log_posteriors": log_posteriors})
        if header["kind"] == "skipped":
            return (math.inf, np.zeros_like(log_posteriors)) if log_posteriors.min() == -math.inf else None
        if (shape := arrays["signal"].shape) != log_posteriors.shape:
            raise self._failure(f"sent an error signal of shape {shape} for scores of shape {log_posteriors.shape}")
        if abs(loss := float(arrays["loss"])) >= _RASR_INFINITY:
            return math.inf, np.zeros_like(log_posteriors)
        return loss, arrays["signal"]

    def _request(
        self, kind: str, name: str, arrays: Mapping[str, np.ndarray]
    ) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        self._when = f"when RASR was asked for the {kind} of sequence {name!r}"
        self._send(self._output, {"kind": kind, "name": name}, arrays)
        return self._receive()
