"""The KV cache that self-attention keeps from one batch to the next, as RASR's language models need it."""

from __future__ import annotations

from collections.abc import Callable

import tensorflow as tf

from returnn_tf.base.errors import UserError
from returnn_tf.network import LayerContext
from returnn_tf.tensor import Tensor, batch_dim, ops

CacheLengths = Tensor | Callable[[], tf.Tensor] | None
"""How many of each row's cached frames are real. They are the last ones."""


def extend_kv_cache(
    ctx: LayerContext, key: Tensor, value: Tensor, per_epoch: bool, lengths: CacheLengths
) -> tuple[Tensor, Tensor, Tensor]:
    """`key` and `value` [batch, heads, time, size] after the cached ones, and which of them each query sees.

    Without `lengths`, a cached frame is padding if it is all zeros.
    """
    time_dim, keys_dim, rows = key.dims[-2], ctx.new_dim("keys"), ctx.run.width(batch_dim)
    if ctx.builder.is_in_loop or len(key.dims) != 4:
        raise UserError("keys and values can be kept only by a layer that runs over whole sequences, outside a loop.")
    joined, is_used = [], []
    for name, x in [("k_left", key), ("v_left", value)]:
        heads, size = x.dims[1], x.dims[-1]
        cache = ctx.run.params.state(
            f"{ctx.node.param_scope}/keep_state_{name}", [heads.size, None, size.size], per_epoch
        )
        old = cache[:rows]
        old = tf.pad(old, [[0, rows - tf.shape(old)[0]], *[[0, 0]] * 3])
        joined.append(Tensor(tf.concat([old, x.raw], 2), [batch_dim, heads, keys_dim, size]))
        is_used.append(tf.reduce_any(tf.not_equal(old, 0), [1, 3]))
        ctx.run.keep(cache, joined[-1].raw)
    is_real, past = is_used[0] | is_used[1], tf.shape(old)[2]
    # A function may make a placeholder, which only a graph for RASR can have.
    if isinstance(lengths, Tensor) or (
        lengths is not None and ctx.run.target.ops == "rasr" and not tf.inside_function()
    ):
        is_real = tf.range(past) >= past - tf.reshape(
            lengths.raw if isinstance(lengths, Tensor) else lengths(), [-1, 1]
        )
    is_real = tf.pad(is_real, [[0, 0], [0, key.width(time_dim)]], constant_values=True)
    is_earlier = tf.range(tf.shape(is_real)[1]) <= past + ops.positions(time_dim).raw[:, None]
    return joined[0], joined[1], Tensor(is_real[:, None] & is_earlier, [batch_dim, time_dim, keys_dim])
