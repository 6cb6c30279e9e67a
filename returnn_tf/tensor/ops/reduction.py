"""Reductions and softmax that leave padding out."""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf

from returnn_tf.base.errors import UserError, unknown
from returnn_tf.tensor.dim import Dim
from returnn_tf.tensor.ops.activations import activate
from returnn_tf.tensor.ops.broadcast import elementwise, expand_to
from returnn_tf.tensor.ops.masking import count_frames, masked, never_empty, note_padding_read, padded_dims
from returnn_tf.tensor.run import current_run
from returnn_tf.tensor.tensor import Tensor

_MODES = ("sum", "mean", "avg", "max", "min", "logsumexp", "any", "all", "argmax", "argmin")


def reduce(x: Tensor, mode: str, dims: Sequence[Dim], *, use_mask: bool = True) -> Tensor:
    """Reduce `dims` away by one of sum, mean, max, min, logsumexp, any, all, argmax and argmin."""
    mode = "mean" if mode.lower() == "avg" else mode.lower()
    if mode not in _MODES:
        raise unknown("mode", mode, _MODES)
    axes, raw = [x.axis(dim) for dim in dims], x.raw
    if not use_mask:
        note_padding_read(dims)
    elif padded_dims(dims):
        if mode == "mean":
            return elementwise(tf.math.divide_no_nan, reduce(x, "sum", dims), count_frames(dims).cast(x.dtype))
        neutral = _neutral_element(mode, x.raw.dtype)
        x = masked(x, neutral, dims)
        axes = [x.axis(dim) for dim in dims]
        raw = x.raw if mode in ("sum", "any", "all") else never_empty(x.raw, axes, neutral)
    if not mode.startswith("arg"):
        return x.with_raw(getattr(tf, f"reduce_{mode}")(raw, axes), x.dims_without(*dims))
    if len(dims) != 1:
        raise UserError(f"{mode} takes one axis, not {list(dims)}.")
    indices = getattr(tf, mode)(raw, axes[0], output_type=tf.int32)
    return x.with_raw(indices, x.dims_without(*dims)).with_sparse_dim(dims[0])


def longest(dim: Dim, rows: Sequence[Dim]) -> Tensor:
    """The greatest length along `dim` in each of the `rows`, such as the batch."""
    sizes = current_run().sizes(dim)
    return expand_to(reduce(sizes, "max", sizes.dims_without(*rows)), rows)


def softmax(x: Tensor, dim: Dim, *, log: bool = False, use_mask: bool = True) -> Tensor:
    """The softmax over `dim`, which becomes the last axis. Padding gets no weight."""
    x = x.with_last(dim)
    if not use_mask:
        note_padding_read([dim])
    # Finite, so that an empty sequence gives no NaN.
    y = activate(masked(x, x.raw.dtype.min, [dim]) if use_mask else x, "log_softmax" if log else "softmax")
    if dim.size is None and not log and (watcher := current_run().attention_watcher) and watcher.wants(dim, x.dims):
        watcher.note(y, dim)
    return y


def _neutral_element(mode: str, dtype: tf.DType) -> float:
    if mode in ("sum", "any", "all"):
        return mode == "all"
    return dtype.max if mode.endswith("min") else dtype.min
