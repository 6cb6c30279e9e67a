"""Weights in int8: how they are stored, and the product with them."""

from __future__ import annotations

import numpy as np

from returnn_tf.export.onnx.conversion import Translator
from returnn_tf.export.onnx.graph import Value

__all__ = ["matmul", "stored"]

_LARGE = 2**12  # Smaller matrices stay float32.
_ZERO = np.uint8(128)  # Both factors are unsigned: without VNNI, ONNX Runtime's product of mixed signs overflows.


def matmul(g: Translator, x: Value, weights: Value) -> Value:
    """`x @ weights`. With int8 weights, each row of `x` is rounded too, by a scale of its own.

    ONNX's DynamicQuantizeLinear has one scale for all rows, and so would make a sequence depend on its batch mates.
    """
    if (array := _to_round(g, weights)) is None or array.ndim != 2:
        return g.op("MatMul", x, weights)
    levels, scales = _rounded(array, axis=0)
    row_scales = g.op("Max", g.op("Div", g.op("ReduceMax", g.op("Abs", x), [-1]), 127), 1e-30)
    rows = g.op("QuantizeLinear", g.op("Div", x, row_scales), 1, _ZERO, dtype=np.uint8)
    sums = g.op("MatMulInteger", rows, (levels + 128).astype(np.uint8), _ZERO, _ZERO, dtype=np.int32)
    return g.op("Mul", g.op("Mul", g.cast(sums, np.float32), scales[0]), row_scales)


def stored(g: Translator, weights: Value) -> Value:
    """Weights for an operator that computes in float32. If they are stored in int8, loading the model widens them."""
    if (array := _to_round(g, weights)) is None:
        return weights
    levels, scales = _rounded(array, axis=-1)
    return g.op("Mul", g.op("Cast", g.constant(levels, np.int8), dtype=np.float32, to=1), scales)


def _to_round(g: Translator, x: Value) -> np.ndarray | None:
    if not g.has_int8_weights or x.array is None or x.dtype != np.float32:
        return None
    return x.array if x.array.ndim >= 2 and x.array.size >= _LARGE and min(x.array.shape[-2:]) >= 16 else None


def _rounded(array: np.ndarray, axis: int) -> tuple[np.ndarray, np.ndarray]:
    """Whole numbers from -127 to 127, and the scale of each vector along `axis`."""
    scales = np.maximum(np.abs(array).max(axis, keepdims=True) / 127, 1e-30).astype(np.float32)
    return np.rint(array / scales), scales
