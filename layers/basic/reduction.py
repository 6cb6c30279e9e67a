"""Reductions."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from returnn_tf.base.errors import UserError
from returnn_tf.network import LayerContext, Mode, layer
from returnn_tf.network.options import as_list
from returnn_tf.network.spec import Plan
from returnn_tf.tensor import Dim, Tensor, ops


def _plan_reduce(options: dict[str, Any], mode: Mode) -> Plan:
    def is_static(axis: object) -> bool:
        name = str(axis).lower().partition(":")[0]
        return axis.size is not None if isinstance(axis, Dim) else name in ("f", "feature", "static", "dim", "-1")

    axes = as_list(options.get("axes")) + as_list(options.get("axis"))
    return Plan(options, whole_sequences=not all(map(is_static, axes)))


@layer("reduce", plan=_plan_reduce)
def reduce(
    ctx: LayerContext,
    x: Tensor,
    *,
    mode: str,
    axes: ops.AxisSpec = None,
    axis: ops.AxisSpec = None,
    keep_dims: bool = False,
    enforce_batch_dim_axis: int | None = None,
    use_time_mask: bool | None = None,
) -> Tensor:
    """The sum, mean, max, min, logsumexp, any, all, argmax or argmin over `axes`, padding left out."""
    if (axes is None) == (axis is None):
        raise UserError("give either 'axes' or 'axis'.")
    axes = axis if axes is None else axes
    # Numbers count from a batch-major layout.
    if enforce_batch_dim_axis is not None or any(isinstance(each, int) for each in as_list(axes)):
        x = ops.with_batch_at(x, enforce_batch_dim_axis or 0)
    dims = ops.find_dims(x, axes)
    y = ops.reduce(x, mode, dims, use_mask=use_time_mask is not False or ctx.run.mask_padding)
    if not keep_dims:
        return y
    kept = x.with_renamed({dim: ctx.new_dim(f"keep-dim-{x.axis(dim)}", 1) for dim in dims})
    raw = y.raw_as(kept.dims)
    return Tensor(raw, kept.dims, sparse_dim=y.sparse_dim, time_dim=kept.time_dim, feature_dim=kept.feature_dim)


@layer("reduce_out")
def reduce_out(ctx: LayerContext, x: Tensor, *, mode: str, num_pieces: int) -> Tensor:
    """Reduce each `num_pieces` neighbouring features to one. With "max" this is maxout."""
    features, pieces = x.require_feature_dim(), Dim(num_pieces, name="pieces")
    out_dim = ctx.new_dim("feature", (features.size or 0) // num_pieces)
    return ops.reduce(ops.split_dim(x, features, [out_dim, pieces]), mode, [pieces]).with_feature_dim(out_dim)


@layer("accumulate_mean")
def accumulate_mean(
    ctx: LayerContext,
    x: Tensor,
    *,
    exp_average: float,
    axes: ops.AxisSpec = "bt",
    initial_value: float | None = None,
    is_prob_distribution: bool | None = None,
) -> Tensor:
    """A running mean over `axes`, such as a label prior. After each training step it moves `exp_average` of the way.

    It starts from `initial_value`: by default 0 or, for a distribution, the uniform one.
    """
    dims = list(dict.fromkeys([*x.batch_dims, *ops.find_dims(x, axes)]))
    kept = x.dims_without(*dims)
    if initial_value is None:
        initial_value = 1 / (x.require_feature_dim().size or 1) if is_prob_distribution else 0.0
    variable = ctx.variable("mean_1", kept, initial_value, trainable=False)
    mean = Tensor(tf.convert_to_tensor(variable), kept)
    if ctx.run.train and all(node.common.trainable for node in ctx.node.lineage()):
        ctx.assign(variable, tf.stop_gradient(mean.raw + exp_average * (ops.reduce(x, "mean", dims).raw - mean.raw)))
    return mean
