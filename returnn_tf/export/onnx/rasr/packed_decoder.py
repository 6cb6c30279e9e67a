"""An attention decoder whose encoder gives one matrix of floats, which is all that RASR passes to a label scorer.

All that the steps read, such as the projected keys of each layer, is laid end to end in that matrix, behind the shapes.
Nothing is computed again in a step.
"""

from __future__ import annotations

import tensorflow as tf

from returnn_tf.base.errors import Unavailable
from returnn_tf.export.onnx.rasr.decoders import STEP_NUMBER, Decoder
from returnn_tf.export.onnx.rasr.frames import FrameScores
from returnn_tf.export.rasr.search_config import RULED_OUT
from returnn_tf.export.signatures.signature import Tensors
from returnn_tf.export.stepping import LIMIT

__all__ = ["ENCODER_STATES", "PackedDecoder"]

ENCODER_STATES = {"encoder_states": tf.TensorSpec([1, None, None])}


class PackedDecoder:
    """With `ctc`, each of the encoder's frames begins with its CTC scores."""

    def __init__(self, decoder: Decoder, ctc: FrameScores | None) -> None:
        self.decoder, self._ctc = decoder, ctc
        self._packed = {name: decoder.step.inputs[name] for name in (*decoder.contexts, *decoder.states)}
        self._packed |= {LIMIT: tf.TensorSpec([None], tf.int32)} if decoder.has_limit else {}
        if any(spec.shape.rank is None for spec in self._packed.values()):
            raise Unavailable("its steps read a tensor with an unknown number of axes.")

    def encode(self, inputs: Tensors) -> Tensors:
        results = self.decoder.features.run(inputs)
        tensors = [results[name] for name in self._packed]
        flat = tf.concat([tf.cast(tf.reshape(x, [-1]), tf.float32) for x in (*map(tf.shape, tensors), *tensors)], 0)
        scores = -self._ctc.log_probs(inputs) if self._ctc else None
        if scores is None:  # Any number will do, but RASR refuses a fixed one.
            size = inputs["features_size"]
            frames = tf.maximum(tf.minimum(results.get(LIMIT, size), size)[0], 1)
        else:
            frames = tf.shape(scores)[1]
        matrix = tf.reshape(tf.pad(flat, [[0, -tf.size(flat) % frames]]), [1, frames, -1])
        return {"outputs": matrix if scores is None else tf.concat([scores, matrix], 2)}

    def unpacked(self, inputs: Tensors) -> Tensors:
        """The context, the limit and the first state, from a scorer's `ENCODER_STATES`."""
        matrix = inputs["encoder_states"]
        flat = tf.reshape(matrix[..., self._ctc.size :] if self._ctc else matrix, [-1])
        ranks = [spec.shape.rank for spec in self._packed.values()]
        shapes, start, tensors = tf.split(tf.cast(flat[: sum(ranks)], tf.int32), ranks), sum(ranks), {}
        for (name, spec), shape in zip(self._packed.items(), shapes, strict=True):
            end = start + tf.reduce_prod(shape)
            tensors[name] = tf.ensure_shape(tf.cast(tf.reshape(flat[start:end], shape), spec.dtype), spec.shape)
            start = end
        return tensors

    def step(self, unpacked: Tensors, states: Tensors, labels: tf.Tensor) -> tuple[tf.Tensor, Tensors]:
        """RASR's scores [rows, labels] and the next states. The `states`, of any type, replace those in `unpacked`.

        A hypothesis that has reached the model's limit ends at no cost, as in the model's own search.
        """
        decoder = self.decoder
        given = unpacked | {name: tf.cast(x, self._packed[name].dtype) for name, x in states.items()}
        results = decoder.step.function(given | {"labels": labels})
        scores = tf.minimum(-results["log_probs"], RULED_OUT)
        if decoder.has_limit:
            must_end = tf.one_hot(decoder.end_label, decoder.size, 0.0, RULED_OUT)
            scores = tf.where((given[STEP_NUMBER] >= given[LIMIT])[:, None], must_end, scores)
        return scores, {name: results[name] for name in decoder.states}
