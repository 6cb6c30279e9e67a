"""Loops, branches, and the lists of tensors that loops read and fill."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np
import tensorflow as tf

from returnn_tf.export.onnx.conversion import Complex, Inexpressible, Refusal, Translator, shape_of, translates
from returnn_tf.export.onnx.graph import Value
from returnn_tf.tensor.tf_internals import called_graph


@translates("If", "StatelessIf")
def _if(g: Translator, op: tf.Operation, condition: Any, *inputs: Any) -> Any:
    if isinstance(condition, Refusal):
        return condition
    graphs = [called_graph(op, name) for name in ("then_branch", "else_branch")]
    if condition.array is not None:
        return g.inline(graphs[not condition.array], inputs)
    branches = Translator(g), Translator(g)
    sides = [branch.inline(graph, inputs) for branch, graph in zip(branches, graphs, strict=True)]
    results = [_obstacle(*pair) for pair in zip(*sides, strict=True)]
    kept = [index for index, obstacle in enumerate(results) if not obstacle]
    for branch, side in zip(branches, sides, strict=True):
        for index in kept:
            branch.add_output(_carried(branch, side[index], op.outputs[index]), shape_of(op.outputs[index]))
    likes = [value for value, _ in branches[0].outputs]
    values = g.node("If", [condition], [x.dtype for x in likes], then_branch=branches[0], else_branch=branches[1])
    return _merged(results, kept, values, likes)


@translates("While", "StatelessWhile")
def _while(g: Translator, op: tf.Operation, *inputs: Any) -> Any:
    """Only what the body changes is carried. It reads all else, such as the weights, from the graph around it."""
    condition, body = called_graph(op, "cond"), called_graph(op, "body")
    changing = [index for index, x in enumerate(body.outputs) if _origin(x) is not body.inputs[index]]
    results: list[Any] = [(index in changing and _obstacle(x)) or x for index, x in enumerate(inputs)]
    while True:
        kept = [index for index in changing if not isinstance(results[index], Refusal)]
        first = [_carried(g, results[index], op.inputs[index]) for index in kept]
        step, given = Translator(g), list(results)
        step.add_input(np.int64, [])
        step.add_input(bool, [])
        for index, x in zip(kept, first, strict=True):
            given[index] = step.add_input(x.dtype, shape_of(body.inputs[index]), is_sequence=x.is_sequence)
        following = step.inline(body, given)
        if not (lost := {index: obstacle for index in kept if (obstacle := _obstacle(following[index]))}):
            break
        results = [lost.get(index, x) for index, x in enumerate(results)]
    [starts], [goes_on] = g.inline(condition, results), step.inline(condition, following)
    if obstacle := _obstacle(starts, goes_on):
        return obstacle
    step.add_output(goes_on, [])
    for index in kept:
        step.add_output(_carried(step, following[index], op.inputs[index]), shape_of(body.inputs[index]))
    return _merged(results, kept, g.node("Loop", [None, starts, *first], [x.dtype for x in first], body=step), first)


def _origin(tensor: tf.Tensor) -> tf.Tensor:
    while tensor.op.type == "Identity":
        tensor = tensor.op.inputs[0]
    return tensor


def _obstacle(*values: Any) -> Refusal | None:
    """Why one of `values` cannot pass into or out of a loop or a branch."""
    for x in values:
        if not isinstance(x, Value):
            kind = "complex numbers" if isinstance(x, Complex) else "a variable"
            return x if isinstance(x, Refusal) else Refusal(f"{kind} as the result of a loop or a branch", None)
    return None


def _merged(results: list[Any], kept: list[int], values: list[Value], likes: list[Value]) -> list[Any]:
    for index, value, like in zip(kept, values, likes, strict=True):
        results[index] = dataclasses.replace(value, is_sequence=like.is_sequence)
    return results


def _carried(g: Translator, x: Value, tensor: tf.Tensor) -> Value:
    return _as_sequence(g, x) if tensor.dtype == tf.variant else x


def _as_sequence(g: Translator, x: Value) -> Value:
    """A list that was made of a tensor stays that tensor for as long as it is only read."""
    return x if x.is_sequence else _sequence(g.op("SplitToSequence", x, keepdims=0))


def _sequence(x: Value) -> Value:
    return dataclasses.replace(x, is_sequence=True)


@translates("TensorListFromTensor")
def _list_from_tensor(g: Translator, op: tf.Operation, x: Value, shape: Value) -> Value:
    return x


@translates("EmptyTensorList")
def _empty_list(g: Translator, op: tf.Operation, *unused: Value) -> Value:
    dtype = op.get_attr("element_dtype")
    if not (dtype.is_floating or dtype.is_integer or dtype.is_bool):
        raise Inexpressible(f"with values of {dtype.name}")
    return _sequence(g.op("SequenceErase", g.op("SequenceConstruct", g.constant(0, dtype.as_numpy_dtype))))


@translates("TensorListReserve")
def _reserved_list(g: Translator, op: tf.Operation, shape: Value, count: Value) -> Value:
    """`count` scalars, which hold the places until the items are set."""
    empty, step = _empty_list(g, op), Translator(g)
    step.add_input(np.int64, [])
    step.add_output(step.add_input(bool, []), [])
    items = step.add_input(empty.dtype, None, is_sequence=True)
    step.add_output(_sequence(step.op("SequenceInsert", items, 0)), None)
    return _sequence(g.node("Loop", [g.int64(count), np.array(True), empty], [empty.dtype], body=step)[0])


@translates("TensorListPushBack")
def _push(g: Translator, op: tf.Operation, items: Value, x: Value) -> Value:
    return _sequence(g.op("SequenceInsert", _as_sequence(g, items), x))


@translates("TensorListSetItem")
def _set_item(g: Translator, op: tf.Operation, items: Value, index: Value, x: Value) -> Value:
    return _sequence(g.op("SequenceInsert", g.op("SequenceErase", _as_sequence(g, items), index), x, index))


@translates("TensorListGetItem")
def _get_item(g: Translator, op: tf.Operation, items: Value, index: Value, shape: Value) -> Value:
    return g.op("SequenceAt" if items.is_sequence else "Gather", items, index)


@translates("TensorListLength")
def _list_length(g: Translator, op: tf.Operation, items: Value) -> Value:
    return g.cast(g.op("SequenceLength", items) if items.is_sequence else g.size(items, 0), np.int32)


@translates("TensorListStack")
def _stack(g: Translator, op: tf.Operation, items: Value, shape: Value) -> Value:
    if not items.is_sequence:
        return items
    full, empty, static = Translator(g), Translator(g), shape_of(op.outputs[0])
    full.add_output(full.op("ConcatFromSequence", items, axis=0, new_axis=1), None)
    if op.inputs[1].shape.rank == 0:  # Then the op does not know the shape.
        shape = g.constant([size or 0 for size in (static or [0])[1:]], np.int64)
    no_items = empty.vector(0, empty.op("Max", empty.int64(shape), 0))
    empty.add_output(empty.op("Expand", empty.constant(0, items.dtype), no_items), None)
    has_items = g.op("Greater", g.op("SequenceLength", items), 0)
    return g.node("If", [has_items], [items.dtype], then_branch=full, else_branch=empty)[0]
