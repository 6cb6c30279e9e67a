"""Layers that draw random numbers. They keep no state: see `RunContext.random_seed`."""

from __future__ import annotations

import math
import zlib
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from returnn_tf import nn
from returnn_tf.base.errors import UserError, unknown
from returnn_tf.network import LayerContext, Mode, layer
from returnn_tf.network.options import as_list
from returnn_tf.network.spec import Plan
from returnn_tf.tensor import Dim, Tensor

_DISTRIBUTIONS = ("uniform", "normal", "truncated_normal")


def plan_waiting_for_sources(options: dict[str, Any], mode: Mode) -> Plan:
    """For a layer without inputs: those in "from" are only built first."""
    return Plan(options | {"from": [], "depends_on": as_list(options.get("depends_on")) + as_list(options["from"])})


@layer("random", stateful=True, plan=plan_waiting_for_sources)
def random(
    ctx: LayerContext,
    *,
    shape: Sequence[Dim | int],
    distribution: str,
    mean: Tensor | float | None = None,
    stddev: Tensor | float | None = None,
    bound: Tensor | float | None = None,
    minval: Tensor | float | None = None,
    maxval: Tensor | float | None = None,
    dtype: str = "float32",
    sparse_dim: Dim | None = None,
    feature_dim: Dim | None = None,
    seed: int | Sequence[int] | None = None,
    static: bool | None = None,
    shape_deps: Sequence[Tensor] = (),
    stop_grad: bool = False,
) -> Tensor:
    """Numbers that are new in each step, unless `static`. Layers with the same `seed` draw the same ones.

    "normal" and "truncated_normal", which is cut off at two `stddev`, take `mean` and `stddev`. So does "uniform", or
    else `bound`, or `minval` and `maxval` (0 and 1). `shape_deps` are layers that give lengths to dims in `shape`.
    """
    if distribution not in _DISTRIBUTIONS:
        raise unknown("distribution", distribution, _DISTRIBUTIONS)
    options = {"mean": mean, "stddev": stddev, "bound": bound, "minval": minval, "maxval": maxval}
    given = {name: _scalar(value, dtype, stop_grad) for name, value in options.items() if value is not None}
    arguments = _interval(given) if distribution == "uniform" else given
    if stray := arguments.keys() - ({"minval", "maxval"} if distribution == "uniform" else {"mean", "stddev"}):
        raise UserError(f"{min(stray)!r} does not go with the distribution {distribution!r} and {sorted(given)}.")
    dims = [size if isinstance(size, Dim) else ctx.new_dim(f"shape{axis}", size) for axis, size in enumerate(shape)]
    if ctx.step_dim and not static:
        dims.insert(0, ctx.step_dim)
    widths = tf.convert_to_tensor([ctx.run.width(dim) for dim in dims], tf.int32)
    draw = getattr(tf.random, f"stateless_{distribution}")
    raw = draw(widths, _seed(ctx, seed, static), dtype=tf.as_dtype(dtype), **arguments)
    return Tensor(raw, dims, sparse_dim=sparse_dim, feature_dim=feature_dim)


@layer("rand_int", stateful=True, plan=plan_waiting_for_sources)
def rand_int(
    ctx: LayerContext,
    *,
    shape: Sequence[Dim | int],
    maxval: Tensor | int,
    minval: Tensor | int = 0,
    dtype: str = "int32",
    sparse_dim: Dim | None = None,
    seed: int | None = None,
) -> Tensor:
    """Evenly drawn numbers from `minval`, short of `maxval`."""
    return random(
        ctx,
        shape=shape,
        distribution="uniform",
        minval=minval,
        maxval=maxval,
        dtype=dtype,
        sparse_dim=sparse_dim,
        seed=seed,
    )


@layer("fused_dropout", stateful=True)
def fused_dropout(
    ctx: LayerContext,
    x: Tensor,
    *,
    rate: float,
    noise_dims: Sequence[Dim] | None = None,
    scale: float = 1.0,
    residual: Tensor | None = None,
) -> Tensor:
    """`residual` + `scale` * dropout(x), also outside training. The mask varies over `noise_dims`, by default all."""
    if residual and set(residual.dims) != set(x.dims):
        raise UserError(f"the 'residual' {residual} has other axes than the input {x}.")
    dims = noise_dims if noise_dims is None or not ctx.step_dim else [ctx.step_dim, *noise_dims]
    return nn.dropout(x, rate, ctx.random_seed() if rate else None, dims, scale=scale, residual=residual)


def _scalar(value: Tensor | float, dtype: str, stop_gradient: bool) -> tf.Tensor:
    if isinstance(value, Tensor) and value.dims:
        raise UserError(f"a parameter of the distribution is {value}, not a scalar.")
    raw = tf.cast(value.raw if isinstance(value, Tensor) else value, dtype)
    return tf.stop_gradient(raw) if stop_gradient else raw


def _interval(given: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
    if given.keys() == {"bound"}:
        return {"minval": -given["bound"], "maxval": given["bound"]}
    if given.keys() - {"mean"} == {"stddev"}:
        middle, reach = given.get("mean", 0), given["stddev"] * math.sqrt(3)
        return {"minval": middle - reach, "maxval": middle + reach}
    return given


def _seed(ctx: LayerContext, seed: int | Sequence[int] | None, static: bool | None) -> tf.Tensor:
    if static:
        name = f"{ctx.run.seed} {ctx.node.path}" if seed is None else str(seed)
        return tf.constant([zlib.crc32(name.encode()), 0], tf.int64)
    return ctx.random_seed() if seed is None else ctx.run.random_seed(f"seed {seed}")
