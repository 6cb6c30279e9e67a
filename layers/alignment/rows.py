"""Between dim-aware tensors and the native ops, which take one row for each sequence."""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf

from returnn_tf.base.errors import UserError
from returnn_tf.tensor import Dim, Tensor, current_run, ops

__all__ = ["Labels", "frames_of", "labels_of", "lengths_of", "unflattened"]

Labels = tuple[tf.Tensor, tf.Tensor]
"""Labels [N, L] and their lengths [N]."""


def lengths_of(dim: Dim, rows: Sequence[Dim]) -> tf.Tensor:
    return ops.flatten(current_run().sizes(dim), [rows])


def labels_of(x: Tensor, rows: Sequence[Dim]) -> Labels:
    if not x.sparse_dim or len(x.own_dims) != 1:
        raise UserError(f"a sequence of labels is needed, not {x}.")
    return ops.flatten(x.cast(tf.int32), [rows, x.own_dims]), lengths_of(x.own_dims[0], rows)


def frames_of(x: Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Scores [T, N, V] and their lengths [N]."""
    time, classes = x.require_time_dim(), x.require_feature_dim()
    return ops.flatten(x, [[time], x.batch_dims, [classes]]), lengths_of(time, x.batch_dims)


def unflattened(raw: tf.Tensor, dims: Sequence[Dim]) -> Tensor:
    return Tensor(ops.unflatten(raw, dims), dims)
