"""Multi-head attention (Vaswani et al., 2017): over the sequence itself, over its past, or over an encoder."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import returnn_tf.frontend as rf
from returnn_tf.base import Settings
from returnn_tf.base.errors import UserError
from returnn_tf.frontend.backend import primitive
from returnn_tf.frontend.functions.arithmetic import promoted
from returnn_tf.frontend.modules.attention_state import CausalSelfAttentionState, KVCache, cache_of
from returnn_tf.frontend.modules.linear import Linear
from returnn_tf.frontend.modules.parts import as_dim, divided, given, require_dim, static_size
from returnn_tf.frontend.settings import current_settings
from returnn_tf.nn.attention import Chunks

__all__ = [
    "CausalSelfAttention",
    "CausalSelfAttentionState",
    "CrossAttention",
    "SelfAttention",
    "SelfAttentionBase",
    "dot_attention",
]

_NO_PAST = rf.Dim(0, name="no_past")


class Span(NamedTuple):
    """Where queries and keys stand. The keys start at position 0, and the queries after the frames of `past`."""

    query_dim: rf.Dim
    history_dim: rf.Dim
    key_axis: rf.Dim
    """The axis of the keys: `history_dim`, or a copy of it if that is the queries' axis too."""
    past: rf.Dim


def dot_attention(
    query: rf.Tensor,
    keys: rf.Tensor,
    values: rf.Tensor,
    *,
    key_dim: rf.Dim,
    axis: rf.Dim,
    att_dropout: float = 0.0,
    att_dropout_broadcast: bool | None = None,
    causal_query_spatial_dim: rf.Dim | None = None,
    scale: float | None = None,
) -> rf.Tensor:
    """The mean of `values` over `axis`, weighted by `softmax(scale * query . keys)`.

    Args:
        query: The queries. Further dims, such as heads, are paired with those of the keys, or broadcast.
        keys: The keys, along `axis`.
        values: The values, along `axis`.
        key_dim: The features of queries and keys.
        axis: The frames to attend to. Their padding gets no weight.
        att_dropout: In training, the dropout rate of the weights.
        att_dropout_broadcast: Let all queries, heads and sequences drop the same keys; by default before behaviour
            version 19.
        causal_query_spatial_dim: The frames of the queries, if none may see a later key.
        scale: By default `key_dim ** -0.5`.

    Example:
        >>> time, width = rf.Dim(2, name="time"), rf.Dim(4, name="width")
        >>> values = rf.convert_to_tensor(np.float32([1, 3]), dims=[time])
        >>> y = rf.dot_attention(rf.ones([width]), rf.ones([time, width]), values, key_dim=width, axis=time)
        >>> y.raw_tensor.tolist()
        2.0
    """
    dropout = att_dropout, _broadcasts_dropout(att_dropout_broadcast)
    return _attend(query, keys, values, key_dim, axis, dropout, scale=scale, causal_dim=causal_query_spatial_dim)


class _Heads(rf.Module):
    """How keys and values divide into heads, and how the heads' results are joined."""

    def __init__(
        self,
        proj_dim: rf.Dim | None,
        key_dim_total: rf.Dim,
        value_dim_total: rf.Dim,
        num_heads: int | rf.Dim,
        with_bias: bool,
        att_dropout: float,
        att_dropout_broadcast: bool | None,
    ) -> None:
        super().__init__()
        self.num_heads = as_dim(num_heads, "num_heads")
        self.key_dim_total, self.key_dim_per_head = key_dim_total, divided(key_dim_total, self.num_heads, "heads")
        self.value_dim_total = value_dim_total
        self.value_dim_per_head = divided(value_dim_total, self.num_heads, "heads")
        self.att_dropout, self.att_dropout_broadcast = att_dropout, _broadcasts_dropout(att_dropout_broadcast)
        self.out_dim = proj_dim or value_dim_total
        self.proj = None if proj_dim is None else Linear(value_dim_total, proj_dim, with_bias=with_bias)
        self._query_heads = [self.num_heads]

    def attention(self, q: rf.Tensor, k: rf.Tensor, v: rf.Tensor, *, kv_axis: rf.Dim) -> rf.Tensor:
        """The output for queries, keys and values that are split into heads."""
        return self._output(q, k, v, kv_axis)

    def _output(self, q: rf.Tensor, k: rf.Tensor, v: rf.Tensor, axis: rf.Dim, **options: Any) -> rf.Tensor:
        dropout = self.att_dropout, self.att_dropout_broadcast
        return self._joined(_attend(q, k, v, self.key_dim_per_head, axis, dropout, **options))

    def _joined(self, heads: rf.Tensor) -> rf.Tensor:
        joined, _ = rf.merge_dims(
            heads, dims=[*self._query_heads, self.value_dim_per_head], out_dim=self.value_dim_total
        )
        return joined if self.proj is None else self.proj(joined)


class SelfAttentionBase(_Heads):
    """Queries, keys and values from one input. The columns of `qkv` go head by head: its query, key and value.

    With `num_kv_heads`, neighbouring heads share a key and a value (grouped-query attention, Ainslie et al., 2023).
    The columns then go group by group: all its queries, its key and its value.

    Args:
        in_dim: The features of the input.
        proj_dim: The features of the output, after a last linear map. With None, the heads' results are joined.
        key_dim_total: The features of the keys of all heads together.
        value_dim_total: The features of the values of all heads together.
        num_heads: The number of heads.
        num_kv_heads: The number of heads of the keys and values; by default `num_heads`.
        with_bias: Give the linear maps a bias.
        att_dropout: In training, the dropout rate of the attention weights.
        att_dropout_broadcast: See `dot_attention`.
        chunk_size: For streaming: a frame sees no further than the end of its chunk of so many frames. The causal
            classes do not take it.
        left_context: With `chunk_size`, how many frames before its chunk a frame sees; by default all.

    Example:
        >>> time, model = rf.Dim(5, name="time"), rf.Dim(8, name="model")
        >>> sizes = {"key_dim_total": model, "value_dim_total": model, "num_heads": 2}
        >>> attention = rf.SelfAttentionBase(model, model, **sizes)
        >>> [x.batch_shape for x in attention.forward_qkv(rf.ones([time, model]))]
        [(5, 2, 4), (5, 2, 4), (5, 2, 4)]
    """

    _has_distances = False

    def __init__(
        self,
        in_dim: rf.Dim,
        proj_dim: rf.Dim | None,
        *,
        key_dim_total: rf.Dim,
        value_dim_total: rf.Dim,
        num_heads: int | rf.Dim,
        num_kv_heads: int | rf.Dim | None = None,
        with_bias: bool = True,
        att_dropout: float = 0.1,
        att_dropout_broadcast: bool | None = None,
        chunk_size: int | None = None,
        left_context: int | None = None,
    ) -> None:
        super().__init__(
            proj_dim, key_dim_total, value_dim_total, num_heads, with_bias, att_dropout, att_dropout_broadcast
        )
        if Chunks.of(chunk_size, left_context) and isinstance(self, CausalSelfAttention):
            hint = "The class without 'Causal' does, and with chunk_size=1 it is causal."
            raise UserError(f"{type(self).__name__} does not implement 'chunk_size'.", hint)
        self.in_dim, self.chunk_size, self.left_context = in_dim, chunk_size, left_context
        self.num_kv_heads = as_dim(num_kv_heads or self.num_heads, "num_kv_heads")
        self._queries_dim, self.qkv_dim_total = self.key_dim_per_head, 2 * key_dim_total + value_dim_total
        key_and_value = self.key_dim_per_head + self.value_dim_per_head
        if num_kv_heads is not None:
            group = divided(self.num_heads, self.num_kv_heads, "key-value heads")
            self._query_heads, self._queries_dim = [self.num_kv_heads, group], group * self.key_dim_per_head
            self.qkv_dim_total = key_dim_total + self.num_kv_heads * key_and_value
        self.qkv_dim_per_head = self._queries_dim + key_and_value
        self.qkv = Linear(in_dim, self.qkv_dim_total, with_bias=with_bias)

    def forward_qkv(self, source: rf.Tensor) -> tuple[rf.Tensor, rf.Tensor, rf.Tensor]:
        """The queries, keys and values, split into heads."""
        widths = [self._queries_dim, self.key_dim_per_head, self.value_dim_per_head]
        heads = rf.split_dims(
            self.qkv(source), axis=self.qkv_dim_total, dims=[self.num_kv_heads, self.qkv_dim_per_head]
        )
        q, k, v = rf.split(heads, axis=self.qkv_dim_per_head, out_dims=widths)
        if group := self._query_heads[1:]:
            q = rf.split_dims(q, axis=self._queries_dim, dims=[*group, self.key_dim_per_head])
        return q, k, v

    def _placed(self, x: rf.Tensor, axis: rf.Dim, past: rf.Dim) -> rf.Tensor:
        """Queries or keys with their positions worked in. Their frames follow those of `past`."""
        return x

    def _frequencies(self) -> list[float] | None:
        """Those by which `_placed` turns each pair of features, if it does."""
        return None

    def _with_distances(self, q: rf.Tensor, span: Span) -> tuple[rf.Tensor, rf.Tensor | None]:
        """For a single step: the query to multiply with the keys, and the energies of the distances, if they count."""
        return q, None

    def _position_options(self, span: Span) -> dict[str, Any]:
        """For a sequence: the options with which the primitive works the positions in."""
        return {}


class SelfAttention(SelfAttentionBase):
    """Self-attention in which each frame sees all frames of `axis` or, with `chunk_size`, those up to its chunk's end.

    It has the arguments of `SelfAttentionBase`.

    Example:
        >>> time, model = rf.Dim(5, name="time"), rf.Dim(8, name="model")
        >>> sizes = {"key_dim_total": model, "value_dim_total": model, "num_heads": 2}
        >>> attention = rf.SelfAttention(model, model, **sizes)
        >>> attention(rf.ones([time, model]), axis=time).dims_set == {time, model}
        True
    """

    def __call__(self, source: rf.Tensor, *, axis: rf.Dim) -> rf.Tensor:
        require_dim(self, source, axis)
        q, k, v = self.forward_qkv(source)
        k, v, key_axis = _on_own_axis(k, v, axis)
        positions = self._position_options(Span(axis, axis, key_axis, _NO_PAST))
        chunks = given(chunk_size=self.chunk_size, left_context=self.left_context)
        return self._output(q, k, v, key_axis, query_dim=axis, **positions, **chunks)


class CausalSelfAttention(SelfAttentionBase):
    """Self-attention in which each frame sees itself and those before it, also the ones in `state`.

    It has the arguments of `SelfAttentionBase`. A call gives the output and the new state. Its `axis` may be
    `single_step_dim`. However a sequence is cut into calls, the results are the same.

    Example:
        >>> time, model = rf.Dim(5, name="time"), rf.Dim(8, name="model")
        >>> sizes = {"key_dim_total": model, "value_dim_total": model, "num_heads": 2}
        >>> attention = rf.CausalSelfAttention(model, model, **sizes)
        >>> _, state = attention(rf.ones([time, model]), time)
        >>> y, state = attention(rf.ones([model]), rf.single_step_dim, state=state)
        >>> y.batch_shape, state.accum_axis.dimension
        ((8,), 6)
    """

    def default_initial_state(
        self, *, batch_dims: Sequence[rf.Dim], capacity: int | None = None
    ) -> CausalSelfAttentionState:
        """The state before the first frame, for sequences along `batch_dims`. `capacity` has no effect."""
        history = rf.Dim(0, name="history")
        keys, values = (
            rf.zeros([*batch_dims, self.num_kv_heads, history, width])
            for width in (self.key_dim_per_head, self.value_dim_per_head)
        )
        return CausalSelfAttentionState(k_accum=keys, v_accum=values, accum_axis=history)

    def __call__(
        self, source: rf.Tensor, axis: rf.Dim, *, state: rf.State | None = None
    ) -> tuple[rf.Tensor, CausalSelfAttentionState]:
        if axis != rf.single_step_dim:
            require_dim(self, source, axis)
        elif not state:
            raise UserError("a single step of attention needs a 'state'.", "Start with default_initial_state().")
        elif (cache := cache_of(state)) and (stepped := self._step_on_cache(source, cache)):
            return stepped
        past = state.accum_axis if state else _NO_PAST
        q, k, v = self.forward_qkv(source)
        if axis != rf.single_step_dim and past.size == 0:
            new_state = CausalSelfAttentionState(k_accum=self._placed(k, axis, past), v_accum=v, accum_axis=axis)
            k, v, key_axis = _on_own_axis(k, v, axis)
            positions = self._position_options(Span(axis, axis, key_axis, _NO_PAST))
            return self._output(q, k, v, key_axis, causal_dim=axis, **positions), new_state
        q, k = self._placed(q, axis, past), self._placed(k, axis, past)
        k, v, history = _after(state, k, v, axis)
        new_state = CausalSelfAttentionState(k_accum=k, v_accum=v, accum_axis=history)
        k, v, key_axis = _on_own_axis(k, v, axis) if history == axis else (k, v, history)
        span = Span(axis, history, key_axis, past)
        if axis == rf.single_step_dim:
            q, bias = self._with_distances(q, span)
            return self._output(q, k, v, key_axis, bias=bias), new_state
        return self._output(q, k, v, key_axis, causal_dim=axis, past=past, **self._position_options(span)), new_state

    def _step_on_cache(self, source: rf.Tensor, cache: KVCache) -> tuple[rf.Tensor, CausalSelfAttentionState] | None:
        """A step of a beam search. None with dropout, or unless each hypothesis has one frame that fits the cache."""
        rows, sizes = cache.row_dims, (self.key_dim_per_head, self.value_dim_per_head)
        if _drop_rate(self.att_dropout) or not cache.holds(self.num_kv_heads, *sizes, source.dtype):
            return None
        has_own_heads = getattr(self.forward_qkv, "__func__", None) is not SelfAttentionBase.forward_qkv
        if not (has_own_heads or self._has_distances):
            projected = self.qkv(source)
            if projected.dims_set != {*rows, self.qkv_dim_total} or projected.dtype != source.dtype:
                return None
            projected = projected.copy_transpose([*rows, self.qkv_dim_total])
            joined, cache = cache.attend(projected, new_dim=self.value_dim_total, frequencies=self._frequencies())
            return joined if self.proj is None else self.proj(joined), cache.as_state()
        q, k, v = self.forward_qkv(source)
        layouts = [[*self._query_heads, sizes[0]], *([self.num_kv_heads, size] for size in sizes)]
        if any(
            (x.dims_set, x.dtype) != ({*rows, *dims}, source.dtype) for x, dims in zip((q, k, v), layouts, strict=True)
        ):
            return None
        history = cache.next_history_dim
        q, bias = self._with_distances(q, Span(rf.single_step_dim, history, history, cache.history_dim))
        q = q.copy_transpose([*rows, *layouts[0]])
        heads, cache = cache.attend(q, key=k, value=v, bias=bias, frequencies=self._frequencies())
        return self._joined(heads), cache.as_state()


class CrossAttention(_Heads):
    """Queries attend to an encoder, whose keys and values `transform_encoder` computes once.

    Args:
        encoder_dim: The features of the encoder.
        query_in_dim: The features of the input that the queries are made from.
        proj_dim: The features of the output, after a last linear map. With None, the heads' results are joined.
        key_dim_total: The features of the keys of all heads together.
        value_dim_total: The features of the values of all heads together.
        num_heads: The number of heads.
        with_bias: Give the linear maps a bias.
        att_dropout: In training, the dropout rate of the attention weights.
        att_dropout_broadcast: See `dot_attention`.

    Example:
        >>> time, model = rf.Dim(5, name="time"), rf.Dim(8, name="model")
        >>> attention = rf.CrossAttention(model, model, model, key_dim_total=model, value_dim_total=model, num_heads=2)
        >>> encoder = attention.transform_encoder(rf.ones([time, model]), axis=time)
        >>> attention(rf.ones([model]), encoder).batch_shape
        (8,)
    """

    def __init__(
        self,
        encoder_dim: rf.Dim,
        query_in_dim: rf.Dim,
        proj_dim: rf.Dim | None,
        *,
        key_dim_total: rf.Dim,
        value_dim_total: rf.Dim,
        num_heads: int | rf.Dim,
        with_bias: bool = True,
        att_dropout: float = 0.1,
        att_dropout_broadcast: bool | None = None,
    ) -> None:
        super().__init__(
            proj_dim, key_dim_total, value_dim_total, num_heads, with_bias, att_dropout, att_dropout_broadcast
        )
        self.encoder_dim, self.query_in_dim = encoder_dim, query_in_dim
        self.kv_dim_total = key_dim_total + value_dim_total
        self.kv_dim_per_head = self.key_dim_per_head + self.value_dim_per_head
        self.q = Linear(query_in_dim, key_dim_total, with_bias=with_bias)
        self.kv = Linear(encoder_dim, self.kv_dim_total, with_bias=with_bias)
        # The two matrices start with the variance that they would have as parts of one.
        self.q.weight.initial, self.kv.weight.initial = rf.init.Glorot(scale=0.5), rf.init.Glorot(scale=0.75)

    def forward_query(self, source: rf.Tensor) -> rf.Tensor:
        """The queries, split into heads."""
        return rf.split_dims(self.q(source), axis=self.key_dim_total, dims=[self.num_heads, self.key_dim_per_head])

    def forward_kv(self, source: rf.Tensor) -> Sequence[rf.Tensor]:
        """The keys and the values, split into heads."""
        heads = rf.split_dims(self.kv(source), axis=self.kv_dim_total, dims=[self.num_heads, self.kv_dim_per_head])
        return rf.split(heads, axis=self.kv_dim_per_head, out_dims=[self.key_dim_per_head, self.value_dim_per_head])

    def transform_encoder(self, encoder: rf.Tensor, *, axis: rf.Dim) -> rf.State:
        """The keys and values of the frames of `encoder` along `axis`, as a call takes them."""
        require_dim(self, encoder, axis)
        keys, values = self.forward_kv(encoder)
        return rf.State(k=keys, v=values, kv_axis=axis)

    def __call__(self, q: rf.Tensor, encoder: rf.State) -> rf.Tensor:
        k, v, axis = encoder["k"], encoder["v"], encoder["kv_axis"]
        if axis in q.dims:
            k, v, axis = _on_own_axis(k, v, axis)
        return self.attention(self.forward_query(q), k, v, kv_axis=axis)


def _attend(
    query: rf.Tensor,
    keys: rf.Tensor,
    values: rf.Tensor,
    key_dim: rf.Dim,
    axis: rf.Dim,
    dropout: tuple[float, bool],
    *,
    scale: float | None = None,
    bias: rf.Tensor | None = None,
    causal_dim: rf.Dim | None = None,
    past: rf.Dim = _NO_PAST,
    **positions: Any,
) -> rf.Tensor:
    """The primitive of attention. `dropout` is the rate, and whether all queries share one mask.

    `positions` are the options of the layer `scaled_dot_attention` for chunks, and for relative and rotary positions.
    """
    for x, dim in [(query, key_dim), (keys, key_dim), (keys, axis), (values, axis)]:
        x.find_dim(dim)
    if axis in query.dims:
        keys, values, axis = _on_own_axis(keys, values, axis)
    query, keys, values = promoted(query, keys, values, at_least="float16")
    causal_dim = None if causal_dim == rf.single_step_dim else causal_dim
    y = primitive(
        "scaled_dot_attention",
        query,
        keys=keys,
        values=values,
        key_dim=key_dim,
        axis=axis,
        scale=static_size(key_dim, "key_dim") ** -0.5 if scale is None else scale,
        bias=bias,
        causal_dim=causal_dim,
        past=past.get_size_tensor() if causal_dim and past.size != 0 else None,
        drop_rate=_drop_rate(dropout[0]),
        shared_drops=dropout[1],
        **positions,
    )
    y.feature_dim = values.marked_feature_dim if values.marked_feature_dim in y.dims else None
    return y


def _drop_rate(rate: float) -> float:
    """`rate` where `rf.dropout` is active, and otherwise 0."""
    if not 0 <= rate < 1:
        raise UserError(f"a dropout rate is at least 0 and below 1, not {rate}.")
    return rate if rf.get_run_ctx().is_train_flag_enabled(func=rf.dropout) else 0.0


def _broadcasts_dropout(option: bool | None) -> bool:
    """Whether all queries, heads and sequences drop the same keys."""
    settings = current_settings()
    for_all = settings.rf_dropout_broadcast if settings.is_set(Settings.rf_dropout_broadcast) else None
    choices = option, settings.rf_att_dropout_broadcast, for_all
    return next((choice for choice in choices if choice is not None), rf.behavior_version() < 19)


def _on_own_axis(keys: rf.Tensor, values: rf.Tensor, axis: rf.Dim) -> tuple[rf.Tensor, rf.Tensor, rf.Dim]:
    """Energies have an axis for the queries and one for the keys, so these need different dims."""
    keys, copy = rf.replace_dim(keys, in_dim=axis)
    return keys, rf.replace_dim(values, in_dim=axis, out_dim=copy)[0], copy


def _after(state: rf.State | None, k: rf.Tensor, v: rf.Tensor, axis: rf.Dim) -> tuple[rf.Tensor, rf.Tensor, rf.Dim]:
    """The keys and values of `state`, each sequence's followed directly by its new ones, and their dim."""
    if not state or (state.accum_axis.dimension == 0 and axis != rf.single_step_dim):
        return k, v, axis
    past = state.accum_axis
    if axis == rf.single_step_dim:
        # A sum is the same dim for all layers that have the same past, so they share its masks and encodings.
        k, history = rf.cum_concat_step(k, prev_accum=state.k_accum, axis=past, out_spatial_dim=past + 1)
        v, _ = rf.cum_concat_step(v, prev_accum=state.v_accum, axis=past, out_spatial_dim=history)
    else:
        k, history = rf.concat((state.k_accum, past), (k, axis), handle_dynamic_dims=True)
        v, _ = rf.concat((state.v_accum, past), (v, axis), handle_dynamic_dims=True, out_dim=history)
    return k, v, history
