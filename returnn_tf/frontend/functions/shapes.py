"""Merge, split, add and join axes."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence

import returnn_tf.frontend as rf
from returnn_tf.base import UserError
from returnn_tf.frontend import lengths
from returnn_tf.frontend.backend import current, primitive, primitive_with_parts
from returnn_tf.frontend.functions.arithmetic import promoted
from returnn_tf.frontend.functions.dims import cropped, following, with_padding_computed, with_padding_of
from returnn_tf.frontend.settings import masks_padding
from returnn_tf.frontend.tensor import Tensor, as_dims
from returnn_tf.tensor import Dim

__all__ = [
    "concat",
    "concat_features",
    "cum_concat_step",
    "expand_dim",
    "expand_dims",
    "merge_dims",
    "reshape",
    "split",
    "split_dims",
    "squeeze",
    "stack",
    "unstack",
]


def expand_dim(source: Tensor, dim: Dim) -> Tensor:
    """`source` repeated along the new axis `dim`.

    Example:
        >>> rf.expand_dim(rf.convert_to_tensor(7), rf.Dim(2, name="beam")).raw_tensor.tolist()
        [7, 7]
    """
    return primitive("expand_dims", source, dim=dim)


def expand_dims(source: Tensor, dims: Sequence[Dim]) -> Tensor:
    """`source` repeated along each of the new axes `dims`.

    Example:
        >>> batch, beam = rf.Dim(2, name="batch"), rf.Dim(3, name="beam")
        >>> rf.expand_dims(rf.convert_to_tensor(7), [batch, beam]).dims_set == {batch, beam}
        True
    """
    return functools.reduce(expand_dim, dims, source)


def having(x: Tensor, dims: Sequence[Dim]) -> Tensor:
    """`x` repeated along those of `dims` that it lacks."""
    return expand_dims(x, [dim for dim in dict.fromkeys(dims) if dim not in x.dims])


def laid_out(x: Tensor, dims: Sequence[Dim]) -> Tensor:
    """`x` with just these axes, in this order."""
    return having(x, dims).copy_transpose(dims)


def squeeze(source: Tensor, axis: Dim) -> Tensor:
    """`source` without the dim `axis`, whose size is 1.

    Example:
        >>> channel = rf.Dim(1, name="channel")
        >>> x = rf.convert_to_tensor([7], dims=[channel])
        >>> rf.squeeze(x, channel).raw_tensor.tolist()
        7
    """
    return reshape(source, [axis], [])


def reshape(source: Tensor, in_dims: Sequence[Dim], out_dims: Sequence[Dim]) -> Tensor:
    """The values of `source` along `in_dims`, flattened in this order with their padding, laid out as `out_dims`.

    Example:
        >>> features = rf.Dim(4, name="features")
        >>> x = rf.convert_to_tensor([1, 2, 3, 4], dims=[features])
        >>> rf.reshape(x, [features], [rf.Dim(2, name="rows"), rf.Dim(2, name="columns")]).raw_tensor.tolist()
        [[1, 2], [3, 4]]
    """
    return reshaped(with_padding_computed(source, as_dims(in_dims)), in_dims, out_dims)


def reshaped(source: Tensor, in_dims: Sequence[Dim], out_dims: Sequence[Dim]) -> Tensor:
    """`reshape`, for a caller that keeps track of the padding."""
    in_dims, out_dims = [source.find_dim(dim) for dim in as_dims(in_dims)], as_dims(out_dims)
    sizes = [[dim.dimension for dim in dims] for dims in (in_dims, out_dims)]
    if None not in sizes[0] + sizes[1] and math.prod(sizes[0]) != math.prod(sizes[1]):
        raise UserError(f"the dims {in_dims} of {source} cannot be reshaped into {out_dims}.")
    result = primitive("reshape", source, in_dims=in_dims, out_dims=out_dims)
    if source.marked_feature_dim in in_dims and out_dims:
        result.feature_dim = out_dims[-1]
    return result


def flattened(x: Tensor, dims: Sequence[Dim], out_dim: Dim | None = None) -> tuple[Tensor, Dim]:
    """`x` with one axis for `dims`. It counts their padding as real, unless there is only one."""
    if len(dims) == 1 and out_dim is None:
        return x, dims[0]
    out_dim = out_dim or Dim(rf.num_elements_of_shape(dims, use_mask=False), name="*".join(dim.name for dim in dims))
    return reshaped(x, dims, [out_dim]), out_dim


def _lengths_depend_on_each_other(dims: Sequence[Dim]) -> bool:
    return any(dim.need_masking() and dim.get_size_tensor().dims_set & set(dims) for dim in dims)


def merge_dims(source: Tensor, *, dims: Sequence[Dim], out_dim: Dim | None = None) -> tuple[Tensor, Dim]:
    """Flatten several dims into one, with each sequence's real frames first. Batch and time merge with their padding.

    Args:
        source: The input.
        dims: The dims to merge. The last varies fastest.
        out_dim: The merged dim, if it exists already.

    Returns:
        The result and the merged dim.

    Example:
        >>> x = rf.convert_to_tensor([[1, 2], [3, 4]])
        >>> flat, _ = rf.merge_dims(x, dims=x.dims)
        >>> flat.raw_tensor.tolist()
        [1, 2, 3, 4]
    """
    dims = as_dims(dims)
    if len(dims) == 1:
        return rf.replace_dim(source, in_dim=dims[0], out_dim=out_dim or dims[0])
    if not dims or _lengths_depend_on_each_other(dims):
        result, merged = flattened(with_padding_computed(source, dims), dims)
    elif any(dim.need_masking() for dim in dims[1:]):
        flat, flat_dim = flattened(source, dims)
        merged = functools.reduce(operator.mul, dims)
        position, rest, scale = rf.convert_to_tensor(0), rf.range_over_dim(merged), 1
        for dim in dims[::-1]:
            size = rf.maximum(dim.get_size_tensor(), 1)
            position = rf.combine_bc(position, "+", rf.combine_bc(rest, "%", size) * scale)
            rest, scale = rf.combine_bc(rest, "//", size), scale * dim.get_dim_value_tensor()
        result = rf.gather(flat, indices=position, axis=flat_dim)
    else:
        product = functools.reduce(operator.mul, dims)
        result, merged = flattened(source, dims, out_dim if out_dim and out_dim.size is not None else product)
    return rf.replace_dim(result, in_dim=merged, out_dim=out_dim or merged)


def filled_outside(x: Tensor, is_inside: Tensor, value: float) -> Tensor:
    """`x` in its own layout and dtype, with `value` wherever `is_inside` is false."""
    fill = rf.convert_to_tensor("") if x.dtype == "string" else rf.constant(value, dims=[], dtype=x.dtype)
    result = rf.where(is_inside, x, fill).copy_transpose(x.dims)
    result.sparse_dim, result.feature_dim = x.sparse_dim, x.marked_feature_dim
    return result


def split_dims(
    source: Tensor,
    *,
    axis: Dim,
    dims: Sequence[Dim],
    pad_to_multiples: bool | None = None,
    pad_value: float | None = None,
) -> Tensor:
    """Split one dim into several: the inverse of `merge_dims`.

    Args:
        source: The input.
        axis: The dim to split.
        dims: The new dims. The last varies fastest. One may have no lengths yet, and then takes the rest.
        pad_to_multiples: Pad `axis` so that it fits. That is the default if a dim takes the rest.
        pad_value: What to pad with; by default 0.

    Example:
        >>> features = rf.Dim(4, name="features")
        >>> x = rf.convert_to_tensor([1, 2, 3, 4], dims=[features])
        >>> heads, width = rf.Dim(2, name="heads"), rf.Dim(2, name="width")
        >>> rf.split_dims(x, axis=features, dims=[heads, width]).raw_tensor.tolist()
        [[1, 2], [3, 4]]
    """
    dims = as_dims(dims)
    for dim in dims:
        if dim.size is None and (dim in lengths.inferred or not current().knows(dim)):
            rest = axis.ceildiv(math.prod(other.size or 1 for other in dims))
            if all(other.size is not None for other in dims if other is not dim):
                rf.replace_dim(rf.range_over_dim(rest), in_dim=rest, out_dim=dim)
                pad_to_multiples = pad_to_multiples is not False
    if axis.need_masking() and any(dim.need_masking() for dim in dims[1:]):
        position = rf.convert_to_tensor(0)
        for dim in dims:
            position = rf.combine_bc(rf.combine_bc(position, "*", dim.get_size_tensor()), "+", rf.range_over_dim(dim))
        frames = rf.gather(source, indices=position, axis=axis, clip_to_valid=True)
        if not (pad_to_multiples or masks_padding()):
            return frames
        is_inside = rf.compare_bc(position, "<", axis.get_size_tensor())
        return filled_outside(frames, is_inside, pad_value or 0)
    if pad_to_multiples or axis.need_masking():
        if pad_to_multiples or masks_padding():
            source = with_padding_of(source, axis, pad_value or 0)
        room = Dim(rf.num_elements_of_shape(dims, use_mask=False), name=f"{axis.name}:padded")
        source, axis = cropped(source, axis, 0, room, pad_value or 0), room
    return reshaped(source, [axis], dims)


def split(source: Tensor, *, axis: Dim, out_dims: Sequence[Dim]) -> tuple[Tensor, ...]:
    """Cut `source` along `axis` into consecutive parts, one for each of `out_dims`: the inverse of `concat`.

    Example:
        >>> features = rf.Dim(3, name="features")
        >>> x = rf.convert_to_tensor([1, 2, 3], dims=[features])
        >>> parts = rf.split(x, axis=features, out_dims=[rf.Dim(1, name="first"), rf.Dim(2, name="rest")])
        >>> [part.raw_tensor.tolist() for part in parts]
        [[1], [2, 3]]
    """
    sizes = [dim.dimension for dim in out_dims]
    if None not in [axis.size, *sizes] and sum(sizes) != axis.size:
        raise UserError(f"{axis} cannot be split into {list(out_dims)}.")
    if len(out_dims) > 1 and None not in [axis.size, *sizes]:  # One op, whose gradient fills no tensor with zeros.
        source.find_dim(axis)
        names = [str(index) for index in range(len(out_dims))]
        _, *parts = primitive_with_parts("split", names, source, axis=axis, out_dims=list(out_dims))
        for part, dim in zip(parts, out_dims, strict=True):
            part.sparse_dim = source.sparse_dim
            part.feature_dim = dim if source.marked_feature_dim is axis else source.marked_feature_dim
        return tuple(parts)
    parts, start = [], 0
    for dim in out_dims:
        parts.append(rf.slice(source, axis=axis, start=start, size=dim)[0])
        start = start + dim.get_size_tensor_or_int()
    return tuple(parts)


def concat(
    *sources: tuple[Tensor, Dim],
    allow_broadcast: bool = False,
    out_dim: Dim | None = None,
    handle_dynamic_dims: bool | None = None,
) -> tuple[Tensor, Dim]:
    """Join tensors along one axis. Each part follows the real frames before it.

    Args:
        sources: Pairs of a tensor and the dim to join it along.
        allow_broadcast: Allow that the tensors differ in their other dims.
        out_dim: The joined dim, if it exists already.
        handle_dynamic_dims: If false, each part follows the padding before it, which then counts as real.

    Returns:
        The result and the joined dim.

    Example:
        >>> a, b = rf.convert_to_tensor([1, 2]), rf.convert_to_tensor([3])
        >>> joined, _ = rf.concat((a, a.dims[0]), (b, b.dims[0]))
        >>> joined.raw_tensor.tolist()
        [1, 2, 3]
    """
    tensors, axes = promoted(*(x for x, _ in sources)), [x.find_dim(axis) for x, axis in sources]
    others = list(dict.fromkeys(dim for x, axis in zip(tensors, axes, strict=True) for dim in x.remaining_dims(axis)))
    if not allow_broadcast and any(len(x.dims) <= len(others) for x in tensors):
        raise UserError(f"{tensors} differ in more than the axes {axes}.", "If that is meant, set allow_broadcast.")
    has_gaps = any(axis.need_masking() for axis in axes[:-1])
    parts = [Dim(axis.get_dim_value_tensor(), name="padded") if axis.need_masking() else axis for axis in axes[:-1]]
    joined = functools.reduce(operator.add, [*parts, axes[-1]])
    if out_dim and out_dim.size is not None and out_dim.size == joined.size:
        joined = out_dim
    if has_gaps and handle_dynamic_dims is False:
        tensors[0] = with_padding_computed(tensors[0], axes[:-1])
    result = primitive("join", *(having(x, others) for x in tensors), axes=axes, new_dim=joined)
    result = following(result, tensors[0], axes[0], joined)
    if has_gaps and handle_dynamic_dims is not False:
        result, joined = _without_gaps(result, joined, axes)
    return rf.replace_dim(result, in_dim=joined, out_dim=out_dim or joined)


def _without_gaps(x: Tensor, joined: Dim, parts: Sequence[Dim]) -> tuple[Tensor, Dim]:
    out_dim = functools.reduce(operator.add, parts)
    target = position = rf.range_over_dim(out_dim)
    end = rf.convert_to_tensor(0)
    for dim in parts[:-1]:
        end = rf.combine_bc(end, "+", dim.get_size_tensor())
        gap = rf.where(rf.compare_bc(target, ">=", end), dim.get_dim_value_tensor() - dim.get_size_tensor(), 0)
        position = rf.combine_bc(position, "+", gap)
    return rf.gather(x, indices=position, axis=joined, clip_to_valid=True), out_dim


def concat_features(*sources: Tensor, allow_broadcast: bool = False) -> Tensor:
    """Join `sources` along their feature dims. With `allow_broadcast` they may differ in their other dims.

    Example:
        >>> rf.concat_features(rf.convert_to_tensor([1, 2]), rf.convert_to_tensor([3])).raw_tensor.tolist()
        [1, 2, 3]
    """
    result, dim = concat(*((x, x.feature_dim) for x in sources), allow_broadcast=allow_broadcast)
    result.feature_dim = dim
    return result


def cum_concat_step(
    source: Tensor, *, prev_accum: Tensor, axis: Dim, out_spatial_dim: Dim | None = None
) -> tuple[Tensor, Dim]:
    """Append one frame to each sequence, as a decoder does in each step.

    Args:
        source: The new frame.
        prev_accum: The frames so far.
        axis: Their dim.
        out_spatial_dim: The longer dim, if it exists already.

    Returns:
        The frames and their dim.

    Example:
        >>> time = rf.Dim(2, name="time")
        >>> labels = rf.convert_to_tensor([1, 2], dims=[time])
        >>> labels, time = rf.cum_concat_step(rf.convert_to_tensor(3), prev_accum=labels, axis=time)
        >>> labels.raw_tensor.tolist()
        [1, 2, 3]
    """
    one = Dim(1, name="step")
    parts = (prev_accum, axis), (expand_dim(source, one), one)
    result, dim = concat(*parts, allow_broadcast=True, handle_dynamic_dims=False)
    if axis.need_masking():  # Filling the padding with the frame takes far fewer ops than closing the gap.
        result, dim = rf.replace_dim(result, in_dim=dim, out_dim=axis + 1)
        is_old = rf.compare_bc(rf.range_over_dim(dim), "<", axis.get_size_tensor())
        result = having(result, is_old.dims)
        result = rf.where(is_old, result, source).copy_transpose(result.dims)
    # A dim of its own, because the formulas of a long search would nest without end.
    return rf.replace_dim(result, in_dim=dim, out_dim=out_spatial_dim or _named_like(dim, axis))


def _named_like(dim: Dim, other: Dim) -> Dim:
    return dim.copy(same_as_self=False, description=other.name)


def stack(sources: Sequence[Tensor], *, out_dim: Dim | None = None) -> tuple[Tensor, Dim]:
    """Stack `sources`, which have the same dims, along a new axis.

    Returns:
        The result and the new dim, which is `out_dim` if that is given.

    Example:
        >>> stacked, _ = rf.stack([rf.convert_to_tensor(1), rf.convert_to_tensor(2)])
        >>> stacked.raw_tensor.tolist()
        [1, 2]
    """
    one = Dim(1, name="item")
    out_dim = out_dim or Dim(len(sources), name="stack")
    if not sources or out_dim.size not in (None, len(sources)):
        raise UserError(f"cannot stack {len(sources)} tensors along {out_dim}.")
    frames = [(expand_dim(x, one).copy_transpose([one, *x.dims]), one) for x in sources]
    return concat(*frames, out_dim=out_dim)


def unstack(source: Tensor, *, axis: Dim) -> tuple[Tensor, ...]:
    """The slices of `source` along the static dim `axis`: the inverse of `stack`.

    Example:
        >>> pair = rf.Dim(2, name="pair")
        >>> x = rf.convert_to_tensor([1, 2], dims=[pair])
        >>> [item.raw_tensor.tolist() for item in rf.unstack(x, axis=pair)]
        [1, 2]
    """
    if axis.size is None:
        raise UserError(f"only a static dim can be unstacked, not {axis}.")
    return tuple(rf.gather(source, indices=index, axis=axis) for index in range(axis.size))
