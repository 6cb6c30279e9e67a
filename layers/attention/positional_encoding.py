"""Encodings of position."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import tensorflow as tf

from returnn_tf.network import LayerContext, Mode, layer, single_step_dim
from returnn_tf.network.graph import Ref
from returnn_tf.network.initializers import InitSpec
from returnn_tf.network.spec import Plan
from returnn_tf.tensor import Dim, Tensor, ops

_TABLE = "distance_table"


def sinusoids(positions: Tensor, dim: Dim) -> Tensor:
    """Sines, then cosines, of `positions` at wavelengths from 2 pi to 10000 * 2 pi (Vaswani et al., 2017)."""
    half, odd = divmod(dim.size or 0, 2)
    rates = np.exp(np.arange(half) * -math.log(1e4) / max(half - 1, 1)).astype(np.float32)
    angles = tf.cast(positions.raw, tf.float32)[..., None] * rates
    raw = tf.concat([tf.sin(angles), tf.cos(angles), *[tf.zeros_like(angles[..., :1])] * odd], -1)
    return Tensor(raw, [*positions.dims, dim], feature_dim=dim)


@layer("positional_encoding", stateful=True)
def positional_encoding(
    ctx: LayerContext,
    x: Tensor,
    *,
    axis: ops.AxisSpec = "T",
    add_to_input: bool = False,
    constant: int = -1,
    offset: Tensor | None = None,
) -> Tensor:
    """A sinusoidal code of each frame's position (or of `constant`) plus `offset`."""
    dim = ctx.sequence_dim(x, axis)
    positions = Tensor(tf.constant(constant)) if constant >= 0 else ops.positions(dim) if dim else ctx.step_index()
    if offset:
        positions = ops.elementwise(tf.add, positions, offset.cast(tf.int32))
    if add_to_input:
        return ops.elementwise(tf.add, x, sinusoids(positions, x.require_feature_dim()))
    code = sinusoids(positions, ctx.out_dim())
    return ops.expand_to(code, list(dict.fromkeys([*x.dims_without(x.feature_dim), *code.dims])))


def _plan_relative(options: dict[str, Any], mode: Mode) -> Plan:
    return Plan(options, grows=True)


@layer("relative_positional_encoding", stateful=True, plan=_plan_relative)
def relative_positional_encoding(
    ctx: LayerContext,
    x: Tensor,
    *,
    clipping: int = 16,
    fixed: bool = False,
    forward_weights_init: InitSpec = "glorot_uniform",
    query_spatial_dim: ops.AxisSpec = "T",
    key_value_spatial_dim: ops.AxisSpec = None,
    query_offset: Tensor | int | None = None,
) -> Tensor:
    """A code of the distance from each query to each key, for the `key_shift` of `self_attention` (Shaw et al., 2018).

    Distances beyond `clipping` share a code. The codes are learned, or sinusoidal if `fixed`.
    """
    run, out_dim, distances = ctx.run, ctx.out_dim(), Dim(2 * clipping + 1, name="distances")
    query_dim = _if_bound(ctx, query_spatial_dim) or ctx.sequence_dim(x, query_spatial_dim)
    if key_value_spatial_dim is None:
        key_dim = ctx.new_dim("keys", query_dim.size if query_dim else None)
        width = run.width(query_dim) if query_dim else ctx.require_step().count + 1
        run.bind(key_dim, run.sizes(query_dim) if query_dim else Tensor(width), width)
        newest = Tensor(tf.convert_to_tensor(width - 1))
    else:
        key_dim = _if_bound(ctx, key_value_spatial_dim) or ops.find_dim(x, key_value_spatial_dim)
        newest = ctx.step_index() if ctx.step else Tensor(tf.constant(0))
    queries = ops.positions(query_dim) if query_dim else newest
    if query_offset is not None:
        queries = ops.elementwise(tf.add, queries if query_dim else Tensor(tf.constant(0)), query_offset)
    offsets = ops.outer(lambda query, key: key - query, queries, ops.positions(key_dim))
    indices = offsets.with_raw(tf.clip_by_value(offsets.raw, -clipping, clipping) + clipping)
    if fixed:
        table = sinusoids(ops.positions(distances), out_dim)
    else:
        table = Tensor(ctx.param("encoding_matrix", [distances, out_dim], forward_weights_init), [distances, out_dim])
    has_effects = ctx.common.batch_norm or ctx.common.control_dependencies_on_output
    if query_dim and key_value_spatial_dim is None and query_offset is None and not has_effects:
        ctx.provide(_TABLE, table)
    return ops.gather(table, distances, indices)


def distance_table(ctx: LayerContext, layer: Ref) -> Tensor | None:
    """The codes [distances, size] if `layer` only looks them up for each pair of frames. The middle one is for 0."""
    return None if layer.part else ctx.builder.values.get(Ref(layer.node, _TABLE))


def _if_bound(ctx: LayerContext, axis: ops.AxisSpec) -> Dim | None:
    """A dim that is given as such need not be one of the input's."""
    return axis if isinstance(axis, Dim) and axis is not single_step_dim and ctx.run.is_bound(axis) else None
