"""NumPy primitives that move values around."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from returnn_tf.base import UserError
from returnn_tf.frontend.numpy_backend.arrays import (
    grouped,
    infer,
    is_known,
    limits,
    made,
    sizes,
    ungrouped,
    values,
    width,
)
from returnn_tf.frontend.tensor import Tensor
from returnn_tf.tensor import Dim

__all__ = [
    "crop",
    "expand_dims",
    "gather",
    "join",
    "reinterpret_data",
    "reshape",
    "scatter_nd",
    "split",
    "top_k",
    "transpose",
]


def _replaced(dims: Sequence[Dim], old: Dim, *new: Dim) -> list[Dim]:
    return [each for dim in dims for each in (new if dim is old else [dim])]


def transpose(x: Tensor, *, perm: Sequence[Dim]) -> Tensor:
    return made(values(x, perm), perm)


def expand_dims(x: Tensor, *, dim: Dim) -> Tensor:
    return made(np.repeat(values(x)[..., None], width(dim), -1), [*x.dims, dim])


def reshape(x: Tensor, *, in_dims: Sequence[Dim], out_dims: Sequence[Dim]) -> Tensor:
    rest = x.remaining_dims(in_dims)
    position = min((x.dims.index(dim) for dim in in_dims), default=len(rest))
    before, after = rest[:position], rest[position:]
    return ungrouped(values(x, [*before, *in_dims, *after]), [*before, *out_dims, *after])


def reinterpret_data(x: Tensor, *, set_dim_tags: Mapping[Dim, Dim], reads_padding: bool = False) -> Tensor:
    for old, new in set_dim_tags.items():
        if sizes(old).dims or not (is_known(new) and sizes(new).dims):
            infer(new, sizes(old), width(old))
        if any((values(sizes(a)) > width(b)).any() for a, b in [(old, new), (new, old)]):
            raise UserError(f"the dim {new} cannot replace {old}: their lengths differ.")
        x = crop(x, axis=old, start=0, new_dim=new, value=0)
    return x


def crop(x: Tensor, *, axis: Dim, start: int, new_dim: Dim, value: float) -> Tensor:
    array, left = np.moveaxis(values(x), x.dims.index(axis), 0), max(-start, 0)
    result = np.full([width(new_dim), *array.shape[1:]], value, array.dtype)
    kept = array[max(start, 0) :][: max(len(result) - left, 0)]
    result[left : left + len(kept)] = kept
    return made(np.moveaxis(result, 0, x.dims.index(axis)), _replaced(x.dims, axis, new_dim))


def split(x: Tensor, *, axis: Dim, out_dims: Sequence[Dim]) -> list[Tensor]:
    arrays = np.split(values(x), np.cumsum([width(dim) for dim in out_dims[:-1]]), x.dims.index(axis))
    return [x, *(made(array, _replaced(x.dims, axis, dim)) for array, dim in zip(arrays, out_dims, strict=True))]


def join(*sources: Tensor, axes: Sequence[Dim], new_dim: Dim) -> Tensor:
    dims = sources[0].dims
    arrays = [values(x, _replaced(dims, axes[0], axis)) for x, axis in zip(sources, axes, strict=True)]
    return made(np.concatenate(arrays, dims.index(axes[0])), _replaced(dims, axes[0], new_dim))


def gather(x: Tensor, *, position: Tensor, axis: Dim) -> Tensor:
    shared = [dim for dim in x.remaining_dims(axis) if dim in position.dims]
    new, rest = position.remaining_dims(shared), x.remaining_dims([*shared, axis])
    array, indices = grouped(x, shared, [axis], rest), grouped(position, shared, new)
    if axis.is_dynamic and not array.shape[1]:  # as in a graph, where empty sequences have a frame of padding
        array = np.zeros([len(array), 1, array.shape[2]], array.dtype)
    if (outside := (indices < 0) | (indices >= array.shape[1])).any():
        raise UserError(f"the index {indices[outside][0]} is outside of the dim {axis}.")
    return ungrouped(array[np.arange(len(array))[:, None], indices], [*shared, *new, *rest])


def scatter_nd(x: Tensor, *, position: Tensor, position_axis: Dim, out_spatial_dim: Dim, mode: str) -> Tensor:
    shared = position.remaining_dims(position_axis)
    rest = x.remaining_dims(position.dims)
    array, indices = grouped(x, shared, [position_axis], rest), grouped(position, shared, [position_axis])
    if (indices >= width(out_spatial_dim)).any():
        raise UserError(f"the index {indices.max()} is outside of the dim {out_spatial_dim}.")
    neutral = 0 if mode == "sum" else getattr(limits(x.dtype), "min" if mode == "max" else "max")
    result = np.full([len(array), width(out_spatial_dim), array.shape[2]], neutral, x.dtype)
    rows, frames = np.nonzero(indices >= 0)
    function = {"sum": np.add, "max": np.maximum, "min": np.minimum}[mode]
    function.at(result, (rows, indices[rows, frames]), array[rows, frames])
    return ungrouped(result, [*shared, out_spatial_dim, *rest])


def top_k(x: Tensor, *, axis: Dim, k_dim: Dim) -> tuple[Tensor, Tensor]:
    rest = x.remaining_dims(axis)
    array, k = values(x, [*rest, axis]), width(k_dim)
    if k > array.shape[-1]:
        raise UserError(f"the dim {axis} has fewer than {k} entries.")
    # Sorted in reverse, so that of equal values the first comes first.
    order = (array.shape[-1] - 1 - np.argsort(array[..., ::-1], kind="stable"))[..., ::-1][..., :k]
    return made(np.take_along_axis(array, order, -1), [*rest, k_dim]), made(order, [*rest, k_dim], "int32")
