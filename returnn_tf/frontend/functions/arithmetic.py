"""Element-wise functions of several tensors, which broadcast by dim."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

import returnn_tf.frontend as rf
from returnn_tf.base.errors import UserError, unknown
from returnn_tf.frontend.backend import primitive
from returnn_tf.frontend.settings import current_settings
from returnn_tf.frontend.tensor import Tensor
from returnn_tf.tensor import Dim

__all__ = [
    "add",
    "ceil_divide",
    "clip_by_value",
    "combine",
    "combine_bc",
    "compare",
    "compare_bc",
    "equal",
    "floor_divide",
    "greater",
    "greater_equal",
    "lerp",
    "less",
    "less_equal",
    "log_add_exp",
    "logical_and",
    "logical_or",
    "maximum",
    "minimum",
    "mod",
    "mul",
    "not_equal",
    "opt_logical_and",
    "opt_logical_or",
    "pow",
    "squared_difference",
    "sub",
    "true_divide",
    "where",
]


Operand = Tensor | float

_LOGIC = {"and": "logical_and", "or": "logical_or"}
_KINDS = {"+": "add", "-": "sub", "*": "mul", "/": "truediv", "//": "floordiv", "%": "mod", "**": "pow", **_LOGIC}
_KINDS |= {"max": "maximum", "min": "minimum"}
_KINDS |= {name: name for name in [*_KINDS.values(), "squared_difference"]}
_COMPARISONS = {"==": "equal", "!=": "not_equal", "<": "less", "<=": "less_equal", ">": "greater"}
_COMPARISONS |= {">=": "greater_equal"}
_COMPARISONS |= {name: name for name in _COMPARISONS.values()}


def promoted(*operands: Operand, at_least: str = "bool") -> list[Tensor]:
    """All as tensors of one dtype: of the highest kind (bool, int, float) among them, as wide as the tensors of it."""

    def rank(x: Tensor) -> int:
        return "bifc".index(np.dtype(x.dtype).kind.replace("u", "i"))

    tensors = [rf.convert_to_tensor(x) for x in operands]
    if at_least == "bool" and all(x.dtype == tensors[0].dtype for x in tensors):
        return tensors
    candidates = [*tensors, Tensor("floor", (), at_least)]
    top = [x for x in candidates if rank(x) == max(map(rank, candidates))]
    deciding = [x for x in top if any(x is given for given in operands)]
    default = {1: "int32", 2: rf.get_default_float_dtype()}.get(rank(top[0]), top[0].dtype)
    dtype = np.result_type(*(x.dtype for x in deciding)).name if deciding else default
    return [rf.cast(x, dtype) if isinstance(x, Tensor) else rf.convert_to_tensor(x, dtype=dtype) for x in operands]


def _check_broadcast(operands: Sequence[Tensor], allowed: bool | None) -> None:
    """A dim that two operands should share but do not would silently multiply the size of the result."""
    if not allowed and len({dim for x in operands for dim in x.dims}) > max(len(x.dims) for x in operands):
        if allowed is None and current_settings().backend == "torch":  # There, operators broadcast all operands.
            return
        hint = "If that is meant, pass allow_broadcast_all_sources=True, or use rf.combine_bc or rf.compare_bc."
        raise UserError(f"none of {' and '.join(map(str, operands))} has all the dims of the result.", hint)


def _with_common_labels(result: Tensor, *operands: Tensor) -> Tensor:
    labels = {x.sparse_dim for x in operands if x.sparse_dim}
    result.sparse_dim = labels.pop() if len(labels) == 1 and "int" in result.dtype else None
    return result


def _ordered(x: Tensor, dim_order: Sequence[Dim] | None) -> Tensor:
    if not dim_order:
        return x
    return x.copy_transpose(list(dict.fromkeys([*(dim for dim in dim_order if dim in x.dims), *x.dims])))


def combine(
    a: Operand,
    kind: str,
    b: Operand,
    *,
    allow_broadcast_all_sources: bool | None = None,
    dim_order: Sequence[Dim] | None = None,
) -> Tensor:
    """`a <kind> b` for each value. The operands broadcast by dim, and are promoted to one dtype.

    Args:
        a: A tensor or a number.
        kind: "+", "-", "*", "/", "//", "%", "**", "and", "or", "max", "min" or "squared_difference"; or a name such as
            "add", "truediv" or "maximum".
        b: A tensor or a number.
        allow_broadcast_all_sources: Allow that neither operand has all dims of the result. By default that is an error,
            because it mostly means that two dims were meant to be one.
        dim_order: The result's axes are in this order. Those that it does not list come last.

    Example:
        >>> rf.combine(rf.convert_to_tensor([1, 2]), "*", 3).raw_tensor.tolist()
        [3, 6]
    """
    if kind not in _KINDS:
        raise unknown("kind", kind, _KINDS)
    kind = _KINDS[kind]
    is_logic = kind in _LOGIC.values()
    operands = promoted(a, b, at_least="float16" if kind == "truediv" else "bool")
    if operands[0].dtype == "bool" and not is_logic:
        operands = promoted(a, b, at_least="int8")
    if is_logic and operands[0].dtype != "bool":
        raise UserError(f"{kind} needs bool values, not {a} and {b}.")
    _check_broadcast(operands, allow_broadcast_all_sources)
    return _ordered(_with_common_labels(primitive("combine", *operands, kind=kind), *operands), dim_order)


def compare(
    a: Operand,
    kind: str,
    b: Operand,
    *,
    allow_broadcast_all_sources: bool | None = None,
    dim_order: Sequence[Dim] | None = None,
) -> Tensor:
    """`a <kind> b` for each value, as a bool tensor.

    `kind` is "==", "!=", "<", "<=", ">" or ">=", or a name such as "less_equal". The other arguments are those of
    `combine`.

    Example:
        >>> rf.compare(rf.convert_to_tensor([1, 2]), ">", 1).raw_tensor.tolist()
        [False, True]
    """
    if kind not in _COMPARISONS:
        raise unknown("kind", kind, _COMPARISONS)
    operands = promoted(a, b)
    _check_broadcast(operands, allow_broadcast_all_sources)
    return _ordered(_with_common_labels(primitive("compare", *operands, kind=_COMPARISONS[kind])), dim_order)


def combine_bc(a: Operand, kind: str, b: Operand, *, dim_order: Sequence[Dim] | None = None) -> Tensor:
    """`combine(a, kind, b)` where each operand may have dims that the other lacks, as in an outer product.

    `dim_order` is the order of the result's dims.

    Example:
        >>> rows, columns = rf.convert_to_tensor([1, 2]), rf.convert_to_tensor([10, 20])
        >>> rf.combine_bc(rows, "+", columns).raw_tensor.tolist()
        [[11, 21], [12, 22]]
    """
    return combine(a, kind, b, allow_broadcast_all_sources=True, dim_order=dim_order)


def compare_bc(a: Operand, kind: str, b: Operand, *, dim_order: Sequence[Dim] | None = None) -> Tensor:
    """`compare(a, kind, b)` where each operand may have dims that the other lacks.

    `dim_order` is the order of the result's dims.

    Example:
        >>> queries, keys = rf.convert_to_tensor([0, 1]), rf.convert_to_tensor([0, 1])
        >>> rf.compare_bc(queries, ">=", keys).raw_tensor.tolist()
        [[True, False], [True, True]]
    """
    return compare(a, kind, b, allow_broadcast_all_sources=True, dim_order=dim_order)


def add(a: Operand, b: Operand) -> Tensor:
    """The sum `a + b`, of tensors or numbers.

    Example:
        >>> rf.add(rf.convert_to_tensor([1, 2]), 10).raw_tensor.tolist()
        [11, 12]
    """
    return combine(a, "+", b)


def sub(a: Operand, b: Operand) -> Tensor:
    """The difference `a - b`, of tensors or numbers.

    Example:
        >>> rf.sub(rf.convert_to_tensor([1, 2]), 10).raw_tensor.tolist()
        [-9, -8]
    """
    return combine(a, "-", b)


def mul(a: Operand, b: Operand) -> Tensor:
    """The product `a * b`, value by value.

    Example:
        >>> rf.mul(rf.convert_to_tensor([1, 2]), 10).raw_tensor.tolist()
        [10, 20]
    """
    return combine(a, "*", b)


def true_divide(a: Operand, b: Operand) -> Tensor:
    """The quotient `a / b`, which is a float also for integers.

    Example:
        >>> rf.true_divide(rf.convert_to_tensor([1, 2]), 2).raw_tensor.tolist()
        [0.5, 1.0]
    """
    return combine(a, "/", b)


def floor_divide(a: Operand, b: Operand) -> Tensor:
    """The quotient `a // b`, rounded down.

    Example:
        >>> rf.floor_divide(rf.convert_to_tensor([5, -5]), 2).raw_tensor.tolist()
        [2, -3]
    """
    return combine(a, "//", b)


def mod(a: Operand, b: Operand) -> Tensor:
    """The remainder `a % b`, which has the sign of `b`.

    Example:
        >>> rf.mod(rf.convert_to_tensor([5, -5]), 3).raw_tensor.tolist()
        [2, 1]
    """
    return combine(a, "%", b)


def pow(a: Operand, b: Operand) -> Tensor:
    """The power `a ** b`, value by value.

    Example:
        >>> rf.pow(rf.convert_to_tensor([2.0, 3.0]), 2).raw_tensor.tolist()
        [4.0, 9.0]
    """
    return combine(a, "**", b)


def squared_difference(a: Operand, b: Operand) -> Tensor:
    """`(a - b) ** 2`, value by value.

    Example:
        >>> rf.squared_difference(rf.convert_to_tensor([1, 5]), 2).raw_tensor.tolist()
        [1, 9]
    """
    return combine(a, "squared_difference", b)


def logical_and(a: Operand, b: Operand) -> Tensor:
    """True where both `a` and `b` are. The same as `a & b`.

    Example:
        >>> rf.logical_and(rf.convert_to_tensor([True, False]), True).raw_tensor.tolist()
        [True, False]
    """
    return combine(a, "and", b)


def logical_or(a: Operand, b: Operand) -> Tensor:
    """True where `a` or `b` is. The same as `a | b`.

    Example:
        >>> rf.logical_or(rf.convert_to_tensor([True, False]), True).raw_tensor.tolist()
        [True, True]
    """
    return combine(a, "or", b)


def equal(a: Operand, b: Operand) -> Tensor:
    """True where `a == b`.

    Example:
        >>> rf.equal(rf.convert_to_tensor([1, 2, 3]), 2).raw_tensor.tolist()
        [False, True, False]
    """
    return compare(a, "==", b)


def not_equal(a: Operand, b: Operand) -> Tensor:
    """True where `a != b`.

    Example:
        >>> rf.not_equal(rf.convert_to_tensor([1, 2, 3]), 2).raw_tensor.tolist()
        [True, False, True]
    """
    return compare(a, "!=", b)


def less(a: Operand, b: Operand) -> Tensor:
    """True where `a < b`.

    Example:
        >>> rf.less(rf.convert_to_tensor([1, 2, 3]), 2).raw_tensor.tolist()
        [True, False, False]
    """
    return compare(a, "<", b)


def less_equal(a: Operand, b: Operand) -> Tensor:
    """True where `a <= b`.

    Example:
        >>> rf.less_equal(rf.convert_to_tensor([1, 2, 3]), 2).raw_tensor.tolist()
        [True, True, False]
    """
    return compare(a, "<=", b)


def greater(a: Operand, b: Operand) -> Tensor:
    """True where `a > b`.

    Example:
        >>> rf.greater(rf.convert_to_tensor([1, 2, 3]), 2).raw_tensor.tolist()
        [False, False, True]
    """
    return compare(a, ">", b)


def greater_equal(a: Operand, b: Operand) -> Tensor:
    """True where `a >= b`.

    Example:
        >>> rf.greater_equal(rf.convert_to_tensor([1, 2, 3]), 2).raw_tensor.tolist()
        [False, True, True]
    """
    return compare(a, ">=", b)


def ceil_divide(a: Operand, b: Operand) -> Tensor:
    """The quotient of `a` and `b`, rounded up.

    Example:
        >>> rf.ceil_divide(rf.convert_to_tensor([4, 5]), 2).raw_tensor.tolist()
        [2, 3]
    """
    return -floor_divide(-a, b)


def maximum(a: Operand, b: Operand, *other_tensors: Operand) -> Tensor:
    """The greatest of `a`, `b` and `other_tensors`, value by value.

    Example:
        >>> rf.maximum(rf.convert_to_tensor([1, 5]), 3).raw_tensor.tolist()
        [3, 5]
    """
    result = combine(a, "maximum", b)
    for other in other_tensors:
        result = combine(result, "maximum", other)
    return result


def minimum(a: Operand, b: Operand, *other_tensors: Operand) -> Tensor:
    """The least of `a`, `b` and `other_tensors`, value by value.

    Example:
        >>> rf.minimum(rf.convert_to_tensor([1, 5]), 3).raw_tensor.tolist()
        [1, 3]
    """
    result = combine(a, "minimum", b)
    for other in other_tensors:
        result = combine(result, "minimum", other)
    return result


def opt_logical_and(a: Tensor | bool, b: Tensor | bool) -> Any:
    """`a & b`. If one of them is a Python bool, the result is known without a computation.

    Example:
        >>> rf.opt_logical_and(rf.convert_to_tensor([True, False]), False)
        False
    """
    return (b if a else False) if isinstance(a, bool) else (a if b else False) if isinstance(b, bool) else a & b


def opt_logical_or(a: Tensor | bool, b: Tensor | bool) -> Any:
    """`a | b`. If one of them is a Python bool, the result is known without a computation.

    Example:
        >>> rf.opt_logical_or(rf.convert_to_tensor([True, False]), True)
        True
    """
    return (True if a else b) if isinstance(a, bool) else (True if b else a) if isinstance(b, bool) else a | b


def where(cond: Tensor | bool, true_: Operand, false_: Operand, *, allow_broadcast_all_sources: bool = False) -> Tensor:
    """Choose between two values at each position.

    Args:
        cond: The bool condition.
        true_: The tensor or number to take where it holds.
        false_: The one to take elsewhere.
        allow_broadcast_all_sources: Allow that none of the three has all dims of the result.

    Example:
        >>> x = rf.convert_to_tensor([1, 5, 3])
        >>> rf.where(x > 2, x, 0).raw_tensor.tolist()
        [0, 5, 3]
    """
    condition, (a, b) = rf.convert_to_tensor(cond), promoted(true_, false_)
    if condition.dtype != "bool":
        raise UserError(f"the condition is {condition}, not bool.")
    _check_broadcast([condition, a, b], allow_broadcast_all_sources)
    result = primitive("switch", condition=condition, true_from=a, false_from=b)
    result.feature_dim = a.marked_feature_dim or b.marked_feature_dim
    return _with_common_labels(result, a, b)


def clip_by_value(
    x: Tensor,
    clip_value_min: Operand | None = None,
    clip_value_max: Operand | None = None,
    *,
    allow_broadcast_all_sources: bool = False,
) -> Tensor:
    """Limit each value to a range.

    Args:
        x: The input.
        clip_value_min: The lower limit, if there is one.
        clip_value_max: The upper limit, if there is one.
        allow_broadcast_all_sources: Allow that `x` and a limit each have dims that the other lacks.

    Example:
        >>> rf.clip_by_value(rf.convert_to_tensor([1, 5, 9]), 2, 6).raw_tensor.tolist()
        [2, 5, 6]
    """
    for kind, limit in [("maximum", clip_value_min), ("minimum", clip_value_max)]:
        if limit is not None:
            x = combine(x, kind, limit, allow_broadcast_all_sources=allow_broadcast_all_sources)
    return x


def lerp(start: Operand, end: Operand, weight: Operand, *, allow_broadcast_all_sources: bool = False) -> Tensor:
    """Linear interpolation: `start + weight * (end - start)`.

    With `allow_broadcast_all_sources`, none of the three needs to have all dims of the result.

    Example:
        >>> rf.lerp(10.0, 20.0, rf.convert_to_tensor([0.0, 0.5])).raw_tensor.tolist()
        [10.0, 15.0]
    """
    _check_broadcast([rf.convert_to_tensor(x) for x in (start, end, weight)], allow_broadcast_all_sources)
    return combine_bc(start, "+", combine_bc(weight, "*", combine_bc(end, "-", start)))


def log_add_exp(a: Operand, b: Operand) -> Tensor:
    """`log(exp(a) + exp(b))` without overflow: the sum of two probabilities in log space.

    Example:
        >>> print(rf.log_add_exp(rf.convert_to_tensor([0.0, 500.0]), 0.0).raw_tensor.round(2))
        [  0.69 500.  ]
    """
    top = rf.stop_gradient(maximum(a, b))
    top = where(rf.is_finite(top), top, 0.0)
    return top + rf.log(rf.exp(a - top) + rf.exp(b - top))
