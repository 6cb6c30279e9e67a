"""The edit distance of a growing hypothesis, for optimal completion distillation (Sabour et al., 2019)."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from returnn_tf.base.errors import UserError
from returnn_tf.layers.alignment.rows import labels_of, unflattened
from returnn_tf.network import LayerContext, Mode, layer, single_step_dim
from returnn_tf.network.spec import Plan
from returnn_tf.tensor import Template, Tensor, ops

__all__ = ["edit_distance_table", "optimal_completions"]


def _first_row(like: Template) -> Tensor:
    return ops.positions(like.own_dims[0])


def _plan_table(options: dict[str, Any], mode: Mode) -> Plan:
    return Plan({"initial_output": _first_row, **options}, reads_target=True, stays_in_loop=True)


def _plan_completions(options: dict[str, Any], mode: Mode) -> Plan:
    return Plan(options, reads_target=True)


@layer("edit_distance_table", stateful=True, plan=_plan_table)
def edit_distance_table(
    ctx: LayerContext,
    x: Tensor,
    *,
    axis: ops.AxisSpec = single_step_dim,
    blank_idx: int | None = None,
    debug: bool = False,
) -> Tensor:
    """In a loop: the edit distance between the labels so far, `blank_idx` left out, and each prefix of the target.

    Give the whole sequence as the target, as in "layer:base:data:classes". `debug` prints each row.
    """
    if not ctx.step or x.own_dims or axis is not single_step_dim:
        raise UserError(f"this layer reads one label in each step of a loop, but its input is {x}.")
    target = _whole_target(ctx)
    prefixes = target.own_dims[0] + 1
    old = ctx.state("row", Template([*dict.fromkeys([*x.dims, *target.batch_dims]), prefixes], "int32"), _first_row)
    x, rows = ctx.builder.beams.follow(x, ctx.beam_dim), list(dict.fromkeys([*old.batch_dims, *x.dims]))
    row, label = ops.flatten(old, [rows, [prefixes]]), ops.flatten(x.cast(tf.int32), [rows])[:, None]
    substituted = row[:, :-1] + tf.cast(tf.not_equal(label, labels_of(target, rows)[0]), tf.int32)
    arriving = tf.concat([row[:, :1] + 1, tf.minimum(row[:, 1:] + 1, substituted)], 1)
    # From there, any number of the target's labels may be passed over at the cost of 1 each.
    positions = ops.positions(prefixes).raw
    new = positions + _running_minimum(arriving - positions)
    if blank_idx is not None:
        new = tf.where(tf.equal(label, blank_idx), row, new)
    table = _unless_ended(ctx, unflattened(new, [*rows, prefixes]), old)
    ctx.set_state("row", table)
    return _shown(ctx, ops.alias_dim(table, prefixes, ctx.common.out_dim), debug)


@layer("optimal_completions", whole_sequences=True, plan=_plan_completions)
def optimal_completions(ctx: LayerContext, x: Tensor, *, blank_idx: int | None = None, debug: bool = False) -> Tensor:
    """From `prev:` of an `edit_distance_table`: for each next label, the least edit distance that can still be had."""
    target = _whole_target(ctx)
    if x.dtype != "int32" or len(x.own_dims) != 1:
        raise UserError(f"a row of an 'edit_distance_table' is needed, not {x}.")
    rows, size = x.batch_dims, max((target.sparse_dim and target.sparse_dim.size) or 0, (blank_idx or 0) + 1)
    row, (labels, lengths) = ops.flatten(x, [rows, x.own_dims]), labels_of(target, rows)
    least = tf.reduce_min(tf.where(tf.sequence_mask(lengths + 1, tf.shape(row)[1]), row, tf.int32.max), 1)
    # A label is free if it follows one of the closest prefixes in the target. Any other is one more error.
    places = tf.where(tf.equal(row[:, :-1], least[:, None]) & tf.sequence_mask(lengths, tf.shape(labels)[1]))
    free = tf.stack([tf.cast(places[:, 0], tf.int32), tf.gather_nd(labels, places)], 1)
    costs = tf.tensor_scatter_nd_update(tf.ones([tf.size(least), size], tf.int32), free, tf.zeros_like(free[:, 0]))
    if blank_idx is not None:
        costs *= 1 - tf.one_hot(blank_idx, size, dtype=tf.int32)
    distances = unflattened(least[:, None] + costs, [*rows, ctx.new_dim("feature", size)])
    return _shown(ctx, _unless_ended(ctx, distances, unflattened(least, rows)), debug)


def _running_minimum(x: tf.Tensor) -> tf.Tensor:
    """Along the rows of `x` [N, L], over a window that doubles in each step."""
    columns = tf.range(tf.shape(x)[1])

    def widen(window: tf.Tensor, least: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        earlier = tf.gather(least, tf.maximum(columns - window, 0), axis=1)
        return 2 * window, tf.ensure_shape(tf.minimum(least, earlier), x.shape)

    return tf.while_loop(lambda window, _: window < tf.size(columns), widen, (1, x))[1]


def _whole_target(ctx: LayerContext) -> Tensor:
    target = ctx.targets()[0]
    if not target.sparse_dim or len(target.own_dims) != 1:
        hint = "In a loop, write it as 'layer:base:data:KEY'."
        raise UserError(f"the target must be a whole sequence of labels, not {target}.", hint)
    return target


def _unless_ended(ctx: LayerContext, new: Tensor, old: Tensor) -> Tensor:
    if not (ctx.step and ctx.step.ended and new.beam_dim):
        return new
    return ops.where(ctx.builder.beams.follow(ctx.step.ended, new.beam_dim), old, new).transposed(new.dims)


def _shown(ctx: LayerContext, x: Tensor, debug: bool) -> Tensor:
    if not debug:
        return x
    with tf.control_dependencies([tf.print(f"{ctx.node.path}:", x.raw)]):
        return x.with_raw(tf.identity(x.raw))
