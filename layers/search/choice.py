"""The choice layer: the true label in training, and one step of beam search otherwise."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from returnn_tf.base.blame import is_mistake
from returnn_tf.base.errors import UserError, unknown
from returnn_tf.network import LayerContext, Mode, layer
from returnn_tf.network.beams import Beam
from returnn_tf.network.callbacks import call_for
from returnn_tf.network.graph import Node
from returnn_tf.network.options import as_list
from returnn_tf.network.spec import Plan
from returnn_tf.nn.beam_pruning import IMPOSSIBLE, Candidates, best_labels, best_of, best_of_each, with_true_label
from returnn_tf.tensor import Dim, DimKind, Template, Tensor, batch_dim, ops

_INPUT_TYPES = ("prob", "log_prob", "logits", "regression")


def _plan(options: dict[str, Any], mode: Mode) -> Plan:
    search = mode.search if options.get("search") is None else options["search"]
    adds = mode.search if options.get("add_to_beam_scores") is None else options["add_to_beam_scores"]
    sampling = options.get("scheduled_sampling")
    if options.get("input_type", "prob") not in _INPUT_TYPES:
        raise unknown("input_type", options["input_type"], _INPUT_TYPES)
    if options.get("cheating") not in (None, False, True, "exclusive"):
        raise UserError(f"'cheating' is a bool or 'exclusive', not {options['cheating']!r}.")
    if isinstance(sampling, Mapping) and (others := sampling.keys() - {"gold_mixin_prob"}):
        raise unknown("option of scheduled_sampling", min(others), ["gold_mixin_prob"])
    if not (isinstance(options["beam_size"], int) and options["beam_size"] > 0):
        raise UserError(f"'beam_size' is a positive whole number, not {options['beam_size']!r}.")
    mixes = isinstance(sampling, Mapping) and bool(sampling.get("gold_mixin_prob"))
    reads_target = bool(options.get("cheating")) if search else mixes or not sampling
    sources = as_list(options["from"]) if search or adds or sampling else []
    extra = options.get("explicit_search_sources") or as_list(options.get("explicit_search_source"))
    options = options | {"from": sources, "search": search, "add_to_beam_scores": adds}
    options |= {"explicit_search_sources": extra if search else [], "explicit_search_source": None}
    return Plan(options, reads_target=reads_target, stays_in_loop=search or adds)


def beam_size_of(node: Node) -> int | None:
    """The size of the beam that a node makes, if it is a choice that searches."""
    options = node.options
    searches = node.spec.function is choice and options["search"] and options.get("input_type") != "regression"
    return options["beam_size"] if searches else None


@layer("choice", plan=_plan)
def choice(
    ctx: LayerContext,
    *sources: Tensor,
    beam_size: int,
    input_type: str = "prob",
    search: bool | None = None,
    add_to_beam_scores: bool | None = None,
    length_normalization: bool = True,
    length_normalization_exponent: float = 1.0,
    prob_scale: float = 1.0,
    base_beam_score_scale: float = 1.0,
    random_sample_scale: float = 0.0,
    custom_score_combine: Callable[..., tf.Tensor] | None = None,
    source_beam_sizes: Sequence[int] | None = None,
    explicit_search_sources: Sequence[Tensor] | Mapping[str, Tensor] | None = None,
    explicit_search_source: Tensor | None = None,
    keep_beams: bool = False,
    cheating: bool | str = False,
    scheduled_sampling: bool | Mapping[str, float] = False,
) -> Tensor:
    """The next label: the target's, a sample (`scheduled_sampling`) or, in a search, those of the best hypotheses.

    With several sources there is a label for each, as "<layer>/out_0", "<layer>/out_1", ... See docs/guide/search.md.
    `explicit_search_sources` are further layers for `custom_score_combine` to read, built only in a search.
    """
    scoring = _Scoring(prob_scale, base_beam_score_scale, random_sample_scale, custom_score_combine)
    is_regression = input_type == "regression"
    scores = [x if is_regression else log_probs_of(x, input_type) for x in sources]
    if search and is_regression:
        labels = scores
    elif search:
        exponent = length_normalization_exponent if length_normalization else None
        labels = _search(ctx, scores, beam_size, scoring, exponent, source_beam_sizes, keep_beams, cheating)
    else:
        labels = [_sample(ctx, scores[0], scheduled_sampling, is_regression)] if scheduled_sampling else ctx.targets()
        if add_to_beam_scores and not is_regression and scores[0].beam_dim:
            if length_normalization:
                raise UserError("a choice that follows its target in a search needs 'length_normalization': False.")
            labels = [_force(ctx, scores[0], labels[0], scoring)]
    for index, each in enumerate(labels):
        ctx.provide(f"out_{index}", each)
    return labels[0]


@dataclasses.dataclass(frozen=True)
class _Scoring:
    """How the score of a label [batch, beam, labels] and that of its hypothesis [batch, beam] make the new one."""

    prob_scale: float
    base_scale: float
    noise_scale: float
    custom: Callable[..., tf.Tensor] | None

    @property
    def keeps_order(self) -> bool:
        """Whether the best labels of a hypothesis are its most probable ones."""
        return self.prob_scale > 0 and not self.noise_scale and not self.custom

    def __call__(self, ctx: LayerContext, labels: tf.Tensor, base: tf.Tensor, ended: tf.Tensor) -> tf.Tensor:
        if self.custom:
            try:
                return _combined_by_config(ctx, self.custom, labels, base, ended)
            except Exception as error:
                # While shapes are being found, the function may stumble over a source that is not known yet.
                if not (ctx.builder.is_scratch and is_mistake(error)):
                    raise
        total = self.prob_scale * labels if self.prob_scale else tf.zeros_like(labels)
        if self.base_scale:
            total += self.base_scale * base[..., None]
        if self.noise_scale:
            uniform = tf.random.stateless_uniform(tf.shape(labels), ctx.random_seed(), 1e-20, 1)
            total -= self.noise_scale * tf.math.log(-tf.math.log(uniform))
        return total


def _combined_by_config(
    ctx: LayerContext, combine: Callable[..., tf.Tensor], labels: tf.Tensor, base: tf.Tensor, ended: tf.Tensor
) -> tf.Tensor:
    """The function sees only the live hypotheses: in the first step, one. What it forbids may be -inf."""
    beam_dim, beam, _ = _base(ctx)
    size = base.shape[1]
    live = size if beam.live is None else beam.live
    with call_for(ctx, beam_dim) as call:
        classes = ctx.get(ctx.node.sources[0]).feature_dim
        scores = combine(
            layer=call.layer(output=Template([call.batch_dim], "int32", sparse_dim=classes)),
            scores_in=labels[:, :live],
            scores_base=base[:, :live, None],
            end_flags=ended[:, :live],
            t=ctx.step.count if ctx.step else None,
            batch_dim=tf.shape(base)[0],
            scores_beam_in=size,
            base_beam_in=live,
        )
    scores = tf.pad(tf.maximum(scores, 2 * IMPOSSIBLE), [[0, 0], [0, size - live], [0, 0]])
    return tf.ensure_shape(scores, labels.shape)


def log_probs_of(x: Tensor, input_type: str) -> Tensor:
    """The input of a choice as log probabilities, with the labels last."""
    classes = x.require_feature_dim()
    if logits := x if input_type == "logits" else ops.logits_of(x) if input_type == "prob" else None:
        return ops.softmax(logits, classes, log=True)
    return (ops.log_of(x) if input_type == "prob" else x).with_last(classes)


def _base(ctx: LayerContext) -> tuple[Dim, Beam, tf.Tensor]:
    """The beam that a choice continues, and which of its hypotheses have ended."""
    step, beams = ctx.step, ctx.builder.beams
    if step and step.beam_dim and step.ended:
        return step.beam_dim, beams[step.beam_dim], beams.follow(step.ended, step.beam_dim).raw
    if step:
        raise UserError("a choice cannot search inside a masked or nested unit.", "Move it to the loop's own unit.")
    dim = ctx.beam_dim or ctx.new_dim("no-beam", 1, DimKind.BEAM)
    beam = beams.get(dim) or Beam(ops.full(Template([batch_dim, dim], "float32"), 0))
    return dim, beam, tf.zeros_like(beam.scores.raw, tf.bool)


def _per_hypothesis(ctx: LayerContext, x: Tensor, beam_dim: Dim) -> tf.Tensor:
    """The values [batch, beam] or [batch, beam, features]."""
    x = ctx.builder.beams.follow(x, beam_dim)
    return ops.expand_to(x, [batch_dim, beam_dim, *filter(None, [x.feature_dim])]).raw


def _best(ctx: LayerContext, log_probs: Tensor, count: int, beam_dim: Dim) -> tuple[tf.Tensor, tf.Tensor]:
    """The scores and the labels [batch, beam, count] of each hypothesis's best labels."""
    return best_labels(log_probs, count, lambda x: _per_hypothesis(ctx, x, beam_dim))


def _search(
    ctx: LayerContext,
    log_probs: Sequence[Tensor],
    size: int,
    scoring: _Scoring,
    exponent: float | None,
    source_sizes: Sequence[int] | None,
    keep_beams: bool,
    cheating: bool | str,
) -> list[Tensor]:
    base_dim, base, ended = _base(ctx)
    raws = [_per_hypothesis(ctx, x, base_dim) for x in log_probs]
    if cheating and (len(raws) > 1 or keep_beams):
        raise UserError("'cheating' works neither with several sources nor with 'keep_beams'.")
    is_watched = ctx.common.control_dependencies_on_output is not None
    if len(raws) == 1 and (cheating or is_watched or not scoring.keeps_order):
        candidates = Candidates.all(raws[0])
    else:
        sizes = source_sizes or [size] * len(raws)
        if len(sizes) != len(raws):
            raise UserError(f"'source_beam_sizes' has {len(sizes)} entries for {len(raws)} sources.")
        candidates = Candidates.combined([_best(ctx, *each, base_dim) for each in zip(log_probs, sizes, strict=True)])
    candidates = candidates.after_end(ended)

    base_scores = base.scores.raw
    if exponent is not None and ctx.step:
        # Keeps a hypothesis that has ended comparable with those that still collect scores.
        count = tf.cast(ctx.step.count, tf.float32)
        base_scores *= tf.where(ended, ((count + 1) / tf.maximum(count, 1)) ** exponent, 1.0)
    live = base_dim.size if base.live is None else base.live
    is_real = (tf.range(base_dim.size) < live) & (base.scores.raw > IMPOSSIBLE / 2)
    scores = tf.where(is_real[..., None], scoring(ctx, candidates.scores, base_scores, ended), 2 * IMPOSSIBLE)
    if is_watched:
        for name, raw in {"in": candidates.scores, "base": base_scores[..., None], "combined": scores}.items():
            ctx.provide(f"search_scores_{name}", Tensor(raw, [batch_dim, base_dim, ctx.new_dim(name, raw.shape[-1])]))
    if cheating:
        labels = ops.expand_to(ctx.targets()[0], [batch_dim]).cast(tf.int32).raw
        parents = base.sources.raw if base.sources and not base.last_is_true else None
        picks = with_true_label(scores, size, labels, parents, live, exclusive=cheating == "exclusive")
    else:
        picks = best_of_each(scores, size, live) if keep_beams else best_of(scores, size)

    dims = [batch_dim, ctx.new_dim("beam", size, DimKind.BEAM)]
    parent = base_dim if base_dim in ctx.builder.beams else None
    beam = Beam(
        Tensor(picks.scores, dims), parent, Tensor(picks.sources, dims), None, exponent is not None, bool(cheating)
    )
    _begin_beam(ctx, dims[1], beam)
    classes = [x.feature_dim for x in log_probs]
    return [Tensor(raw, dims, sparse_dim=dim) for raw, dim in zip(candidates.labels_of(picks), classes, strict=True)]


def _force(ctx: LayerContext, log_probs: Tensor, labels: Tensor, scoring: _Scoring) -> Tensor:
    """Add the score of the given labels to each hypothesis."""
    base_dim, base, ended = _base(ctx)
    dims, raw = [batch_dim, ctx.new_dim("beam", base_dim.size, DimKind.BEAM)], _per_hypothesis(ctx, labels, base_dim)
    chosen = tf.gather(_per_hypothesis(ctx, log_probs, base_dim), raw[..., None], batch_dims=2)
    scores = scoring(ctx, tf.where(ended[..., None], 0.0, chosen), base.scores.raw, ended)[..., 0]
    same = ops.expand_to(ops.positions(dims[1]), dims)
    _begin_beam(ctx, dims[1], Beam(Tensor(scores, dims), base_dim, same, base.live, last_is_true=base.last_is_true))
    return Tensor(raw, dims, sparse_dim=labels.sparse_dim)


def _begin_beam(ctx: LayerContext, dim: Dim, beam: Beam) -> None:
    ctx.builder.beams[dim] = beam
    if ctx.step:
        ctx.step.beam_dim = dim


def _sample(ctx: LayerContext, x: Tensor, options: bool | Mapping[str, float], is_regression: bool) -> Tensor:
    outer = x.dims_without(x.feature_dim)
    if not is_regression:
        flat = ops.flatten(x, [outer, [x.require_feature_dim()]])
        drawn = tf.random.stateless_categorical(flat, 1, ctx.random_seed(), tf.int32)
        x = Tensor(ops.unflatten(drawn, outer), outer, sparse_dim=x.feature_dim)
    if not isinstance(options, Mapping) or not options.get("gold_mixin_prob"):
        return x
    draws = tf.random.stateless_uniform([x.width(dim) for dim in outer], ctx.random_seed())
    return ops.where(Tensor(draws < options["gold_mixin_prob"], outer), ctx.targets()[0].cast(x.dtype), x)
