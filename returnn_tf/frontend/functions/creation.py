"""Make tensors from Python values and from dims."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import returnn_tf.frontend as rf
from returnn_tf.base import UserError
from returnn_tf.frontend.backend import primitive
from returnn_tf.frontend.tensor import Tensor, as_array, as_dims, is_of_step
from returnn_tf.tensor import Dim

__all__ = [
    "cast",
    "constant",
    "convert_to_tensor",
    "copy",
    "fill",
    "full",
    "linspace_over_dim",
    "ones",
    "ones_like",
    "range_over_dim",
    "range_over_dim_strided",
    "range_over_merged_dims",
    "zeros",
    "zeros_like",
]


def convert_to_tensor(
    value: Any,
    *,
    dims: Sequence[Dim] | None = None,
    dtype: str | None = None,
    sparse_dim: Dim | None = None,
    feature_dim: Dim | None = None,
    device: str | None = None,
    name: str | None = None,
    shape: Sequence[Dim] | None = None,
    keep_scalar_on_cpu: bool = False,
) -> Tensor:
    """Make a tensor of a number, a list or a NumPy array. A graph takes it in as a constant.

    Args:
        value: The values. A `Tensor` is returned as it is.
        dims: One dim for each axis; by default new static ones.
        dtype: By default that of the array, and for Python's numbers the default int or float dtype.
        sparse_dim: The dim of the classes, if the values are labels.
        feature_dim: Which of `dims` holds the features.
        device: Only remembered, as the tensor's `device`.
        name: The name that messages show.
        shape: Another name for `dims`.
        keep_scalar_on_cpu: Has no effect.

    Example:
        >>> time = rf.Dim(3, name="time")
        >>> x = rf.convert_to_tensor([1, 2, 3], dims=[time])
        >>> x.dims == (time,), x.dtype
        (True, 'int32')
    """
    if isinstance(value, Tensor):
        return value
    dims = shape if dims is None else dims
    if is_of_step(value) and dims is not None:
        return Tensor(name or "result", dims, dtype, sparse_dim=sparse_dim, feature_dim=feature_dim, raw_tensor=value)
    array = as_array(value)
    if array.dtype.kind not in "biufc":
        raise UserError(f"expected a tensor, a number or an array, not {value!r:.60}.")
    if dtype is None and not hasattr(value, "dtype"):
        dtype = {"i": rf.get_default_int_dtype(), "f": rf.get_default_float_dtype()}.get(array.dtype.kind)
    if dims is None:
        dims = [Dim(size, name=f"axis{axis}") for axis, size in enumerate(array.shape)]
    x = Tensor(name or "constant", dims, dtype, sparse_dim=sparse_dim, feature_dim=feature_dim, raw_tensor=array)
    return rf.copy_to_device(x, device)


def full(
    *,
    dims: Sequence[Dim],
    fill_value: Tensor | float,
    dtype: str | None = None,
    sparse_dim: Dim | None = None,
    feature_dim: Dim | None = None,
    device: str | None = None,
    like: Tensor | None = None,
) -> Tensor:
    """A tensor with the same value everywhere.

    Args:
        dims: Its dims, static or dynamic.
        fill_value: A number, or a tensor without dims.
        dtype: By default that of `fill_value`, or "int32" with a `sparse_dim`.
        sparse_dim: The dim of the classes, if the value is a label.
        feature_dim: Which of `dims` holds the features.
        device: Only remembered, as the tensor's `device`.
        like: Has no effect, as there is one layout of tensors.

    Example:
        >>> rf.full(dims=[rf.Dim(2, name="time")], fill_value=7).raw_tensor.tolist()
        [7, 7]
    """
    value = convert_to_tensor(fill_value, dtype=dtype or ("int32" if sparse_dim else None))
    if value.dims:
        raise UserError(f"the fill value must be a scalar, not {value}.", "Use rf.convert_to_tensor.")
    if isinstance(fill_value, Tensor):
        x = rf.expand_dims(cast(value, dtype or value.dtype), dims).copy()
    else:
        x = primitive("constant", value=value.raw_tensor.item(), shape=as_dims(dims), dtype=value.dtype)
    x.sparse_dim, x.feature_dim = sparse_dim, feature_dim
    return rf.copy_to_device(x, device)


fill = full


def constant(fill_value: Tensor | float, *, dims: Sequence[Dim], **options: Any) -> Tensor:
    """A tensor over `dims` with `fill_value` everywhere. The `options` are those of `full`.

    Example:
        >>> rf.constant(7, dims=[rf.Dim(2, name="time")]).raw_tensor.tolist()
        [7, 7]
    """
    return full(dims=dims, fill_value=fill_value, **options)


def zeros(dims: Sequence[Dim], **options: Any) -> Tensor:
    """A tensor of zeros over `dims`, by default floats. The `options` are those of `full`.

    Example:
        >>> rf.zeros([rf.Dim(2, name="time")]).raw_tensor.tolist()
        [0.0, 0.0]
    """
    return full(dims=dims, fill_value=0.0, **options)


def ones(dims: Sequence[Dim], **options: Any) -> Tensor:
    """A tensor of ones over `dims`, by default floats. The `options` are those of `full`.

    Example:
        >>> rf.ones([rf.Dim(2, name="time")], dtype="int32").raw_tensor.tolist()
        [1, 1]
    """
    return full(dims=dims, fill_value=1.0, **options)


def zeros_like(other: Tensor) -> Tensor:
    """Zeros with the dims and the dtype of `other`.

    Example:
        >>> rf.zeros_like(rf.convert_to_tensor([4, 5])).raw_tensor.tolist()
        [0, 0]
    """
    return zeros(other.dims, dtype=other.dtype, sparse_dim=other.sparse_dim, feature_dim=other.marked_feature_dim)


def ones_like(other: Tensor) -> Tensor:
    """Ones with the dims and the dtype of `other`.

    Example:
        >>> rf.ones_like(rf.convert_to_tensor([4, 5])).raw_tensor.tolist()
        [1, 1]
    """
    return ones(other.dims, dtype=other.dtype, sparse_dim=other.sparse_dim, feature_dim=other.marked_feature_dim)


def copy(tensor: Tensor) -> Tensor:
    """A new `Tensor` with the values of `tensor`, whose `sparse_dim` and `feature_dim` can be set apart.

    Example:
        >>> x = rf.convert_to_tensor([0, 1])
        >>> labels = rf.copy(x)
        >>> labels.sparse_dim = rf.Dim(2, name="classes")
        >>> x.sparse, labels.sparse
        (False, True)
    """
    return tensor.copy()


def cast(tensor: Tensor, dtype: str) -> Tensor:
    """The values of `tensor` in another `dtype`. Floats become integers by dropping the fraction.

    Example:
        >>> rf.cast(rf.convert_to_tensor([1.7, -1.7]), "int32").raw_tensor.tolist()
        [1, -1]
    """
    return tensor if tensor.dtype == dtype else primitive("cast", tensor, dtype=dtype)


def range_over_dim(dim: Dim, *, dtype: str | None = None, device: str | None = None) -> Tensor:
    """The positions 0, 1, 2, ... along a dim.

    Args:
        dim: The dim. Integer positions have it as their `sparse_dim`.
        dtype: By default "int32".
        device: Only remembered, as the tensor's `device`.

    Example:
        >>> rf.range_over_dim(rf.Dim(3, name="time")).raw_tensor.tolist()
        [0, 1, 2]
    """
    positions = primitive("range_in_axis", axis=as_dims(dim)[0])
    positions.sparse_dim = dim
    return rf.copy_to_device(cast(positions, dtype or "int32"), device)


def range_over_dim_strided(
    dim: Dim, *, stride: int | Tensor, out_dim: Dim | None = None, dtype: str | None = None, device: str | None = None
) -> tuple[Tensor, Dim]:
    """The positions 0, `stride`, 2 * `stride`, ... below the length of `dim`.

    `dtype` is the type of the positions. `device` has no effect.

    Returns:
        The positions and their dim, which is `out_dim` if that is given.

    Example:
        >>> positions, _ = rf.range_over_dim_strided(rf.Dim(5, name="time"), stride=2)
        >>> positions.raw_tensor.tolist()
        [0, 2, 4]
    """
    if isinstance(stride, Tensor):
        strided = Dim(rf.ceil_divide(dim.get_size_tensor(), stride), name=f"{dim.name}:strided")
    else:
        strided = dim.ceildiv(stride)
    return rf.replace_dim(
        range_over_dim(strided, dtype=dtype, device=device) * stride, in_dim=strided, out_dim=out_dim or strided
    )


def range_over_merged_dims(dims: Sequence[Dim], *, dtype: str | None = None, device: str | None = None) -> Tensor:
    """The position of each entry in the flattened `dims`, padding included.

    `dtype` is by default "int32". `device` has no effect.

    Example:
        >>> rf.range_over_merged_dims([rf.Dim(2, name="rows"), rf.Dim(3, name="columns")]).raw_tensor.tolist()
        [[0, 1, 2], [3, 4, 5]]
    """
    positions = convert_to_tensor(0)
    for dim in dims:
        positions = rf.combine_bc(positions * dim.get_dim_value_tensor(), "+", range_over_dim(dim))
    return rf.copy_to_device(cast(rf.set_sparse_dim(positions, None), dtype or "int32"), device)


def linspace_over_dim(
    dim: Dim,
    start: Tensor | float = 0.0,
    end: Tensor | float = 1.0,
    *,
    dtype: str | None = None,
    device: str | None = None,
) -> Tensor:
    """Even steps along `dim`, from `start` at the first frame towards `end`, which would follow each sequence's last.

    `dtype` is the type of the result. `device` has no effect.

    Example:
        >>> rf.linspace_over_dim(rf.Dim(4, name="time"), 0.0, 2.0).raw_tensor.tolist()
        [0.0, 0.5, 1.0, 1.5]
    """
    steps = rf.maximum(dim.get_size_tensor(), 1)
    share = rf.combine_bc(range_over_dim(dim, dtype=dtype or rf.get_default_float_dtype()), "/", steps)
    return rf.copy_to_device(rf.lerp(start, end, share, allow_broadcast_all_sources=True), device)
