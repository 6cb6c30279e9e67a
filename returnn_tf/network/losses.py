"""From the terms that a loss function returns to the sums that training and the log use."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from types import SimpleNamespace

import tensorflow as tf

from returnn_tf.network.callbacks import call_for
from returnn_tf.network.context import LayerContext
from returnn_tf.network.exclusions import Exclusion, exclusions_behind, left_out
from returnn_tf.network.graph import Ref
from returnn_tf.network.options import LossOptions
from returnn_tf.tensor import Dim, LossValue, Template, Tensor, batch_dim, ops

_ARITHMETIC = {"cast", "combine", "copy", "eval", "identity", "length", "reduce", "activation"}
"""The layers by which a config sums or averages a loss over the batch itself."""


@dataclasses.dataclass(frozen=True)
class LossTerms:
    """A loss's values for each frame or sequence, not yet masked. `counters` are further things to add up and log.

    Reports divide by the sum of `count`, if there is one.
    """

    score: Tensor | None = None
    error: Tensor | None = None
    counters: dict[str, Tensor] = dataclasses.field(default_factory=dict)
    count: Tensor | None = None


def with_custom_count(ctx: LayerContext, terms: LossTerms, options: LossOptions) -> LossTerms:
    """`terms` with the count that the options of any loss may give."""
    factor = options.custom_norm_factor
    if not options.custom_inv_norm_factor and factor is None:
        return terms
    exclusions = exclusions_behind(terms.score, terms.error)

    def call_factor(ctx: LayerContext) -> Tensor:
        assert callable(factor)
        with call_for(ctx) as call:
            output, *targets = (call.show(call.get(ref)) for ref in ctx.node.sources)
            known = {"output": output, "layer": call.layer(ctx.node.sources[0])}
            result = factor(self=SimpleNamespace(target=targets[0] if targets else None, **known), **known)
        return Tensor(1 / tf.cast(result, tf.float32))

    if options.custom_inv_norm_factor:
        count = by_sequence(ctx, ctx.node.mentions["custom_inv_norm_factor"], exclusions)
    elif not callable(factor):
        count = Tensor(1 / tf.cast(factor, tf.float32))
    elif _are_by_sequence(exclusions):
        count = _on_kept_sequences(ctx, ctx.node.sources, exclusions, call_factor)
    else:
        count = call_factor(ctx)
    return dataclasses.replace(terms, count=count)


def by_sequence(ctx: LayerContext, ref: Ref, exclusions: Sequence[Exclusion]) -> Tensor:
    """A layer's output, as a term of a loss from which sequences are excluded.

    If layers have summed or averaged it over the batch, they are built once more on the other sequences alone, and
    each of those gets an equal share of the result. Any other output stays as it is.
    """
    x, values = ctx.get(ref), ctx.builder.values
    if not _are_by_sequence(exclusions) or batch_dim in x.dims:
        return x
    inputs: dict[Ref, None] = {}
    layers: dict[Ref, None] = {}

    def is_affected(ref: Ref) -> bool:
        return ref in values and any(each.reaches(values[ref].raw) for each in exclusions)

    def collect(ref: Ref) -> bool:
        """Notes what has to be built again for `ref`. Returns whether that takes the excluded sequences out of it."""
        node = ref.node
        if ref in layers or ref not in values:
            return True
        if batch_dim in values[ref].dims:
            inputs[ref] = None
            return True
        is_origin = is_affected(ref) and not any(map(is_affected, node.needs))
        if ref.part or node.owner or node.spec.name not in _ARITHMETIC or is_origin:
            return not is_affected(ref)
        works = all(map(collect, node.needs))
        layers[ref] = None
        return works

    def rebuild(ctx: LayerContext) -> Tensor:
        for each in layers:
            ctx.builder.build(each.node)
        return ctx.get(ref)

    if not collect(ref) or not (inputs or any(each.node.spec.name == "length" for each in layers)):
        return x
    return _on_kept_sequences(ctx, list(inputs), exclusions, rebuild)


def _are_by_sequence(exclusions: Sequence[Exclusion]) -> bool:
    return bool(exclusions) and all(batch_dim in each.sequences.dims for each in exclusions)


def _on_kept_sequences(
    ctx: LayerContext, inputs: Sequence[Ref], exclusions: Sequence[Exclusion], compute: Callable[[LayerContext], Tensor]
) -> Tensor:
    """[B]: equal shares of the sum of what `compute` gives if the layers `inputs` lack the excluded sequences."""
    is_kept = ~left_out(exclusions, [batch_dim]).raw
    # An empty batch would give a mean of NaN, and with it such a gradient.
    rows = tf.where(is_kept | ~tf.reduce_any(is_kept))[:, 0]
    size, builder = tf.size(rows), ctx.builder.child()
    restrict = functools.partial(ops.batch_rows, rows=rows)
    known = ctx.builder.values
    builder.values.update({ref: restrict(known[ref]) for ref in (*inputs, *builder.looked_up) if ref in known})
    with ctx.run.scope(restrict=restrict):
        ctx.run.bind(batch_dim, Tensor(size), size)
        total = _total(compute(LayerContext(builder, ctx.node)))
    return Tensor(tf.where(is_kept, total / tf.cast(size, tf.float32), 0.0), [batch_dim])


def summed(terms: LossTerms, counted: Template, scale: float, normalized: bool) -> LossValue:
    """Add the terms up. Reports divide by the number of frames of `counted`, or of its sequences if it has no time."""
    time = [counted.time_dim] if counted.time_dim else []
    if exclusions := exclusions_behind(terms.score, terms.error):
        count = terms.count or ops.ensure_dims(ops.count_frames(time), *counted.batch_dims)
        terms = _without(exclusions, dataclasses.replace(terms, count=count))
    return LossValue(
        score=terms.score and _total(terms.score),
        error=terms.error and _total(terms.error),
        count=_total(terms.count or ops.count_frames([*counted.batch_dims, *time])),
        scale=scale,
        normalized=normalized,
        counters={name: _total(values) for name, values in terms.counters.items()},
    )


def _without(exclusions: Sequence[Exclusion], terms: LossTerms) -> LossTerms:
    """`terms`, which have a count, with 0 for the excluded sequences, and with a counter for each reason."""
    score, error, count = (x and x.cast(tf.float32) for x in (terms.score, terms.error, terms.count))
    value = score or error
    assert value and count
    rows = _common_dims([each.sequences for each in exclusions])
    rows = _common_dims([Template(rows, "bool"), *(x for x in (score, error, count) if x and set(x.dims) & set(rows))])
    mask = left_out(exclusions, rows)

    def can_separate(x: Tensor) -> bool:
        return bool(rows) and set(rows) <= set(x.dims)

    if not can_separate(count):
        # If config code has averaged the loss over the batch, the zeros have made it too small by this factor.
        kept_share = 1 - tf.math.divide_no_nan(_total(mask), _total(ops.count_frames(rows)))
        count = Tensor(_total(count) * (tf.sign(kept_share) if can_separate(value) else kept_share))
    if not can_separate(value) and not all(each.is_zero for each in exclusions):
        message = "a sequence has no alignment, and cannot be left out because the loss has lost its batch axis."
        with tf.control_dependencies([tf.debugging.Assert(~tf.reduce_any(mask.raw), [message])]):
            count = count.with_raw(tf.identity(count.raw))
    score, error, count = (ops.where(mask, 0.0, x) if x and can_separate(x) else x for x in (score, error, count))
    if diverged := [_total(each.diverged) for each in exclusions if each.diverged]:
        infinity = tf.where(tf.add_n(diverged) > 0, math.inf, 0.0)
        score, error = (x and Tensor(_total(x) + infinity) for x in (score, error))
    reasons = {each.reason: [other for other in exclusions if other.reason == each.reason] for each in exclusions}
    counters = {reason: left_out(group, rows) for reason, group in reasons.items()}
    return LossTerms(score, error, terms.counters | counters, count)


def _common_dims(templates: Sequence[Template]) -> list[Dim]:
    return [dim for dim in templates[0].dims if all(dim in each.dims for each in templates)]


def _total(x: Tensor) -> tf.Tensor:
    return tf.reduce_sum(ops.masked(x.cast(tf.float32)).raw)
