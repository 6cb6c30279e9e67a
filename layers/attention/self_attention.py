"""Multi-head self-attention."""

from __future__ import annotations

from typing import Any, Literal

import tensorflow as tf

from returnn_tf import nn
from returnn_tf.base.errors import UserError
from returnn_tf.layers.attention.kept_state import CacheLengths, extend_kv_cache
from returnn_tf.layers.attention.positional_encoding import distance_table
from returnn_tf.layers.basic.linear import apply_weights
from returnn_tf.layers.rec.windows import remember
from returnn_tf.network import LayerContext, layer
from returnn_tf.network.initializers import InitSpec
from returnn_tf.nn.attention import Chunks, Distances, Dropout
from returnn_tf.nn.kernels import is_searching_on_cpu
from returnn_tf.nn.kv_cache import KVCache, capacity_for
from returnn_tf.tensor import Dim, Template, Tensor, batch_dim, ops

_KEPT = "keep_over_epoch", "keep_over_epoch_no_init"


@layer("self_attention", stateful=True)
def self_attention(
    ctx: LayerContext,
    x: Tensor,
    *,
    num_heads: int,
    total_key_dim: int,
    key_shift: Tensor | None = None,
    attention_left_only: bool = False,
    chunk_size: int | None = None,
    left_context: int | None = None,
    attention_dropout: float = 0.0,
    forward_weights_init: InitSpec = "glorot_uniform",
    initial_state: Literal["keep_over_epoch", "keep_over_epoch_no_init"] | None = None,
    state_var_lengths: CacheLengths = None,
) -> Tensor:
    """Scaled dot-product attention of each frame to all, without an output projection (Vaswani et al., 2017).

    With `chunk_size`, a frame sees its own chunk of so many frames, and the `left_context` frames before that chunk or
    by default all (docs/guide/streaming.md).

    In a loop it needs `attention_left_only`, and keeps the keys and values of the steps so far. With an
    `initial_state` it keeps them from batch to batch, and `state_var_lengths` counts real ones (docs/guide/rasr.md).
    """
    out_dim, time_dim = ctx.out_dim(), ctx.sequence_dim(x)
    chunks = Chunks.of(chunk_size, left_context)
    if chunks and (time_dim in (None, ctx.step_dim) or initial_state):
        raise UserError("'chunk_size' is not implemented along the steps of a loop, or with an 'initial_state'.")
    if time_dim:
        x = ops.ensure_dims(x, time_dim)
        x = ops.masked(x, 0, [time_dim]) if ctx.run.mask_padding else x
    elif not attention_left_only:
        raise UserError("in a loop, self-attention can only look back.", "Set 'attention_left_only'.")
    weights, heads, sizes = _projection(ctx, x, num_heads, total_key_dim, forward_weights_init)
    is_beam = x.dims_without(x.feature_dim) == [batch_dim, x.beam_dim]
    if is_searching_on_cpu() and is_beam and not (time_dim or initial_state or ctx.step_index().dims):
        return _attend_in_search(ctx, x, weights, heads, sizes, key_shift)
    per_head = sizes[0] + sizes[1] + sizes[2]
    joined = ops.split_dim(apply_weights(ctx, x, weights, heads * per_head, None), heads * per_head, [heads, per_head])
    if time_dim and not initial_state:
        y = _attend_over_time(ctx, joined, sizes, time_dim, key_shift, attention_left_only, chunks, attention_dropout)
        return ops.merge_dims(y, y.dims[-2:], out_dim).with_feature_dim(out_dim)
    query, key, value = _heads(joined, sizes, time_dim)
    if initial_state:
        if initial_state not in _KEPT or key_shift or not attention_left_only:
            raise UserError(
                f"'initial_state' is one of {_KEPT}, needs 'attention_left_only', and excludes 'key_shift'."
            )
        key, value, visible = extend_kv_cache(ctx, key, value, initial_state == _KEPT[0], state_var_lengths)
        y = _per_head(ctx, query, key, value, key.dims[-2], attention_dropout, visible=visible)
    else:
        y = _attend_in_step(ctx, query, key, value, key_shift, attention_dropout)
    return ops.merge_dims(y, y.dims[-2:], out_dim).with_feature_dim(out_dim)


def _attend_over_time(
    ctx: LayerContext,
    joined: Tensor,
    sizes: list[Dim],
    time_dim: Dim,
    shift: Tensor | None,
    causal: bool,
    chunks: Chunks | None,
    rate: float,
) -> Tensor:
    """The result of each head: [..., heads, size]."""
    raws = tf.split(joined.raw, [size.size for size in sizes], -1)
    query, key, value = (Tensor(raw, [*joined.dims[:-1], size]) for raw, size in zip(raws, sizes, strict=True))
    keys_dim, key_size = ctx.new_dim("keys", time_dim.size), sizes[0]
    key, value = (ops.alias_dim(each, time_dim, keys_dim) for each in (key, value))
    options: dict[str, Any] = {"scale": (key_size.size or 1) ** -0.5, "query_dim": time_dim}
    options |= {"causal": causal, "chunks": chunks}
    if shift:
        shift = _as_key_shift(shift, [time_dim, keys_dim, key_size])
        if table := distance_table(ctx, ctx.node.options["key_shift"]):
            distances, size = table.dims
            options["distances"] = Distances(table.renamed({size: key_size}), distances, (distances.size or 0) // 2)
        else:
            options["bias"] = ops.dot(query.with_raw(query.raw * options["scale"]), shift, [key_size])
    # Without `mask_padding`, causal queries in the padding see padded keys, and a convolution may read what they give.
    options["use_mask"] = ctx.run.mask_padding or not causal
    y = nn.attention(query, key, value, key_dim=key_size, axis=keys_dim, dropout=_dropout(ctx, rate), **options)
    return y.with_last(joined.dims[-2], sizes[2])


def _attend_in_step(
    ctx: LayerContext, query: Tensor, key: Tensor, value: Tensor, shift: Tensor | None, rate: float
) -> Tensor:
    key_size, value_size = query.dims[-1], value.dims[-1]
    key, keys_dim = remember(ctx, "keys", key, [key_size])
    value, _ = remember(ctx, "values", value, [value_size])
    bias = ops.dot(query, _as_key_shift(shift, [keys_dim, key_size]), [key_size]) if shift else None
    return _per_head(ctx, query, key, value, keys_dim, rate, bias=bias, visible=_visible_steps(ctx, keys_dim))


def _as_key_shift(shift: Tensor, dims: list[Dim]) -> Tensor:
    if len(shift.dims) != len(dims) or shift.dims[-1].size != dims[-1].size:
        raise UserError(f"'key_shift' is {shift}, not a relative positional encoding of size {dims[-1].size}.")
    return Tensor(shift.raw, dims)


def _dropout(ctx: LayerContext, rate: float) -> Dropout | None:
    return Dropout(rate, ctx.random_seed()) if rate and ctx.run.train else None


def _per_head(
    ctx: LayerContext, query: Tensor, key: Tensor, value: Tensor, keys_dim: Dim, rate: float, **options: Any
) -> Tensor:
    """`nn.attention` for a `value` [..., heads, keys, size]."""
    dropout = _dropout(ctx, rate)
    y = nn.attention(query, key, value, key_dim=key.dims[-1], axis=keys_dim, use_mask=False, dropout=dropout, **options)
    return y.with_last(value.dims[-3], value.dims[-1])


def _attend_in_search(
    ctx: LayerContext, x: Tensor, weights: tf.Tensor, heads: Dim, sizes: list[Dim], shift: Tensor | None
) -> Tensor:
    """The KV cache has no beam dim, so the loop does not reorder it, but only the slots of each hypothesis."""
    count, fused, columns = ctx.require_step().count, ctx.fused_step, Dim(weights.shape[1], name="projected")
    projected = (fused and fused.linear(x, weights, columns, None)) or apply_weights(ctx, x, weights, columns, None)
    beam_dim, key_size = projected.dims[1], sizes[0]
    slots, steps_dim = remember(ctx, "slots", ops.ensure_dims(ops.positions(beam_dim), batch_dim), [])
    outer = [batch_dim, ctx.new_dim("capacity"), ctx.new_dim("slot", beam_dim.size), heads]
    cache = KVCache(
        *(
            ctx.state(name, Template([*outer, size], "float32"))
            for name, size in [("keys", key_size), ("values", sizes[2])]
        )
    )
    bias = None
    if shift:
        query = tf.reshape(projected.raw, [-1, beam_dim.size, heads.size, weights.shape[1] // heads.size])
        query = query[..., None, : key_size.size] * (key_size.size or 1) ** -0.5
        bias = tf.einsum("bkhgd,td->bkhgt", query, _as_key_shift(shift, [steps_dim, key_size]).raw)
    y, cache = nn.cached_attention(
        projected,
        cache,
        slots.raw,
        capacity=ctx.run.memo(("capacity", count.ref()), lambda: capacity_for(count + 1)),
        capacity_dim=outer[1],
        out_dims=[ctx.out_dim()],
        bias=bias,
        fused=fused,
    )
    for name, stored in cache._asdict().items():
        ctx.set_state(name, stored)
    return y


def _projection(
    ctx: LayerContext, x: Tensor, num_heads: int, total_key_dim: int, init: InitSpec
) -> tuple[tf.Tensor, Dim, list[Dim]]:
    """The weights that give each head's query, key and value side by side; the heads; and the sizes of those three."""
    total_value_dim = ctx.out_dim().size or 0
    if total_key_dim % num_heads or total_value_dim % num_heads:
        raise UserError(f"{num_heads} heads do not divide both 'total_key_dim' and 'n_out'.")
    key_size = ctx.new_dim("key", total_key_dim // num_heads)
    sizes = [key_size, key_size, ctx.new_dim("value", total_value_dim // num_heads)]
    heads, per_head = ctx.new_dim("heads", num_heads), key_size + key_size + sizes[2]
    return ctx.param("QKV", [x.sparse_dim or x.require_feature_dim(), heads * per_head], init), heads, sizes


def _heads(joined: Tensor, sizes: list[Dim], time_dim: Dim | None) -> list[Tensor]:
    """The scaled query, the key and the value, each [..., heads, time, size]."""
    joined = joined.with_last(joined.dims[-2], *filter(None, [time_dim]), joined.dims[-1])
    query, key, value = tf.split(joined.raw, [size.size for size in sizes], -1)
    raws = query * query.shape[-1] ** -0.5, key, value
    return [Tensor(raw, [*joined.dims[:-1], size]) for raw, size in zip(raws, sizes, strict=True)]


def _visible_steps(ctx: LayerContext, keys_dim: Dim) -> Tensor | None:
    """All steps so far, unless a mask has held hypotheses back."""
    index, count = ctx.step_index(), ctx.require_step().count
    if not index.dims:
        return None
    return ops.elementwise(tf.less_equal, index.with_raw(count - index.raw), Tensor(tf.range(count + 1), [keys_dim]))
