"""The LSTM: over whole sequences, and for one step.

    c = sigmoid(forget gate) * c_before + sigmoid(input gate) * tanh(candidate)
    h = sigmoid(output gate) * tanh(c)

An order of the gates is spelled with "i", "f" and "o" for the three gates, and "j" for the candidate.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from returnn_tf import native_ops
from returnn_tf.nn import kernels
from returnn_tf.nn.linear import linear
from returnn_tf.nn.weights import packed, should_pack
from returnn_tf.tensor import Dim, Tensor, current_run, ops
from returnn_tf.tensor.gpu import builds_for_gpu

GATE_ORDER = "jifo"
"""The order in which the kernels take the gates."""


class LstmWeights(NamedTuple):
    """`input` [inputs, 4 * size], `recurrent` [size, 4 * size] and `bias` [4 * size], in `GATE_ORDER`.

    Without `input` and `bias`, the LSTM's input is projected already.
    """

    input: tf.Tensor | None
    recurrent: tf.Tensor
    bias: tf.Tensor | None


def lstm(
    x: Tensor,
    weights: LstmWeights,
    h: tf.Tensor,
    c: tf.Tensor,
    *,
    time_dim: Dim,
    rows: Sequence[Dim],
    reverse: bool = False,
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Run an LSTM over sequences. Its recurrence is float32 under any target.

    Args:
        x: Features or labels.
        weights: The parameters.
        h: The output before the first frame: [N, size].
        c: The cell before the first frame: [N, size].
        time_dim: The axis to run along.
        rows: The dims that tell the N sequences apart.
        reverse: Whether each sequence runs from its last frame to its first.

    Returns:
        The outputs [T, N, size], which are 0 in the padding, and `h` and `c` after each sequence's end.
    """
    run = current_run()
    lengths = ops.flatten(run.sizes(time_dim), [rows])

    def frames(x: Tensor) -> tf.Tensor:
        return ops.flatten(x, [[time_dim], rows, [x.require_feature_dim()]])

    with kernels.target_ops():
        if should_pack(weights.recurrent):
            if weights.input is not None:
                x = ops.masked(x, 0, [time_dim]) if x.sparse_dim else x
                x = linear(x.with_first(time_dim), weights.input, Dim(weights.input.shape[1], name="gates"))
            return native_ops.packed_lstm(
                frames(x), packed(weights.recurrent), lengths, h, c, reverse, bias=weights.bias
            )
        # The LSTM kernels of a GPU project their inputs in any case.
        projects = run.target.compute_dtype == tf.float32 or builds_for_gpu()
        if weights.input is not None and not x.sparse_dim and projects:
            return kernels.composite(native_ops.lstm_layer)(frames(x), *weights, lengths, h, c, reverse)
        x = ops.masked(x.with_first(time_dim), 0, [time_dim])
        if weights.input is not None:
            x = ops.project(x, weights.input, Dim(weights.input.shape[1], name="gates"), weights.bias)
        return kernels.composite(native_ops.lstm)(frames(x), weights.recurrent, lengths, h, c, reverse)


def lstm_step(
    projected: tf.Tensor,
    h: Tensor,
    c: tf.Tensor,
    w_recurrent: tf.Tensor,
    *,
    transposed: bool = False,
    gate_order: str = GATE_ORDER,
    forget_bias: float = 0.0,
    needs_kernel: bool = True,
) -> tuple[tf.Tensor, tf.Tensor]:
    """One step of an LSTM.

    Args:
        projected: The input's share of the gates: [N, 4 * size].
        h: The last output. Its features come last, after dims that hold N entries together.
        c: The last cell: [N, size].
        w_recurrent: [size, 4 * size] or, if `transposed`, [4 * size, size].
        transposed: See `w_recurrent`.
        gate_order: That of `projected` and `w_recurrent`.
        forget_bias: A number to add to the forget gate.
        needs_kernel: Whether even a graph for RASR takes the native op, and so needs the library.

    Returns:
        The new `h` and `c`, both [N, size].
    """
    gates_dim = Dim(projected.shape[-1], name="gates")
    recurrent = linear(h, w_recurrent, gates_dim, transposed=transposed)
    gates = in_kernel_order(projected + ops.flatten(recurrent, [h.dims[:-1], [gates_dim]]), gate_order, axis=-1)
    if forget_bias:
        gates += np.repeat([forget_bias * (gate == "f") for gate in GATE_ORDER], c.shape[-1]).tolist()
    with kernels.target_ops() if needs_kernel else kernels.optional_ops():
        return lstm_cell(gates, c)


def lstm_cell(gates: tf.Tensor, c: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The new `h` and `c` [N, size], from the last `c` and the `gates` [N, 4 * size] before their activations."""
    with kernels.target_ops():
        return native_ops.lstm_step(gates, c)


def in_kernel_order(values: tf.Tensor, gate_order: str, axis: int) -> tf.Tensor:
    """`values`, whose quarters along `axis` are in `gate_order`, in `GATE_ORDER`."""
    if gate_order == GATE_ORDER:
        return values
    quarters = dict(zip(gate_order, tf.split(values, 4, axis), strict=True))
    return tf.concat([quarters[gate] for gate in GATE_ORDER], axis)
