"""The lengths of dynamic dims, for the methods of `Dim`. A graph owns its own; NumPy's are kept here, weakly."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any

import returnn_tf.frontend as rf
from returnn_tf.base import UserError
from returnn_tf.frontend.backend import current, is_on_numpy, primitive
from returnn_tf.tensor import Dim
from returnn_tf.tensor.length_source import LengthSource, register_default

if TYPE_CHECKING:
    from returnn_tf.frontend.tensor import Tensor

declared: weakref.WeakKeyDictionary[Dim, Tensor] = weakref.WeakKeyDictionary()
"""Given as in `Dim(lengths)`. They may still lack values."""
inferred: weakref.WeakKeyDictionary[Dim, Tensor] = weakref.WeakKeyDictionary()
"""Of a dim that was passed as the `out_dim` of a function. Its next call replaces them."""
widths: weakref.WeakKeyDictionary[Dim, int] = weakref.WeakKeyDictionary()
"""The size of the axis in the last array that was given this dim. It may exceed all lengths."""


def declare(dim: Dim, sizes: Tensor) -> None:
    if "int" not in sizes.dtype:
        raise UserError(f"the lengths of the dim {dim} must be integers, but they are {sizes}.")
    if sizes.has_value and not sizes.is_eager:
        define(dim, sizes)
    else:
        declared[dim] = sizes
        if dim.is_batch and sizes.has_value:
            widths[dim] = int(sizes.raw_tensor)


def define(dim: Dim, sizes: Tensor) -> Dim:
    """Give `dim` its lengths, unless it has them."""
    if dim.size is None:
        primitive("range_from_length", sizes, out_spatial_dim=dim)
    return dim


def is_declared(dim: Dim) -> bool:
    """Whether `dim` was given an array of lengths."""
    return dim in declared and declared[dim].has_value


def operands(dim: Dim) -> list[Dim]:
    """The dims that `dim` was computed from."""
    return [operand for operand in dim.formula.operands if isinstance(operand, Dim)] if dim.formula else []


def share(dim: Dim, other: Dim) -> None:
    """Give `other` the lengths and the padding of `dim`."""
    if current().knows(dim):
        primitive("reinterpret_data", rf.range_over_dim(dim), set_dim_tags={dim: other})
    if other in inferred:
        declared[other] = inferred.pop(other)
    elif dim in declared and is_on_numpy():
        declared[other] = declared[dim]


def find(dim: Dim) -> Tensor | None:
    if dim in declared and (is_on_numpy() or not current().knows(dim)):
        return declared[dim]
    return sizes(dim) if current().knows(dim) else None


def sizes(dim: Dim) -> Tensor:
    return rf.convert_to_tensor(dim.size) if dim.size is not None else current().length(dim, False)


class _Width(int):
    """On PyTorch the size of an axis is a tensor, so code may ask it for its `item`."""

    def item(self) -> int:
        return int(self)


class _RfLengths(LengthSource):
    """What the methods of `Dim` give in rf code."""

    def sizes(self, dim: Dim) -> Tensor:
        return sizes(dim)

    def find(self, dim: Dim) -> Tensor | None:
        return find(dim)

    def declare(self, dim: Dim, sizes: Tensor) -> None:
        declare(dim, sizes)

    def share(self, dim: Dim, other: Dim) -> None:
        share(dim, other)

    def forget(self, dim: Dim) -> None:
        if dim in declared:
            declared[dim] = declared[dim].copy_template()
        inferred.pop(dim, None)
        widths.pop(dim, None)

    def width(self, dim: Dim) -> Tensor:
        return current().length(dim, True)

    def raw_width(self, dim: Dim) -> Any:
        width = self.width(dim)
        if rf.is_executing_eagerly():
            return int(width) if width.is_eager else _Width(int(width))
        width.stands_for_int = True
        return width

    def is_padded(self, dim: Dim) -> bool:
        found = None if dim.size is not None or dim.is_batch else find(dim)
        return bool(dim.is_dynamic) if found is None else bool(found.dims)

    def mask(self, dim: Dim) -> Tensor:
        return rf.compare_bc(sizes(dim), ">", rf.range_over_dim(dim))


register_default(_RfLengths())
