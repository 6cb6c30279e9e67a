"""Find and copy parts of a built graph, to run them in separate calls."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import TypeVar

import tensorflow as tf
import tree

from returnn_tf.tensor.tf_internals import copy_op

__all__ = ["Crossing", "copied", "crossings", "needed_by", "reached_from", "reads_parameter"]

T = TypeVar("T")

Crossing = tuple[tf.Operation, int]
"""An op and the number of one of its inputs."""


def needed_by(tensors: Iterable[tf.Tensor], fed: Collection[str] = ()) -> set[tf.Operation]:
    """The ops that run when `tensors` are fetched, and the tensors with the names `fed` are given."""
    found, stack = set(), [tensor.op for tensor in tensors if tensor.name not in fed]
    while stack:
        if (op := stack.pop()) not in found:
            found.add(op)
            stack += [*(tensor.op for tensor in op.inputs if tensor.name not in fed), *op.control_inputs]
    return found


def reached_from(graph: tf.Graph, tensors: Iterable[tf.Tensor]) -> set[tf.Operation]:
    """The ops that make `tensors`, and all that need any of those."""
    found = {tensor.op for tensor in tensors}
    for op in graph.get_operations():  # An op is made after its inputs.
        if any(tensor.op in found for tensor in op.inputs) or found.intersection(op.control_inputs):
            found.add(op)
    return found


def crossings(
    graph: tf.Graph, outputs: Iterable[tf.Tensor], changing: Iterable[tf.Tensor], fixed: Iterable[tf.Tensor]
) -> list[Crossing]:
    """Where, on the way to `outputs`, an op that depends on `changing` reads a result of `fixed` alone.

    Those results can be computed once and kept.
    """
    varying = reached_from(graph, changing)
    steady, readers = reached_from(graph, fixed) - varying, needed_by(outputs) & varying
    in_order = (op for op in graph.get_operations() if op in readers)
    return [(op, index) for op in in_order for index, tensor in enumerate(op.inputs) if tensor.op in steady]


def reads_parameter(tensor: tf.Tensor) -> bool:
    """Whether `tensor` is a variable or its value. Keeping that between calls would only copy it."""
    return tensor.dtype == tf.resource or tensor.op.type == "ReadVariableOp"


def copied(source: tf.Graph, wanted: T, fed: Iterable[tuple[tf.Tensor, tf.Tensor]]) -> T:
    """Compute tensors of a function's graph in the current graph, by copying the ops that they need.

    Args:
        source: The graph of a traced function.
        wanted: A nest of its tensors.
        fed: Pairs of one of its tensors, and the tensor of the current graph that takes its place.
    """
    graph = tf.compat.v1.get_default_graph()
    if graph.building_function:
        for variable in source.variables:
            graph.watch_variable(variable)
    values = {inner.name: outer for outer, inner in source.captures} | {old.name: new for old, new in fed}
    needed = needed_by(tree.flatten(wanted), values)
    copies: dict[tf.Operation, tf.Operation] = {}
    for op in source.get_operations():
        if op in needed:
            assert op.type != "Placeholder", f"{op.name} is needed, but not fed"
            with graph.control_dependencies([copies[each] for each in op.control_inputs]), graph.device(op.device):
                copies[op] = copy_op(op, [values[x.name] for x in op.inputs])
            for old, new in zip(op.outputs, copies[op].outputs, strict=True):
                values.setdefault(old.name, new)
    return tree.map_structure(lambda x: values[x.name], wanted)
