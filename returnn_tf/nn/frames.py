"""Which frames a kernel has to compute, as the vector that the native ops take."""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf

from returnn_tf.nn import kernels
from returnn_tf.tensor import Dim, Tensor, current_run, ops
from returnn_tf.tensor.hoisting import hoisted


def has_kernels(x: Tensor) -> bool:
    """Whether the native ops are to take `x` here."""
    return x.dtype == "float32" and not current_run().site.is_scratch and kernels.may_use_optional_ops()


def holds_lengths(dims: Sequence[Dim], padded: Sequence[Dim]) -> bool:
    """Whether the lengths along the `padded` dims vary only over `dims`."""
    return all(set(current_run().sizes(dim).dims) <= set(dims) for dim in padded)


def row_mask(dims: Sequence[Dim], padded: Sequence[Dim]) -> tf.Tensor | None:
    """An int32 for each position in `dims`, which is 0 in the padding along `padded`. None if these are none."""

    def compute() -> tf.Tensor:
        mask = ops.expand_to(ops.sequence_mask(*padded), dims).raw
        with hoisted(mask):
            return tf.reshape(tf.cast(mask, tf.int32), [-1])

    return current_run().memo(("row mask", *dims, None, *padded), compute) if padded else None


def needed_rows(dims: Sequence[Dim]) -> tf.Tensor | None:
    """Like `row_mask`, with 0 for the frames whose values nothing reads. None stands for all frames.

    With `mask_padding = False` any layer may read padding, as upstream's do. So may the code after an eager step.
    """
    run = current_run()
    is_rf = run.exact_dims and run.config is not None
    masks_padding = run.config.settings.mask_padding if is_rf else run.mask_padding
    if not (masks_padding and tf.is_symbolic_tensor(run.step) and all(map(run.is_bound, dims))):
        return None
    padded = ops.padded_dims(dims)
    if not holds_lengths(dims, padded) or (mask := row_mask(dims, padded)) is None:
        return None
    computes_padding = run.padding.computes_padding()

    def compute() -> tf.Tensor:
        with hoisted(mask, computes_padding):
            return tf.maximum(mask, tf.cast(computes_padding, tf.int32))

    return run.memo(("needed rows", *dims, computes_padding.ref()), compute)
