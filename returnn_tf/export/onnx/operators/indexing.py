"""Slices, gathers and scatters."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from returnn_tf.export.onnx.conversion import Inexpressible, Translator, constant_of, rank_of, translates
from returnn_tf.export.onnx.graph import Value
from returnn_tf.export.onnx.weights import stored

_END = 2**62
_SEGMENTS = {"Sum": "add", "Prod": "mul", "Max": "max", "Min": "min"}


@translates("Slice")
def _slice(g: Translator, op: tf.Operation, x: Value, begin: Value, size: Value) -> Value:
    begin, size = g.int64(begin), g.int64(size)
    return g.op("Slice", x, begin, g.where(g.op("Less", size, 0), _END, g.op("Add", begin, size)))


@translates("StridedSlice")
def _strided_slice(g: Translator, op: tf.Operation, x: Value, begin: Value, end: Value, strides: Value) -> Value:
    """Python's indexing: one `Slice` for all ranges, then a `Gather` for each single index, then the new axes."""
    entries = range(op.inputs[1].shape[0])

    def marked(mask: str) -> list[int]:
        return [entry for entry in entries if op.get_attr(f"{mask}_mask") >> entry & 1]

    ranges: list[tuple[Any, ...]] = []
    singles: list[tuple[int, Value]] = []
    new_axes: list[int] = []
    axis = 0
    for entry in entries:
        if entry in marked("ellipsis"):
            axis += rank_of(op.inputs[0]) - (len(entries) - len(marked("new_axis")) - 1)
            continue
        if entry in marked("new_axis"):
            new_axes.append(axis - len(singles) + len(new_axes))
            continue
        if entry in marked("shrink_axis"):
            singles.append((axis, g.item(begin, entry)))
        else:
            step = constant_of(g.item(strides, entry))
            whole = (0, _END) if step > 0 else (-1, -_END)
            start = whole[0] if entry in marked("begin") else g.item(begin, entry)
            stop = whole[1] if entry in marked("end") else g.item(end, entry)
            if (start, stop, step) != (0, _END, 1):
                ranges.append((start, stop, axis, step))
        axis += 1
    if ranges:
        x = g.op("Slice", x, *(g.vector(*column) for column in zip(*ranges, strict=True)))
    for axis, index in reversed(singles):
        is_known = x.items and index.array is not None
        x = g.item(x, constant_of(index)) if is_known else g.op("Gather", x, index, axis=axis)
    return g.op("Unsqueeze", x, new_axes) if new_axes else x


@translates("ReverseV2")
def _reverse(g: Translator, op: tf.Operation, x: Value, axes: Value) -> Value:
    count = len(constant_of(axes))
    return g.op("Slice", x, [-1] * count, [-_END] * count, constant_of(axes), [-1] * count) if count else x


@translates("ReverseSequence")
def _reverse_sequence(g: Translator, op: tf.Operation, x: Value, lengths: Value) -> Value:
    first = [op.get_attr("batch_dim"), op.get_attr("seq_dim")]
    order = first + [axis for axis in range(rank_of(op.inputs[0])) if axis not in first]
    y = g.op("ReverseSequence", g.transpose(x, order), g.int64(lengths), batch_axis=0, time_axis=1)
    return g.transpose(y, np.argsort(order))


@translates("Roll")
def _roll(g: Translator, op: tf.Operation, x: Value, shifts: Value, axes: Value) -> Value:
    for index, axis in enumerate(np.ravel(constant_of(axes)).tolist()):
        size = g.size(x, axis)
        places = g.op("Sub", g.op("Range", 0, size, 1), g.item(g.vector(shifts), index))
        x = g.op("Gather", x, g.op("Mod", places, size), axis=axis)
    return x


@translates("ResourceGather")
def _gather_from_variable(g: Translator, op: tf.Operation, handle: tf.Tensor, indices: Value) -> Value:
    if op.get_attr("batch_dims"):
        raise Inexpressible("with batch axes")
    table = g.from_tensor(tf.raw_ops.ReadVariableOp(resource=handle, dtype=op.get_attr("dtype")))
    return g.op("Gather", stored(g, table), indices)


@translates("GatherV2")
def _gather(g: Translator, op: tf.Operation, x: Value, indices: Value, axis_value: Value) -> Value:
    axis, shared = constant_of(axis_value), op.get_attr("batch_dims")
    if not shared:
        return g.op("Gather", stored(g, x), indices, axis=axis)
    rank, index_rank = rank_of(op.inputs[0]), rank_of(op.inputs[1])
    axis, shared = axis % rank, shared if shared > 0 else shared + index_rank
    # GatherND picks along the axis right after the shared ones. Those in between wait behind it.
    x = g.transpose(x, [*range(shared), axis, *range(shared, axis), *range(axis + 1, rank)])
    y = g.op("GatherND", x, g.op("Unsqueeze", g.int64(indices), [-1]), batch_dims=shared)
    moved = index_rank + axis - shared
    order = [*range(shared), *range(index_rank, moved), *range(shared, index_rank)]
    return g.transpose(y, [*order, *range(moved, moved + rank - axis - 1)])


@translates("GatherNd")
def _gather_nd(g: Translator, op: tf.Operation, x: Value, indices: Value) -> Value:
    return g.op("GatherND", x, g.int64(indices))


@translates("Where")
def _true_places(g: Translator, op: tf.Operation, x: Value) -> Value:
    return g.transpose(g.op("NonZero", x), [1, 0])


@translates("TensorScatterUpdate")
def _scatter_into(g: Translator, op: tf.Operation, x: Value, indices: Value, updates: Value) -> Value:
    return g.op("ScatterND", x, g.int64(indices), updates)


@translates("ScatterNd")
def _scatter(g: Translator, op: tf.Operation, indices: Value, updates: Value, shape: Value) -> Value:
    zeros = g.op("Expand", g.constant(0, updates.dtype), g.int64(shape))
    return _accumulated(g, zeros, g.int64(indices), updates, op.inputs[0].shape[-1], "add")


@translates("TensorScatterAdd", "TensorScatterMax", "TensorScatterMin")
def _scatter_onto(g: Translator, op: tf.Operation, x: Value, indices: Value, updates: Value) -> Value:
    reduction = op.type.removeprefix("TensorScatter").lower()
    return _accumulated(g, x, g.int64(indices), updates, op.inputs[1].shape[-1], reduction)


@translates(*(f"UnsortedSegment{kind}" for kind in _SEGMENTS))
def _segments(g: Translator, op: tf.Operation, x: Value, ids: Value, count: Value) -> Value:
    """Values with a negative id go to one more segment, which is dropped."""
    reduction, dtype = _SEGMENTS[op.type.removeprefix("UnsortedSegment")], op.outputs[0].dtype
    neutral = {"add": 0, "mul": 1, "max": dtype.min, "min": dtype.max}[reduction]
    ids, count = g.int64(ids), g.int64(count)
    shape = g.vector(g.op("Add", count, 1), g.op("Shape", x, start=rank_of(op.inputs[1])))
    places = g.op("Unsqueeze", g.where(g.op("Less", ids, 0), count, ids), [-1])
    y = _accumulated(g, g.op("Expand", g.constant(neutral, x.dtype), shape), places, x, 1, reduction)
    return g.op("Slice", y, [0], [-1], [0])


def _accumulated(g: Translator, x: Value, indices: Value, updates: Value, depth: int | None, reduction: str) -> Value:
    """ScatterND for `indices` [..., depth] that may repeat, on which the threads of ONNX Runtime's own would race."""
    if depth is None:
        raise Inexpressible("with indices of an unknown size")
    shape = g.op("Shape", x)
    rows = g.op("Gather", indices, np.int64(0), axis=-1)
    for axis in range(1, depth):
        rows = g.op("Add", g.op("Mul", rows, g.item(shape, axis)), g.op("Gather", indices, np.int64(axis), axis=-1))
    table = g.op("Flatten", x, axis=depth)
    flat_shape = g.vector(g.op("Size", rows), g.size(table, 1))
    rows = g.op("Expand", g.reshape(rows, [-1, 1]), flat_shape)
    return g.reshape(g.op("ScatterElements", table, rows, g.reshape(updates, flat_shape), reduction=reduction), shape)
