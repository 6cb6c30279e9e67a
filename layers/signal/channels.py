"""Layers that treat the channels of a recording as sequences of their own."""

from __future__ import annotations

import tensorflow as tf

from returnn_tf.base.errors import UserError
from returnn_tf.layers.shape.rebatching import into_batch, out_of_batch
from returnn_tf.network import LayerContext, layer
from returnn_tf.tensor import Tensor, ops


@layer("split_concatenated_multichannel", whole_sequences=True)
def split_concatenated_multichannel(ctx: LayerContext, x: Tensor, *, nr_of_channels: int = 1) -> Tensor:
    """The features, which are those of `nr_of_channels` channels side by side, as that many sequences of the batch."""
    dim, channels = x.require_feature_dim(), ctx.new_dim("channels", nr_of_channels)
    parts = [channels, ctx.new_dim("feature", (dim.size or 0) // nr_of_channels)]
    return into_batch(ctx, ops.split_dim(x.with_first(*x.batch_dims), dim, parts), channels)


@layer("batch_median_pooling", whole_sequences=True)
def batch_median_pooling(ctx: LayerContext, x: Tensor, *, pool_size: int = 1) -> Tensor:
    """The median over the `pool_size` channels that `split_concatenated_multichannel` made; of two, the greater."""
    x, channels, _ = out_of_batch(ctx, x)
    if channels.size != pool_size:
        raise UserError(f"'pool_size' is {pool_size}, but the batch holds the channels {channels}.")
    x = x.with_last(channels)
    return x.with_raw(tf.math.top_k(x.raw, (pool_size + 1) // 2).values[..., -1], x.dims[:-1])
