"""The layers that a Transformer stacks, with the norm in front of each block."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import returnn_tf.frontend as rf
from returnn_tf.base.errors import UserError
from returnn_tf.frontend.modules.attention import CausalSelfAttention, CrossAttention, SelfAttention
from returnn_tf.frontend.modules.feed_forward import FeedForward
from returnn_tf.frontend.modules.normalization import LayerNorm
from returnn_tf.frontend.modules.parts import (
    MODEL_DIM,
    Block,
    Part,
    attention_options,
    build_own,
    given,
)

__all__ = ["TransformerDecoderLayer", "TransformerEncoderLayer"]


class TransformerEncoderLayer(Block):
    """One block of a Transformer encoder: self-attention, then a feed-forward part, each with a norm in front.

    An option that names a part takes a class, a dict from `build_dict`, or a module.

    Args:
        out_dim: The features of the input and of the output.
        ff: The feed-forward part; by default `FeedForward`.
        dropout: The dropout rate in the feed-forward part and after each part.
        num_heads: The attention heads.
        self_att: The attention; by default `SelfAttention`.
        att_dropout: The dropout rate of the attention weights.
        norm: The norm before each part.

    Example:
        >>> time, model = rf.Dim(5, name="time"), rf.Dim(8, name="model")
        >>> layer = rf.TransformerEncoderLayer(model, num_heads=2)
        >>> layer(rf.ones([time, model]), spatial_dim=time).dims_set == {time, model}
        True
    """

    def __init__(
        self,
        out_dim: rf.Dim = MODEL_DIM,
        *,
        ff: Part | None = None,
        dropout: float = 0.1,
        num_heads: int = 8,
        self_att: Part | None = None,
        att_dropout: float = 0.1,
        norm: Part = LayerNorm,
    ) -> None:
        super().__init__(out_dim, dropout)
        heads = attention_options(out_dim, num_heads, att_dropout)
        self.self_att = build_own("self_att", self_att or SelfAttention, in_dim=out_dim, **heads)
        self.ff = build_own("ff", ff or FeedForward, out_dim=out_dim, dropout=dropout)
        self.self_att_layer_norm, self.ff_layer_norm = (build_own("norm", norm, out_dim) for _ in range(2))

    def __call__(self, x: rf.Tensor, *, spatial_dim: rf.Dim) -> rf.Tensor:
        x = self._add_branch(x, self.self_att(self.self_att_layer_norm(x), axis=spatial_dim))
        return self._add_branch(x, self.ff(self.ff_layer_norm(x)))


class TransformerDecoderLayer(Block):
    """One block of a Transformer decoder: causal self-attention, cross-attention, and a feed-forward part.

    Each part has a norm in front. An option that names a part takes a class, a dict from `build_dict`, or a module.

    Args:
        encoder_dim: The encoder's features. With None there is no cross-attention.
        out_dim: The features of the input and of the output.
        ff: The feed-forward part; by default `FeedForward`.
        ff_dim: Its hidden units.
        ff_activation: Its activation.
        dropout: The dropout rate in the feed-forward part and after each part.
        num_heads: The attention heads.
        self_att: The self-attention; by default `CausalSelfAttention`.
        self_att_opts: Further arguments for it.
        att_dropout: The dropout rate of the attention weights.
        cross_att: The attention to the encoder; by default `CrossAttention`.
        norm: The norm before each part.

    Example:
        >>> time, model = rf.Dim(5, name="time"), rf.Dim(8, name="model")
        >>> layer = rf.TransformerDecoderLayer(None, model, num_heads=2)
        >>> y, state = layer(rf.ones([time, model]), spatial_dim=time, state=layer.default_initial_state(batch_dims=[]))
        >>> y.dims_set == {time, model}
        True
    """

    def __init__(
        self,
        encoder_dim: rf.Dim | None,
        out_dim: rf.Dim = MODEL_DIM,
        *,
        ff: Part | None = None,
        ff_dim: rf.Dim | int | None = None,
        ff_activation: Part | None = None,
        dropout: float = 0.1,
        num_heads: int = 8,
        self_att: Part | None = None,
        self_att_opts: Mapping[str, Any] | None = None,
        att_dropout: float = 0.1,
        cross_att: Part | None = None,
        norm: Part = LayerNorm,
    ) -> None:
        super().__init__(out_dim, dropout)
        self.encoder_dim = encoder_dim
        heads = attention_options(out_dim, num_heads, att_dropout)
        self_att = self_att or CausalSelfAttention
        self.self_att = build_own("self_att", self_att, in_dim=out_dim, overrides=self_att_opts, **heads)
        ff_options = given(out_dim=out_dim, ff_dim=ff_dim, activation=ff_activation, dropout=dropout)
        self.ff = build_own("ff", ff or FeedForward, **ff_options)
        self.self_att_layer_norm, self.ff_layer_norm = (build_own("norm", norm, out_dim) for _ in range(2))
        self.cross_att: Any = None
        self.cross_att_layer_norm: Any = None
        if encoder_dim is not None:
            inputs = {"encoder_dim": encoder_dim, "query_in_dim": out_dim}
            self.cross_att = build_own("cross_att", cross_att or CrossAttention, **inputs, **heads)
            self.cross_att_layer_norm = build_own("norm", norm, out_dim)

    def default_initial_state(self, *, batch_dims: Sequence[rf.Dim], capacity: int | None = None) -> rf.State:
        """The empty KV cache, for sequences over `batch_dims`. `capacity` has no effect."""
        return rf.State(self_att=self.self_att.default_initial_state(batch_dims=batch_dims))

    def transform_encoder(self, encoder: rf.Tensor, *, axis: rf.Dim) -> rf.State:
        """The keys and values of `encoder` along `axis`: what a call takes as its `encoder`."""
        if self.cross_att is None:
            raise UserError("this decoder attends to no encoder: its 'encoder_dim' is None.")
        return rf.State(cross_att=self.cross_att.transform_encoder(encoder, axis=axis))

    def __call__(
        self, x: rf.Tensor, *, spatial_dim: rf.Dim, state: rf.State, encoder: rf.State | None = None
    ) -> tuple[rf.Tensor, rf.State]:
        """The output for the frames `x`, which follow those in `state`, and the new state."""
        attended, history = self.self_att(self.self_att_layer_norm(x), axis=spatial_dim, state=state.self_att)
        x = self._add_branch(x, attended)
        if self.cross_att is not None:
            if encoder is None:
                raise UserError("this decoder needs an 'encoder'.", "Pass it the result of transform_encoder().")
            x = self._add_branch(x, self.cross_att(self.cross_att_layer_norm(x), encoder.cross_att))
        return self._add_branch(x, self.ff(self.ff_layer_norm(x))), rf.State(self_att=history)
