"""Convolution and pooling."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

import returnn_tf.frontend as rf
from returnn_tf.base.errors import UserError, unknown
from returnn_tf.frontend.backend import primitive
from returnn_tf.frontend.functions.dims import cropped
from returnn_tf.frontend.settings import current_settings, masks_padding, should_mask
from returnn_tf.frontend.tensor import Dims, Tensor, as_dims
from returnn_tf.tensor import Dim

__all__ = [
    "calc_conv_out_length",
    "calc_transposed_conv_out_length",
    "conv",
    "make_conv_out_spatial_dims",
    "make_transposed_conv_out_spatial_dims",
    "max_pool",
    "max_pool1d",
    "pool",
    "pool1d",
    "pool2d",
    "pool3d",
    "transposed_conv",
]


PerAxis = int | Sequence[int] | None
Padding = str | int | Sequence[int]


def _per_axis(dims: Sequence[Dim], value: Any, default: Any = 1) -> list[Any]:
    values = list(value) if isinstance(value, list | tuple) else [default if value is None else value] * len(dims)
    if len(values) != len(dims):
        raise UserError(f"expected one value, or one for each of {list(dims)}, not {value}.")
    return [each.size if isinstance(each, Dim) else each.lower() if isinstance(each, str) else each for each in values]


def calc_conv_out_length(
    in_length: Any,
    *,
    filter_size: int | Dim,
    stride: int,
    padding: str | int,
    dilation_rate: int = 1,
    name: str | None = None,
) -> Any:
    """The length of the output of a convolution or a pooling: the number of its windows.

    Args:
        in_length: The length of the input, as an int, a tensor or a dim. The result is of the same kind.
        filter_size: The taps of the filter.
        stride: The step from one window to the next.
        padding: "same", "causal", "valid", or the number of frames added on each side.
        dilation_rate: The distance between the taps.
        name: Has no effect.

    Example:
        >>> rf.calc_conv_out_length(10, filter_size=3, stride=2, padding="valid")
        4
    """
    if isinstance(padding, str) and padding.lower() not in ("same", "causal", "valid"):
        raise unknown("padding", padding, ["same", "causal", "valid"])
    if str(padding).lower() not in ("same", "causal"):
        size = filter_size.dimension if isinstance(filter_size, Dim) else filter_size
        change = (0 if isinstance(padding, str) else 2 * padding) - (size - 1) * dilation_rate
        in_length = in_length + change if change >= 0 else in_length - -change
    if isinstance(in_length, Dim):
        return in_length.ceildiv(stride)
    length = (in_length + (stride - 1)) // stride
    return rf.maximum(length, 0) if isinstance(length, Tensor) else max(length, 0)


def make_conv_out_spatial_dims(
    in_spatial_dims: Sequence[Dim],
    *,
    filter_size: PerAxis | Dims,
    padding: Padding,
    strides: PerAxis = 1,
    dilation_rate: PerAxis = 1,
    description_prefix: str | None = None,
) -> list[Dim]:
    """The very dims that `conv` and `pool` give for `in_spatial_dims`, without running them.

    The arguments are those of `conv`. `description_prefix` has no effect.

    Example:
        >>> [dim] = rf.make_conv_out_spatial_dims([rf.Dim(10, name="time")], filter_size=3, strides=2, padding="same")
        >>> dim.dimension
        5
    """
    columns = (_per_axis(in_spatial_dims, value) for value in (filter_size, strides, dilation_rate, padding))
    return [
        calc_conv_out_length(dim, filter_size=size, stride=stride, dilation_rate=dilation, padding=padding)
        for dim, size, stride, dilation, padding in zip(in_spatial_dims, *columns, strict=True)
    ]


def calc_transposed_conv_out_length(
    in_length: Any,
    *,
    filter_size: int | Dim,
    padding: str,
    output_padding: int | None = None,
    stride: int | None = None,
    dilation_rate: int = 1,
    name: str | None = None,
) -> Any:
    """The length of the output of a transposed convolution.

    Args:
        in_length: The length of the input, as an int, a tensor or a dim. The result is of the same kind.
        filter_size: The taps of the filter.
        padding: "same", "valid" or "full".
        output_padding: The frames to add to the shortest output that a convolution would turn into `in_length` frames.
        stride: The factor of upsampling; by default `filter_size`.
        dilation_rate: The distance between the taps.
        name: Has no effect.

    Example:
        >>> rf.calc_transposed_conv_out_length(4, filter_size=3, stride=2, padding="valid")
        9
    """
    taps = filter_size.dimension if isinstance(filter_size, Dim) else filter_size
    growth = _growth((taps - 1) * dilation_rate + 1, stride or taps, padding, output_padding)
    stretched = in_length * (stride or taps)
    return stretched + growth if growth >= 0 else stretched - -growth


def _growth(size: int, stride: int, padding: str, output_padding: int | None) -> int:
    """The frames that a transposed convolution gives beyond `stride` for each one of its input."""
    if padding not in ("same", "valid", "full"):
        raise unknown("padding", padding, ["same", "valid", "full"])
    if padding == "full":
        return 2 - size - stride + (output_padding or 0)
    if output_padding is None:
        return max(size - stride, 0) if padding == "valid" else 0
    return size - stride + output_padding - (0 if padding == "valid" else size // 2 * 2)


def make_transposed_conv_out_spatial_dims(
    in_spatial_dims: Sequence[Dim],
    *,
    filter_size: PerAxis | Dims,
    padding: str,
    output_padding: PerAxis | None = None,
    strides: PerAxis | None = None,
    dilation_rate: PerAxis = 1,
    description_prefix: str | None = None,
) -> list[Dim]:
    """The very dims that `transposed_conv` gives for `in_spatial_dims`, without running it.

    The arguments are those of `calc_transposed_conv_out_length`, for all axes or for each, with `strides` for its
    `stride`. `description_prefix` has no effect.

    Example:
        >>> [dim] = rf.make_transposed_conv_out_spatial_dims([rf.Dim(5, name="time")], filter_size=2, padding="same")
        >>> dim.dimension
        10
    """
    options = filter_size, padding, output_padding, strides, dilation_rate
    columns = (_per_axis(in_spatial_dims, value, None) for value in options)
    return [
        calc_transposed_conv_out_length(
            dim, filter_size=size, padding=mode, output_padding=extra, stride=stride, dilation_rate=dilation
        )
        for dim, size, mode, extra, stride, dilation in zip(in_spatial_dims, *columns, strict=True)
    ]


def _windows(dims: Sequence[Dim], sizes: Any, strides: Any, dilations: Any, padding: Padding) -> list[tuple[Any, ...]]:
    """For each axis: its dims in and out, the size, stride and dilation, and "same" or the padding on the left."""
    options = {"filter_size": sizes, "strides": strides, "dilation_rate": dilations, "padding": padding}
    out_dims = make_conv_out_spatial_dims(dims, **options)
    # With a stride, TensorFlow's "same" depends on the length. Later versions pad the same for all lengths.
    is_consistent = max(_per_axis(dims, strides)) > 1 and current_settings().rf_use_consistent_same_padding
    if is_consistent is None:
        is_consistent = rf.behavior_version() >= 24
    windows = []
    for *row, size, stride, dilation, left in zip(
        dims, out_dims, *(_per_axis(dims, v) for v in options.values()), strict=True
    ):
        reach = (size - 1) * dilation
        named = {"valid": 0, "causal": reach, "same": reach // 2 if is_consistent else "same"}
        windows.append((*row, size, stride, dilation, named.get(left, left)))
    return windows


def _renamed(x: Tensor, dims: Sequence[Dim], given: Dims | None) -> tuple[Tensor, list[Dim]]:
    for dim, out_dim in zip(dims, as_dims(given) or dims, strict=True):
        x, _ = rf.replace_dim(x, in_dim=dim, out_dim=out_dim)
    return x, as_dims(given) or list(dims)


def conv(
    source: Tensor,
    *,
    in_dim: Dim,
    out_dim: Dim,
    in_spatial_dims: Sequence[Dim],
    out_spatial_dims: Sequence[Dim] | None = None,
    filter: Tensor,
    filter_size: Sequence[Dim],
    padding: Padding,
    strides: PerAxis = None,
    dilation_rate: PerAxis = None,
    groups: int | None = None,
    bias: Tensor | None = None,
    use_mask: bool | None = None,
) -> tuple[Tensor, list[Dim]]:
    """A convolution over one to three axes, with given weights. The filter is not flipped.

    Args:
        source: The input.
        in_dim: Its channels.
        out_dim: The channels of the result.
        in_spatial_dims: The dims to slide along.
        out_spatial_dims: Those of the result, if they exist already.
        filter: The weights, with the dims [out_dim, in_dim / groups, *filter_size].
        filter_size: The dims of the filter's taps, one for each spatial dim.
        padding: "same", "valid", or the number of zeros on each side. "causal" gives as many frames as "same", with
            all zeros on the left, so that no frame sees a later one.
        strides: The step from one window to the next, as one number or one for each axis; by default 1.
        dilation_rate: The distance between the taps; by default 1.
        groups: Divide the channels into this many groups that do not mix.
        bias: Added to the result.
        use_mask: Read the batch's padding as zeros; by default as `use_mask_default` says.

    Returns:
        The result and its spatial dims.

    Example:
        >>> time, taps = rf.Dim(3, name="time"), rf.Dim(2, name="taps")
        >>> inputs, outputs = rf.Dim(1, name="inputs"), rf.Dim(1, name="outputs")
        >>> x = rf.convert_to_tensor([[1.0], [2.0], [4.0]], dims=[time, inputs])
        >>> weights = {"filter": rf.ones([outputs, inputs, taps]), "filter_size": [taps]}
        >>> y, _ = rf.conv(x, in_dim=inputs, out_dim=outputs, in_spatial_dims=[time], padding="valid", **weights)
        >>> rf.squeeze(y, outputs).raw_tensor.tolist()
        [3.0, 6.0]
    """
    dims, groups = [source.find_dim(dim) for dim in as_dims(in_spatial_dims)], groups or 1
    rest = [dim for dim in filter.dims if dim not in (out_dim, *filter_size)]
    if len(rest) != 1 or rest[0].dimension * groups != in_dim.size or out_dim.dimension % groups:
        raise UserError(f"the filter {filter} does not map {in_dim} to {out_dim} in {groups} groups.")
    windows = _windows(dims, filter_size, strides, dilation_rate, padding)
    use_mask = should_mask(use_mask, "conv")
    per_sequence = use_mask and masks_padding()
    has_plain_bias = bias is not None and (bias.dims, bias.dtype) == ((out_dim,), source.dtype)
    y = primitive(
        "filter_windows",
        source.copy_masked(0, dims=dims) if use_mask and not per_sequence else source,
        filter=filter.copy_transpose([out_dim, *rest, *filter_size]),
        windows=windows,
        channel_dim=source.find_dim(in_dim),
        new_dim=out_dim,
        bias=bias if has_plain_bias else None,
        groups=groups,
        per_sequence=per_sequence,
    )
    y.feature_dim = out_dim
    y = y if bias is None or has_plain_bias else y + bias
    return _renamed(y, [window[1] for window in windows], out_spatial_dims)


def transposed_conv(
    source: Tensor,
    *,
    in_dim: Dim,
    out_dim: Dim,
    in_spatial_dims: Sequence[Dim],
    out_spatial_dims: Sequence[Dim] | None = None,
    filter: Tensor,
    filter_size: Sequence[Dim],
    padding: str,
    remove_padding: PerAxis = 0,
    output_padding: PerAxis = None,
    strides: PerAxis = None,
    bias: Tensor | None = None,
    use_mask: bool | None = None,
) -> tuple[Tensor, list[Dim]]:
    """Upsampling with given weights: each frame adds `filter`, scaled by itself, to the output.

    The arguments that are not listed here are those of `conv`.

    Args:
        filter: The weights, with the dims [in_dim, out_dim, *filter_size].
        padding: "valid" keeps all output frames. "same" keeps `strides` of them for each input frame.
        remove_padding: The frames to cut off at each end of the output.
        output_padding: Frames to add at the end of the output.
        strides: The output frames from one input frame to the next; by default the filter's size.

    Returns:
        The result and its spatial dims.

    Example:
        >>> time, taps = rf.Dim(2, name="time"), rf.Dim(2, name="taps")
        >>> inputs, outputs = rf.Dim(1, name="inputs"), rf.Dim(1, name="outputs")
        >>> x = rf.convert_to_tensor([[1.0], [2.0]], dims=[time, inputs])
        >>> weights = {"filter": rf.ones([inputs, outputs, taps]), "filter_size": [taps], "padding": "valid"}
        >>> y, _ = rf.transposed_conv(x, in_dim=inputs, out_dim=outputs, in_spatial_dims=[time], **weights)
        >>> rf.squeeze(y, outputs).raw_tensor.tolist()
        [1.0, 1.0, 2.0, 2.0]
    """
    dims, options = as_dims(in_spatial_dims), (strides or filter_size, output_padding, remove_padding)
    x, out_dims = source.copy_masked(0, dims=dims) if should_mask(use_mask, "transposed_conv") else source, []
    rooms = []
    for dim, taps, stride, extra, cut in zip(
        dims, filter_size, *(_per_axis(dims, v, None) for v in options), strict=True
    ):
        size, cut = taps.dimension, cut or 0
        growth = _growth(size, stride, padding, extra)
        skipped = cut + (0 if padding == "valid" else max(size - stride - growth, 0) // 2)
        growth -= 2 * cut
        out_dims.append(dim * stride + growth if growth >= 0 else dim * stride - -growth)
        # It is a plain convolution, with the filter turned round, of the frames with zeros between them.
        gaps = Dim(stride, name="stride")
        spread = rf.where(rf.range_over_dim(gaps) == 0, x, 0, allow_broadcast_all_sources=True)
        rooms.append(Dim(out_dims[-1].get_dim_value_tensor() + size - 1, name="room"))
        x = cropped(rf.reshape(spread, [dim, gaps], [flat := dim * gaps]), flat, skipped - (size - 1), rooms[-1])
        filter = rf.reverse_sequence(filter, axis=taps)
    channels = {"in_dim": in_dim, "out_dim": out_dim, "filter": filter, "bias": bias}
    y, slid = conv(x, in_spatial_dims=rooms, filter_size=filter_size, padding="valid", **channels)  # type: ignore[arg-type]
    return _renamed(_renamed(y, slid, out_dims)[0], out_dims, out_spatial_dims)


def pool(
    source: Tensor,
    *,
    mode: str,
    pool_size: PerAxis,
    padding: Padding = "valid",
    dilation_rate: PerAxis = 1,
    strides: PerAxis = None,
    in_spatial_dims: Dims,
    out_spatial_dims: Dims | None = None,
    nd: int | None = None,
    use_mask: bool | None = None,
) -> tuple[Tensor, list[Dim]]:
    """The maximum or the mean of windows over one to three axes.

    Args:
        source: The input.
        mode: "max" or "avg".
        pool_size: The size of a window, as one number or one for each axis.
        padding: "valid", "same", "causal", or the number of frames on each side.
        dilation_rate: The distance between the frames of a window.
        strides: The step from one window to the next; by default `pool_size`.
        in_spatial_dims: The dim or dims to pool over.
        out_spatial_dims: Those of the result, if they exist already.
        nd: The number of spatial dims, as a check.
        use_mask: Leave the batch's padding out; by default as `use_mask_default` says.

    Returns:
        The result and the list of its spatial dims.

    Example:
        >>> time = rf.Dim(4, name="time")
        >>> x = rf.convert_to_tensor([1.0, 3.0, 5.0, 7.0], dims=[time])
        >>> y, _ = rf.pool(x, mode="avg", pool_size=2, in_spatial_dims=[time])
        >>> y.raw_tensor.tolist()
        [2.0, 6.0]
    """
    if nd not in (None, len(as_dims(in_spatial_dims))):
        raise UserError(f"nd is {nd}, but the spatial dims are {in_spatial_dims}.")
    if mode not in ("max", "avg"):
        raise unknown("mode", mode, ["max", "avg"])
    dims, use_mask = [source.find_dim(dim) for dim in as_dims(in_spatial_dims)], should_mask(use_mask, "pool")
    windows = _windows(dims, pool_size, strides or pool_size, dilation_rate, padding)
    out_dims = [window[1] for window in windows]
    per_sequence = use_mask and masks_padding()
    if use_mask and not per_sequence:
        source = source.copy_masked(float(np.finfo(source.dtype).min) if mode == "max" else 0, dims=dims)
    y = primitive("pool_windows", source, mode=mode, windows=windows, per_sequence=per_sequence)
    if use_mask and mode == "max" and not per_sequence:
        y = y.copy_masked(0, dims=out_dims)
    return _renamed(y, out_dims, out_spatial_dims)


def pool1d(
    source: Tensor, *, in_spatial_dim: Dim, out_spatial_dim: Dim | None = None, **options: Any
) -> tuple[Tensor, Dim]:
    """`pool` of `source` over the one axis `in_spatial_dim`. The `options` are those of `pool`.

    Returns:
        The result and its spatial dim, which is `out_spatial_dim` if that is given.

    Example:
        >>> time = rf.Dim(4, name="time")
        >>> x = rf.convert_to_tensor([1.0, 3.0, 5.0, 7.0], dims=[time])
        >>> y, out_time = rf.pool1d(x, mode="avg", pool_size=2, in_spatial_dim=time)
        >>> y.raw_tensor.tolist()
        [2.0, 6.0]
    """
    y, [dim] = pool(source, in_spatial_dims=in_spatial_dim, out_spatial_dims=out_spatial_dim, **options)
    return y, dim


pool2d = pool3d = pool


def max_pool(source: Tensor, **options: Any) -> tuple[Tensor, list[Dim]]:
    """`pool` of `source` with the mode "max". The `options` are those of `pool`.

    Example:
        >>> time = rf.Dim(4, name="time")
        >>> x = rf.convert_to_tensor([1.0, 3.0, 7.0, 5.0], dims=[time])
        >>> y, _ = rf.max_pool(x, pool_size=2, in_spatial_dims=[time])
        >>> y.raw_tensor.tolist()
        [3.0, 7.0]
    """
    return pool(source, **{"mode": "max", **options})


def max_pool1d(source: Tensor, **options: Any) -> tuple[Tensor, Dim]:
    """`pool1d` of `source` with the mode "max". The `options` are those of `pool1d`.

    Example:
        >>> time = rf.Dim(4, name="time")
        >>> x = rf.convert_to_tensor([1.0, 3.0, 7.0, 5.0], dims=[time])
        >>> y, out_time = rf.max_pool1d(x, pool_size=2, in_spatial_dim=time)
        >>> y.raw_tensor.tolist()
        [3.0, 7.0]
    """
    return pool1d(source, **{"mode": "max", **options})
