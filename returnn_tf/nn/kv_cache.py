"""The KV cache of self-attention in a beam search, for B sequences with K hypotheses and H heads.

The cache is never reordered. Each step writes the keys and values of its K hypotheses into K slots, and a hypothesis
remembers which slot of each step is its own. So pruning the beam moves only those numbers.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from returnn_tf import native_ops
from returnn_tf.native_ops.fallbacks.fused_step import own_frames
from returnn_tf.native_ops.step_values import Attention, Cache, Heads, SharedFrames
from returnn_tf.nn import kernels
from returnn_tf.nn.fused_step import FusedStep, row_width
from returnn_tf.tensor import Dim, Template, Tensor, current_run, ops

__all__ = ["KVCache", "cached_attention", "capacity_for", "own_frames", "shared_frames"]

# A cache is copied when it grows. These sizes leave at most a third of a large one unused.
_CAPACITIES = [factor << power for power in range(4, 29) for factor in (2, 3)]


class KVCache(NamedTuple):
    """`keys` and `values` are [B, capacity, K, H, size]. The capacity starts at 0."""

    keys: Tensor
    values: Tensor


def capacity_for(steps: int | tf.Tensor) -> tf.Tensor:
    """How many steps a cache that holds `steps` has room for."""
    capacities = tf.constant(_CAPACITIES)
    return tf.reduce_min(tf.where(capacities >= steps, capacities, _CAPACITIES[-1]))


def shared_frames(
    keys: Tensor, values: Tensor, batch_dim: Dim, head_dim: Dim | None, axis: Dim, size_dims: Sequence[Dim]
) -> SharedFrames:
    """Keys and values along `axis` that all hypotheses of a sequence see, laid out once before the loop."""
    raw_keys, raw_values = (
        ops.expand_to(x, [batch_dim, head_dim or Dim(1), axis, size_dim]).raw
        for x, size_dim in zip((keys, values), size_dims, strict=True)
    )
    return SharedFrames(raw_keys, raw_values, ops.expand_to(current_run().sizes(axis), [batch_dim]).raw)


def cached_attention(
    projected: Tensor,
    cache: KVCache,
    slots: tf.Tensor,
    *,
    capacity: int | tf.Tensor,
    capacity_dim: Dim,
    out_dims: Sequence[Dim],
    prompt: SharedFrames | None = None,
    frequencies: Sequence[float] | None = None,
    bias: tf.Tensor | None = None,
    fused: FusedStep | None = None,
) -> tuple[Tensor, KVCache]:
    """One step of scaled self-attention: each hypothesis attends to the prompt, its own steps so far, and this one.

    Args:
        projected: [B, K, ...]. For each head in turn: the queries of its group, its key and its value.
        cache: The keys and values of the earlier steps.
        slots: Those of each hypothesis: [B, K, steps]. In this step, the last, hypothesis k has slot k.
        capacity: That of the new cache.
        capacity_dim: Its dim.
        out_dims: The dims of the result after B and K. They hold each head's results for its group.
        prompt: The frames before the first step.
        frequencies: For rotary positions, that of each pair of features.
        bias: A further term of the energies: [B, K, H, group, frames].
        fused: The step to defer the work to, if any.

    Returns:
        The result, and the cache with this step in it. That is the old one's memory, if nothing else reads the old one.
    """
    run, rows = current_run(), (projected.dims[0], projected.dims[1])
    result = Template([*rows, *out_dims], projected.dtype)
    stored = [x.with_renamed({x.dims[1]: capacity_dim}) for x in cache]
    if run.site.is_scratch:
        y, *parts = (Tensor.of(like, tf.compat.v1.placeholder(like.dtype, like.shape)) for like in (result, *stored))
        return y, KVCache(*parts)
    (heads, key_size), value_size = cache.keys.raw.shape[3:], cache.values.raw.shape[4]
    group = row_width(result) // (heads * value_size)
    if run.target.ops == "rasr" and group == 1 and not (prompt or frequencies) and bias is None:
        raws = _by_single_op(projected, cache, slots, capacity)
        return Tensor(ops.unflatten(raws[0], result.dims), result.dims), KVCache(*map(Tensor.of, stored, raws[1:]))
    is_fused = fused is not None and projected.dtype == "float32"
    step = fused if fused and is_fused else FusedStep()
    attention = Attention(
        row_width(result),
        step.value_of(projected),
        Heads(heads, group, key_size, value_size),
        key_size**-0.5,
        prompt,
        Cache(cache.keys.raw, cache.values.raw, slots, tf.convert_to_tensor(capacity)),
        _constant(frequencies, projected.dtype) if frequencies else None,
        bias,
    )
    results: list[Tensor] = [step.defer(attention, result), *step.defer_cache(attention, stored, rows)]
    if not is_fused:
        with native_ops.twins_only(not kernels.may_fuse_search()):
            results = [x.with_raw(x.raw) for x in results]
    return results[0], KVCache(*results[1:])


def _by_single_op(
    projected: Tensor, cache: KVCache, slots: tf.Tensor, capacity: int | tf.Tensor
) -> Sequence[tf.Tensor]:
    """A graph for RASR holds no fused step, but needs a kernel here."""
    _, _, beam, heads, _ = cache.keys.raw.shape
    room = [[0, 0], [0, capacity - tf.shape(cache.keys.raw)[1]], *[[0, 0]] * 3]
    per_head = tf.reshape(projected.raw, [-1, beam, heads, row_width(projected) // heads])
    with native_ops.twins_only(not kernels.is_searching_on_cpu()):
        return native_ops.cached_attention(per_head, *(tf.pad(x.raw, room) for x in cache), slots)


def _constant(values: Sequence[float], dtype: str) -> tf.Tensor:
    """One for all layers."""
    key = "constant", tf.compat.v1.get_default_graph(), tuple(values), dtype
    return current_run().memo(key, lambda: tf.constant(values, dtype))
