"""Normalisation of each frame over its features, and of each feature over the batch."""

from __future__ import annotations

from typing import NamedTuple

import tensorflow as tf

from returnn_tf import native_ops
from returnn_tf.base.errors import UserError
from returnn_tf.nn import kernels
from returnn_tf.nn.frames import has_kernels, holds_lengths, needed_rows, row_mask
from returnn_tf.tensor import Dim, Tensor, current_run, ops


class Moments(NamedTuple):
    """The `mean` and the biased `variance` of each feature over `count` frames. They have no gradient."""

    mean: tf.Tensor
    variance: tf.Tensor
    count: tf.Tensor


def layer_norm(x: Tensor, dim: Dim, scale: tf.Tensor, bias: tf.Tensor | None, epsilon: float) -> Tensor:
    """(x - mean) / sqrt(variance + epsilon) * scale + bias along `dim` (Ba et al., 2016), laid out like `x`."""
    return _frame_norm(x, dim, scale, bias, epsilon, rms=False)


def rms_norm(x: Tensor, dim: Dim, scale: tf.Tensor, bias: tf.Tensor | None, epsilon: float) -> Tensor:
    """x / sqrt(mean(x ** 2) + epsilon) * scale + bias along `dim` (Zhang and Sennrich, 2019), laid out like `x`."""
    return _frame_norm(x, dim, scale, bias, epsilon, rms=True)


def batch_norm(
    x: Tensor, dim: Dim, scale: tf.Tensor | None, bias: tf.Tensor | None, epsilon: float, *, use_mask: bool
) -> tuple[Tensor, Moments]:
    """The formula of `layer_norm` with each feature's moments over all other dims (Ioffe and Szegedy, 2015).

    Padded frames count only without `use_mask`. The result is laid out like `x`.
    """
    y = x.with_last(dim)
    rows = y.dims[:-1]
    padded = ops.padded_dims(rows) if use_mask else []
    if not use_mask:
        ops.note_padding_read(rows)
    if not holds_lengths(rows, padded):
        raise UserError(f"the lengths of {x} depend on an axis that it lacks.")
    scale = tf.ones([dim.size], x.dtype) if scale is None else scale
    bias = tf.zeros([dim.size], x.dtype) if bias is None else bias
    counted, real = row_mask(rows, padded), needed_rows(rows) if padded and has_kernels(y) else None
    with kernels.optional_ops():
        raw, mean, variance = native_ops.batch_norm(y.raw, scale, bias, epsilon, counted=counted, real=real)

    def count() -> tf.Tensor:
        return tf.cast(tf.size(y.raw) // dim.size if counted is None else tf.reduce_sum(counted), x.dtype)

    moments = Moments(mean, variance, current_run().memo(("frames", x.dtype, use_mask, *rows), count))
    return y.with_raw(raw).transposed(x.dims), moments


def _frame_norm(x: Tensor, dim: Dim, scale: tf.Tensor, bias: tf.Tensor | None, epsilon: float, rms: bool) -> Tensor:
    y = x.with_last(dim)
    real = needed_rows(y.dims[:-1]) if has_kernels(y) else None
    with kernels.optional_ops():
        raw = kernels.composite(native_ops.frame_norm)(y.raw, scale, bias, epsilon, rms=rms, real=real)
    return y.with_raw(raw).transposed(x.dims)
