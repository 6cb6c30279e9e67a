"""Translate a traced TensorFlow function to an ONNX graph, op by op.

What depends on parameters alone is computed here, so the graph holds each matrix in the layout that its reader wants.
An op without a translation gives a `Refusal`, which passes through the ops after it. So it only counts if an output
needs it.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from returnn_tf.base.errors import Unavailable
from returnn_tf.export.onnx.graph import OnnxGraph, Shape, Value
from returnn_tf.export.portability import layer_of
from returnn_tf.tensor.tf_internals import is_stateful, op_runner

__all__ = [
    "TRANSLATIONS",
    "Complex",
    "Inexpressible",
    "Refusal",
    "Translator",
    "constant_of",
    "rank_of",
    "shape_of",
    "translates",
]

Translation = Callable[..., Any]
"""`(translator, op, *inputs)` gives the op's result, or a list of them."""

TRANSLATIONS: dict[str, Translation] = {}
"""By the type of the TensorFlow op. The package `operators` fills it."""

_TAKE_ANY_INPUT = {"PartitionedCall", "StatefulPartitionedCall", "While", "StatelessWhile", "If", "StatelessIf"}
_ONLY_MOVE_VALUES = {"Identity", "EnsureShape", "Reshape", "Transpose", "ExpandDims", "Squeeze", "StridedSlice"}
_ONLY_MOVE_VALUES |= {"Slice", "GatherV2", "SelectV2", "ConcatV2", "Pad", "ZerosLike"}
_TAKE_COMPLEX = {"ComplexAbs", "Real", "Imag", "Shape"}
_TYPES = {tf.float32, tf.float64, tf.float16, tf.int32, tf.int64, tf.int16, tf.int8, tf.uint8, tf.bool}
_OPAQUE_TYPES = {tf.variant, tf.resource, tf.complex64, tf.complex128}
_SMALL = 2**16  # A constant that is larger than this, and than what it is made of, is computed at run time.


class Inexpressible(Exception):
    """A translation raises this for a case of its op that it does not have. The message completes "the op X ..."."""


@dataclasses.dataclass(frozen=True)
class Refusal:
    """Stands for a result that ONNX cannot compute."""

    cause: str
    where: str | None

    def as_error(self) -> Unavailable:
        return Unavailable(f"ONNX cannot express {self.cause}.", "A SavedModel can hold it.", self.where)


class Complex(NamedTuple):
    """ONNX Runtime has no complex numbers."""

    real: Value
    imag: Value


def translates(*op_types: str) -> Callable[[Translation], Translation]:
    def register(function: Translation) -> Translation:
        TRANSLATIONS.update(dict.fromkeys(op_types, function))
        return function

    return register


class Translator(OnnxGraph):
    """An ONNX graph that takes in TensorFlow graphs. With `int8`, it stores large matrices in that type."""

    def __init__(self, parent: Translator | None = None, int8: bool = False) -> None:
        super().__init__(parent)
        self.has_int8_weights: bool = parent.has_int8_weights if parent else int8

    def inline(self, graph: Any, inputs: Sequence[Any], outputs: Iterable[tf.Tensor] | None = None) -> list[Any]:
        """The `outputs`, by default all, of a function's `graph` on `inputs`, which include what it has captured."""
        wanted = list(graph.outputs if outputs is None else outputs)
        results = {tensor.op: [value] for tensor, value in zip(graph.inputs, inputs, strict=True)}
        stack = [tensor.op for tensor in wanted]
        while stack:
            if (op := stack[-1]) in results:
                stack.pop()
            elif missing := [tensor.op for tensor in op.inputs if tensor.op not in results]:
                stack += reversed(missing)
            else:
                results[op] = self._results(op, [results[x.op][x.value_index] for x in op.inputs])
        return [results[tensor.op][tensor.value_index] for tensor in wanted]

    def from_tensor(self, tensor: Any) -> Any:
        """What stands for an eager tensor or an array. The handle of a variable stays as it is, until it is read."""
        dtype = tf.as_dtype(tensor.dtype)
        if dtype == tf.resource:
            return tensor
        if dtype.is_complex:
            return Complex(self.constant(np.real(tensor)), self.constant(np.imag(tensor)))
        return self.constant(np.asarray(tensor)) if dtype in _TYPES else Refusal(f"values of {dtype.name}", None)

    def _results(self, op: tf.Operation, inputs: list[Any]) -> list[Any]:
        try:
            results = self._translated(op, inputs)
        except Inexpressible as error:
            results = Refusal(f"the op {op.type} {error}".strip(), None)
        results = results if isinstance(results, list) else [results] * len(op.outputs)
        return [Refusal(x.cause, layer_of(op)) if isinstance(x, Refusal) and not x.where else x for x in results]

    def _translated(self, op: tf.Operation, inputs: list[Any]) -> Any:
        if op.type in _TAKE_ANY_INPUT:
            return TRANSLATIONS[op.type](self, op, *inputs)
        if refusal := next((x for x in inputs if isinstance(x, Refusal)), None):
            return refusal
        if op.type == "Const":
            return self.from_tensor(tf.make_ndarray(op.get_attr("value")))
        if other := next((x.dtype for x in op.outputs if x.dtype not in _TYPES | _OPAQUE_TYPES), None):
            raise Inexpressible(f"with values of {other.name}")
        if folded := self._folded(op, inputs):
            return folded
        if op.type not in TRANSLATIONS:
            raise Inexpressible
        if any(isinstance(x, Complex) for x in inputs) and op.type not in _TAKE_COMPLEX:
            if op.type not in _ONLY_MOVE_VALUES:
                raise Inexpressible("on complex numbers")
            parts = ([x[part] if isinstance(x, Complex) else x for x in inputs] for part in range(2))
            return Complex(*(TRANSLATIONS[op.type](self, op, *each) for each in parts))
        return TRANSLATIONS[op.type](self, op, *inputs)

    def _folded(self, op: tf.Operation, inputs: list[Any]) -> list[Any] | None:
        """The results of an op on constants."""
        if not inputs or not all(isinstance(x, Value) and x.array is not None for x in inputs):
            return None
        if op.type == "Identity" or is_stateful(op) or any(x.dtype in (tf.variant, tf.resource) for x in op.outputs):
            return None
        if not (run := op_runner(op)):
            return None
        try:
            results = run([tf.convert_to_tensor(x.array) for x in inputs])
        except tf.errors.OpError:  # It may lie in a branch that never runs.
            return None
        is_larger = sum(x.shape.num_elements() for x in results) > max(sum(x.array.size for x in inputs), _SMALL)
        return None if is_larger and op.type in ("Fill", "Tile", "BroadcastTo") else [*map(self.from_tensor, results)]


def constant_of(x: Value) -> Any:
    """An input, such as an axis, that ONNX takes as an attribute: as a Python number or a list."""
    if x.array is None:
        raise Inexpressible("with an argument that is known only at run time")
    return x.array.tolist()


def rank_of(tensor: tf.Tensor) -> int:
    if tensor.shape.rank is None:
        raise Inexpressible("on a tensor with an unknown number of axes")
    return tensor.shape.rank


def shape_of(tensor: tf.Tensor | tf.TensorSpec) -> Shape:
    return None if tensor.shape.rank is None else tensor.shape.as_list()
