"""The layer that describes its input anew."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from returnn_tf.base.errors import UserError, unknown
from returnn_tf.layers.shape.layout import cropped
from returnn_tf.network import LayerContext, layer
from returnn_tf.tensor import Dim, Tensor, current_run, ops

_UNSET: Any = object()
_ROLES = {"b": "B", "t": "T", "f": "F", "batch_dim_axis": "B", "time_dim_axis": "T", "feature_dim_axis": "F"}


@layer("reinterpret_data")
def reinterpret_data(
    ctx: LayerContext,
    x: Tensor,
    *,
    enforce_batch_major: bool = False,
    enforce_time_major: bool = False,
    switch_axes: str | Sequence[str] | None = None,
    set_axes: Mapping[str, ops.AxisSpec] | None = None,
    size_base: Tensor | None = None,
    set_dim_tags: Mapping[Dim | str, Dim] | Sequence[tuple[Dim | str, Dim]] | None = None,
    batch_dim_base: Tensor | None = None,
    set_sparse: bool | None = None,
    set_sparse_dim: Dim | int | None = _UNSET,
    increase_sparse_dim: int | None = None,
    reads_padding: bool = False,
) -> Tensor:
    """The same values, described anew by each option in turn.

    `switch_axes` and `set_axes` change which axes "T" and "F" mean. `size_base` is a layer whose dynamic dims replace
    those of `x`. A dim in `set_dim_tags` that has no lengths yet takes those of the dim that it replaces.
    `reads_padding` declares that later layers depend on the values in the padding, so that no kernel skips them.
    """
    if reads_padding:
        ctx.run.padding.note_read()
    if len(ctx.node.sources) == 1:
        ctx.pass_on_output_loss()
    if enforce_batch_major and enforce_time_major:
        raise UserError("only one of 'enforce_batch_major' and 'enforce_time_major' can hold.")
    if enforce_batch_major or enforce_time_major:
        x = x.with_first(*(x.batch_dims if enforce_batch_major else ops.find_dims(x, "T")))
    if switch_axes:
        first, second = map(_role, switch_axes)
        x = _with_roles(x, {first: second, second: first})
    if set_axes:
        x = _with_roles(x, {_role(role): axis for role, axis in set_axes.items()})
    if size_base and x.time_dim and not size_base.time_dim and ctx.step_dim in {*size_base.dims} - {*x.dims}:
        x = ops.with_same_lengths(x, x.time_dim, ctx.step_dim)  # Outside the loop, the base is a whole sequence.
    elif size_base:
        x = _with_lengths_of(x, size_base)
    for axis, new in dict(set_dim_tags or {}).items():
        old = ops.find_dim(x, axis)
        if not ctx.run.is_bound(new):
            ctx.run.bind(new, ctx.run.sizes(old), ctx.run.width(old))
        if old.size is None and ctx.run.sizes(old).raw is not ctx.run.sizes(new).raw:
            ops.note_padding_read([old])
        x = _replaced(x, old, new, must_fit=[(old, new), (new, old)])
    if batch_dim_base:
        x = x.renamed({ops.find_dim(x, "B"): ops.find_dim(batch_dim_base, "B")})
    return _with_classes(ctx, x, set_sparse, set_sparse_dim, increase_sparse_dim)


def _role(name: str) -> str:
    if name.lower() not in _ROLES:
        raise unknown("role of an axis", name, _ROLES)
    return _ROLES[name.lower()]


def _with_roles(x: Tensor, roles: Mapping[str, ops.AxisSpec]) -> Tensor:
    wanted = {role: None if axis is None else ops.find_dim(x, axis) for role, axis in roles.items()}
    dims = {"time_dim": wanted.get("T", x.time_dim), "feature_dim": wanted.get("F", x.feature_dim)}
    if "T" not in wanted and wanted.get("F") is x.time_dim:
        dims["time_dim"] = next((dim for dim in ops.find_dims(x, "dyn") if dim is not x.time_dim), None)
    y = Tensor(x.raw, x.dims, sparse_dim=x.sparse_dim, activated=None, **dims)
    found = {"B": next((dim for dim in y.dims if dim.is_batch), None), "T": y.time_dim, "F": y.feature_dim}
    for role, dim in wanted.items():
        if found[role] is not dim and not (role == "T" and dim in x.batch_dims and dim and not dim.is_batch):
            hint = "The batch keeps its role, and a tensor has a time and a feature axis whenever it can."
            raise UserError(f"{role!r} cannot be made to mean {dim} in {x}.", hint)
    return y


def _with_lengths_of(x: Tensor, base: Tensor) -> Tensor:
    ours, theirs = ops.find_dims(x, "dyn"), ops.find_dims(base, "dyn")
    if ours and len(ours) != len(theirs):
        raise UserError(f"'size_base' is {base}, which has not as many dynamic axes as the input {x}.")
    for old, new in zip(ours, theirs, strict=False):
        if old is not new:
            x = _replaced(ops.masked(x, 0, [old]) if current_run().mask_padding else x, old, new, must_fit=[(new, old)])
    return x


def _replaced(x: Tensor, old: Dim, new: Dim, must_fit: Sequence[tuple[Dim, Dim]]) -> Tensor:
    """The axes may differ in their padding, but the first of each pair must find room for its frames in the second."""
    run, message = current_run(), f"the dim {new} cannot replace {old}: their lengths differ."
    if None not in (old.size, new.size) and old.size != new.size:
        raise UserError(message)
    if run.width(old) is run.width(new) or old.size == new.size is not None:
        return x.renamed({old: new})
    fits = [tf.reduce_all(ops.masked(run.sizes(a)).raw <= run.width(b)) for a, b in must_fit]
    with tf.control_dependencies([tf.debugging.Assert(tf.reduce_all(fits), [message])]):
        x = x.with_raw(tf.identity(x.raw))
    return cropped(x, old, 0, new, 0)


def _with_classes(
    ctx: LayerContext, x: Tensor, sparse: bool | None, given: Dim | int | None, more: int | None
) -> Tensor:
    classes = None if sparse is False else x.sparse_dim
    if isinstance(given, Dim):
        classes = given
    elif given is not _UNSET and not (classes and classes.size == given):
        classes = ctx.new_dim("set-sparse-dim", given)
    elif sparse and not classes:
        classes = ctx.new_dim("set-sparse-dim", x.feature_dim.size if x.feature_dim else None)
    if more:
        if not classes:
            raise UserError(f"'increase_sparse_dim' needs labels, but the input is {x}.")
        classes += more
    return x if classes is x.sparse_dim else x.with_sparse_dim(classes)
