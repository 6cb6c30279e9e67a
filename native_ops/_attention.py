"""Attention for the steps of a beam search, for B sequences with K hypotheses each. None of it has a gradient."""

from __future__ import annotations

import tensorflow as tf

from returnn_tf.native_ops import _library
from returnn_tf.native_ops._arguments import Arguments
from returnn_tf.native_ops.fallbacks import attention as fallback


@tf.autograph.experimental.do_not_convert
def cached_attention(
    projected: tf.Tensor, keys: tf.Tensor, values: tf.Tensor, slots: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Scaled attention of each hypothesis to its own T steps. Returns y [B, K, H, V] and the new `keys` and `values`.

    `projected` [B, K, H, D + D + V] holds this step's query, key and value. The last two go into the caches
    [B, C, K, H, ...] at step T - 1, in place if nothing else refers to those. `slots` [B, K, T] says which of the K
    entries of each step belongs to a hypothesis, so a new order of the beam moves only these numbers.

    Example:
        >>> from returnn_tf import native_ops
        >>> empty, step = tf.zeros([1, 8, 1, 1, 1]), tf.constant([[[[1.0, 2.0, 3.0]]]])
        >>> y, keys, values = native_ops.cached_attention(step, empty, empty, slots=[[[0]]])
        >>> y.numpy().item(), float(keys[0, 0, 0, 0, 0])
        (3.0, 2.0)
    """
    args = Arguments("cached_attention")
    inputs = (
        args.floats("keys", keys, "B C K H D"),
        args.floats("values", values, "B C K H V"),
        args.floats("projected", projected, "B K H W"),
        args.ints("slots", slots, "B K T"),
    )
    ops = _library.ops_for(args.dtype)
    y, keys, values = (
        ops.returnn_cached_attention(*inputs) if ops else fallback.cached_attention(*args.checked(*inputs))
    )
    return args.shaped(y, "B K H V"), args.shaped(keys, "B C K H D"), args.shaped(values, "B C K H V")


@tf.autograph.experimental.do_not_convert
def beam_product(x: tf.Tensor, matrices: tf.Tensor) -> tf.Tensor:
    """`x` [B, K, H, I] times the matrix [B, H, I, O] of its sequence and head, which gives [B, K, H, O].

    Example:
        >>> from returnn_tf import native_ops
        >>> native_ops.beam_product(tf.ones([2, 12, 8, 64]), tf.ones([2, 8, 64, 30])).shape.as_list()
        [2, 12, 8, 30]
    """
    args = Arguments("beam_product")
    inputs = args.floats("x", x, "B K H I"), args.floats("matrices", matrices, "B H I O")
    ops = _library.ops_for(args.dtype)
    return args.shaped(ops.returnn_beam_product(*inputs) if ops else tf.einsum("bkhi,bhio->bkho", *inputs), "B K H O")


@tf.autograph.experimental.do_not_convert
def additive_energy(
    keys: tf.Tensor, query: tf.Tensor, feedback: tf.Tensor, w_feedback: tf.Tensor, w_energy: tf.Tensor
) -> tf.Tensor:
    """tanh(keys + query + feedback @ w_feedback) @ w_energy [B, K, T], without storing the sum [B, K, T, F].

    Example:
        >>> from returnn_tf import native_ops
        >>> keys, query, feedback = tf.ones([2, 30, 8]), tf.ones([2, 12, 8]), tf.ones([2, 12, 30, 1])
        >>> native_ops.additive_energy(keys, query, feedback, tf.ones([1, 8]), tf.ones([8])).shape.as_list()
        [2, 12, 30]
    """
    args = Arguments("additive_energy")
    inputs = (
        args.floats("keys", keys, "B T F"),
        args.floats("query", query, "B K F"),
        args.floats("feedback", feedback, "B K T C"),
        args.floats("w_feedback", w_feedback, "C F"),
        args.floats("w_energy", w_energy, "F"),
    )
    ops = _library.ops_for(args.dtype)
    return args.shaped(ops.returnn_additive_energy(*inputs) if ops else fallback.additive_energy(*inputs), "B K T")
