"""What the setups for RASR share: their source, their result, and features as RASR feeds them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from returnn_tf.base.errors import Unavailable
from returnn_tf.datasets import Vocabulary
from returnn_tf.export.onnx.replay import Folder
from returnn_tf.export.rasr.config_text import Sections, config_text, path_text
from returnn_tf.export.signatures.selection import Contents
from returnn_tf.export.signatures.signature import Function, Tensors, traced
from returnn_tf.export.verification import Arrays, Trial
from returnn_tf.tensor import lengths_key

__all__ = ["Features", "Setup", "Source", "encoder_sections", "model_options"]


@dataclasses.dataclass
class Setup:
    """The files for one way to use a model in RASR.

    Attributes:
        models: A concrete function and its metadata, by the name of their ONNX file.
        texts: The other files, by name.
        trials: The calls that RASR would make, with the model's own answers.
    """

    models: dict[str, tuple[Any, Mapping[str, str]]] = dataclasses.field(default_factory=dict)
    texts: dict[str, str] = dataclasses.field(default_factory=dict)
    trials: list[Trial] = dataclasses.field(default_factory=list)

    def add_model(
        self, name: str, function: Function, inputs: Mapping[str, tf.TensorSpec], metadata: Mapping[str, str] = {}
    ) -> None:
        self.models[f"{name}.onnx"] = traced(name, function, inputs), metadata


@dataclasses.dataclass(frozen=True)
class Source:
    """The signatures, with their `trials` and their `written` files, and the `destination` of the files for RASR."""

    contents: Contents
    trials: Sequence[Trial]
    written: Folder
    destination: Path

    def trials_of(self, name: str) -> list[Trial]:
        return [trial for trial in self.trials if trial.arguments["name"] == name]

    def reads_labels(self, name: str) -> bool:
        signature = self.contents.signatures.get(name)
        return bool(signature and any(like.sparse_dim for like in signature.templates.values()))

    def vocabulary(self, key: str | None = None) -> Vocabulary | None:
        """That of a data key, by default of the target."""
        return self.contents.vocabularies.get(key or self.contents.network.model.extern_data.default_target)

    def config(self, comment: str, sections: Sections, variable: str = "model-folder") -> str:
        """A config whose `sections` find their files through the `variable`."""
        return config_text(comment, {"*": {variable: path_text(self.destination)}, **sections})


class Features:
    """The one input of a signature, as RASR gives it: "features" [1, T, F] of float32, and "features_size" [1].

    Samples or labels come as features of size 1.
    """

    def __init__(self, source: Source, name: str) -> None:
        self.signature = signature = source.contents.signatures[name]
        self._key = key = next(iter(signature.templates), "")
        self._spec = spec = signature.inputs.get(key, tf.TensorSpec([]))
        if {*signature.inputs} != {key, lengths_key(key)} or spec.shape.rank > 3 or spec.shape[1] is not None:
            raise Unavailable(f"RASR feeds one sequence of vectors, but the model reads {list(signature.templates)}.")
        size = spec.shape[2] if spec.shape.rank == 3 else 1
        self.specs = {"features": tf.TensorSpec([1, None, size]), "features_size": tf.TensorSpec([1], tf.int32)}
        batches = [trial.arguments["inputs"] for trial in source.trials_of(name)]
        rows = [x[key][row, :length] for x in batches for row, length in enumerate(x[lengths_key(key)])]
        self.segments = sorted(rows, key=len)[::-1]
        """Sequences that the model works on, longest first."""

    def run(self, inputs: Tensors) -> Tensors:
        """The signature on RASR's `inputs`."""
        features = inputs["features"] if self._spec.shape.rank == 3 else inputs["features"][..., 0]
        batch = {self._key: tf.cast(features, self._spec.dtype), lengths_key(self._key): inputs["features_size"]}
        return self.signature.function(batch)

    def batch(self, segment: np.ndarray) -> Arrays:
        """The signature's own inputs."""
        return {self._key: segment[None], lengths_key(self._key): np.array([len(segment)], np.int32)}

    def trials(self, make: Callable[[Arrays, Arrays], Trial]) -> list[Trial]:
        """`make(RASR's inputs, the signature's own)` for two segments of different lengths."""
        trials = []
        for segment in (self.segments[0], self.segments[len(self.segments) // 2]):
            features = segment.reshape(1, len(segment), -1).astype(np.float32)
            inputs = {"features": features, "features_size": np.array([len(segment)], np.int32)}
            trials.append(make(inputs, self.batch(segment)))
        return trials


def model_options(name: str, *roles: str, folder: str = "model-folder") -> dict[str, str]:
    """Those of an ONNX file whose tensors are named after their `roles`."""
    return {"session.file": f"$({folder})/{name}.onnx"} | {f"io-map.{role}": role.replace("-", "_") for role in roles}


def encoder_sections(name: str) -> Sections:
    return {
        "*.label-scorer.encoder": {"type": "onnx"},
        "*.label-scorer.encoder.onnx-model": model_options(name, "features", "features-size", "outputs"),
    }
