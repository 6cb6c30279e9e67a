"""The tensor of rf code: dims, a dtype, and what the back end has made for it."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import numpy as np

import returnn_tf.frontend as rf
from returnn_tf.base import UserError
from returnn_tf.frontend import lengths
from returnn_tf.frontend.backend import current, primitive
from returnn_tf.frontend.eager.values import HostArray, Value
from returnn_tf.network.extern_data import parse_template
from returnn_tf.tensor import Dim, Template
from returnn_tf.tensor.axis_positions import AxisPositions
from returnn_tf.tensor.ops import find_dim, find_dims

__all__ = ["Tensor"]

Dims = Dim | Sequence[Dim]


def as_dims(dims: Dim | Iterable[Dim] | None) -> list[Dim]:
    """One dim, several or none, as a list."""
    listed = [] if dims is None else [dims] if isinstance(dims, Dim | str | int) else list(dims)
    if not all(isinstance(dim, Dim) for dim in listed):
        raise UserError(f"expected a Dim or several, not {dims!r}.", "In rf, axes are named by their dims.")
    return listed


def _binary(kind: str, *, reflected: bool = False) -> Callable[[Tensor, Any], Tensor]:
    return lambda self, other: rf.combine(other, kind, self) if reflected else rf.combine(self, kind, other)


def _comparison(kind: str) -> Callable[[Tensor, Any], Any]:
    def compare(self: Tensor, other: Any) -> Any:
        is_operand = isinstance(other, Tensor | int | float | np.generic | np.ndarray)
        return rf.compare(self, kind, other) if is_operand else NotImplemented

    return compare


def is_of_step(raw: Any) -> bool:
    """Whether `raw` is the `raw_tensor` of a tensor in a graph, or in a step that runs eagerly."""
    return isinstance(raw, Value) or "place" in getattr(raw, "__dict__", ())


def _dtype_of(raw: Any) -> str:
    if is_of_step(raw):
        return current().tensor_of(raw).dtype
    return raw.dtype.name if hasattr(raw, "shape") else "float32"


def as_array(values: Any, dtype: str | None = None) -> np.ndarray:
    """`values` as an array for a new tensor."""
    if not isinstance(values, HostArray):
        return np.asarray(values, dtype)
    if values.needs_gradient:
        hint = "Compute it with rf's functions or, if it is to have no gradient, call .detach() on it."
        raise UserError("this was computed from a raw_tensor, which loses the gradient.", hint)
    return np.array(values.array, dtype)


class Tensor(AxisPositions):
    """Values whose axes are named by dims. Operators work value by value, and broadcast by dim, not by position.

    Args:
        name: The name that messages show.
        dims: One `Dim` for each axis. No dim may occur twice.
        dtype: By default that of `raw_tensor`; without one "float32", or "int32" for labels.
        sparse_dim: The dim of the classes, if the values are labels.
        feature_dim: Which of `dims` holds the features; by default the last static one.
        raw_tensor: A NumPy array. Without one, the tensor is a template.
        described: Further keys of an entry of `extern_data`, such as `dim_tags` or `shape`.

    Example:
        >>> x = rf.Tensor("x", [rf.Dim(3, name="time")], raw_tensor=np.int32([1, 2, 3]))
        >>> (x * x + 1).raw_tensor.tolist()
        [2, 5, 10]
    """

    __array_priority__ = 1  # so that `numpy_number * tensor` comes here
    stands_for_int = False  # `Dim.get_dim_value` has made it in a graph, and would else have given an int

    def __init__(
        self,
        name: str,
        dims: Iterable[Dim] = (),
        dtype: str | None = None,
        *,
        sparse_dim: Dim | None = None,
        feature_dim: Dim | None = None,
        raw_tensor: Any = None,
        **described: Any,
    ) -> None:
        """`described` takes the further keys of an entry of `extern_data`, such as `dim_tags` or `shape`."""
        if described:
            given = {"dims": dims or None, "dtype": dtype, "sparse_dim": sparse_dim, "feature_dim": feature_dim}
            like = parse_template(f"extern_data:{name}", given | described)
            dims, dtype, sparse_dim = like.dims, like.dtype, like.sparse_dim
        self.name = name
        self.dims = tuple(as_dims(dims))
        if len(set(self.dims)) < len(self.dims):
            hint = "Give one of the axes a dim of its own, for weights by rf.dim_match_priority_when_needed."
            raise UserError(f"a dim occurs twice in {list(self.dims)}.", hint)
        self.dtype = dtype or _dtype_of(raw_tensor)
        if sparse_dim and dtype is None and raw_tensor is None:
            self.dtype = "int32"
        self.sparse_dim = sparse_dim
        self.marked_feature_dim = feature_dim
        self.device: str | None = "cpu"
        self._raw: Any = None
        if raw_tensor is not None:
            self.raw_tensor = raw_tensor

    @staticmethod
    def holding(raw: Any, dims: Iterable[Dim], dtype: str, name: str = "result") -> Tensor:
        """For back ends, whose results need no check."""
        tensor = object.__new__(Tensor)
        tensor.name, tensor.dims, tensor.dtype, tensor._raw, tensor.device = name, tuple(dims), dtype, raw, "cpu"
        tensor.sparse_dim = tensor.marked_feature_dim = None
        if len(set(tensor.dims)) < len(tensor.dims):
            raise UserError(f"a dim occurs twice in {list(tensor.dims)}.")
        return tensor

    @property
    def raw_tensor(self) -> Any:
        """The NumPy array, with its axes in the order of `dims`. Reading it makes a step function eager."""
        return self._raw

    @raw_tensor.setter
    def raw_tensor(self, raw: Any) -> None:
        if is_of_step(raw):
            raw = self._relabelled(current().tensor_of(raw))._raw
        elif isinstance(raw, np.ndarray | np.generic | int | float | list | HostArray):
            raw = as_array(raw, None if self.dtype == "string" else self.dtype)
            sizes = zip(self.dims, raw.shape, strict=False)
            if raw.ndim != len(self.dims) or any(dim.size not in (None, size) for dim, size in sizes):
                raise UserError(f"an array of shape {raw.shape} does not fit {self}.")
            lengths.widths.update({d: size for d, size in zip(self.dims, raw.shape, strict=True) if d.size is None})
        self._raw = raw

    def _relabelled(self, x: Tensor) -> Tensor:
        """`x` in the dims and the dtype of this tensor. The axes are paired by position."""
        if len(x.dims) != len(self.dims):
            raise UserError(f"the values of {x} do not fit {self}.")
        for axis, new in enumerate(self.dims):
            if new in x.dims[axis + 1 :]:
                x, _ = rf.replace_dim(x, in_dim=new)
            if new is not x.dims[axis]:
                x = primitive("reinterpret_data", x, set_dim_tags={x.dims[axis]: new})
        return rf.cast(x, self.dtype).copy_transpose(self.dims)

    @property
    def has_value(self) -> bool:
        """Whether it is more than a template."""
        return self._raw is not None

    @property
    def is_eager(self) -> bool:
        """Whether it holds a NumPy array."""
        return isinstance(self.raw_tensor, np.ndarray)

    @property
    def feature_dim(self) -> Any:
        """The dim that was marked as such, or else the last static one. Labels have none."""
        static = [dim for dim in self.dims if dim.size is not None]
        return None if self.sparse_dim else self.marked_feature_dim or (static[-1] if static else None)

    @feature_dim.setter
    def feature_dim(self, dim: Dim | None) -> None:
        self.marked_feature_dim = dim and self.find_dim(dim)

    @property
    def vocab(self) -> Any:
        """The vocabulary of the classes or features, if they have one."""
        return self.feature_dim_or_sparse_dim and self.feature_dim_or_sparse_dim.vocab

    @property
    def template(self) -> Template:
        """What the rest of the framework calls a tensor without values."""
        return Template(self.dims, self.dtype, sparse_dim=self.sparse_dim, feature_dim=self.marked_feature_dim)

    def find_dim(self, dim: Dim) -> Dim:
        """The axis that `dim` names: itself, or a stand-in of higher `match_priority`, as in a square matrix."""
        found = [own for own in self.dims if dim in (own, own.stands_for)]
        if not found:
            raise UserError(f"the dim {as_dims(dim)[0]} is not in {self}.")
        return max(found, key=lambda own: own.match_priority)

    def remaining_dims(self, remove: Dim | Iterable[Dim] | None = None) -> list[Dim]:
        """The dims without those in `remove`."""
        removed = [dim if dim in self.dims else self.find_dim(dim) for dim in as_dims(remove)]
        return [dim for dim in self.dims if dim not in removed]

    def get_axis_from_description(self, axis: Dim | str | int, allow_int: bool = True) -> int:
        """The position of `axis`, which is a dim or a description such as "B", "T" or "F"."""
        return self.dims.index(self.find_dim(axis) if isinstance(axis, Dim) else find_dim(self.template, axis))

    def get_axes_from_description(self, axes: Any, allow_int: bool = True) -> list[int]:
        """The positions of `axes`: dims, positions, or descriptions such as "T" and "static"."""
        return [self.dims.index(dim) for dim in find_dims(self.template, axes)]

    @property
    def time_dim(self) -> Dim | None:
        """The first dynamic dim other than the batch, if it has one."""
        return self.template.time_dim

    @AxisPositions.feature_dim_axis.setter  # type: ignore[attr-defined]
    def feature_dim_axis(self, axis: int | None) -> None:
        self.feature_dim = None if axis is None else self.dims[axis]

    @property
    def placeholder(self) -> Any:
        """Another name for `raw_tensor`."""
        return self.raw_tensor

    @placeholder.setter
    def placeholder(self, raw: Any) -> None:
        self.raw_tensor = raw

    def reset(self) -> None:
        """Drop its values, which leaves a template."""
        self._raw = None

    def get_dim(self, axis: int) -> Any:
        """The size of the axis at the position `axis`, padding included, as `Dim.get_dim_value` gives it."""
        return self.dims[axis].get_dim_value()

    def get_sequence_lengths(self) -> Any:
        """The lengths along the time dim, as a `raw_tensor`."""
        return self.get_time_dim_tag().get_size_tensor().raw_tensor

    def get_dynamic_size(self, axis: int) -> Any:
        """The lengths along the position `axis`, as a `raw_tensor`."""
        return self.dims[axis].get_size_tensor().raw_tensor

    @property
    def size_placeholder(self) -> dict[int | None, Any]:
        """`get_dynamic_size` of each dynamic axis, by its position in `shape`."""
        axes = self.get_dynamic_axes()
        return {self.get_batch_axis_excluding_batch(axis): self.get_dynamic_size(axis) for axis in axes}

    def get_sequence_mask(self) -> Any:
        """True for the real frames, as a `raw_tensor` with the batch and time in the order that they have here."""
        mask = self.get_time_dim_tag().get_mask()
        return mask.copy_compatible_to_dims_raw([dim for dim in self.dims if dim in mask.dims])

    def get_sequence_mask_tensor(self, axis: int | Dim) -> Tensor:
        """True for the real frames along `axis`."""
        return self.dims[self.get_axis_from_description(axis)].get_mask()

    def get_sequence_mask_broadcast(self, axis: int | Dim | None = None) -> Any:
        """The mask along `axis`, by default time, as a `raw_tensor` that broadcasts against this one's."""
        mask = self.get_sequence_mask_tensor(self.get_time_dim_tag() if axis is None else axis)
        return mask.copy_compatible_to_dims_raw(self.dims)

    def find_matching_dim_map(
        self, other: Tensor, other_axes: Sequence[int], is_equal_opts: Any = None
    ) -> dict[int, int]:
        """For the positions `other_axes` in `other`, those of the same dims here. `is_equal_opts` has no effect."""
        return {axis: self.dims.index(self.find_dim(other.dims[axis])) for axis in other_axes}

    def num_elements(self) -> Tensor | int:
        """The number of real values, without padding."""
        return rf.num_elements_of_shape(self.dims)

    def verify_out_shape(self, out_shape: Collection[Dim], allow_missing_implicit_dims: bool = False) -> None:
        """Fail unless the dims are those of `out_shape`, in any order."""
        if set(out_shape) - {self.sparse_dim} != self.dims_set - {self.sparse_dim}:
            raise UserError(f"expected the dims {list(out_shape)}, but the tensor is {self}.")

    def copy_template(self, name: str | None = None, *, dtype: str | None = None) -> Tensor:
        """A tensor with the same dims and no values, with another `name` or `dtype` if those are given."""
        marks = {"sparse_dim": self.sparse_dim, "feature_dim": self.marked_feature_dim}
        return Tensor(name or self.name, self.dims, dtype or self.dtype, **marks)

    def copy_template_new_dim_tags(
        self, new_dim_tags: Sequence[Dim], name: str | None = None, keep_special_axes: bool = False
    ) -> Tensor:
        """A template with other dims. With `keep_special_axes`, the features stay at their position."""
        template = Tensor(name or self.name, new_dim_tags, self.dtype, sparse_dim=self.sparse_dim)
        if keep_special_axes and self.marked_feature_dim:
            template.feature_dim_axis = self.feature_dim_axis
        return template

    def copy_template_replace_dim_tag(self, axis: int, new_dim_tag: Dim, name: str | None = None) -> Tensor:
        """A template with `new_dim_tag` at the position `axis`."""
        dims = [new_dim_tag if dim is self.dims[axis] else dim for dim in self.dims]
        return self.copy_template_new_dim_tags(dims, name, keep_special_axes=True)

    def copy_template_excluding_axis(self, exclude_axis: int, name: str | None = None) -> Tensor:
        """A template without the axis at the position `exclude_axis`."""
        template = self.copy_template_new_dim_tags(self.remaining_dims(self.dims[exclude_axis]), name)
        template.feature_dim = self.marked_feature_dim if self.marked_feature_dim in template.dims else None
        return template

    def copy(self, name: str | None = None) -> Tensor:
        """The same values in a tensor whose `sparse_dim` and `feature_dim` can be set apart."""
        twin = self.copy_template(name)
        twin._raw, twin.device = self.raw_tensor, self.device
        return twin

    def copy_transpose(self, perm: Sequence[Dim | int], *, allow_int: bool = True) -> Tensor:
        """The values with their axes in the order `perm`, a list of dims or positions."""
        dims = tuple(self.dims[axis] if isinstance(axis, int) else axis for axis in perm)
        if len(dims) != len(self.dims) or set(dims) != self.dims_set:
            raise UserError(f"{list(dims)} is no order of the dims of {self}.")
        if not self.has_value:
            template = self.copy_template()
            template.dims = dims
            return template
        return self if dims == self.dims else primitive("transpose", self, perm=list(dims))

    def copy_squeeze_axes(self, axes: Sequence[int]) -> Tensor:
        """The values without the axes of size 1 at the positions `axes`."""
        return functools.reduce(rf.squeeze, [self.dims[axis] for axis in axes], self)

    def _expanded(self, dims: Sequence[Dim]) -> Tensor:
        if not self.has_value:
            return self.copy_template_new_dim_tags(dims)
        return self.copy_compatible_to_dims(dims, unbroadcast=True)

    def copy_compatible_to(
        self,
        data: Tensor,
        add_dims: bool = True,
        unbroadcast: bool = False,
        except_feature: bool = False,
        except_axis: Dim | None = None,
        check_sparse: bool = True,
        check_dtype: bool = True,
    ) -> Tensor:
        """`copy_compatible_to_dims` for the dims of `data`, which by default must be alike in dtype and sparseness.

        With `except_feature` or `except_axis`, the features or that dim are not unbroadcast.
        """
        if (check_dtype and self.dtype != data.dtype) or (check_sparse and self.sparse != data.sparse):
            raise UserError(
                f"{self} and {data} differ in more than their dims.", "Turn off check_dtype and check_sparse."
            )
        spared = data.feature_dim if except_feature else None, except_axis
        repeated = [dim for dim in data.dims if unbroadcast and add_dims and dim not in (*self.dims, *spared)]
        return rf.expand_dims(self, repeated).copy_compatible_to_dims(data.dims, add_dims=add_dims)

    def copy_compatible_to_dims_raw(
        self, dims: Sequence[Dim], *, add_dims: bool = True, unbroadcast: bool = False
    ) -> Any:
        """The `raw_tensor` of `copy_compatible_to_dims`."""
        return self.copy_compatible_to_dims(dims, add_dims=add_dims, unbroadcast=unbroadcast).raw_tensor

    def copy_compatible_to_dims(
        self, dims: Sequence[Dim], *, add_dims: bool = True, unbroadcast: bool = False
    ) -> Tensor:
        """The values with their axes in the order `dims`.

        With `add_dims`, a dim that they lack becomes an axis of size 1. With `unbroadcast`, it has its full size.
        """
        if not self.dims_set <= set(dims) or not (add_dims or len(dims) == len(self.dims)):
            raise UserError(f"{self} does not fit into the dims {list(dims)}.")
        axes = [dim if unbroadcast or dim in self.dims else Dim(1, name=f"{dim.name}:broadcast") for dim in dims]
        return rf.expand_dims(self, [dim for dim in axes if dim not in self.dims]).copy_transpose(axes)

    def copy_masked(
        self, mask_value: Tensor | float, *, dims: Sequence[Dim] | None = None, allow_int: bool = True
    ) -> Tensor:
        """The values with their padding along `dims` (by default all) set to `mask_value`."""
        axes = self.dims if dims is None else [self.dims[axis] if isinstance(axis, int) else axis for axis in dims]
        padded = [dim for dim in axes if dim.need_masking()]
        if not padded:
            return self
        return rf.where(rf.sequence_mask(padded), self, mask_value, allow_broadcast_all_sources=True)

    def mark_as_loss(self, name: str, **options: Any) -> None:
        """Make this a loss of the present training step. `RunCtx.mark_as_loss` has the `options`."""
        rf.get_run_ctx().mark_as_loss(self, name, **options)

    def mark_as_output(self, name: str, *, shape: Sequence[Dim] | None = None) -> None:
        """Make this the output `name` of the present forward step, with its axes in the order `shape`."""
        rf.get_run_ctx().mark_as_output(self, name, dims=shape)

    def mark_as_default_output(self, *, shape: Sequence[Dim] | None = None) -> None:
        """`mark_as_output` under the name "output"."""
        self.mark_as_output("output", shape=shape)

    def __repr__(self) -> str:
        labels = f" labels of {self.sparse_dim}" if self.sparse_dim else ""
        return f"{type(self).__name__}({self.name!r}: [{', '.join(map(str, self.dims))}] {self.dtype}{labels})"

    def item(self) -> Any:
        """The one value of a tensor without dims, as a Python number. In a step function, this makes the step eager."""
        if self.dims or not self.has_value:
            raise UserError(f"{self} is not one number.")
        return self.raw_tensor.item()

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __index__(self) -> int:
        return operator.index(self.item())

    def __bool__(self) -> bool:
        if self.stands_for_int or (self.dtype == "bool" and not self.dims):
            return bool(self.item())
        # Old code writes `if self.bias:`. That `if x > 0:` always held was never meant.
        if self.dtype == "bool" or rf.behavior_version() >= 22:
            raise UserError(f"{self} has no truth value.", "Use rf.cond or rf.where, or test `is not None`.")
        return True

    def __neg__(self) -> Tensor:
        return rf.neg(self)

    def __pos__(self) -> Tensor:
        return self

    def __abs__(self) -> Tensor:
        return rf.abs(self)

    def __invert__(self) -> Tensor:
        return rf.logical_not(self)

    __add__, __radd__ = _binary("+"), _binary("+", reflected=True)
    __sub__, __rsub__ = _binary("-"), _binary("-", reflected=True)
    __mul__, __rmul__ = _binary("*"), _binary("*", reflected=True)
    __truediv__, __rtruediv__ = _binary("/"), _binary("/", reflected=True)
    __floordiv__, __rfloordiv__ = _binary("//"), _binary("//", reflected=True)
    __mod__, __rmod__ = _binary("%"), _binary("%", reflected=True)
    __pow__, __rpow__ = _binary("**"), _binary("**", reflected=True)
    __and__, __rand__ = _binary("and"), _binary("and", reflected=True)
    __or__, __ror__ = _binary("or"), _binary("or", reflected=True)
    __lt__, __le__, __gt__, __ge__ = _comparison("<"), _comparison("<="), _comparison(">"), _comparison(">=")
    __eq__, __ne__ = _comparison("=="), _comparison("!=")
    __hash__ = object.__hash__
