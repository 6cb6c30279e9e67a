"""How the layers of a decoder join a fused step: see `returnn_tf.network.fusion`.

Products, norms and attention begin a run of fused layers. Layers that cost little only continue one.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from returnn_tf.layers.attention import cross_attention, dot_product
from returnn_tf.layers.basic import elementwise, linear, normalization
from returnn_tf.layers.shape import layout, reinterpretation, reshaping
from returnn_tf.native_ops.step_values import (
    Activation,
    Attention,
    Columns,
    Combination,
    Heads,
    Norm,
    Value,
    Vector,
)
from returnn_tf.network import LayerContext
from returnn_tf.network.fusion import fuses
from returnn_tf.network.graph import Node, Ref
from returnn_tf.network.initializers import InitSpec
from returnn_tf.network.passes import plain_source
from returnn_tf.nn.fused_step import FusedStep, row_dims, row_features, row_width
from returnn_tf.nn.kv_cache import shared_frames
from returnn_tf.tensor import Dim, Template, Tensor, current_run, ops
from returnn_tf.tensor.hoisting import hoisted
from returnn_tf.tensor.ops.broadcast import match_dims
from returnn_tf.tensor.tensor import Activated
from returnn_tf.tensor.tf_internals import scratch_graph

_ACTIVATIONS = {name: name for name in ("relu", "gelu", "silu", "sigmoid", "tanh", "relu_square")}
_ACTIVATIONS |= {"swish": "silu", "gelu3": "gelu"}
_COMBINATIONS: dict[str, Any] = {"add": "add", "+": "add", "mul": "multiply", "multiply": "multiply", "*": "multiply"}
_OPS_THAT_MOVE_NOTHING = "Reshape", "ExpandDims", "Squeeze", "Identity"


def _activated(step: FusedStep, x: Tensor, name: str | None) -> Tensor:
    if name not in _ACTIVATIONS:
        return x if name in ("identity", "none") else ops.activate(x, name)
    y = step.defer(Activation(row_width(x), step.value_of(x), _ACTIVATIONS[name]), x)
    y.activated = Activated(name, x)
    return y


@fuses(linear.linear)
def _linear(
    ctx: LayerContext,
    step: FusedStep,
    x: Tensor,
    *,
    activation: str | None = None,
    with_bias: bool = True,
    forward_weights_init: InitSpec = "glorot_uniform",
    bias_init: InitSpec = 0.0,
    use_transposed_weights: bool = False,
) -> Tensor | None:
    if not (in_dim := row_features(x)) or in_dim is not x.feature_dim:
        return None
    out_dim = ctx.out_dim()
    weights = ctx.param("W", [out_dim, in_dim] if use_transposed_weights else [in_dim, out_dim], forward_weights_init)
    bias = ctx.param("b", [out_dim], bias_init) if with_bias else None
    y = step.linear(x, weights, out_dim, bias, transposed=use_transposed_weights)
    return y and _activated(step, y, activation)


@fuses(linear.softmax)
def _softmax(ctx: LayerContext, step: FusedStep, x: Tensor, **options: Any) -> Tensor | None:
    return None if "grad_filter" in options else _linear(ctx, step, x, activation="softmax", **options)


@fuses(linear.weighted_linear)
def _weighted_linear(
    ctx: LayerContext,
    step: FusedStep,
    x: Tensor,
    *,
    weights: Tensor,
    bias: Tensor | None = None,
    axis: ops.AxisSpec = "F",
    new_dim: Dim,
) -> Tensor | None:
    in_dim = ops.find_dim(x, axis)
    is_matrix = new_dim in weights.dims and [dim.size for dim in weights.dims_without(new_dim)] == [in_dim.size]
    if not is_matrix or in_dim is not row_features(x):
        return None
    return step.linear(x, weights.raw, new_dim, bias and bias.raw_as([new_dim]), transposed=weights.dims[0] is new_dim)


@fuses(normalization.layer_norm)
def _layer_norm(ctx: LayerContext, step: FusedStep, x: Tensor, *, epsilon: float = 1e-6) -> Tensor | None:
    if not (dim := row_features(x)) or dim is not x.feature_dim:
        return None
    scale, bias = ctx.param("scale", [dim], 1), ctx.param("bias", [dim], 0)
    return step.defer(Norm(row_width(x), step.value_of(x), scale, bias, epsilon), x)


@fuses(normalization.weighted_layer_norm)
def _weighted_layer_norm(
    ctx: LayerContext,
    step: FusedStep,
    x: Tensor,
    *,
    scale: Tensor,
    bias: Tensor | None = None,
    epsilon: float = 1e-6,
    rms: bool = False,
) -> Tensor | None:
    if any((each.dims, each.dtype) != ((row_features(x),), x.dtype) for each in filter(None, [scale, bias])):
        return None
    return step.defer(Norm(row_width(x), step.value_of(x), scale.raw, bias and bias.raw, epsilon, rms), x)


@fuses(elementwise.activation)
def _activation(ctx: LayerContext, step: FusedStep, x: Tensor, *, activation: str | None) -> Tensor | None:
    return (
        _activated(step, x, activation) if step.is_pending(x) and row_dims(x) and activation in _ACTIVATIONS else None
    )


@fuses(elementwise.gating)
def _gating(
    ctx: LayerContext,
    step: FusedStep,
    x: Tensor,
    *,
    activation: str | None,
    gate_activation: str = "sigmoid",
    axis: ops.AxisSpec = None,
    new_dim: Dim | None = None,
) -> Tensor | None:
    dim, width = row_features(x), row_width(x) // 2
    if not (step.is_pending(x) and dim and dim is ops.find_dim(x, axis or "F") and dim.size == 2 * width):
        return None
    like = x.with_renamed({dim: new_dim or dim // 2})
    if like.shape[2] != width:
        return None
    values, gates = (step.defer(Columns(width, step.value_of(x), start), like) for start in (0, width))
    factors = _activated(step, values, activation), _activated(step, gates, gate_activation)
    return step.defer(Combination(width, step.value_of(factors[0]), step.value_of(factors[1]), "multiply"), like)


@fuses(elementwise.combine)
def _combine(
    ctx: LayerContext,
    step: FusedStep,
    *sources: Tensor,
    kind: str,
    activation: str | None = None,
    allow_broadcast_all_sources: bool = True,
) -> Tensor | None:
    if kind not in _COMBINATIONS or not any(map(step.is_pending, sources)):
        return None
    like = ops.common_template(sources)
    operands = [_operand(step, x, like) for x in sources] if row_dims(like) else []
    values = [each for each in operands if each]
    if len(values) < len(sources):
        return None
    total = functools.reduce(lambda a, b: Combination(a.width, a, b, _COMBINATIONS[kind]), values)
    return _activated(step, step.defer(total, like), activation)


def _operand(step: FusedStep, x: Tensor, like: Template) -> Value | None:
    """`x` as rows like those of `like`: its own, or one for all hypotheses."""
    pairs = {dim: other for dim, other in match_dims(x, like).items() if dim.size == other.size}
    dims = tuple(pairs.get(dim, dim) for dim in x.dims)
    if x.dtype != like.dtype or (dims != like.dims and not set(dims) <= set(like.dims[2:])):
        return None
    if dims == like.dims:
        return step.value_of(x)
    raw = ops.expand_to(x.renamed(pairs), like.dims[2:]).raw
    with hoisted(raw):
        return Vector(row_width(like), tf.reshape(raw, [row_width(like)]))


@fuses(layout.crop)
def _crop(
    ctx: LayerContext, step: FusedStep, x: Tensor, *, axis: ops.AxisSpec, start: int = 0, new_dim: Dim
) -> Tensor | None:
    dim, width = ops.find_dim(x, axis), new_dim.size
    if not step.is_pending(x) or dim is not row_features(x) or not width or not 0 <= start <= row_width(x) - width:
        return None
    return step.defer(Columns(width, step.value_of(x), start), x.with_renamed({dim: new_dim}))


@fuses(layout.reshape, layout.squeeze, reshaping.split_dims, reshaping.merge_dims, reinterpretation.reinterpret_data)
def _view(ctx: LayerContext, step: FusedStep, x: Tensor, **options: Any) -> Tensor | None:
    """These layers often change only the dims. A trace of the layer itself shows whether they do here."""
    if not step.is_pending(x) or not row_dims(x):
        return None
    with scratch_graph(), ctx.run.scope():
        source = tf.compat.v1.placeholder(x.dtype, x.shape)
        y = ctx.node.spec.function(ctx, Tensor.of(x, source), **options)
    raw = y.raw
    while raw.op.type in _OPS_THAT_MOVE_NOTHING and not raw.op.control_inputs:
        raw = raw.op.inputs[0]
    is_view = raw is source and row_dims(y) == row_dims(x) and not y.sparse_dim
    return step.defer(step.value_of(x), y) if is_view else None


@fuses(dot_product.scaled_dot_attention)
def _scaled_dot_attention(
    ctx: LayerContext,
    step: FusedStep,
    x: Tensor,
    *,
    keys: Tensor,
    values: Tensor,
    key_dim: Dim,
    axis: Dim,
    scale: float = 1.0,
    shared_drops: bool = False,
) -> Tensor | None:
    """Where all hypotheses of a sequence attend to the same frames. The queries' heads come first, then their group."""
    if not (rows := row_dims(x)) or x.dims[-1] is not key_dim or len(x.dims) < 3:
        return None
    outer = x.dims[2:-1]
    head_dim = outer[0] if outer and outer[0] in keys.dims else None
    value_dims = values.dims_without(rows[0], head_dim, axis)
    if keys.dims_without(rows[0], head_dim, axis) != [key_dim] or len(value_dims) != 1 or value_dims[0] in x.dims[:-1]:
        return None
    like = Template([*x.dims[:-1], *value_dims], x.dtype)
    return _shared_attention(step, x, keys, values, head_dim, axis, (key_dim, value_dims[0]), scale, like)


def _shared_attention(
    step: FusedStep,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    head_dim: Dim | None,
    axis: Dim,
    size_dims: Sequence[Dim],
    scale: float,
    like: Template,
) -> Tensor | None:
    batch_dim, (key_size, value_size) = query.dims[0], (dim.size for dim in size_dims)
    has_axis = all(axis in x.dims and x.dtype == query.dtype for x in (keys, values)) and axis not in query.dims
    if not (has_axis and key_size and value_size and set(current_run().sizes(axis).dims) <= {batch_dim}):
        return None
    count = (head_dim and head_dim.size) or 1
    heads = Heads(count, row_width(query) // (count * key_size), key_size, value_size)
    frames = shared_frames(keys, values, batch_dim, head_dim, axis, size_dims)
    return step.defer(Attention(row_width(like), step.value_of(query), heads, scale, frames), like)


@fuses(cross_attention.generic_attention)
def _attention_of_three_layers(
    ctx: LayerContext, step: FusedStep, *, weights: Tensor, base: Tensor, auto_squeeze: bool = True
) -> Tensor | None:
    """A `dot` of keys and a query, its softmax over the frames, and this layer, as in a Transformer's decoder.

    All three are built as always, and their dims show what they mean. TensorFlow drops the ops that nothing reads.
    """
    softmax = _past_dropout(ctx.node.options["weights"], ctx.node)
    if not softmax or softmax.spec.function is not cross_attention.softmax_over_spatial or len(softmax.sources) != 1:
        return None
    unusual = {name for name, value in softmax.options.items() if value is not None} - {"axis", "energy_factor"}
    product = plain_source(softmax.sources[0], softmax)
    if unusual or not product or product.spec.function is not cross_attention.dot:
        return None
    factors = [x for ref in product.sources if (x := ctx.builder.values.get(ref))]
    if sorted(x.beam_dim is not None for x in factors) != [False, True]:
        return None
    keys, query = sorted(factors, key=lambda x: x.beam_dim is not None)
    if not _sums_over_features(product, factors) or not _fit_together(query, keys, weights, base):
        return None
    y = cross_attention.generic_attention(ctx, weights=weights, base=base, auto_squeeze=auto_squeeze)
    if row_dims(y) != row_dims(query) or y.shape[2:] != [query.shape[2], base.dims[-1].size]:
        return y
    axis, head_dim = weights.dims[-1], query.dims[2]
    keys, base = (x.renamed({x.dims_without(query.dims[0], axis)[0]: head_dim}) for x in (keys, base))
    scale = softmax.options.get("energy_factor") or 1.0
    return _shared_attention(step, query, keys, base, head_dim, axis, (keys.dims[-1], base.dims[-1]), scale, y) or y


def _past_dropout(ref: Ref, reader: Node) -> Node | None:
    """Outside training, a `dropout` layer is a copy."""
    node = plain_source(ref, reader)
    return (
        _past_dropout(node.sources[0], reader)
        if node and node.spec.name == "dropout" and len(node.sources) == 1
        else node
    )


def _sums_over_features(product: Node, factors: Sequence[Tensor]) -> bool:
    """Whether a `dot` layer is told to sum over the last axis of each factor."""
    axes = [product.options.get("reduce") or product.options.get(name) for name in ("red1", "red2")]
    return all(axis and ops.find_dims(x, axis) == [x.dims[-1]] for axis, x in zip(axes, factors, strict=True))


def _fit_together(query: Tensor, keys: Tensor, weights: Tensor, values: Tensor) -> bool:
    """Whether these are [B, K, H, D], {B, T, H} + [D], {B, K, H} + [T] with any axes of size 1, and {B, T, H} + [V]."""
    rows, axis = row_dims(query), weights.dims[-1]
    if not rows or len(query.dims) != 4 or axis is not values.time_dim or values.dims[-1] is not values.feature_dim:
        return False
    others = [[dim.size for dim in x.dims_without(rows[0], axis)] for x in (keys, values)]
    per_frame = [dim.size or 0 for dim in weights.dims_without(*rows, axis)]
    return (
        all({rows[0], axis} <= set(x.dims[:-1]) for x in (keys, values))
        and set(rows) <= set(weights.dims)
        and others == [query.shape[2:], [query.shape[2], values.dims[-1].size]]
        and math.prod(per_frame) == query.shape[2] == max(per_frame, default=1)
    )
