"""A linear layer that leaves out padded rows."""

from __future__ import annotations

import tensorflow as tf

from returnn_tf.native_ops import _library
from returnn_tf.native_ops._arguments import Arguments
from returnn_tf.native_ops._gradients import register_gradients
from returnn_tf.native_ops.fallbacks import rows as fallback


@tf.autograph.experimental.do_not_convert
def affine(
    x: tf.Tensor,
    weights: tf.Tensor,
    bias: tf.Tensor | None = None,
    *,
    transposed: bool = False,
    real: tf.Tensor | None = None,
) -> tf.Tensor:
    """`x @ weights + bias`: [..., I] -> [..., O].

    Args:
        x: The input.
        weights: [I, O] or, if `transposed`, [O, I], of a fixed shape.
        bias: [O].
        transposed: Whether the outputs come first in `weights`.
        real: An int32 vector with an entry for each row of `x`, which is 0 for padding. Padded rows cost nothing,
            and pass no gradient on. In the result they hold arbitrary numbers.

    Example:
        >>> from returnn_tf import native_ops
        >>> native_ops.affine(tf.ones([2, 3]), tf.ones([3, 1]), tf.constant([0.5])).numpy().tolist()
        [[3.5], [3.5]]
    """
    args = Arguments("affine")
    x, weights = args.floats("x", x, "* I"), args.floats("weights", weights, "O I" if transposed else "I O")
    inputs = x, weights, args.floats_or_empty("bias", bias, "O"), args.ints_or_empty("real", real, "R")
    ops = _library.ops_for(args.dtype)
    function = ops.returnn_affine if ops else fallback.affine
    return args.shaped(function(*inputs, transposed=transposed, outputs=weights.shape[0 if transposed else 1]), "* O")


register_gradients(
    "ReturnnAffine",
    fallback.affine,
    ["transposed", "outputs"],
    {"ReturnnAffineInputGrad": [0], "ReturnnAffineWeightGrad": [1, 2]},
)
