"""The variables of a plain `tf.Graph`, made so that RASR can initialise, write, read and restore them."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import tensorflow as tf
import tree

from returnn_tf.export.stepping.cutting import Crossing, reads_parameter
from returnn_tf.network.params import other_names
from returnn_tf.tensor.run import Initializer, dtype_of
from returnn_tf.tensor.tf_internals import ResourceVariable

__all__ = ["GraphStore", "Rewiring", "assignments", "node_name", "writable"]

Assignment = tuple[tf.Variable, tf.Tensor]


def node_name(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_./]", "_", name).lstrip("_/")


@contextmanager
def _at_top_level() -> Iterator[None]:
    with tf.init_scope(), tf.compat.v1.get_default_graph().name_scope(None):
        yield


def writable(name: str, like: tf.TensorSpec) -> tf.Variable:
    """A variable that starts empty. Feeding its initial value and running its initializer gives it any fitting one."""
    name = node_name(name)
    with _at_top_level():
        empty = tf.zeros([size or 0 for size in like.shape] if like.shape.rank else [], like.dtype)
        initial = tf.compat.v1.placeholder_with_default(empty, like.shape, f"{name}/initial_value")
        return ResourceVariable(initial, trainable=False, name=name, shape=like.shape)


def assignments(name: str, values: Iterable[Assignment]) -> tf.Operation:
    """One op that assigns all `values`, and none before the last is computed: they may read the variables."""
    pairs = list(values)
    with tf.control_dependencies([value for _, value in pairs]):
        return tf.group([variable.assign(value, read_value=False) for variable, value in pairs], name=name)


class GraphStore:
    """A parameter store for the default graph. Parameters start as zeros, which keeps the graph small.

    `saved_names` are those in the training checkpoint, where a few differ from what other networks ask for.
    """

    def __init__(self, saved_names: Iterable[str] = ()) -> None:
        self.params: dict[str, tf.Variable] = {}
        self.states: dict[str, tf.Variable] = {}
        self._saved_names = set(saved_names)

    def get(self, name: str, shape: Sequence[int], initializer: Initializer, trainable: bool) -> tf.Variable:
        name = next((other for other in other_names(name) if other in self._saved_names), name)
        if name not in self.params:
            with _at_top_level():
                self.params[name] = ResourceVariable(
                    lambda: tf.zeros(shape, dtype_of(initializer)), trainable, name=node_name(name)
                )
        return self.params[name]

    def state(self, name: str, size: int | Sequence[int | None], per_epoch: bool) -> tf.Variable:
        if name not in self.states:
            self.states[name] = writable(name, tf.TensorSpec([None, *tree.flatten(size)]))
        return self.states[name]


@dataclasses.dataclass
class Rewiring:
    """Changes to the inputs of ops. A built graph allows none, so they are made in its `GraphDef`."""

    inputs: dict[Crossing, tf.Tensor] = dataclasses.field(default_factory=dict)
    waits: dict[tf.Operation, tf.Operation] = dataclasses.field(default_factory=dict)

    def through_variables(self, crossings: Iterable[Crossing], prefix: str) -> list[Assignment]:
        """Let each of `crossings` read a new variable. Returns the values that those must be given beforehand."""
        readers: dict[Any, list[Crossing]] = {}
        for op, index in crossings:
            if not reads_parameter(op.inputs[index]):
                readers.setdefault(op.inputs[index].ref(), []).append((op, index))
        values = []
        for number, (key, places) in enumerate(readers.items()):
            variable = writable(f"{prefix}{number}", tf.TensorSpec.from_tensor(key.deref()))
            self.inputs |= dict.fromkeys(places, variable.value())
            values.append((variable, key.deref()))
        return values

    def apply(self, graph_def: tf.compat.v1.GraphDef) -> None:
        nodes = {node.name: node for node in graph_def.node}
        for (op, index), tensor in self.inputs.items():
            nodes[op.name].input[index] = tensor.name
        for op, other in self.waits.items():
            nodes[op.name].input.append(f"^{other.name}")
