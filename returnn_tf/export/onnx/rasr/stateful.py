"""The files for RASR's `stateful-onnx`, which keeps any state of a hypothesis whole."""

from __future__ import annotations

import tensorflow as tf

from returnn_tf.export.onnx.rasr.packed_decoder import ENCODER_STATES, PackedDecoder
from returnn_tf.export.onnx.rasr.setup import Setup, model_options
from returnn_tf.export.rasr.config_text import Sections
from returnn_tf.export.signatures.signature import Tensors

__all__ = ["StatefulScorer"]

_SCORES = "state_next_scores"


class StatefulScorer:
    """Each step leaves its scores in the state, where the file "scorer" finds them."""

    def __init__(self, packed: PackedDecoder) -> None:
        self._packed, self._decoder = packed, packed.decoder
        specs = {name: self._decoder.step.inputs[name] for name in self._decoder.states}
        self._specs = {name: tf.TensorSpec(spec.shape, _numeric(spec.dtype)) for name, spec in specs.items()}
        self._specs[_SCORES] = tf.TensorSpec([None, self._decoder.size])

    def add_to(self, setup: Setup) -> None:
        metadata = {name: name for name in self._specs}
        setup.add_model("state_initializer", self._initialize, ENCODER_STATES, metadata)
        inputs = {**ENCODER_STATES, **self._specs, "token": tf.TensorSpec([None], tf.int32)}
        setup.add_model("state_updater", self._update, inputs, metadata | {f"next_{name}": name for name in metadata})
        scores = {_SCORES: self._specs[_SCORES]}
        setup.add_model("scorer", lambda given: {"scores": given[_SCORES]}, scores, {_SCORES: _SCORES})
        setup.trials += self._decoder.trials("the decoder for RASR", "stateful")

    def sections(self, selector: str, scale: float) -> Sections:
        return {
            selector: {"type": "stateful-onnx", "scale": scale},
            f"{selector}.state-initializer-model": model_options("state_initializer", "encoder-states"),
            f"{selector}.state-updater-model": model_options("state_updater", "encoder-states", "token"),
            f"{selector}.scorer-model": model_options("scorer", "scores"),
        }

    def _initialize(self, inputs: Tensors) -> Tensors:
        """This scorer has no start label, so this takes the first step."""
        return self._step(inputs, {}, tf.zeros([1], tf.int32))

    def _update(self, inputs: Tensors) -> Tensors:
        return self._step(inputs, {name: inputs[name] for name in self._decoder.states}, inputs["token"])

    def _step(self, inputs: Tensors, states: Tensors, labels: tf.Tensor) -> Tensors:
        scores, states = self._packed.step(self._packed.unpacked(inputs), states, labels)
        return {name: tf.cast(x, self._specs[name].dtype) for name, x in states.items()} | {_SCORES: scores}


def _numeric(dtype: tf.DType) -> tf.DType:
    """RASR aborts on a state of bools."""
    return tf.int32 if dtype.is_bool else dtype
