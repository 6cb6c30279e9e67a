"""Convolution, pooling and the Fourier transform as rf needs them: with given weights and given dims."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import tensorflow as tf

from returnn_tf import nn
from returnn_tf.base.errors import unknown
from returnn_tf.network import LayerContext, layer
from returnn_tf.nn.conv import Slide, pool_over
from returnn_tf.tensor import Dim, Tensor, ops

Window = tuple[Dim, Dim, int, int, int, int | str]
"""The dims in and out, the size, the stride, the dilation, and the padding on the left or "same"."""


@dataclasses.dataclass(frozen=True)
class _SlideTo(Slide):
    """It is padded on the right as far as `target` needs."""

    target: Dim

    @property
    def out_dim(self) -> Dim:
        return self.target


def _slides(windows: Sequence[Window]) -> list[Slide]:
    return [_SlideTo(dim, size, stride, dilation, left, out) for dim, out, size, stride, dilation, left in windows]


@layer("filter_windows", whole_sequences=True)
def filter_windows(
    ctx: LayerContext,
    x: Tensor,
    *,
    filter: Tensor,
    windows: Sequence[Window],
    channel_dim: ops.AxisSpec = "F",
    new_dim: Dim,
    bias: Tensor | None = None,
    groups: int = 1,
    per_sequence: bool = False,
) -> Tensor:
    """Convolution with `filter` [new_dim, channels / groups, *sizes], plus `bias` [new_dim].

    With `per_sequence`, each sequence is treated as if it were alone. Without, windows see the padded frames.
    """
    slides, added = _slides(windows), bias and bias.raw_as([new_dim])
    x = Tensor(x.raw, x.dims, time_dim=slides[0].dim, feature_dim=ops.find_dim(x, channel_dim))
    return nn.conv(x, filter.raw, slides, new_dim, added, groups=groups, use_mask=per_sequence, transposed=True)


@layer("pool_windows", whole_sequences=True)
def pool_windows(
    ctx: LayerContext, x: Tensor, *, mode: str, windows: Sequence[Window], per_sequence: bool = False
) -> Tensor:
    """The "max" or "avg" of windows, with `per_sequence` as in `filter_windows`. A mean leaves out what "same" adds."""
    if mode not in ("max", "avg"):
        raise unknown("mode", mode, ["max", "avg"])
    slides, one = _slides(windows), Dim(1, name="channel")
    sizes, strides, dilations = zip(*((slide.size, slide.stride, slide.dilation) for slide in slides), strict=True)

    def function(raw: tf.Tensor, padding: str) -> tf.Tensor:
        if max(dilations) > 1:
            return tf.nn.pool(raw, sizes, mode.upper(), strides, padding, dilations=dilations)
        return getattr(tf.nn, f"{mode}_pool")(raw, sizes, strides, padding)

    channels = [one, *(dim for dim in x.dims_without(*(slide.dim for slide in slides)) if dim.size)][-1]
    x = ops.ensure_dims(x, channels)
    x = Tensor(x.raw, x.dims, time_dim=slides[0].dim, feature_dim=channels)
    y = pool_over(x, slides, function, mode, use_mask=per_sequence)
    return ops.squeeze(y, [one] if channels is one else [])


@layer("rfft")
def rfft(ctx: LayerContext, x: Tensor, *, axis: ops.AxisSpec = "F", fft_length: int, new_dim: Dim) -> Tensor:
    """The complex spectrum along `axis`, which is first padded with zeros to `fft_length`."""
    x = x.with_last(ops.find_dim(x, axis))
    return Tensor(tf.signal.rfft(x.raw, [fft_length]), [*x.dims[:-1], new_dim])
