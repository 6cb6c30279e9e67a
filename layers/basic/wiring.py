"""Layers that pass their input on."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from returnn_tf.network import LayerContext, Mode, layer
from returnn_tf.network.spec import Plan, Unit
from returnn_tf.tensor import Tensor


@layer("copy")
def copy(ctx: LayerContext, x: Tensor, *, extra_deps: Sequence[Tensor] = ()) -> Tensor:
    """The sources, concatenated. In a search, the result is in the newest beam of them and of `extra_deps`."""
    if len(ctx.node.sources) == 1:
        ctx.pass_on_output_loss()
    return x


@layer("dropout")
def dropout(ctx: LayerContext, x: Tensor) -> Tensor:
    """The sources, concatenated, after the `dropout` that any such layer can have."""
    return x


def _plan_subnetwork(options: dict[str, Any], mode: Mode) -> Plan:
    unit = Unit(Unit.Kind.INLINE, options["subnetwork"], concat_sources=options.get("concat_sources", True))
    return Plan(options, unit)


@layer("subnetwork", whole_sequences=True, plan=_plan_subnetwork)
def subnetwork(
    ctx: LayerContext,
    x: Tensor,
    *,
    subnetwork: Mapping[str, Any],
    concat_sources: bool = True,
    load_on_init: str | Mapping[str, Any] | Callable[[], Any] | None = None,
) -> Tensor:
    """The layer "output" of a network of its own.

    In it, "data" is the concatenated sources. Without `concat_sources` they are "data:0", "data:1", ... and also
    "data:<name>". `load_on_init` is a checkpoint of that network alone, from which its parameters are loaded.
    """
    return x
