"""Self-attention that knows how far a key is from the query."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import returnn_tf.frontend as rf
from returnn_tf.base.errors import UserError
from returnn_tf.frontend.modules.attention import CausalSelfAttention, SelfAttention, SelfAttentionBase, Span
from returnn_tf.frontend.modules.linear import Linear
from returnn_tf.frontend.modules.parts import divided, static_size
from returnn_tf.frontend.modules.positions import (
    LearnedRelativePositionalEncoding,
    relative_positional_encoding,
    rotated,
)

__all__ = [
    "RelPosCausalSelfAttention",
    "RelPosSelfAttention",
    "RotaryPosCausalSelfAttention",
    "RotaryPosSelfAttention",
]


class _Rotary(SelfAttentionBase):
    """Turns features 2i and 2i + 1 of queries and keys by `position * rope_base ** (-2i / d)` (Su et al., 2021)."""

    def __init__(
        self, *args: Any, rope_base: float = 1e4, rope_frequencies: Sequence[float] | None = None, **options: Any
    ) -> None:
        super().__init__(*args, **options)
        self.rope_base, self.rope_frequencies = rope_base, rope_frequencies
        pairs = divided(self.key_dim_per_head, 2, "halves for rotary attention").dimension
        if rope_frequencies is not None and len(rope_frequencies) != pairs:
            raise UserError(f"'rope_frequencies' has {len(rope_frequencies)} values, but a head has {pairs} pairs.")

    def _placed(self, x: rf.Tensor, axis: rf.Dim, past: rf.Dim) -> rf.Tensor:
        return rotated(x, axis, past, self.key_dim_per_head, self._frequencies())

    def _position_options(self, span: Span) -> dict[str, Any]:
        if span.past.size != 0:
            return {}  # The keys of a state are rotated already, so `_placed` has served the new ones too.
        return {"frequencies": self._frequencies()}

    def _frequencies(self) -> list[float]:
        if self.rope_frequencies is not None:
            return list(map(float, self.rope_frequencies))
        size = static_size(self.key_dim_per_head, "key_dim")
        return [self.rope_base ** (-feature / size) for feature in range(0, size, 2)]


class RotaryPosSelfAttention(_Rotary, SelfAttention):
    """`SelfAttention` with rotary positions (Su et al., 2021).

    Features 2i and 2i + 1 of queries and keys are turned by `position * rope_base ** (-2i / d)`, where `d` is the size
    of a head. Besides the arguments of `SelfAttentionBase` it takes `rope_base`, by default 10000. For scaled
    positions, `rope_frequencies` gives the d / 2 factors of the position in place of these powers.

    Example:
        >>> time, model = rf.Dim(5, name="time"), rf.Dim(8, name="model")
        >>> sizes = {"key_dim_total": model, "value_dim_total": model, "num_heads": 2}
        >>> attention = rf.RotaryPosSelfAttention(model, model, **sizes)
        >>> attention(rf.ones([time, model]), axis=time).dims_set == {time, model}
        True
    """


class RotaryPosCausalSelfAttention(_Rotary, CausalSelfAttention):
    """`CausalSelfAttention` with the positions and the arguments of `RotaryPosSelfAttention`.

    Each sequence goes on from the length of its own history. The keys in the state are rotated already.

    Example:
        >>> time, model = rf.Dim(5, name="time"), rf.Dim(8, name="model")
        >>> sizes = {"key_dim_total": model, "value_dim_total": model, "num_heads": 2}
        >>> attention = rf.RotaryPosCausalSelfAttention(model, model, **sizes)
        >>> _, state = attention(rf.ones([time, model]), time)
        >>> y, state = attention(rf.ones([model]), rf.single_step_dim, state=state)
        >>> y.batch_shape, state.accum_axis.dimension
        ((8,), 6)
    """


class _Relative(SelfAttentionBase):
    """Transformer-XL's energy `(q + u) . k + (q + v) . r`, where `r` encodes the distance (Dai et al., 2019)."""

    _has_distances = True

    def __init__(
        self,
        in_dim: rf.Dim,
        proj_dim: rf.Dim | None,
        *,
        key_dim_total: rf.Dim,
        value_dim_total: rf.Dim,
        num_heads: int | rf.Dim,
        with_bias: bool = True,
        att_dropout: float = 0.1,
        with_linear_pos: bool = True,
        with_pos_bias: bool = True,
        learnable_pos_emb: bool = False,
        learnable_pos_emb_clipping: int = 16,
        separate_pos_emb_per_head: bool = True,
        pos_emb_dropout: float = 0.0,
        chunk_size: int | None = None,
        left_context: int | None = None,
    ) -> None:
        sizes: dict[str, Any] = {"key_dim_total": key_dim_total, "value_dim_total": value_dim_total}
        sizes |= {"chunk_size": chunk_size, "left_context": left_context}
        super().__init__(in_dim, proj_dim, num_heads=num_heads, with_bias=with_bias, att_dropout=att_dropout, **sizes)
        self.separate_pos_emb_per_head, self.pos_emb_dropout = separate_pos_emb_per_head, pos_emb_dropout
        key_width = key_dim_total if separate_pos_emb_per_head else self.key_dim_per_head
        self.pos_emb_feat_dim = in_dim if with_linear_pos else key_width
        self.linear_pos = Linear(in_dim, key_width, with_bias=False) if with_linear_pos else None
        self.learned_pos_emb = (
            LearnedRelativePositionalEncoding(self.pos_emb_feat_dim, clipping=learnable_pos_emb_clipping)
            if learnable_pos_emb
            else None
        )
        self.pos_bias_u, self.pos_bias_v = (
            rf.Parameter([self.num_heads, self.key_dim_per_head], initial=rf.init.Glorot()) if with_pos_bias else None
            for _ in "uv"
        )

    def _with_distances(self, q: rf.Tensor, span: Span) -> tuple[rf.Tensor, rf.Tensor]:
        distance_keys, _ = self._distance_keys(span)
        for_content, for_distance = (q if bias is None else q + bias for bias in (self.pos_bias_u, self.pos_bias_v))
        scale = static_size(self.key_dim_per_head, "key_dim") ** -0.5
        return for_content, rf.matmul(for_distance * scale, distance_keys, reduce=self.key_dim_per_head)

    def _position_options(self, span: Span) -> dict[str, Any]:
        keys, dim = self._distance_keys(span)
        biases = {"content_bias": self.pos_bias_u, "distance_bias": self.pos_bias_v}
        return {"distance_keys": keys, "distance_dim": dim, **biases}

    def _distance_keys(self, span: Span) -> tuple[rf.Tensor, rf.Dim]:
        """`r` for each distance, and the distances' dim."""
        where: dict[str, Any] = {"query_spatial_dim": span.query_dim, "key_value_spatial_dim": span.history_dim}
        if span.query_dim != rf.single_step_dim:
            where["query_offset"] = span.past.get_size_tensor_or_int()
        if self.learned_pos_emb is None:
            keys, dim = relative_positional_encoding(feat_dim=self.pos_emb_feat_dim, **where)
        else:
            keys, dim = self.learned_pos_emb(**where)
        keys = rf.dropout(keys, self.pos_emb_dropout)
        if self.linear_pos is not None:
            keys = self.linear_pos(keys)
        if self.separate_pos_emb_per_head:
            keys = rf.split_dims(keys, axis=self.key_dim_total, dims=[self.num_heads, self.key_dim_per_head])
        return keys, dim

    @staticmethod
    def _rel_shift(x: rf.Tensor, query_dim: rf.Dim, distance_dim: rf.Dim, key_axis: rf.Dim) -> rf.Tensor:
        """From a value for each query and distance to one for each query and key. Users' subclasses call this."""
        if query_dim == rf.single_step_dim:
            return x
        # Each query needs its row one further to the left. Reading padded rows at their old width does that.
        padded, [wider] = rf.pad(x, axes=[distance_dim], padding=[(1, 0)], value=0.0)
        skewed = rf.reshape(padded, [query_dim, wider], [wider, query_dim])
        skewed, _ = rf.slice(skewed, axis=wider, start=1, out_dim=distance_dim)
        skewed = rf.reshape(skewed, [distance_dim, query_dim], [query_dim, distance_dim])
        return rf.slice(skewed, axis=distance_dim, size=key_axis)[0]


class RelPosSelfAttention(_Relative, SelfAttention):
    """`SelfAttention` with relative positions (Dai et al., 2019): the Conformer's default.

    The energy is `(q + u) . k + (q + v) . r`, where `r` encodes the distance from the query to the key.

    Args:
        in_dim: The features of the input.
        proj_dim: The features of the output, after a last linear map. With None, the heads' results are joined.
        key_dim_total: The features of the keys of all heads together.
        value_dim_total: The features of the values of all heads together.
        num_heads: The number of heads.
        with_bias: Give the linear maps a bias.
        att_dropout: In training, the dropout rate of the attention weights.
        with_linear_pos: Pass the encoding of a distance through a linear map.
        with_pos_bias: Learn `u` and `v`, which are otherwise 0.
        learnable_pos_emb: Learn the encoding, which is otherwise sinusoidal.
        learnable_pos_emb_clipping: The greatest distance with a learned encoding of its own.
        separate_pos_emb_per_head: Give each head its own `r`.
        pos_emb_dropout: In training, the dropout rate of the encoding.
        chunk_size, left_context: For streaming; see `SelfAttentionBase`.

    Example:
        >>> time, model = rf.Dim(5, name="time"), rf.Dim(8, name="model")
        >>> sizes = {"key_dim_total": model, "value_dim_total": model, "num_heads": 2}
        >>> attention = rf.RelPosSelfAttention(model, model, **sizes)
        >>> attention(rf.ones([time, model]), axis=time).dims_set == {time, model}
        True
    """


class RelPosCausalSelfAttention(_Relative, CausalSelfAttention):
    """`CausalSelfAttention` with the positions and the arguments of `RelPosSelfAttention`.

    Example:
        >>> time, model = rf.Dim(5, name="time"), rf.Dim(8, name="model")
        >>> sizes = {"key_dim_total": model, "value_dim_total": model, "num_heads": 2}
        >>> attention = rf.RelPosCausalSelfAttention(model, model, **sizes)
        >>> _, state = attention(rf.ones([time, model]), time)
        >>> y, state = attention(rf.ones([model]), rf.single_step_dim, state=state)
        >>> y.batch_shape, state.accum_axis.dimension
        ((8,), 6)
    """
