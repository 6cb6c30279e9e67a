"""Gradient checkpointing (Chen et al., 2016): the backward pass computes activations again instead of keeping them.

It works on TensorFlow's ops. Once the gradients are in the graph, those that read an activation of a scope read a copy
instead, which waits until the backward pass gets there. No Python code runs twice, and no op with state is copied. The
copies draw the same dropout masks, because all randomness is stateless.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import tensorflow as tf

from returnn_tf.tensor.run import RunContext, current_run
from returnn_tf.tensor.tf_internals import copy_op, is_stateful, replace_input

__all__ = ["checkpoint_scope", "with_recomputation"]

T = TypeVar("T")

_SHAPE_OPS = ("Rank", "Shape", "ShapeN", "Size")
"""These run as soon as their input is there, and keep none of it."""
_NEVER_COPIED = ("Const", "Placeholder", "StatelessCase", "StatelessIf", "StatelessWhile", *_SHAPE_OPS)


@contextmanager
def checkpoint_scope() -> Iterator[None]:
    """Mark the ops that the block makes for recomputation. A scope inside another is just a part of that."""
    graph, scopes = tf.compat.v1.get_default_graph(), current_run().checkpoint_scopes
    first_op, first_scope = len(graph.get_operations()), len(scopes)
    yield
    scopes[first_scope:] = [graph.get_operations()[first_op:]]


def with_recomputation(run: RunContext, objective: tf.Tensor, differentiate: Callable[[tf.Tensor], T]) -> T:
    """`differentiate(objective)`, whose ops then get the activations of the run's scopes from copies."""
    if not run.checkpoint_scopes:
        return differentiate(objective)
    seeds: list[tf.Operation] = []

    def note_seed(d_objective: tf.Tensor) -> tf.Tensor:
        with tf.control_dependencies([objective]):
            seeds.append(tf.identity(d_objective).op)
        return seeds[-1].outputs[0]

    marked = tf.custom_gradient(lambda x: (tf.identity(x), note_seed))(objective)
    first = len(objective.graph.get_operations())
    gradients = differentiate(marked)
    with tf.name_scope("recomputed"):
        _Rewiring(run.checkpoint_scopes, objective.graph.get_operations()[first:], seeds).apply()
    return gradients


class _Rewiring:
    """`backward` has the ops of the gradients in the order of their making, and `seeds` those that start them."""

    def __init__(
        self, scopes: Sequence[Sequence[tf.Operation]], backward: Sequence[tf.Operation], seeds: Sequence[tf.Operation]
    ) -> None:
        self._scopes, self._seeds = scopes, seeds
        self._backward = [op for op in backward if op.type not in _SHAPE_OPS]
        self._scope_of = {op: index for index, ops in enumerate(scopes) for op in ops}
        # What one scope hands to another is a checkpoint. Else each recomputation would go back to the first scope.
        self._checkpoints = {
            x.ref() for op, index in self._scope_of.items() for x in op.inputs if self._scope_of.get(x.op) != index
        }

    def apply(self) -> None:
        reads = [(op, at, x) for op in self._backward for at, x in enumerate(op.inputs) if self._is_recomputed(x)]
        copies = self._copies({x.op for _, _, x in reads}, self._triggers())
        for op, at, x in reads:
            replace_input(op, at, copies[x.op].outputs[x.value_index])

    def _is_recomputed(self, x: tf.Tensor) -> bool:
        if x.op not in self._scope_of or x.ref() in self._checkpoints:
            return False
        is_activation = x.dtype.is_floating or x.dtype.is_complex or x.dtype in (tf.bool, tf.uint32)  # or a mask
        return is_activation and x.op.type not in _NEVER_COPIED and not is_stateful(x.op)

    def _triggers(self) -> dict[int, list[tf.Operation]]:
        """For each scope, the gradients that first meet something of it. They need none of its copies."""
        gradients, triggers = set(self._seeds), dict[int, list[tf.Operation]]()
        derived_from: dict[tf.Operation, set[int]] = {}
        for op in self._backward:
            scopes = {self._scope_of[x.op] for x in op.inputs if self._is_recomputed(x)}
            scopes.update(*(derived_from.get(x.op, ()) for x in op.inputs))
            if incoming := [x.op for x in op.inputs if x.op in gradients]:
                gradients.add(op)
                triggers |= dict.fromkeys(scopes - triggers.keys(), incoming)
            else:
                derived_from[op] = scopes
        return triggers

    def _copies(
        self, needed: set[tf.Operation], triggers: dict[int, list[tf.Operation]]
    ) -> dict[tf.Operation, tf.Operation]:
        copies: dict[tf.Operation, tf.Operation] = {}
        for index, ops in enumerate(self._scopes):
            for op in reversed(ops):
                needed.update(x.op for x in op.inputs if op in needed and self._is_recomputed(x))
            for op in filter(needed.__contains__, ops):
                inputs = [copies[x.op].outputs[x.value_index] if self._is_recomputed(x) else x for x in op.inputs]
                # The wait also keeps the graph optimizer from merging a copy with its original.
                waits = [] if any(map(self._is_recomputed, op.inputs)) else triggers.get(index, self._seeds)
                with tf.control_dependencies(waits), tf.device(op.device):
                    copies[op] = copy_op(op, inputs)
        return copies
