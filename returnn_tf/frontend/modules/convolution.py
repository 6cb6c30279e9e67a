"""Convolutions and their transposes, with learned filters."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import returnn_tf.frontend as rf
from returnn_tf.base.errors import UserError
from returnn_tf.frontend.modules.parts import as_dim, divided, require_dim, static_size

__all__ = ["Conv1d", "Conv2d", "Conv3d", "TransposedConv1d", "TransposedConv2d", "TransposedConv3d"]

_PerAxis = int | Sequence[int] | None
_FilterSize = int | rf.Dim | Sequence[int | rf.Dim]


class _Filter(rf.Module):
    """A filter over `nd` axes. An option that is one number holds for each axis."""

    nd: ClassVar[int]
    filter: rf.Parameter

    def __init__(
        self, in_dim: rf.Dim, out_dim: rf.Dim, size: _FilterSize, padding: Any, strides: _PerAxis, with_bias: bool
    ) -> None:
        super().__init__()
        static_size(in_dim, "in_dim")
        static_size(out_dim, "out_dim")
        self.in_dim, self.out_dim, self.padding, self.with_bias = in_dim, out_dim, padding, with_bias
        self.filter_size = [as_dim(each, "filter_size") for each in self._per_axis("filter_size", size)]
        self.strides = None if strides is None else self._per_axis("strides", strides)
        self.bias = rf.Parameter([out_dim], initial=0.0) if with_bias else None

    def _per_axis(self, option: str, value: Any) -> list[Any]:
        values = list(value) if isinstance(value, Sequence) else [value] * self.nd
        if len(values) != self.nd:
            raise UserError(f"{type(self).__name__} has {self.nd} axes, but {option!r} is {value!r}.")
        return values

    def _slide(self, function: Callable[..., Any], source: rf.Tensor, **options: Any) -> tuple[rf.Tensor, Any]:
        require_dim(self, source, self.in_dim)
        names = "in_dim", "out_dim", "filter", "filter_size", "padding", "strides", "bias"
        return function(source, **{name: getattr(self, name) for name in names}, **options)


class _Conv(_Filter):
    """`filter` is [out_dim, in_dim / groups, *filter_size]. A call gives the result and its spatial dims."""

    def __init__(
        self,
        in_dim: rf.Dim,
        out_dim: rf.Dim,
        filter_size: _FilterSize,
        *,
        padding: str | int | Sequence[int],
        strides: _PerAxis = None,
        dilation_rate: _PerAxis = None,
        groups: int | None = None,
        with_bias: bool = True,
    ) -> None:
        super().__init__(in_dim, out_dim, filter_size, padding, strides, with_bias)
        self.dilation_rate, self.groups = dilation_rate, groups
        divided(out_dim, groups or 1, "groups")
        self.filter_in_dim = rf.dim_match_priority_when_needed(divided(in_dim, groups or 1, "groups"), out_dim)
        self.filter = rf.Parameter([out_dim, self.filter_in_dim, *self.filter_size], initial=rf.init.Glorot())

    def __call__(
        self, source: rf.Tensor, *, in_spatial_dims: Sequence[rf.Dim], out_spatial_dims: Sequence[rf.Dim] | None = None
    ) -> tuple[rf.Tensor, Sequence[rf.Dim]]:
        """Convolve `source` over `in_spatial_dims`. Returns the result and its spatial dims."""
        dims = {"in_spatial_dims": in_spatial_dims, "out_spatial_dims": out_spatial_dims}
        return self._slide(rf.conv, source, dilation_rate=self.dilation_rate, groups=self.groups, **dims)


class _TransposedConv(_Filter):
    """`filter` is [in_dim, out_dim, *filter_size]. The strides are by default the filter's size."""

    def __init__(
        self,
        in_dim: rf.Dim,
        out_dim: rf.Dim,
        filter_size: _FilterSize,
        *,
        padding: str,
        remove_padding: int | Sequence[int] = 0,
        output_padding: _PerAxis = None,
        strides: _PerAxis = None,
        with_bias: bool = True,
    ) -> None:
        super().__init__(in_dim, out_dim, filter_size, padding, strides, with_bias)
        self.remove_padding, self.output_padding = remove_padding, output_padding
        dims = [rf.dim_match_priority_when_needed(in_dim, out_dim), out_dim, *self.filter_size]
        self.filter = rf.Parameter(dims, initial=rf.init.Glorot())

    def __call__(
        self, source: rf.Tensor, *, in_spatial_dims: Sequence[rf.Dim], out_spatial_dims: Sequence[rf.Dim] | None = None
    ) -> tuple[rf.Tensor, Sequence[rf.Dim]]:
        """Upsample `source` over `in_spatial_dims`. Returns the result and its spatial dims."""
        dims = {"in_spatial_dims": in_spatial_dims, "out_spatial_dims": out_spatial_dims}
        edges = {"remove_padding": self.remove_padding, "output_padding": self.output_padding}
        return self._slide(rf.transposed_conv, source, **edges, **dims)


class _OneAxis(_Filter):
    """Takes and gives one spatial dim in place of a list."""

    nd = 1

    def __call__(
        self, source: rf.Tensor, *, in_spatial_dim: rf.Dim, out_spatial_dim: rf.Dim | None = None
    ) -> tuple[rf.Tensor, rf.Dim]:
        """Filter `source` along `in_spatial_dim`. Returns the result and its spatial dim."""
        wanted = None if out_spatial_dim is None else [out_spatial_dim]
        result, dims = super().__call__(source, in_spatial_dims=[in_spatial_dim], out_spatial_dims=wanted)
        return result, dims[0]


class Conv1d(_OneAxis, _Conv):  # type: ignore[misc]
    """A convolution over one axis, with a learned `filter` [out_dim, in_dim / groups, *filter_size] and `bias`.

    Args:
        in_dim: The input channels.
        out_dim: The output channels.
        filter_size: The frames that the filter spans.
        padding: "same", "valid", "causal" (all zeros on the left), or the number of zeros on each side.
        strides: The step from one window to the next; by default 1.
        dilation_rate: The distance between the filter's taps; by default 1.
        groups: Divide the channels into this many groups that do not mix. One for each channel is a depthwise
            convolution.
        with_bias: Add a learned bias.

    Example:
        >>> time, inputs, outputs = rf.Dim(10, name="time"), rf.Dim(3, name="inputs"), rf.Dim(8, name="outputs")
        >>> conv = rf.Conv1d(inputs, outputs, 3, padding="same", strides=2)
        >>> y, out_time = conv(rf.ones([time, inputs]), in_spatial_dim=time)
        >>> y.dims_set == {out_time, outputs}, out_time.dimension
        (True, 5)
    """


class Conv2d(_Conv):
    """A convolution over two axes. It takes the arguments of `Conv1d`, each as one value or one for each axis.

    Example:
        >>> time, mels, channels = rf.Dim(10, name="time"), rf.Dim(6, name="mels"), rf.Dim(2, name="channels")
        >>> conv = rf.Conv2d(channels, rf.Dim(8, name="outputs"), (3, 2), padding="valid")
        >>> y, dims = conv(rf.ones([time, mels, channels]), in_spatial_dims=[time, mels])
        >>> [dim.dimension for dim in dims]
        [8, 5]
    """

    nd = 2


class Conv3d(_Conv):
    """A convolution over three axes. It takes the arguments of `Conv1d`, each as one value or one for each axis.

    Example:
        >>> axes, channels = [rf.Dim(4, name=name) for name in ("time", "height", "width")], rf.Dim(2, name="channels")
        >>> conv = rf.Conv3d(channels, rf.Dim(8, name="outputs"), 2, padding="valid")
        >>> y, dims = conv(rf.ones([*axes, channels]), in_spatial_dims=axes)
        >>> [dim.dimension for dim in dims]
        [3, 3, 3]
    """

    nd = 3


class TransposedConv1d(_OneAxis, _TransposedConv):  # type: ignore[misc]
    """Upsampling over one axis, with a learned `filter` [in_dim, out_dim, *filter_size] and `bias`.

    Args:
        in_dim: The input channels.
        out_dim: The output channels.
        filter_size: The output frames that one input frame adds to.
        padding: "valid" keeps all output frames. "same" keeps `strides` of them for each input frame.
        remove_padding: The frames to cut off at each end of the output.
        output_padding: Frames to add at the end of the output.
        strides: The output frames from one input frame to the next; by default `filter_size`.
        with_bias: Add a learned bias.

    Example:
        >>> time, inputs, outputs = rf.Dim(5, name="time"), rf.Dim(3, name="inputs"), rf.Dim(8, name="outputs")
        >>> upsample = rf.TransposedConv1d(inputs, outputs, 2, padding="valid")
        >>> y, out_time = upsample(rf.ones([time, inputs]), in_spatial_dim=time)
        >>> out_time.dimension
        10
    """


class TransposedConv2d(_TransposedConv):
    """Upsampling over two axes. It takes the arguments of `TransposedConv1d`, as one value or one for each axis.

    Example:
        >>> time, mels, channels = rf.Dim(5, name="time"), rf.Dim(4, name="mels"), rf.Dim(2, name="channels")
        >>> upsample = rf.TransposedConv2d(channels, rf.Dim(8, name="outputs"), (2, 3), padding="valid")
        >>> y, dims = upsample(rf.ones([time, mels, channels]), in_spatial_dims=[time, mels])
        >>> [dim.dimension for dim in dims]
        [10, 12]
    """

    nd = 2


class TransposedConv3d(_TransposedConv):
    """Upsampling over three axes. It takes the arguments of `TransposedConv1d`, as one value or one for each axis.

    Example:
        >>> axes, channels = [rf.Dim(2, name=name) for name in ("time", "height", "width")], rf.Dim(2, name="channels")
        >>> upsample = rf.TransposedConv3d(channels, rf.Dim(8, name="outputs"), 2, padding="valid")
        >>> y, dims = upsample(rf.ones([*axes, channels]), in_spatial_dims=axes)
        >>> [dim.dimension for dim in dims]
        [4, 4, 4]
    """

    nd = 3
