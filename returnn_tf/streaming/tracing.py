"""Tell from the ops that some code has made whether it treats each frame by itself."""

from __future__ import annotations

from collections.abc import Iterable

import tensorflow as tf

from returnn_tf.tensor import Dim, Tensor

__all__ = ["op_across_frames"]

_ELEMENTWISE = {
    *("Abs", "Acos", "Add", "AddN", "AddV2", "Angle", "Asin", "Atan", "Atan2", "BiasAdd", "Cast", "Ceil"),
    *("CheckNumerics", "ClipByValue", "Complex", "ComplexAbs", "Conj", "Cos", "Cosh", "DivNoNan", "Elu", "Equal"),
    *("EnsureShape", "Erf", "Erfc", "Exp", "Expm1", "Floor", "FloorDiv", "FloorMod", "Greater", "GreaterEqual"),
    *("Identity", "IdentityN", "Imag", "IsFinite", "IsInf", "IsNan", "LeakyRelu", "Less", "LessEqual", "Log", "Log1p"),
    *("LogicalAnd", "LogicalNot", "LogicalOr", "Maximum", "Minimum", "Mul", "MulNoNan", "Neg", "NotEqual", "OnesLike"),
    *("Pow", "Real", "RealDiv", "Reciprocal", "Relu", "Relu6", "Round", "Rsqrt", "Select", "SelectV2", "Selu"),
    *("Sigmoid", "Sign", "Sin", "Sinh", "Softplus", "Softsign", "Sqrt", "Square", "SquaredDifference", "StopGradient"),
    *("Sub", "Tan", "Tanh", "ZerosLike"),
}
_ALONG_LAST_AXIS = "Softmax", "LogSoftmax"
_REDUCTIONS = "Sum", "Mean", "Max", "Min", "Prod"


class _Mixes(Exception):
    """The op may move values between frames."""


def op_across_frames(result: Tensor, inputs: Iterable[Tensor]) -> str | None:
    """The type of an op on the way from `inputs` to `result` that may mix frames. None if there is no such op."""
    axes: dict[str, int | None] = {}  # Time, counted from the last axis as broadcasting does.
    for given in inputs:
        x: Tensor | None = given
        while x:
            axes[x.raw.name] = _time_axis(x)
            x = x.activated and x.activated.input
    waiting = [result.raw]
    while waiting:
        tensor = waiting[-1]
        if tensor.name in axes:
            waiting.pop()
        elif missing := [x for x in tensor.op.inputs if x.name not in axes]:
            waiting += missing
        else:
            try:
                axes[tensor.name] = _axis_after(tensor.op, [axes[x.name] for x in tensor.op.inputs])
            except _Mixes:
                return tensor.op.type
    return None if axes[result.raw.name] in (None, _time_axis(result)) else "Transpose"


def _time_axis(x: Tensor) -> int | None:
    time: Dim | None = next((dim for dim in x.own_dims if dim.is_dynamic), None)
    return x.axis(time) - len(x.dims) if time else None


def _axis_after(op: tf.Operation, inputs: list[int | None]) -> int | None:
    found = {axis for axis in inputs if axis is not None}
    if op.type == "Placeholder" or len(found) > 1:
        raise _Mixes
    if not found:
        return None
    [axis], rank = found, op.inputs[0].shape.rank
    if op.type in _ELEMENTWISE or (op.type in _ALONG_LAST_AXIS and axis != -1):
        return axis
    if len(op.inputs) != 2 or rank is None or (given := tf.get_static_value(op.inputs[1])) is None:
        raise _Mixes
    if op.type == "Transpose":
        return given.tolist().index(rank + axis) - rank
    if op.type == "ExpandDims":
        return axis - (given.item() % (rank + 1) > rank + axis)
    if op.type in _REDUCTIONS and axis not in (reduced := given.ravel() % rank - rank):
        return axis if op.get_attr("keep_dims") else axis + int((reduced > axis).sum())
    raise _Mixes
