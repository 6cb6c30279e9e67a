"""A model's encoder and decoder as a `Stepper`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import tensorflow as tf

from returnn_tf.export.stepping.building import build_decoder, templates_of
from returnn_tf.export.stepping.context_rows import ContextRows, KnownTensors
from returnn_tf.export.stepping.cutting import copied, crossings, needed_by, reached_from, reads_parameter
from returnn_tf.export.stepping.decoder import STEP
from returnn_tf.network import Graph, Network
from returnn_tf.network.stepper import Context, Outputs, State, Stepper
from returnn_tf.tensor import RunContext, feed_spec

__all__ = ["LIMIT", "DecoderStepper"]

T = TypeVar("T")
_SHIFTS = "Reshape", "Sub", "Maximum"  # what lies between the state and a layer's number of the step

LIMIT = "max_steps"
"""The entry of the context with the most steps of each sequence, if the model limits them. No step reads it."""


class DecoderStepper(Stepper):
    """`start` runs the encoder. `step` takes in each row's last label, and scores the next.

    The model is built once, in a graph of its own, and each method copies the ops that it needs from there. The context
    is found in that graph: it is all that a step reads and that depends on the inputs, but not on the state.

    Args:
        graph: The network, resolved for search.
        layer: The name of the decoder, as `build_decoder` takes it.
        run: Makes the run context to build in.
        weights_in_context: Whether `start` also computes what depends on parameters alone, such as packed weights.
        context_in_rows: Whether each entry of the context has a row for each sequence, and may be padded further.
        encoder_outputs: Picks the tensors that `encode` gives besides, from the layers that do not need the decoder.

    Attributes:
        choices: The name, beam size and scale of each decision in a step. Their tensors belong to the private graph.
        rules: How the model's own search compares hypotheses.
        input_spec: The entries of a batch that `start` needs.
        context_spec: The entries of the context that a step needs.
        is_in_lockstep: Whether all rows of a call must be at the same step.
    """

    def __init__(
        self,
        graph: Graph,
        layer: str,
        run: Callable[[], RunContext],
        *,
        weights_in_context: bool = False,
        context_in_rows: bool = False,
        encoder_outputs: Callable[[RunContext, Network], Outputs] = lambda run, encoder: {},
    ) -> None:
        spec = feed_spec(templates_of(graph))
        given: list[tf.Tensor] = []
        known: list[KnownTensors] = []

        def placeholder(name: str, like: tf.TensorSpec) -> tf.Tensor:
            given.append(tf.compat.v1.placeholder(like.dtype, like.shape))
            return given[-1]

        def build(*inputs: tf.Tensor) -> None:
            self._batch = dict(zip(spec, inputs, strict=True))
            with run() as context:
                self._decoder = build_decoder(graph, self._batch, layer, placeholder)
                self._encoder_outputs = encoder_outputs(context, self._decoder.encoder) if self._decoder.encoder else {}
                if context_in_rows:
                    known.append(KnownTensors(context, self._decoder.outer))

        self._graph = tf.compat.v1.wrap_function(build, list(spec.values())).graph
        decoder = self._decoder
        self.choices, self.rules = decoder.choices, decoder.rules
        self._context = self._find_context(given, weights_in_context)
        self._rows = None
        if context_in_rows:
            self._rows = ContextRows(known[0], self._context.values(), reached_from(self._graph, self._batch.values()))
            self._context = self._rows.tensors
        needed = needed_by([*self._context.values(), *decoder.initial.values()])
        self._limit = decoder.limit_given(needed, self._batch)
        self.input_spec = {key: spec[key] for key, x in self._batch.items() if x.op in needed}
        self.context_spec = self._rows.spec if self._rows else _specs(self._context)
        self.is_in_lockstep = decoder.has_history or self._reads_common_step()

    @property
    def state_spec(self) -> dict[str, tf.TensorSpec]:
        return _specs(self._decoder.state)

    def start(self, inputs: Mapping[str, tf.Tensor]) -> tuple[Context, State]:
        return self.encode(inputs)[:2]

    def step(self, context: Context, state: State, inputs: Mapping[str, tf.Tensor]) -> tuple[Outputs, State]:
        """From "labels" [rows] to "log_probs" [rows, labels], for a decoder with one choice in a step.

        The first step ignores its labels. The new state says whether the given label has ended the hypothesis.
        """
        state = state | self.accept(context, state, [inputs["labels"]])
        [log_probs], changes = self.score(context, state, [inputs["labels"]])
        return {"log_probs": log_probs}, state | changes

    def encode(self, inputs: Mapping[str, tf.Tensor]) -> tuple[Context, State, Outputs]:
        """The results of `start`, and the `encoder_outputs`, which share its ops."""
        context = self._context | ({} if self._limit is None else {LIMIT: self._limit})
        fed = [(x, inputs[key]) for key, x in self._batch.items() if key in inputs]
        context, state, outputs = copied(self._graph, (context, self._decoder.initial, self._encoder_outputs), fed)
        return context | (self._rows.as_rows(context) if self._rows else {}), self._as_state(state), outputs

    def accept(self, context: Context, state: State, labels: Sequence[tf.Tensor]) -> State:
        """The first half of a step: the entries of the state that change with the `labels` of the step before.

        `labels` has a tensor for each choice. Only the last is read.
        """
        return self._as_state(self._computed(self._decoder.accepted, context, state, labels))

    def score(self, context: Context, state: State, labels: Sequence[tf.Tensor]) -> tuple[list[tf.Tensor], State]:
        """The second half: the log probabilities of each choice, and the entries of the state that change.

        `labels` has a tensor for each choice. A choice's scores read those of the choices before it in this step.
        """
        wanted = [choice.scores for choice in self.choices], self._decoder.scored
        scores, changes = self._computed(wanted, context, state, labels)
        return scores, self._as_state(changes)

    def _results(self) -> list[tf.Tensor]:
        decoder = self._decoder
        return [*decoder.accepted.values(), *decoder.scored.values(), *(choice.scores for choice in self.choices)]

    def _reads_common_step(self) -> bool:
        """A layer that asks for the number of the step as a scalar gets the greatest of all rows."""

        def counts_steps(x: tf.Tensor) -> bool:
            return x is self._decoder.state[STEP] or (x.op.type in _SHIFTS and counts_steps(x.op.inputs[0]))

        return any(op.type == "Max" and counts_steps(op.inputs[0]) for op in needed_by(self._results()))

    def _find_context(self, changing: Sequence[tf.Tensor], with_weights: bool) -> Context:
        fixed = list(self._batch.values())
        if with_weights:
            fixed += [x for x in self._graph.internal_captures if x.dtype == tf.resource]
        places = crossings(self._graph, self._results(), changing, fixed)
        read = {x.name: x for op, index in places if not reads_parameter(x := op.inputs[index])}
        return {f"context_{number}": x for number, x in enumerate(read.values())}

    def _computed(self, wanted: T, context: Context, state: State, labels: Sequence[tf.Tensor]) -> T:
        fed = self._rows.feeds(context) if self._rows else [(x, context[name]) for name, x in self._context.items()]
        fed += [(x, state[name]) for name, x in self._decoder.state.items()]
        fed += [(choice.labels, x) for choice, x in zip(self.choices, labels, strict=True)]
        return copied(self._graph, wanted, fed)

    def _as_state(self, values: State) -> State:
        """`values`, with all that the spec of the state knows of their shapes."""
        shapes = {name: self._decoder.state[name].shape for name in values}
        return {
            name: x if x.shape.is_subtype_of(shapes[name]) else tf.ensure_shape(x, shapes[name])
            for name, x in values.items()
        }


def _specs(tensors: Mapping[str, tf.Tensor]) -> dict[str, tf.TensorSpec]:
    return {name: tf.TensorSpec(tensor.shape, tensor.dtype) for name, tensor in tensors.items()}
