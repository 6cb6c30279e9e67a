"""NumPy primitives for the coarse operations of `returnn_tf.nn`, by their formulas."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from returnn_tf.frontend.numpy_backend import arithmetic
from returnn_tf.frontend.numpy_backend.arithmetic import dot, softmax_over_spatial
from returnn_tf.frontend.numpy_backend.arrays import (
    common_dims,
    elementwise,
    grouped,
    made,
    masked,
    ungrouped,
    values,
    width,
)
from returnn_tf.frontend.numpy_backend.creation import random, range_in_axis
from returnn_tf.frontend.numpy_backend.shapes import gather
from returnn_tf.frontend.tensor import Tensor
from returnn_tf.tensor import Dim

__all__ = [
    "fused_dropout",
    "gating",
    "scaled_dot_attention",
    "sparse_softmax_cross_entropy_with_logits",
    "weighted_batch_norm",
    "weighted_layer_norm",
    "weighted_linear",
    "weighted_lstm_step",
]


def weighted_linear(x: Tensor, *, weights: Tensor, bias: Tensor | None, axis: Dim, new_dim: Dim) -> Tensor:
    rest = [dim for dim in x.dims if dim is not axis]
    matrix = values(weights).T if weights.dims[0] is new_dim else values(weights)
    y = values(x, [*rest, axis]) @ matrix
    return made(y if bias is None else y + values(bias), [*rest, new_dim])


def weighted_layer_norm(x: Tensor, *, scale: Tensor, bias: Tensor | None, epsilon: float, rms: bool) -> Tensor:
    array, axis = values(x), x.dims.index(scale.dims[0])
    centred = array if rms else array - array.mean(axis, keepdims=True)
    y = centred / np.sqrt(np.square(centred).mean(axis, keepdims=True) + epsilon) * values(scale, x.dims)
    return made(y if bias is None else y + values(bias, x.dims), x.dims, x.dtype)


def weighted_batch_norm(
    x: Tensor,
    *,
    axis: Dim,
    epsilon: float,
    use_mask: bool,
    momentum: float,
    unbiased: bool,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    mean: Tensor | None = None,
    variance: Tensor | None = None,
) -> Tensor | list[Tensor]:
    dims = [*x.remaining_dims(axis), axis]
    array, everywhere = values(x, dims), made(np.ones([width(dim) for dim in dims[:-1]], bool), dims[:-1])
    frames = array[values(masked(everywhere, False, dims[:-1]) if use_mask else everywhere, dims[:-1])]
    count = len(frames)
    moments = (frames.mean(0), frames.var(0)) if count else (np.zeros_like(array, shape=axis.size),) * 2
    y = (array - moments[0]) / np.sqrt(moments[1] + epsilon) * (1 if scale is None else values(scale))
    result = made(values(made(y if bias is None else y + values(bias), dims), x.dims), x.dims, x.dtype)
    if mean is None or variance is None:
        return result
    samples = moments[0], moments[1] * (count / max(count - 1, 1) if unbiased else 1)
    is_usable = np.isfinite(moments[0]) & (count > 0)
    steps = (
        np.where(is_usable, momentum * (new - values(old)), 0)
        for new, old in zip(samples, (mean, variance), strict=True)
    )
    return [
        result,
        *(made(values(old) + step, [axis], x.dtype) for old, step in zip((mean, variance), steps, strict=True)),
    ]


def gating(x: Tensor, *, activation: str, gate_activation: str, axis: Dim, new_dim: Dim) -> Tensor:
    dims = [new_dim if dim is axis else dim for dim in x.dims]
    first, second = (made(half, dims) for half in np.split(values(x), 2, x.dims.index(axis)))
    factors = (
        arithmetic.activation(first, activation=activation),
        arithmetic.activation(second, activation=gate_activation),
    )
    return elementwise(np.multiply, *factors)


def fused_dropout(
    x: Tensor, *, rate: float, noise_dims: Sequence[Dim], scale: float = 1.0, residual: Tensor | None = None
) -> Tensor:
    y = values(x) * (scale / (1 - rate))
    if rate:
        y = y * (values(random(shape=noise_dims, distribution="uniform", dtype="float32"), x.dims) >= rate)
    dropped = made(y, x.dims, x.dtype)
    return dropped if residual is None else elementwise(np.add, residual, dropped)


def sparse_softmax_cross_entropy_with_logits(*, logits: Tensor, targets: Tensor, axis: Dim) -> Tensor:
    dims = logits.remaining_dims(axis)
    log_probs = softmax_over_spatial(logits, axis=axis, log_space=True, use_time_mask=True)
    return made(-values(gather(log_probs, position=masked(targets, 0, dims), axis=axis), dims), dims, logits.dtype)


def weighted_lstm_step(
    x: Tensor, *, h: Tensor, c: Tensor, recurrent_weights: Tensor, gate_order: str, forget_bias: float
) -> list[Tensor]:
    gates_dim, hidden = recurrent_weights.dims
    rows = list(dict.fromkeys([*x.remaining_dims(gates_dim), *h.remaining_dims(hidden), *c.remaining_dims(hidden)]))
    total = grouped(x, rows, [gates_dim]) + grouped(h, rows, [hidden]) @ values(recurrent_weights).T
    gates = dict(zip(gate_order, np.split(total, 4, -1), strict=True))
    input_gate, forget_gate, output_gate = map(_sigmoid, (gates["i"], gates["f"] + forget_bias, gates["o"]))
    cell = forget_gate * grouped(c, rows, [hidden]) + input_gate * np.tanh(gates["j"])
    return [ungrouped(each, [*rows, hidden], x.dtype) for each in (output_gate * np.tanh(cell), cell)]


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


def scaled_dot_attention(
    x: Tensor,
    *,
    keys: Tensor,
    values: Tensor,
    key_dim: Dim,
    axis: Dim,
    scale: float,
    bias: Tensor | None,
    causal_dim: Dim | None,
    past: Tensor | None,
    drop_rate: float,
    shared_drops: bool,
    query_dim: Dim | None = None,
    chunk_size: int | None = None,
    left_context: int | None = None,
    distance_keys: Tensor | None = None,
    distance_dim: Dim | None = None,
    content_bias: Tensor | None = None,
    distance_bias: Tensor | None = None,
    frequencies: Sequence[float] | None = None,
) -> Tensor:
    def product(own_bias: Tensor | None, others: Tensor) -> Tensor:
        query = x if own_bias is None else elementwise(np.add, x, own_bias)
        return dot(made(query.raw_tensor * scale, query.dims, x.dtype), others, reduce=[key_dim], use_mask=True)

    if query_dim := causal_dim or query_dim:
        positions = range_in_axis(axis=query_dim)
        positions = positions if past is None else elementwise(np.add, positions, past)
    if frequencies is not None:
        x = _rotated(x, positions, key_dim, frequencies)
        keys = _rotated(keys, range_in_axis(axis=axis), key_dim, frequencies)
    energy = product(content_bias, keys)
    if distance_keys is not None and distance_dim and query_dim:
        by_distance = product(distance_bias, distance_keys)
        others, queries = by_distance.remaining_dims([query_dim, distance_dim]), np.arange(width(query_dim))[:, None]
        rows = np.arange(width(axis)) - queries + len(queries) - 1
        shifted = by_distance.copy_compatible_to_dims_raw([*others, query_dim, distance_dim])[..., queries, rows]
        energy = elementwise(np.add, energy, made(shifted, [*others, query_dim, axis]))
    if bias is not None:
        energy = elementwise(np.add, energy, bias)
    if causal_dim is not None:
        is_visible = elementwise(np.greater_equal, positions, range_in_axis(axis=axis))
        energy = elementwise(lambda energy, visible: np.where(visible, energy, -np.inf), energy, is_visible)
    if chunk_size:
        starts = made(positions.raw_tensor // chunk_size * chunk_size, positions.dims)
        offsets = elementwise(np.subtract, range_in_axis(axis=axis), starts)
        first = -np.inf if left_context is None else -left_context
        # A padded query may see no real key, and must not give NaN.
        energy = elementwise(
            lambda energy, at: np.where((first <= at) & (at < chunk_size), energy, -1e30), energy, offsets
        )
    weights = softmax_over_spatial(energy, axis=axis, log_space=False, use_time_mask=True)
    if drop_rate:
        draws = random(shape=[axis] if shared_drops else weights.dims, distribution="uniform", dtype="float32")
        weights = elementwise(lambda weights, draws: weights * (draws >= drop_rate) / (1 - drop_rate), weights, draws)
    return dot(weights, values, reduce=[axis], use_mask=True)


def _rotated(x: Tensor, positions: Tensor, dim: Dim, frequencies: Sequence[float]) -> Tensor:
    dims = [*(each for each in common_dims(x, positions) if each is not dim), dim]
    angles = values(positions, dims).astype(x.dtype) * np.array(frequencies, x.dtype)
    even, odd = values(x, dims)[..., ::2], values(x, dims)[..., 1::2]
    pairs = np.stack([even * np.cos(angles) - odd * np.sin(angles), odd * np.cos(angles) + even * np.sin(angles)], -1)
    return made(pairs.reshape(*pairs.shape[:-2], width(dim)), dims, x.dtype)
