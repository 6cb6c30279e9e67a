"""Join, split and index axes."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from returnn_tf.base.errors import UserError
from returnn_tf.tensor.dim import Dim, DimKind, batch_dim
from returnn_tf.tensor.gpu import builds_for_gpu
from returnn_tf.tensor.gpu.index_checks import checked_indices
from returnn_tf.tensor.hoisting import hoisted
from returnn_tf.tensor.ops.broadcast import adapt, common_template, expand_to, outer, where
from returnn_tf.tensor.ops.masking import never_empty
from returnn_tf.tensor.run import current_run
from returnn_tf.tensor.template import Template
from returnn_tf.tensor.tensor import Tensor


def concat_features(tensors: Sequence[Tensor]) -> Tensor:
    """Join the features of several tensors. Their other axes are broadcast."""
    if len(tensors) == 1:
        return tensors[0]
    joined = functools.reduce(operator.add, [x.require_feature_dim() for x in tensors])
    stand_in = Dim(name="features")
    frames = [Template(x.dims_without(x.feature_dim), x.dtype, time_dim=x.time_dim) for x in tensors]
    common = common_template(frames)
    parts = []
    for x in tensors:
        x = x.with_last(x.require_feature_dim())
        x = adapt(x.renamed({x.dims[-1]: stand_in}), Template([*common.dims, stand_in], x.dtype))
        parts.append(expand_to(x, [*common.dims, stand_in]).raw)
    return Tensor(tf.concat(parts, -1), [*common.dims, joined], time_dim=common.time_dim, feature_dim=joined)


def merge_dims(x: Tensor, dims: Sequence[Dim], merged: Dim, at: Dim | None = None) -> Tensor:
    """Reshape `dims`, in this order, into `merged`, which takes the place of `at`. Padding stays where it falls."""
    at = at or next(dim for dim in x.dims if dim in dims)
    out_dims = [merged if dim is at else dim for dim in x.dims if dim is at or dim not in dims]
    x = x.transposed([part for dim in out_dims for part in (dims if dim is merged else [dim])])
    shape = [[x.width(part) for part in (dims if dim is merged else [dim])] for dim in out_dims]
    with hoisted(x.raw):
        raw = tf.reshape(x.raw, [functools.reduce(operator.mul, widths) for widths in shape])
    return Tensor(
        raw,
        out_dims,
        sparse_dim=x.sparse_dim,
        time_dim=merged if x.time_dim in dims and x.feature_dim not in dims else x.time_dim,
        feature_dim=merged if x.feature_dim in dims else x.feature_dim,
    )


def split_dim(x: Tensor, dim: Dim, parts: Sequence[Dim]) -> Tensor:
    """Reshape `dim` into `parts`. If it was the feature dim, the last part is the new one."""
    if dim.size is not None and math.prod(part.size or 0 for part in parts) != dim.size:
        raise UserError(f"{dim} cannot be split into {list(parts)}.")
    out_dims = x.dims_replacing(dim, parts)
    shape = [current_run().width(d) if d in parts else x.width(d) for d in out_dims]
    with hoisted(x.raw, *shape):
        raw = tf.reshape(x.raw, shape)
    time_dim = next((part for part in parts if part.is_dynamic), parts[0]) if dim is x.time_dim else x.time_dim
    feature_dim = parts[-1] if dim is x.feature_dim else x.feature_dim
    return Tensor(raw, out_dims, sparse_dim=x.sparse_dim, time_dim=time_dim, feature_dim=feature_dim)


def flatten(x: Tensor, groups: Sequence[Sequence[Dim]]) -> tf.Tensor:
    """The values with one axis for each of the `groups` of dims. `x` is repeated along dims that it lacks."""
    x = expand_to(x, [dim for group in groups for dim in group])
    if all(len(group) == 1 for group in groups):
        return x.raw
    return tf.reshape(x.raw, [functools.reduce(operator.mul, map(x.width, group), 1) for group in groups])


def unflatten(raw: tf.Tensor, dims: Sequence[Dim]) -> tf.Tensor:
    """The values with one axis for each of `dims`: the inverse of `flatten`."""
    return tf.reshape(raw, [current_run().width(dim) for dim in dims])


def gather(x: Tensor, dim: Dim, indices: Tensor, take_rows: Callable[..., tf.Tensor] | None = None) -> Tensor:
    """`x` at `indices` along `dim`. Dims of both are matched up; the other dims of `indices` replace `dim`.

    `take_rows` stands in for `tf.gather` if that is along the first axis, and no dims are matched up.
    """
    shared = [d for d in x.dims if d in indices.dims and d is not dim]
    if shared:
        x, indices = x.with_first(*shared, dim), indices.with_first(*shared)
    new_dims = indices.dims[len(shared) :]
    # Callers take the index 0 for a sequence that has no frame.
    values = never_empty(x.raw, [x.axis(dim)]) if dim.is_dynamic else x.raw
    with hoisted(values, indices.raw):
        at = indices.raw
        if builds_for_gpu() and not _reorders_beam(dim, indices):
            at = checked_indices(at, dim.size or tf.shape(values)[x.axis(dim)])
        if take_rows and x.axis(dim) == 0 and not dim.is_dynamic:
            raw = take_rows(values, tf.cast(at, indices.dtype))
        else:
            raw = tf.gather(values, at, axis=x.axis(dim), batch_dims=len(shared))
    return Tensor(
        raw,
        x.dims_replacing(dim, new_dims),
        sparse_dim=x.sparse_dim,
        time_dim=next((d for d in new_dims if d.is_dynamic), None) if dim is x.time_dim else x.time_dim,
        feature_dim=x.feature_dim,
    )


def _reorders_beam(dim: Dim, indices: Tensor) -> bool:
    """Such indices come from a search itself, and need no check."""
    is_in_rf_search = current_run().site.is_search and indices.sparse_dim is dim and dim in indices.dims
    return dim.kind is DimKind.BEAM or is_in_rf_search


def batch_rows(x: Tensor, rows: tf.Tensor) -> Tensor:
    """The sequences at `rows`, if `x` has the batch dim. The caller binds that dim to their number."""
    return x.with_raw(tf.gather(x.raw, rows, axis=x.axis(batch_dim))) if batch_dim in x.dims else x


def gather_within(x: Tensor, dim: Dim, indices: Tensor, value: float = 0) -> Tensor:
    """Like `gather`, but `value` where an index lies outside its sequence."""
    is_inside = outer(lambda at, size: (at >= 0) & (at < size), indices, current_run().sizes(dim))
    inside = Tensor(tf.where(is_inside.raw, indices.raw_as(is_inside.dims), 0), is_inside.dims)
    y = gather(x, dim, inside.with_first(*inside.batch_dims))
    return y.with_raw(where(is_inside, y, value).raw_as(y.dims))


def pad(x: Tensor, dim: Dim, left: int | tf.Tensor, right: int | tf.Tensor, out_dim: Dim, value: float = 0) -> Tensor:
    """Add frames at both ends of the axis `dim`, which becomes `out_dim`. On the right they follow the padding."""
    amounts = [[left, right] if d is dim else [0, 0] for d in x.dims]
    return Tensor.of(x.with_renamed({dim: out_dim}), tf.pad(x.raw, amounts, constant_values=tf.cast(value, x.dtype)))


def full(template: Template, value: float) -> Tensor:
    """A tensor like `template` that holds `value` everywhere. An axis whose lengths are unknown is empty."""
    run = current_run()
    shape = [run.width(dim) if run.is_bound(dim) else 0 for dim in template.dims]
    is_text = template.dtype == "string"
    number = (value or "") if is_text else np.array(value).astype(tf.as_dtype(template.dtype).as_numpy_dtype)
    sizes = tuple(size if isinstance(size, int) else size.ref() for size in shape)
    key = "full", tf.compat.v1.get_default_graph(), sizes, template.dtype, value
    return Tensor.of(template, run.memo(key, lambda: tf.fill(shape, number)))


def with_batch_at(x: Tensor, position: int) -> Tensor:
    """`x` laid out with the batch after `position` of its own dims."""
    return x.transposed([*x.own_dims[:position], *x.batch_dims, *x.own_dims[position:]])


def _is_left_open(dim: Dim) -> bool:
    """Whether a layer dict gives `dim` without a size only so that the layer which makes it can work that out."""
    run = current_run()
    if dim.size is not None or run.exact_dims:
        return False
    if dim.formula:
        return all(
            isinstance(each, int) or each.size is not None or _is_left_open(each) for each in dim.formula.operands
        )
    return not dim.is_batch_like and not run.is_bound(dim)


def alias_dim(x: Tensor, dim: Dim, alias: Dim | None) -> Tensor:
    """`x` with `alias`, if there is one, in place of `dim`. An `alias` without a size takes over the lengths."""
    if alias is None or alias is dim:
        return x
    if dim.size is not None and _is_left_open(alias):
        alias.size = dim.size
    if alias.size != dim.size:
        raise UserError(f"the result has the dim {dim}, which does not fit the given {alias}.")
    if dim.size is None:
        run = current_run()
        run.bind(alias, run.sizes(dim), run.width(dim))
    return x.renamed({dim: alias})
