"""Convolution and pooling."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import tensorflow as tf

from returnn_tf import nn
from returnn_tf.base.errors import UserError, unknown
from returnn_tf.layers.conv.sliding import Padding, make_slides, spatial_dims, with_out_dims
from returnn_tf.network import LayerContext, layer
from returnn_tf.network.initializers import InitSpec
from returnn_tf.nn.conv import pool_over
from returnn_tf.tensor import Dim, DimKind, Tensor, ops


@layer("conv", whole_sequences=True)
def conv(
    ctx: LayerContext,
    x: Tensor,
    *,
    filter_size: Sequence[int],
    padding: Padding,
    strides: int | Sequence[int] = 1,
    dilation_rate: int | Sequence[int] = 1,
    groups: int = 1,
    activation: str | None = None,
    with_bias: bool | None = None,
    forward_weights_init: InitSpec = "glorot_uniform",
    bias_init: InitSpec = 0.0,
    in_spatial_dims: Sequence[ops.AxisSpec] | None = None,
    out_spatial_dims: Sequence[Dim] | None = None,
    input_expand_dims: int = 0,
    input_split_feature_dim: int | None = None,
    input_add_feature_dim: bool = False,
    filter: Tensor | None = None,
    filter_perm: Sequence[ops.AxisSpec] | Mapping[ops.AxisSpec, ops.AxisSpec] | None = None,
    bias: Tensor | None = None,
    use_time_mask: bool = False,
    auto_use_channel_first: bool = False,
) -> Tensor:
    """Convolution over one to three spatial axes. It has a bias by default from behaviour version 10.

    The `input_*` options make further spatial axes: of size 1, split from the features, or of all the features.
    Layers as `filter` [*filter_size, inputs / groups, outputs] and `bias` replace the parameters.
    `auto_use_channel_first` only permits another layout; ours always has the features last.
    """
    dims = spatial_dims(x, in_spatial_dims)
    for index in range(input_expand_dims):
        dims.append(ctx.new_dim(f"input_expand_dims:{index}", 1, DimKind.SPATIAL))
        x = ops.ensure_dims(x, dims[-1])
    for channels in [count for count in (input_split_feature_dim, int(input_add_feature_dim)) if count]:
        features = x.require_feature_dim()
        dims.append(ctx.new_dim(f"spatial{len(dims)}", (features.size or 0) // channels, DimKind.SPATIAL))
        x = ops.split_dim(x, features, [dims[-1], ctx.new_dim(f"channels{len(dims)}", channels)])
    in_size, out_dim = x.require_feature_dim().size or 0, ctx.out_dim()
    if in_size % groups or (out_dim.size or 0) % groups:
        raise UserError(f"{groups} groups do not divide both the {in_size} inputs and the {out_dim.size} outputs.")
    slides = make_slides(dims, filter_size, strides, dilation_rate, padding)
    shape = [*filter_size, in_size // groups, out_dim.size or 0]
    weights = given_filter(filter, filter_perm, shape) if filter else ctx.param("W", shape, forward_weights_init)

    if with_bias is None:
        with_bias = bool(bias) or ctx.run.behavior_version >= 10
    own_bias = ctx.param("bias", [out_dim], bias_init) if with_bias and not bias else None
    y = nn.conv(x, weights, slides, out_dim, own_bias, groups=groups, use_mask=use_time_mask or ctx.run.mask_padding)
    y = with_out_dims(ctx, y, slides, out_spatial_dims)
    return nn.activate(with_bias_added(ctx, y, with_bias, bias, bias_init) if bias else y, activation)


def given_filter(
    x: Tensor, order: Sequence[ops.AxisSpec] | Mapping[ops.AxisSpec, ops.AxisSpec] | None, shape: Sequence[int | None]
) -> tf.Tensor:
    """The weights that a layer gives. A dict as `order` says for each axis which one takes its place."""
    if isinstance(order, Mapping):
        moves = {ops.find_dim(x, place): ops.find_dim(x, axis) for place, axis in order.items()}
        order = [moves.get(dim, dim) for dim in x.dims]
    x = x.transposed([ops.find_dim(x, axis) for axis in order]) if order else x
    if x.shape != list(shape):
        raise UserError(f"the filter is {x}, but the shape {list(shape)} is needed.", "'filter_perm' reorders it.")
    return x.raw


def with_bias_added(ctx: LayerContext, y: Tensor, with_bias: bool, given: Tensor | None, init: InitSpec) -> Tensor:
    """`y`, whose features are last, plus the `given` bias or a learned one."""
    if given and not with_bias:
        raise UserError("a 'bias' is given, but 'with_bias' is off.")
    if given:
        return ops.elementwise(tf.add, y, given)
    return y.with_raw(tf.nn.bias_add(y.raw, ctx.param("bias", y.dims[-1:], init))) if with_bias else y


@layer("pool", whole_sequences=True)
def pool(
    ctx: LayerContext,
    x: Tensor,
    *,
    mode: str,
    pool_size: Sequence[int],
    padding: Padding = "valid",
    strides: int | Sequence[int] | None = None,
    dilation_rate: int | Sequence[int] = 1,
    in_spatial_dims: Sequence[ops.AxisSpec] | None = None,
    out_spatial_dims: Sequence[Dim] | None = None,
    use_time_mask: bool = False,
    use_channel_first: bool = False,
) -> Tensor:
    """The "max" or "avg" of windows, which by default do not overlap.

    `use_channel_first` only permits another layout; ours always has the features last.
    """
    if mode.lower() not in ("max", "avg"):
        raise unknown("mode", mode, ["max", "avg"])
    slides = make_slides(spatial_dims(x, in_spatial_dims), pool_size, strides or pool_size, dilation_rate, padding)
    use_mask = use_time_mask or ctx.run.mask_padding

    def function(raw: tf.Tensor, padding: str) -> tf.Tensor:
        steps, dilations = [slide.stride for slide in slides], [slide.dilation for slide in slides]
        if max(*pool_size, *steps) == 1:
            return raw
        return tf.nn.pool(raw, list(pool_size), mode.upper(), steps, padding, dilations=dilations)

    y = pool_over(x, slides, function, mode.lower(), use_mask=use_mask)
    return with_out_dims(ctx, y, slides, out_spatial_dims)
