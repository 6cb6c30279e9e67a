"""Layers that make values: constants, variables and lengths."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from returnn_tf.base.errors import UserError
from returnn_tf.network import LayerContext, layer
from returnn_tf.network.initializers import InitSpec, parse_initializer
from returnn_tf.tensor import Dim, DimKind, Tensor, batch_dim, ops
from returnn_tf.tensor.run import TypedInitializer


def _dims(ctx: LayerContext, shape: Sequence[Dim | int]) -> list[Dim]:
    return [size if isinstance(size, Dim) else ctx.new_dim(f"shape{axis}", size) for axis, size in enumerate(shape)]


@layer("constant")
def constant(
    ctx: LayerContext,
    *,
    value: Any = 0.0,
    shape: Sequence[Dim | int] | None = None,
    dtype: str | None = None,
    with_batch_dim: bool = False,
    sparse_dim: Dim | None = None,
    feature_dim: Dim | None = None,
    shape_deps: Sequence[Tensor] = (),
) -> Tensor:
    """A number or a string everywhere in `shape`, or an array of that shape. The layers `shape_deps` have its dims."""
    array = np.asarray(value)
    dtype = dtype or {"f": "float32", "i": "int32", "U": "string", "S": "string"}.get(
        array.dtype.kind, array.dtype.name
    )
    raw, dims = tf.constant(array if dtype == "string" else array.astype(dtype)), _dims(ctx, shape or array.shape)
    raw = raw if array.ndim or not dims else tf.fill([ctx.run.width(dim) for dim in dims], raw)
    y = Tensor(raw, dims, sparse_dim=sparse_dim, feature_dim=feature_dim)
    return ops.ensure_dims(y, batch_dim) if with_batch_dim else y


@layer("variable")
def variable(
    ctx: LayerContext,
    *,
    shape: Sequence[Dim | int],
    init: InitSpec | None = None,
    param_name: str | None = None,
    dtype: str = "float32",
    add_batch_axis: bool = False,
    add_time_axis: bool = False,
    non_critical_for_restore: bool = False,
    saveable: bool = True,
) -> Tensor:
    """A parameter, which by default is 0 and has the layer's name again. An added time axis has the size 1.

    With `non_critical_for_restore`, a checkpoint may lack it. One of integers or bools is not trained. One that is
    neither `trainable` nor `saveable` is a constant, which no checkpoint has.
    """
    dims, name, init = _dims(ctx, shape), param_name or ctx.node.name, 0.0 if init is None else init
    if not saveable:
        y = Tensor(_unsaved(ctx, dims, init, dtype), dims)
    elif dtype == "float32":
        y = Tensor(ctx.param(name, dims, init), dims)
    elif dtype == "bool" or dtype.startswith(("int", "uint")):
        y = Tensor(tf.convert_to_tensor(ctx.variable(name, dims, _whole_numbers(init, dtype), trainable=False)), dims)
    else:
        raise UserError(
            f"parameters are float32, integers or bools, not {dtype}.", "Put a 'cast' layer after this one."
        )
    y = ops.ensure_dims(y, ctx.new_dim("dummy-time", 1, DimKind.SPATIAL)) if add_time_axis else y
    return ops.ensure_dims(y, batch_dim) if add_batch_axis else y


def _whole_numbers(init: InitSpec, dtype: str) -> Any:
    """Given values do not pass through float32, which would round large ones."""
    if isinstance(init, int | np.ndarray | list):
        return TypedInitializer(lambda shape, generator: np.broadcast_to(init, shape), dtype)
    return TypedInitializer(parse_initializer(init), dtype)


def _unsaved(ctx: LayerContext, dims: Sequence[Dim], init: InitSpec, dtype: str) -> tf.Tensor:
    if dtype == "float32" and all(node.common.trainable for node in ctx.node.lineage()):
        raise UserError("what it learns would be lost, since it is not 'saveable'.", "Set 'trainable' to False.")
    rng = np.random.default_rng([ctx.run.seed, *ctx.node.path.encode()])
    return tf.cast(parse_initializer(init)([dim.size or 0 for dim in dims], rng), dtype)


@layer("length", whole_sequences=True)
def length(
    ctx: LayerContext,
    *sources: Tensor,
    axis: ops.AxisSpec = "T",
    with_padding: bool = False,
    add_time_axis: bool = False,
    dtype: str = "int32",
    sparse: bool = False,
) -> Tensor:
    """Each sequence's length along `axis` or, `with_padding`, the size of the axis. A Dim needs no source.

    The axis "sparse_dim" gives the number of classes. An added time axis has the size 1.
    """
    dim = find_axis(sources, axis)
    counts_padding = with_padding or (dim.is_batch and not ctx.run.exact_dims)  # A merged batch has padded rows too.
    y = Tensor(tf.convert_to_tensor(ctx.run.width(dim))) if counts_padding else ctx.run.sizes(dim)
    if add_time_axis:
        time_dim = ctx.new_dim("time", 1, DimKind.SPATIAL)
        y = ops.expand_to(y, [*y.dims, time_dim]).with_time_dim(time_dim)
    y = y if y.dtype == dtype else y.cast(dtype)
    return y.with_sparse_dim(ctx.new_dim("sparse-dim")) if sparse else y


@layer("global_train_step")
def global_train_step(ctx: LayerContext) -> Tensor:
    """The number of training steps before this one."""
    return Tensor(ctx.run.step)


@layer("sum_over_replicas")
def sum_over_replicas(ctx: LayerContext, x: Tensor) -> Tensor:
    """The sum of `x` over all devices that have a batch in this step. It needs fixed sizes, and no loop around it."""
    return x.with_raw(ctx.run.sum_over_replicas(x.raw))


def find_axis(sources: Sequence[Tensor], axis: ops.AxisSpec) -> Dim:
    """The dim that `axis` names in the one source. A Dim needs none, and "sparse_dim" is that of its labels."""
    if axis is batch_dim and all(batch_dim not in x.dims for x in sources):
        return next((dim for x in sources for dim in x.dims if dim.is_batch), batch_dim)
    if isinstance(axis, Dim):
        return axis
    if len(sources) != 1:
        raise UserError(f"the axis {axis!r} needs one source to be found in.", "Name one in 'from', or give a Dim.")
    return (sources[0].sparse_dim if axis == "sparse_dim" else None) or ops.find_dim(sources[0], axis)
