"""Layers that overwrite the frames which are not to count."""

from __future__ import annotations

import tensorflow as tf

from returnn_tf.base.errors import UserError
from returnn_tf.network import LayerContext, layer
from returnn_tf.tensor import Tensor, ops


@layer("seq_len_mask", whole_sequences=True)
def seq_len_mask(
    ctx: LayerContext,
    x: Tensor,
    *,
    mask_value: float,
    axis: ops.AxisSpec = "T",
    seq_len_source: Tensor | None = None,
    start: Tensor | int | None = None,
    window_start: Tensor | int | None = None,
    window_size: Tensor | int | None = None,
) -> Tensor:
    """`x` with `mask_value` in the padding along `axis`, before `start`, and outside the window.

    The lengths are those of `seq_len_source`, if that is given.
    """
    if (window_start is None) != (window_size is None):
        raise UserError("'window_start' and 'window_size' go together.")
    dim = measured = ops.find_dim(x, axis)
    if seq_len_source and dim not in seq_len_source.dims:
        measured = seq_len_source.require_time_dim()
    positions = ops.positions(dim)
    keep = ops.outer(tf.greater, ctx.run.sizes(measured), positions)
    if start is not None:
        keep = ops.elementwise(lambda real, at, first: real & (at >= first), keep, positions, start)
    if window_start is not None and window_size is not None:
        operands = keep, positions, window_start, window_size
        keep = ops.elementwise(lambda real, at, first, size: real & (at >= first) & (at < first + size), *operands)
    return ops.where(keep, x, mask_value)


@layer("fill_unused")
def fill_unused(ctx: LayerContext, x: Tensor, *, fill_value: float = 0.0) -> Tensor:
    """`x` with `fill_value` in all its padding."""
    return ops.masked(x, fill_value)
