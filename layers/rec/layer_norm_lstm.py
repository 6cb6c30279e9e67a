"""The LSTM with layer normalisation in any of several places (Zeineldeen et al., 2020)."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from returnn_tf.base.errors import UserError
from returnn_tf.layers.rec.cells import CELLS, Cell, CellSite, State, as_function
from returnn_tf.tensor.hoisting import hoisted

Map = Callable[[tf.Tensor], tf.Tensor]


def normalized_lstm(
    site: CellSite,
    *,
    global_norm: bool = True,
    global_norm_joined: bool = False,
    per_gate_norm: bool = False,
    cell_norm: bool = True,
    cell_norm_in_output: bool = True,
    hidden_norm: bool = False,
    with_concat: bool = False,
    norm_gain: float = 1.0,
    norm_shift: float = 0.0,
    variance_epsilon: float = 1e-12,
    forget_bias: float = 0.0,
    activation: str | Map = "tanh",
    dropout: float = 0.0,
    dropout_h: float = 0.0,
) -> Cell:
    """Normalised are the two projections (`global_norm`), their sum or each gate, and the cell state or the output.

    The gates are in the order input, cell, forget, output. `forget_bias` is only an initial value.
    """
    if global_norm + global_norm_joined + per_gate_norm > 1 or (global_norm and with_concat):
        raise UserError(
            "set at most one of 'global_norm', 'global_norm_joined' and 'per_gate_norm'.",
            "'global_norm' is on by default, and does not go with 'with_concat' either.",
        )
    size, squash, forget_bias = site.size, as_function(activation), max(forget_bias, 0.0)

    def norm(wanted: bool, name: str, width: int, shift: float | None = 0.0) -> Map:
        if not wanted:
            return lambda x: x
        gain = site.weights(f"gamma_{name}", [width], norm_gain)
        bias = 0.0 if shift is None else site.weights(f"beta_{name}", [width], norm_shift + shift)

        def apply(x: tf.Tensor) -> tf.Tensor:
            mean, variance = tf.nn.moments(x, [-1], keepdims=True)
            return (x - mean) * tf.math.rsqrt(variance + variance_epsilon) * gain + bias

        return apply

    if with_concat:
        kernel = site.weights("W_ff_re", [site.inputs + size, 4 * size])
        with hoisted(kernel):
            w_input, w_recurrent = tf.split(kernel, [site.inputs, size])
    else:
        w_input, w_recurrent = (
            site.weights("W_ff", [site.inputs, 4 * size], site.forward_init),
            site.weights("W_re", [size, 4 * size]),
        )
    bias = None
    if not (global_norm or global_norm_joined or per_gate_norm):
        bias = site.weights(
            "bias_ff_re" if with_concat else "bias_ff", [4 * size], np.repeat([0, 0, forget_bias, 0], size)
        )
    of_input, of_state = (
        norm(global_norm, "input_below", 4 * size, forget_bias),
        norm(global_norm, "state_below", 4 * size, None),
    )
    of_sum = norm(global_norm_joined, "lstm_in", 4 * size, forget_bias)
    of_gates = [norm(per_gate_norm, f"{gate}_gate", size, forget_bias * (gate == "f")) for gate in "ijfo"]
    of_cell, of_output = norm(cell_norm, "new_c", size), norm(hidden_norm, "new_h", size)
    drop_state, drop_candidate = site.dropout("h", dropout_h), site.dropout("candidate", dropout)

    def step(projected: tf.Tensor, state: State) -> tuple[tf.Tensor, State]:
        gates = tf.split(of_sum(of_input(projected) + of_state(drop_state(state[1]) @ w_recurrent)), 4, -1)
        gate_in, candidate, forget, gate_out = (apply(gate) for apply, gate in zip(of_gates, gates, strict=True))
        plain = tf.sigmoid(forget) * state[0] + tf.sigmoid(gate_in) * drop_candidate(squash(candidate))
        c = of_cell(plain)
        h = of_output(tf.sigmoid(gate_out) * squash(c if cell_norm_in_output else plain))
        return h, (c, h)

    return Cell(w_input, bias, step)


CELLS["layernormvariantslstm"] = normalized_lstm
