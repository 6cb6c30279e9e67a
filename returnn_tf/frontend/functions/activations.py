"""Element-wise functions of one tensor, and softmax."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

import returnn_tf.frontend as rf
from returnn_tf.frontend.backend import primitive
from returnn_tf.frontend.functions.arithmetic import promoted
from returnn_tf.frontend.functions.dims import following
from returnn_tf.frontend.tensor import Tensor
from returnn_tf.tensor import Dim

__all__ = [
    "abs",
    "ceil",
    "cos",
    "elu",
    "exp",
    "expm1",
    "floor",
    "gating",
    "gelu",
    "identity",
    "is_finite",
    "is_infinite",
    "is_neg_infinite",
    "log",
    "log1p",
    "log_sigmoid",
    "log_softmax",
    "logical_not",
    "neg",
    "reciprocal",
    "relu",
    "relu_square",
    "round",
    "rsqrt",
    "safe_log",
    "scaled_gradient",
    "scaled_gradient_ext",
    "selu",
    "sigmoid",
    "silu",
    "sin",
    "softmax",
    "softplus",
    "sqrt",
    "square",
    "stop_gradient",
    "swish",
    "tanh",
]


def _unary(activation: str, a: Tensor, at_least: str = "float16") -> Tensor:
    """The `activation` of each value of `a`, which is first cast up to the kind of dtype `at_least`."""
    return primitive("activation", *promoted(a, at_least=at_least), activation=activation)


def exp(a: Tensor) -> Tensor:
    """e to the power of each value of `a`.

    Example:
        >>> print(rf.exp(rf.convert_to_tensor([0.0, 1.0])).raw_tensor.round(2))
        [1.   2.72]
    """
    return _unary("exp", a)


def expm1(a: Tensor) -> Tensor:
    """`exp(a) - 1`, accurate also near 0.

    Example:
        >>> print(rf.expm1(rf.convert_to_tensor([0.0, 1.0])).raw_tensor.round(2))
        [0.   1.72]
    """
    return _unary("expm1", a)


def log(a: Tensor) -> Tensor:
    """The natural logarithm of each value of `a`.

    Example:
        >>> print(rf.log(rf.convert_to_tensor([1.0, 2.0])).raw_tensor.round(2))
        [0.   0.69]
    """
    return _unary("log", a)


def log1p(a: Tensor) -> Tensor:
    """`log(1 + a)`, accurate also near 0.

    Example:
        >>> print(rf.log1p(rf.convert_to_tensor([0.0, 1.0])).raw_tensor.round(2))
        [0.   0.69]
    """
    return _unary("log1p", a)


def sqrt(a: Tensor) -> Tensor:
    """The square root of each value of `a`.

    Example:
        >>> rf.sqrt(rf.convert_to_tensor([4.0, 9.0])).raw_tensor.tolist()
        [2.0, 3.0]
    """
    return _unary("sqrt", a)


def rsqrt(a: Tensor) -> Tensor:
    """The reciprocal square root, `1 / sqrt(a)`.

    Example:
        >>> print(rf.rsqrt(rf.convert_to_tensor([4.0, 16.0])).raw_tensor.round(2))
        [0.5  0.25]
    """
    return _unary("rsqrt", a)


def sin(a: Tensor) -> Tensor:
    """The sine of each value of `a`, in radians.

    Example:
        >>> print(rf.sin(rf.convert_to_tensor([0.0, 1.0])).raw_tensor.round(2))
        [0.   0.84]
    """
    return _unary("sin", a)


def cos(a: Tensor) -> Tensor:
    """The cosine of each value of `a`, in radians.

    Example:
        >>> print(rf.cos(rf.convert_to_tensor([0.0, 1.0])).raw_tensor.round(2))
        [1.   0.54]
    """
    return _unary("cos", a)


def tanh(a: Tensor) -> Tensor:
    """The hyperbolic tangent of each value of `a`.

    Example:
        >>> print(rf.tanh(rf.convert_to_tensor([0.0, 1.0])).raw_tensor.round(2))
        [0.   0.76]
    """
    return _unary("tanh", a)


def sigmoid(a: Tensor) -> Tensor:
    """The logistic function, `1 / (1 + exp(-a))`.

    Example:
        >>> print(rf.sigmoid(rf.convert_to_tensor([0.0, 1.0])).raw_tensor.round(2))
        [0.5  0.73]
    """
    return _unary("sigmoid", a)


def log_sigmoid(a: Tensor) -> Tensor:
    """`log(sigmoid(a))`, without underflow.

    Example:
        >>> print(rf.log_sigmoid(rf.convert_to_tensor([0.0, -200.0])).raw_tensor.round(2))
        [  -0.69 -200.  ]
    """
    return _unary("log_sigmoid", a)


def ceil(a: Tensor) -> Tensor:
    """Each value of `a` rounded up, still as a float.

    Example:
        >>> rf.ceil(rf.convert_to_tensor([1.2, -1.2])).raw_tensor.tolist()
        [2.0, -1.0]
    """
    return _unary("ceil", a)


def floor(a: Tensor) -> Tensor:
    """Each value of `a` rounded down, still as a float.

    Example:
        >>> rf.floor(rf.convert_to_tensor([1.2, -1.2])).raw_tensor.tolist()
        [1.0, -2.0]
    """
    return _unary("floor", a)


def round(a: Tensor) -> Tensor:
    """Each value of `a` rounded to the nearest whole number, still as a float. Halves go to the even one.

    Example:
        >>> rf.round(rf.convert_to_tensor([1.7, 2.5])).raw_tensor.tolist()
        [2.0, 2.0]
    """
    return _unary("round", a)


def reciprocal(a: Tensor) -> Tensor:
    """`1 / a`, for each value.

    Example:
        >>> rf.reciprocal(rf.convert_to_tensor([2.0, 4.0])).raw_tensor.tolist()
        [0.5, 0.25]
    """
    return _unary("reciprocal", a)


def elu(a: Tensor) -> Tensor:
    """The exponential linear unit: `a` where that is positive, and `exp(a) - 1` elsewhere.

    Example:
        >>> print(rf.elu(rf.convert_to_tensor([-1.0, 2.0])).raw_tensor.round(2))
        [-0.63  2.  ]
    """
    return _unary("elu", a)


def selu(a: Tensor) -> Tensor:
    """The scaled exponential linear unit: `1.0507 * a` where `a` is positive, and `1.7581 * (exp(a) - 1)` elsewhere.

    Example:
        >>> print(rf.selu(rf.convert_to_tensor([-1.0, 2.0])).raw_tensor.round(2))
        [-1.11  2.1 ]
    """
    return _unary("selu", a)


def silu(a: Tensor) -> Tensor:
    """The sigmoid linear unit, `a * sigmoid(a)`, which is also called swish.

    Example:
        >>> print(rf.silu(rf.convert_to_tensor([-1.0, 1.0])).raw_tensor.round(2))
        [-0.27  0.73]
    """
    return _unary("silu", a)


swish = silu


def gelu(a: Tensor) -> Tensor:
    """The Gaussian error linear unit: `a` times the standard normal distribution function at `a`.

    Example:
        >>> print(rf.gelu(rf.convert_to_tensor([-1.0, 1.0])).raw_tensor.round(2))
        [-0.16  0.84]
    """
    return _unary("gelu", a)


def softplus(a: Tensor) -> Tensor:
    """`log(1 + exp(a))`, a smooth `relu`.

    Example:
        >>> print(rf.softplus(rf.convert_to_tensor([0.0, 1.0])).raw_tensor.round(2))
        [0.69 1.31]
    """
    return _unary("softplus", a)


def is_finite(a: Tensor) -> Tensor:
    """True where `a` is neither infinite nor NaN.

    Example:
        >>> rf.is_finite(rf.convert_to_tensor([1.0, np.inf, np.nan])).raw_tensor.tolist()
        [True, False, False]
    """
    return _unary("is_finite", a)


def is_infinite(a: Tensor) -> Tensor:
    """True where `a` is infinite, with either sign.

    Example:
        >>> rf.is_infinite(rf.convert_to_tensor([1.0, -np.inf, np.nan])).raw_tensor.tolist()
        [False, True, False]
    """
    return _unary("is_inf", a)


def abs(a: Tensor) -> Tensor:
    """The absolute value of `a`; of a complex number, its magnitude.

    Example:
        >>> rf.abs(rf.convert_to_tensor([-2, 3])).raw_tensor.tolist()
        [2, 3]
    """
    return _unary("abs", a, at_least="int8")


def neg(a: Tensor) -> Tensor:
    """`-a`, for each value.

    Example:
        >>> rf.neg(rf.convert_to_tensor([-2, 3])).raw_tensor.tolist()
        [2, -3]
    """
    return _unary("negative", a, at_least="int8")


def square(a: Tensor) -> Tensor:
    """`a * a`, for each value.

    Example:
        >>> rf.square(rf.convert_to_tensor([-2, 3])).raw_tensor.tolist()
        [4, 9]
    """
    return _unary("square", a, at_least="int8")


def relu(a: Tensor) -> Tensor:
    """The rectified linear unit, `max(a, 0)`.

    Example:
        >>> rf.relu(rf.convert_to_tensor([-2.0, 3.0])).raw_tensor.tolist()
        [0.0, 3.0]
    """
    return _unary("relu", a, at_least="int8")


def logical_not(a: Tensor) -> Tensor:
    """True where the bool tensor `a` is false. The same as `~a`.

    Example:
        >>> rf.logical_not(rf.convert_to_tensor([True, False])).raw_tensor.tolist()
        [False, True]
    """
    return _unary("logical_not", a, at_least="bool")


def stop_gradient(source: Tensor) -> Tensor:
    """The values of `source`, through which no gradient flows back.

    Example:
        >>> rf.stop_gradient(rf.convert_to_tensor([1.0, 2.0])).raw_tensor.tolist()
        [1.0, 2.0]
    """
    return _unary("stop_gradient", source, at_least="bool")


def identity(x: Tensor) -> Tensor:
    """`x` itself, for where a module asks for an activation and none is wanted.

    Example:
        >>> rf.identity(rf.convert_to_tensor([1, 2])).raw_tensor.tolist()
        [1, 2]
    """
    return x


def is_neg_infinite(a: Tensor) -> Tensor:
    """True where `a` is minus infinity.

    Example:
        >>> rf.is_neg_infinite(rf.convert_to_tensor([-np.inf, np.inf])).raw_tensor.tolist()
        [True, False]
    """
    return a == -math.inf


def relu_square(x: Tensor) -> Tensor:
    """The squared rectifier, `max(x, 0) ** 2`.

    Example:
        >>> rf.relu_square(rf.convert_to_tensor([-2.0, 3.0])).raw_tensor.tolist()
        [0.0, 9.0]
    """
    return _unary("relu_square", x, at_least="int8")


def safe_log(a: Tensor, *, eps: float | None = None) -> Tensor:
    """`log(max(a, eps))`, which stays finite at 0. `eps` is by default the dtype's smallest normal number.

    Example:
        >>> print(rf.safe_log(rf.convert_to_tensor([0.0, 1.0]), eps=0.01).raw_tensor.round(2))
        [-4.61  0.  ]
    """
    return log(rf.maximum(a, float(np.finfo(a.dtype).tiny) if eps is None else eps))


def softmax(a: Tensor, *, axis: Dim, use_mask: bool = True) -> Tensor:
    """Probabilities that sum to 1 over `axis`: `exp(a)`, divided by its sum.

    Args:
        a: The logits.
        axis: The dim to normalise over, static or dynamic.
        use_mask: Give the padding of `axis` the probability 0. If false, it counts like real frames.

    Example:
        >>> classes = rf.Dim(2, name="classes")
        >>> logits = rf.convert_to_tensor([0.0, 1.0], dims=[classes])
        >>> print(rf.softmax(logits, axis=classes).raw_tensor.round(2))
        [0.27 0.73]
    """
    return primitive("softmax_over_spatial", a, axis=a.find_dim(axis), log_space=False, use_time_mask=use_mask)


def log_softmax(a: Tensor, *, axis: Dim, use_mask: bool = True) -> Tensor:
    """The logarithm of `softmax`, without underflow. It takes the arguments of `softmax`.

    Example:
        >>> classes = rf.Dim(2, name="classes")
        >>> logits = rf.convert_to_tensor([0.0, 1.0], dims=[classes])
        >>> print(rf.log_softmax(logits, axis=classes).raw_tensor.round(2))
        [-1.31 -0.31]
    """
    return primitive("softmax_over_spatial", a, axis=a.find_dim(axis), log_space=True, use_time_mask=use_mask)


def gating(
    x: Tensor,
    *,
    axis: Dim | None = None,
    gate_func: Callable[[Tensor], Tensor] = sigmoid,
    act_func: Callable[[Tensor], Tensor] = identity,
    out_dim: Dim | None = None,
) -> tuple[Tensor, Dim]:
    """A gated linear unit (GLU): `act_func` of the first half of `axis`, times `gate_func` of the second.

    Args:
        x: The input.
        axis: The dim to halve; by default the feature dim.
        gate_func: The activation of the gates.
        act_func: The activation of the values.
        out_dim: The dim of a half, if it exists already.

    Returns:
        The result, and its dim of half the size.

    Example:
        >>> y, half = rf.gating(rf.convert_to_tensor([4.0, 6.0, 0.0, 0.0]))
        >>> y.raw_tensor.tolist()
        [2.0, 3.0]
    """
    whole = axis or x.feature_dim
    half = out_dim or whole.div_left(2)
    names = [next((name for name, each in _GATING.items() if each is func), None) for func in (act_func, gate_func)]
    if all(names) and rf.is_float_dtype(x.dtype) and half.size and whole.size == 2 * half.size and half not in x.dims:
        y = primitive("gating", x, activation=names[0], gate_activation=names[1], axis=x.find_dim(whole), new_dim=half)
        return following(y, x, whole, half), half
    values, gates = rf.split(x, axis=whole, out_dims=[half, half])
    return act_func(values) * gate_func(gates), half


_GATING = {each.__name__: each for each in (identity, relu, relu_square, sigmoid, tanh, silu, gelu)}
"""The functions with which `gating` is one primitive."""


def scaled_gradient(source: Tensor, scale: Tensor | float) -> Tensor:
    """The values of `source`, with the gradient multiplied by `scale`. A scale of -1 is gradient reversal.

    Example:
        >>> rf.scaled_gradient(rf.convert_to_tensor([1.0, 2.0]), -1.0).raw_tensor.tolist()
        [1.0, 2.0]
    """
    return scaled_gradient_ext(source, scale=scale)


def scaled_gradient_ext(
    source: Tensor,
    *,
    scale: Tensor | float,
    shift: Tensor | float | None = None,
    scale_shift_by_sum_over_axis: Dim | None = None,
) -> Tensor:
    """The values of `source`, whose gradient `g` becomes `g * scale + shift`.

    Args:
        source: The input.
        scale: The factor of the gradient.
        shift: What is added to the gradient.
        scale_shift_by_sum_over_axis: If given, `shift` is first multiplied by the sum of `|g|` over this dim.

    Example:
        >>> rf.scaled_gradient_ext(rf.convert_to_tensor([1.0, 2.0]), scale=0.5, shift=0.1).raw_tensor.tolist()
        [1.0, 2.0]
    """
    axis = scale_shift_by_sum_over_axis
    return primitive("scaled_grad", source, scale=scale, shift=shift, scale_shift_by_sum_over_axis=axis)
