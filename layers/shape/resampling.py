"""Layers that stretch, shrink or shift a sequence."""

from __future__ import annotations

import functools

import tensorflow as tf

from returnn_tf.base.errors import UserError, unknown
from returnn_tf.layers.shape.lookup import frames_at, insertion_points
from returnn_tf.network import LayerContext, layer
from returnn_tf.tensor import Dim, Tensor, current_run, ops

_RESIZE_KINDS = ("nn", "nearest_neighbor", "linear", "cubic", "fill")
# TensorFlow's bicubic filter: Keys' kernel with this parameter, tabulated at this many points between two frames.
_KEYS_A, _CUBIC_POINTS = -0.75, 1024


@layer("repeat", whole_sequences=True)
def repeat(ctx: LayerContext, x: Tensor, *, repetitions: Tensor | int, axis: ops.AxisSpec = "T") -> Tensor:
    """Each frame along `axis` as often as `repetitions` says, which may differ between frames and may be 0."""
    dim = ops.find_dim(x, axis)
    if isinstance(repetitions, Tensor):
        if not repetitions.raw.dtype.is_integer:
            raise UserError(f"the repetitions are {repetitions}, not whole numbers.", "Put a 'cast' layer before it.")
        if repetitions.own_dims and dim not in repetitions.dims:
            repetitions = ops.with_same_lengths(repetitions, ops.find_dim(repetitions, axis), dim)
        out_dim = ctx.new_dim("repeated")
        y = _repeated(x, dim, repetitions, out_dim)
    else:
        out_dim = dim * repetitions
        y = _stretched(x, dim, repetitions, out_dim)
    return _finished(ctx, ops.masked(y, 0, [out_dim]), out_dim)


@layer("remove", whole_sequences=True)
def remove(ctx: LayerContext, x: Tensor, *, symbol: int, axis: ops.AxisSpec = "T") -> Tensor:
    """The labels other than `symbol`. A negative one counts from the last class."""
    if not x.sparse_dim:
        raise UserError(f"this layer takes labels, not {x}.", "Use 'masked_computation' to drop other frames.")
    kept, out_dim = Tensor(tf.not_equal(x.raw, _label(x, symbol)), x.dims), ctx.new_dim("removed_items")
    return _finished(ctx, ops.masked(_repeated(x, ops.find_dim(x, axis), kept, out_dim), 0, [out_dim]), out_dim)


@layer("resize", whole_sequences=True)
def resize(
    ctx: LayerContext,
    x: Tensor,
    *,
    factor: Tensor | float,
    axis: ops.AxisSpec,
    kind: str = "nn",
    fill_value: float | None = None,
    fill_dropout: float | None = None,
) -> Tensor:
    """`axis` at `factor` times its length, rounded up.

    New frames are copies ("nn"), interpolated ("linear", "cubic") or `fill_value` ("fill"). `fill_dropout` leaves
    that share of them out at random, in evaluation too.
    """
    if kind not in _RESIZE_KINDS:
        raise unknown("kind", kind, _RESIZE_KINDS)
    dim = ops.find_dim(x, axis)
    if isinstance(factor, int):
        out_dim = dim * factor
    elif kind == "fill" or fill_dropout:
        raise UserError("the kind 'fill' and 'fill_dropout' need a whole number as the 'factor'.")
    else:
        out_dim = ctx.new_dim("resize")
        scale = factor.cast(tf.float32) if isinstance(factor, Tensor) else factor
        lengths = ops.elementwise(tf.multiply, ctx.run.sizes(dim).cast(tf.float32), scale)
        ctx.run.bind(out_dim, lengths.with_raw(tf.math.ceil(lengths.raw)).cast(tf.int32))
    y = _interpolated(x, dim, out_dim, kind)
    if kind != "fill" and not fill_dropout:
        return _finished(ctx, y, out_dim)
    is_old = Tensor(tf.equal(ops.positions(out_dim).raw % factor, 0), [out_dim])
    if kind == "fill":
        if fill_value is None:
            raise UserError("the option 'fill_value' is missing.")
        y = ops.where(is_old, y, _label(x, int(fill_value)) if x.sparse_dim else fill_value)
    if not fill_dropout:
        return _finished(ctx, y, out_dim)
    stays = tf.random.stateless_uniform([ctx.run.width(out_dim)], ctx.random_seed()) >= fill_dropout
    thinned = ctx.new_dim("resize")
    return _finished(ctx, _repeated(y, out_dim, is_old.with_raw(is_old.raw | stays), thinned), thinned)


@layer("shift_axis", whole_sequences=True)
def shift_axis(
    ctx: LayerContext,
    x: Tensor,
    *,
    axis: ops.AxisSpec,
    amount: int,
    pad: bool = True,
    pad_value: float = 0,
    adjust_size_info: bool = True,
) -> Tensor:
    """The frames `amount` places later, or earlier if that is negative. Those that leave the sequence are dropped.

    With `pad`, `pad_value` takes the free places; without, the sequence gets shorter. So it does after a shift to the
    front, unless `adjust_size_info` is off.
    """
    dim, distance = ops.find_dim(x, axis), abs(amount)
    x = ops.masked(x, pad_value, [dim]) if amount < 0 and ctx.run.mask_padding else x
    out_dim = dim if pad else dim - distance
    if pad and amount < 0 and adjust_size_info and dim.is_dynamic:
        # Not `dim - distance` itself, as this one keeps the width, so that it still lines up with the input.
        out_dim = Dim.derived("-", [dim, distance, 0])
        ctx.run.bind(out_dim, ctx.run.sizes(dim - distance), ctx.run.width(dim))
    if out_dim is not dim:
        ctx.name_axis(out_dim, "{}_shift_axis")
    left, start = amount if pad and amount > 0 else 0, max(-amount, 0)
    raw = ops.pad(x, dim, left, start, Dim(name="padded"), pad_value).raw
    raw = raw[(*[slice(None)] * x.axis(dim), slice(start, start + ctx.run.width(out_dim)))]
    return Tensor.of(x.with_renamed({dim: out_dim}), raw)


def _label(x: Tensor, label: int) -> int:
    assert x.sparse_dim
    return label + (x.sparse_dim.size or 0) if label < 0 else label


def _finished(ctx: LayerContext, y: Tensor, dim: Dim) -> Tensor:
    """`y` with `dim` after the batch, and under the config's name for it."""
    return ops.alias_dim(y.with_first(*dict.fromkeys([*y.batch_dims, dim])), dim, ctx.common.out_dim)


def _stretched(x: Tensor, dim: Dim, factor: int, out_dim: Dim) -> Tensor:
    y = ops.gather(x, dim, Tensor(ops.positions(out_dim).raw // factor, [out_dim]))
    return Tensor.of(x.with_renamed({dim: out_dim}), y.raw, y.dims)


def _repeated(x: Tensor, dim: Dim, counts: Tensor, out_dim: Dim) -> Tensor:
    """Each frame `counts` times, along `out_dim`, which gets its lengths here."""
    counts = ops.masked(ops.ensure_dims(counts.cast(tf.int32).with_sparse_dim(None), dim))
    current_run().bind(out_dim, ops.reduce(counts, "sum", [dim], use_mask=False))
    ends = counts.with_raw(tf.cumsum(counts.raw, counts.axis(dim)))
    return frames_at(x, dim, insertion_points(ends, dim, ops.positions(out_dim), "right"))


def _interpolated(x: Tensor, dim: Dim, out_dim: Dim, kind: str) -> Tensor:
    """Frame i lies at i * length / new length in the input, whose first and last frames go on for ever."""
    run = current_run()
    length, new_length, positions = (
        each.cast(tf.int64) for each in (run.sizes(dim), run.sizes(out_dim), ops.positions(out_dim))
    )
    places = ops.outer(lambda old, new, i: i * old / tf.maximum(new, 1), length, new_length, positions)
    before, fraction = tf.floor(places.raw), tf.cast(places.raw % 1, tf.float32)

    def neighbour(offset: int) -> Tensor:
        y = frames_at(x, dim, places.with_raw(before + offset))
        return Tensor.of(x.with_renamed({dim: out_dim}), y.raw, y.dims)

    if kind == "linear":
        weights = {0: 1 - fraction, 1: fraction}
    elif kind == "cubic":
        fraction = tf.round(fraction * _CUBIC_POINTS) / _CUBIC_POINTS
        weights = {offset: _keys_kernel(tf.abs(fraction - offset)) for offset in (-1, 0, 1, 2)}
    else:
        return neighbour(0)
    terms = [ops.elementwise(tf.multiply, neighbour(offset), places.with_raw(w)) for offset, w in weights.items()]
    return functools.reduce(functools.partial(ops.elementwise, tf.add), terms)


def _keys_kernel(distance: tf.Tensor) -> tf.Tensor:
    near = ((_KEYS_A + 2) * distance - (_KEYS_A + 3)) * distance**2 + 1
    return tf.where(distance <= 1, near, _KEYS_A * (distance - 1) * (distance - 2) ** 2)
