"""The signatures for a caller's own search: `encode` and `step`."""

from __future__ import annotations

import re

import tensorflow as tf

from returnn_tf.base.errors import Unavailable
from returnn_tf.base.log import log
from returnn_tf.engine.model import ModelRuntime, run_context
from returnn_tf.engine.vocabularies import target_of
from returnn_tf.export.portability import ops_watched
from returnn_tf.export.signatures.assertions import checked
from returnn_tf.export.signatures.padding import as_from_dataset
from returnn_tf.export.signatures.signature import Signature, Tensors
from returnn_tf.export.stepping import STEP, DecoderStepper
from returnn_tf.export.stepping.building import templates_of
from returnn_tf.export.stepping.own_search import own_search
from returnn_tf.layers.search.choice import beam_size_of
from returnn_tf.network import SEARCH
from returnn_tf.tensor import Target, feed_spec

__all__ = ["StepSignatures"]


class StepSignatures:
    """The decoder of `model`, whose search has been compiled. All that belongs to a hypothesis is named "state_...".

    Attributes:
        choice: The beam size and the scale of the model's own search.
        rules: How that search compares hypotheses.
        vocabulary_key: The data key whose labels the decoder gives.
    """

    def __init__(self, model: ModelRuntime, target: Target) -> None:
        layer = _decoder_layer(model)
        with ops_watched(target):
            graph = model.resolve(SEARCH, [layer] if layer else [])
            self._stepper = stepper = DecoderStepper(
                graph,
                layer or "output",
                lambda: run_context(model.config, graph, model.store, step=model.steps_done, target=target),
                context_in_rows=target.ops != "onnx",  # for TensorFlow Serving
            )
        if len(stepper.choices) > 1:
            names = [choice.name for choice in stepper.choices]
            raise Unavailable(f"a step makes the choices {names}, but a call takes one label.")
        self.choice, self.rules = stepper.choices[0], stepper.rules
        self.vocabulary_key = target_of(graph, layer or "output")
        if stepper.rules.lost:
            log.warning("'step' gives plain log probabilities, without %s.", ", ".join(stepper.rules.lost))
        self._own_search = own_search(model, model.store, layer)
        needed = stepper.input_spec.keys()
        self._templates = {
            key: each for key, each in templates_of(graph).items() if needed & feed_spec({key: each}).keys()
        }
        self._state_keys: dict[str, str] = {}
        for name in stepper.state_spec:
            word = re.sub(r"\W", "_", name, flags=re.ASCII).lower()  # TensorFlow's loader lowers the case of inputs.
            key = f"state_{word.removeprefix('state_')}"
            self._state_keys[f"{key}_{len(self._state_keys)}" if key in self._state_keys else key] = name

    def encode(self) -> Signature:
        inputs = feed_spec(self._templates)
        return Signature(inputs, self._encode, self._own_search, self._templates, starts_decoder=True)

    def step(self) -> Signature:
        state = self._named(self._stepper.state_spec)
        inputs = {**self._stepper.context_spec, **state, "labels": tf.TensorSpec([None], tf.int32)}
        return Signature(inputs, self._step, None, self._templates)

    def _encode(self, inputs: Tensors) -> Tensors:
        context, state = self._stepper.start(as_from_dataset(inputs, self._templates))
        return context | self._named(state)

    def _step(self, inputs: Tensors) -> Tensors:
        context = {name: inputs[name] for name in self._stepper.context_spec}
        state = {name: inputs[key] for key, name in self._state_keys.items()}
        if self._stepper.is_in_lockstep:
            others = tf.reduce_sum(tf.cast(tf.not_equal(state[STEP], state[STEP][:1]), tf.int32))
            state[STEP] = checked(state[STEP], others, "this decoder needs all rows at the same step")
        outputs, state = self._stepper.step(context, state, {"labels": inputs["labels"]})
        return outputs | self._named(state)

    def _named(self, state: Tensors) -> Tensors:
        return {key: state[name] for key, name in self._state_keys.items()}


def _decoder_layer(model: ModelRuntime) -> str | None:
    """The last top-level `rec` layer that searches. Where layers have no names, it is the first `beam_search`."""
    graph = model.resolve(SEARCH, model.config.settings.search_output_layer)
    loops = [node.path for node in graph.named_nodes if any(map(beam_size_of, node.body))]
    if graph.named_nodes and not loops:
        raise Unavailable("the network has no top-level 'rec' layer with a 'choice' that searches.")
    return loops[-1] if loops else None
