"""Layers that work element by element, broadcasting by dim."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from returnn_tf import nn
from returnn_tf.base.errors import UserError, unknown
from returnn_tf.layers.basic.eval import evaluate, with_described_code
from returnn_tf.network import LayerContext, Mode, layer
from returnn_tf.network.graph import Ref
from returnn_tf.network.spec import Plan
from returnn_tf.tensor import Dim, Template, Tensor, ops

_OPERATIONS = {"+": "add", "-": "subtract", "*": "multiply", "/": "truediv", "//": "floordiv", "%": "floormod"}
_OPERATIONS |= {"sub": "subtract", "mul": "multiply", "mod": "floormod", "average": "add"}
_COMPARISONS = {"==": "equal", "!=": "not_equal", "<>": "not_equal", "<": "less", "<=": "less_equal"}
_COMPARISONS |= {">": "greater", ">=": "greater_equal"}


@layer("activation")
def activation(
    ctx: LayerContext, x: Tensor, *, activation: str | None, opts: Mapping[str, Any] | None = None
) -> Tensor:
    """An activation function, which gets `opts` as keyword arguments. A softmax goes over the features."""
    if activation in ("softmax", "log_softmax"):
        dim = x.feature_dim or x.require_time_dim()
        return ops.softmax(x, dim, log=activation == "log_softmax").transposed(x.dims)
    if activation == "safe_log":
        return ops.log_of(x, **opts or {}).transposed(x.dims)
    return ops.activate(x, activation, **opts) if opts else nn.activate(x, activation)


@layer("gating")
def gating(
    ctx: LayerContext,
    x: Tensor,
    *,
    activation: str | None,
    gate_activation: str = "sigmoid",
    axis: ops.AxisSpec = None,
    new_dim: Dim | None = None,
) -> Tensor:
    """The `activation` of the first half of the features, times the `gate_activation` of the second.

    `axis` is another axis to halve, and `new_dim` the dim of a half.
    """
    features = ops.find_dim(x, axis) if axis else x.require_feature_dim()
    if features.size is None or features.size % 2:
        raise UserError(f"the features of {x} cannot be halved.")
    return nn.gate(x, features, new_dim or features // 2, activation, gate_activation)


def _plan_combine(options: dict[str, Any], mode: Mode) -> Plan:
    return Plan(with_described_code(options), whole_sequences=options.get("kind", "eval") == "eval")


@layer("combine", plan=_plan_combine)
def combine(
    ctx: LayerContext,
    *sources: Tensor,
    kind: str,
    activation: str | None = None,
    with_bias: bool = False,
    eval: str | Callable[..., tf.Tensor] | None = None,
    eval_locals: Mapping[str, Any] | None = None,
    eval_for_output_loss: bool = False,
    allow_broadcast_all_sources: bool = True,
) -> Tensor:
    """The sources folded by `kind`: add, sub, mul, truediv, average, any function of `tf.math`, or eval.

    With `eval_for_output_loss`, the same code also combines the losses that the sources provide, as `fast_bw` does.
    """
    if (kind == "eval") != (eval is not None):
        raise UserError("the kind 'eval' and the option 'eval' go together.")
    _check_broadcast(sources, allow_broadcast_all_sources)
    if eval is not None:
        y = evaluate(ctx, sources, eval, eval_locals or {})
        if eval_for_output_loss:
            losses = [ctx.get(Ref(ref.node, "output_loss")) for ref in ctx.node.sources]
            ctx.provide("output_loss", evaluate(ctx, losses, eval, eval_locals or {}))
    else:
        function = getattr(tf.math, _OPERATIONS.get(kind, kind), None)
        if not function:
            raise unknown("kind", kind, [*_OPERATIONS, *dir(tf.math)])
        if not sources:
            raise UserError("this layer needs an input.", "Name one in 'from'.")
        common = ops.common_template(sources)
        fold = nn.add if function is tf.math.add else functools.partial(ops.elementwise, function)
        y = functools.reduce(fold, [_like(x, common) for x in sources])
        y = Tensor.of(common, y.raw_as(common.dims) / len(sources) if kind == "average" else y.raw_as(common.dims))
    if with_bias:
        dim = y.require_feature_dim()
        y = ops.elementwise(tf.add, y, Tensor(ctx.param("b", [dim], 0), [dim]))
    return nn.activate(y, activation)


@layer("eval", plan=_plan_combine)
def eval_layer(
    ctx: LayerContext,
    *sources: Tensor,
    eval: str | Callable[..., tf.Tensor],
    eval_locals: Mapping[str, Any] | None = None,
    activation: str | None = None,
    with_bias: bool = False,
    eval_for_output_loss: bool = False,
    allow_broadcast_all_sources: bool = True,
) -> Tensor:
    """A Python expression, or function, of `source(0)`, `source(1)`, ..., which come lined up for broadcasting.

    An expression also sees `tf`, `eval_locals` and helpers such as `safe_log`. The result has the dims of the
    sources together, unless `n_out` or `out_type` give others.
    """
    _check_broadcast(sources, allow_broadcast_all_sources)
    return combine(
        ctx,
        *sources,
        kind="eval",
        eval=eval,
        eval_locals=eval_locals,
        activation=activation,
        with_bias=with_bias,
        eval_for_output_loss=eval_for_output_loss,
    )


@layer("compare")
def compare(
    ctx: LayerContext,
    *sources: Tensor,
    kind: str = "equal",
    value: float | None = None,
    allow_broadcast_all_sources: bool = True,
) -> Tensor:
    """Whether `kind` holds between each source and the next, and between the last one and `value`."""
    name = _COMPARISONS.get(kind, kind)
    if name not in _COMPARISONS.values():
        raise unknown("kind", kind, _COMPARISONS.values())
    operands: list[Tensor | float] = [*sources, *([] if value is None else [value])]
    if not sources or len(operands) < 2:
        raise UserError("there is nothing to compare with.", "Give a 'value' or a second source.")
    _check_broadcast(sources, allow_broadcast_all_sources)
    results = [ops.elementwise(getattr(tf, name), *pair) for pair in itertools.pairwise(operands)]
    return functools.reduce(functools.partial(ops.elementwise, tf.logical_and), results)


@layer("switch")
def switch(
    ctx: LayerContext, *, condition: Tensor | bool, true_from: Tensor | float, false_from: Tensor | float
) -> Tensor:
    """`true_from` where `condition` holds, and `false_from` elsewhere. Either may be a number."""
    chosen = condition if isinstance(condition, Tensor) else Tensor(tf.constant(condition, tf.bool))
    if chosen.dtype != "bool":
        raise UserError(f"the condition is {chosen}, not bool.", "Put a 'compare' layer before it.")
    return ops.where(chosen, true_from, false_from)


def _like(x: Tensor, common: Template) -> Tensor:
    x = ops.adapt(x, common)
    return x.transposed([dim for dim in common.dims if dim in x.dims])


def _check_broadcast(sources: tuple[Tensor, ...], allowed: bool) -> None:
    if not allowed and all(len(x.own_dims) < len(ops.common_template(sources).own_dims) for x in sources):
        raise UserError(f"every one of {sources} would be broadcast, and 'allow_broadcast_all_sources' is off.")
