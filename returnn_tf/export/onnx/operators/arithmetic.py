"""Elementwise functions, reductions and the Fourier transform."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from returnn_tf.export.onnx.conversion import Complex, Translator, constant_of, rank_of, translates
from returnn_tf.export.onnx.graph import Value

_SAME_NAME = """Abs Acos Acosh Add Asin Asinh Atan Atanh Ceil Cos Cosh Div Elu Equal Erf Exp Floor Greater IsInf Less
    Log LogSoftmax Mul Neg Pow Reciprocal Relu Round Selu Sigmoid Sign Sin Sinh Softmax Softplus Softsign Sqrt Sub Tan
    Tanh"""
_OPERATORS = {name: name for name in _SAME_NAME.split()} | {
    "AddV2": "Add",
    "BiasAdd": "Add",
    "GreaterEqual": "GreaterOrEqual",
    "Inv": "Reciprocal",
    "IsNan": "IsNaN",
    "LessEqual": "LessOrEqual",
    "LogicalAnd": "And",
    "LogicalNot": "Not",
    "LogicalOr": "Or",
    "Maximum": "Max",
    "Minimum": "Min",
    "RealDiv": "Div",
    "Rint": "Round",
}
_FORMULAS: dict[str, Callable[..., Value]] = {
    "ClipByValue": lambda g, x, low, high: g.op("Min", g.op("Max", x, low), high),
    "DivNoNan": lambda g, x, y: g.where(g.op("Equal", y, 0), 0, g.op("Div", x, y)),
    "Erfc": lambda g, x: g.op("Sub", 1, g.op("Erf", x)),
    "Expm1": lambda g, x: _near_zero(g, x, 0.5, g.op("Sub", g.op("Exp", x), 1)),
    "IsFinite": lambda g, x: g.op("Less", g.op("Abs", x), np.inf),
    "Log1p": lambda g, x: _near_zero(g, x, -0.5, g.op("Log", g.op("Add", x, 1))),
    "MulNoNan": lambda g, x, y: g.where(g.op("Equal", y, 0), 0, g.op("Mul", x, y)),
    "NotEqual": lambda g, x, y: g.op("Not", g.op("Equal", x, y)),
    "Relu6": lambda g, x: g.op("Clip", x, 0, 6),
    "Rsqrt": lambda g, x: g.op("Reciprocal", g.op("Sqrt", x)),
    "SelectV2": lambda g, condition, x, y: g.where(condition, x, y),
    "Square": lambda g, x: g.op("Mul", x, x),
    "SquaredDifference": lambda g, x, y: g.op("Mul", *[g.op("Sub", x, y)] * 2),
}
_REDUCTIONS = {"Sum": "ReduceSum", "Mean": "ReduceMean", "Prod": "ReduceProd", "Max": "ReduceMax", "Min": "ReduceMin"}


def _near_zero(g: Translator, x: Value, factor: float, elsewhere: Value) -> Value:
    """The series x + factor * x ** 2 where adding 1 would lose the digits of `x`."""
    series = g.op("Mul", x, g.op("Add", g.op("Mul", x, factor), 1))
    return g.where(g.op("Less", g.op("Abs", x), 3e-3 if x.dtype == np.float32 else 1e-5), series, elsewhere)


@translates(*_OPERATORS)
def _operator(g: Translator, op: tf.Operation, *inputs: Value) -> Value:
    return g.op(_OPERATORS[op.type], *inputs)


@translates(*_FORMULAS)
def _formula(g: Translator, op: tf.Operation, *inputs: Value) -> Value:
    return _FORMULAS[op.type](g, *inputs)


@translates("AddN")
def _add_n(g: Translator, op: tf.Operation, total: Value, *others: Value) -> Value:
    for x in others:
        total = g.op("Add", total, x)
    return total


@translates("LeakyRelu")
def _leaky_relu(g: Translator, op: tf.Operation, x: Value) -> Value:
    return g.op("LeakyRelu", x, alpha=op.get_attr("alpha"))


@translates("Cast")
def _cast(g: Translator, op: tf.Operation, x: Value) -> Any:
    dtype = op.outputs[0].dtype
    y = g.cast(x, dtype.real_dtype.as_numpy_dtype)
    return Complex(y, g.op("Mul", y, 0)) if dtype.is_complex else y


@translates("FloorMod")
def _floor_mod(g: Translator, op: tf.Operation, x: Value, y: Value) -> Value:
    return g.op("Sub", x, g.op("Mul", _floor_div(g, op, x, y), y)) if x.dtype.kind == "f" else g.op("Mod", x, y)


@translates("FloorDiv")
def _floor_div(g: Translator, op: tf.Operation, x: Value, y: Value) -> Value:
    if x.dtype.kind == "f":
        return g.op("Floor", g.op("Div", x, y))
    return g.op("Div", g.op("Sub", x, g.op("Mod", x, y)), y)  # Div alone would round towards zero.


@translates("Select")
def _select(g: Translator, op: tf.Operation, condition: Value, x: Value, y: Value) -> Value:
    """Its condition may be a vector, which chooses rows."""
    if rank_of(op.inputs[0]) == 1 < rank_of(op.inputs[1]):
        condition = g.op("Unsqueeze", condition, list(range(1, rank_of(op.inputs[1]))))
    return g.where(condition, x, y)


@translates(*_REDUCTIONS, "Any", "All")
def _reduction(g: Translator, op: tf.Operation, x: Value, axes: Value) -> Value:
    operator = _REDUCTIONS.get(op.type, "ReduceSum")
    if x.dtype == bool:  # Count the exceptions, which is right for an empty axis too.
        x = g.cast(g.op("Not", x) if op.type == "All" else x, np.int32)
    y = g.op(operator, x, g.vector(axes), keepdims=int(op.get_attr("keep_dims")), noop_with_empty_axes=1)
    return y if op.type in _REDUCTIONS else g.op("Equal" if op.type == "All" else "Greater", y, 0)


@translates("ArgMax", "ArgMin")
def _arg_extreme(g: Translator, op: tf.Operation, x: Value, axis: Value) -> Value:
    x = x if x.dtype.kind == "f" else g.cast(x, np.int32 if x.dtype.itemsize <= 4 else np.float64)
    return g.cast(g.op(op.type, x, axis=constant_of(axis), keepdims=0), op.outputs[0].dtype.as_numpy_dtype)


@translates("Cumsum")
def _cumsum(g: Translator, op: tf.Operation, x: Value, axis: Value) -> Value:
    return g.op("CumSum", x, axis, **{name: int(op.get_attr(name)) for name in ("exclusive", "reverse")})


@translates("CumulativeLogsumexp")
def _cumulative_logsumexp(g: Translator, op: tf.Operation, x: Value, axis: Value) -> Value:
    """A scan in which each round adds the sums that lie twice as far back as in the round before."""
    along, like = constant_of(axis) % rank_of(op.inputs[0]), op.inputs[0]
    is_exclusive, is_reverse = op.get_attr("exclusive"), op.get_attr("reverse")

    def shifted(values: tf.Tensor, distance: Any) -> tf.Tensor:
        places = tf.range(tf.shape(values)[along]) + (distance if is_reverse else -distance)
        inside = tf.clip_by_value(places, 0, tf.shape(values)[along] - 1)
        is_inside = tf.reshape(tf.equal(places, inside), [-1] + [1] * (like.shape.rank - along - 1))
        return tf.where(is_inside, tf.gather(values, inside, axis=along), like.dtype.min)

    def one_round(distance: tf.Tensor, sums: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        earlier = shifted(sums, distance)
        total = tf.maximum(sums, earlier) + tf.math.log(1 + tf.exp(-tf.abs(sums - earlier)))
        return 2 * distance, tf.ensure_shape(total, like.shape)

    def scan(values: tf.Tensor) -> tf.Tensor:
        values = tf.maximum(shifted(values, 1) if is_exclusive else values, like.dtype.min)
        first = 1, tf.ensure_shape(values, like.shape)
        return tf.while_loop(lambda distance, _: distance < tf.shape(values)[along], one_round, first)[1]

    traced = tf.function(scan, autograph=False).get_concrete_function(tf.TensorSpec(like.shape, like.dtype))
    return g.inline(traced.graph, [x])[0]


@translates("TopKV2")
def _top_k(g: Translator, op: tf.Operation, x: Value, k: Value) -> list[Value]:
    values, indices = g.node("TopK", [x, g.vector(k)], [x.dtype, np.int64])
    return [values, g.cast(indices, op.outputs[1].dtype.as_numpy_dtype)]


@translates("LowerBound", "UpperBound")
def _search_sorted(g: Translator, op: tf.Operation, bounds: Value, x: Value) -> Value:
    pairs = g.op("Unsqueeze", bounds, [1]), g.op("Unsqueeze", x, [2])
    is_before = g.op("Less" if op.type == "LowerBound" else "LessOrEqual", *pairs)
    return g.op("ReduceSum", g.cast(is_before, op.outputs[0].dtype.as_numpy_dtype), [2], keepdims=0)


@translates("RFFT")
def _real_fft(g: Translator, op: tf.Operation, x: Value, length: Value) -> Complex:
    """As a product with the basis. For frames of speech that is faster than ONNX Runtime's DFT."""
    [size] = constant_of(length)
    basis = np.fft.rfft(np.eye(size))
    x = g.op("Slice", x, [0], [size], [-1]) if op.inputs[0].shape[-1] != size else x
    return Complex(*(g.op("MatMul", x, part.astype(x.dtype)) for part in (basis.real, basis.imag)))


@translates("Complex")
def _complex(g: Translator, op: tf.Operation, real: Value, imag: Value) -> Complex:
    return Complex(real, imag)


@translates("Real", "Imag")
def _part(g: Translator, op: tf.Operation, x: Complex) -> Value:
    return x.real if op.type == "Real" else x.imag


@translates("ComplexAbs")
def _magnitude(g: Translator, op: tf.Operation, x: Complex) -> Value:
    return g.op("Sqrt", g.op("Add", *(g.op("Mul", part, part) for part in x)))
