"""Which ops of a step XLA must leave alone.

TensorFlow cuts a graph into clusters that XLA can compile, so native ops and assertions run between those as they
always do. But XLA compiles a cluster anew for each set of shapes. So that this happens once for each shape of the
batch, all ops stay outside whose shapes depend on the batch's values, and so do the bodies of loops and branches.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import tensorflow as tf

from returnn_tf.tensor.tf_internals import branches_of, is_stateful, op_callback, outer_graph, set_attribute

__all__ = ["exclude_varying_ops", "inner_graphs_excluded"]

# The inputs whose values XLA must know when it compiles, since they decide the result's shape.
_SHAPE_INPUTS = {
    op_type: positions
    for op_types, positions in {
        "Fill BroadcastArgs Empty StatelessRandomUniformV2 StatelessRandomUniformIntV2 StatelessRandomNormalV2": [0],
        "StatelessTruncatedNormalV2 RandomUniform RandomUniformInt RandomStandardNormal TruncatedNormal": [0],
        "Conv2DBackpropInput Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput AvgPoolGrad": [0],
        "Reshape BroadcastTo Tile Pad PadV2 MirrorPad OneHot TopKV2 SplitV RFFT IRFFT StatelessMultinomial": [1],
        "ResizeBilinear ResizeNearestNeighbor DenseBincount": [1],
        "ScatterNd UnsortedSegmentSum UnsortedSegmentMax UnsortedSegmentMin UnsortedSegmentProd": [2],
        "Slice SpaceToBatchND BatchToSpaceND": [1, 2],
        "Range LinSpace": [0, 1, 2],
        "StridedSlice": [1, 2, 3],
        "StridedSliceGrad": [0, 1, 2, 3],
        "Sum Mean Prod Max Min All Any Transpose": [1],
    }.items()
    for op_type in op_types.split()
}
# These put a selection back into an array whose shape is given, as the gradient of `gather` does.
_RESTORING = {"ScatterNd", "UnsortedSegmentSum"}
# Parts of the names of ops whose results can have any shape.
_UNFORESEEABLE = (
    *("Where", "Unique", "DynamicPartition", "DynamicStitch", "ListDiff", "Bincount", "While", "Case", "Call"),
    *("PyFunc", "TensorList", "Ragged", "String", "Decoder", "ToSparse", "SparseToDense", "ReadVariable"),
)
_MEASURING = {"Shape", "ShapeN", "Size", "Rank"}


class _Variation(NamedTuple):
    """What of a tensor can differ between two batches of the same shape."""

    value: bool
    shape: bool


def exclude_varying_ops(graph: tf.Graph) -> None:
    """Call this at the end of the trace of a step."""
    given = [op.outputs[0] for op in graph.get_operations() if op.type == "Placeholder"]
    varying, _ = _follow(graph, dict.fromkeys([x.ref() for x in given], _Variation(value=True, shape=False)))
    for op in varying:
        _exclude(op)


def inner_graphs_excluded() -> AbstractContextManager[None]:
    """Around the trace of a step. In a loop, shapes can change from one iteration to the next."""

    def on_op(
        op_type: str, inputs: Any, attrs: Any, outputs: Sequence[tf.Tensor], op_name: Any = None, graph: Any = None
    ) -> None:
        outer = graph and outer_graph(graph)
        if outputs and outer and outer.building_function:
            _exclude(outputs[0].op)

    return op_callback(on_op)


def _follow(graph: tf.Graph, known: dict[Any, _Variation]) -> tuple[list[tf.Operation], list[_Variation]]:
    """The ops that meet a varying shape, and how the graph's results vary. `known` has that of its inputs."""
    varying = []
    for op in _inputs_first(graph):
        if op.type == "Placeholder":
            known.setdefault(op.outputs[0].ref(), _Variation(value=True, shape=True))
            continue
        inputs = [known[x.ref()] for x in op.inputs]
        reads_varying = any(each.shape for each in inputs)
        is_told_shape = any(inputs[position].value for position in _SHAPE_INPUTS.get(op.type, ()))
        if op.type in ("If", "StatelessIf"):
            results = [_branch_results(branch, inputs[1:]) for branch in branches_of(op)]
            shapes = [any(each.shape for each in alternatives) for alternatives in zip(*results, strict=True)]
        else:
            follows_input = reads_varying and op.type not in _RESTORING
            shapes = [follows_input or is_told_shape or _is_unforeseeable(op)] * len(op.outputs)
        shapes = [varies and not y.shape.is_fully_defined() for varies, y in zip(shapes, op.outputs, strict=True)]
        value = reads_varying if op.type in _MEASURING else is_stateful(op) or any(each.value for each in inputs)
        known |= {y.ref(): _Variation(value or shape, shape) for y, shape in zip(op.outputs, shapes, strict=True)}
        if reads_varying or is_told_shape or any(shapes):
            varying.append(op)
    return varying, [known[y.ref()] for y in graph.outputs]


def _branch_results(branch: tf.Graph, inputs: Sequence[_Variation]) -> list[_Variation]:
    return _follow(branch, {x.ref(): each for x, each in zip(branch.inputs, inputs, strict=False)})[1]


def _is_unforeseeable(op: tf.Operation) -> bool:
    return op.type.startswith(("Segment", "SparseSegment")) or any(part in op.type for part in _UNFORESEEABLE)


def _inputs_first(graph: tf.Graph) -> list[tf.Operation]:
    """The order in which ops were made does not serve, since recomputation gives ops later ones to read."""
    ordered: dict[tf.Operation, None] = {}
    waiting = graph.get_operations()[::-1]
    while waiting:
        if missing := [x.op for x in waiting[-1].inputs if x.op not in ordered]:
            waiting += missing
        else:
            ordered[waiting.pop()] = None
    return list(ordered)


def _exclude(op: tf.Operation) -> None:
    set_attribute(op, "_XlaCompile", tf.compat.v1.AttrValue(b=False))
