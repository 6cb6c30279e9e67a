"""The file for RASR's `state-managed-onnx`, which keeps only the frame that each label adds to a KV cache.

Its state manager `transformer` knows nothing but histories of floats. So the states of a fixed size, such as the last
label and a position, make up one more history, of which a step reads the last frame.
"""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from returnn_tf.export.onnx.rasr.decoders import STEP_NUMBER, Decoder
from returnn_tf.export.onnx.rasr.packed_decoder import ENCODER_STATES, PackedDecoder
from returnn_tf.export.onnx.rasr.setup import Setup, model_options
from returnn_tf.export.rasr.config_text import Sections
from returnn_tf.export.signatures.assertions import checked
from returnn_tf.export.signatures.signature import Tensors

__all__ = ["StateManagedScorer", "fits_state_manager"]

_OTHERS = "other_states"
_PROBED_STEPS = 4
_PER_ROW = tf.TensorSpec([None], tf.int32)
_TOKENS = {"token": tf.TensorSpec([None, 1], tf.int32), "token_length": _PER_ROW, "prefix_length": _PER_ROW}


def fits_state_manager(decoder: Decoder) -> bool:
    """Whether some states start empty and only gain a frame in each step, and all others have a fixed size."""
    axes = _time_axes(decoder)
    if not axes or any(decoder.step.inputs[name].shape.as_list()[1:].count(None) > 1 for name in axes):
        return False
    state = decoder.encode(decoder.features.segments[0])
    if any(state[name].shape[axis] for name, axis in axes.items()):
        return False
    labels = [label for label in range(decoder.size) if label != decoder.end_label]
    for step, label in enumerate(np.resize(np.array(labels, np.int32), (_PROBED_STEPS, 1))):
        new = decoder.run_step(state | {"labels": label})
        for name, axis in axes.items():
            if new[name].shape[axis] != step + 1 or not np.array_equal(np.delete(new[name], step, axis), state[name]):
                return False
        if not all(np.array_equal(new[name].astype(np.float32), new[name]) for name in decoder.states):
            return False
        state |= new
    return True


class StateManagedScorer:
    """For a decoder that `fits_state_manager`. The first step ignores its label, so any start label will do."""

    def __init__(self, packed: PackedDecoder) -> None:
        self._packed, self._decoder = packed, packed.decoder
        self._axes = _time_axes(self._decoder)
        shapes = {name: self._decoder.step.inputs[name].shape for name in self._decoder.states}
        self._fixed = {name: shape[1:] for name, shape in shapes.items() if name not in (*self._axes, STEP_NUMBER)}
        self._sizes = [shape.num_elements() for shape in self._fixed.values()]
        self._specs = {name: tf.TensorSpec(shapes[name]) for name in self._axes}
        self._specs[_OTHERS] = tf.TensorSpec([None, None, sum(self._sizes)])

    def add_to(self, setup: Setup) -> None:
        metadata = {f"STATE_{name}": f"next_{name}" for name in self._specs}
        setup.add_model("decoder", self._step, ENCODER_STATES | _TOKENS | self._specs, metadata)
        setup.trials += self._decoder.trials("the decoder for RASR", "state_managed", start=self._decoder.end_label)

    def sections(self, selector: str, scale: float) -> Sections:
        roles = "token", "token-length", "prefix-length", "encoder-states", "scores"
        return {
            selector: {"type": "state-managed-onnx", "scale": scale, "start-labels": self._decoder.end_label},
            f"{selector}.state-manager": {"type": "transformer"},
            f"{selector}.onnx-model": model_options("decoder", *roles),
        }

    def _step(self, inputs: Tensors) -> Tensors:
        others, steps = inputs[_OTHERS], inputs["prefix_length"]
        rows, width = tf.shape(others)[0], tf.shape(others)[1]
        message = "this decoder needs hypotheses of one length, with their whole history, and one label for each"
        steps = checked(steps, _mismatches(steps, width) + _mismatches(inputs["token_length"], 1), message)
        first = self._packed.unpacked(inputs)
        latest = tf.concat([tf.tile(self._frame(first), [rows, 1, 1]), others], 1)[:, -1]
        states = {name: inputs[name] for name in self._axes} | {STEP_NUMBER: steps}
        for (name, shape), x in zip(self._fixed.items(), tf.split(latest, self._sizes, 1), strict=True):
            states[name] = tf.reshape(x, [rows, *shape])
        scores, states = self._packed.step(first, states, inputs["token"][:, 0])
        widths = tf.stack([tf.shape(states[name])[axis] for name, axis in self._axes.items()])
        scores = checked(scores, _mismatches(widths, width + 1), "a history of this decoder has stopped growing")
        states[_OTHERS] = tf.concat([others, self._frame(states)], 1)
        results = {name: tf.ensure_shape(tf.cast(states[name], x.dtype), x.shape) for name, x in self._specs.items()}
        return results | {"scores": tf.reshape(scores, [-1, 1, self._decoder.size])}

    def _frame(self, states: Tensors) -> tf.Tensor:
        """Those of a fixed size, side by side: [rows, 1, size]."""
        parts = zip(self._fixed, self._sizes, strict=True)
        return tf.concat([tf.reshape(tf.cast(states[name], tf.float32), [-1, 1, size]) for name, size in parts], 2)


def _time_axes(decoder: Decoder) -> dict[str, int]:
    """Of each state that has no fixed size, its first dynamic axis after the rows."""
    shapes = {name: decoder.step.inputs[name].shape.as_list() for name in decoder.states}
    return {name: shape.index(None, 1) for name, shape in shapes.items() if None in shape[1:]}


def _mismatches(x: tf.Tensor, wanted: tf.Tensor | int) -> tf.Tensor:
    return tf.reduce_sum(tf.cast(tf.not_equal(x, wanted), tf.int32))
