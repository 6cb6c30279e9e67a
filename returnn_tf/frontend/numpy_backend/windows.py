"""NumPy primitives over sliding windows, and the Fourier transform."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from returnn_tf.frontend.numpy_backend.arrays import grouped, made, masked, sizes, ungrouped, values, width
from returnn_tf.frontend.tensor import Tensor
from returnn_tf.tensor import Dim

__all__ = ["filter_windows", "pool_windows", "rfft"]

Window = tuple[Dim, Dim, int, int, int, int | str]
"""The dims in and out, the size, the stride, the dilation, and the padding on the left or "same"."""


def _patches(
    x: Tensor, rows: Sequence[Dim], channels: Sequence[Dim], windows: Sequence[Window], fill: float, per_sequence: bool
) -> np.ndarray:
    """The frames of all windows, as [rows, *out, channels, *sizes]. What lies outside holds `fill`."""
    in_dims = [window[0] for window in windows]
    array = grouped(masked(x, fill, in_dims) if per_sequence else x, rows, *([dim] for dim in in_dims), channels)
    for axis, (in_dim, out_dim, size, stride, dilation, left) in enumerate(windows, 1):
        span, frames = (size - 1) * dilation + 1, array.shape[axis]
        if not isinstance(left, str):
            before = np.full(len(array), left)
        else:
            lengths = grouped(sizes(in_dim), rows) if per_sequence else np.full(len(array), frames)
            before = np.maximum(span - 1 - (lengths - 1) % stride, 0) // 2
        places = stride * np.arange(width(out_dim))[:, None] + dilation * np.arange(size) - before[:, None, None]
        places = np.where((places >= 0) & (places < frames), places, frames)
        array = np.moveaxis(array, axis, 1)
        outside = np.full((len(array), 1, *array.shape[2:]), fill, array.dtype)
        array = np.concatenate([array, outside], 1)[np.arange(len(array))[:, None, None], places]
        array = np.moveaxis(array, (1, 2), (axis, -1))
    return array


def filter_windows(
    x: Tensor,
    *,
    filter: Tensor,
    windows: Sequence[Window],
    channel_dim: Dim,
    new_dim: Dim,
    bias: Tensor | None,
    groups: int,
    per_sequence: bool,
) -> Tensor:
    in_dims, out_dims = [window[0] for window in windows], [window[1] for window in windows]
    rest = x.remaining_dims([*in_dims, channel_dim])
    patches = _patches(x, rest, [channel_dim], windows, 0, per_sequence)
    weights = values(filter).reshape(groups, width(new_dim) // groups, -1)
    product = np.einsum("ngi,goi->ngo", patches.reshape(-1, groups, weights.shape[-1]), weights, optimize=True)
    product = product if bias is None else product + values(bias).reshape(groups, -1)
    return ungrouped(product, [*rest, *out_dims, new_dim])


def pool_windows(x: Tensor, *, mode: str, windows: Sequence[Window], per_sequence: bool) -> Tensor:
    in_dims, out_dims = [window[0] for window in windows], [window[1] for window in windows]
    rest, axes = x.remaining_dims(in_dims), tuple(range(-len(windows), 0))
    if mode == "max":
        greatest = _patches(x, rest, [], windows, float(np.finfo(x.dtype).min), per_sequence).max(axes)
        y = ungrouped(greatest, [*rest, *out_dims])
        return masked(y, 0, out_dims) if per_sequence else y
    ones = made(np.ones_like(values(x)), x.dims)
    counts = _patches(ones, rest, [], windows, 0 if windows[0][-1] == "same" else 1, per_sequence).sum(axes)
    total = _patches(x, rest, [], windows, 0, per_sequence).sum(axes)
    return ungrouped(total / np.maximum(counts, 1), [*rest, *out_dims], x.dtype)


def rfft(x: Tensor, *, axis: Dim, fft_length: int, new_dim: Dim) -> Tensor:
    rest = x.remaining_dims(axis)
    return made(np.fft.rfft(values(x, [*rest, axis]), fft_length), [*rest, new_dim], "complex64")
