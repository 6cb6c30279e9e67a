"""Layers that add frames at the ends of an axis."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import tensorflow as tf

from returnn_tf.base.errors import UserError, unknown
from returnn_tf.layers.shape.lookup import zero_where_empty
from returnn_tf.network import LayerContext, layer
from returnn_tf.network.options import as_list
from returnn_tf.tensor import Dim, Tensor, ops

Amount = int | Dim

# The frame that stands at a position outside a sequence whose last one is `last`.
_MIRRORS: dict[str, Callable[[tf.Tensor, tf.Tensor], tf.Tensor]] = {
    "replication": lambda at, last: at,
    "reflect": lambda at, last: last - tf.abs(last - tf.abs(at)),
    "symmetric": lambda at, last: tf.where(at < 0, -1 - at, tf.minimum(at, 2 * last + 1 - at)),
}


@layer("pad")
def pad(
    ctx: LayerContext,
    x: Tensor,
    *,
    axes: ops.AxisSpec,
    padding: Amount | Sequence[Amount] | Sequence[Sequence[Amount]],
    out_dims: Dim | Sequence[Dim] | None = None,
    handle_dynamic_dims: bool | None = None,
    value: Tensor | float = 0,
    mode: str = "constant",
) -> Tensor:
    """Add frames left and right: of `value`, or by the `mode` "reflect", "symmetric" or "replication".

    `padding` is one amount, one pair, or a pair for each of `axes`. With `handle_dynamic_dims` (default from behaviour
    version 21) the new frames on the right follow each sequence's own end, and otherwise the batch's padding.
    """
    mode, dims = mode.lower(), ops.find_dims(x, axes)
    if mode != "constant" and mode not in _MIRRORS:
        raise unknown("mode", mode, ["constant", *_MIRRORS])
    if handle_dynamic_dims is None:
        handle_dynamic_dims = ctx.run.behavior_version >= 21
    per_sequence = handle_dynamic_dims or ctx.run.mask_padding
    aliases = as_list(out_dims) or [None] * len(dims)
    for dim, (left, right), alias in zip(dims, amounts_for(padding, len(dims)), aliases, strict=True):
        out_dim = left + dim + right
        if mode == "constant":
            x = _extended(x, dim, _count(left), _count(right), out_dim, value, per_sequence)
        else:
            length = ctx.run.sizes(dim) if per_sequence else Tensor(tf.convert_to_tensor(x.width(dim)))
            x = _mirrored(x, dim, _count(left), length, out_dim, mode)
        x = ops.alias_dim(x, out_dim, alias)
    return x


@layer("prefix_in_time", whole_sequences=True)
def prefix_in_time(
    ctx: LayerContext,
    x: Tensor,
    *,
    axis: ops.AxisSpec = "T",
    prefix: float = 0.0,
    repeat: Tensor | int = 1,
    size_base: Tensor | None = None,
) -> Tensor:
    """`repeat` frames of `prefix`, then `x`. The layer `size_base` has the resulting lengths, and lends its dim."""
    dim = ops.find_dim(x, axis)
    if isinstance(repeat, Tensor):
        out_dim = ctx.new_dim("prefixed")
        ctx.run.bind(out_dim, ops.elementwise(tf.add, ctx.run.sizes(dim), repeat).with_sparse_dim(None))
        y = ops.gather_within(x, dim, ops.outer(lambda count, at: at - count, repeat, ops.positions(out_dim)), prefix)
    else:
        out_dim = repeat + dim
        y = ops.pad(x, dim, repeat, 0, out_dim, prefix)
    if size_base:
        return ops.with_same_lengths(y, out_dim, size_base.require_time_dim())
    return ops.alias_dim(y, out_dim, ctx.common.out_dim)


@layer("postfix_in_time", whole_sequences=True)
def postfix_in_time(
    ctx: LayerContext, x: Tensor, *, axis: ops.AxisSpec = "T", postfix: Tensor | float = 0.0, repeat: int = 1
) -> Tensor:
    """Each sequence, then `repeat` frames of `postfix`: a number, or a layer without `axis`."""
    dim = ops.find_dim(x, axis)
    y = _extended(x, dim, 0, repeat, dim + repeat, postfix, per_sequence=True)
    return ops.alias_dim(y, dim + repeat, ctx.common.out_dim)


def _extended(
    x: Tensor, dim: Dim, left: int, right: int, out_dim: Dim, value: Tensor | float, per_sequence: bool
) -> Tensor:
    if not isinstance(value, Tensor):
        return ops.pad(ops.masked(x, value, [dim]) if per_sequence and right else x, dim, left, right, out_dim, value)
    is_given = _extended(Tensor(tf.ones([x.width(dim)], tf.bool), [dim]), dim, left, right, out_dim, 0, per_sequence)
    return ops.where(is_given, ops.pad(x, dim, left, right, out_dim), value.cast(x.dtype))


def _mirrored(x: Tensor, dim: Dim, left: int, length: Tensor, out_dim: Dim, mode: str) -> Tensor:
    def source(size: tf.Tensor, at: tf.Tensor) -> tf.Tensor:
        return tf.maximum(tf.minimum(_MIRRORS[mode](at - left, size - 1), size - 1), 0)

    like = x.with_renamed({dim: out_dim})
    y = zero_where_empty(ops.gather(x, dim, ops.outer(source, length, ops.positions(out_dim))), dim)
    return Tensor.of(like, y.raw_as(like.dims))


def amounts_for(padding: Amount | Sequence[Amount] | Sequence[Sequence[Amount]], count: int) -> list[list[Amount]]:
    """The amounts on the left and on the right, for each of `count` axes."""
    given = as_list(padding) if isinstance(padding, Sequence) else [padding, padding]
    pairs = [as_list(pair) for pair in given] if given and isinstance(given[0], Sequence) else [given] * count
    if len(pairs) != count or any(len(pair) != 2 for pair in pairs):
        raise UserError(f"'padding' is {padding!r}, not one amount, one pair, or a pair for each of {count} axes.")
    return pairs


def _count(amount: Amount) -> int:
    size = amount.size if isinstance(amount, Dim) else amount
    if size is None or size < 0:
        raise UserError(f"an amount of padding is a fixed size from 0 up, not {amount}.")
    return size
