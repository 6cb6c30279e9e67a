"""Self-attention on the KV cache of a beam search, as rf needs it."""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf

from returnn_tf import nn
from returnn_tf.base.errors import UserError
from returnn_tf.network import LayerContext, layer
from returnn_tf.nn import kv_cache
from returnn_tf.tensor import Dim, Tensor, ops


@layer("cached_attention")
def cached_attention(
    ctx: LayerContext,
    x: Tensor,
    *,
    keys: Tensor,
    values: Tensor,
    slots: Tensor,
    capacity_dim: Dim,
    history_dim: Dim,
    key: Tensor | None = None,
    value: Tensor | None = None,
    new_dim: Dim | None = None,
    frequencies: Sequence[float] | None = None,
    bias: Tensor | None = None,
    prompt_keys: Tensor | None = None,
    prompt_values: Tensor | None = None,
    prompt_dim: Dim | None = None,
) -> Tensor:
    """One step of scaled self-attention in a beam search, for the queries `x` [batch, beam, heads, (group,) size].

    `keys` and `values` [batch, capacity, slots, heads, size] are the KV cache, and `slots` [batch, beam, steps] says
    which of a step's entries belongs to a hypothesis. The parts of those names hold this step's `key` and `value` too,
    along `capacity_dim` and `history_dim`. With `new_dim`, `x` is [batch, beam, features] and has each head's queries,
    key and value in turn, and the results of all heads lie along `new_dim`.

    Before the steps come `prompt_keys` and `prompt_values` along `prompt_dim`, which have no beam. `frequencies` are
    those of rotary positions. `bias` has the dims of the queries, with all frames in place of the size.
    """
    if len(keys.dims) != 5 or len(values.dims) != 5 or slots.dims[:-1] != x.dims[:2] or len(x.dims) not in (3, 4, 5):
        raise UserError(f"the query {x} does not fit the KV cache {keys} and {values} with the slots {slots}.")
    size_dims, prompt = [keys.dims[4], values.dims[4]], None
    if key and value and not new_dim and len(x.dims) > 3:
        projected, out_dims = _side_by_side(x, key, value, size_dims), [*x.dims[2:-1], size_dims[1]]
    elif new_dim and not (key or value or bias):
        projected, out_dims = x, [new_dim]
    else:
        raise UserError("give either 'key' and 'value' for queries that have heads, or 'new_dim' without a 'bias'.")
    if prompt_keys or prompt_values or prompt_dim:
        if not (prompt_keys and prompt_values and prompt_dim):
            raise UserError("'prompt_keys', 'prompt_values' and 'prompt_dim' go together.")
        prompt = kv_cache.shared_frames(prompt_keys, prompt_values, x.dims[0], keys.dims[3], prompt_dim, size_dims)
    new_slots = ctx.run.memo(("next slots", slots), lambda: _with_own_slots(slots))
    if not ctx.run.is_bound(capacity_dim):
        capacity = kv_cache.capacity_for(tf.shape(new_slots)[2])
        ctx.run.bind(capacity_dim, Tensor(capacity), capacity)
    y, cache = nn.cached_attention(
        projected,
        kv_cache.KVCache(keys, values),
        new_slots,
        capacity=ctx.run.width(capacity_dim),
        capacity_dim=capacity_dim,
        out_dims=out_dims,
        prompt=prompt,
        frequencies=frequencies,
        bias=bias and _for_each_query(bias, x),
        fused=ctx.fused_step,
    )
    for name, stored in cache._asdict().items():
        ctx.provide(name, stored)
    ctx.provide("slots", Tensor(new_slots, [*x.dims[:2], history_dim]))
    return y


def _side_by_side(query: Tensor, key: Tensor, value: Tensor, size_dims: Sequence[Dim]) -> Tensor:
    """[batch, beam, heads, the sizes of the group's queries, the key and the value added up]"""
    heads = query.dims[:3]
    parts = [(query, query.dims[3:]), (key, size_dims[:1]), (value, size_dims[1:])]
    raws = [ops.flatten(x, [*([dim] for dim in heads), dims]) for x, dims in parts]
    return Tensor(tf.concat(raws, -1), [*heads, Dim(sum(raw.shape[-1] for raw in raws), name="projected")])


def _with_own_slots(slots: Tensor) -> tf.Tensor:
    own = ops.expand_to(ops.positions(slots.dims[1]), slots.dims[:2])
    return tf.concat([slots.raw, own.raw[..., None]], -1)


def _for_each_query(bias: Tensor, query: Tensor) -> tf.Tensor:
    """[batch, beam, heads, group, frames]"""
    if len(frames := bias.dims_without(*query.dims[:-1])) != 1:
        raise UserError(f"'bias' is {bias}, but needs one dim besides those of the queries {query}.")
    group = query.dims[3:-1] or [Dim(1)]
    return ops.expand_to(bias, [*query.dims[:3], *group, *frames]).raw


@layer("read_kv_cache")
def read_kv_cache(ctx: LayerContext, x: Tensor, *, slots: Tensor) -> Tensor:
    """Each hypothesis's own keys or values [batch, beam, heads, steps, size], from those of `cached_attention`."""
    if len(x.dims) != 5 or len(slots.dims) != 3:
        raise UserError(f"{x} and {slots} are not a KV cache and its slots.")
    frames = Tensor(kv_cache.own_frames(x.raw, slots.raw), [*slots.dims, *x.dims[3:]])
    return frames.with_last(slots.dims[-1], x.dims[-1])
