"""NumPy primitives: element-wise functions, reductions and products."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from returnn_tf.base import UserError
from returnn_tf.frontend.numpy_backend.arrays import elementwise, grouped, limits, made, masked, ungrouped, values
from returnn_tf.frontend.tensor import Tensor
from returnn_tf.tensor import Dim

__all__ = [
    "activation",
    "assert_",
    "cast",
    "combine",
    "compare",
    "cumsum",
    "dot",
    "reduce",
    "scaled_grad",
    "softmax_over_spatial",
    "switch",
]

_erf = np.vectorize(math.erf, otypes=[float])
# By their names in TensorFlow, where NumPy has none or another.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "stop_gradient": lambda x: x,
    "is_finite": np.isfinite,
    "is_inf": np.isinf,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "log_sigmoid": lambda x: -np.logaddexp(0, -x),
    "softplus": lambda x: np.logaddexp(0, x),
    "relu": lambda x: np.maximum(x, 0),
    "relu_square": lambda x: np.square(np.maximum(x, 0)),
    "identity": lambda x: x,
    "elu": lambda x: np.where(x > 0, x, np.expm1(x)),
    "selu": lambda x: 1.0507009873554805 * np.where(x > 0, x, 1.6732632423543772 * np.expm1(x)),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "gelu": lambda x: x * (1 + _erf(x / math.sqrt(2))) / 2,
    "sub": operator.sub,
    "mul": operator.mul,
    "truediv": operator.truediv,
    "floordiv": operator.floordiv,
    "pow": operator.pow,
    "squared_difference": lambda a, b: (a - b) ** 2,
}


def _apply(name: str, *operands: Tensor) -> Tensor:
    y = elementwise(_FUNCTIONS.get(name) or getattr(np, name), *operands)
    keeps_dtype = y.dtype != "bool" and "complex" not in operands[0].dtype
    return cast(y, dtype=operands[0].dtype) if keeps_dtype else y


def activation(x: Tensor, *, activation: str) -> Tensor:
    return _apply(activation, x)


def combine(a: Tensor, b: Tensor, *, kind: str) -> Tensor:
    return _apply(kind, a, b)


compare = combine


def cast(x: Tensor, *, dtype: str) -> Tensor:
    return made(values(x).astype(dtype, copy=False), x.dims)


def switch(*, condition: Tensor, true_from: Tensor, false_from: Tensor) -> Tensor:
    return elementwise(lambda a, b, chosen: np.where(chosen, a, b), true_from, false_from, condition)


def scaled_grad(x: Tensor, **options: Any) -> Tensor:
    return x.copy()


def assert_(x: Tensor, *, message: str) -> Tensor:
    if not values(masked(x, True, x.dims)).all():
        raise UserError(f"assertion failed: {message}")
    return made(True, [])


def reduce(x: Tensor, *, mode: str, axes: Sequence[Dim], use_time_mask: bool) -> Tensor:
    if mode == "mean":
        ones = made(np.ones_like(values(x)), x.dims)
        total, count = (reduce(each, mode="sum", axes=axes, use_time_mask=use_time_mask) for each in (x, ones))
        return elementwise(lambda total, count: total / np.maximum(count, 1), total, count)
    if mode in ("sum", "any", "all"):
        neutral = mode == "all"
    else:
        neutral = limits(x.dtype).max if mode.endswith("min") else limits(x.dtype).min
    x = masked(x, neutral, axes) if use_time_mask else x
    rest = x.remaining_dims(axes)
    array = grouped(x, *([dim] for dim in rest), axes)
    if mode.startswith("arg"):
        return made(getattr(array, mode)(-1), rest, "int32")
    if mode == "logsumexp":
        return made(np.logaddexp.reduce(array, -1), rest)
    return made(getattr(array, mode)(-1, **{"initial": neutral} if mode in ("min", "max") else {}), rest, x.dtype)


def softmax_over_spatial(x: Tensor, *, axis: Dim, log_space: bool, use_time_mask: bool) -> Tensor:
    x = masked(x, limits(x.dtype).min, [axis]) if use_time_mask else x
    position = x.dims.index(axis)
    shifted = values(x) - values(x).max(position, keepdims=True, initial=-np.inf)
    logs = shifted - np.log(np.exp(shifted).sum(position, keepdims=True))
    return made(logs if log_space else np.exp(logs), x.dims)


def cumsum(x: Tensor, *, axis: Dim) -> Tensor:
    return made(np.cumsum(values(x), x.dims.index(axis)), x.dims, x.dtype)


def dot(a: Tensor, b: Tensor, *, reduce: Sequence[Dim], use_mask: bool) -> Tensor:
    if use_mask:
        a, b = masked(a, 0, reduce), masked(b, 0, reduce)
    shared = [dim for dim in a.remaining_dims(reduce) if dim in b.dims]
    rows, columns = a.remaining_dims([*shared, *reduce]), b.remaining_dims([*shared, *reduce])
    product = grouped(a, shared, rows, reduce) @ grouped(b, shared, reduce, columns)
    return ungrouped(product, [*shared, *rows, *columns])
