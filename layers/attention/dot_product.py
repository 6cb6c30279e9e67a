"""Scaled dot-product attention as rf needs it: of queries, keys and values that other layers give."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from returnn_tf import nn
from returnn_tf.base.errors import UserError
from returnn_tf.network import LayerContext, layer
from returnn_tf.nn.attention import Chunks, Distances, Dropout
from returnn_tf.tensor import Dim, Tensor, ops


@layer("scaled_dot_attention", whole_sequences=True)
def scaled_dot_attention(
    ctx: LayerContext,
    x: Tensor,
    *,
    keys: Tensor,
    values: Tensor,
    key_dim: Dim,
    axis: Dim,
    scale: float = 1.0,
    bias: Tensor | None = None,
    causal_dim: Dim | None = None,
    past: Tensor | None = None,
    query_dim: Dim | None = None,
    chunk_size: int | None = None,
    left_context: int | None = None,
    distance_keys: Tensor | None = None,
    distance_dim: Dim | None = None,
    content_bias: Tensor | None = None,
    distance_bias: Tensor | None = None,
    frequencies: Sequence[float] | None = None,
    drop_rate: float = 0.0,
    shared_drops: bool = False,
) -> Tensor:
    """The mean of `values` over `axis`, weighted by softmax(`scale` * x . `keys` + `bias`).

    With `causal_dim`, the queries lie along it, after `past` keys, and none sees a later key. The share `drop_rate` of
    the weights is dropped, also outside training; with `shared_drops`, the same keys for all queries. With
    `chunk_size`, a query along `query_dim` sees its own chunk, and the `left_context` frames before that or by
    default all.

    Positions need the queries' frames as `causal_dim` or `query_dim`. Rotary ones turn features 2n and 2n + 1 of x and
    `keys` by the position times `frequencies[n]`. With relative ones, the product is (x + `content_bias`) . `keys` +
    (x + `distance_bias`) . `distance_keys`, whose `distance_dim` starts with that from the last query to the first key.
    """
    if axis in x.dims:
        raise UserError(f"the queries {x} have the keys' axis {axis}.", "Give the keys and values a dim of their own.")
    for each, dim in [(x, key_dim), (keys, key_dim), (keys, axis), (values, axis)]:
        ops.find_dim(each, dim)
    query_dim, distances = causal_dim or query_dim, None
    if (chunks := Chunks.of(chunk_size, left_context)) and not query_dim:
        raise UserError("'chunk_size' needs 'query_dim'.")
    if distance_keys:
        if not (query_dim and distance_dim):
            raise UserError("'distance_keys' needs 'distance_dim', and 'query_dim' or 'causal_dim'.")
        biases = [each and each.cast(x.dtype) for each in (content_bias, distance_bias)]
        distances = Distances(distance_keys.cast(x.dtype), distance_dim, ctx.run.width(query_dim) - 1, *biases)
    return nn.attention(
        x,
        keys,
        values,
        key_dim=key_dim,
        axis=axis,
        scale=scale,
        bias=bias,
        query_dim=query_dim,
        causal=causal_dim is not None,
        chunks=chunks,
        past=past,
        distances=distances,
        frequencies=None if frequencies is None else np.array(frequencies, "float32"),
        dropout=Dropout(drop_rate, ctx.random_seed(), shared_drops) if drop_rate else None,
    )
