"""The search for the output of a CTC model."""

from __future__ import annotations

import tensorflow as tf

from returnn_tf.base.errors import UserError
from returnn_tf.decoding import ctc
from returnn_tf.layers.alignment.rows import lengths_of, unflattened
from returnn_tf.network import LayerContext, layer
from returnn_tf.network.beams import Beam
from returnn_tf.tensor import Dim, DimKind, Tensor, ops

__all__ = ["ctc_search"]


@layer("ctc_search", whole_sequences=True)
def ctc_search(
    ctx: LayerContext,
    x: Tensor,
    *,
    blank_index: int = -1,
    beam_size: int | None = None,
    beam_threshold: float | None = None,
    input_type: str = "auto",
    label_loop: bool = True,
    labels_skip_blank: bool = False,
    axis: ops.AxisSpec = "T",
    class_dim: ops.AxisSpec = "F",
    beam_dim: Dim | None = None,
    out_spatial_dim: Dim | None = None,
) -> Tensor:
    """The best label sequences of a CTC model, as a beam.

    `input_type` is "prob", "log_prob", "logits" or "auto", which tells probabilities by their sum. With
    `labels_skip_blank`, the classes after the blank stand for the labels one lower. The parts are "scores" and the
    frames' "log_probs", in which class i is label i. With a `beam_dim`, the hypotheses lie along that ordinary axis.
    """
    if x.beam_dim:
        raise UserError(f"the input {x} has a beam already.", "Put a 'decide' layer before this one.")
    time, classes = ops.find_dim(x, axis), ops.find_dim(x, class_dim)
    if classes.size is None or x.sparse_dim:
        raise UserError(f"this layer takes a score for each class in each frame, not {x}.")
    rows = x.dims_without(time, classes)
    logits = ops.logits_of(x) if classes is x.feature_dim else None
    frames = ops.flatten(logits or x, [[time], rows, [classes]])
    log_probs = ctc.log_probs_of(frames, "logits" if logits else input_type)
    if labels_skip_blank:
        log_probs, blank_index = _with_blank_last(log_probs, blank_index), -1
    normalized = ops.unflatten(log_probs, [time, *rows, classes])
    ctx.provide("log_probs", Tensor(normalized, [time, *rows, classes], time_dim=time, feature_dim=classes))

    size = ctc.checked_beam_size(ctx.settings.beam_size if beam_size is None else beam_size)
    found = ctc.decode(
        log_probs,
        lengths_of(time, rows),
        blank_index=blank_index,
        beam_size=size,
        beam_threshold=beam_threshold,
        label_loop=label_loop,
    )
    dims = [*rows, beam_dim or ctx.new_dim("beam", size, DimKind.BEAM)]
    scores = unflattened(found.scores, dims)
    if not beam_dim:
        ctx.builder.beams[dims[-1]] = Beam(scores)
    ctx.provide("scores", scores)
    spatial_dim = out_spatial_dim or ctx.new_dim("hypothesis")
    ctx.run.bind(spatial_dim, unflattened(found.lengths, dims), tf.shape(found.ids)[-1])
    ids = ops.unflatten(found.ids, [*dims, spatial_dim])
    return Tensor(ids, [*dims, spatial_dim], sparse_dim=classes, time_dim=spatial_dim)


def _with_blank_last(log_probs: tf.Tensor, blank_index: int) -> tf.Tensor:
    size = log_probs.shape[-1]
    if not -size <= blank_index < size:
        raise UserError(f"the blank index is {blank_index}, but there are {size} classes.")
    order = sorted(range(size), key=lambda each: each == blank_index % size)
    return tf.gather(log_probs, order, axis=2)
