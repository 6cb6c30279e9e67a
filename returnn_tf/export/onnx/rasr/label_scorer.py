"""A label scorer for RASR's Python module that runs a transducer of full context, from the ONNX files beside this one.

Example:
    import librasr, label_scorer

    label_scorer.register()
    config = librasr.Configuration()
    config.set_from_file("transducer.config")
    print(librasr.SearchAlgorithm(config).recognize_segment(features))
"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

Arrays = dict[str, np.ndarray]
Labels = tuple[int, ...]
"""A scoring context: the label of each frame so far, blanks included."""


class TransducerScorer:
    """The methods of a `librasr.LabelScorer`. It scores once it has the whole segment."""

    def __init__(self) -> None:
        folder = Path(__file__).parent
        self._encoder, self._step = (onnxruntime.InferenceSession(folder / f"{x}.onnx") for x in ("encoder", "step"))
        self.reset()

    def reset(self) -> None:
        self._features: list[np.ndarray] = []
        self._start: Arrays = {}
        self._after: dict[Labels, Arrays] = {}

    def add_inputs(self, inputs: np.ndarray) -> None:
        self._features.append(np.array(inputs, np.float32))

    def signal_no_more_features(self) -> None:
        if self._features:
            features = np.concatenate(self._features)[None]
            size = np.array([features.shape[1]], np.int32)
            self._start = _run(self._encoder, {"features": features, "features_size": size})

    def get_initial_scoring_context(self) -> Labels:
        return ()

    def extended_scoring_context(self, context: Labels, next_token: int, transition_type: Any) -> Labels:
        return (*context, next_token)

    def compute_scores_with_times(self, contexts: Sequence[Labels]) -> list[tuple[list[float], int] | None]:
        """Negative log probabilities and the frame. RASR's search keeps all `contexts` at the same frame."""
        frame = len(contexts[0]) if contexts else 0
        if not self._start or frame >= self._start["max_steps"][0]:
            return [None] * len(contexts)
        if new := [labels for labels in dict.fromkeys(contexts) if labels not in self._after]:
            parents = [self._after[labels[:-1]] if labels else self._start for labels in new]
            state = {key: np.concatenate([x[key] for x in parents]) for key in self._start if key.startswith("state_")}
            last = np.array([labels[-1] if labels else 0 for labels in new], np.int32)
            results = _run(self._step, self._start | state | {"labels": last})
            self._after = {labels: x for labels, x in self._after.items() if len(labels) >= frame - 1}
            self._after |= {labels: {key: x[[row]] for key, x in results.items()} for row, labels in enumerate(new)}
        return [((-self._after[labels]["log_probs"][0]).tolist(), frame) for labels in contexts]


def _run(session: Any, inputs: Arrays) -> Arrays:
    results = session.run(None, {each.name: inputs[each.name] for each in session.get_inputs()})
    return {each.name.removeprefix("next_"): x for each, x in zip(session.get_outputs(), results, strict=True)}


def register(name: str = "onnx-transducer") -> None:
    """Make the scorer known to RASR, as the `type` of a `label-scorer`."""
    import librasr

    class Scorer(TransducerScorer, librasr.LabelScorer):
        def __init__(self, config: Any) -> None:
            librasr.LabelScorer.__init__(self, config)
            TransducerScorer.__init__(self)

        def allowed_transition_types(self) -> list[Any]:
            kinds = "INITIAL_LABEL INITIAL_BLANK LABEL_TO_LABEL LABEL_TO_BLANK BLANK_TO_LABEL BLANK_LOOP"
            return [getattr(librasr.TransitionType, kind) for kind in kinds.split()]

    librasr.register_label_scorer_type(name, Scorer)
