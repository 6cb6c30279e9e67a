"""Masks, counts and the replacement of dims."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import returnn_tf.frontend as rf
from returnn_tf.base import UserError
from returnn_tf.frontend.backend import has_other_replicas, primitive, sum_over_replicas
from returnn_tf.frontend.tensor import Dims, Tensor, as_dims
from returnn_tf.tensor import Dim

__all__ = [
    "dim_match_priority_when_needed",
    "last_frame_position_of_dim",
    "masked_fraction_of_shape",
    "num_elements_of_shape",
    "replace_dim",
    "replace_dim_v2",
    "sequence_mask",
    "set_sparse_dim",
]


def sequence_mask(dims: Dims, *, device: str | None = None, like: Tensor | None = None) -> Tensor:
    """A bool tensor that is true for real frames and false for padding.

    Args:
        dims: One dim or several. A position must be real along all of them. The mask lacks those that have no padding.
        device: Has no effect.
        like: Has no effect: all tensors are stored with their padding.

    Example:
        >>> batch = rf.Dim(2, name="batch")
        >>> time = rf.Dim(rf.convert_to_tensor([3, 1], dims=[batch]), name="time")
        >>> rf.sequence_mask(time).copy_transpose([batch, time]).raw_tensor.tolist()
        [[True, True, True], [True, False, False]]
    """
    padded = [dim for dim in as_dims(dims) if dim.need_masking()] or as_dims(dims)[:1]
    return functools.reduce(lambda a, b: rf.combine_bc(a, "and", b), [dim.get_mask() for dim in padded])


def num_elements_of_shape(
    dims: Dims,
    *,
    use_mask: bool = True,
    distributed: bool = False,
    device: str | None = None,
    source: Tensor | None = None,
) -> Any:
    """The number of real positions in the product of `dims`.

    Args:
        dims: One dim or several.
        use_mask: If false, the padding counts too.
        distributed: As for `reduce`.
        device: Has no effect.
        source: Has no effect: all tensors are stored with their padding.

    Returns:
        An int if all dims are static, or else a tensor.

    Example:
        >>> batch = rf.Dim(2, name="batch")
        >>> time = rf.Dim(rf.convert_to_tensor([3, 1], dims=[batch]), name="time")
        >>> rf.num_elements_of_shape([batch, time]).raw_tensor.tolist()
        4
    """
    if distributed and has_other_replicas():
        return sum_over_replicas(rf.cast(rf.convert_to_tensor(num_elements_of_shape(dims, use_mask=use_mask)), "int64"))
    dims = as_dims(dims)
    padded = [dim for dim in dims if use_mask and dim.need_masking()]
    if not padded:
        return math.prod(dim.get_dim_value_tensor() for dim in dims)
    counts = padded[0].get_size_tensor() if len(padded) == 1 else sequence_mask(padded)
    rest = [dim for dim in dims if dim not in (*padded, *counts.dims)]
    total = rf.reduce_sum(counts, axis=[dim for dim in dims if dim in counts.dims], use_mask=False)
    return total * num_elements_of_shape(rest) if rest else total


def masked_fraction_of_shape(dims: Dims, *, inverse: bool = False, device: str | None = None) -> Any:
    """The share of the positions in `dims` that are real and not padding.

    Args:
        dims: One dim or several.
        inverse: Give 1 divided by the share.
        device: Has no effect.

    Example:
        >>> batch = rf.Dim(2, name="batch")
        >>> time = rf.Dim(rf.convert_to_tensor([3, 1], dims=[batch]), name="time")
        >>> print(rf.masked_fraction_of_shape([batch, time]).raw_tensor.round(2))
        0.67
    """
    if not any(dim.need_masking() for dim in as_dims(dims)):
        return 1
    real, padded = num_elements_of_shape(dims), num_elements_of_shape(dims, use_mask=False)
    return padded / real if inverse else real / padded


def last_frame_position_of_dim(dim: Dim, *, device: str | None = None, allow_scalar_on_cpu: bool = True) -> Any:
    """The index of each sequence's last frame along `dim`, or 0 if it has none. For a static dim, an int.

    `device` and `allow_scalar_on_cpu` have no effect.

    Example:
        >>> batch = rf.Dim(2, name="batch")
        >>> time = rf.Dim(rf.convert_to_tensor([3, 1], dims=[batch]), name="time")
        >>> rf.last_frame_position_of_dim(time).raw_tensor.tolist()
        [2, 0]
    """
    if dim.size is not None:
        return max(dim.size - 1, 0)
    return set_sparse_dim(rf.maximum(dim.get_size_tensor() - 1, 0), dim)


def set_sparse_dim(source: Tensor, sparse_dim: Dim | None) -> Tensor:
    """The values of `source` as labels of `sparse_dim` or, with None, as plain numbers.

    Example:
        >>> labels = rf.set_sparse_dim(rf.convert_to_tensor([2, 0]), rf.Dim(3, name="classes"))
        >>> labels.sparse_dim.dimension
        3
    """
    if source.sparse_dim is sparse_dim:
        return source
    result = source.copy()
    result.sparse_dim = sparse_dim
    return result


def dim_match_priority_when_needed(dim: Dim, *other_dims: Dim) -> Dim:
    """`dim` or, if it is among `other_dims`, a stand-in that functions find first when they look for `dim`.

    No tensor can have a dim twice. A square weight matrix takes the stand-in as its input axis.

    Example:
        >>> features = rf.Dim(2, name="features")
        >>> x = rf.convert_to_tensor([1, 0], dims=[features])
        >>> inputs = rf.dim_match_priority_when_needed(features, features)
        >>> weight = rf.convert_to_tensor([[1, 2], [3, 4]], dims=[inputs, features])
        >>> rf.matmul(x, weight, reduce=features).raw_tensor.tolist()
        [1, 2]
    """
    return dim.copy(match_priority=1) if dim in other_dims else dim


def replace_dim(source: Tensor, *, in_dim: Dim, out_dim: Dim | None = None) -> tuple[Tensor, Dim]:
    """The same values along another dim of the same size.

    Args:
        source: The input.
        in_dim: The dim to replace.
        out_dim: The dim to put in its place; by default a new one. If it has no lengths yet, it takes those of
            `in_dim`.

    Returns:
        The result and `out_dim`.

    Example:
        >>> time = rf.Dim(2, name="time")
        >>> x = rf.convert_to_tensor([1, 2], dims=[time])
        >>> keys, key_time = rf.replace_dim(x, in_dim=time)
        >>> keys.dims == (key_time,), key_time == time
        (True, False)
    """
    in_dim = source.find_dim(in_dim)
    out_dim = out_dim or in_dim.copy(same_as_self=False, description=f"{in_dim.name}:copy")
    if out_dim is in_dim:
        return source, out_dim
    if None not in (in_dim.size, out_dim.size) and in_dim.size != out_dim.size:
        raise UserError(f"the dim {out_dim} cannot replace {in_dim}.", "rf.replace_dim_v2 cuts or pads.")
    result = primitive("reinterpret_data", source, set_dim_tags={in_dim: out_dim})
    return following(result, source, in_dim, out_dim), out_dim


def with_padding_computed(x: Tensor, dims: Sequence[Dim]) -> Tensor:
    """`x`, for a call that takes its padding along `dims` for real. The layers that made it then skip no frames."""
    if not any(dim.need_masking() for dim in dims):
        return x
    return primitive("reinterpret_data", x, set_dim_tags={}, reads_padding=True)


def replace_dim_v2(
    source: Tensor, *, in_dim: Dim, out_dim: Dim, allow_expand: bool = True, allow_shrink: bool = True
) -> Tensor:
    """The values along a dim of another size: each sequence is cut off, or continued with zeros.

    Args:
        source: The input.
        in_dim: The dim to replace.
        out_dim: The dim to put in its place.
        allow_expand: If false, it is an error if `out_dim` is wider.
        allow_shrink: If false, it is an error if `out_dim` is narrower.

    Example:
        >>> time = rf.Dim(2, name="time")
        >>> x = rf.convert_to_tensor([1, 2], dims=[time])
        >>> rf.replace_dim_v2(x, in_dim=time, out_dim=rf.Dim(4, name="longer")).raw_tensor.tolist()
        [1, 2, 0, 0]
    """
    for allowed, kind, verb in [(allow_expand, ">=", "expand"), (allow_shrink, "<=", "shrink")]:
        if not allowed:
            fits = rf.compare(in_dim.get_dim_value_tensor(), kind, out_dim.get_dim_value_tensor())
            rf.assert_(fits, f"replace_dim_v2 may not {verb} {in_dim} to {out_dim}.")
    return source if in_dim is out_dim else cropped(with_padding_of(source, in_dim), in_dim, 0, out_dim)


def with_padding_of(x: Tensor, axis: Dim, value: float = 0) -> Tensor:
    """`x` with `value` after each sequence's end. Unlike `copy_masked` it gains no dim: where the lengths depend on
    one that `x` lacks, as after picking one hypothesis of a beam, the longest of them counts."""
    if not axis.need_masking():
        return x
    sizes = axis.get_size_tensor()
    sizes = rf.reduce_max(sizes, axis=[dim for dim in sizes.dims if dim not in x.dims])
    is_real = rf.compare_bc(rf.range_over_dim(axis), "<", sizes)
    return rf.where(is_real, x, np.dtype(x.dtype).type(value).item()).copy_transpose(x.dims)


def cropped(x: Tensor, axis: Dim, start: int, out_dim: Dim, value: float = 0) -> Tensor:
    """The frames from `start`, which may be negative, as many as `out_dim` holds. Those outside are `value`."""
    axis = x.find_dim(axis)
    return following(primitive("crop", x, axis=axis, start=start, new_dim=out_dim, value=value), x, axis, out_dim)


def following(result: Tensor, source: Tensor, old: Dim, new: Dim) -> Tensor:
    """`result`, whose features are `new` if those of `source` were `old`."""
    if source.marked_feature_dim is old:
        result.feature_dim = new
    return result
