"""Layers for writing an objective, or its gradient, into the network itself."""

from __future__ import annotations

import tensorflow as tf

from returnn_tf import nn
from returnn_tf.base.errors import UserError
from returnn_tf.network import LayerContext, layer
from returnn_tf.nn.pointwise import undo_fusions
from returnn_tf.nn.weights import refuse_if_packed
from returnn_tf.tensor import Tensor, ops


@layer("sparse_softmax_cross_entropy_with_logits")
def cross_entropy(ctx: LayerContext, *, logits: Tensor, targets: Tensor, axis: ops.AxisSpec = None) -> Tensor:
    """-log softmax(`logits`) at the labels `targets`, over `axis` or else the features."""
    dim = ops.find_dim(logits, axis or "F")
    if not targets.raw.dtype.is_integer or (targets.sparse_dim and targets.sparse_dim.size != dim.size):
        raise UserError(f"the targets {targets} are no labels of {dim}.")
    frames = logits.with_dims(logits.dims_without(dim))
    if frames.time_dim and targets.time_dim and targets.time_dim not in frames.dims:
        targets = ops.with_same_lengths(targets, targets.time_dim, frames.time_dim)
    labels = ops.masked(ops.adapt(targets, frames))
    if dim.size is not None and set(labels.dims) == set(frames.dims):
        raw = nn.cross_entropy(logits.with_last(dim).raw, labels.cast("int32").raw_as(frames.dims))
        return logits.with_raw(raw, frames.dims)
    chosen = ops.gather(ops.softmax(logits, dim, log=True), dim, labels)
    return chosen.with_raw(-chosen.raw).with_last(*frames.dims)


@layer("gradient", whole_sequences=True)
def gradient(ctx: LayerContext, *, y: Tensor, x: Tensor) -> Tensor:
    """The gradient of the layer `y`, summed over its real frames, with respect to the layer `x`."""
    refuse_if_packed(x.raw)
    undo_fusions(x)
    (found,) = tf.gradients(ops.masked(y).raw, x.raw)
    if found is None:
        raise UserError("'y' does not depend on 'x' in a way that has a gradient.")
    return x.with_raw(tf.convert_to_tensor(found))
