"""Beam search over a closed body that scores the next label, with the hypotheses along an ordinary axis."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from returnn_tf import nn
from returnn_tf.base.errors import UserError
from returnn_tf.layers.control.regions import with_dims
from returnn_tf.layers.search.independence import region_is_independent
from returnn_tf.network import LayerContext, Mode, layer
from returnn_tf.network.graph import Region
from returnn_tf.network.spec import Plan, RegionPlan
from returnn_tf.nn.beam_pruning import IMPOSSIBLE
from returnn_tf.tensor import Dim, Template, Tensor, ops
from returnn_tf.tensor.ops.control import raw_loop
from returnn_tf.tensor.target import Site


class _Hypotheses(NamedTuple):
    """All begin with the axes [sequences..., beam]. `steps` counts the end label, and `length` does not."""

    history: list[tf.Tensor]  # along the steps: the labels and, if they are recorded, the log probabilities of all
    log_prob: tf.Tensor
    steps: tf.Tensor
    length: tf.Tensor
    ended: tf.Tensor


def _plan(options: dict[str, Any], mode: Mode) -> Plan:
    results = [options["log_probs"], *(following for _, following in options["state"].values())]
    return Plan(options, regions={"body": RegionPlan([*options["inputs"], *options["state"]], results)})


@layer("beam_search", whole_sequences=True, plan=_plan)
def beam_search(
    ctx: LayerContext,
    *,
    initial: Mapping[str, Tensor],
    inputs: Mapping[str, Tensor],
    body: Region,
    state: Mapping[str, tuple[Sequence[Dim], str]],
    label: str,
    log_probs: str,
    vocab_dim: Dim,
    eos_label: int,
    max_seq_len: Tensor,
    length_normalization_exponent: float = 0.0,
    lengths: Mapping[Dim, tuple[str, str]] | None = None,
    state_paths: Mapping[str, str] | None = None,
    out_spatial_dim: Dim | None = None,
    recorded_steps: int | None = None,
) -> Tensor:
    """The best label sequences, without `eos_label`, under the layer `log_probs` of `body`, best first.

    `initial`, `inputs`, `state` and `lengths` are those of `while_loop`. The state `label` has the dims of the
    sequences and, last, the beam. The search puts each hypothesis's last label there, and reorders all state that has
    these dims. An export names the state by `state_paths`. The parts are "log_prob", the sum over as many labels as
    "steps" says, and "scores", which is `log_prob / steps ** length_normalization_exponent`.

    With `recorded_steps`, the search stops after so many. The parts "step_labels" and "step_log_probs" then hold what
    each final hypothesis chose in each of its steps, and from which scores. Checks compare other decoders with that.
    """
    if not 0 <= eos_label < (vocab_dim.size or 0):
        raise UserError(f"'eos_label' is {eos_label}, which is no label of {vocab_dim}.")
    run, dims, history_dim = ctx.run, list(initial[label].dims), Dim(name="history")
    beam_dim, beam_in_body = dims[-1], state[label][0][-1]
    limit = max_seq_len.raw_as(dims)
    skips_ended = len(dims) == 2 and region_is_independent(body.order, dims)

    def is_at_limit(length: tf.Tensor) -> tf.Tensor:
        is_reached = tf.cast(length, limit.dtype) >= limit
        return is_reached | (length >= recorded_steps) if recorded_steps else is_reached

    def length_weights(steps: tf.Tensor) -> tf.Tensor:
        return tf.cast(tf.maximum(steps, 1), tf.float32) ** -length_normalization_exponent

    def advance(old: _Hypotheses, scores: Tensor) -> tuple[_Hypotheses, Tensor, tf.Tensor]:
        """The new hypotheses, the old ones that they continue, and their labels."""
        steps = old.steps + tf.cast(~old.ended, tf.int32)
        totals, sources, chosen = nn.beam_step(
            scores,
            Tensor(old.log_prob, dims),
            Tensor(old.ended, dims),
            beam_dim=beam_dim,
            vocab_dim=vocab_dim,
            end_label=eos_label,
            weights=Tensor(length_weights(steps), dims) if length_normalization_exponent else None,
        )
        log_prob, origins, labels = (x.raw_as(dims) for x in (totals, sources, chosen))
        follow = functools.partial(tf.gather, indices=origins, batch_dims=len(dims) - 1)
        steps, length, ended = map(follow, (steps, old.length, old.ended))
        goes_on = ~ended & tf.not_equal(labels, eos_label) & (log_prob > IMPOSSIBLE)
        length += tf.cast(goes_on, tf.int32)
        frames = [labels, follow(scores.raw_as([*dims, vocab_dim]))] if recorded_steps else [labels]
        history = [
            tf.concat([follow(before), tf.expand_dims(frame, len(dims))], len(dims))
            for before, frame in zip(old.history, frames, strict=True)
        ]
        return _Hypotheses(history, log_prob, steps, length, ~goes_on | is_at_limit(length)), sources, labels

    def step(index: tf.Tensor, old: _Hypotheses, raws: Mapping[str, tf.Tensor]) -> tuple[Any, ...]:
        with run.scope(index), run.at(site_of_step(ctx, index, beam_in_body)):
            active = Tensor(~old.ended & (old.log_prob > IMPOSSIBLE), dims) if skips_ended else None
            given = {**inputs, **with_dims(raws, state, lengths)}
            layers = ctx.builder.build_region(body, given, is_loop=True, active=active)
            layers = {name: x.renamed({beam_in_body: beam_dim}) for name, x in layers.items()}
            if set(layers[log_probs].dims) != {*dims, vocab_dim}:
                raise UserError(f"'log_probs' must have the dims {[*dims, vocab_dim]}, but is {layers[log_probs]}.")
            new, sources, labels = advance(old, layers[log_probs])
            following = {
                name: reordered(laid_out(layers[following_name], own_dims), beam_dim, sources)
                for name, (own_dims, following_name) in state.items()
                if name != label
            }
        return index + 1, new, following | {label: labels}

    histories = [Template([*dims, history_dim], "int32")]
    if recorded_steps:
        histories.append(Template([*dims, history_dim, vocab_dim], "float32"))
    zeros = ops.full(Template(dims, "int32"), 0).raw
    # At first only one hypothesis counts, so that the others do not repeat it.
    first_log_prob = tf.cast(zeros, tf.float32) + tf.one_hot(0, run.width(beam_dim), 0.0, IMPOSSIBLE)
    first = _Hypotheses([ops.full(like, 0).raw for like in histories], first_log_prob, zeros, zeros, is_at_limit(zeros))
    count, last, _ = raw_loop(
        lambda index, hypotheses, raws: ~tf.reduce_all(hypotheses.ended),
        step,
        (tf.constant(0), first, {name: initial[name].raw for name in state}),
        (
            _shape([]),
            _Hypotheses([_shape(like.dims) for like in histories], *[_shape(dims)] * 4),
            {name: _shape(own_dims) for name, (own_dims, _) in state.items()},
        ),
    )
    is_real = (last.log_prob > IMPOSSIBLE) | tf.math.is_nan(last.log_prob)  # NaN stays, so that it is reported.
    scores = last.log_prob * length_weights(last.steps) if length_normalization_exponent else last.log_prob
    ctx.provide("scores", Tensor(tf.where(is_real, scores, IMPOSSIBLE), dims))
    ctx.provide("log_prob", Tensor(last.log_prob, dims))
    ctx.provide("steps", Tensor(last.steps, dims))
    if recorded_steps:
        run.bind(history_dim, Tensor(tf.where(is_real, last.steps, 0), dims), count)
        for part, like, raw in zip(["step_labels", "step_log_probs"], histories, last.history, strict=True):
            ctx.provide(part, Tensor.of(like, raw))
    spatial_dim = out_spatial_dim or ctx.new_dim("hypothesis")
    run.bind(spatial_dim, Tensor(tf.where(is_real, last.length, 0), dims))
    found = last.history[0][..., : run.width(spatial_dim)]
    return Tensor(found, [*dims, spatial_dim], sparse_dim=vocab_dim, time_dim=spatial_dim)


def _shape(dims: Sequence[Dim]) -> tf.TensorShape:
    return tf.TensorShape([dim.size for dim in dims])


def laid_out(x: Tensor, dims: Sequence[Dim]) -> Tensor:
    """The kernels of a search may give the axes in another order than the trace that has fixed those of the state."""
    return x.transposed(dims) if set(x.dims) == set(dims) else x


def reordered(x: Tensor, beam_dim: Dim, sources: Tensor) -> tf.Tensor:
    """For each new hypothesis the state of the one that it continues. What hypotheses share stays in place."""
    return ops.gather(x, beam_dim, sources).raw_as(x.dims) if set(sources.dims) <= set(x.dims) else x.raw


def site_of_step(ctx: LayerContext, index: tf.Tensor, beam_dim: Dim) -> Site:
    """A search in a graph for RASR counts as a plain loop, whose ops need no library."""
    if ctx.run.target.ops == "rasr":
        return ctx.run.site
    return Site(ctx.run.site.is_scratch, index, is_search=True, beam_dim=beam_dim)
