"""Alignment losses and the edit distance, as layers that take all their inputs from other layers."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import tensorflow as tf

from returnn_tf import native_ops
from returnn_tf.base.errors import UserError
from returnn_tf.layers.alignment import path_losses
from returnn_tf.layers.alignment.rows import labels_of, lengths_of, unflattened
from returnn_tf.network import LayerContext, layer
from returnn_tf.network.exclusions import exclude
from returnn_tf.network.graph import Ref
from returnn_tf.tensor import Dim, Tensor, ops


def _ctc_inputs(
    logits: Tensor, targets: Tensor, axes: Sequence[ops.AxisSpec]
) -> tuple[Dim, list[Dim], tuple[tf.Tensor, tf.Tensor, tf.Tensor, tf.Tensor]]:
    """The time dim, the dims of the sequences, and the four tensors that the ops take."""
    time, label_time, classes = (ops.find_dim(x, axis) for x, axis in zip([logits, targets, logits], axes, strict=True))
    rows = logits.dims_without(time, classes)
    scores, labels = ops.flatten(logits, [[time], rows, [classes]]), ops.flatten(targets, [rows, [label_time]])
    return time, rows, (scores, lengths_of(time, rows), labels, lengths_of(label_time, rows))


@layer("ctc_loss", whole_sequences=True)
def ctc_loss(
    ctx: LayerContext,
    *,
    logits: Tensor,
    targets: Tensor,
    input_spatial_dim: ops.AxisSpec = "T",
    targets_spatial_dim: ops.AxisSpec = "T",
    class_dim: ops.AxisSpec = "F",
    blank_index: int = -1,
    logits_normalized: bool = False,
    label_loop: bool = True,
    max_approx: bool = False,
    use_native: bool = True,
) -> Tensor:
    """Minus the log probability of each target, or with `max_approx` of its best path. 0 if it has no path."""
    _, rows, inputs = _ctc_inputs(logits, targets, [input_spatial_dim, targets_spatial_dim, class_dim])
    with native_ops.twins_only(not use_native):
        function = path_losses.ctc_best_path if max_approx else path_losses.ctc
        result = function(*inputs, blank_index, label_loop=label_loop, logits_normalized=logits_normalized)
    return _with_exclusion(*result, rows)


@layer("ctc_best_path", whole_sequences=True)
def ctc_best_path(
    ctx: LayerContext,
    *,
    logits: Tensor,
    targets: Tensor,
    input_spatial_dim: ops.AxisSpec = "T",
    targets_spatial_dim: ops.AxisSpec = "T",
    class_dim: ops.AxisSpec = "F",
    blank_index: int = -1,
    logits_normalized: bool = False,
    label_loop: bool = True,
) -> Tensor:
    """The class of each frame on the likeliest path that gives the target."""
    time, rows, inputs = _ctc_inputs(logits, targets, [input_spatial_dim, targets_spatial_dim, class_dim])
    path = native_ops.ctc_best_path(*inputs, blank_index, label_loop=label_loop, logits_normalized=logits_normalized)
    alignable = native_ops.ctc_alignable(*inputs[1:], label_loop=label_loop)
    is_lost = path_losses.lacks_labels(path, inputs[3], blank_index % tf.shape(inputs[0])[2])
    exclude([path], unflattened(~alignable, rows), diverged=unflattened(alignable & is_lost, rows), is_zero=False)
    return unflattened(path, [time, *rows]).with_sparse_dim(ops.find_dim(logits, class_dim))


@layer("rnnt_loss", whole_sequences=True)
def rnnt_loss(
    ctx: LayerContext,
    *,
    logits: Tensor,
    targets: Tensor,
    input_spatial_dim: ops.AxisSpec = "T",
    targets_spatial_dim: ops.AxisSpec = None,
    class_dim: ops.AxisSpec = "F",
    blank_index: int = -1,
    logits_normalized: bool = False,
    monotonic: bool = False,
    label_repeats: bool = False,
) -> Tensor:
    """Minus the log probability of each target under a transducer. 0 if it has no path.

    Besides frames and classes, `logits` has an axis for the number of labels so far, one longer than the targets.
    "<layer>/best_path" has the classes along the likeliest alignment. With it come, for each label, its "frames" and
    "log_probs" there, or -1 and -inf without a path. With `targets_spatial_dim`, all other axes of the targets count as
    the batch.
    """
    time, classes = ops.find_dim(logits, input_spatial_dim), ops.find_dim(logits, class_dim)
    if targets_spatial_dim is None:
        rows, labels = logits.batch_dims, labels_of(targets, logits.batch_dims)
    else:
        rows = targets.dims_without(label_time := ops.find_dim(targets, targets_spatial_dim))
        labels = ops.flatten(targets.cast(tf.int32), [rows, [label_time]]), lengths_of(label_time, rows)
    if len(positions := logits.dims_without(*rows, time, classes)) != 1:
        raise UserError(f"the logits need axes for frames, label positions and classes, but are {logits}.")
    scores = ops.flatten(logits, [rows, [time], positions, [classes]])
    inputs = scores, lengths_of(time, rows), *labels, blank_index
    flags = {"monotonic": monotonic, "label_repeats": label_repeats, "logits_normalized": logits_normalized}
    value, unalignable = path_losses.transducer(*inputs, **flags)
    if Ref(ctx.node, "best_path") in ctx.node.parts:
        steps = time if monotonic else time + targets.own_dims[0]
        path, log_prob = native_ops.rnnt_best_path(*inputs, **flags)
        diverged = unflattened(~unalignable & ~tf.math.is_finite(log_prob), rows)
        exclude([path], unflattened(unalignable, rows), diverged=diverged, is_zero=False)
        ctx.provide("best_path", unflattened(path, [*rows, steps]).with_sparse_dim(classes))
        if Ref(ctx.node, "frames") in ctx.node.parts or Ref(ctx.node, "log_probs") in ctx.node.parts:
            emissions = _emissions(scores, labels[0], path, blank_index % (classes.size or 1), flags)
            for part, raw in zip(["frames", "log_probs"], emissions, strict=True):
                ctx.provide(part, unflattened(raw, [*rows, *targets.dims_without(*rows)]))
    return _with_exclusion(value, unalignable, rows)


def _emissions(
    scores: tf.Tensor, labels: tf.Tensor, path: tf.Tensor, blank: int, flags: Mapping[str, bool]
) -> tuple[tf.Tensor, tf.Tensor]:
    """The frame in which a transducer's `path` [B, N] emits each of the `labels` [B, L], and its log probability."""
    is_label = tf.not_equal(path, blank)
    if flags["label_repeats"]:
        is_label &= tf.not_equal(path, tf.pad(path, [[0, 0], [1, 0]], constant_values=blank)[:, :-1])
    places = tf.broadcast_to(tf.range(tf.shape(labels)[1]), tf.shape(labels))
    steps = tf.searchsorted(tf.cumsum(tf.cast(is_label, tf.int32), axis=1), places + 1)
    is_emitted = steps < tf.shape(path)[1]
    frames = tf.where(is_emitted, steps if flags["monotonic"] else steps - places, 0)
    rows = tf.gather_nd(scores, tf.stack([frames, places], axis=-1), batch_dims=1)
    rows = rows if flags["logits_normalized"] else tf.nn.log_softmax(rows)
    log_probs = tf.gather(rows, tf.where(is_emitted, labels, 0), batch_dims=2)
    return tf.where(is_emitted, frames, -1), tf.where(is_emitted, log_probs, -math.inf)


def _with_exclusion(value: tf.Tensor, unalignable: tf.Tensor, rows: Sequence[Dim]) -> Tensor:
    exclude([value], unflattened(unalignable, rows))
    return unflattened(value, rows)


@layer("edit_distance", whole_sequences=True)
def edit_distance(
    ctx: LayerContext, *, a: Tensor, b: Tensor, a_spatial_dim: ops.AxisSpec = "T", b_spatial_dim: ops.AxisSpec = "T"
) -> Tensor:
    """The Levenshtein distance of each pair of label sequences."""
    a_time, b_time = ops.find_dim(a, a_spatial_dim), ops.find_dim(b, b_spatial_dim)
    rows = list(dict.fromkeys([*a.dims_without(a_time), *b.dims_without(b_time)]))
    first, second = ops.flatten(a, [rows, [a_time]]), ops.flatten(b, [rows, [b_time]])
    return unflattened(
        native_ops.edit_distance(first, lengths_of(a_time, rows), second, lengths_of(b_time, rows)), rows
    )
