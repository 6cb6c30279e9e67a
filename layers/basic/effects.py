"""Layers that pass their input on, and change its gradient, or check or print something on the way."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import tensorflow as tf

from returnn_tf.network import LayerContext, layer
from returnn_tf.tensor import Tensor, ops


@layer("scaled_grad")
def scaled_grad(
    ctx: LayerContext,
    x: Tensor,
    *,
    scale: Tensor | float,
    shift: Tensor | float | None = None,
    scale_shift_by_sum_over_axis: ops.AxisSpec = None,
    clip_max_axis: ops.AxisSpec = None,
) -> Tensor:
    """`x`, whose gradient `g` becomes `g * scale + shift`.

    `scale_shift_by_sum_over_axis` scales `shift` by sum(|g|), and `clip_max_axis` keeps the result within max(|g|).
    """
    axes, clipped = (
        [x.axis(dim) for dim in ops.find_dims(x, axis)] for axis in (scale_shift_by_sum_over_axis, clip_max_axis)
    )
    factor, offset = (v.raw_as(x.dims) if isinstance(v, Tensor) else v for v in (scale, shift))

    @tf.custom_gradient
    def scaled(raw: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
        def gradient(g: tf.Tensor) -> tf.Tensor:
            g = tf.convert_to_tensor(g)
            changed = g * factor
            if offset is not None:
                changed += offset * tf.reduce_sum(tf.abs(g), axes, keepdims=True) if axes else offset
            if not clipped:
                return changed
            limit = tf.reduce_max(tf.abs(g), clipped, keepdims=True)
            return tf.clip_by_value(changed, -limit, limit)

        return tf.identity(raw), gradient

    return x.with_raw(scaled(x.raw))


@layer("assert")
def assert_layer(ctx: LayerContext, x: Tensor, *, message: str) -> Tensor:
    """True, after failing with `message` unless `x` holds in all real frames."""
    check = tf.debugging.Assert(tf.reduce_all(ops.masked(x, True).raw), [message])
    with tf.control_dependencies([check]):
        return Tensor(tf.identity(True))


@layer("identity")
def identity(
    ctx: LayerContext, x: Tensor, *, control_dependencies: Sequence[Tensor] | None = None, after: Sequence[Tensor] = ()
) -> Tensor:
    """`x`, once the layers in either list have run: also in a plain graph, which drops what no result depends on."""
    with tf.control_dependencies([each.raw for each in (*after, *(control_dependencies or ()))]):
        return x.with_raw(tf.identity(x.raw))


@layer("print")
def print_layer(
    ctx: LayerContext, x: Tensor, *, summarize: int | None = 99, extra_print_args: Sequence[object] = ()
) -> Tensor:
    """`x`, which goes to stderr too, padding included: the first and last `summarize` entries along each axis."""
    printed = tf.print(f"{ctx.node.path} {x}:", x.raw, *extra_print_args, summarize=summarize or -1)
    with tf.control_dependencies([printed]):
        return x.with_raw(tf.identity(x.raw))
