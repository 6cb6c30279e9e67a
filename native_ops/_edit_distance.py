"""Edit distance between batches of label sequences."""

from __future__ import annotations

import tensorflow as tf

from returnn_tf.native_ops import _library
from returnn_tf.native_ops._arguments import Arguments
from returnn_tf.native_ops.fallbacks import edit_distance as fallback


@tf.autograph.experimental.do_not_convert
def edit_distance(a: tf.Tensor, a_lengths: tf.Tensor, b: tf.Tensor, b_lengths: tf.Tensor) -> tf.Tensor:
    """The fewest insertions, deletions and substitutions that turn `a` [B, M] into `b` [B, N]: int32 [B].

    Example:
        >>> from returnn_tf import native_ops
        >>> native_ops.edit_distance([[1, 2, 3]], [3], [[1, 3]], [2]).numpy().tolist()
        [1]
    """
    args = Arguments("edit_distance")
    inputs = (
        args.ints("a", a, "B M"),
        args.ints("a_lengths", a_lengths, "B"),
        args.ints("b", b, "B N"),
        args.ints("b_lengths", b_lengths, "B"),
    )
    ops = _library.ops_for(tf.int32, "edit_distance")
    distance = ops.returnn_edit_distance(*inputs) if ops else fallback.edit_distance(*args.checked(*inputs))
    return args.shaped(distance, "B")
