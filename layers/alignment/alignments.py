"""Alignments of frames with targets: soft ones by Baum-Welch, and hard ones by Viterbi."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from returnn_tf import native_ops
from returnn_tf.base.errors import UserError, unknown
from returnn_tf.base.registry import check_options, keyword_options
from returnn_tf.layers.alignment import path_losses, rasr
from returnn_tf.layers.alignment.rows import frames_of, labels_of, lengths_of, unflattened
from returnn_tf.native_ops import Automata
from returnn_tf.network import LayerContext, Mode, layer
from returnn_tf.network.exclusions import exclude
from returnn_tf.network.spec import Plan
from returnn_tf.tensor import Dim, Tensor, ops

__all__ = ["fast_bw", "forced_align"]

_TOPOLOGY_OPTIONS = {"ctc": "ctc_opts", "sprint": "sprint_opts", "staircase": "staircase_seq_len_source"}


def _plan_fast_bw(options: dict[str, Any], mode: Mode) -> Plan:
    if (topology := options["align_target"]) not in _TOPOLOGY_OPTIONS:
        raise unknown("align_target", topology, _TOPOLOGY_OPTIONS)
    if topology != "ctc":
        if not options.get(_TOPOLOGY_OPTIONS[topology]):
            raise UserError(f"the align_target {topology!r} needs the option {_TOPOLOGY_OPTIONS[topology]!r}.")
        return Plan(options, mentions=[rasr.TAGS] if topology == "sprint" else [])
    if key := options.get("align_target_key"):
        return Plan(options, mentions=[f"data:{key}"])
    return Plan(options, reads_target=True)


@layer("fast_bw", whole_sequences=True, plan=_plan_fast_bw)
def fast_bw(
    ctx: LayerContext,
    x: Tensor,
    *,
    align_target: str,
    align_target_key: str | None = None,
    ctc_opts: Mapping[str, Any] | None = None,
    sprint_opts: Mapping[str, Any] | None = None,
    staircase_seq_len_source: Tensor | None = None,
    input_type: str = "log_prob",
    am_scale: float = 1.0,
    tdp_scale: float = 1.0,
    min_prob: float = 0.0,
) -> Tensor:
    """Each class's share of each frame, over all paths of an automaton. It passes no gradient.

    `align_target` is "ctc" for the data key `align_target_key`, "sprint" for RASR's automata, or "staircase" for all
    rising sequences of classes below a source's length. "<layer>/output_loss" is minus the log of the paths' sum, for
    the loss "via_layer". A sequence without a path gets 0 for both.
    """
    rows, time, classes = x.batch_dims, x.require_time_dim(), x.require_feature_dim()
    scores, lengths = frames_of(_log_probs(x, input_type))
    if min_prob > 0:
        scores = tf.maximum(scores, math.log(min_prob))
    if align_target == "sprint":
        automata = rasr.automata(ctx, sprint_opts or {}, rows, tdp_scale)
    elif align_target == "staircase" and staircase_seq_len_source:
        automata = _staircases(lengths_of(staircase_seq_len_source.require_time_dim(), rows))
    else:
        check_options(ctc_opts or {}, keyword_options(_ctc_automata))
        target = ctx.layer(f"data:{align_target_key}") if align_target_key else ctx.targets()[0]
        _check_classes(x, target, extra=1)
        automata = _ctc_automata(target, rows, classes, **ctc_opts or {})
    scores = am_scale * scores if am_scale else tf.zeros_like(scores)
    value, occupancy, unalignable = path_losses.full_sum(scores, lengths, automata)
    exclude([value, occupancy], unflattened(unalignable, rows), diverged=unflattened(tf.math.is_inf(value), rows))
    ctx.provide("output_loss", unflattened(value, rows))
    return Tensor.of(x, ops.unflatten(occupancy, [time, *rows, classes]), [time, *rows, classes])


@layer("forced_align", whole_sequences=True)
def forced_align(
    ctx: LayerContext,
    x: Tensor,
    *,
    align_target: Tensor,
    topology: str,
    input_type: str,
    blank_idx: int = -1,
    blank_included: bool = False,
) -> Tensor:
    """The class of each frame on the best path for `align_target`, in the `topology` "ctc" or "rna" (no label loop).

    "<layer>/scores" is that path's log score. A sequence without a path has the score -infinity and the class 0.
    `blank_included` says that the target's labels count the blank, which otherwise must be the last class.
    """
    if topology not in ("ctc", "rna"):
        raise unknown("topology", topology, ["ctc", "rna"])
    rows, time, classes = x.batch_dims, x.require_time_dim(), x.require_feature_dim()
    _check_classes(x, align_target, extra=0 if blank_included else 1)
    if not blank_included and blank_idx not in (-1, (classes.size or 0) - 1):
        raise UserError(f"'blank_idx' is {blank_idx}, which is one of the target's labels.", "Set 'blank_included'.")
    automata = _ctc_automata(align_target, rows, classes, blank_idx=blank_idx, label_loop=topology == "ctc")
    log_probs, lengths = frames_of(_log_probs(x, input_type))
    path, scores = native_ops.viterbi(log_probs, lengths, automata)
    unalignable = path_losses.lacks_path(scores, log_probs, lengths, automata)
    diverged = unflattened(~unalignable & ~tf.math.is_finite(scores), rows)
    exclude([path, scores], unflattened(unalignable, rows), diverged=diverged, is_zero=False)
    ctx.provide("scores", unflattened(scores, rows))
    return unflattened(path, [time, *rows]).with_time_dim(time).with_sparse_dim(classes)


def _log_probs(x: Tensor, input_type: str) -> Tensor:
    if input_type not in ("log_prob", "prob"):
        raise unknown("input_type", input_type, ["log_prob", "prob"])
    return ops.log_of(x) if input_type == "prob" else x


def _check_classes(x: Tensor, target: Tensor, extra: int) -> None:
    if not target.sparse_dim or x.require_feature_dim().size != (target.sparse_dim.size or 0) + extra:
        raise UserError(f"the input {x} must have a class for each label of {target}{', and the blank' * extra}.")


def _ctc_automata(
    target: Tensor,
    rows: Sequence[Dim],
    classes: Dim,
    *,
    blank_idx: int = -1,
    label_loop: bool = True,
    ctc_merge_repeated: bool = True,
) -> Automata:
    size = classes.size or 0
    if not -size <= blank_idx < size:
        raise UserError(f"'blank_idx' is {blank_idx}, but there are {size} classes.")
    loops = label_loop and ctc_merge_repeated
    return native_ops.ctc_automata(*labels_of(target, rows), blank_idx % size, label_loop=loops)


def _staircases(lengths: tf.Tensor) -> Automata:
    """State s may emit any class c from s on, and then goes to c + 1."""
    width = tf.maximum(tf.reduce_max(lengths), 0)
    source, label = tf.unstack(tf.cast(tf.where(tf.range(width)[:, None] <= tf.range(width)), tf.int32), 2, 1)
    arcs = tf.tile(tf.stack([source, label + 1, label], 1)[None], [tf.size(lengths), 1, 1])
    return Automata.of_allowed(arcs, label < lengths[:, None], tf.ones([tf.size(lengths), width + 1], tf.bool))
