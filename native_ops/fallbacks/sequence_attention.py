"""Attention over whole sequences in stock ops. It stores the weights of all pairs of a query and a key."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

Einsum = Callable[[str, tf.Tensor, tf.Tensor], tf.Tensor]


class Inputs(NamedTuple):
    """Those of the native op, in its order, with None for what is left out. `seed` is two random int32."""

    query: tf.Tensor
    keys: tf.Tensor
    values: tf.Tensor
    distance_keys: tf.Tensor | None
    content_bias: tf.Tensor | None
    distance_bias: tf.Tensor | None
    frequencies: tf.Tensor | None
    query_lengths: tf.Tensor | None
    key_lengths: tf.Tensor | None
    past: tf.Tensor | None
    zero_distance: int | tf.Tensor
    seed: tf.Tensor | None
    scale: float | tf.Tensor
    drop_rate: float | tf.Tensor


def attention(
    x: Inputs,
    causal: bool,
    shared_drops: bool,
    chunk_size: int = 0,
    left_context: int = -1,
    einsum: Einsum = tf.einsum,
) -> tf.Tensor:
    batch, num_queries, heads, _ = _shape(x.query)
    _, num_keys, kv_heads, value_size = _shape(x.values)
    query_positions, key_positions = tf.range(num_queries)[None], tf.range(num_keys)[None]
    is_query = None if x.query_lengths is None else query_positions < x.query_lengths[:, None]
    is_key = None if x.key_lengths is None else key_positions < x.key_lengths[:, None]
    if x.past is not None:
        query_positions += x.past[:, None]
    query, keys, values = _masked(x.query, is_query), _masked(x.keys, is_key), _masked(x.values, is_key)
    if x.frequencies is not None:
        query, keys = _rotated(query, query_positions, x.frequencies), _rotated(keys, key_positions, x.frequencies)

    def scaled(bias: tf.Tensor | None) -> tf.Tensor:
        return (query if bias is None else query + bias) * x.scale

    # The heads that share a key get an axis of their own: [B, G, H / G, T, S].
    grouped = [batch, kv_heads, heads // kv_heads, num_queries, num_keys]
    by_group = tf.reshape(scaled(x.content_bias), [batch, num_queries, *grouped[1:3], _shape(query)[3]])
    energy = einsum("btghd,bsgd->bghts", by_group, keys)
    if x.distance_keys is not None:
        energy += tf.reshape(_distance_energy(scaled(x.distance_bias), x, num_keys, einsum), grouped)
    visible = None if is_key is None else is_key[:, None]
    if causal:
        is_earlier = key_positions[:, None] <= query_positions[:, :, None]
        visible = is_earlier if visible is None else visible & is_earlier
    if chunk_size:
        starts = (query_positions // chunk_size * chunk_size)[:, :, None]
        is_near = key_positions[:, None] < starts + chunk_size
        if left_context >= 0:
            last_keys = num_keys - 1 if x.key_lengths is None else x.key_lengths[:, None, None] - 1
            is_near &= key_positions[:, None] >= tf.minimum(starts - left_context, last_keys)
        visible = is_near if visible is None else visible & is_near
    if visible is not None:
        energy = tf.where(visible[:, None, None], energy, energy.dtype.min)
    weights = tf.nn.softmax(energy)
    if x.seed is not None:
        weights = tf.where(_is_kept(x, grouped, shared_drops), weights, tf.zeros([], weights.dtype))
        values /= tf.cast(1 - x.drop_rate, values.dtype)
    y = tf.reshape(einsum("bghts,bsgv->btghv", weights, values), [batch, num_queries, heads, value_size])
    return _masked(y, is_query)


def _shape(x: tf.Tensor) -> list[int | tf.Tensor]:
    sizes = tf.unstack(tf.shape(x), x.shape.rank)
    return [dynamic if static is None else static for static, dynamic in zip(x.shape, sizes, strict=True)]


def _masked(x: tf.Tensor, is_real: tf.Tensor | None) -> tf.Tensor:
    return x if is_real is None else tf.where(is_real[:, :, None, None], x, tf.zeros([], x.dtype))


def _rotated(x: tf.Tensor, positions: tf.Tensor, frequencies: tf.Tensor) -> tf.Tensor:
    precise = tf.float64 if x.dtype == tf.float64 else tf.float32
    angles = tf.cast(positions, precise)[:, :, None, None] * tf.cast(frequencies, precise)
    cos, sin = tf.cast(tf.cos(angles), x.dtype), tf.cast(tf.sin(angles), x.dtype)
    shape = _shape(x)
    even, odd = tf.unstack(tf.reshape(x, [*shape[:3], shape[3] // 2, 2]), axis=-1)
    return tf.reshape(tf.stack([even * cos - odd * sin, odd * cos + even * sin], -1), shape)


def _distance_energy(query: tf.Tensor, x: Inputs, num_keys: int | tf.Tensor, einsum: Einsum) -> tf.Tensor:
    """[B, H, T, S], from a product with each distance in -T..S - 1."""
    assert x.distance_keys is not None
    batch, num_queries, heads, _ = _shape(query)
    # A batch of empty sequences has no distance, and nothing reads the row that this adds.
    table = tf.pad(x.distance_keys, [[0, 0], [0, 1], [0, 0], [0, 0]])
    rows = tf.range(-num_queries, num_keys) + x.zero_distance
    table = tf.gather(table, tf.maximum(tf.minimum(rows, _shape(x.distance_keys)[1] - 1), 0), axis=1)
    single = [axis for axis in (0, 2) if table.shape[axis] == 1]
    letters = "".join(letter for axis, letter in enumerate("brhd") if axis not in single)
    by_distance = einsum(f"bthd,{letters}->bhtr", query, tf.squeeze(table, single) if single else table)
    # Each query needs its row one further to the right than the one before. Reading rows that are 1 shorter does that.
    width = num_queries + num_keys
    flat = tf.reshape(by_distance, [batch, heads, num_queries * width])[:, :, num_queries:]
    return tf.reshape(flat, [batch, heads, num_queries, tf.maximum(width - 1, num_keys)])[..., :num_keys]


def _is_kept(x: Inputs, shape: list[int | tf.Tensor], shared: bool) -> tf.Tensor:
    """The mask of the class `Dropout` in kernels/cpu/attention.cc, for weights of `shape` [B, G, H / G, T, S]."""

    def numbers(count: int | tf.Tensor) -> tf.Tensor:
        return tf.bitcast(tf.range(count), tf.uint32)

    for_queries, for_keys = (tf.bitcast(word, tf.uint32) for word in tf.unstack(x.seed, 2))
    one = tf.constant(1, tf.uint32)
    codes = tf.bitwise.bitwise_or(_mixed(for_keys + numbers(shape[4])), one)
    if not shared:
        heads = tf.reshape(_mixed(for_queries + numbers(shape[0] * shape[1] * shape[2])), [*shape[:3], 1])
        codes *= tf.bitwise.bitwise_or(_mixed(heads + numbers(shape[3])), one)[..., None]
    return codes >= tf.cast(tf.cast(x.drop_rate, tf.float32) * 2.0**32, tf.uint32)


def _mixed(x: tf.Tensor) -> tf.Tensor:
    """The finaliser of MurmurHash3."""

    def folded(x: tf.Tensor, bits: int) -> tf.Tensor:
        return tf.bitwise.bitwise_xor(x, tf.bitwise.right_shift(x, tf.constant(bits, tf.uint32)))

    return folded(folded(folded(x, 16) * 0x85EBCA6B, 13) * 0xC2B2AE35, 16)
