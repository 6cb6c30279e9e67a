"""Transposed convolution."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import tensorflow as tf

from returnn_tf import nn
from returnn_tf.base.errors import UserError, unknown
from returnn_tf.layers.conv.convolution import given_filter, with_bias_added
from returnn_tf.layers.conv.sliding import spatial_dims
from returnn_tf.network import LayerContext, layer
from returnn_tf.network.initializers import InitSpec
from returnn_tf.tensor import Dim, Tensor, ops


@layer("transposed_conv", whole_sequences=True)
def transposed_conv(
    ctx: LayerContext,
    x: Tensor,
    *,
    filter_size: Sequence[int],
    strides: Sequence[int] | None = None,
    padding: str = "same",
    remove_padding: int | Sequence[int] = 0,
    output_padding: int | Sequence[int | None] | None = None,
    in_spatial_dims: Sequence[ops.AxisSpec] | None = None,
    out_spatial_dims: Sequence[Dim] | None = None,
    activation: str | None = None,
    with_bias: bool = True,
    forward_weights_init: InitSpec = "glorot_uniform",
    bias_init: InitSpec = 0.0,
    filter: Tensor | None = None,
    filter_perm: Sequence[ops.AxisSpec] | Mapping[ops.AxisSpec, ops.AxisSpec] | None = None,
    bias: Tensor | None = None,
    use_time_mask: bool = False,
) -> Tensor:
    """The gradient of a convolution over one or two axes: each frame becomes `strides` (or else `filter_size`).

    `remove_padding` frames are then cut from both ends. A layer as `filter` is [*filter_size, outputs, inputs].
    """
    if padding.lower() not in ("same", "valid"):
        raise unknown("padding", padding, ["same", "valid"])
    dims, in_dim, out_dim = spatial_dims(x, in_spatial_dims), x.require_feature_dim(), ctx.out_dim()
    strides = strides or filter_size
    cuts = remove_padding if isinstance(remove_padding, Sequence) else [remove_padding] * len(dims)
    extras = output_padding if isinstance(output_padding, Sequence) else [output_padding] * len(dims)
    if len(dims) not in (1, 2) or any(len(each) != len(dims) for each in (filter_size, strides, cuts, extras)):
        raise UserError(f"the window {tuple(filter_size)} and its strides do not fit the spatial dims {dims}.")
    flat = [1] * (2 - len(dims))
    if filter:
        weights = given_filter(filter, filter_perm, [*filter_size, out_dim.size, in_dim.size])
        weights = weights[:, None] if flat else weights
    else:
        weights = ctx.param("W_native_transposed_conv", [*filter_size, *flat, out_dim, in_dim], forward_weights_init)

    full = [_grown(*row, padding.lower()) for row in zip(dims, filter_size, strides, extras, strict=True)]
    if out_spatial_dims and not any(cuts):
        full = [alias if ctx.run.is_bound(alias) else dim for alias, dim in zip(out_spatial_dims, full, strict=True)]
    x = ops.masked(x, 0, dims) if use_time_mask or ctx.run.mask_padding else x
    outer = x.dims_without(*dims, in_dim)
    raw = ops.flatten(x, [outer, *([dim] for dim in dims), *([] for _ in flat), [in_dim]])
    shape = tf.stack([tf.shape(raw)[0], *map(ctx.run.width, full), *flat, out_dim.size])
    raw = nn.transposed_conv(raw, weights, shape, [1, *strides, *flat, 1], padding.upper())
    raw = raw[(slice(None), *(slice(cut, -cut or None) for cut in cuts))]
    kept = [dim.sub_left(cut) - cut if cut else dim for dim, cut in zip(full, cuts, strict=True)]
    time_dim, out_dims = kept[dims.index(x.time_dim)] if x.time_dim in dims else x.time_dim, [*outer, *kept, out_dim]
    y = Tensor(ops.unflatten(raw, out_dims), out_dims, time_dim=time_dim, feature_dim=out_dim)
    for dim, alias in zip(kept, out_spatial_dims or kept, strict=True):
        y = ops.alias_dim(y, dim, alias)
    return ops.activate(with_bias_added(ctx, y, with_bias, bias, bias_init), activation)


def _grown(dim: Dim, size: int, stride: int, output_padding: int | None, padding: str) -> Dim:
    if output_padding is None:
        change = max(size - stride, 0) if padding == "valid" else 0
    else:
        change = size - stride + output_padding - (size // 2 * 2 if padding == "same" else 0)
    return dim * stride + change if change >= 0 else dim * stride - -change
