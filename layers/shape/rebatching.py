"""Move an axis into the batch and out again, together with the lengths of the sequences."""

from __future__ import annotations

from typing import NamedTuple

from returnn_tf.base.errors import UserError
from returnn_tf.network import LayerContext
from returnn_tf.tensor import Dim, Tensor, ops


class _Origin(NamedTuple):
    batch: Dim
    moved: Dim
    time_dim: Dim
    row_time: Dim


def into_batch(ctx: LayerContext, x: Tensor, dim: Dim) -> Tensor:
    """Each entry along `dim` as a sequence of the batch, along a new time dim. Those of one example stay together."""
    run, batch, time_dim = ctx.run, ops.find_dim(x, "B"), x.require_time_dim()
    if others := ops.padded_dims(x.dims_without(time_dim)):
        raise UserError(f"only the time axis may have lengths here, but {others[0]} has them too.")
    rows, row_time = batch * dim, ctx.new_dim("time")
    sizes = ops.merge_dims(ops.ensure_dims(run.sizes(time_dim), batch, dim), [batch, dim], rows)
    run.bind(row_time, sizes, run.width(time_dim))
    run.memo(("origin", rows), lambda: _Origin(batch, dim, time_dim, row_time))
    return ops.merge_dims(x, [batch, dim], rows, at=batch).renamed({time_dim: row_time})


def out_of_batch(ctx: LayerContext, x: Tensor) -> tuple[Tensor, Dim, Dim]:
    """The inverse of `into_batch`, with the dim that was moved and the time dim. The lengths must not have changed."""
    rows = ops.find_dim(x, "B")

    def refuse() -> _Origin:
        raise UserError(f"no layer has moved an axis into the batch of {x}.")

    batch, dim, time_dim, row_time = ctx.run.memo(("origin", rows), refuse)
    x = ops.with_same_lengths(x, x.require_time_dim(), row_time).renamed({row_time: time_dim})
    return ops.split_dim(x, rows, [batch, dim]), dim, time_dim
