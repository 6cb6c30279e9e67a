"""Branches and loops whose bodies are closed: dicts that are built in order, and read only their `inputs`."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from returnn_tf.network import LayerContext, Mode, exclusions, layer
from returnn_tf.network.graph import Region
from returnn_tf.network.spec import Plan, RegionPlan
from returnn_tf.tensor import Dim, Template, Tensor, current_run, ops
from returnn_tf.tensor.ops import control

LoopState = Mapping[str, tuple[Sequence[Dim], str]]
"""For each name in the state of a loop: its dims, and the layer of the body with its next value."""


def with_dims(
    raws: Mapping[str, tf.Tensor], state: LoopState, lengths: Mapping[Dim, tuple[str, str]] | None
) -> dict[str, Tensor]:
    """The state of a loop as tensors. Each dim in `lengths` takes its sizes and its width from it."""
    values = {name: Tensor(raws[name], dims) for name, (dims, _) in state.items()}
    for dim, (sizes, width) in (lengths or {}).items():
        current_run().bind(dim, values[sizes], raws[width])
    return values


def _plan_branch(options: dict[str, Any], mode: Mode) -> Plan:
    regions = {
        body: RegionPlan(list(options["inputs"]), [names[side] for names in options["results"].values()])
        for side, body in enumerate(["if_true", "if_false"])
    }
    return Plan(options, regions=regions)


def _plan_loop(options: dict[str, Any], mode: Mode) -> Plan:
    results = [entry[-1] for entry in (*options["state"].values(), *(options.get("stacks") or {}).values())]
    return Plan(options, regions={"body": RegionPlan([*options["inputs"], *options["state"]], results)})


@layer("branch", whole_sequences=True, plan=_plan_branch)
def branch(
    ctx: LayerContext,
    *,
    condition: Tensor,
    inputs: Mapping[str, Tensor],
    if_true: Region,
    if_false: Region,
    results: Mapping[str, tuple[str, str]],
) -> Tensor:
    """Run one of two bodies, and give the `condition`. Each of `results` is a part: a layer of the one or the other."""
    templates: dict[str, Tensor] = {}

    def run(body: Region, side: int) -> dict[str, tf.Tensor]:
        with ctx.run.scope():
            # Work on tensors from outside would be moved out, and then done even where the condition forbids it.
            layers = ctx.builder.build_region(
                body, {name: x.with_raw(tf.identity(x.raw)) for name, x in inputs.items()}
            )
            values = {part: layers[names[side]] for part, names in results.items()}
            return {part: ops.expand_to(x, templates.setdefault(part, x).dims).raw for part, x in values.items()}

    chosen = exclusions.cond(condition.raw, functools.partial(run, if_true, 0), functools.partial(run, if_false, 1))
    for part, template in templates.items():
        ctx.provide(part, template.with_raw(chosen[part]))
    # Read from what the branch gives, so that whoever waits for this layer waits for its checks.
    with tf.control_dependencies(list(chosen.values())):
        return condition.with_raw(tf.identity(condition.raw))


@layer("while_loop", whole_sequences=True, plan=_plan_loop)
def while_loop(
    ctx: LayerContext,
    *,
    initial: Mapping[str, Tensor],
    inputs: Mapping[str, Tensor],
    body: Region,
    state: Mapping[str, tuple[Sequence[Dim], str]],
    condition: str,
    lengths: Mapping[Dim, tuple[str, str]] | None = None,
    stacks: Mapping[str, tuple[Sequence[Dim], str, str]] | None = None,
    steps_dim: Dim | None = None,
) -> Tensor:
    """Run `body` as long as the state `condition` is true, and give the number of iterations.

    `state` has for each name its dims, and the layer with its next value. That, and the `initial` one, have their axes
    in the same order but may have other dims: `lengths` has for each dim that changes the state with its lengths, and
    that with its width. The last states are parts, and so are the `stacks`, each of which gives dims, a dtype and a
    layer: its values along `steps_dim`.
    """
    stacks = stacks or {}
    frames = {part: Template(dims, dtype) for part, (dims, dtype, _) in stacks.items()}

    def step(index: tf.Tensor, raws: Mapping[str, tf.Tensor], lists: Mapping[str, tf.Tensor]) -> tuple[Any, ...]:
        with ctx.run.scope(index):
            layers = ctx.builder.build_region(body, {**inputs, **with_dims(raws, state, lengths)}, is_loop=True)
        lists = {
            part: control.push(lists[part], layers[name].transposed(dims)) for part, (dims, _, name) in stacks.items()
        }
        return index + 1, {name: layers[following].raw for name, (_, following) in state.items()}, lists

    scalar, shapes = tf.TensorShape([]), {name: tf.TensorShape([d.size for d in state[name][0]]) for name in state}
    count, raws, lists = control.raw_loop(
        lambda index, raws, lists: raws[condition],
        step,
        (
            tf.constant(0),
            {name: initial[name].raw for name in state},
            {p: control.new_stack(frames[p]) for p in stacks},
        ),
        (scalar, shapes, dict.fromkeys(stacks, scalar)),
    )
    for name, value in with_dims(raws, state, lengths).items():
        ctx.provide(name, value)
    steps_dim = steps_dim or ctx.new_dim("steps")
    ctx.run.bind(steps_dim, Tensor(count), count)
    for part, frame in frames.items():
        ctx.provide(part, control.stacked(lists[part], frame, steps_dim))
    return Tensor(count)
