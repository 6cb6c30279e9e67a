"""From the options of convolution and pooling layers to the windows that slide over their axes."""

from __future__ import annotations

from collections.abc import Sequence

from returnn_tf.base.errors import UserError, unknown
from returnn_tf.network import LayerContext
from returnn_tf.nn.conv import Slide
from returnn_tf.tensor import Dim, Tensor, ops

Padding = str | int | Sequence[int]


def make_slides(
    dims: Sequence[Dim],
    sizes: Sequence[int],
    strides: int | Sequence[int],
    dilations: int | Sequence[int],
    padding: Padding,
) -> list[Slide]:
    """One slide for each of `dims`, from options that are given once or for each axis."""
    if len(dims) != len(sizes):
        raise UserError(
            f"the window {tuple(sizes)} does not fit the spatial dims {list(dims)}.", "Set 'in_spatial_dims'."
        )
    if isinstance(padding, str):
        if padding.lower() not in ("same", "same_static", "valid"):
            raise unknown("padding", padding, ["same", "same_static", "valid"])
        padding = 0 if padding.lower() == "valid" else padding.lower()
    columns = [
        [value] * len(dims) if isinstance(value, int | str) else value for value in (strides, dilations, padding)
    ]
    if any(len(column) != len(dims) for column in columns):
        raise UserError(f"strides, dilation rates and paddings are one number, or one for each of {list(dims)}.")
    return [Slide(*row) for row in zip(dims, sizes, *columns, strict=True)]


def spatial_dims(x: Tensor, given: Sequence[ops.AxisSpec] | None) -> list[Dim]:
    return [ops.find_dim(x, axis) for axis in given] if given else ops.find_dims(x, "spatial")


def with_out_dims(
    ctx: LayerContext, y: Tensor, slides: Sequence[Slide], out_spatial_dims: Sequence[Dim] | None
) -> Tensor:
    """`y` with the dims that the config gave for the result."""
    for number, slide in enumerate(slides):
        if slide.out_dim is not slide.dim:
            ctx.name_axis(slide.out_dim, f"{{}}:conv:s{number}")
    for slide, alias in zip(slides, out_spatial_dims or [slide.out_dim for slide in slides], strict=True):
        y = ops.alias_dim(y, slide.out_dim, alias)
    return y
