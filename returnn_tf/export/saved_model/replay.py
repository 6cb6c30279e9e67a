"""Use a SavedModel as its users do. This file runs in a fresh process, and imports nothing of ours."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

__all__ = ["replay"]

Arrays = dict[str, np.ndarray]


def replay(files: Mapping[str, Any], calls: Sequence[tuple[str, dict[str, Any]]]) -> list[Arrays]:
    """Load the SavedModel in `files["folder"]`, and call a function of this file with the arguments of each call."""
    for library in Path(files["folder"], "assets.extra").glob("*.so"):
        tf.load_op_library(str(library))
    model = tf.saved_model.load(files["folder"])
    return [globals()[function](model, **arguments) for function, arguments in calls]


def call(model: Any, name: str, inputs: Arrays) -> Arrays:
    """The outputs of the signature `name`."""
    outputs = model.signatures[name](**{key: tf.constant(array) for key, array in inputs.items()})
    return {key: output.numpy() for key, output in outputs.items()}


def streamed(model: Any, name: str, pieces: Sequence[Arrays], state: Arrays) -> Arrays:
    """The outputs of the signature `name` for each of the `pieces` in turn, with its number after their names."""
    steps: Arrays = {}
    for index, piece in enumerate(pieces):
        outputs = call(model, name, piece | state)
        state = {key: outputs.pop(key) for key in state}
        steps |= {f"{key} {index}": x for key, x in outputs.items()}
    return steps


def forced(model: Any, name: str, inputs: Arrays, labels: np.ndarray) -> Arrays:
    """Encode with the signature `name`, and step along the `labels` [1, batch, beam, steps]."""
    _, batch, beam, steps = labels.shape
    given = call(model, name, inputs)
    given.pop("max_steps", None)
    given |= {key: x.repeat(beam, 0) for key, x in given.items() if key.startswith("state_")}
    log_probs, end_flags = [], []
    for step in range(steps):
        given |= call(model, "step", given | {"labels": labels[0, :, :, step - 1].ravel()})
        log_probs.append(given.pop("log_probs").reshape(batch, beam, -1))
        if "state_end_flag" in given:
            end_flags.append(given["state_end_flag"].reshape(batch, beam))
    found: dict[str, list[np.ndarray]] = {"log_probs_0": log_probs, "end_flag": end_flags}
    return {key: np.stack(each, 2) for key, each in found.items() if each}
