"""Classes that spell out what another layer or a name does too."""

from __future__ import annotations

from typing import Any

from returnn_tf.layers.shape.reshaping import merge_dims
from returnn_tf.network import LayerContext, Mode, layer
from returnn_tf.network.spec import Plan
from returnn_tf.tensor import Tensor, ops


def _plan_source(options: dict[str, Any], mode: Mode) -> Plan:
    return Plan(options | {"from": f"data:{options['data_key']}" if options.get("data_key") else "data"})


@layer("source", plan=_plan_source)
def source(ctx: LayerContext, x: Tensor, *, data_key: str | None = None) -> Tensor:
    """The extern data `data_key`, as the name "data:key" gives it."""
    return x


@layer("combine_dims")
def combine_dims(ctx: LayerContext, x: Tensor, *, axes: ops.AxisSpec) -> Tensor:
    """`merge_dims` in the order of `axes`."""
    return merge_dims(ctx, x, axes=axes, keep_order=True)


def _plan_step_number(options: dict[str, Any], mode: Mode) -> Plan:
    return Plan(options | {"from": ":i"})


@layer(":i", plan=_plan_step_number)
def step_number(ctx: LayerContext, x: Tensor) -> Tensor:
    """In a loop: the number of the step, as the name ":i" gives it."""
    return x
