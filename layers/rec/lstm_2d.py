"""The two-dimensional LSTM over all pairs of a source and a target frame (Bahar et al., 2018)."""

from __future__ import annotations

import tensorflow as tf

from returnn_tf.base.errors import UserError, unknown
from returnn_tf.layers.rec.cells import State
from returnn_tf.network import LayerContext, layer
from returnn_tf.network.initializers import InitSpec
from returnn_tf.tensor import Dim, Template, Tensor, ops

_POOLINGS = ("last", "max", "average", "weighted")


@layer("twod_lstm", stateful=True)
def twod_lstm(
    ctx: LayerContext,
    *sources: Tensor,
    pooling: str = "last",
    forward_weights_init: InitSpec | None = None,
    recurrent_weights_init: InitSpec | None = None,
) -> Tensor:
    """An LSTM whose cell for a pair of frames continues the cells one source and one target frame earlier.

    The sources are the source sequence and the target, which in a loop is one frame. For each target frame, the outputs
    along the source are reduced by `pooling`: "last", "max", "average" or "weighted", which is attention.
    """
    if len(sources) != 2:
        raise UserError(f"this layer takes two sources, not {len(sources)}.")
    if pooling not in _POOLINGS:
        raise unknown("pooling", pooling, _POOLINGS)
    source, target = sources
    out_dim, columns, time_dim = ctx.out_dim(), source.require_time_dim(), ctx.sequence_dim(target)
    gates_dim, sizes = 5 * out_dim, [x.require_feature_dim().size or 0 for x in sources]

    def weights(name: str, *shape: Dim | int) -> tf.Tensor:
        return ctx.param(f"rec-twod/{name}", shape, recurrent_weights_init or forward_weights_init or "xavier")

    rows = ctx.new_dim("rows", time_dim.size if time_dim else 1)
    framed = (
        ops.alias_dim(ops.ensure_dims(target, time_dim), time_dim, rows) if time_dim else ops.ensure_dims(target, rows)
    )
    like = Template([*dict.fromkeys([*source.batch_dims, *framed.batch_dims]), columns, out_dim], "float32")
    above = [ops.full(like, 0) if time_dim else ctx.state(name, like) for name in "ch"]
    outer = list(dict.fromkeys([*like.batch_dims, *above[0].batch_dims]))
    parts = zip([source, framed], tf.split(weights("W_re", sum(sizes), gates_dim), sizes), [columns, rows], strict=True)
    by_column, by_row = (
        ops.flatten(ops.project(ops.masked(x), w, gates_dim), [[dim], outer, [gates_dim]]) for x, w, dim in parts
    )
    grids = _fill_grid(
        by_column,
        by_row,
        tf.concat([weights("Vh_re", out_dim, gates_dim), weights("Vv_re", out_dim, gates_dim)], 0),
        ops.flatten(ctx.run.sizes(columns), [outer]),
        tuple(ops.flatten(each, [[columns], outer, [out_dim]]) for each in above),
    )
    dims = [rows, columns, *outer, out_dim]
    c, h = (Tensor(ops.unflatten(grid, dims), dims, feature_dim=out_dim) for grid in grids)
    if pooling == "weighted":
        query = ops.project(framed, weights("W_att", sizes[1], out_dim), out_dim)
        y = ops.dot(ops.softmax(ops.dot(query, h, [out_dim]), columns), h, [columns])
    elif pooling == "last":
        y = ops.gather_within(h, columns, ops.elementwise(tf.subtract, ctx.run.sizes(columns), 1))
    else:
        y = ops.reduce(h, "max" if pooling == "max" else "mean", [columns])
    if time_dim:
        return y.transposed([rows, *outer, out_dim]).renamed({rows: time_dim})
    for name, grid in [("c", c), ("h", h)]:
        ctx.set_state(name, ops.squeeze(grid, [rows]).with_first(*outer))
    return ops.squeeze(y, [rows])


def _fill_grid(by_column: tf.Tensor, by_row: tf.Tensor, weights: tf.Tensor, lengths: tf.Tensor, above: State) -> State:
    """The states c and h [rows, columns, N, size], below a row whose states are `above`.

    The cells of one anti-diagonal do not depend on each other, so each step computes one cell of every row.
    """
    num_rows, num_columns = tf.shape(by_row)[0], tf.shape(by_column)[0]
    by_column, by_row, *tops = (ops.never_empty(each, [0]) for each in (by_column, by_row, *above))
    width, rows = tf.shape(by_column)[0], tf.range(tf.shape(by_row)[0])

    def step(left: State, diagonal: tf.Tensor) -> State:
        column = diagonal - rows
        inside = tf.clip_by_value(column, 0, width - 1)
        c_up, h_up = (tf.concat([top[inside[0]][None], old[:-1]], 0) for top, old in zip(tops, left, strict=True))
        gates = by_row + tf.gather(by_column, inside) + tf.concat([left[1], h_up], -1) @ weights
        *opened, candidate = tf.split(gates, 5, -1)
        gate_in, forget, share, gate_out = map(tf.sigmoid, opened)
        c = gate_in * tf.tanh(candidate) + forget * (share * c_up + (1 - share) * left[0])
        c = tf.where(((column[:, None] >= 0) & (column[:, None] < lengths))[..., None], c, 0.0)
        return tuple(tf.ensure_shape(each, left[0].shape) for each in (c, gate_out * tf.tanh(c)))

    zeros = tf.zeros_like(by_row[..., : weights.shape[0] // 2])
    diagonals = tf.scan(step, tf.range(width + tf.size(rows) - 1), (zeros, zeros))
    places = rows[:, None] + tf.range(num_columns)
    return tuple(tf.gather(tf.transpose(each, [1, 0, 2, 3]), places, batch_dims=1)[:num_rows] for each in diagonals)
