"""Further scores for a search that goes label by label: those of CTC, and of a language model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from returnn_tf.base.errors import UserError, unknown
from returnn_tf.decoding import ctc
from returnn_tf.layers.alignment.rows import lengths_of
from returnn_tf.layers.search.choice import log_probs_of
from returnn_tf.network import LayerContext, Mode, layer
from returnn_tf.network.spec import Plan
from returnn_tf.nn.beam_pruning import IMPOSSIBLE
from returnn_tf.nn.ctc_prefix_scores import CtcPrefixScorer, Prefixes
from returnn_tf.tensor import Dim, Template, Tensor, ops
from returnn_tf.tensor.hoisting import hoisted

__all__ = ["ctc_prefix_scores", "fuse_scores", "lm_input", "normalized"]

_INPUT_TYPES = "auto", "prob", "log_prob", "logits"


def _in_each_step(options: dict[str, Any], mode: Mode) -> Plan:
    return Plan(options, stays_in_loop=True)


@layer("ctc_prefix_scores", whole_sequences=True, plan=_in_each_step)
def ctc_prefix_scores(
    ctx: LayerContext,
    x: Tensor,
    *,
    labels: Tensor,
    eos_label: int,
    blank_index: int = -1,
    label_loop: bool = True,
    input_type: str = "auto",
    label_dim: Dim | int | None = None,
    axis: ops.AxisSpec = "T",
    class_dim: ops.AxisSpec = "F",
    state: Sequence[Tensor] | None = None,
) -> Tensor:
    """In a decoder's loop: the log probability of each next label under CTC, whose scores of all frames are the input.

    `labels` is "prev:" of the choice, and does not count in the first step. `eos_label` gets the probability that no
    label follows. The output is over `label_dim`, by default the classes, and is -inf for the blank and for what the
    frames have no room for. `input_type` is as for `ctc_search`. Given its `state`, the parts "total", "in_blank" and
    "last" of the step before or else zeros, it keeps none itself.
    """
    time, classes = ops.find_dim(x, axis), ops.find_dim(x, class_dim)
    rows = x.dims_without(time, classes)
    if not isinstance(label_dim, Dim):
        label_dim = ctx.new_dim("labels", label_dim or max(classes.size or 0, eos_label + 1))
    with hoisted(x.raw, ctx.run.sizes(time).raw):
        logits = ops.logits_of(x) if classes is x.feature_dim else None
        frames = ops.flatten(logits or x, [rows, [time], [classes]])
        scorer = CtcPrefixScorer(
            ctc.log_probs_of(frames, "logits" if logits else input_type),
            lengths_of(time, rows),
            blank_index=blank_index,
            eos_label=eos_label,
            num_labels=label_dim.size or 0,
            label_loop=label_loop,
        )

    hypotheses = labels.dims_without(*rows)
    dims = [*rows, *hypotheses]
    along_time = Template([*dims, time], "float32")
    templates = dict(zip(Prefixes._fields, [along_time, along_time, Template(dims, "int32")], strict=True))

    def flat(value: Tensor) -> tf.Tensor:
        return ops.flatten(value, [rows, hypotheses, *([[time]] if time in value.dims else [])])

    old = state or [ctx.state(name, like) for name, like in templates.items()]
    scores, new = scorer.step(Prefixes(*map(flat, old)), flat(labels.cast(tf.int32)))
    for (name, like), raw in zip(templates.items(), new, strict=True):
        (ctx.provide if state else ctx.set_state)(name, Tensor.of(like, ops.unflatten(raw, like.dims)))
    return Tensor(ops.unflatten(scores, [*dims, label_dim]), [*dims, label_dim], feature_dim=label_dim)


@layer("lm_input", stateful=True, plan=_in_each_step)
def lm_input(ctx: LayerContext, x: Tensor, *, bos_label: int, num_labels: int) -> Tensor:
    """In a loop: a search's last label as the input of a language model. In the first step that is `bos_label`."""
    if not 0 <= bos_label < num_labels:
        raise UserError(f"'bos_label' is {bos_label}, but there are {num_labels} labels.")

    def chosen(index: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        return tf.where(tf.equal(index, 0), bos_label, tf.minimum(labels, num_labels - 1))

    labels = ops.elementwise(chosen, ctx.step_index(), x.cast(tf.int32))
    return labels.with_sparse_dim(ctx.new_dim("labels", num_labels))


@layer("fuse_scores")
def fuse_scores(
    ctx: LayerContext,
    *sources: Tensor,
    scales: Sequence[float],
    input_types: Sequence[str] | None = None,
    label_bonus: float = 0.0,
    eos_label: int = 0,
) -> Tensor:
    """The sum of the sources' log probabilities, each times its scale, for a `choice` with the input type "log_prob".

    Each of `input_types` is one of a `choice` or, by default, "auto", which tells probabilities by their sum and takes
    all else for logits. The labels are the first source's. Another may go on with two more, such as a blank.
    `label_bonus` is added for each label but `eos_label`.
    """
    types = input_types or ["auto"] * len(sources)
    if not sources or not len(sources) == len(scales) == len(types):
        raise UserError(f"there are {len(sources)} sources, {len(scales)} scales and {len(types)} input types.")
    labels = sources[0].require_feature_dim()
    size, terms = labels.size or 0, []
    for ref, x, scale, input_type in zip(ctx.node.sources, sources, scales, types, strict=True):
        x = normalized(x, input_type)
        if not size <= x.raw.shape[-1] <= size + 2:
            raise UserError(f"{ref!r} has {x.raw.shape[-1]} labels, but {ctx.node.sources[0]!r} has {size}.")
        if scale:
            terms.append(Tensor(scale * x.raw[..., :size], [*x.dims[:-1], labels], feature_dim=labels))
    if not terms:
        raise UserError("all scales are 0.")
    total = ops.elementwise(lambda *raws: sum(raws[1:], raws[0]), *terms).with_last(labels)
    raw = total.raw + tf.one_hot(eos_label, size, 0.0, float(label_bonus)) if label_bonus else total.raw
    return total.with_raw(tf.maximum(raw, IMPOSSIBLE))


def normalized(x: Tensor, input_type: str = "auto") -> Tensor:
    """A model's scores of the next label as log probabilities, with the labels last."""
    if input_type not in _INPUT_TYPES:
        raise unknown("input type", input_type, _INPUT_TYPES)
    if input_type != "auto" or ops.logits_of(x):
        return log_probs_of(x, "prob" if input_type == "auto" else input_type)
    x = x.with_last(x.require_feature_dim())
    return x.with_raw(ctc.log_probs_of(x.raw, "auto"))
