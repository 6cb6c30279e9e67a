"""What the NumPy primitives share: lining arrays up by their dims, lengths and masks."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from returnn_tf.base import UserError
from returnn_tf.frontend import lengths
from returnn_tf.frontend.tensor import Tensor
from returnn_tf.tensor import Dim, batch_dim
from returnn_tf.tensor.dim import OPERATORS, Formula


def made(array: Any, dims: Iterable[Dim], dtype: str | None = None) -> Tensor:
    array = np.asarray(array, None if dtype == "string" else dtype)
    return Tensor.holding(array, dims, "string" if array.dtype.kind in "OSU" else array.dtype.name)


def values(x: Tensor, dims: Sequence[Dim] | None = None) -> np.ndarray:
    """The array in the order `dims`, with an axis of size 1 for each dim that it lacks."""
    dims = x.dims if dims is None else dims
    if not x.has_value:
        raise UserError(f"{x} has no array: it is empty.")
    if not x.dims_set <= set(dims):
        raise UserError(f"{x} does not fit into the dims {list(dims)}.")
    array = np.asarray(x.raw_tensor).transpose([x.dims.index(dim) for dim in dims if dim in x.dims])
    return np.expand_dims(array, [axis for axis, dim in enumerate(dims) if dim not in x.dims])


def grouped(x: Tensor, *groups: Sequence[Dim]) -> np.ndarray:
    """The array with one axis for each group of dims, repeated along dims that it lacks."""
    dims = [dim for group in groups for dim in group]
    array = values(x, dims)
    shape = {dim: size if dim in x.dims else width(dim) for dim, size in zip(dims, array.shape, strict=True)}
    return np.broadcast_to(array, list(shape.values())).reshape([math.prod(map(shape.__getitem__, g)) for g in groups])


def ungrouped(array: np.ndarray, dims: Sequence[Dim], dtype: str | None = None) -> Tensor:
    return made(array.reshape([width(dim) for dim in dims]), dims, dtype)


def common_dims(*tensors: Tensor) -> list[Dim]:
    return list(dict.fromkeys(dim for x in sorted(tensors, key=lambda x: -len(x.dims)) for dim in x.dims))


def elementwise(function: Callable[..., Any], *operands: Tensor) -> Tensor:
    dims = common_dims(*operands)
    return made(function(*(values(x, dims) for x in operands)), dims)


def given_sizes(dim: Dim) -> Tensor | None:
    declared = lengths.declared.get(dim)
    if dim.is_batch and not dim.formula and dim in lengths.widths:
        return made(np.int32(lengths.widths[dim]), [])
    return declared if declared is not None and declared.has_value else lengths.inferred.get(dim)


def is_known(dim: Dim) -> bool:
    if dim.size is not None or given_sizes(dim) is not None:
        return True
    return dim.formula is not None and all(is_known(part) for part in dim.formula.operands if isinstance(part, Dim))


def sizes(dim: Dim) -> Tensor:
    if dim.size is not None:
        return made(np.int32(dim.size), [])
    if (given := given_sizes(dim)) is not None:
        return made(np.maximum(values(given), 0), given.dims, "int32")
    symbol, operands = _formula(dim)
    parts = [sizes(part) if isinstance(part, Dim) else made(np.int32(part), []) for part in operands]
    return elementwise(lambda *arrays: np.maximum(functools.reduce(OPERATORS[symbol], arrays), 0), *parts)


def width(dim: Dim) -> int:
    if dim.size is not None:
        return dim.size
    if (given := given_sizes(dim)) is not None:
        return int(values(given).max(initial=lengths.widths.get(dim, 0) if given.dims else 0))
    symbol, operands = _formula(dim)
    return max(functools.reduce(OPERATORS[symbol], [width(p) if isinstance(p, Dim) else p for p in operands]), 0)


def infer(dim: Dim, given: Tensor, padded_width: int = 0) -> None:
    """Give `dim` lengths, unless it has some of its own."""
    declared = lengths.declared.get(dim)
    is_derived = dim.formula is not None and dim not in lengths.inferred and is_known(dim)
    if dim.size is None and dim is not batch_dim and not is_derived and (declared is None or not declared.has_value):
        lengths.inferred[dim], lengths.widths[dim] = made(values(given), given.dims), padded_width


def masked(x: Tensor, fill: Any, dims: Sequence[Dim]) -> Tensor:
    for dim in dims:
        if sizes(dim).dims:
            real = elementwise(np.less, made(np.arange(width(dim)), [dim]), sizes(dim))
            x = elementwise(lambda x, real: np.where(real, x, np.asarray(fill, x.dtype)), x, real)
    return x


def limits(dtype: str) -> Any:
    return np.iinfo(dtype) if "int" in dtype else np.finfo(dtype)


def _formula(dim: Dim) -> Formula:
    if dim.formula is None:
        raise UserError(f"the lengths of the dim {dim} are not known here.", "Make it as Dim(lengths), with values.")
    return dim.formula
