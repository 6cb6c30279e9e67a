"""A network that keeps state from one call to the next, as a `Stepper`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import tensorflow as tf
import tree

from returnn_tf.export.stepping.building import keys_in_binding_order
from returnn_tf.export.stepping.module_state import keep_in_state
from returnn_tf.frontend.modules.kept_state import state_kept_by
from returnn_tf.network import Graph, Network, build_on
from returnn_tf.network.stepper import Context, Outputs, State, Stepper
from returnn_tf.tensor import RunContext, Template, batch_dim
from returnn_tf.tensor.run import Initializer, ParameterStore
from returnn_tf.tensor.tf_internals import scratch_graph

__all__ = ["KEEP_HINT", "LanguageModelStepper", "counters_of"]

KEEP_HINT = """A sequence that RASR scores in pieces must get the scores of the whole. Each layer that looks back
needs 'initial_state': 'keep_over_epoch_no_init', and a positional encoding needs an 'offset'.
An rf model calls rf.with_kept_state."""


def counters_of(templates: Mapping[str, Template]) -> list[str]:
    """The data keys with one number for each sequence. Besides the words, RASR can feed only its histories' lengths."""
    return [key for key, x in templates.items() if x.dims == (batch_dim,) and x.dtype == "int32" and not x.sparse_dim]


class LanguageModelStepper(Stepper):
    """A step runs the whole network on the next piece of each sequence, which may have any length.

    The state is what layers with `initial_state = "keep_over_epoch_no_init"` and `rf.with_kept_state` keep. It starts
    as zeros, and there is no context. A network that keeps nothing has an empty state.

    Args:
        graph: The network.
        run: Makes the run context to build in.
        outputs: Picks the outputs of a step from the built network.
    """

    def __init__(
        self, graph: Graph, run: Callable[[], RunContext], outputs: Callable[[RunContext, Network], Outputs]
    ) -> None:
        self._graph, self._run, self._outputs = graph, run, outputs
        self._state_spec: dict[str, tf.TensorSpec] = {}

    @property
    def state_spec(self) -> Mapping[str, tf.TensorSpec]:
        """Only building a network shows its state. So this is filled by the first `start` or `step`."""
        return self._state_spec

    def start(self, inputs: Mapping[str, tf.Tensor]) -> tuple[Context, State]:
        rows = tf.shape(next(iter(inputs.values())))[0]

        def zeros(name: str) -> tf.Tensor:
            return tf.zeros([rows, *(size or 0 for size in self._state_spec[name].shape[1:])])

        with scratch_graph():
            self.step_from(zeros, inputs)
        return {}, {name: zeros(name) for name in self._state_spec}

    def step(self, context: Context, state: State, inputs: Mapping[str, tf.Tensor]) -> tuple[Outputs, State]:
        """`inputs` are a batch as `feed_spec` describes it."""
        outputs, changes = self.step_from(state.__getitem__, inputs)
        return outputs, state | changes

    def step_from(self, read: Callable[[str], tf.Tensor], inputs: Mapping[str, tf.Tensor]) -> tuple[Outputs, State]:
        """The outputs of a step, and the entries of the state that it changes.

        `read(name)` gives an entry when a layer first asks for it. So the caller needs no `start` to learn the names.
        """
        with self._run() as run, state_kept_by(keep_in_state):
            run.params = store = _ExplicitState(run.params, read, self._state_spec)
            outputs = self._outputs(run, build_on(self._graph, inputs, keys_in_binding_order(self._graph)))
        return outputs, {name: new for old, new in run.kept for name, x in store.given.items() if x is old}


class _ExplicitState:
    """The parameters of `store`, with the caller's tensors as the state. Notes each entry in `spec`."""

    def __init__(self, store: ParameterStore, read: Callable[[str], tf.Tensor], spec: dict[str, tf.TensorSpec]) -> None:
        self._store, self._read, self._spec = store, read, spec
        self._graph = tf.compat.v1.get_default_graph()
        self.given: State = {}

    def get(self, name: str, shape: Sequence[int], initializer: Initializer, trainable: bool) -> tf.Variable:
        return self._store.get(name, shape, initializer, trainable)

    def state(self, name: str, size: int | Sequence[int | None], per_epoch: bool) -> tf.Tensor:
        if name not in self.given:
            self._spec[name] = tf.TensorSpec([None, *tree.flatten(size)])
            with self._graph.as_default():  # The first to ask may be a layer in a scratch graph.
                self.given[name] = self._read(name)
        return self.given[name]
