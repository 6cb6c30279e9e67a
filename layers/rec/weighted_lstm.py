"""The LSTM as rf needs it: with weights and a state that other layers give."""

from __future__ import annotations

import tensorflow as tf

from returnn_tf import nn
from returnn_tf.base.errors import UserError
from returnn_tf.layers.alignment.rows import unflattened
from returnn_tf.network import LayerContext, layer
from returnn_tf.nn.recurrent import GATE_ORDER, LstmWeights, in_kernel_order
from returnn_tf.tensor import Tensor, ops


@layer("weighted_lstm", whole_sequences=True)
def weighted_lstm(
    ctx: LayerContext,
    x: Tensor,
    *,
    axis: ops.AxisSpec = "T",
    h: Tensor,
    c: Tensor,
    weights: Tensor,
    recurrent_weights: Tensor,
    bias: Tensor,
) -> Tensor:
    """An LSTM from the state `h`, `c`, which are also the parts with its last state.

    Weights are [4 * out, in], in the order input gate, forget gate, candidate, output gate.
    """
    time, inputs, hidden = ops.find_dim(x, axis), weights.dims[1], h.dims[-1]
    rows = x.dims_without(time, inputs)
    reordered = (tf.transpose(in_kernel_order(each.raw, "ifjo", 0)) for each in (weights, recurrent_weights, bias))
    y, *last = nn.lstm(
        Tensor(x.raw, x.dims, time_dim=time, feature_dim=inputs),
        LstmWeights(*reordered),
        *(ops.flatten(state, [rows, [hidden]]) for state in (h, c)),
        time_dim=time,
        rows=rows,
    )
    for name, state in zip("hc", last, strict=True):
        ctx.provide(name, unflattened(state, [*rows, hidden]))
    return unflattened(y, [time, *rows, hidden])


@layer("weighted_lstm_step")
def weighted_lstm_step(
    ctx: LayerContext,
    x: Tensor,
    *,
    h: Tensor,
    c: Tensor,
    recurrent_weights: Tensor,
    gate_order: str = "ifjo",
    forget_bias: float = 0.0,
) -> Tensor:
    """One step of an LSTM from the state `h`, `c`. It gives the new `h`, and the new `c` as a part.

    `recurrent_weights` is [gates, out], and `x` is the input's share of those gates. In `gate_order`, "i", "f" and "o"
    are the input, forget and output gate, and "j" is the candidate.
    """
    if sorted(gate_order) != sorted(GATE_ORDER):
        raise UserError(f"'gate_order' is some order of the letters i, f, j and o, not {gate_order!r}.")
    gates, hidden = recurrent_weights.dims
    rows = list(dict.fromkeys([*x.dims_without(gates), *h.dims_without(hidden), *c.dims_without(hidden)]))
    dims = [*rows, hidden]
    new = nn.lstm_step(
        ops.flatten(x, [rows, [gates]]),
        Tensor(ops.expand_to(h, dims).raw, dims, feature_dim=hidden),
        ops.flatten(c, [rows, [hidden]]),
        recurrent_weights.raw,
        transposed=True,
        gate_order=gate_order,
        forget_bias=forget_bias,
        needs_kernel=False,
    )
    h, c = (Tensor(raw if len(rows) == 1 else ops.unflatten(raw, dims), dims, feature_dim=hidden) for raw in new)
    ctx.provide("c", c)
    return h
