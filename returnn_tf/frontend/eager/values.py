"""The `raw_tensor` of a step that runs eagerly: values that read like a NumPy array or a tensor of PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from returnn_tf import tensor as core
from returnn_tf.base.errors import UserError, suggest
from returnn_tf.network.exclusions import Exclusion

__all__ = ["HOST", "HostArray", "Value"]


class _Device(str):
    """Like PyTorch's devices, it has a `type`."""

    @property
    def type(self) -> str:
        return str(self)


HOST = _Device("cpu")


class _Extreme(NamedTuple):
    values: HostArray
    indices: HostArray


def _reduction(name: str) -> Callable[..., Any]:
    def reduce(self: HostArray, dim: Any = None, keepdim: bool = False, **numpy_options: Any) -> Any:
        options = {"axis": tuple(dim) if isinstance(dim, list) else dim, "keepdims": keepdim, **numpy_options}
        result = self._derived(getattr(self.array, name)(**options))
        if name in ("max", "min") and dim is not None:
            return _Extreme(result, self._derived(getattr(self.array, f"arg{name}")(**options)))
        return result

    return reduce


def _conversion(dtype: str) -> Callable[[HostArray], HostArray]:
    return lambda self: self.astype(dtype)


def _function(ufunc: np.ufunc) -> Callable[[HostArray], Any]:
    return lambda self: ufunc(self)


def _shape(sizes: tuple[Any, ...]) -> tuple[Any, ...]:
    """Both libraries take `f(2, 3)` as well as `f((2, 3))`."""
    return tuple(sizes[0]) if len(sizes) == 1 and isinstance(sizes[0], list | tuple) else sizes


class HostArray(np.lib.mixins.NDArrayOperatorsMixin):
    """An array with those methods of PyTorch's tensors that serve to look at values. NumPy does the work.

    It has no gradient. `needs_gradient` says that training would want one, so that it must not become a tensor again.
    """

    device = HOST

    def __init__(self, array: Any, *, needs_gradient: bool = False, viewed: HostArray | None = None) -> None:
        self._array, self.needs_gradient, self._viewed = array, needs_gradient, viewed

    @property
    def array(self) -> np.ndarray:
        return self._array

    def _derived(self, result: Any, *others: Any) -> Any:
        if np.asarray(result).dtype.kind in "OSU":
            return result
        array = np.asarray(result)
        sources = (each for each in (self, *others) if isinstance(each, HostArray))
        needs_gradient = array.dtype.kind in "fc" and any(each.needs_gradient for each in sources)
        is_view = np.may_share_memory(array, self.array)
        return HostArray(array, needs_gradient=needs_gradient, viewed=self if is_view else None)

    def _before_write(self) -> None:
        if self._viewed is not None:
            self._viewed._before_write()

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        view = self.array.view()
        view.flags.writeable = False  # Writing to it would not reach the tensor.
        return np.array(view, dtype) if copy else np.asarray(view, dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, out: Any = None, **options: Any) -> Any:
        if any(hasattr(each, "dims") for each in inputs):  # An rf tensor has operators of its own.
            return NotImplemented
        result = getattr(ufunc, method)(*map(_plain, inputs), **options)
        if isinstance(result, tuple):
            return tuple(self._derived(each, *inputs) for each in result)
        if out is None:
            return self._derived(result, *inputs)
        out[0][...] = self._derived(result, *inputs)
        return out[0]

    def __getitem__(self, key: Any) -> Any:
        return self._derived(self.array[_plain(key)])

    def __setitem__(self, key: Any, value: Any) -> None:
        self._before_write()
        self.array[_plain(key)] = _plain(value)
        self.needs_gradient |= isinstance(value, HostArray) and value.needs_gradient

    def __getattr__(self, name: str) -> Any:
        known = [each for each in dir(HostArray) if not each.startswith("_")]
        raise AttributeError(f"a raw_tensor has no {name!r}: use rf's functions, or .numpy(). {suggest(name, known)}")

    def __len__(self) -> int:
        return len(self.array)

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __bool__(self) -> bool:
        return bool(self.array)

    def __int__(self) -> int:
        return int(self.array.item())

    def __float__(self) -> float:
        return float(self.array.item())

    def __index__(self) -> int:
        return self.array.__index__()

    def __format__(self, spec: str) -> str:
        return format(self.array, spec)

    def __repr__(self) -> str:
        return str(self.array)

    __hash__ = object.__hash__

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    @property
    def ndim(self) -> int:
        return self.array.ndim

    @property
    def dtype(self) -> np.dtype:
        return self.array.dtype

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return self.ndim

    def numel(self) -> int:
        return self.array.size

    def item(self) -> Any:
        return self.array.item()

    def tolist(self) -> Any:
        return self.array.tolist()

    def numpy(self) -> np.ndarray:
        """The values as a plain array. Writing to it changes the tensor, unless that must not change."""
        try:
            self._before_write()
        except UserError:
            return self.array.copy()
        return self.array

    def cpu(self) -> HostArray:
        return self

    contiguous = cpu

    def detach(self) -> HostArray:
        return HostArray(self.array, viewed=self)

    def clone(self) -> HostArray:
        return self._derived(self.array.copy())

    copy = clone

    def astype(self, dtype: Any) -> HostArray:
        return self._derived(self.array.astype(dtype))

    def to(self, target: Any = None, *, device: Any = None, dtype: Any = None) -> HostArray:
        """Change the dtype. A device has no effect."""
        if target is not None and not str(target).startswith(("cpu", "cuda", "gpu")):
            dtype = target
        return self if dtype is None else self.astype(dtype if isinstance(dtype, type) else str(dtype).split(".")[-1])

    def reshape(self, *shape: Any) -> HostArray:
        return self._derived(self.array.reshape(_shape(shape)))

    view = reshape

    def flatten(self) -> HostArray:
        return self.reshape(-1)

    def permute(self, *axes: Any) -> HostArray:
        return self._derived(self.array.transpose(_shape(axes)))

    def transpose(self, dim0: int, dim1: int) -> HostArray:
        return self._derived(self.array.swapaxes(dim0, dim1))

    def squeeze(self, dim: int | None = None) -> HostArray:
        return self._derived(self.array.squeeze(dim)) if dim is None or self.shape[dim] == 1 else self

    def unsqueeze(self, dim: int) -> HostArray:
        return self._derived(np.expand_dims(self.array, dim))

    def cumsum(self, dim: int) -> HostArray:
        return self._derived(self.array.cumsum(dim))

    def nonzero(self) -> HostArray:
        """One row of indices for each entry that is not zero."""
        return self._derived(np.argwhere(self.array))

    def fill_(self, value: Any) -> HostArray:
        self[...] = value
        return self

    copy_ = fill_

    sum, mean, any, all = map(_reduction, ["sum", "mean", "any", "all"])
    max, min, argmax, argmin = map(_reduction, ["max", "min", "argmax", "argmin"])
    abs, exp, log, isnan, isinf, isfinite = map(_function, [np.abs, np.exp, np.log, np.isnan, np.isinf, np.isfinite])
    long, double = _conversion("int64"), _conversion("float64")


# Set from outside, because in the class these names would hide Python's types.
for _name, _dtype in {"int": "int32", "float": "float32", "bool": "bool"}.items():
    setattr(HostArray, _name, _conversion(_dtype))


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_plain, value))
    return value.array if isinstance(value, HostArray) else value


class Value(HostArray):
    """The result of a primitive. It stays a tensor of TensorFlow, and is copied to NumPy when Python first reads it.

    Args:
        tensor: What the layer gave.
        needs_gradient: Whether it depends on a parameter that is being trained.
        exclusions: Those behind it, which a loss must heed. A graph finds them by following its ops.
        is_shared: Whether others rely on it not to change, as on the lengths of a dim.
    """

    place = None  # No loop or branch owns it.

    def __init__(
        self,
        tensor: core.Tensor,
        *,
        needs_gradient: bool = False,
        exclusions: frozenset[Exclusion] = frozenset(),
        is_shared: bool = False,
    ) -> None:
        super().__init__(None, needs_gradient=needs_gradient)
        self._tensor, self.exclusions, self.is_shared, self.is_written = tensor, exclusions, is_shared, False

    @property
    def array(self) -> np.ndarray:
        if self._array is None:
            raw = self._tensor.raw
            array = np.asarray(raw.numpy())
            self._array = (
                np.vectorize(bytes.decode, otypes=[object])(array).astype(str) if raw.dtype == tf.string else array
            )
        return self._array

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._tensor.raw.shape)

    @property
    def tensor(self) -> core.Tensor:
        """For the next layer: with all that Python has written to it, which it may go on doing through a view."""
        if self.is_written:
            return self._tensor.with_raw(tf.constant(self.array.copy(), self._tensor.dtype))
        return self._tensor

    def _before_write(self) -> None:
        if self.is_shared or self.needs_gradient:
            kinds = "parameters, lengths and values that have a gradient"
            raise UserError(f"{kinds} cannot be changed in place.", "Use rf.where, or Parameter.assign.")
        self.is_written = self._tensor.dtype != "string"
