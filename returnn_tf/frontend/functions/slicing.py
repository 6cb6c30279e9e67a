"""Slices, padding, shifts and windows along an axis."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

import returnn_tf.frontend as rf
from returnn_tf.base.errors import UserError, unknown
from returnn_tf.frontend import lengths
from returnn_tf.frontend.backend import current
from returnn_tf.frontend.functions.dims import cropped, following, with_padding_computed, with_padding_of
from returnn_tf.frontend.functions.shapes import having
from returnn_tf.frontend.settings import masks_padding, should_mask
from returnn_tf.frontend.tensor import Tensor
from returnn_tf.tensor import Dim

__all__ = [
    "expand_make_non_empty",
    "pad",
    "reverse_sequence",
    "shift_left",
    "shift_right",
    "slice",
    "slice_update",
    "window",
]


Amount = int | Dim | Tensor
_PAD_MODES = ("constant", "replicate", "reflect", "circular")


def slice(
    source: Tensor,
    *,
    axis: Dim,
    start: int | Tensor | None = None,
    end: int | Tensor | None = None,
    step: int | None = None,
    size: Amount | None = None,
    out_dim: Dim | None = None,
) -> tuple[Tensor, Dim]:
    """A stretch of frames along one dim.

    Args:
        source: The input.
        axis: The dim to slice.
        start: The first frame; by default 0. A negative int counts from each sequence's end, and a tensor gives each
            sequence its own.
        end: The frame after the last, given like `start`; by default each sequence's end.
        step: Take every `step`-th frame. It must be positive.
        size: The number of frames, in place of `end`: an int, a tensor or a dim.
        out_dim: The dim of the result, if it exists already.

    Returns:
        The result and its dim.

    Example:
        >>> time = rf.Dim(4, name="time")
        >>> x = rf.convert_to_tensor([1, 2, 3, 4], dims=[time])
        >>> inner, _ = rf.slice(x, axis=time, start=1, end=-1)
        >>> inner.raw_tensor.tolist()
        [2, 3]
    """
    start, step = 0 if start is None else start, 1 if step is None else step
    if step < 1 or (size is not None and end is not None):
        raise UserError("a slice takes a positive step, and 'end' or 'size' but not both.")
    if size is None:
        dim = _dim_between(axis, start, end).ceildiv(step)
    else:
        dim = size if isinstance(size, Dim) else Dim(size, name="slice")
    dim = out_dim if out_dim and out_dim not in lengths.inferred and current().knows(out_dim) else dim
    first = axis.get_size_tensor_or_int() + start if isinstance(start, int) and start < 0 else start
    is_static = isinstance(first, int) and axis.size is not None and dim.size
    if is_static and not 0 <= first < axis.dimension - (dim.dimension - 1) * step:
        raise UserError(f"a slice of {dim.size} frames from {start} does not fit into {axis}.")
    if isinstance(first, int) and step == 1:
        may_overrun = size is not None or out_dim is dim or not (end is None or (isinstance(end, int) and end < 0))
        if may_overrun and masks_padding():
            source = with_padding_of(source, axis)
        result = source if dim is axis and not first else cropped(source, axis, first, dim)
    else:
        indices = rf.combine_bc(first, "+", rf.range_over_dim(dim) * step)
        result = following(rf.gather(source, indices=indices, axis=axis, clip_to_valid=True), source, axis, dim)
    return rf.replace_dim(result, in_dim=dim, out_dim=out_dim or dim)


def _dim_between(axis: Dim, start: Any, end: Any) -> Dim:
    if isinstance(start, int) and start >= 0 and (end is None or (isinstance(end, int) and end < 0)):
        return axis.sub_left(start) - -(end or 0)
    if isinstance(start, int) and start < 0 and (end is None or (isinstance(end, int) and end < 0)):
        return Dim((end or 0) - start, name="slice")
    size = axis.get_size_tensor_or_int()
    start, end = (size + x if isinstance(x, int) and x < 0 else size if x is None else x for x in (start, end))
    is_static = isinstance(start, int) and isinstance(end, int)
    return Dim(end - start if is_static else rf.combine_bc(end, "-", start), name="slice")


def slice_update(target: Tensor, value: Tensor, *, axis: Dim, start: int | Tensor) -> Tensor:
    """A copy of `target` whose frame at the position `start` of `axis` is `value`.

    Example:
        >>> time = rf.Dim(3, name="time")
        >>> x = rf.convert_to_tensor([1, 2, 3], dims=[time])
        >>> rf.slice_update(x, rf.convert_to_tensor(9), axis=time, start=1).raw_tensor.tolist()
        [1, 9, 3]
    """
    return rf.where(
        rf.compare_bc(rf.range_over_dim(axis), "==", start), value, target, allow_broadcast_all_sources=True
    )


def pad(
    source: Tensor,
    *,
    axes: Sequence[Dim],
    padding: Sequence[tuple[Amount, Amount]],
    out_dims: Sequence[Dim] | None = None,
    mode: str = "constant",
    value: Tensor | float | None = None,
    handle_dynamic_dims: bool | None = None,
) -> tuple[Tensor, list[Dim]]:
    """Add frames before and after each sequence.

    Args:
        source: The input.
        axes: The dims to pad.
        padding: For each of them, the numbers of frames (left, right), as ints, tensors or dims.
        out_dims: The dims of the result, if they exist already.
        mode: "constant", "replicate" (the frame at the edge), "reflect" or "circular".
        value: What "constant" adds; by default 0.
        handle_dynamic_dims: Whether the frames on the right follow each sequence's own end, and not the batch's
            padding. By default they do, except with `mask_padding = False` before behaviour version 21.

    Returns:
        The result and its dims, one for each of `axes`.

    Example:
        >>> time = rf.Dim(2, name="time")
        >>> x = rf.convert_to_tensor([1, 2], dims=[time])
        >>> padded, _ = rf.pad(x, axes=[time], padding=[(1, 2)])
        >>> padded.raw_tensor.tolist()
        [0, 1, 2, 0, 0]
    """
    if mode not in _PAD_MODES:
        raise unknown("mode", mode, _PAD_MODES)
    if len(padding) != len(axes) or len(out_dims or axes) != len(axes):
        raise UserError(f"'padding' and 'out_dims' need one entry for each of {list(axes)}.")
    if handle_dynamic_dims is None:
        handle_dynamic_dims = rf.behavior_version() >= 21 or masks_padding()
    new_dims = []
    for index, (axis, amounts) in enumerate(zip(axes, padding, strict=True)):
        left, right = (Dim(amount, name="padding") if isinstance(amount, Tensor) else amount for amount in amounts)
        source, dim = _pad_axis(source, axis, left, right, mode, 0 if value is None else value, handle_dynamic_dims)
        source, dim = rf.replace_dim(source, in_dim=dim, out_dim=out_dims[index] if out_dims else dim)
        new_dims.append(dim)
    return source, new_dims


def _pad_axis(
    x: Tensor, axis: Dim, left: Any, right: Any, mode: str, value: Tensor | float, per_sequence: bool
) -> tuple[Tensor, Dim]:
    reads_end = axis.need_masking() and (right != 0 or mode == "circular")
    out_dim = (
        left + (Dim(axis.get_dim_value_tensor(), name=axis.name) if reads_end and not per_sequence else axis) + right
    )
    if out_dim is axis:
        return x, axis
    x = with_padding_computed(x, [axis]) if reads_end and not per_sequence else x
    before = left if isinstance(left, int) else left.get_size_tensor_or_int()
    if mode == "constant" and isinstance(before, int) and not isinstance(value, Tensor):
        x = x.copy_masked(_like(x, value), dims=[axis]) if per_sequence and right != 0 else x
        return cropped(x, axis, -before, out_dim, _like(x, value)), out_dim
    size = axis.get_size_tensor() if per_sequence else rf.convert_to_tensor(axis.get_dim_value_tensor())
    position = having(rf.combine_bc(rf.range_over_dim(out_dim), "-", before), size.dims)
    if mode == "circular":
        position %= rf.maximum(size, 1)
    elif mode == "reflect":
        position = size - 1 - rf.abs(size - 1 - rf.abs(position))
    # One frame more, so that there is one to take from an empty axis.
    room = axis + 1
    y = rf.gather(cropped(x, axis, 0, room), indices=rf.maximum(rf.minimum(position, size - 1), 0), axis=room)
    if mode == "constant":
        y = rf.where((position >= 0) & (position < size), y, _like(x, value), allow_broadcast_all_sources=True)
    return following(y, x, axis, out_dim), out_dim


def _like(x: Tensor, value: Any) -> Any:
    """`value` in a type that leaves the dtype of `x` as it is."""
    return rf.cast(value, x.dtype) if isinstance(value, Tensor) else np.dtype(x.dtype).type(value).item()


def expand_make_non_empty(source: Tensor, *, axis: Dim, out_dim: Dim | None = None) -> tuple[Tensor, Dim]:
    """`source` with one frame of zeros for each sequence that has none along `axis`, and its dim, or `out_dim`.

    Example:
        >>> empty = rf.Dim(0, name="empty")
        >>> rf.expand_make_non_empty(rf.ones([empty]), axis=empty)[0].raw_tensor.tolist()
        [0.0]
    """
    if axis.size:
        return rf.replace_dim(source, in_dim=axis, out_dim=out_dim or axis)
    out_dim = lengths.define(out_dim or Dim(None, name=axis.name), rf.maximum(axis.get_size_tensor(), 1))
    return rf.replace_dim_v2(source, in_dim=axis, out_dim=out_dim), out_dim


def shift_right(source: Tensor, *, axis: Dim, pad_value: Tensor | float, amount: int = 1) -> Tensor:
    """Move `source` later along `axis` by `amount` frames, with `pad_value` first. The lengths stay.

    This makes a decoder's inputs of its targets, for teacher forcing.

    Example:
        >>> time = rf.Dim(3, name="time")
        >>> x = rf.convert_to_tensor([1, 2, 3], dims=[time])
        >>> rf.shift_right(x, axis=time, pad_value=0).raw_tensor.tolist()
        [0, 1, 2]
    """
    padded, [dim] = pad(source, axes=[axis], padding=[(amount, 0)], value=pad_value)
    return cropped(padded, dim, 0, axis)


def shift_left(source: Tensor, *, axis: Dim, pad_value: Tensor | float, amount: int = 1) -> Tensor:
    """Move `source` earlier along `axis` by `amount` frames, with `pad_value` at each sequence's end.

    Example:
        >>> time = rf.Dim(3, name="time")
        >>> x = rf.convert_to_tensor([1, 2, 3], dims=[time])
        >>> rf.shift_left(x, axis=time, pad_value=0).raw_tensor.tolist()
        [2, 3, 0]
    """
    padded, [dim] = pad(source, axes=[axis], padding=[(0, amount)], value=pad_value, handle_dynamic_dims=True)
    return cropped(padded, dim, amount, axis)


def reverse_sequence(tensor: Tensor, *, axis: Dim, handle_dynamic_dims: bool = True) -> Tensor:
    """Each sequence of `tensor` backwards along `axis`.

    With `handle_dynamic_dims=False` its padding is reversed too, and so comes first.

    Example:
        >>> batch = rf.Dim(2, name="batch")
        >>> time = rf.Dim(rf.convert_to_tensor([3, 1], dims=[batch]), name="time")
        >>> x = rf.convert_to_tensor([[1, 2, 3], [4, 9, 9]], dims=[batch, time])  # 9 is padding
        >>> rf.reverse_sequence(x, axis=time).copy_masked(0).copy_transpose(x.dims).raw_tensor.tolist()
        [[3, 2, 1], [4, 0, 0]]
    """
    tensor = tensor if handle_dynamic_dims else with_padding_computed(tensor, [axis])
    size = axis.get_size_tensor() if handle_dynamic_dims else axis.get_dim_value_tensor()
    return rf.gather(tensor, indices=rf.maximum(rf.combine_bc(size - 1, "-", rf.range_over_dim(axis)), 0), axis=axis)


def window(
    source: Tensor,
    *,
    spatial_dim: Dim,
    window_dim: Dim,
    window_right: Dim | int | None = None,
    window_left: Dim | int | None = None,
    padding: str = "same",
    pad_value: float | None = None,
    stride: int | Tensor = 1,
    out_spatial_dim: Dim | None = None,
    use_mask: bool | None = None,
) -> tuple[Tensor, Dim]:
    """Sliding windows of frames, along a new axis.

    Args:
        source: The input.
        spatial_dim: The dim to slide along.
        window_dim: The new axis, whose size is that of a window. A dynamic one has one length for all sequences.
        window_right: With "same", the frames after the centre; by default half of the window, rounded down.
        window_left: With "same", the frames before the centre.
        padding: "same" gives each frame a window around it. "valid" gives only the windows that fit.
        pad_value: The value outside of the sequence; by default 0.
        stride: Take every `stride`-th window.
        out_spatial_dim: The dim of the windows, if it exists already.
        use_mask: Set the batch's padding to zero first; by default as `use_mask_default` says.

    Returns:
        The result and the dim of the windows.

    Example:
        >>> time = rf.Dim(3, name="time")
        >>> x = rf.convert_to_tensor([1, 2, 3], dims=[time])
        >>> windows, _ = rf.window(x, spatial_dim=time, window_dim=rf.Dim(3, name="window"))
        >>> windows.raw_tensor.tolist()
        [[0, 1, 2], [1, 2, 3], [2, 3, 0]]
    """
    size = window_dim.size
    if padding not in ("same", "valid"):
        raise unknown("padding", padding, ["same", "valid"])
    x = source.copy_masked(_like(source, 0), dims=[spatial_dim]) if should_mask(use_mask, "window") else source
    if size is None or any(isinstance(side, Dim) and side.size is None for side in (window_left, window_right)):
        before = _frames_before(window_dim, window_left, window_right) if padding == "same" else 0
        fitting = Dim(rf.relu(spatial_dim.get_size_tensor() - window_dim.get_dim_value_tensor() + 1), name="windows")
        starts_dim = spatial_dim if padding == "same" else fitting
        starts, dim = rf.range_over_dim_strided(starts_dim, stride=stride, out_dim=out_spatial_dim)
        frames = rf.combine_bc(starts - before, "+", rf.range_over_dim(window_dim))
        is_inside = rf.combine_bc(frames >= 0, "and", rf.compare_bc(frames, "<", spatial_dim.get_size_tensor()))
        windows = rf.gather(x, indices=frames, axis=spatial_dim, clip_to_valid=True)
        return rf.where(is_inside, windows, _like(source, pad_value or 0), allow_broadcast_all_sources=True), dim
    room, starts_dim = spatial_dim, spatial_dim if padding == "same" else spatial_dim - (size - 1)
    if padding == "same":
        left, right = (side.size if isinstance(side, Dim) else side for side in (window_left, window_right))
        right = right if right is not None else size // 2 if left is None else size - 1 - left
        if left not in (None, size - 1 - right):
            raise UserError(f"{left} frames on the left and {right} on the right make no window of {size}.")
        x, [room] = pad(x, axes=[spatial_dim], padding=[(size - 1 - right, right)], value=pad_value)
    starts, dim = rf.range_over_dim_strided(starts_dim, stride=stride, out_dim=out_spatial_dim)
    return rf.gather(x, indices=rf.combine_bc(starts, "+", rf.range_over_dim(window_dim)), axis=room), dim


def _frames_before(window_dim: Dim, left: Dim | int | None, right: Dim | int | None) -> Tensor | int:
    """Those before the centre of a window whose size only the step knows."""
    size = window_dim.get_dim_value_tensor()
    before, after = (side.get_dim_value_tensor() if isinstance(side, Dim) else side for side in (left, right))
    return before if before is not None else size - 1 - (size // 2 if after is None else after)
