"""The position-wise blocks of Transformers."""

from __future__ import annotations

import math

import returnn_tf.frontend as rf
from returnn_tf.frontend.modules.linear import Linear
from returnn_tf.frontend.modules.parts import Block, Part, as_dim, build, static_size

__all__ = ["FeedForward", "FeedForwardGated"]


class FeedForward(Block):
    """A Transformer's feed-forward block: `linear_out(dropout(activation(linear_ff(x))))`.

    Args:
        out_dim: The features of the input and of the output.
        ff_dim: The hidden units; by default four times `out_dim`.
        dropout: The dropout rate of the hidden units.
        activation: By default `relu`.
        with_bias: Give both linear maps a bias.

    Example:
        >>> model = rf.Dim(8, name="model")
        >>> block = rf.FeedForward(model)
        >>> block.linear_ff.out_dim.dimension, block(rf.ones([model])).batch_shape
        (32, (8,))
    """

    def __init__(
        self,
        out_dim: rf.Dim,
        *,
        ff_dim: rf.Dim | int | None = None,
        dropout: float = 0.1,
        activation: Part | None = None,
        with_bias: bool = True,
    ) -> None:
        super().__init__(out_dim, dropout)
        hidden_dim = as_dim(ff_dim or out_dim * 4, "ff_dim")
        self.activation = build("activation", activation or rf.relu)
        self.linear_ff = Linear(out_dim, hidden_dim, with_bias=with_bias)
        self.linear_out = Linear(hidden_dim, out_dim, with_bias=with_bias)

    def __call__(self, inp: rf.Tensor) -> rf.Tensor:
        hidden = self.activation(self.linear_ff(inp))
        return self.linear_out(self._drop(hidden, self.linear_out.in_dim))


class FeedForwardGated(Block):
    """A gated feed-forward block (Shazeer, 2020). The defaults give SwiGLU.

    The hidden layer is `activation(a) * gate_activation(b)`, for the two halves of `linear_ff(x)`.

    Args:
        out_dim: The features of the input and of the output.
        ff_dim: The hidden units; by default 8/3 times `out_dim`, rounded up to a multiple of 256.
        dropout: The dropout rate of the hidden units.
        activation: By default `swish`.
        gate_activation: By default none.
        with_bias: Give both linear maps a bias.

    Example:
        >>> model = rf.Dim(8, name="model")
        >>> rf.FeedForwardGated(model, ff_dim=16)(rf.ones([model])).batch_shape
        (8,)
    """

    def __init__(
        self,
        out_dim: rf.Dim,
        *,
        ff_dim: rf.Dim | int | None = None,
        dropout: float = 0.1,
        activation: Part | None = None,
        gate_activation: Part | None = None,
        with_bias: bool = False,
    ) -> None:
        super().__init__(out_dim, dropout)
        hidden_dim = as_dim(ff_dim or 256 * math.ceil(static_size(out_dim, "out_dim") * 8 // 3 / 256), "ff_dim")
        self.activation = build("activation", activation or rf.swish)
        self.gate_activation = build("gate_activation", gate_activation or rf.identity)
        self.linear_ff = Linear(out_dim, 2 * hidden_dim, with_bias=with_bias)
        self.linear_out = Linear(hidden_dim, out_dim, with_bias=with_bias)

    def __call__(self, inp: rf.Tensor) -> rf.Tensor:
        hidden_dim = self.linear_out.in_dim
        functions = {"act_func": self.activation, "gate_func": self.gate_activation}
        hidden, _ = rf.gating(self.linear_ff(inp), axis=self.linear_ff.out_dim, out_dim=hidden_dim, **functions)
        return self.linear_out(self._drop(hidden, hidden_dim))
