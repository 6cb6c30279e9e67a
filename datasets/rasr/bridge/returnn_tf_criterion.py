"""Runs inside RASR, and answers requests for a segment's automaton, or for its loss and error signal.

RASR fixes the names here, and its own config chooses one of three ways to serve a request. For automata it hands us a
callback (`run_control_loop`). For a loss it asks `getSegmentList` for its next segment, and then either calls
`process_segment` or runs a network that holds a `SprintNnPythonLayer`. Its matrices are [classes, frames].
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import returnn_tf_messages as messages

_NO_LOSS_IN_CONTROL_LOOP = (
    "RASR's control loop has no alignments, so it computes no loss. Give it --*.python-control-loop-type=iterate-corpus"
    " and --*.extract-alignments=true, or a network with a layer of the type python."
)

_control: _Control | None = None


def init(name: str, config: str, version_number: int | None = None, callback: Any = None, **_: Any) -> _Control:
    """Several parts of RASR call this, and all get the same object."""
    global _control
    options = messages.parse_config(config)
    _control = _control or _Control(int(options["p2c_fd"]), int(options["c2p_fd"]))
    _control.callback = callback or _control.callback
    wanted = int(options["minPythonControlVersion"])
    if name == "Sprint.PythonControl" and (version_number or 0) < wanted:
        _control.refuse(f"RASR's Python control has version {version_number}, but minPythonControlVersion is {wanted}.")
    return _control


def getSegmentList(corpusName: str, segmentList: Any, config: str, **_: Any) -> Iterator[str]:
    """The segments are those that we are asked about.

    In the control loop, RASR comes here in the middle of a request, to collect the transcripts of the whole corpus.
    """
    control = init("segment order", config)
    if control.is_in_control_loop:
        yield from segmentList
        return
    for kind, name in control.requests():
        if kind == "automaton":
            control.refuse("RASR gives automata only in its control loop (--python-control-loop-type).")
        else:
            yield name
            control.finish_segment()


class _Control:
    def __init__(self, requests: int, replies: int) -> None:
        self._requests, self._replies = os.fdopen(requests, "rb"), os.fdopen(replies, "wb")
        self.callback: Any = None
        self.is_in_control_loop = False
        self.log_posteriors: Any = None  # [frames, classes], until the request is answered
        self._has_criterion = False
        self._results: dict[str, np.ndarray] = {}

    def requests(self) -> Iterator[tuple[str, str]]:
        """The kind and the segment of each, until the other end closes the pipe."""
        while self._requests.peek(1):
            header, arrays = messages.decode(lambda size: bytearray(self._requests.read(size)))
            self.log_posteriors, self._results = arrays.get("log_posteriors"), {}
            yield header["kind"], header["name"]

    def run_control_loop(self, callback: Callable[..., Any], **_: Any) -> None:
        self.callback, self.is_in_control_loop = callback, True
        for kind, name in self.requests():
            if kind == "loss":
                self.refuse(_NO_LOSS_IN_CONTROL_LOOP)
                continue
            try:
                states, count, arcs, weights = callback("export_allophone_state_fsa_by_segment_name", name)
            except Exception as error:
                self.refuse(f"RASR cannot give the automaton of sequence {name!r}: {error}")
            else:
                arrays = {"arcs": np.reshape(arcs, (3, count)), "weights": np.asarray(weights)}
                self._reply({"kind": kind, "states": int(states)}, arrays)

    def process_segment(self, name: str, alignment: np.ndarray | None = None, **_: Any) -> None:
        """RASR's criteria compare probabilities with an alignment, and do not check that the two fit."""
        if self.log_posteriors is None:
            raise RuntimeError(f"nobody has asked for {name!r}: the segment loop needs usePythonSegmentOrder.")
        posteriors = np.exp(self.log_posteriors)
        frames, classes = posteriors.shape
        if alignment is None:
            self.refuse(f"RASR has no alignment of sequence {name!r}. Give it --*.extract-alignments=true.")
        elif len(alignment) != frames or alignment.max() >= classes:
            self.refuse(
                f"RASR's alignment of sequence {name!r} has {len(alignment)} frames and classes up to "
                f"{alignment.max(initial=0)}, but the network gives {frames} frames of {classes} classes."
            )
        else:
            loss, signal = self.callback(
                "calculate_criterion",
                posteriors=posteriors.T,
                alignment=alignment.astype("float64"),  # It gives integers, but takes only floats.
                output_error_type="error-signal-before-softmax",
            )
            self.note(loss=loss, signal=signal.T)

    def notify_segment_loss(self, segment_name: str | None, loss: float) -> None:
        self.note(loss=loss)

    def note(self, **results: Any) -> None:
        """Answer as soon as both the loss and the signal are known."""
        self._results.update({key: np.array(value, "float32") for key, value in results.items() if value is not None})
        if len(self._results) < 2 or self.log_posteriors is None:
            return
        # RASR's default criterion, "none", gives only zeros. A real one may do so too, but not from the start.
        self._has_criterion = self._has_criterion or any(each.any() for each in self._results.values())
        if self._has_criterion:
            self._reply({"kind": "loss"}, self._results)
        else:
            self.refuse("RASR gives neither a loss nor an error signal. Give it a --*.training-criterion.")

    def finish_segment(self) -> None:
        if self.log_posteriors is None:
            return
        if "loss" in self._results:
            self.refuse("RASR's network passes no error signal to its Python layer. Give it --*.estimator=dry-run.")
        else:
            self._reply({"kind": "skipped"}, {})

    def refuse(self, text: str) -> None:
        self._reply({"kind": "error", "text": text}, {})

    def _reply(self, header: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
        self.log_posteriors = None
        self._replies.write(messages.encode(header, arrays))
        self._replies.flush()

    def _ignore(self, *arguments: Any, **options: Any) -> None:
        pass

    init_processing = init_segment = exit = _ignore


class SprintNnPythonLayer:
    """Stands in RASR's network for ours."""

    def __init__(self, config: str, **_: Any) -> None:
        self._control = init("layer", config)
        self._inputs = 0

    def setInputDimension(self, stream: int, size: int) -> None:
        self._inputs = size

    def forward(self, input: Any) -> np.ndarray:
        scores, frames = self._control.log_posteriors, input[0].shape[1]
        if len(scores) != frames:
            self._control.refuse(f"RASR has {frames} frames of this sequence, but the network gives {len(scores)}.")
        return scores.T

    def backpropagate(self, errorSignalIn: np.ndarray) -> tuple[np.ndarray]:
        self._control.note(signal=errorSignalIn.T)
        return (np.zeros((self._inputs, errorSignalIn.shape[1]), "float32"),)

    def isTrainable(self) -> bool:
        """Or else RASR would pass it no error signal."""
        return True

    def getNumberOfFreeParameters(self) -> int:
        return 0

    setOutputDimension = initializeNetworkParameters = finalize = _Control._ignore
    loadNetworkParameters = saveNetworkParameters = _Control._ignore
