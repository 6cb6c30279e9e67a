"""Losses that pull embeddings of one class together and push the others apart."""

from __future__ import annotations

import tensorflow as tf

from returnn_tf.base.errors import UserError
from returnn_tf.layers.alignment.rows import unflattened
from returnn_tf.layers.losses.pairing import in_frames_of, real_frames
from returnn_tf.network import LayerContext, LossTerms, loss
from returnn_tf.tensor import Tensor, ops

__all__ = ["deep_clustering", "triplet_loss"]


@loss("deep_clustering")
def deep_clustering(
    ctx: LayerContext, output: Tensor, target: Tensor, *, embedding_dimension: int, nr_of_sources: int
) -> LossTerms:
    """|V V' - Y Y'|^2 over all bins of a sequence (Hershey et al., 2016).

    For each frequency, a frame of the output V has an embedding, and one of the target Y a weight for each source.
    """
    bins, rest = divmod(target.require_feature_dim().size or 0, nr_of_sources)
    if rest or output.require_feature_dim().size != bins * embedding_dimension:
        sizes = f"{embedding_dimension} features for each {nr_of_sources}"
        raise UserError(f"the output {output} must have {sizes} of the target {target}.")
    rows, time = output.batch_dims, output.require_time_dim()

    def by_bin(x: Tensor, size: int) -> tf.Tensor:
        values = ops.flatten(x, [rows, [time, x.require_feature_dim()]])
        return tf.reshape(values, [tf.shape(values)[0], x.width(time) * bins, size])

    v, y = by_bin(ops.masked(output), embedding_dimension), by_bin(in_frames_of(output, target), nr_of_sources)
    vv, vy, yy = (tf.reduce_sum(tf.matmul(a, b, transpose_a=True) ** 2, [1, 2]) for a, b in [(v, v), (v, y), (y, y)])
    return LossTerms(unflattened(vv - 2 * vy + yy, rows))


@loss("triplet_loss")
def triplet_loss(
    ctx: LayerContext, output: Tensor, target: Tensor, *, margin: float, multi_view_training: bool = False
) -> LossTerms:
    """Over all pairs of embeddings in the batch: their cosine distance, or what it lacks of `margin` if labels differ.

    The output joins three embeddings (anchor, same, different), and the target has their three labels.
    With `multi_view_training` three more follow, of the same things in a second view.
    """
    parts, features = 6 if multi_view_training else 3, output.require_feature_dim()
    frames = output.dims_without(features)
    target = in_frames_of(output, target)
    if (features.size or 0) % parts or not target.sparse_dim or [d.size for d in target.dims_without(*frames)] != [3]:
        raise UserError(f"the output {output} must join {parts} embeddings, and the target {target} hold 3 labels.")
    embeddings = tf.split(real_frames(output, frames), parts, 1)
    labels = tf.reshape(tf.transpose(real_frames(target, frames)), [-1])
    groups = [(0, 4, 5), (1, 4, 2)] if multi_view_training else [(0, 1, 2)]
    total = 0.0
    for group in groups:
        unit = tf.nn.l2_normalize(tf.concat([embeddings[index] for index in group], 0), 1, 1e-15)
        distances = 1 - tf.matmul(unit, unit, transpose_b=True)
        total += tf.reduce_sum(tf.where(tf.equal(labels[:, None], labels), distances, tf.nn.relu(margin - distances)))
    return LossTerms(Tensor(total / 2), count=Tensor(3 * len(groups) * tf.size(labels)))
