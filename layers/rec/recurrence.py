"""Run a cell: over a whole sequence, or for one step of the enclosing loop."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from returnn_tf import nn
from returnn_tf.base.errors import UserError, unknown
from returnn_tf.base.registry import check_options, keyword_options
from returnn_tf.layers.basic.linear import apply_weights
from returnn_tf.layers.rec.cells import CELLS, Cell, CellSite, State
from returnn_tf.network import LayerContext, Mode, layer
from returnn_tf.network.graph import Ref
from returnn_tf.network.initializers import InitSpec
from returnn_tf.network.options import as_list
from returnn_tf.network.spec import Plan
from returnn_tf.network.state import Initial
from returnn_tf.nn.recurrent import LstmWeights
from returnn_tf.tensor import Dim, Template, Tensor, current_run, ops
from returnn_tf.tensor.ops.control import new_stack, push, raw_loop, stacked

InitialState = Initial | Mapping[str, Initial] | Sequence[Initial]
GivenState = Ref | Mapping[str, Ref] | Sequence[Ref] | None
_KEPT = ("keep_over_epoch", "keep_over_epoch_no_init")


def check_unit(options: Mapping[str, Any], unit: str) -> None:
    check_options(options.get("unit_opts") or {}, keyword_options(CELLS[unit]))


def _unit_of_rnn_cell(unit: str) -> str:
    return "standardlstm" if str(unit).lower() in ("lstmblock", "lstmblockfused") else unit


def _plan_rnn_cell(options: dict[str, Any], mode: Mode) -> Plan:
    check_unit(options, _unit_of_rnn_cell(options["unit"]))
    return Plan(options)


@layer("rnn_cell", stateful=True, plan=_plan_rnn_cell)
def rnn_cell(
    ctx: LayerContext,
    x: Tensor,
    *,
    unit: str,
    unit_opts: Mapping[str, Any] | None = None,
    initial_state: InitialState = None,
    weights_init: InitSpec = "xavier",
    state: GivenState = None,
) -> Tensor:
    """A cell, like `rec` with the name of a unit. Here "LSTMBlock" has the parameters of "standardlstm"."""
    cell = CELLS[_unit_of_rnn_cell(unit)](cell_site(ctx, x, weights_init), **unit_opts or {})
    return run_cell(ctx, x, cell, initial_state, given_state=state)


def _plan_last_state(options: dict[str, Any], mode: Mode) -> Plan:
    part = f"last_state:{options.get('key') if options.get('key') not in (None, 'flat') else '*'}"
    return Plan(options | {"from": [f"{name}/{part}" for name in as_list(options["from"])]})


@layer("get_last_hidden_state", plan=_plan_last_state)
def get_last_hidden_state(ctx: LayerContext, *states: Tensor, key: str | None = "*", combine: str = "concat") -> Tensor:
    """The state of cells after each sequence's last frame: "c", "h" or, by "*", both. `combine` is concat or add."""
    if combine not in ("concat", "add"):
        raise unknown("way to combine", combine, ["concat", "add"])
    if combine == "concat":
        return ops.concat_features(states)
    return ops.elementwise(lambda *raws: sum(raws), *states)


def cell_site(ctx: LayerContext, x: Tensor, *inits: Any) -> CellSite:
    return CellSite(ctx, (x.sparse_dim or x.require_feature_dim()).size or 0, ctx.out_dim().size or 0, *inits)


def split_initial(initial: InitialState, names: Sequence[str]) -> list[Initial]:
    """The initial value of each of a cell's states."""
    if isinstance(initial, Mapping) and set(initial) == set(names):
        return [initial[name] for name in names]
    if isinstance(initial, list) and len(initial) == len(names):
        return initial
    if isinstance(initial, Mapping | list) or (isinstance(initial, Ref) and len(names) > 1):
        raise UserError(f"'initial_state' needs a value for each of {list(names)}.", "Give a dict with these keys.")
    return [initial] * len(names)  # type: ignore[list-item]


def run_cell(
    ctx: LayerContext,
    x: Tensor,
    cell: Cell,
    initial_state: InitialState,
    axis: ops.AxisSpec = "T",
    reverse: bool = False,
    given_state: GivenState = None,
) -> Tensor:
    """The cell's outputs, time first. Its last state is provided as the parts "last_state:<name>".

    From a `given_state` it takes one step, and keeps no state of its own.
    """
    out_dim, time_dim = ctx.out_dim(), None if given_state else ctx.sequence_dim(x, axis)
    initial = dict(zip(cell.state_names, split_initial(given_state or initial_state, cell.state_names), strict=True))
    given = [ctx.get(each) for each in initial.values() if isinstance(each, Ref)]
    given += [ctx.run.sizes(time_dim)] if time_dim else []
    x = ops.ensure_dims(x, *(dim for each in given for dim in each.batch_dims), *filter(None, [time_dim]))
    outer = x.dims_without(time_dim, x.feature_dim)
    like = Template([*outer, out_dim], "float32", feature_dim=out_dim)
    kept = {name: _kept_state(ctx, name, each) for name, each in initial.items() if time_dim and each in _KEPT}
    if time_dim:
        state = [
            _resumed(kept[name], like) if name in kept else ctx.initial_value(each, like, f"rec/initial_{name}")
            for name, each in initial.items()
        ]
    elif given_state:
        state = [ops.adapt(each, like) for each in given]
    elif reverse:
        raise UserError("in a loop, a cell cannot run backwards.")
    else:
        state = [ctx.state(name, like, each) for name, each in initial.items()]
        outer += [dim for dim in dict.fromkeys(d for each in state for d in each.batch_dims) if dim not in outer]
    flat = tuple(ops.flatten(each, [outer, [out_dim]]) for each in state)

    def shaped(raw: tf.Tensor, *leading: Dim) -> Tensor:
        dims = [*leading, *outer, out_dim]
        raw = raw if len(outer) == 1 else ops.unflatten(raw, dims)
        return Tensor(raw, dims, time_dim=time_dim, feature_dim=out_dim)

    if time_dim:
        raw, flat = _over_sequence(cell, x, time_dim, outer, flat, reverse)
    else:
        raw, flat = _one_step(ctx, cell, x, outer, flat)
    for name, variable in kept.items():
        ctx.run.keep(variable, flat[cell.state_names.index(name)])
    last = [shaped(each) for each in flat]
    for name, value in zip(cell.state_names, last, strict=True):
        ctx.provide(f"last_state:{name}", value)
        if not (time_dim or given_state):
            ctx.set_state(name, value)
    ctx.provide("last_state:*", ops.concat_features(last))
    return shaped(raw, *filter(None, [time_dim]))


def _kept_state(ctx: LayerContext, name: str, initial: Initial) -> tf.Variable:
    if ctx.builder.is_in_loop:
        raise UserError(f"the initial value {initial!r} is not implemented inside a loop.")
    path, size = f"{ctx.node.param_scope}/rec/keep_state_{name}", ctx.out_dim().size or 0
    return ctx.run.params.state(path, size, per_epoch=initial == "keep_over_epoch")


def _resumed(variable: tf.Variable, like: Template) -> Tensor:
    """Each row goes on from the same row of the last batch, or from zeros if that had fewer."""
    rows = functools.reduce(operator.mul, map(current_run().width, like.dims[:-1]), 1)
    old = variable[:rows]
    return Tensor.of(like, ops.unflatten(tf.pad(old, [[0, rows - tf.shape(old)[0]], [0, 0]]), like.dims))


def _projected(cell: Cell, x: Tensor, project: Callable[..., Tensor]) -> Tensor:
    if cell.w_input is None:
        return x
    return project(x, cell.w_input, Dim.generated("gates", cell.w_input.shape[1]), cell.bias)


def _one_step(ctx: LayerContext, cell: Cell, x: Tensor, outer: list[Dim], state: State) -> tuple[tf.Tensor, State]:
    x = _projected(cell, x, functools.partial(apply_weights, ctx))
    gates_dim = x.require_feature_dim()
    gates = ops.flatten(x, [outer, [gates_dim]])
    if cell.w_recurrent is None:
        return cell.step(gates, state)
    dims = [*outer, ctx.out_dim()]
    before = Tensor(state[1] if len(outer) == 1 else ops.unflatten(state[1], dims), dims, feature_dim=dims[-1])
    h, c = nn.lstm_step(gates, before, state[0], cell.w_recurrent)
    return h, (c, h)


def _over_sequence(
    cell: Cell, x: Tensor, time_dim: Dim, outer: list[Dim], state: State, reverse: bool
) -> tuple[tf.Tensor, State]:
    """The outputs [T, N, size], which are 0 in the padding, and the state at each sequence's end."""
    if cell.w_recurrent is not None:
        weights = LstmWeights(cell.w_input, cell.w_recurrent, cell.bias)
        y, h, c = nn.lstm(x, weights, state[1], state[0], time_dim=time_dim, rows=outer, reverse=reverse)
        return y, (c, h)
    lengths = ops.flatten(current_run().sizes(time_dim), [outer])
    x = _projected(cell, ops.masked(x.with_first(time_dim), 0, [time_dim]), ops.project)
    projected = ops.flatten(x, [[time_dim], outer, [x.require_feature_dim()]])
    if not reverse:
        return _step_by_step(cell, projected, lengths, state)
    y, state = _step_by_step(cell, tf.reverse_sequence(projected, lengths, 0, 1), lengths, state)
    return tf.reverse_sequence(y, lengths, 0, 1), state


def _step_by_step(cell: Cell, projected: tf.Tensor, lengths: tf.Tensor, state: State) -> tuple[tf.Tensor, State]:
    run, width = current_run(), tf.shape(projected)[0]
    rows = Dim(name="rows")
    frame = Template([rows, Dim(state[-1].shape[-1])], projected.dtype.name)
    frames = tf.TensorArray(projected.dtype, width).unstack(projected)

    def body(t: tf.Tensor, old: State, outputs: tf.Tensor) -> tuple[tf.Tensor, State, tf.Tensor]:
        with run.scope(t):
            output, new = cell.step(frames.read(t), old)
        real = (t < lengths)[:, None]
        new = tuple(tf.ensure_shape(tf.where(real, a, b), b.shape) for a, b in zip(new, old, strict=True))
        return t + 1, new, push(outputs, Tensor.of(frame, tf.where(real, output, 0.0)))

    _, state, outputs = raw_loop(lambda t, *_: t < width, body, (0, state, new_stack(frame)))
    with run.scope():
        run.bind(rows, Tensor(tf.size(lengths)))
        return stacked(outputs, frame, Dim(name="time")).raw, state
