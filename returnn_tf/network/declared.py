"""The output of a layer as its `out_type` declares it."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from returnn_tf.network.extern_data import parse_template
from returnn_tf.network.graph import Node
from returnn_tf.tensor import Dim, DimKind, Template, Tensor, batch_dim, current_run
from returnn_tf.tensor.marked_dim import MarkedDim


def declared_template(node: Node, sources: Sequence[Template]) -> Template | None:
    """The output as `out_type` gives it, if that has a shape."""
    options = node.common.out_type or {}
    if not options.keys() & {"shape", "dims", "dim_tags"}:
        return None
    return fitted(parse_template(node.path, options), sources)


def fitted(declared: Template, sources: Sequence[Template]) -> Template:
    """`declared`, which may give only sizes, in the dims of the `sources`. A size of None is their next dynamic dim.

    The steps of a loop that the layer was moved out of come after the batch, unless `declared` has an axis for them.
    """
    theirs = [dim for dim in dict.fromkeys(dim for x in sources for dim in x.dims) if dim not in declared.dims]
    unbound = [dim for dim in declared.own_dims if dim.is_dynamic and not current_run().is_bound(dim)]
    dynamic = [dim for dim in theirs if dim.is_dynamic and not dim.is_batch_like]
    steps = [dim for dim in theirs if dim.kind is DimKind.STEP][: max(len(unbound) - len(dynamic), 0)]
    new: dict[Dim, Dim] = dict(zip(unbound, [*steps, *dynamic], strict=False))
    if batch_dim in declared.dims and all(batch_dim not in x.dims for x in sources):
        new[batch_dim] = next((dim for dim in theirs if dim.is_batch), batch_dim)
    for dim in reversed([dim for dim in declared.own_dims if dim.is_generated and dim.size is not None]):
        free = [other for other in theirs if not other.is_batch_like and other not in new.values()]
        new[dim] = next((other for other in reversed(free) if other.size == dim.size), dim)
    declared = declared.with_renamed(new)
    at = next((axis + 1 for axis, dim in enumerate(declared.dims) if dim.is_batch), 0)
    kinds = [DimKind.STEP, *([DimKind.BATCH, DimKind.BEAM] if at else [])]
    implied = [dim for dim in theirs if dim.kind in kinds and dim not in declared.dims]
    return declared.with_dims([*declared.dims[:at], *implied, *declared.dims[at:]])


def in_declared_order(node: Node, x: Tensor) -> Tensor:
    """Where `out_type` places the batch axis, code that reads the output may count on that layout."""
    declared = declared_template(node, [x]) if "batch_dim_axis" in (node.common.out_type or {}) else None
    return x.transposed(declared.dims) if declared and set(declared.dims) == set(x.dims) else x


def fits_out_shape(x: Template, out_shape: Collection[Dim | MarkedDim]) -> bool:
    """Whether `x` has just these axes. A marked dim may be an axis or not."""
    required = {dim for dim in out_shape if isinstance(dim, Dim) and not dim.is_batch_like}
    optional = {dim.tag for dim in out_shape if not isinstance(dim, Dim)}
    return required <= set(x.own_dims) <= required | optional
