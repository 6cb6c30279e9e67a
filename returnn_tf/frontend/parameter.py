"""Parameters: tensors that outlive a step."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any

import numpy as np

import returnn_tf.frontend as rf
from returnn_tf.base.errors import UserError, unknown
from returnn_tf.frontend.backend import current, preferring_numpy
from returnn_tf.frontend.functions.shapes import laid_out
from returnn_tf.frontend.init import ParamInit, ParamInitType
from returnn_tf.frontend.settings import setting
from returnn_tf.frontend.tensor import Dims, Tensor, as_dims
from returnn_tf.network.initializers import StoredValues
from returnn_tf.tensor import Dim

__all__ = ["Parameter", "set_parameter_copy_behavior_ctx"]

_copies_are_shared: ContextVar[bool] = ContextVar("copies of parameters are shared", default=False)


class Parameter(Tensor):
    """A tensor that outlives a step: a weight, or a statistic such as a running mean.

    In a graph it is the variable `<attribute path>/param`, of float32, integers or bools. For NumPy it is an array that
    is made when it is first read.

    Args:
        dims: Its static dims; or a tensor, whose dims and values it starts with.
        dtype: By default the default float dtype.
        sparse_dim: The dim of the classes, if it holds labels.
        trainable: Whether training changes it. By default it does, for floats that are not `auxiliary`.
        auxiliary: It is saved but not trained.
        non_critical_for_restore: A checkpoint may lack it. It then keeps its initial value.
        weight_decay: Adds `weight_decay / 2` times the sum of its squares to the objective.
        initial: A number, an array, a tensor or one of `rf.init`; by default zeros.
        raw_tensor: An array to hold from the start.
        device: Has no effect.

    Example:
        >>> bias = rf.Parameter([rf.Dim(2, name="features")], initial=1.0)
        >>> bias.assign_add(0.5)
        >>> bias.raw_tensor.tolist()
        [1.5, 1.5]
    """

    def __init__(
        self,
        dims: Sequence[Dim] | Tensor,
        dtype: str | None = None,
        *,
        sparse_dim: Dim | None = None,
        trainable: bool | None = None,
        auxiliary: bool = False,
        non_critical_for_restore: bool = False,
        weight_decay: float | None = 0.0,
        initial: ParamInitType | None = None,
        raw_tensor: Any = None,
        device: str | None = None,
    ) -> None:
        if isinstance(dims, Tensor):
            initial, dtype, sparse_dim = dims, dtype or dims.dtype, dims.sparse_dim
            dims = dims.dims
        dtype = dtype or ("int32" if sparse_dim else rf.get_default_float_dtype())
        super().__init__("parameter", dims, dtype, sparse_dim=sparse_dim, raw_tensor=raw_tensor)
        if None in self.batch_shape:
            raise UserError(f"a parameter has only static dims, not {list(self.dims)}.")
        self.trainable, self.auxiliary, self.weight_decay = trainable, auxiliary, weight_decay
        self.non_critical_for_restore = non_critical_for_restore
        self._initial = initial

    @property
    def initial(self) -> ParamInitType | None:
        """A number, an array, a tensor or one of `rf.init`. None stands for zeros."""
        return self._initial

    @initial.setter
    def initial(self, initial: ParamInitType | None) -> None:
        self._initial, self._raw = initial, None

    @property
    def raw_tensor(self) -> Any:
        return current().value_of(self)

    @raw_tensor.setter
    def raw_tensor(self, raw: Any) -> None:
        Tensor.raw_tensor.fset(self, raw)  # type: ignore[attr-defined]

    @property
    def has_value(self) -> bool:
        return True

    @property
    def is_trained(self) -> bool:
        """Whether training changes it, by `trainable`, `auxiliary` and the dtype."""
        return not self.auxiliary and rf.is_float_dtype(self.dtype) if self.trainable is None else self.trainable

    @property
    def is_pretrained(self) -> bool:
        """Whether its initial values are those of a pretrained model."""
        return isinstance(self._initial, ParamInit) and isinstance(self._initial.spec(self.dims), StoredValues)

    def array(self) -> np.ndarray:
        """The value for NumPy."""
        if self._raw is None:
            with preferring_numpy():
                initial = self._initial(self.dims, self.dtype) if callable(self._initial) else self._initial
                self._raw = self.fitted(0 if initial is None else initial).raw_tensor
        return self._raw

    def initial_spec(self) -> Any:
        """Where the variable starts, as the `init` of a layer. An array that was assigned comes first."""
        if self._raw is None and isinstance(self._initial, int | float | None):
            return self._initial or 0
        spec = self._initial.spec(self.dims) if self._raw is None and isinstance(self._initial, ParamInit) else None
        return spec or self.array()

    def fitted(self, value: Tensor | np.ndarray | float) -> Tensor:
        """`value` in this parameter's dims and dtype."""
        if not isinstance(value, Tensor):
            value = rf.convert_to_tensor(value, dims=self.dims if np.ndim(value) else (), dtype=self.dtype)
        if not value.dims_set <= self.dims_set:
            raise UserError(f"{value} does not fit {self}.")
        return laid_out(rf.cast(value, self.dtype), self.dims)

    def assign(self, value: Tensor | np.ndarray | float) -> None:
        """Set it to `value`. In a graph, later reads see that at once; the variable takes it after a training step."""
        current().assign(self, self.fitted(value))

    def assign_add(self, value: Tensor | np.ndarray | float) -> None:
        """Add `value` to it, by `assign`."""
        self.assign(self + self.fitted(value))

    def assign_key(
        self, axis: Dims, key: Any, key_dim: Dim | Sequence[Dim | None] | None, value: Tensor | float
    ) -> None:
        """Set a part of it to `value`, by `assign`.

        `key` is an index, a slice or a tensor of indices along `axis`, and `key_dim` the dim that `value` has for a
        slice. For several axes, both are lists.
        """
        axes, value = as_dims(axis), rf.cast(rf.convert_to_tensor(value), self.dtype)
        keys = [key] if isinstance(axis, Dim) else key
        key_dims = key_dim if isinstance(key_dim, Sequence) else [key_dim] * len(axes)
        matches = [self._matches(*each, value) for each in zip(axes, keys, key_dims, strict=True)]
        is_chosen = functools.reduce(lambda a, b: rf.combine_bc(a, "and", b), matches)
        summed = [dim for dim in is_chosen.dims if dim not in self.dims]
        spread = rf.where(is_chosen, value, rf.zeros([], dtype=self.dtype), allow_broadcast_all_sources=True)
        count, total = (rf.reduce_sum(x, axis=summed) for x in (is_chosen, spread))
        # An index that occurs several times gets the mean of its values.
        new = total / rf.maximum(count, 1) if rf.is_float_dtype(self.dtype) else total // rf.maximum(count, 1)
        self.assign(rf.where(count > 0, rf.cast(new, self.dtype), self))

    def _matches(self, axis: Dim, key: Any, key_dim: Dim | None, value: Tensor) -> Tensor:
        """For each position along `axis`, and each index in `key`: whether they are the same."""
        if isinstance(key, slice):
            indices = np.arange(axis.dimension, dtype="int32")[key]
            free = (dim for dim in value.dims if dim not in self.dims and dim.size == len(indices))
            key = rf.convert_to_tensor(indices, dims=[key_dim or next(free, Dim(len(indices), name="slice"))])
        elif isinstance(key, int) and key < 0:
            key += axis.dimension
        return rf.compare_bc(rf.range_over_dim(self.find_dim(axis)), "==", key)

    def to(self, *, device: str | None = None, dtype: str | None = None) -> None:
        """Change its `dtype`, before any step has used it. The `device` is only remembered."""
        self.device, self.dtype = device or self.device, dtype or self.dtype
        self._raw = None if self._raw is None else self._raw.astype(self.dtype, copy=False)

    def __copy__(self) -> Parameter:
        """A parameter of its own. One that has no values yet draws its own."""
        if _copies_are_shared.get():
            return self
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        return other

    def __deepcopy__(self, memo: dict[int, Any]) -> Parameter:
        return self.__copy__()


def set_parameter_copy_behavior_ctx(mode: str) -> AbstractContextManager[None]:
    """For a `with` block: choose what a copy of a module gets.

    With the `mode` "copy_init" it has parameters of its own, and with "share" the same ones.

    Example:
        >>> import copy
        >>> norm = rf.LayerNorm(rf.Dim(2, name="features"))
        >>> with rf.set_parameter_copy_behavior_ctx("share"):
        ...     copy.deepcopy(norm).scale is norm.scale
        True
    """
    if mode not in ("copy_init", "share"):
        raise unknown("mode", mode, ["copy_init", "share"])
    return setting(_copies_are_shared, mode == "share")
