"""Short-time Fourier transforms."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from returnn_tf.base.errors import UserError, unknown
from returnn_tf.network import LayerContext, layer
from returnn_tf.tensor import Dim, Tensor, current_run, ops

_WINDOWS = {
    "hanning": tf.signal.hann_window,
    "blackman": lambda size, dtype: tf.constant(np.blackman(tf.get_static_value(size)), dtype),
    "ones": None,
    "None": None,
}


@layer("stft", whole_sequences=True)
def stft(
    ctx: LayerContext,
    x: Tensor,
    *,
    frame_shift: int,
    frame_size: int,
    fft_size: int | None = None,
    in_spatial_dims: Sequence[Dim | str] | None = None,
    out_spatial_dims: Sequence[Dim] | None = None,
    use_time_mask: bool = False,
) -> Tensor:
    """The complex spectra of one channel of samples, for each whole frame under a Hann window.

    No real frame reaches into the padding, so `use_time_mask` only changes the result's padding.
    """
    dim = ops.find_dim(x, in_spatial_dims or "T")
    if x.feature_dim not in (None, dim):
        channels = x.require_feature_dim()
        if channels.size != 1:
            raise UserError(f"this layer takes one channel, not {channels}.", "Use 'multichannel_stft_layer'.")
        x = ops.squeeze(x, [channels])
    x = ops.masked(x, 0, [dim]) if use_time_mask else x
    frames = (dim - (frame_size - 1)).ceildiv(frame_shift)
    y = _spectra(ctx, x, dim, frames, (frame_size, frame_shift, fft_size or frame_size), "hanning")
    return ops.alias_dim(y, frames, out_spatial_dims[0] if out_spatial_dims else None)


@layer("istft", whole_sequences=True)
def istft(
    ctx: LayerContext,
    x: Tensor,
    *,
    frame_shift: int,
    frame_size: int,
    fft_size: int | None = None,
    in_spatial_dims: Sequence[Dim | str] | None = None,
    out_spatial_dims: Sequence[Dim] | None = None,
    use_time_mask: bool = False,
) -> Tensor:
    """The inverse of `stft`: samples with one channel. Without `use_time_mask`, padded frames add to the last ones."""
    dim, bins, fft_size = ops.find_dim(x, in_spatial_dims or "T"), x.require_feature_dim(), fft_size or frame_size
    if bins.size != fft_size // 2 + 1 or frame_shift > frame_size:
        raise UserError(f"{x} are no spectra of overlapping frames with the 'fft_size' {fft_size}.")
    x = (ops.masked(x, 0, [dim]) if use_time_mask or ctx.run.mask_padding else x).with_last(dim, bins)
    window = tf.signal.inverse_stft_window_fn(frame_shift)
    raw = tf.signal.inverse_stft(x.raw, frame_size, frame_shift, fft_size, window)
    samples = dim * frame_shift + (frame_size - frame_shift)
    y = Tensor(raw[..., None], [*x.dims[:-2], samples, ctx.new_dim("feature", 1)], time_dim=samples)
    return ops.alias_dim(y, samples, out_spatial_dims[0] if out_spatial_dims else None)


@layer("multichannel_multiresolution_stft_layer", whole_sequences=True)
def multiresolution_stft(
    ctx: LayerContext,
    x: Tensor,
    *,
    frame_shift: int,
    frame_sizes: Sequence[int],
    fft_sizes: Sequence[int],
    window: str = "hanning",
    use_rfft: bool = True,
    nr_of_channels: int = 1,
    pad_last_frame: bool = False,
) -> Tensor:
    """The complex spectra of each frame size and, within those, of each channel, side by side.

    The first size gives the number of frames. `window` is "hanning", "blackman" or "ones". `pad_last_frame` keeps a
    last frame that the samples do not fill.
    """
    dim, channels = x.require_time_dim(), x.require_feature_dim()
    if window not in _WINDOWS:
        raise unknown("window", window, _WINDOWS)
    if not use_rfft:
        raise UserError("'use_rfft' must be on: the transform of complex samples is not implemented.")
    if channels.size != nr_of_channels:
        raise UserError(f"'nr_of_channels' is {nr_of_channels}, but the input is {x}.")
    x = ops.masked(x, 0, [dim])
    frames = (dim + (frame_shift - 1 if pad_last_frame else 0) - (frame_sizes[0] - 1)).ceildiv(frame_shift)
    parts = []
    for frame_size, fft_size in zip(frame_sizes, fft_sizes, strict=True):
        y = _spectra(ctx, x, dim, frames, (frame_size, frame_shift, fft_size), window)
        parts.append(ops.merge_dims(y, [channels, y.dims[-1]], channels * y.dims[-1], at=y.dims[-1]))
    return ops.concat_features(parts)


@layer("multichannel_stft_layer", whole_sequences=True)
def multichannel_stft(
    ctx: LayerContext,
    x: Tensor,
    *,
    frame_shift: int,
    frame_size: int,
    fft_size: int,
    window: str = "hanning",
    use_rfft: bool = True,
    nr_of_channels: int = 1,
    pad_last_frame: bool = False,
) -> Tensor:
    """`multichannel_multiresolution_stft_layer` with one frame size."""
    return multiresolution_stft(
        ctx,
        x,
        frame_shift=frame_shift,
        frame_sizes=[frame_size],
        fft_sizes=[fft_size],
        window=window,
        use_rfft=use_rfft,
        nr_of_channels=nr_of_channels,
        pad_last_frame=pad_last_frame,
    )


def _spectra(ctx: LayerContext, x: Tensor, dim: Dim, frames: Dim, sizes: tuple[int, int, int], window: str) -> Tensor:
    """[..., frames, bins], for the `sizes` of a frame, of the shift and of the transform."""
    frame_size, shift, fft_size = sizes
    count, padded = current_run().width(frames), Dim(name="padded")
    # At least one frame is computed, as the transform has no gradient for none.
    lacking = (tf.maximum(count, 1) - 1) * shift + frame_size - x.width(dim)
    x = ops.pad(x.with_last(dim), dim, 0, tf.maximum(lacking, 0), padded)
    raw = tf.signal.stft(x.raw, frame_size, shift, fft_size, _WINDOWS[window])[..., :count, :]
    bins = ctx.new_dim("feature", fft_size // 2 + 1)
    return Tensor(raw, [*x.dims[:-1], frames, bins], time_dim=frames, feature_dim=bins)
