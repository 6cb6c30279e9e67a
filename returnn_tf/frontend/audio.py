"""`rf.audio`: the short-time Fourier transform, mel features and SpecAugment."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import returnn_tf.frontend as rf
from returnn_tf.base import UserError
from returnn_tf.frontend.backend import primitive
from returnn_tf.frontend.functions.dims import cropped
from returnn_tf.frontend.settings import current_settings, masks_padding, should_mask
from returnn_tf.frontend.tensor import Dims, Tensor, as_dims
from returnn_tf.tensor import Dim

__all__ = ["log_mel_filterbank_from_raw", "mask", "mel_filterbank", "random_mask", "random_warp", "specaugment"]


def stft(
    x: Tensor,
    *,
    in_spatial_dim: Dim,
    frame_step: int,
    frame_length: int,
    fft_length: int | None = None,
    window_use_frame_length: bool = True,
    align_window_left: bool = True,
    window_enforce_even: bool = True,
    out_spatial_dim: Dim | None = None,
    out_dim: Dim | None = None,
    use_mask: bool | None = None,
) -> tuple[Tensor, Dim, Dim]:
    """The short-time Fourier transform: the complex spectrum of each Hann-windowed frame.

    The defaults frame the signal as TensorFlow and SciPy do. With the three window options off, it is as in PyTorch and
    librosa.

    Args:
        x: The samples.
        in_spatial_dim: Their dim.
        frame_step: The samples from one frame to the next.
        frame_length: The samples in a window.
        fft_length: The size of the transform; by default `frame_length`.
        window_use_frame_length: A frame needs `frame_length` samples to count. If false, it needs `fft_length`.
        align_window_left: The window starts with the frame. If false, it is centred in `fft_length`.
        window_enforce_even: Shorten a window of an odd length by one.
        out_spatial_dim: The dim of the frames, if it exists already.
        out_dim: The dim of the `fft_length // 2 + 1` frequencies, if it exists already.
        use_mask: Set the batch's padding to zero first; by default as `use_mask_default` says.

    Returns:
        The spectrum, the dim of the frames, and that of the frequencies.

    Example:
        >>> time = rf.Dim(16, name="time")
        >>> spectrum, frames, bins = rf.stft(rf.ones([time]), in_spatial_dim=time, frame_step=4, frame_length=8)
        >>> spectrum.dtype, frames.dimension, bins.dimension
        ('complex64', 3, 5)
    """
    fft_length = fft_length or frame_length
    if fft_length < frame_length:
        raise UserError(f"the fft_length {fft_length} is below the frame_length {frame_length}.")
    span = frame_length if window_use_frame_length else fft_length
    frames = rf.calc_conv_out_length(in_spatial_dim, filter_size=span, stride=frame_step, padding="valid")
    size = frame_length - frame_length % 2 if window_enforce_even else frame_length
    hann = np.pad(
        np.sin(np.pi * np.arange(size) / size) ** 2, (0 if align_window_left else (fft_length - size) // 2, 0)
    )
    samples, room = Dim(len(hann), name="samples"), in_spatial_dim + fft_length
    x = x.copy_masked(0, dims=[in_spatial_dim]) if should_mask(use_mask, "stft") else x
    positions = rf.combine_bc(rf.range_over_dim(frames) * frame_step, "+", rf.range_over_dim(samples))
    x = rf.gather(cropped(x, in_spatial_dim, 0, room), indices=positions, axis=room)
    out_dim = out_dim or Dim(fft_length // 2 + 1, name="frequency")
    x *= rf.convert_to_tensor(hann, dims=[samples], dtype="float32")
    spectrum = primitive("rfft", rf.cast(x, "float32"), axis=samples, fft_length=fft_length, new_dim=out_dim)
    spectrum.feature_dim = out_dim
    return *rf.replace_dim(spectrum, in_dim=frames, out_dim=out_spatial_dim or frames), out_dim


def mel_filterbank(
    x: Tensor,
    *,
    in_dim: Dim,
    out_dim: Dim,
    sampling_rate: float,
    fft_length: int | None = None,
    f_min: float | None = None,
    f_max: float | None = None,
) -> Tensor:
    """Apply triangular filters of height 1, evenly spaced in mel = 1125 ln(1 + Hz / 700).

    Args:
        x: A power or magnitude spectrum.
        in_dim: The dim of its frequencies.
        out_dim: The dim of the filters.
        sampling_rate: In Hz.
        fft_length: The size of the transform that gave `x`; by default `2 * (in_dim - 1)`.
        f_min: The lower edge of the first filter, in Hz; by default 0.
        f_max: The upper edge of the last filter; by default half of `sampling_rate`.

    Example:
        >>> bins, mels = rf.Dim(257, name="bins"), rf.Dim(40, name="mels")
        >>> rf.audio.mel_filterbank(rf.ones([bins]), in_dim=bins, out_dim=mels, sampling_rate=16_000).batch_shape
        (40,)
    """
    limits = np.log1p(np.array([f_min or 0, f_max or sampling_rate / 2]) / 700)
    hertz = 700 * np.expm1(np.linspace(limits[0], limits[1], out_dim.dimension + 2))
    corners = hertz * (fft_length or 2 * (in_dim.dimension - 1)) / sampling_rate
    filters = [np.interp(range(in_dim.dimension), corners[i : i + 3], [0, 1, 0]) for i in range(out_dim.dimension)]
    y = rf.matmul(x, rf.convert_to_tensor(np.transpose(filters), dims=[in_dim, out_dim], dtype=x.dtype), reduce=in_dim)
    y.feature_dim = out_dim
    return y


def log_mel_filterbank_from_raw(
    raw_audio: Tensor,
    *,
    in_spatial_dim: Dim,
    out_dim: Dim,
    sampling_rate: int = 16_000,
    window_len: float = 0.025,
    step_len: float = 0.010,
    n_fft: int | None = None,
    log_base: float = 10,
) -> tuple[Tensor, Dim]:
    """Log-mel features of a waveform: the logarithm of the power in each mel band.

    Args:
        raw_audio: The samples, with no feature dim or one of size 1.
        in_spatial_dim: Their dim.
        out_dim: The dim of the mel bands.
        sampling_rate: In Hz.
        window_len: The length of a frame, in seconds.
        step_len: The seconds from one frame to the next.
        n_fft: The size of the transform; by default the least power of two that holds a frame.
        log_base: The base of the logarithm. Powers below 1e-10 count as that.

    Returns:
        The features and the dim of their frames.

    Example:
        >>> time, mels = rf.Dim(16_000, name="time"), rf.Dim(40, name="mels")
        >>> features, _ = rf.audio.log_mel_filterbank_from_raw(rf.ones([time]), in_spatial_dim=time, out_dim=mels)
        >>> features.batch_shape
        (98, 40)
    """
    if raw_audio.dim == 1:
        raw_audio = rf.squeeze(raw_audio, raw_audio.feature_dim)
    length, step = int(window_len * sampling_rate), int(step_len * sampling_rate)
    n_fft = n_fft or 1 << (length - 1).bit_length()
    spectrum, frames, bins = stft(
        raw_audio, in_spatial_dim=in_spatial_dim, frame_step=step, frame_length=length, fft_length=n_fft
    )
    power = mel_filterbank(rf.square(rf.abs(spectrum)), in_dim=bins, out_dim=out_dim, sampling_rate=sampling_rate)
    return rf.safe_log(power, eps=1e-10) / math.log(log_base), frames


def specaugment(
    x: Tensor,
    *,
    spatial_dim: Dim,
    feature_dim: Dim | None = None,
    global_train_step_dependent: bool = True,
    only_on_train: bool = True,
    max_consecutive_spatial_dims: int = 20,
    max_consecutive_feature_dims: int | None = None,
    num_spatial_mask_factor: int = 100,
    num_masks_per_seq: bool | None = None,
    steps: Sequence[int] = (0, 1000, 2000),
) -> Tensor:
    """SpecAugment (Park et al., 2019): set random stretches of time and of the features to zero.

    Args:
        x: The features.
        spatial_dim: The dim of the frames.
        feature_dim: The dim of the features; by default that of `x`.
        global_train_step_dependent: Mask more after each of `steps`. If false, mask the most from the start.
        only_on_train: Leave `x` as it is outside of training.
        max_consecutive_spatial_dims: The most frames in one mask.
        max_consecutive_feature_dims: The most features in one mask; by default a fifth of them.
        num_spatial_mask_factor: The greatest number of time masks grows with the number of frames divided by this.
        num_masks_per_seq: Count each sequence's own frames for that, and not the longest one's. It is the default,
            except with `mask_padding = False` before behaviour version 28.
        steps: The three training steps at which the masking grows.

    Example:
        >>> time, mels = rf.Dim(100, name="time"), rf.Dim(40, name="mels")
        >>> options = {"only_on_train": False, "global_train_step_dependent": False}
        >>> y = rf.audio.specaugment(rf.ones([time, mels]), spatial_dim=time, **options)
        >>> bool((y.raw_tensor == 0).any())
        True
    """
    context, features = rf.get_run_ctx(), feature_dim or x.feature_dim
    if only_on_train and not context.is_train_flag_enabled(func=specaugment):
        return x
    if num_masks_per_seq is None:
        num_masks_per_seq = current_settings().rf_specaugment_num_masks_per_seq
    if num_masks_per_seq is None:
        num_masks_per_seq = rf.behavior_version() >= 28 or masks_padding()
    first, second, third = (
        rf.where(context.step >= step if global_train_step_dependent else True, 1, 0) for step in steps
    )
    frames = spatial_dim.get_size_tensor() if num_masks_per_seq else spatial_dim.get_dim_value_tensor()
    fewest, level = second + third, first + second + 2 * third
    if num_spatial_mask_factor > 0 and max_consecutive_spatial_dims > 0:
        most = rf.minimum(rf.maximum(frames // num_spatial_mask_factor, 2) * level, frames)
        counts: dict[str, Any] = {"min_num": rf.minimum(fewest, frames), "max_num": most}
        x = random_mask(
            x, mask_axis=spatial_dim, broadcast_axis=features, max_dims=max_consecutive_spatial_dims, **counts
        )
    widest = features.dimension // 5 if max_consecutive_feature_dims is None else max_consecutive_feature_dims
    if widest > 0:
        counts = {"min_num": fewest, "max_num": level + first}
        x = random_mask(x, mask_axis=features, broadcast_axis=spatial_dim, max_dims=widest, **counts)
    return x


def random_mask(
    x: Tensor,
    *,
    mask_axis: Dim,
    broadcast_axis: Dims,
    min_num: Tensor | int,
    max_num: Tensor | int,
    max_dims: Tensor | int,
    mask_value: Any = 0.0,
    max_num_bound: int | None = None,
) -> Tensor:
    """Set random stretches along one dim to a value. The stretches have distinct starts, and may overlap.

    Args:
        x: The input.
        mask_axis: The dim along which the stretches lie.
        broadcast_axis: The dim or dims that share a mask. All others have their own.
        min_num: The least number of stretches.
        max_num: The greatest number of stretches.
        max_dims: The greatest length of a stretch. The least is 1.
        mask_value: The value to set.
        max_num_bound: Has no effect: it serves graphs with fixed shapes.

    Example:
        >>> time = rf.Dim(10, name="time")
        >>> three_frames = {"min_num": 3, "max_num": 3, "max_dims": 1}
        >>> y = rf.audio.random_mask(rf.ones([time]), mask_axis=time, broadcast_axis=[], **three_frames)
        >>> float(y.raw_tensor.sum())
        7.0
    """
    rows = x.remaining_dims([mask_axis, *as_dims(broadcast_axis)])
    count = rf.random_uniform(rows, minval=min_num, maxval=max_num + 1, dtype="int32")
    count = rf.minimum(count, mask_axis.get_size_tensor())
    _, starts, stretches = rf.top_k(rf.random_uniform([*rows, mask_axis]), axis=mask_axis, k=count)
    widths = rf.random_uniform(starts.dims, minval=1, maxval=max_dims + 1, dtype="int32")
    offsets = rf.combine_bc(rf.range_over_dim(mask_axis), "-", starts)
    return rf.where(rf.reduce_any((offsets >= 0) & (offsets < widths), axis=stretches), mask_value, x)


def random_warp(
    x: Tensor, *, axis: Dim, broadcast_axis: Dims, max_shift: float, periods: tuple[float, float] = (50, 200)
) -> Tensor:
    """Stretch and squeeze `x` along one dim, as another speaker's pace or vocal tract would. Its length stays.

    Position i gets the value at i + a sin(2 pi i / period + phase), by linear interpolation, and at most that at an
    end. The amplitude a, the frequency and the phase are drawn uniformly.

    Args:
        x: The input.
        axis: The dim to warp.
        broadcast_axis: The dim or dims that share a warp. All others have their own.
        max_shift: The greatest amplitude, in positions.
        periods: The shortest and the longest period, in positions.

    Example:
        >>> time = rf.Dim(100, name="time")
        >>> ramp = rf.cast(rf.range_over_dim(time), "float32")
        >>> y = rf.audio.random_warp(ramp, axis=time, broadcast_axis=[], max_shift=3)
        >>> bool(0 < abs(y.raw_tensor - ramp.raw_tensor).max() <= 3)
        True
    """
    if max_shift < 0 or not 0 < periods[0] <= periods[1]:
        raise UserError(f"it needs max_shift >= 0 and 0 < periods[0] <= periods[1], but got {max_shift} and {periods}.")
    rows = x.remaining_dims([axis, *as_dims(broadcast_axis)])
    limits = (0, max_shift), (2 * math.pi / periods[1], 2 * math.pi / periods[0]), (0, 2 * math.pi)
    amplitude, frequency, phase = (low + (high - low) * rf.random_uniform(rows) for low, high in limits)
    positions = rf.cast(rf.range_over_dim(axis), "float32")
    origins = rf.maximum(positions + amplitude * rf.sin(rf.combine_bc(frequency, "*", positions) + phase), 0.0)
    whole = rf.cast(origins, "int32")
    below, above = (rf.gather(x, indices=index, axis=axis, clip_to_valid=True) for index in (whole, whole + 1))
    y = below + rf.cast(origins - rf.cast(whole, "float32"), x.dtype) * (above - below)
    y.feature_dim = x.feature_dim
    return y


def mask(x: Tensor, *, mask_axis: Dim, pos: Tensor, max_amount: Tensor | int, mask_value: Any = 0.0) -> Tensor:
    """Set one stretch of `x` along `mask_axis` to `mask_value`. It starts at `pos`, and has 1 to `max_amount` frames.

    Example:
        >>> time = rf.Dim(3, name="time")
        >>> y = rf.audio.mask(rf.ones([time]), mask_axis=time, pos=rf.convert_to_tensor(1), max_amount=1)
        >>> y.raw_tensor.tolist()
        [1.0, 0.0, 1.0]
    """
    widths = rf.random_uniform(pos.dims, minval=1, maxval=max_amount + 1, dtype="int32")
    offsets = rf.combine_bc(rf.range_over_dim(mask_axis), "-", pos)
    return rf.where((offsets >= 0) & (offsets < widths), mask_value, x)
