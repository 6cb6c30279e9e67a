"""The concatenated input of a layer, with its dropout."""

from __future__ import annotations

from collections.abc import Mapping

from returnn_tf import nn
from returnn_tf.base.errors import UserError
from returnn_tf.network.context import LayerContext
from returnn_tf.network.options import InputOptions
from returnn_tf.tensor import Dim, DimKind, Tensor, ops


def joined_input(ctx: LayerContext) -> Tensor:
    """Layers with the same sources share the concatenation, and with the same rate the dropout mask too."""
    options, run = ctx.node.input_options, ctx.run
    sources = tuple(ctx.get(ref) for ref in ctx.node.sources)
    if ctx.builder.is_scratch:
        # While shapes are being found, a scalar stands in for a source whose shape is not known yet.
        sources = tuple(source for source in sources if source.dims) or sources[:1]
    x = run.memo(("joined", sources), lambda: ops.concat_features(sources))
    if options.in_dim and options.in_dim is not x.sparse_dim:
        x = x.with_feature_dim(ops.find_dim(x, options.in_dim)) if len(sources) == 1 else _renamed(x, options.in_dim)
    if not options.dropout or not (run.train or options.dropout_on_forward):
        return x
    dims, over_steps = _noise_dims(x, options)
    seed = run.random_seed(f"dropout {ctx.node.sources} {options.dropout}", per_iteration=over_steps)
    return run.memo(("dropout", x, options.dropout, dims), lambda: nn.dropout(x, options.dropout, seed, dims))


def _renamed(x: Tensor, feature_dim: Dim) -> Tensor:
    return ops.alias_dim(x, x.require_feature_dim(), feature_dim)


def _noise_dims(x: Tensor, options: InputOptions) -> tuple[frozenset[Dim], bool]:
    """The dims over which the mask varies, by default only the features, and whether it varies between steps."""
    shape = options.dropout_noise_shape
    counted = ops.find_dims(x, "*")
    if options.dropout_axis is not None:
        dims, over_steps = set(ops.find_dims(x, options.dropout_axis)), False
    elif shape and not isinstance(shape, Mapping):
        if len(shape) != len(counted):
            raise UserError(f"'dropout_noise_shape' has {len(shape)} entries, but the input is {x}.")
        dims, over_steps = {dim for dim, size in zip(counted, shape, strict=True) if size != 1}, False
    else:
        varies = {axes: size not in (1, "x") for axes, size in shape.items()} if isinstance(shape, Mapping) else {}
        is_default, over_steps = "*" not in varies, varies.pop("*", False)
        dims = set(counted) if over_steps else {x.feature_dim} if is_default and x.feature_dim else set()
        for axes, flag in varies.items():
            if axes in ("T", "t") and not x.time_dim:
                over_steps = flag
            else:
                dims = dims.union(ops.find_dims(x, axes)) if flag else dims.difference(ops.find_dims(x, axes))
    if x.beam_dim and any(dim.is_batch for dim in dims):
        dims.add(x.beam_dim)
    return frozenset(dims | {dim for dim in x.dims if dim.kind is DimKind.STEP and over_steps}), over_steps
