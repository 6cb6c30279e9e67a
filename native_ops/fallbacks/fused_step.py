"""The values of a decoder's step in stock ops."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import tensorflow as tf

from returnn_tf.native_ops import step_values
from returnn_tf.native_ops.fallbacks.packed_matrix import ACTIVATIONS
from returnn_tf.native_ops.step_values import Attention, Cache, Value

_NEVER = -1e30  # an energy that gives no weight


def fused_step(
    values: Sequence[Value], wanted: Sequence[Value], given: Mapping[Value, tf.Tensor], is_active: tf.Tensor
) -> list[tf.Tensor]:
    active, beam = tf.not_equal(is_active, 0)[..., None], is_active.shape[1]
    found = {value: tf.reshape(rows, [-1, beam, value.width]) for value, rows in given.items()}
    caches: dict[Value, Sequence[tf.Tensor]] = {}
    for value in values:
        if value in given:
            continue
        if isinstance(value, Attention):
            found[value], *caches[value] = _attention(value, found[value.x], active)
        elif isinstance(value, step_values.NewCache):
            found[value] = caches[value.attention][value.part]
        else:
            found[value] = _rows(value, found)
    return [
        found[value] if isinstance(value, step_values.NewCache) else _or_zeros(active, found[value]) for value in wanted
    ]


def _or_zeros(condition: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    return tf.where(condition, x, tf.zeros((), x.dtype))


def _rows(value: Value, found: Mapping[Value, tf.Tensor]) -> tf.Tensor:
    if isinstance(value, step_values.Vector):
        return value.tensor
    x = found[value.operands[0]]
    if isinstance(value, step_values.Columns):
        return x[..., value.start : value.start + value.width]
    if isinstance(value, step_values.Activation):
        return ACTIVATIONS[value.name](x)
    if isinstance(value, step_values.Combination):
        return x + found[value.other] if value.kind == "add" else x * found[value.other]
    if isinstance(value, step_values.Product):
        y = value.matrix.multiply(x, value.bias, activation=value.activation, gating=value.gating)
        return y + found[value.residual] if value.residual else y
    assert isinstance(value, step_values.Norm)
    if not value.rms:
        x -= tf.reduce_mean(x, -1, keepdims=True)
    y = x * tf.math.rsqrt(tf.reduce_mean(tf.square(x), -1, keepdims=True) + value.epsilon) * value.scale
    return y if value.bias is None else y + value.bias


def _attention(value: Attention, x: tf.Tensor, active: tf.Tensor) -> list[tf.Tensor]:
    """The result and, with a cache, its new keys and values."""
    (heads, group, key_size, value_size), shared, cache, bias = value.heads, value.shared, value.cache, value.bias
    beam = x.shape[1]
    x = tf.reshape(x, [-1, beam, heads, x.shape[2] // heads])
    query, key_and_value = x[..., : group * key_size], x[..., group * key_size :]
    query, key = tf.reshape(query, [-1, beam, heads, group, key_size]), key_and_value[..., None, :key_size]
    before = shared.lengths if shared else tf.zeros(tf.shape(x)[:1], tf.int32)
    steps = tf.shape(cache.slots)[2] if cache else 0
    if value.frequencies is not None:
        angles = tf.cast(before + steps - 1, x.dtype)[:, None, None, None, None] * value.frequencies
        query, key = _rotated(query, angles), _rotated(key, angles) if cache else key

    energies, frames, stored = [], [], []
    if shared:
        width = tf.shape(shared.keys)[2]
        is_real = tf.range(width) < before[:, None]
        energy = tf.einsum("bkhgd,bhtd->bkhgt", query, shared.keys) * value.scale
        energy = energy if bias is None else energy + bias[..., :width]
        energies.append(tf.where(is_real[:, None, None, None], energy, tf.cast(_NEVER, x.dtype)))
        frames.append(("bhtv", _or_zeros(is_real[:, None, :, None], shared.values)))
    if cache:
        new = key[..., 0, :], key_and_value[..., key_size:]
        stored = [_appended(old, each, cache, active) for old, each in zip(cache[:2], new, strict=True)]
        energy = tf.einsum("bkhgd,bkthd->bkhgt", query, own_frames(stored[0], cache.slots)) * value.scale
        if bias is not None:
            energy += tf.gather(bias, before[:, None] + tf.range(steps), axis=4, batch_dims=1)
        energies.append(energy)
        frames.append(("bkthv", own_frames(stored[1], cache.slots)))
    weights = tf.split(tf.nn.softmax(tf.concat(energies, -1)), [tf.shape(each)[-1] for each in energies], -1)
    parts = [tf.einsum(f"bkhgt,{axes}->bkhgv", w, each) for w, (axes, each) in zip(weights, frames, strict=True)]
    return [tf.reshape(tf.add_n(parts), [-1, beam, heads * group * value_size]), *stored]


def _rotated(x: tf.Tensor, angles: tf.Tensor) -> tf.Tensor:
    even, odd, cos, sin = x[..., ::2], x[..., 1::2], tf.cos(angles), tf.sin(angles)
    return tf.reshape(tf.stack([even * cos - odd * sin, odd * cos + even * sin], -1), [-1, *x.shape[1:]])


def _appended(old: tf.Tensor, new: tf.Tensor, cache: Cache, active: tf.Tensor) -> tf.Tensor:
    """The cache `old` at its new capacity, with `new` [B, K, H, size] as the last step of the active hypotheses."""
    room = tf.maximum(cache.capacity - tf.shape(old)[1], 0)
    stored = tf.pad(old[:, : cache.capacity], [[0, 0], [0, room], *[[0, 0]] * 3])
    rows, step = tf.range(tf.shape(old)[0]), tf.shape(cache.slots)[2] - 1
    now = tf.stack([rows, tf.fill(tf.shape(rows), step)], -1)
    stored = tf.tensor_scatter_nd_update(stored, now, tf.where(active[..., None], new, tf.gather_nd(stored, now)))
    stored.set_shape([old.shape[0], None, *old.shape[2:]])
    return stored


def own_frames(stored: tf.Tensor, slots: tf.Tensor) -> tf.Tensor:
    """Each hypothesis's own frames [B, K, T, H, size] of a cache's keys or values, by its `slots` [B, K, T]."""
    batch, _, steps = tf.unstack(shape := tf.shape(slots))
    places = [tf.broadcast_to(each, shape) for each in (tf.range(batch)[:, None, None], tf.range(steps), slots)]
    return tf.gather_nd(stored, tf.stack(places, -1))
