"""LSTMs, over a sequence or one step at a time."""

from __future__ import annotations

from collections.abc import Sequence

import returnn_tf.frontend as rf
from returnn_tf.base.errors import UserError
from returnn_tf.frontend.backend import primitive_with_parts
from returnn_tf.frontend.functions.arithmetic import promoted
from returnn_tf.frontend.modules.linear import affine
from returnn_tf.frontend.modules.parts import require_dim, with_feature_dim

__all__ = ["LSTM", "LstmState", "ZoneoutLSTM"]


class LstmState(rf.State):
    """The state of an LSTM: its output `h` and its cell `c`.

    Example:
        >>> units = rf.Dim(8, name="units")
        >>> rf.LstmState(h=rf.zeros([units]), c=rf.ones([units])).c.batch_shape
        (8,)
    """


class LSTM(rf.Module):
    """An LSTM without peepholes.

    The weights are [4 * out_dim, input], in the order input gate, forget gate, candidate, output gate. A call gives the
    outputs, and the state after each sequence's last frame. Its `spatial_dim` may be `single_step_dim`.

    Args:
        in_dim: The features of the input.
        out_dim: The units.
        with_bias: Learn a `bias` for the gates.

    Example:
        >>> time, features = rf.Dim(5, name="time"), rf.Dim(3, name="features")
        >>> lstm = rf.LSTM(features, rf.Dim(8, name="units"))
        >>> first = lstm.default_initial_state(batch_dims=[])
        >>> y, state = lstm(rf.ones([time, features]), state=first, spatial_dim=time)
        >>> y.batch_shape, state.h.batch_shape
        ((5, 8), (8,))
    """

    parts_order = "ifjo"
    forget_bias = 0.0

    def __init__(self, in_dim: rf.Dim, out_dim: rf.Dim, *, with_bias: bool = True) -> None:
        super().__init__()
        self.in_dim, self.out_dim = in_dim, out_dim
        self._gates_dim = 4 * out_dim
        inputs = rf.dim_match_priority_when_needed(in_dim, self._gates_dim)
        self.ff_weight = rf.Parameter([self._gates_dim, inputs], initial=rf.init.Glorot())
        self.rec_weight = rf.Parameter([self._gates_dim, out_dim], initial=rf.init.Glorot())
        self.bias = rf.Parameter([self._gates_dim], initial=0.0) if with_bias else None

    def default_initial_state(self, *, batch_dims: Sequence[rf.Dim]) -> LstmState:
        """Zeros, for sequences along `batch_dims`."""
        return LstmState({part: rf.zeros([*batch_dims, self.out_dim], feature_dim=self.out_dim) for part in "hc"})

    def __call__(self, source: rf.Tensor, *, state: rf.State, spatial_dim: rf.Dim) -> tuple[rf.Tensor, LstmState]:
        require_dim(self, source, self.in_dim)
        if not state or state.get("h") is None or state.get("c") is None:
            raise UserError(f"an LSTM's state has 'h' and 'c', but got {state!r}.", "Use default_initial_state().")
        if spatial_dim == rf.single_step_dim:
            return self._step(self._project(source), state)
        require_dim(self, source, spatial_dim)
        return self._unroll(source, state, spatial_dim)

    def _project(self, source: rf.Tensor) -> rf.Tensor:
        return affine(source, self.ff_weight, self.bias, self.in_dim, self._gates_dim)

    def _step(self, projected: rf.Tensor, state: rf.State) -> tuple[rf.Tensor, LstmState]:
        for part in state.h, state.c:
            require_dim(self, part, self.out_dim)
        x, h, c, weights = promoted(projected, state.h, state.c, self.rec_weight)
        options = {"recurrent_weights": weights, "gate_order": self.parts_order, "forget_bias": self.forget_bias}
        new = self._state(*primitive_with_parts("weighted_lstm_step", ["c"], x, h=h, c=c, **options))
        return new.h, new

    def _unroll(self, source: rf.Tensor, state: rf.State, spatial_dim: rf.Dim) -> tuple[rf.Tensor, LstmState]:
        own = {name: getattr(self, name) for name in ("ff_weight", "rec_weight", "bias", "in_dim", "out_dim")}
        outputs, (h, c) = rf.lstm(source, state_h=state.h, state_c=state.c, spatial_dim=spatial_dim, **own)
        return outputs, LstmState(h=h, c=c)

    def _state(self, h: rf.Tensor, c: rf.Tensor) -> LstmState:
        return LstmState(h=with_feature_dim(h, self.out_dim), c=with_feature_dim(c, self.out_dim))


class ZoneoutLSTM(LSTM):
    """An LSTM whose units keep their old value with some probability in training (Krueger et al., 2017).

    Outside training they take the expected value.

    Args:
        in_dim: The features of the input.
        out_dim: The units.
        with_bias: Learn a `bias` for the gates.
        zoneout_factor_cell: The probability with which a unit keeps its old `c`.
        zoneout_factor_output: The same for `h`.
        use_zoneout_output: Give `h` after zoneout, and not before.
        forget_bias: A number to add to the forget gate.
        parts_order: The order in the weights: "i", "f" and "o" for the input, forget and output gate, and "c", "g" or
            "j" for the candidate.

    Example:
        >>> time, features = rf.Dim(5, name="time"), rf.Dim(3, name="features")
        >>> lstm = rf.ZoneoutLSTM(features, rf.Dim(8, name="units"), zoneout_factor_cell=0.1)
        >>> first = lstm.default_initial_state(batch_dims=[])
        >>> y, state = lstm(rf.ones([time, features]), state=first, spatial_dim=time)
        >>> y.batch_shape, state.h.batch_shape
        ((5, 8), (8,))
    """

    def __init__(
        self,
        in_dim: rf.Dim,
        out_dim: rf.Dim,
        *,
        with_bias: bool = True,
        zoneout_factor_cell: float = 0.0,
        zoneout_factor_output: float = 0.0,
        use_zoneout_output: bool = True,
        forget_bias: float = 0.0,
        parts_order: str = "ifco",
    ) -> None:
        super().__init__(in_dim, out_dim, with_bias=with_bias)
        self.parts_order = parts_order.translate(str.maketrans("cg", "jj"))
        if sorted(self.parts_order) != list("fijo"):
            raise UserError(f"'parts_order' is some order of the letters i, f, c and o, not {parts_order!r}.")
        self.zoneout_factor_cell, self.zoneout_factor_output = zoneout_factor_cell, zoneout_factor_output
        self.use_zoneout_output, self.forget_bias = use_zoneout_output, forget_bias
        self.dropout_broadcast = rf.dropout_broadcast_default()

    def _step(self, projected: rf.Tensor, state: rf.State) -> tuple[rf.Tensor, LstmState]:
        output, new = super()._step(projected, state)
        h = self._zoned(state.h, new.h, self.zoneout_factor_output)
        new = self._state(h, self._zoned(state.c, new.c, self.zoneout_factor_cell))
        return new.h if self.use_zoneout_output else output, new

    def _zoned(self, old: rf.Tensor, new: rf.Tensor, factor: float) -> rf.Tensor:
        if not factor:
            return new
        change = new - old
        if rf.get_run_ctx().is_train_flag_enabled(func=ZoneoutLSTM.__call__):
            change = rf.dropout(change, factor, axis=self.out_dim if self.dropout_broadcast else None, on_forward=True)
        # In training this undoes the scaling by dropout.
        return old + (1 - factor) * change

    def _unroll(self, source: rf.Tensor, state: rf.State, spatial_dim: rf.Dim) -> tuple[rf.Tensor, LstmState]:
        dims = [*source.remaining_dims([spatial_dim, self.in_dim]), self.out_dim]
        frame = rf.Tensor("frame", dims=dims, dtype=source.dtype, feature_dim=self.out_dim)
        initial = LstmState(h=state.h, c=state.c)
        outputs, last, _ = rf.scan(
            spatial_dim=spatial_dim, xs=self._project(source), ys=frame, initial=initial, body=self._step
        )
        return outputs, last
