"""The LSTM over whole sequences."""

from __future__ import annotations

import returnn_tf.frontend as rf
from returnn_tf.base import UserError
from returnn_tf.frontend.backend import primitive_with_parts
from returnn_tf.frontend.functions.shapes import having, laid_out
from returnn_tf.frontend.tensor import Tensor
from returnn_tf.network import single_step_dim
from returnn_tf.tensor import Dim

__all__ = ["lstm"]


def lstm(
    source: Tensor,
    *,
    state_h: Tensor,
    state_c: Tensor,
    ff_weight: Tensor,
    rec_weight: Tensor,
    bias: Tensor | None,
    spatial_dim: Dim,
    in_dim: Dim,
    out_dim: Dim,
) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """An LSTM with given weights, on the native op. The gates are in the order input, forget, cell, output.

    Args:
        source: The input.
        state_h: The output before the first frame.
        state_c: The cell before the first frame.
        ff_weight: The weights of the input, [4 * out_dim, in_dim].
        rec_weight: The weights of the last output, [4 * out_dim, out_dim].
        bias: [4 * out_dim], or None.
        spatial_dim: The dim to run along, or `single_step_dim`.
        in_dim: The input features.
        out_dim: The units.

    Returns:
        The outputs, and (h, c) after each sequence's last frame.

    Example:
        >>> time, inputs = rf.Dim(3, name="time"), rf.Dim(2, name="inputs")
        >>> units, gates = rf.Dim(1, name="units"), rf.Dim(4, name="gates")
        >>> weights = {"ff_weight": rf.zeros([gates, inputs]), "rec_weight": rf.zeros([gates, units]), "bias": None}
        >>> given = {"state_h": rf.zeros([units]), "state_c": rf.ones([units]), **weights}
        >>> y, (h, c) = rf.lstm(rf.ones([time, inputs]), spatial_dim=time, in_dim=inputs, out_dim=units, **given)
        >>> c.raw_tensor.tolist()  # The forget gate is half open in each of the three frames.
        [0.125]
    """
    gates = ff_weight.dims[0]
    shapes = ff_weight.batch_shape, rec_weight.batch_shape
    if shapes != ((4 * out_dim.dimension, in_dim.size), (4 * out_dim.dimension, out_dim.size)):
        raise UserError(f"the weights {ff_weight} and {rec_weight} do not fit an LSTM from {in_dim} to {out_dim}.")
    is_step = spatial_dim is single_step_dim
    time = Dim(1, name="step") if is_step else spatial_dim
    x = rf.expand_dim(source, time) if is_step else source
    x, _ = rf.replace_dim(x, in_dim=in_dim, out_dim=ff_weight.dims[1])
    others = [*state_h.remaining_dims(out_dim), *state_c.remaining_dims(out_dim)]
    rows = list(dict.fromkeys([*x.remaining_dims([time, ff_weight.dims[1]]), *others]))
    h, c = (laid_out(state, [*rows, out_dim]) for state in (state_h, state_c))
    bias = rf.zeros([gates]) if bias is None else bias
    weights = {"weights": ff_weight, "recurrent_weights": rec_weight, "bias": bias}
    y, h, c = primitive_with_parts("weighted_lstm", ["h", "c"], having(x, rows), axis=time, h=h, c=c, **weights)
    y.feature_dim = h.feature_dim = c.feature_dim = out_dim
    return rf.squeeze(y, time) if is_step else y, (h, c)
