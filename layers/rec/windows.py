"""Layers that gather frames along time. In a loop they look back at the steps so far."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from returnn_tf.base.errors import UserError, unknown
from returnn_tf.layers.rec.initial import output_param_name
from returnn_tf.network import LayerContext, Mode, layer, single_step_dim
from returnn_tf.network.graph import Ref
from returnn_tf.network.spec import Plan
from returnn_tf.tensor import Dim, DimKind, Tensor, ops


@layer("window", stateful=True)
def window(
    ctx: LayerContext,
    x: Tensor,
    *,
    window_size: int | None = None,
    window_dim: Dim | None = None,
    window_left: int | None = None,
    window_right: int | None = None,
    axis: ops.AxisSpec = "T",
    padding: str = "same",
    stride: int = 1,
    out_spatial_dim: Dim | None = None,
    _use_opt_dim_order: bool | None = None,
) -> Tensor:
    """Each frame with its neighbours, along a new axis after `axis`. In a loop, `window_right` must be 0.

    From behaviour version 18, or with `_use_opt_dim_order`, the two axes come first.
    """
    size = window_size or (window_dim and window_dim.size)
    if not size:
        raise UserError("the option 'window_size' is missing.")
    window_dim = window_dim or ctx.new_dim("window", size, DimKind.SPATIAL)
    x = x.with_first(*x.batch_dims)
    dim = ctx.sequence_dim(x, axis)
    if window_left == size and dim in (None, ctx.step_dim):  # Some published configs count the current frame.
        window_left = size - 1
    left, right = margins(size, window_left, window_right, padding)
    if dim is None:
        if (left, right, stride) != (size - 1, 0, 1):
            raise UserError("in a loop, a window can only look back, by single steps.", "Set 'window_right' to 0.")
        dims = [*x.batch_dims, window_dim, *x.own_dims]
        old = ctx.state("window", x.with_dims(dims))
        x = ops.ensure_dims(x, *old.batch_dims)
        old = ops.ensure_dims(old, *x.batch_dims).with_first(*x.batch_dims)
        at = old.axis(window_dim)
        y = x.with_raw(tf.concat([tf.split(old.raw, [1, -1], at)[1], x.raw_as(old.dims)], at), old.dims)
        ctx.set_state("window", y)
        return y
    if dim is ctx.step_dim:
        x = ops.ensure_dims(x, dim)
        x = x.with_first(*(d for d in x.batch_dims if d is not dim), dim)
    out_dim, padded = (dim if padding == "same" else dim - (size - 1)).ceildiv(stride), Dim(name="padded")
    x = ops.pad(ops.masked(x, 0, [dim]) if ctx.run.mask_padding else x, dim, left, right, padded)
    indices = ops.positions(out_dim).raw[:, None] * stride + tf.range(size)
    y = ops.gather(x, padded, Tensor(indices, [out_dim, window_dim]))
    if (
        ctx.run.behavior_version >= 18 if _use_opt_dim_order is None else _use_opt_dim_order
    ) and dim is not ctx.step_dim:
        y = y.with_first(window_dim, out_dim) if stride == 1 else y.with_first(out_dim, window_dim)
    return ops.alias_dim(y, out_dim, out_spatial_dim)


def margins(size: int, left: int | None, right: int | None, padding: str) -> tuple[int, int]:
    """The zeros that a `window` layer adds before and after its input."""
    if padding not in ("same", "valid"):
        raise unknown("padding", padding, ["same", "valid"])
    if padding == "valid":
        if left is not None or right is not None:
            raise UserError("'window_left' and 'window_right' need the padding 'same'.")
        return 0, 0
    if right is None:
        right = size // 2 if left is None else size - 1 - left
    if left not in (None, size - 1 - right) or not 0 <= right < size:
        raise UserError(f"{left} frames on the left and {right} on the right make no window of {size}.")
    return size - 1 - right, right


@layer("cumsum", stateful=True)
def cumsum(
    ctx: LayerContext,
    x: Tensor,
    *,
    axis: ops.AxisSpec = "T",
    additional_left_summand_per_element: float | None = None,
    reverse: bool = False,
) -> Tensor:
    """The running sum along `axis`, starting from `initial_output`."""
    if additional_left_summand_per_element is not None:
        x = x.with_raw(additional_left_summand_per_element + x.raw)
    initial, dim = ctx.node.initial_output, ctx.sequence_dim(x, axis)
    if isinstance(initial, Ref):
        x = ops.ensure_dims(x, *ctx.get(initial).batch_dims)
    if dim is None:
        if reverse:
            raise UserError("in a loop, a sum cannot run in reverse.")
        y = ops.elementwise(tf.add, x, ctx.state("sum", x, initial, output_param_name(ctx.node)))
        ctx.set_state("sum", y)
        return y
    x = ops.ensure_dims(x, dim)
    y = x.with_raw(tf.cumsum((ops.masked(x, 0, [dim]) if reverse else x).raw_as(x.dims), x.axis(dim), reverse=reverse))
    if initial is None:
        return y
    frame = x.with_dims(x.dims_without(dim))
    return ops.elementwise(tf.add, y, ctx.initial_value(initial, frame, output_param_name(ctx.node)))


def _plan_growing(options: dict[str, Any], mode: Mode) -> Plan:
    return Plan(options, grows=True)


@layer("cum_concat", stateful=True, plan=_plan_growing)
def cum_concat(ctx: LayerContext, x: Tensor, *, out_spatial_dim: Dim, axis: ops.AxisSpec = single_step_dim) -> Tensor:
    """In a loop: the inputs of all steps up to this one, along `out_spatial_dim`."""
    run = ctx.run
    if axis is not single_step_dim or not (ctx.step or ctx.step_dim):
        raise UserError("this layer runs along the steps of a loop, and along nothing else.")
    if dim := ctx.step_dim:
        # One copy of the sequence serves all steps: only the length differs between them.
        x = ops.masked(ops.ensure_dims(x, dim), 0, [dim]).renamed({dim: out_spatial_dim})
        run.bind(out_spatial_dim, Tensor(ops.positions(dim).raw + 1, [dim]), run.width(dim))
        return x.with_time_dim(out_spatial_dim).with_first(*x.batch_dims, out_spatial_dim)
    step = ctx.require_step()
    y, history = remember(ctx, "frames", x, before=x.own_dims)
    index = ctx.step_index()
    run.bind(out_spatial_dim, index.with_raw(index.raw + 1), step.count + 1)
    if not index.dims:
        return y.renamed({history: out_spatial_dim})
    shifted = ops.elementwise(tf.add, index.with_raw(step.count - index.raw), ops.positions(out_spatial_dim))
    return ops.gather(y, history, shifted.with_raw(tf.minimum(shifted.raw, step.count)))


def remember(ctx: LayerContext, name: str, x: Tensor, before: list[Dim]) -> tuple[Tensor, Dim]:
    """The values of `x` in all steps up to this one, along a new dim that stands `before` the given ones.

    The newest is last. A hypothesis that a mask held back in some steps has as many zeros in front.
    """
    history = ctx.new_dim("history")
    rest = [dim for dim in x.own_dims if dim not in before]
    old = ctx.state(name, x.with_dims([*x.batch_dims, *rest, history, *before]))
    batch_dims = list(dict.fromkeys([*old.batch_dims, *x.batch_dims]))
    dims = [*batch_dims, *rest, history, *before]
    frames = [ops.ensure_dims(each, *batch_dims).raw_as(dims) for each in (old, x)]
    y = Tensor(tf.concat(frames, dims.index(history)), dims, sparse_dim=x.sparse_dim, feature_dim=x.feature_dim)
    ctx.set_state(name, y)
    return y, history
