"""Layers that work on the bins of a spectrum."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from returnn_tf.base.errors import UserError, unknown
from returnn_tf.network import LayerContext, layer
from returnn_tf.network.initializers import InitSpec
from returnn_tf.tensor import Tensor, ops

_MEL_KNEE_HERTZ = 700.0


@layer("mel_filterbank")
def mel_filterbank(
    ctx: LayerContext,
    x: Tensor,
    *,
    sampling_rate: float = 16000,
    fft_size: int = 1024,
    nr_of_filters: int = 80,
    f_min: float | None = None,
    f_max: float | None = None,
) -> Tensor:
    """Triangular filters of height 1, evenly spaced on the scale log(1 + f / 700 Hz) from `f_min` to `f_max`."""
    bins = np.arange(fft_size // 2 + 1)
    if x.require_feature_dim().size != len(bins):
        raise UserError(f"the 'fft_size' {fft_size} gives {len(bins)} bins, but the input is {x}.")
    low, high = np.log1p(np.array([f_min or 0, f_max or sampling_rate / 2]) / _MEL_KNEE_HERTZ)
    corners = np.expm1(np.linspace(low, high, nr_of_filters + 2)) * _MEL_KNEE_HERTZ * fft_size / sampling_rate
    filters = [np.interp(bins, corners[first : first + 3], [0, 1, 0]) for first in range(nr_of_filters)]
    weights = tf.constant(np.transpose(filters), x.dtype)
    return ops.project(x.with_first(*x.batch_dims), weights, ctx.new_dim("feature", nr_of_filters))


@layer("dct", whole_sequences=True)
def dct(ctx: LayerContext, x: Tensor, *, type: int = 2, n: int | None = None, norm: str | None = None) -> Tensor:
    """The discrete cosine transform of the features, which are first cut or padded to `n`. `norm` may be "ortho"."""
    if type not in (1, 2, 3, 4):
        raise unknown("type", type, [1, 2, 3, 4])
    dim = x.require_feature_dim()
    x = x.with_first(*x.batch_dims).with_last(dim)
    out_dim = dim if n is None else ctx.new_dim("feature", n)
    return Tensor.of(x.with_renamed({dim: out_dim}), tf.signal.dct(x.raw, type, n, norm=norm))


@layer("alternating_real_to_complex")
def alternating_real_to_complex(ctx: LayerContext, x: Tensor) -> Tensor:
    """Each two features as the real and the imaginary part of one."""
    real, imaginary = _parts(ctx, x)
    return real.with_raw(tf.complex(real.raw, imaginary.raw))


@layer("complex_to_alternating_real")
def complex_to_alternating_real(ctx: LayerContext, x: Tensor) -> Tensor:
    """Each feature as two: its real and its imaginary part."""
    dim, pair = x.require_feature_dim(), ctx.new_dim("pair", 2)
    pairs = x.with_raw(tf.stack([tf.math.real(x.raw), tf.math.imag(x.raw)], -1), [*x.dims, pair])
    return ops.merge_dims(pairs, [dim, pair], dim * 2)


@layer("complex_linear_projection")
def complex_linear_projection(
    ctx: LayerContext, x: Tensor, *, nr_of_filters: int, clp_weights_init: InitSpec = "glorot_uniform"
) -> Tensor:
    """log |z W| for learned complex weights W. The features are the real and imaginary parts of z, in turn."""
    z, out_dim = alternating_real_to_complex(ctx, x), ctx.new_dim("feature", nr_of_filters)
    weights = ctx.param("clp_kernel", [2, z.require_feature_dim(), out_dim], clp_weights_init)
    y = ops.project(z, tf.complex(weights[0], weights[1]), out_dim)
    return ops.log_of(y.with_raw(tf.abs(y.raw)))


@layer("signal_masking")
def signal_masking(ctx: LayerContext, *, signal: Tensor, mask: Tensor) -> Tensor:
    """`signal`, which may be complex, times `mask`."""
    return ops.elementwise(tf.multiply, signal, mask.cast(signal.dtype))


@layer("first_t_frames_noise_estimator", whole_sequences=True)
def first_t_frames_noise_estimator(ctx: LayerContext, x: Tensor, *, nr_of_frames: int) -> Tensor:
    """In every frame, the mean of the first `nr_of_frames`; for -1, that of all."""
    dim = x.require_time_dim()
    first, lengths = ctx.new_dim("first"), ctx.run.sizes(dim)
    counts = lengths if nr_of_frames == -1 else lengths.with_raw(tf.minimum(lengths.raw, nr_of_frames))
    ctx.run.bind(first, counts, ctx.run.width(dim))
    return ops.expand_to(ops.reduce(x.renamed({dim: first}), "mean", [first]), x.dims)


def _parts(ctx: LayerContext, x: Tensor) -> tuple[Tensor, Tensor]:
    dim = x.require_feature_dim()
    if (dim.size or 1) % 2:
        raise UserError(f"an even number of features is needed, but the input is {x}.")
    x = x.with_last(dim)
    half = x.with_renamed({dim: ctx.new_dim("complex", (dim.size or 0) // 2)})
    return Tensor.of(half, x.raw[..., 0::2]), Tensor.of(half, x.raw[..., 1::2])
