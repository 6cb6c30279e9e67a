"""Recurrent cells. A cell knows one step; `recurrence` runs it over a sequence."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from returnn_tf import nn
from returnn_tf.base.errors import UserError
from returnn_tf.base.registry import Registry
from returnn_tf.network import LayerContext
from returnn_tf.network.initializers import InitSpec
from returnn_tf.tensor import Dim, Tensor, ops
from returnn_tf.tensor.hoisting import hoisted
from returnn_tf.tensor.ops.activations import activation_function

State = tuple[tf.Tensor, ...]
LSTM_STATE, GRU_STATE = ("c", "h"), ("var",)


@dataclasses.dataclass(frozen=True)
class Cell:
    """`step(x @ w_input + bias, state)` gives the output and the next state, all [N, size].

    A plain LSTM also has `w_recurrent`, in the native op's gate order, and so can run a sequence in one call.
    Without `w_input`, the input is projected already.
    """

    w_input: tf.Tensor | None
    bias: tf.Tensor | None
    step: Callable[[tf.Tensor, State], tuple[tf.Tensor, State]]
    state_names: tuple[str, ...] = LSTM_STATE
    w_recurrent: tf.Tensor | None = None


class CellSite(NamedTuple):
    """Where a cell is made: its layer, its sizes and the initial values of its parameters."""

    ctx: LayerContext
    inputs: int
    size: int
    forward_init: InitSpec | None = None
    recurrent_init: InitSpec | None = None
    bias_init: InitSpec | None = None
    input_projection: bool = True

    def weights(self, name: str, shape: list[int], init: InitSpec | None = None) -> tf.Tensor:
        given = (each for each in (init, self.recurrent_init, self.forward_init) if each is not None)
        return self.ctx.param(self.scoped(name), shape, next(given, "glorot_uniform"))

    def dropout(self, name: str, rate: float) -> Callable[[tf.Tensor], tf.Tensor]:
        """Dropout on a state, with a mask for each sequence that stays the same in all steps."""
        if not (rate and self.ctx.run.train):
            return lambda x: x
        seed = self.ctx.run.random_seed(f"{self.ctx.node.path} {name}", per_iteration=False)
        return lambda x: ops.dropout(Tensor(x, [Dim(name="rows"), Dim(self.size)]), rate, seed).raw

    def scoped(self, name: str) -> str:
        return f"rec/{name}" if self.ctx.common.name_scope is None else name


def as_function(activation: str | Callable[[tf.Tensor], tf.Tensor]) -> Callable[[tf.Tensor], tf.Tensor]:
    return activation_function(activation) if isinstance(activation, str) else activation


def state_names(unit: str) -> tuple[str, ...]:
    return GRU_STATE if CELLS[unit] in (gru, basic_rnn, highway) else LSTM_STATE


def native_lstm(
    site: CellSite,
    *,
    rec_weight_dropout: float = 0.0,
    rec_weight_dropout_shape: Sequence[int] | None = None,
    forget_bias: float = 0.0,
) -> Cell:
    """The LSTM as `W`, `W_re` and `b`, with the gates in the order cell, input, forget, output."""
    size, run = site.size, site.ctx.run
    w_input, w_recurrent, bias = None, site.weights("W_re", [size, 4 * size]), None
    if site.input_projection:
        w_input = site.weights("W", [site.inputs, 4 * size], site.forward_init)
        bias = site.weights("b", [4 * size], 0 if site.bias_init is None else site.bias_init)
    elif site.inputs != 4 * size or forget_bias:
        raise UserError(f"without 'input_projection' the input is the {4 * size} gates, with any forget bias in them.")
    if rec_weight_dropout and run.train:
        seed = run.random_seed(f"{site.ctx.node.path} W_re", per_iteration=False)
        dims = [Dim(size), Dim(4 * size)]
        varied = [dim for dim, count in zip(dims, rec_weight_dropout_shape or [0, 0], strict=True) if count != 1]
        with hoisted(w_recurrent, seed):
            w_recurrent = ops.dropout(Tensor(w_recurrent, dims), rec_weight_dropout, seed, varied).raw
    return _plain_lstm(w_input, w_recurrent, bias, forget_bias)


def joined_lstm(site: CellSite) -> Cell:
    """The native LSTM with both matrices in one `W`."""
    kernel = site.weights("W", [site.inputs + site.size, 4 * site.size])
    with hoisted(kernel):
        w_input, w_recurrent = tf.split(kernel, [site.inputs, site.size])
    return _plain_lstm(w_input, w_recurrent, site.weights("b", [4 * site.size], 0), 0.0)


def standard_lstm(
    site: CellSite, *, forget_bias: float = 1.0, use_peepholes: bool = False, cell_clip: float | None = None
) -> Cell:
    """TensorFlow's LSTMCell: one `kernel`, the gates in the order input, cell, forget, output."""
    cell = _kernel_lstm(site, "lstm_cell", forget_bias)
    if not use_peepholes and cell_clip is None:
        return cell
    peep_in, peep_forget, peep_out = (
        site.weights(f"lstm_cell/w_{gate}_diag", [site.size]) if use_peepholes else 0.0 for gate in "ifo"
    )

    def step(projected: tf.Tensor, state: State) -> tuple[tf.Tensor, State]:
        c, h = state
        candidate, input_gate, forget_gate, output_gate = tf.split(projected + h @ cell.w_recurrent, 4, -1)
        c = tf.sigmoid(forget_gate + peep_forget * c) * c + tf.sigmoid(input_gate + peep_in * c) * tf.tanh(candidate)
        c = c if cell_clip is None else tf.clip_by_value(c, -cell_clip, cell_clip)
        h = tf.sigmoid(output_gate + peep_out * c) * tf.tanh(c)
        return h, (c, h)

    return Cell(cell.w_input, cell.bias, step)


def basic_lstm(site: CellSite, *, forget_bias: float = 1.0) -> Cell:
    """TensorFlow's BasicLSTMCell: the standard one under another name."""
    return _kernel_lstm(site, "basic_lstm_cell", forget_bias)


def zoneout_lstm(
    site: CellSite,
    *,
    zoneout_factor_cell: float = 0.0,
    zoneout_factor_output: float = 0.0,
    use_zoneout_output: bool | None = None,
) -> Cell:
    """The standard LSTM, of whose state each unit keeps its old value with some probability (Krueger et al., 2016)."""
    ctx, cell, rates = site.ctx, standard_lstm(site), (zoneout_factor_cell, zoneout_factor_output)
    if not all(0 <= rate <= 1 for rate in rates):
        raise UserError(f"zoneout factors lie between 0 and 1, unlike {rates}.")
    if not any(rates):
        return cell
    emits_zoned = ctx.run.behavior_version >= 17 if use_zoneout_output is None else use_zoneout_output

    def zoned(old: tf.Tensor, new: tf.Tensor, rate: float) -> tf.Tensor:
        if not ctx.run.train:
            return (1 - rate) * new + rate * old
        return tf.where(tf.random.stateless_uniform(tf.shape(new), ctx.random_seed()) < rate, old, new)

    def step(projected: tf.Tensor, state: State) -> tuple[tf.Tensor, State]:
        output, new = cell.step(projected, state)
        c, h = map(zoned, state, new, rates)
        return h if emits_zoned else output, (c, h)

    return Cell(cell.w_input, cell.bias, step)


def gru(site: CellSite) -> Cell:
    """TensorFlow's GRUCell (Cho et al., 2014), which applies the reset gate before the recurrent product."""
    inputs, size = site.inputs, site.size
    widths = {"gates": 2 * size, "candidate": size}
    kernels = [site.weights(f"gru_cell/{name}/kernel", [inputs + size, width]) for name, width in widths.items()]
    biases = [site.weights(f"gru_cell/{name}/bias", [width], int(name == "gates")) for name, width in widths.items()]
    with hoisted(*kernels):
        w_input, bias = tf.concat([kernel[:inputs] for kernel in kernels], -1), tf.concat(biases, -1)
        w_gates, w_candidate = (kernel[inputs:] for kernel in kernels)

    def step(projected: tf.Tensor, state: State) -> tuple[tf.Tensor, State]:
        gates, candidate = tf.split(projected, [2 * size, size], -1)
        reset, update = tf.split(tf.sigmoid(gates + state[0] @ w_gates), 2, -1)
        h = update * state[0] + (1 - update) * tf.tanh(candidate + (reset * state[0]) @ w_candidate)
        return h, (h,)

    return Cell(w_input, bias, step, GRU_STATE)


def basic_rnn(site: CellSite, *, activation: str | Callable[[tf.Tensor], tf.Tensor] = "tanh") -> Cell:
    """TensorFlow's BasicRNNCell: the activation of a linear map of the input and the last output."""
    kernel = site.weights("basic_rnn_cell/kernel", [site.inputs + site.size, site.size])
    with hoisted(kernel):
        w_input, w_recurrent = tf.split(kernel, [site.inputs, site.size])

    def step(projected: tf.Tensor, state: State) -> tuple[tf.Tensor, State]:
        h = as_function(activation)(projected + state[0] @ w_recurrent)
        return h, (h,)

    return Cell(w_input, site.weights("basic_rnn_cell/bias", [site.size], 0), step, GRU_STATE)


def highway(
    site: CellSite,
    *,
    depth: int = 5,
    dropout: float = 0.0,
    dropout_seed: int | None = None,
    transform_bias: float | None = None,
) -> Cell:
    """A recurrent highway network: `depth` gated updates of the state in each step (Zilly et al., 2017)."""
    size, dropped = site.size, site.dropout("state" if dropout_seed is None else f"state {dropout_seed}", dropout)
    w_input = site.weights("W", [site.inputs, 2 * size], site.forward_init)
    bias = site.weights("b", [2 * size], np.repeat([0.0, transform_bias or 0.0], size))
    stack = [site.weights(f"rhn_cell/depth_{level}/W", [size, 2 * size]) for level in range(depth)]

    def step(projected: tf.Tensor, state: State) -> tuple[tf.Tensor, State]:
        h = state[0]
        for level, weights in enumerate(stack):
            candidate, gate = tf.split(dropped(h) @ weights + (0.0 if level else projected), 2, -1)
            h += tf.sigmoid(gate) * (tf.tanh(candidate) - h)
        return h, (h,)

    return Cell(w_input, bias, step, GRU_STATE)


def _kernel_lstm(site: CellSite, scope: str, forget_bias: float) -> Cell:
    kernel = site.weights(f"{scope}/kernel", [site.inputs + site.size, 4 * site.size])
    bias = site.weights(f"{scope}/bias", [4 * site.size], 0)

    def reordered(values: tf.Tensor) -> tf.Tensor:
        input_gate, candidate, rest = tf.split(values, [site.size, site.size, -1], -1)
        return tf.concat([candidate, input_gate, rest], -1)

    with hoisted(kernel, bias):
        w_input, w_recurrent = tf.split(reordered(kernel), [site.inputs, site.size])
        return _plain_lstm(w_input, w_recurrent, reordered(bias), forget_bias)


def _plain_lstm(w_input: tf.Tensor | None, w_recurrent: tf.Tensor, bias: tf.Tensor | None, forget_bias: float) -> Cell:
    if forget_bias and bias is not None:
        with hoisted(bias):
            bias += np.repeat([0.0, 0.0, forget_bias, 0.0], w_recurrent.shape[0]).tolist()

    def step(projected: tf.Tensor, state: State) -> tuple[tf.Tensor, State]:
        h, c = nn.lstm_cell(projected + state[1] @ w_recurrent, state[0])
        return h, (c, h)

    return Cell(w_input, bias, step, w_recurrent=w_recurrent)


CELLS: Registry[Callable[..., Cell]] = Registry(
    "unit",
    {
        **dict.fromkeys(["nativelstm2", "lstm", "lstmp", "LSTMBlock", "LSTMBlockFused"], native_lstm),
        **dict.fromkeys(["nativelstm", "vanillalstm", "cudnnlstm"], native_lstm),
        "nativelstmlowmem": joined_lstm,
        "standardlstm": standard_lstm,
        "basiclstm": basic_lstm,
        "zoneoutlstm": zoneout_lstm,
        "gru": gru,
        "basicrnn": basic_rnn,
        "rhn": highway,
    },
)
