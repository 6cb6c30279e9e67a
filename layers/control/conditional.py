"""Layers that choose between two computations."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from returnn_tf.base.errors import UserError
from returnn_tf.layers.basic.randomness import plan_waiting_for_sources
from returnn_tf.network import LayerContext, Mode, exclusions, layer
from returnn_tf.network.builder import Builder
from returnn_tf.network.spec import Plan, Unit
from returnn_tf.tensor import Tensor, batch_dim, ops

LayerOrName = Mapping[str, Any] | str
_PARTS = ("condition", "true_layer", "false_layer")


@layer("train_flag")
def train_flag(ctx: LayerContext) -> Tensor:
    """Whether this is a training step."""
    return Tensor(tf.constant(ctx.run.train))


def _plan_cond(options: dict[str, Any], mode: Mode) -> Plan:
    given = {part: options[part] for part in _PARTS}
    layers = {part: {"class": "copy", "from": it} if isinstance(it, str) else it for part, it in given.items()}
    return Plan(plan_waiting_for_sources(options, mode).options, Unit(Unit.Kind.BRANCHES, layers), stays_in_loop=True)


@layer("cond", whole_sequences=True, plan=_plan_cond)
def cond(ctx: LayerContext, *, condition: LayerOrName, true_layer: LayerOrName, false_layer: LayerOrName) -> Tensor:
    """`true_layer` if the scalar `condition` holds, and else `false_layer`. Only that one is computed.

    The dicts see the names around them, and keep their parameters under this layer's name. The results must have the
    same axes, but may differ in length.
    """
    if inner := set(ctx.node.exports) - set(ctx.node.roots.values()):
        raise UserError(f"{min(map(repr, inner))!r} is in a branch, so it can have no loss and no reader outside.")
    chosen = _built(ctx, "condition", ctx.builder.child())
    if chosen.dims or chosen.dtype != "bool":
        raise UserError(f"the condition is {chosen}, not one bool.", "A 'switch' layer chooses element by element.")
    results: list[Tensor] = []

    def branch(part: str) -> tuple[tf.Tensor, list[tf.Tensor]]:
        builder = ctx.builder.child()
        builder.is_in_loop = True  # As there, no value can be handed to the end of the step.
        # Work on tensors from outside would be moved out, and then done even where the condition forbids it.
        builder.values.update({ref: (x := ctx.get(ref)).with_raw(tf.identity(x.raw)) for ref in ctx.node.imports})
        with ctx.run.scope():
            y = ops.ensure_dims(_built(ctx, part, builder), *([batch_dim, ctx.beam_dim] if ctx.beam_dim else []))
            results.append(y := _like(y, results[0]) if results else y)
            rows = results[0].batch_dims
            return y.raw, [ops.expand_to(ctx.run.sizes(dim), rows).raw for dim in y.own_dims if dim.is_dynamic]

    raw, lengths = exclusions.cond(chosen.raw, *(functools.partial(branch, part) for part in _PARTS[1:]))
    y = results[0].with_raw(raw)
    for dim, sizes in zip([dim for dim in y.own_dims if dim.is_dynamic], lengths, strict=True):
        if dim not in results[1].dims or not ctx.run.is_bound(dim):
            own = ctx.new_dim(f"dynamic{y.axis(dim)}")
            ctx.run.bind(own, Tensor(sizes, y.batch_dims), y.width(dim))
            y = y.renamed({dim: own})
    return y


def _built(ctx: LayerContext, part: str, builder: Builder) -> Tensor:
    root = ctx.node.roots[part]
    for node in ctx.node.body:
        if root.node in node.lineage():
            builder.build(node)
    return builder.get(root)


def _like(y: Tensor, first: Tensor) -> Tensor:
    """The second result laid out like the first. Its dynamic dims stay its own, and pair up in their order."""
    ours, theirs = (
        [dim for dim in x.own_dims if dim.is_dynamic and dim not in z.dims] for x, z in [(y, first), (first, y)]
    )
    pairs = dict(zip(ours, theirs, strict=False))
    paired = ops.adapt(y.renamed(pairs), first)
    if y.dtype != first.dtype or not set(paired.dims) <= set(first.dims):
        raise UserError(f"the branches give {first} and {y}, which do not fit each other.")
    return ops.expand_to(paired, first.dims).renamed({theirs: ours for ours, theirs in pairs.items()})
