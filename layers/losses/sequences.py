"""Losses over whole label sequences."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from returnn_tf import native_ops
from returnn_tf.base.errors import UserError
from returnn_tf.base.log import log
from returnn_tf.base.registry import check_options, keyword_options
from returnn_tf.layers.alignment import path_losses
from returnn_tf.layers.alignment.rows import Labels, frames_of, labels_of, unflattened
from returnn_tf.network import LayerContext, LossTerms, loss
from returnn_tf.network.exclusions import exclude
from returnn_tf.tensor import Tensor, ops
from returnn_tf.tensor.ops.activations import with_identity_gradient

__all__ = ["ctc", "edit_distance"]


@loss("ctc", whole_sequences=True, extra_labels=lambda options: 1)
def ctc(
    ctx: LayerContext,
    output: Tensor,
    target: Tensor,
    *,
    output_in_log_space: bool = False,
    beam_width: int = 100,
    ctc_opts: Mapping[str, Any] | None = None,
    target_collapse_repeated: bool = False,
    auto_clip_target_len: bool = False,
    use_viterbi: bool = False,
    use_native: bool = False,
) -> LossTerms:
    """Connectionist temporal classification (Graves et al., 2006), with the blank as the last class.

    The error is the edit distance of the greedy result in training, and of a search with `beam_width` otherwise.
    `use_viterbi` scores the best alignment alone. Our op is used whatever `use_native` says.
    """
    check_options(ctc_opts or {}, keyword_options(_CtcOptions))
    options, outer = _CtcOptions(**ctc_opts or {}), output.batch_dims
    if options.zero_infinity is False or not ctx.settings.tf_native_ctc_zero_infinity:
        log.warning("%s: 'zero_infinity' is off, but a sequence that cannot be aligned is left out.", ctx.node.where)
    blank, label_loop = options.blank_index, options.label_loop and options.ctc_merge_repeated
    logits, lengths = _ctc_logits(output, target, output_in_log_space)
    labels = labels_of(target, outer)
    if auto_clip_target_len:
        labels = labels[0], tf.minimum(labels[1], tf.maximum(lengths - 1, 0))
    labels = _collapsed(labels) if target_collapse_repeated else labels
    wanted = _collapsed(labels) if options.preprocess_collapse_repeated else labels
    scores, normalized = logits, not options.logits_normalize
    if options.logits_normalize != options.grad_wrt_softmax_in:
        scores, normalized = _with_other_gradient(logits, options.logits_normalize), True
    function = path_losses.ctc_best_path if use_viterbi else path_losses.ctc
    score, unalignable = function(scores, lengths, *wanted, blank, label_loop=label_loop, logits_normalized=normalized)
    greedy = ctx.run.train or use_native or not label_loop or blank not in (-1, logits.shape[-1] - 1)
    error = native_ops.edit_distance(
        *_ctc_decode(logits, lengths, 1 if greedy else beam_width, label_loop, blank), *labels
    )
    score, error = unflattened(score, outer), unflattened(tf.where(unalignable, 0, error), outer)
    exclude([score, error], unflattened(unalignable, outer))
    return LossTerms(score, error)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _CtcOptions:
    """Whatever the last two say, a sequence that cannot be aligned is counted and left out."""

    preprocess_collapse_repeated: bool = False
    ctc_merge_repeated: bool = True
    label_loop: bool = True
    blank_index: int = -1
    logits_normalize: bool = True
    grad_wrt_softmax_in: bool = True
    ignore_longer_outputs_than_inputs: bool = True
    zero_infinity: bool | None = None


def _with_other_gradient(logits: tf.Tensor, normalize: bool) -> tf.Tensor:
    """A log softmax with the gradient of the identity or, without `normalize`, the other way round."""
    normalized = tf.nn.log_softmax(logits)
    return with_identity_gradient(normalized, logits) if normalize else with_identity_gradient(logits, normalized)


@loss("edit_distance", whole_sequences=True, extra_labels=lambda options: int(options.get("ctc_decode", False)))
def edit_distance(
    ctx: LayerContext,
    output: Tensor,
    target: Tensor,
    *,
    label_map: Mapping[int, int | None] | None = None,
    ctc_decode: bool = False,
    output_in_log_space: bool = False,
    debug_print: bool = False,
) -> LossTerms:
    """The label error rate. It has no score. `label_map` first replaces labels on both sides, or drops them (None).

    `debug_print` prints both sides of each batch's first sequence.
    """
    outer = output.batch_dims
    if ctc_decode:
        found = _ctc_decode(*_ctc_logits(output, target, output_in_log_space), beam_width=100, label_loop=True)
    else:
        found = labels_of(output, outer)
    sides = [_mapped(labels, label_map) if label_map else labels for labels in (found, labels_of(target, outer))]
    if debug_print:
        first, wanted = (values[0, : lengths[0]] for values, lengths in sides)
        tf.print("output", first, "target", wanted, summarize=-1)
    return LossTerms(error=unflattened(native_ops.edit_distance(*sides[0], *sides[1]), outer))


def _ctc_logits(output: Tensor, target: Tensor, in_log_space: bool) -> tuple[tf.Tensor, tf.Tensor]:
    classes = output.require_feature_dim()
    if not target.sparse_dim or classes.size != (target.sparse_dim.size or 0) + 1:
        hint = "Leave 'n_out' out, or set it to the number of labels plus 1."
        raise UserError(f"the output {output} must have a class for each label of {target}, and the blank.", hint)
    return frames_of(output if in_log_space else ops.logits_of(output) or ops.log_of(output))


def _ctc_decode(logits: tf.Tensor, lengths: tf.Tensor, beam_width: int, label_loop: bool, blank: int = -1) -> Labels:
    if beam_width <= 1:
        return native_ops.ctc_greedy_decode(logits, lengths, blank, label_loop=label_loop)
    return native_ops.ctc_beam_search(logits, lengths, blank, beam_width=beam_width)


def _kept(labels: Labels, keep: tf.Tensor) -> Labels:
    values, lengths = labels
    keep &= tf.sequence_mask(lengths, tf.shape(values)[1])
    order = tf.argsort(tf.cast(~keep, tf.int32), stable=True)
    return tf.gather(values, order, batch_dims=1), tf.reduce_sum(tf.cast(keep, tf.int32), 1)


def _collapsed(labels: Labels) -> Labels:
    return _kept(labels, tf.not_equal(labels[0], tf.pad(labels[0], [[0, 0], [1, 0]], constant_values=-1)[:, :-1]))


def _mapped(labels: Labels, label_map: Mapping[int, int | None]) -> Labels:
    values = labels[0]
    for old, new in label_map.items():
        values = tf.where(tf.equal(labels[0], old), -1 if new is None else new, values)
    return _kept((values, labels[1]), values >= 0)
