"""What RASR needs to know about a decoder, found by running its ONNX files."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from returnn_tf.base.errors import Unavailable
from returnn_tf.export.onnx.rasr.setup import Features, Source
from returnn_tf.export.rasr.config_text import label_names, lines
from returnn_tf.export.stepping import LIMIT
from returnn_tf.export.stepping.own_search import forced_trial
from returnn_tf.export.verification import Arrays, Trial

__all__ = ["END_FLAG", "STEP_NUMBER", "Decoder"]

END_FLAG, STEP_NUMBER = "state_end_flag", "state_step"
_ROWS_AT_ONCE = 256


class Decoder:
    """The signatures "encode" and "step".

    Attributes:
        features: The input of "encode".
        step: The signature "step".
        states: The names of its state.
        contexts: The names of its context.
        size: The number of labels.
        end_label: The one that ends a hypothesis. A transducer has none.
    """

    def __init__(self, source: Source) -> None:
        assert source.contents.steps
        self.source, self.features = source, Features(source, "encode")
        self.choice, self.rules = source.contents.steps.choice, source.contents.steps.rules
        self.vocabulary = source.vocabulary(source.contents.steps.vocabulary_key)
        self.step = source.contents.signatures["step"]
        self.states = [name for name in self.step.inputs if name.startswith("state_")]
        self.contexts = [name for name in self.step.inputs if name.startswith("context_")]
        first = self.encode(self.features.segments[0])
        self.has_limit = LIMIT in first
        first |= self.run_step(first | {"labels": np.zeros(1, np.int32)})
        self.size = first["log_probs"].shape[-1]
        self.end_label = self._find_end_label(first) if END_FLAG in first else None

    def encode(self, segment: np.ndarray) -> Arrays:
        return self.source.written["encode"](self.features.batch(segment))

    def run_step(self, inputs: Mapping[str, Any]) -> Arrays:
        return self.source.written["step"].step(inputs)

    def repeated(self, given: Arrays, rows: int) -> Arrays:
        """`given`, with `rows` copies of its one hypothesis."""
        return given | {name: given[name].repeat(rows, 0) for name in self.states}

    def labels_text(self, blank: int | None = None) -> str:
        return lines(*label_names(self.vocabulary, self.size, blank))

    def trials(self, subject: str, function: str, **arguments: Any) -> list[Trial]:
        """Of a `function` of the replay that leads RASR's scorer along the hypotheses of the model's own search."""

        def trial(inputs: Arrays, batch: Arrays) -> Trial:
            assert self.features.signature.reference
            found = self.features.signature.reference(batch)
            found.pop("ends", None)
            if self.has_limit:
                found["is_real"] &= np.arange(found["is_real"].shape[-1]) < self.source.written["encode"](batch)[LIMIT]
            return forced_trial(subject, {"inputs": inputs, **arguments}, found, function=function)

        return self.features.trials(trial)

    def _find_end_label(self, first: Arrays) -> int | None:
        for start in range(0, self.size, _ROWS_AT_ONCE):
            labels = np.arange(start, min(start + _ROWS_AT_ONCE, self.size), dtype=np.int32)
            ends = labels[self.run_step(self.repeated(first, len(labels)) | {"labels": labels})[END_FLAG]]
            if len(ends) > 1:
                raise Unavailable("several labels end a hypothesis, but RASR knows only one.")
            if len(ends):
                return int(ends[0])
        return None
