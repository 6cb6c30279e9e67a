"""An ONNX graph under construction. It shares equal nodes, and leaves out those that no output needs."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import xxhash
from onnx import helper, numpy_helper

__all__ = ["OnnxGraph", "Port", "Shape", "Value"]

Shape = Sequence[int | str | None] | None

_BASE_OPSET = 18
_LATER_OPSETS = {"Attention": 23, "RMSNormalization": 23}
_GIVE_BOOL = {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "IsNaN", "IsInf"}
_GIVE_INT64 = {"Shape", "Size", "ArgMax", "ArgMin", "NonZero", "SequenceLength"}


@dataclasses.dataclass(eq=False)
class Value:
    """A tensor, or a sequence of tensors, in an ONNX graph.

    Attributes:
        name: Its name, which is unique in the whole model.
        dtype: The type of its elements.
        array: Its content, if it is a constant.
        items: The scalars of a short vector, such as a shape, if they are known one by one.
        is_sequence: Whether it is a list of tensors.
    """

    name: str
    dtype: np.dtype
    array: np.ndarray | None = None
    items: list[Value] | None = None
    is_sequence: bool = False


Port = tuple[Value, Shape]
"""An input or an output of a graph, with what is known of its shape."""


@dataclasses.dataclass(eq=False)
class _Node:
    type: str
    inputs: list[Value | None]
    outputs: list[Value]
    attributes: dict[str, Any]

    def reads(self) -> Iterator[Value]:
        yield from filter(None, self.inputs)
        for graph in self.attributes.values():
            if isinstance(graph, OnnxGraph):
                yield from (value for node in graph.needed_nodes() for value in node.reads())


class OnnxGraph:
    """The main graph of a model or, with a `parent`, the body of a loop or a branch, which sees the parent's values."""

    def __init__(self, parent: OnnxGraph | None = None) -> None:
        self.inputs: list[Port] = []
        self.outputs: list[Port] = []
        self._numbers: Iterator[int] = parent._numbers if parent else itertools.count()
        self._constants: dict[Any, Value] = parent._constants if parent else {}
        self._known: dict[Any, list[Value]] = dict(parent._known) if parent else {}
        self._nodes: list[_Node] = []

    def add_input(self, dtype: Any, shape: Shape, name: str | None = None, is_sequence: bool = False) -> Value:
        value = Value(name or self._new_name("input"), np.dtype(dtype), is_sequence=is_sequence)
        self.inputs.append((value, shape))
        return value

    def add_output(self, x: Value, shape: Shape, name: str | None = None) -> None:
        value = Value(name or self._new_name("output"), x.dtype, is_sequence=x.is_sequence)
        self._nodes.append(_Node("Identity", [x], [value], {}))
        self.outputs.append((value, shape))

    def constant(self, content: Any, dtype: Any = None) -> Value:
        array = np.asarray(content, dtype, order="C")
        key = array.dtype, array.shape, xxhash.xxh3_128_digest(array.reshape(-1).view(np.uint8).data)
        if key not in self._constants:
            self._constants[key] = Value(self._new_name("constant"), array.dtype, array)
        return self._constants[key]

    def op(self, op_type: str, *inputs: Any, dtype: Any = None, **attributes: Any) -> Value:
        """The one result of an operator.

        Among the `inputs`, a Python number takes the type of the other operands, a list is a constant of int64, and
        None leaves an optional input out.
        """
        operands = [x for x in inputs[op_type == "Where" :] if isinstance(x, Value)]
        like = operands[0].dtype if operands else dtype
        dtype = bool if op_type in _GIVE_BOOL else np.int64 if op_type in _GIVE_INT64 else dtype or like
        values = [self._as_value(x, like) for x in inputs]
        return self.node(op_type, values, [dtype], **attributes)[0]

    def node(self, op_type: str, inputs: Sequence[Any], dtypes: Iterable[Any], **attributes: Any) -> list[Value]:
        """The results of an operator, one of each of the `dtypes`."""
        values, types = [self._as_value(x, None) for x in inputs], list(map(np.dtype, dtypes))
        options = tuple((name, tuple(x) if isinstance(x, list) else x) for name, x in attributes.items())
        key = op_type, tuple(x and x.name for x in values), options, len(types)
        if key not in self._known:
            self._known[key] = [Value(self._new_name(op_type), dtype) for dtype in types]
            self._nodes.append(_Node(op_type, values, self._known[key], attributes))
        return self._known[key]

    def cast(self, x: Value, dtype: Any) -> Value:
        if x.dtype == dtype:
            return x
        if x.array is not None:
            return self.constant(x.array.astype(dtype))
        return self.op("Cast", x, dtype=dtype, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def int64(self, x: Value) -> Value:
        """`x` in the type that ONNX takes for shapes and indices."""
        return self.cast(x, np.int64)

    def item(self, vector: Value, index: int) -> Value:
        if vector.array is not None:
            return self.constant(vector.array[index])
        return vector.items[index] if vector.items else self.op("Gather", vector, np.int64(index))

    def vector(self, *parts: Value | int) -> Value:
        """The scalars and vectors in `parts`, joined to one vector of int64."""
        values = [self.int64(x) if isinstance(x, Value) else self.constant(x, np.int64) for x in parts]
        if all(x.array is not None for x in values):
            return self.constant([n for x in values for n in np.ravel(x.array)], np.int64)  # type: ignore[arg-type]
        return self.op("Concat", *(self.reshape(x, [-1]) for x in values), axis=0)

    def size(self, x: Value, axis: int) -> Value:
        """That of one axis, as a scalar of int64."""
        return self.item(self.op("Shape", x), axis)

    def reshape(self, x: Value, shape: Value | list[int]) -> Value:
        if x.array is not None and isinstance(shape, list):
            return self.constant(x.array.reshape(shape))
        return self.op("Reshape", x, shape, allowzero=1)

    def transpose(self, x: Value, order: Iterable[int]) -> Value:
        order = list(map(int, order))
        if order == sorted(order):
            return x
        return self.op("Transpose", x, perm=order) if x.array is None else self.constant(x.array.transpose(order))

    def where(self, condition: Value, a: Any, b: Any) -> Value:
        if isinstance(a, Value) and a.dtype == bool:  # ONNX Runtime has no kernel for that.
            return self.op("Or", self.op("And", condition, a), self.op("And", self.op("Not", condition), b))
        return self.op("Where", condition, a, b)

    def needed_nodes(self) -> list[_Node]:
        needed, nodes = {value.name for value, _ in self.outputs}, []
        for node in reversed(self._nodes):
            if any(value.name in needed for value in node.outputs):
                nodes.append(node)
                needed.update(value.name for value in node.reads())
        return nodes[::-1]

    def as_model(self, name: str, metadata: Mapping[str, str]) -> onnx.ModelProto:
        """The model of this main graph, for the oldest opset that has all its operators."""
        types: set[str] = set()
        graph = self._as_proto(name, types)
        opsets = [helper.make_opsetid("", max(_LATER_OPSETS.get(each, _BASE_OPSET) for each in types))]
        version = helper.find_min_ir_version_for(opsets)
        model = helper.make_model(graph, opset_imports=opsets, ir_version=version, producer_name="returnn_tf")
        read = {value.name: value for node in self.needed_nodes() for value in node.reads()}
        for value in read.values():
            if value.array is not None:
                model.graph.initializer.append(numpy_helper.from_array(value.array, value.name))
        helper.set_model_props(model, dict(metadata))
        return model

    def _as_proto(self, name: str, types: set[str]) -> onnx.GraphProto:
        protos = []
        for node in self.needed_nodes():
            types.add(node.type)
            own_name = node.outputs[0].name
            attributes = {
                key: x._as_proto(f"{own_name}/{key}", types) if isinstance(x, OnnxGraph) else x
                for key, x in node.attributes.items()
            }
            inputs, outputs = ([x.name if x else "" for x in values] for values in (node.inputs, node.outputs))
            attributes["name"] = f"{attributes['name']} ({own_name})" if "name" in attributes else own_name
            protos.append(helper.make_node(node.type, inputs, outputs, **attributes))
        return helper.make_graph(protos, name, [*map(_described, self.inputs)], [*map(_described, self.outputs)])

    def _as_value(self, x: Any, like: Any) -> Value | None:
        if x is None or isinstance(x, Value):
            return x
        return self.constant(x, np.int64 if isinstance(x, list) else getattr(x, "dtype", like))

    def _new_name(self, kind: str) -> str:
        return f"{kind}:{next(self._numbers)}"


def _described(port: Port) -> onnx.ValueInfoProto:
    value, shape = port
    element_type = helper.np_dtype_to_tensor_dtype(value.dtype)
    if value.is_sequence:
        return helper.make_tensor_sequence_value_info(value.name, element_type, None)
    return helper.make_tensor_value_info(value.name, element_type, shape)
