"""Ops that make tensors, or change their shapes."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np
import tensorflow as tf

from returnn_tf.export.onnx.conversion import Complex, Translator, constant_of, rank_of, translates
from returnn_tf.export.onnx.graph import Value


@translates("Identity", "EnsureShape", "StopGradient", "PreventGradient", "Snapshot", "PlaceholderWithDefault")
@translates("CheckNumerics")
def _identity(g: Translator, op: tf.Operation, x: Any) -> Any:
    return x


@translates("IdentityN")
def _identities(g: Translator, op: tf.Operation, *inputs: Any) -> list[Any]:
    return list(inputs)


@translates("ReadVariableOp")
def _read_variable(g: Translator, op: tf.Operation, handle: tf.Tensor) -> Any:
    return g.from_tensor(tf.raw_ops.ReadVariableOp(resource=handle, dtype=op.get_attr("dtype")))


@translates("Shape")
def _shape(g: Translator, op: tf.Operation, x: Value | Complex) -> Value:
    static, dtype = op.inputs[0].shape, op.outputs[0].dtype.as_numpy_dtype
    if static.is_fully_defined():
        return g.constant(static.as_list(), dtype)
    shape = g.cast(g.op("Shape", x.real if isinstance(x, Complex) else x), dtype)
    if static.rank is None:
        return shape
    items = [g.item(shape, axis) if size is None else g.constant(size, dtype) for axis, size in enumerate(static)]
    return dataclasses.replace(shape, items=items)


@translates("Size")
def _size(g: Translator, op: tf.Operation, x: Value) -> Value:
    return g.cast(g.op("Size", x), op.outputs[0].dtype.as_numpy_dtype)


@translates("Rank")
def _rank(g: Translator, op: tf.Operation, x: Value) -> Value:
    return g.cast(g.op("Size", g.op("Shape", x)), np.int32)


@translates("Reshape")
def _reshape(g: Translator, op: tf.Operation, x: Value, shape: Value) -> Value:
    return g.reshape(x, g.vector(shape) if op.inputs[1].shape.rank == 0 else g.int64(shape))


@translates("Transpose")
def _transpose(g: Translator, op: tf.Operation, x: Value, order: Value) -> Value:
    return g.transpose(x, constant_of(order))


@translates("ExpandDims")
def _expand_dims(g: Translator, op: tf.Operation, x: Value, axis: Value) -> Value:
    return g.op("Unsqueeze", x, g.vector(axis))


@translates("Squeeze")
def _squeeze(g: Translator, op: tf.Operation, x: Value) -> Value:
    return g.op("Squeeze", x, list(op.get_attr("squeeze_dims")) or None)


@translates("Pack")
def _pack(g: Translator, op: tf.Operation, *inputs: Value) -> Value:
    axis = op.get_attr("axis")
    y = g.op("Concat", *(g.op("Unsqueeze", x, [axis]) for x in inputs), axis=axis)
    return dataclasses.replace(y, items=list(inputs)) if op.outputs[0].shape.rank == 1 else y


@translates("Unpack")
def _unpack(g: Translator, op: tf.Operation, x: Value) -> list[Value]:
    return x.items or [g.op("Gather", x, np.int64(n), axis=op.get_attr("axis")) for n in range(len(op.outputs))]


@translates("ConcatV2")
def _concat(g: Translator, op: tf.Operation, *inputs: Value) -> Value:
    return g.op("Concat", *inputs[:-1], axis=constant_of(inputs[-1]))


@translates("Split")
def _split_evenly(g: Translator, op: tf.Operation, axis: Value, x: Value) -> list[Value]:
    count = len(op.outputs)
    return g.node("Split", [x], [x.dtype] * count, axis=constant_of(axis), num_outputs=count) if count > 1 else [x]


@translates("SplitV")
def _split(g: Translator, op: tf.Operation, x: Value, sizes: Value, axis: Value) -> list[Value]:
    """One of the sizes may be -1, for the rest."""
    sizes, number, static = g.int64(sizes), constant_of(axis), [y.shape[constant_of(axis)] for y in op.outputs]
    if None in static:
        rest = g.op("Sub", g.size(x, number), g.op("ReduceSum", g.op("Max", sizes, 0)))
        sizes = g.where(g.op("Less", sizes, 0), rest, sizes)
    return g.node("Split", [x, sizes if None in static else static], [x.dtype] * len(op.outputs), axis=number)


@translates("Tile")
def _tile(g: Translator, op: tf.Operation, x: Value, repeats: Value) -> Value:
    return g.op("Tile", x, g.int64(repeats))


@translates("BroadcastTo")
def _broadcast_to(g: Translator, op: tf.Operation, x: Value, shape: Value) -> Value:
    return g.op("Expand", x, g.int64(shape))


@translates("BroadcastArgs")
def _broadcast_shapes(g: Translator, op: tf.Operation, a: Value, b: Value) -> Value:
    both = g.op("Expand", g.op("Expand", g.constant(False), g.int64(a)), g.int64(b))
    return g.cast(g.op("Shape", both), a.dtype)


@translates("Fill")
def _fill(g: Translator, op: tf.Operation, shape: Value, x: Value) -> Value:
    return g.op("Expand", x, g.int64(shape))


@translates("ZerosLike", "OnesLike")
def _filled_like(g: Translator, op: tf.Operation, x: Value) -> Value:
    return g.op("Expand", g.constant(op.type == "OnesLike", x.dtype), g.op("Shape", x))


@translates("Range")
def _range(g: Translator, op: tf.Operation, *bounds: Value) -> Value:
    return g.op("Range", *bounds)


@translates("OneHot")
def _one_hot(g: Translator, op: tf.Operation, x: Value, depth: Value, on: Value, off: Value) -> Value:
    rank = rank_of(op.outputs[0])
    axis = op.get_attr("axis") % rank
    classes = g.reshape(g.op("Range", 0, g.int64(depth), 1), [-1] + [1] * (rank - axis - 1))
    return g.where(g.op("Equal", g.op("Unsqueeze", g.int64(x), [axis]), classes), on, off)


@translates("Pad", "PadV2", "MirrorPad")
def _pad(g: Translator, op: tf.Operation, x: Value, amounts: Value, value: Value | None = None) -> Value:
    if amounts.array is not None and not amounts.array.any():
        return x
    pads = g.reshape(g.transpose(g.int64(amounts), [1, 0]), [-1])
    if op.type == "MirrorPad" and op.get_attr("mode") == b"SYMMETRIC":
        return _padded_symmetrically(g, x, pads, rank_of(op.inputs[0]))
    dtype = np.uint8 if x.dtype == bool else x.dtype
    mode = "reflect" if op.type == "MirrorPad" else "constant"
    return g.cast(g.op("Pad", g.cast(x, dtype), pads, value and g.cast(value, dtype), mode=mode), x.dtype)


def _padded_symmetrically(g: Translator, x: Value, pads: Value, rank: int) -> Value:
    for axis in range(rank):
        size = g.size(x, axis)
        at = g.op("Range", g.op("Neg", g.item(pads, axis)), g.op("Add", size, g.item(pads, rank + axis)), 1)
        mirrored = g.op(
            "Min", g.op("Max", at, g.op("Sub", -1, at)), g.op("Sub", g.op("Mul", size, 2), g.op("Add", at, 1))
        )
        x = g.op("Gather", x, mirrored, axis=axis)
    return x
