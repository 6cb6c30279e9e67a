"""The rec layer."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from returnn_tf.base.errors import Unavailable, UserError
from returnn_tf.layers.rec.cells import CELLS, native_lstm
from returnn_tf.layers.rec.recurrence import GivenState, InitialState, cell_site, check_unit, run_cell
from returnn_tf.layers.rec.stepping import take_nested_step
from returnn_tf.layers.rec.unit import export, is_lattice, known_length, run_unit, steps_along
from returnn_tf.layers.rec.unrolling import Length
from returnn_tf.network import LayerContext, Mode, layer, single_step_dim
from returnn_tf.network.callbacks import call_type
from returnn_tf.network.graph import Role
from returnn_tf.network.initializers import InitSpec
from returnn_tf.network.options import as_list
from returnn_tf.network.spec import Plan, Unit
from returnn_tf.tensor import Dim, Tensor, batch_dim, ops

_ONLY_FOR_CELLS = ("unit_opts", "initial_state", "forward_weights_init", "recurrent_weights_init", "bias_init", "state")
_ONLY_FOR_UNITS = ("max_seq_len", "max_seq_len_via", "include_eos")


def _plan(options: dict[str, Any], mode: Mode) -> Plan:
    unit = options.get("unit", "lstm")
    is_cell = not isinstance(unit, Mapping)
    for name in _ONLY_FOR_UNITS if is_cell else _ONLY_FOR_CELLS:
        is_unrolling_limit = name == "max_seq_len" and options.get("unroll")
        if options.get(name) is not None and options[name] is not False and not is_unrolling_limit:
            raise UserError(f"the option {name!r} is for a 'unit' that is {'a dict' if is_cell else 'a name'}.")
    if options.get("direction") not in ((None, 1, -1) if is_cell else (None, 1)):
        raise UserError(f"'direction' is 1 or, for a cell, -1, not {options['direction']!r}.")
    if options.get("input_projection") is False and (not is_cell or CELLS[unit] is not native_lstm):
        raise UserError("only a native LSTM can do without 'input_projection'.")
    if options.get("cheating") and (
        is_cell or not any(isinstance(each, Mapping) and each.get("cheating") for each in unit.values())
    ):
        raise UserError("'cheating' has no effect on a rec layer.", "Set it on the 'choice' layer.")
    if is_cell:
        check_unit(options, unit)
        return Plan(options)
    inner_targets = _data_targets(unit)
    is_open_ended = "end" in unit and not any(map(options.get, ["target", "size_target", "axis"]))
    if mode.runs_along_targets and inner_targets and is_open_ended:
        options = options | {"target": min(inner_targets)}
    return Plan(
        options,
        Unit(Unit.Kind.LOOP, unit, "rec" if options.get("name_scope") is None else ""),
        reads_target=mode.runs_along_targets and bool(options.get("target") and (inner_targets or not mode.search)),
        mentions=re.findall(r"""max_len_from\(\s*['"](.*?)['"]""", str(options.get("max_seq_len"))),
    )


def _data_targets(unit: Mapping[str, Any]) -> list[str]:
    """The targets of the layers in a unit that are not layers of the unit themselves."""
    given = (name for each in unit.values() if isinstance(each, Mapping) for name in as_list(each.get("target")))
    keys = (name if name == "data:source" else name.removeprefix("data:") for name in given)
    return [key for key in keys if ":" not in key and key.partition("/")[0] not in unit]


@layer("rec", stateful=True, plan=_plan)
def rec(
    ctx: LayerContext,
    x: Tensor | None = None,
    *,
    unit: str | Mapping[str, Any] = "lstm",
    axis: ops.AxisSpec = None,
    direction: int | None = None,
    unit_opts: Mapping[str, Any] | None = None,
    initial_state: InitialState = None,
    forward_weights_init: InitSpec | None = None,
    recurrent_weights_init: InitSpec | None = None,
    bias_init: InitSpec | None = None,
    input_projection: bool = True,
    state: GivenState = None,
    max_seq_len: str | int | None = None,
    max_seq_len_via: Tensor | None = None,
    include_eos: bool = False,
    optimize_move_layers_out: bool | None = None,
    back_prop: bool | None = None,
    cheating: bool = False,
    unroll: bool = False,
) -> Tensor:
    """Run `unit` along time, which comes first in the result. The unit is a cell's name, or a dict of layers.

    Inside a loop, on an input without time, it takes one step. docs/guide/loops.md has the rules. `unroll`, with its
    `max_seq_len`, asks for a graph without a loop, and changes no result.
    """
    if not isinstance(unit, Mapping):
        if not x:
            raise UserError("a cell needs an input.", "Name one in 'from'.")
        site = cell_site(ctx, x, forward_weights_init, recurrent_weights_init, bias_init)
        cell = CELLS[unit](site._replace(input_projection=input_projection), **unit_opts or {})
        y = run_cell(ctx, x, cell, initial_state, axis or "T", direction == -1, state)
    else:
        if optimize_move_layers_out is None:
            optimize_move_layers_out = ctx.settings.optimize_move_layers_out
        limit = max_seq_len_via or _parse_limit(ctx, max_seq_len)
        _run(ctx, x, axis, limit, include_eos, optimize_move_layers_out)
        y = ctx.builder.get(ctx.node.roots["output"])
    return y.with_raw(tf.stop_gradient(y.raw)) if back_prop is False else y


def _run(
    ctx: LayerContext, x: Tensor | None, axis: ops.AxisSpec, limit: Tensor | None, include_eos: bool, move_out: bool
) -> None:
    has_end = "end" in ctx.node.roots
    is_one_step = axis is single_step_dim or bool(axis is None and x and not x.time_dim and not has_end)
    if is_one_step and ctx.step:
        return take_nested_step(ctx, x)
    if is_one_step and ctx.step_dim:
        time_dim = step_dim = ctx.step_dim
    else:
        time_dim = _time_dim(ctx, x, axis, has_end) or ctx.new_dim("dyn-time")
        step_dim = steps_along(ctx, time_dim)
    is_known = time_dim is step_dim or (ctx.run.is_bound(time_dim) and time_dim is not ctx.new_dim("dyn-time"))
    if is_known:
        length = known_length(ctx, step_dim, include_eos)
        if x and time_dim is not step_dim and (own := time_dim if time_dim in x.dims else x.time_dim):
            x = ops.with_same_lengths(x, own, time_dim).renamed({time_dim: step_dim})
    else:
        length = Length(limit or _limit_of_inputs(ctx, x), None, ctx.node.roots.get("end"), include_eos)
    builder = run_unit(ctx, x, step_dim, length, move_out=move_out, time_dim=time_dim)
    if not is_known:
        ctx.run.bind(time_dim, ctx.run.sizes(step_dim), ctx.run.width(step_dim))
    return export(ctx, builder, step_dim, time_dim)


def step_limit(ctx: LayerContext, x: Tensor | None) -> Tensor:
    """The most steps that the rec layer of `ctx` takes on the input `x`, for each sequence."""
    options = ctx.node.options
    time_dim = _time_dim(ctx, x, options.get("axis"), "end" in ctx.node.roots)
    if time_dim and ctx.run.is_bound(time_dim):
        return ctx.run.sizes(time_dim)
    via = options.get("max_seq_len_via")
    return ctx.get(via) if via else _parse_limit(ctx, options.get("max_seq_len")) or _limit_of_inputs(ctx, x)


def _time_dim(ctx: LayerContext, x: Tensor | None, axis: ops.AxisSpec, has_end: bool) -> Dim | None:
    """The dim that the config gives for the steps, or that the input or a target has."""
    if axis is not None:
        if isinstance(axis, Dim):
            return axis
        if not x:
            raise UserError(f"a loop without an input takes a Dim as its 'axis', not {axis!r}.")
        return ops.find_dim(x, axis)
    if x and x.time_dim and (not has_end or is_lattice(ctx.node)):
        return x.time_dim
    if "size_target" in ctx.node.mentions:
        return ctx.layer("size_target").require_time_dim()
    return ctx.targets()[0].require_time_dim() if ctx.node.plan.reads_target else None


def _parse_limit(ctx: LayerContext, max_seq_len: str | int | None) -> Tensor | None:
    """In an expression, `max_len_from(layer)` is each sequence's own length, so that batch mates do not matter."""
    if max_seq_len is None:
        return None

    def max_len_from(name: str) -> tf.Tensor:
        return ops.longest(ctx.layer(name).require_time_dim(), [batch_dim]).raw

    names = {**call_type(ctx.run.config).names(), "max_len_from": max_len_from}
    value = eval(max_seq_len, names) if isinstance(max_seq_len, str) else max_seq_len
    raw = tf.cast(value, tf.int32)
    return Tensor(raw, [batch_dim][: raw.shape.rank])


def _limit_of_inputs(ctx: LayerContext, x: Tensor | None) -> Tensor:
    """Without `max_seq_len`, the loop ends at the latest when a sequence that it reads does."""
    frames = [x, *(ctx.get(node.sources[0]) for node in ctx.node.body if node.role is Role.FRAME)]
    for sequence in frames:
        if sequence and sequence.time_dim:
            return ctx.run.sizes(sequence.time_dim)
    raise Unavailable(
        "nothing limits the number of steps.", "Set 'max_seq_len', as in \"max_len_from('base:encoder')\"."
    )
