"""Line up tensors by their dims."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import tensorflow as tf

from returnn_tf.base.errors import UserError
from returnn_tf.tensor.dim import Dim
from returnn_tf.tensor.hoisting import hoisted
from returnn_tf.tensor.run import current_run
from returnn_tf.tensor.template import Template
from returnn_tf.tensor.tensor import Tensor


def match_dims(x: Template, other: Template) -> dict[Dim, Dim]:
    """Pair dims of `x` with dims of `other` that stand for the same axis without being the same object.

    Configs that give only sizes rely on this. Static dims pair if their sizes agree (from behaviour version 16 only
    generated ones), dynamic ones if they derive from the same dim, and before version 11 a size of 1 pairs with any.
    Among several axes of one size, the first pairs with the first.
    """
    if current_run().exact_dims:
        return {}
    version = current_run().behavior_version

    def same_size(a: Dim, b: Dim) -> bool:
        if a.size is None:
            return b.size is None and _origin(a) is _origin(b)
        return a.size == b.size and (version < 16 or (a.is_generated and b.is_generated))

    def stretches(a: Dim, b: Dim) -> bool:
        return version < 11 and any(d.size == 1 and d.is_generated for d in (a, b))

    pairs: dict[Dim, Dim] = {}
    for fits, order in [(same_size, lambda x: x.own_dims), (stretches, _features_first)]:
        for dim in order(x):
            if dim not in other.dims and dim not in pairs:
                free = [d for d in order(other) if d not in x.dims and d not in pairs.values()]
                if partner := next((d for d in free if fits(dim, d)), None):
                    pairs[dim] = partner
    return pairs


def adapt(x: Tensor, other: Template) -> Tensor:
    """`x` in the dims of `other` wherever they pair up. An axis of size 1 that must stretch is dropped."""
    run, pairs = current_run(), match_dims(x, other)
    bound = [pair for pair in pairs.items() if pair[0].is_dynamic and all(map(run.is_bound, pair))]
    if any(run.sizes(dim).raw is not run.sizes(partner).raw for dim, partner in bound):
        run.padding.note_read()  # Where the partner is longer, padded frames of `x` become real ones.
    stretched = [dim for dim, partner in pairs.items() if dim.size == 1 and partner.size != 1]
    return squeeze(x, stretched).renamed({dim: partner for dim, partner in pairs.items() if dim.size == partner.size})


def common_template(tensors: Sequence[Template]) -> Template:
    """The dims of an element-wise result: those of the first input of the highest rank, plus any that it lacks."""
    common = max(tensors, key=lambda x: len(x.own_dims) + any(dim.is_batch for dim in x.dims))
    for x in tensors:
        pairs = match_dims(x, common)
        wider = {partner: dim for dim, partner in pairs.items() if partner.size == 1 and dim.size != 1}
        dims = [wider.get(dim, dim) for dim in common.dims]
        for dim in x.dims:
            if dim not in dims and dim not in pairs:
                dims.insert(_place_for(dim, dims, is_feature=dim is x.feature_dim), dim)
        if tuple(dims) != common.dims:
            _refuse_two_feature_dims(common, x, pairs)
            feature_dim = common.feature_dim and wider.get(common.feature_dim, common.feature_dim)
            common = Template(
                dims,
                common.dtype,
                sparse_dim=common.sparse_dim,
                time_dim=common.time_dim,
                feature_dim=feature_dim or x.feature_dim,
            )
    return common


def elementwise(function: Callable[..., tf.Tensor], *operands: Tensor | float) -> Tensor:
    """Apply a TensorFlow function of several arguments, broadcasting by dim. Numbers are passed as they are."""
    common = common_template([x for x in operands if isinstance(x, Tensor)])
    raws = [adapt(x, common).raw_as(common.dims) if isinstance(x, Tensor) else x for x in operands]
    with hoisted(*raws):
        return Tensor.of(common, function(*raws))


def outer(function: Callable[..., tf.Tensor], *operands: Tensor) -> Tensor:
    """Like `elementwise`, but dims that are not the same object always stay apart."""
    dims = list(dict.fromkeys(dim for x in operands for dim in x.dims))
    raws = [x.raw_as(dims) for x in operands]
    with hoisted(*raws):
        return Tensor(function(*raws), dims)


def where(condition: Tensor, if_true: Tensor | float, if_false: Tensor | float) -> Tensor:
    """Choose element by element. The result is laid out like the branches."""
    branches = [x for x in (if_true, if_false) if isinstance(x, Tensor)]

    def select(a: tf.Tensor | float, b: tf.Tensor | float, chosen: tf.Tensor) -> tf.Tensor:
        dtype = branches[0].dtype if branches else tf.constant([a, b]).dtype
        return tf.where(chosen, *(x if tf.is_tensor(x) else tf.cast(x, dtype) for x in (a, b)))

    result = elementwise(select, if_true, if_false, condition)
    return result.with_sparse_dim(branches[0].sparse_dim) if branches and branches[0].sparse_dim else result


def expand_to(x: Tensor, dims: Sequence[Dim]) -> Tensor:
    """`x` laid out as `dims`, repeated along those that it lacks."""
    if set(dims) == set(x.dims):
        return x.transposed(dims)
    raw = x.raw_as(dims)
    shape = [x.width(dim) if dim in x.dims else current_run().width(dim) for dim in dims]
    with hoisted(raw, *shape):
        return x.with_raw(tf.broadcast_to(raw, shape), dims)


def ensure_dims(x: Tensor, *dims: Dim) -> Tensor:
    """`x` repeated along those of `dims` that it lacks, which come first."""
    return expand_to(x, [*(dim for dim in dict.fromkeys(dims) if dim not in x.dims), *x.dims])


def squeeze(x: Tensor, dims: Sequence[Dim]) -> Tensor:
    """Drop axes of size 1."""
    if not dims:
        return x
    with hoisted(x.raw):
        return x.with_raw(tf.squeeze(x.raw, [x.axis(dim) for dim in dims]), x.dims_without(*dims))


def _features_first(x: Template) -> list[Dim]:
    return sorted(x.own_dims, key=lambda dim: (dim is not x.feature_dim, -x.axis(dim)))


def _origin(dim: Dim) -> Dim:
    """The dynamic dim from which `dim` was derived with static sizes alone."""
    while dim.formula:
        dynamic = [operand for operand in dim.formula.operands if isinstance(operand, Dim) and operand.size is None]
        if len(dynamic) != 1:
            break
        dim = dynamic[0]
    return dim


def _place_for(new: Dim, dims: Sequence[Dim], is_feature: bool) -> int:
    if is_feature:
        return len(dims)
    leading = [dim for dim in dims if dim.is_batch_like or (dim.is_dynamic and not new.is_batch_like)]
    return 0 if new.is_batch or not leading else dims.index(leading[-1]) + 1


def _refuse_two_feature_dims(a: Template, b: Template, pairs: dict[Dim, Dim]) -> None:
    """Two layers of different `n_out` in one sum are a slip, not a request for an outer product."""
    ours, theirs = a.feature_dim, b.feature_dim
    if not ours or not theirs or ours in (*b.dims, *pairs.values()) or theirs in (*a.dims, *pairs):
        return
    if all(dim.is_generated and dim.size not in (None, 1) for dim in (ours, theirs)):
        raise UserError(f"the feature sizes of {a} and {b} differ.", "Give both inputs the same 'n_out'.")
