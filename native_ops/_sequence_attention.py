"""Attention over whole sequences, in memory that is linear in their length."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from returnn_tf.native_ops import _library
from returnn_tf.native_ops._arguments import Arguments, input_gradients
from returnn_tf.native_ops.fallbacks import sequence_attention as fallback

_DIFFERENTIABLE = 6  # the first inputs of the op


@tf.autograph.experimental.do_not_convert
def attention(
    query: tf.Tensor,
    keys: tf.Tensor,
    values: tf.Tensor,
    query_lengths: tf.Tensor | None = None,
    key_lengths: tf.Tensor | None = None,
    *,
    scale: float = 1.0,
    causal: bool = False,
    chunk_size: int | None = None,
    left_context: int | None = None,
    past: tf.Tensor | None = None,
    frequencies: tf.Tensor | np.ndarray | None = None,
    distance_keys: tf.Tensor | None = None,
    zero_distance: int | tf.Tensor = 0,
    content_bias: tf.Tensor | None = None,
    distance_bias: tf.Tensor | None = None,
    drop_rate: float = 0.0,
    seed: tf.Tensor | None = None,
    shared_drops: bool = False,
    einsum: fallback.Einsum = tf.einsum,
) -> tf.Tensor:
    """The mean of `values`, weighted by the softmax of the energies: [B, T, H, V], and 0 for padded queries.

    The energy of query i and key j is
    `scale * ((q + content_bias) . k + (q + distance_bias) . distance_keys[j - i + zero_distance])`.

    Args:
        query: [B, T, H, D].
        keys: [B, S, G, D]. H / G neighbouring heads share a key and a value.
        values: [B, S, G, V].
        query_lengths: [B]; by default T.
        key_lengths: [B]; by default S.
        scale: The factor of the energies.
        causal: Let no query see a key at a later position.
        chunk_size: Divide the positions into chunks of this size, and let no query see a key of a later chunk.
        left_context: With chunks, how many keys before its chunk a query sees; by default all.
        past: [B], the position of the first query; by default 0, as that of the first key.
        frequencies: [D / 2] for rotary positions: features 2n and 2n + 1 of queries and keys are turned by
            `position * frequencies[n]`.
        distance_keys: [1 or B, R, 1 or H, D] for relative positions. An index beyond its ends takes the nearest row.
        zero_distance: The row of `distance_keys` for j = i.
        content_bias: [H, D].
        distance_bias: [H, D].
        drop_rate: The share of the weights to drop.
        seed: [2], as for `tf.random.stateless_uniform`, if there is dropout.
        shared_drops: Let all queries, heads and sequences drop the same keys.
        einsum: What the fallback multiplies with, such as a product in 16 bits.

    Example:
        >>> from returnn_tf import native_ops
        >>> ones, values = tf.ones([1, 3, 1, 4]), tf.reshape([1.0, 3.0, 8.0], [1, 3, 1, 1])
        >>> native_ops.attention(ones, ones, values, causal=True).numpy().round(3).ravel().tolist()
        [1.0, 2.0, 4.0]
    """
    if not 0 <= drop_rate < 1 or (drop_rate and seed is None):
        raise ValueError(f"attention: drop_rate is {drop_rate}, but must be at least 0 and below 1, and have a seed")
    if (chunk_size is not None or left_context is not None) and ((chunk_size or 0) < 1 or (left_context or 0) < 0):
        raise ValueError(f"attention: chunk_size starts at 1 and left_context at 0, not {chunk_size}, {left_context}")
    args = Arguments("attention")

    def floats(name: str, value: tf.Tensor | None, layout: str) -> tf.Tensor | None:
        return None if value is None else args.floats(name, value, layout)

    def per_sequence(name: str, value: tf.Tensor | None) -> tf.Tensor | None:
        return None if value is None else args.ints(name, value, "B")

    inputs = fallback.Inputs(
        args.floats("query", query, "B T H D"),
        args.floats("keys", keys, "B S G D"),
        args.floats("values", values, "B S G V"),
        floats("distance_keys", distance_keys, "A R E D"),
        floats("content_bias", content_bias, "H D"),
        floats("distance_bias", distance_bias, "H D"),
        None if frequencies is None else tf.convert_to_tensor(frequencies, tf.float32),
        per_sequence("query_lengths", query_lengths),
        per_sequence("key_lengths", key_lengths),
        per_sequence("past", past),
        zero_distance,
        tf.raw_ops.StatelessRandomUniformFullInt(shape=[2], seed=seed, dtype=tf.int32) if drop_rate else None,
        scale,
        drop_rate,
    )
    size = inputs.query.shape[3]
    attributes: dict[str, Any] = {"causal": causal, "shared_drops": shared_drops}
    if chunk_size:
        attributes |= {"chunk_size": chunk_size, "left_context": -1 if left_context is None else left_context}
    if size is not None and (ops := _library.ops_for(args.dtype)):
        op = ops.returnn_chunked_attention if chunk_size else ops.returnn_attention
        y = op(*_with_blanks(inputs, size), **attributes)
    else:
        y = fallback.attention(inputs, **attributes, einsum=einsum)
    return args.shaped(y, "B T H V")


def _with_blanks(inputs: fallback.Inputs, key_size: int) -> list[object]:
    """The op takes a tensor without rows for an input that is left out."""
    shapes = {"distance_keys": [0, 0, 0, key_size], "content_bias": [0, key_size], "distance_bias": [0, key_size]}
    shapes["frequencies"] = [0]
    return [
        np.zeros(shapes.get(name, [0]), "float32" if name in shapes else "int32") if value is None else value
        for name, value in inputs._asdict().items()
    ]


def _attributes(op: tf.Operation) -> dict[str, Any]:
    names = "causal", "shared_drops", *(("chunk_size", "left_context") if "Chunked" in op.type else ())
    return {name: op.get_attr(name) for name in names}


@tf.RegisterGradient("ReturnnAttention")
@tf.RegisterGradient("ReturnnChunkedAttention")
def _gradient(op: tf.Operation, d_y: tf.Tensor) -> list[tf.Tensor | None]:
    ops, attributes = _library.ops(), _attributes(op)
    backward = ops.returnn_chunked_attention_grad if "chunk_size" in attributes else ops.returnn_attention_grad
    gradients = backward(*op.inputs, d_y, **attributes)
    return input_gradients(op, *gradients, *[None] * (len(op.inputs) - _DIFFERENTIABLE))


@tf.RegisterGradient("ReturnnAttentionGrad")
@tf.RegisterGradient("ReturnnChunkedAttentionGrad")
def _second_gradient(op: tf.Operation, *ds: tf.Tensor) -> list[tf.Tensor | None]:
    *tensors, d_y = map(tf.identity, op.inputs)
    inputs = fallback.Inputs(*tensors[:3], *(None if x.shape[:1] == [0] else x for x in tensors[3:]))
    given = [index for index in range(_DIFFERENTIABLE) if inputs[index] is not None]
    sources = [tensors[index] for index in given]
    with tf.GradientTape() as outer:
        outer.watch([*sources, d_y])
        with tf.GradientTape() as inner:
            inner.watch(sources)
            y = fallback.attention(inputs, **_attributes(op))
        first = inner.gradient(y, sources, d_y, unconnected_gradients="zero")
    return outer.gradient(first, [*tensors, d_y], [ds[index] for index in given])
