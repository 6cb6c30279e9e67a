"""Convolution, and what it shares with pooling: windows that slide over spatial axes, and their padding."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from returnn_tf import native_ops
from returnn_tf.nn import kernels
from returnn_tf.nn.frames import has_kernels, holds_lengths, needed_rows, row_mask
from returnn_tf.nn.weights import packed, should_pack
from returnn_tf.tensor import Dim, Tensor, current_run, ops
from returnn_tf.tensor.gpu import builds_for_gpu
from returnn_tf.tensor.hoisting import hoisted

# Below this many weights, packing a filter in each call takes no time to speak of.
_LARGE_FILTER = 2**16


@dataclasses.dataclass(frozen=True)
class Slide:
    """A window's way along one axis. `padding` is "same", "same_static", or the number of frames added at each end."""

    dim: Dim
    size: int
    stride: int
    dilation: int
    padding: str | int

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1

    @property
    def out_dim(self) -> Dim:
        if isinstance(self.padding, str):
            return self.dim.ceildiv(self.stride)
        change = 2 * self.padding - (self.span - 1)
        return (self.dim + change if change >= 0 else self.dim - -change).ceildiv(self.stride)

    def left_padding(self, length: tf.Tensor | int) -> tf.Tensor | int:
        """TensorFlow's "same" centres the windows on the frames, so with a stride this depends on their number."""
        if isinstance(self.padding, int):
            return self.padding
        if self.padding == "same_static":
            return max(self.span - self.stride, 0) // 2
        if self.stride == 1 or self.span <= 2:
            return (self.span - 1) // 2
        excess = self.span - 1 - (length - 1) % self.stride
        return (tf.maximum if tf.is_tensor(excess) else max)(excess, 0) // 2


def conv(
    x: Tensor,
    weights: tf.Tensor,
    slides: Sequence[Slide],
    out_dim: Dim,
    bias: tf.Tensor | None = None,
    *,
    groups: int = 1,
    use_mask: bool = True,
    transposed: bool = False,
) -> Tensor:
    """The convolution of `x`, whose features are the channels.

    Args:
        x: The input.
        weights: [*window, inputs / groups, outputs] or, if `transposed`, [outputs, inputs / groups, *window].
        slides: The window's way along each spatial axis.
        out_dim: The output channels. They come last in the result, after the new spatial dims.
        bias: [outputs].
        groups: How many groups of neighbouring channels are convolved apart.
        use_mask: Whether each sequence is treated as if it were alone. Without, windows see the padded frames.
        transposed: Whether the outputs come first in `weights`.
    """
    if _takes_packed_filter(x, weights, slides, out_dim, groups):
        return _slide_natively(x, slides, _packed_kernel(weights, transposed, bias, groups), out_dim, use_mask)
    weights = tf.transpose(weights, [*range(2, 2 + len(slides)), 1, 0]) if transposed else weights
    is_dense = groups == 1 and current_run().target.compute_dtype == tf.float32
    is_depthwise = groups == x.require_feature_dim().size == out_dim.size
    is_depthwise = is_depthwise and [(slide.stride, slide.dilation) for slide in slides] == [(1, 1)]
    is_marked = kernels.marks_composites() and x.dtype == "float32"
    if (is_dense or is_depthwise) and (is_marked or has_kernels(x)) and _fits_kernels(x, slides):
        filters = weights if len(slides) == 2 else tf.expand_dims(weights, 1)

        def kernel(raw: tf.Tensor, rows: Sequence[Dim], **windows: Any) -> tf.Tensor:
            if is_marked:
                (count, *time), width = windows["time"], windows["width"]
                return kernels.marked(_conv_in_windows)(raw, filters, count, time, width, bias, windows["lengths"])
            return native_ops.conv(raw, filters, bias, **windows, real=needed_rows(rows))

        return _slide_natively(x, slides, kernel, out_dim, use_mask)

    def function(raw: tf.Tensor, padding: str) -> tf.Tensor:
        return ops.autocast(functools.partial(_convolve, slides, groups, padding), weights, raw)

    y = slide_over(x, slides, function, out_dim, use_mask=use_mask)
    return y if bias is None else y.with_raw(tf.nn.bias_add(y.raw, bias))


def _takes_packed_filter(x: Tensor, weights: tf.Tensor, slides: Sequence[Slide], out_dim: Dim, groups: int) -> bool:
    """Whether this is a large convolution along one axis without a gradient, whose groups fill a vector each."""
    is_large = (weights.shape.num_elements() or 0) >= _LARGE_FILTER and (out_dim.size or 0) >= 16 * groups
    is_plain = [slide.dilation for slide in slides] == [1] and current_run().target.compute_dtype == tf.float32
    return is_large and is_plain and has_kernels(x) and _fits_kernels(x, slides) and should_pack(weights)


def _packed_kernel(
    weights: tf.Tensor, transposed: bool, bias: tf.Tensor | None, groups: int
) -> Callable[..., tf.Tensor]:
    """A kernel for `_slide_natively`."""
    with hoisted(weights):
        # The op that packs must not read a variable itself, which would then be given the packed form to hold.
        filters = tf.identity(weights) if transposed else tf.reshape(weights, [-1, weights.shape[-1]])
    matrix = packed(filters, transposed=transposed)

    def kernel(raw: tf.Tensor, rows: Sequence[Dim], width: native_ops.Windows, **windows: Any) -> tf.Tensor:
        y = native_ops.packed_conv(tf.squeeze(raw, 2), matrix, bias, **windows, groups=groups, real=needed_rows(rows))
        return tf.expand_dims(y, 2)

    return kernel


def _conv_in_windows(
    x: tf.Tensor,
    filters: tf.Tensor,
    count: int | tf.Tensor,
    time: Sequence[int],
    width: Sequence[int],
    bias: tf.Tensor | None = None,
    lengths: tf.Tensor | None = None,
) -> tf.Tensor:
    """`native_ops.conv` with plain arguments: the fields of its `Windows`, and apart the `count` along time."""
    along_time, along_width = native_ops.Windows(count, *time), native_ops.Windows(*width)
    return native_ops.conv(x, filters, bias, time=along_time, width=along_width, lengths=lengths)


def transposed_conv(
    frames: tf.Tensor, weights: tf.Tensor, shape: tf.Tensor, strides: list[int], padding: str
) -> tf.Tensor:
    """The transposed convolution of `frames` [N, H, W, C] with `weights` [h, w, outputs, C], in this `shape`."""
    filled = ops.never_empty(frames, range(3))  # The kernel fails on an empty axis.
    wider = shape + (tf.shape(filled) - tf.shape(frames)) * strides
    spread = ops.autocast(lambda *a: tf.nn.conv2d_transpose(*a, wider, strides, padding), filled, weights)
    return tf.slice(spread, [0] * 4, shape)


def slide_over(
    x: Tensor,
    slides: Sequence[Slide],
    function: Callable[[tf.Tensor, str], tf.Tensor],
    out_feature_dim: Dim,
    *,
    use_mask: bool,
    fill: float = 0,
) -> Tensor:
    """Apply `function(values [N, *spatial, F], "SAME" or "VALID")`, and give the result its dims.

    With `use_mask`, each sequence is treated as if it were alone; without, windows see the padded frames.
    """
    run, feature_dim = current_run(), x.require_feature_dim()
    dims = [slide.dim for slide in slides]
    outer, out_dims = x.dims_without(*dims, feature_dim), [slide.out_dim for slide in slides]
    time_dim = out_dims[dims.index(x.time_dim)] if x.time_dim in dims else x.time_dim
    ragged = _masked_dims(dims, use_mask)
    x = ops.masked(x, fill, ragged)
    shifts = any(slide.dim in ragged and slide.stride > 1 and slide.span > 2 for slide in slides)
    is_same = not shifts and all(slide.padding == "same" for slide in slides)
    if not is_same:
        for axis, slide in enumerate(slides):
            x, dims[axis] = _padded(x, slide, fill, per_sequence=slide.dim in ragged)
    values = ops.flatten(x, [outer, *([dim] for dim in dims), [feature_dim]])
    raw = function(ops.never_empty(values, range(1 + len(dims))), "SAME" if is_same else "VALID")
    raw = tf.slice(raw, [0] * (len(dims) + 2), [tf.shape(values)[0], *map(run.width, out_dims), -1])
    dims = [*outer, *out_dims, out_feature_dim]
    y = Tensor(raw if len(outer) == 1 else ops.unflatten(raw, dims), dims, time_dim=time_dim, feature_dim=dims[-1])
    return ops.masked(y) if ragged and fill else y


def pool_over(
    x: Tensor, slides: Sequence[Slide], function: Callable[[tf.Tensor, str], tf.Tensor], mode: str, *, use_mask: bool
) -> Tensor:
    """`slide_over` for a `function` that takes the "max" or the "avg" of each window."""
    channels = x.require_feature_dim()
    if mode == "max" and has_kernels(x) and _fits_kernels(x, slides):

        def kernel(raw: tf.Tensor, rows: Sequence[Dim], **windows: Any) -> tf.Tensor:
            real = None if windows["lengths"] is None else row_mask(rows, ops.padded_dims(rows[-1:]))
            return native_ops.max_pool(raw, **windows, real=real)

        return _slide_natively(x, slides, kernel, channels, use_mask)
    y = slide_over(x, slides, function, channels, use_mask=use_mask, fill=x.raw.dtype.min if mode == "max" else 0)
    if mode == "max" or not use_mask or slides[0].padding != "same":
        return y
    # "Same" averages over the real frames alone.
    one = Dim(1)
    ones = ops.full(x.with_renamed({channels: one}), 1)
    real_share = ops.squeeze(slide_over(ones, slides, function, one, use_mask=True), [one])
    return ops.elementwise(tf.math.divide_no_nan, y, real_share)


def _masked_dims(dims: Sequence[Dim], use_mask: bool) -> list[Dim]:
    """Those of `dims` whose padding the windows must not see."""
    if not use_mask:
        ops.note_padding_read(dims)
    return ops.padded_dims(dims) if use_mask else []


def _fits_kernels(x: Tensor, slides: Sequence[Slide]) -> bool:
    """The native ops slide along one axis of any length, and perhaps a second of a fixed size."""
    time, *rest = (slide.dim for slide in slides)
    fixed = [*rest, *(slide.out_dim for slide in slides[1:]), x.require_feature_dim()]
    if len(rest) > 1 or not all(dim.size for dim in fixed):
        return False
    return holds_lengths(x.dims_without(time, *rest, fixed[-1]), ops.padded_dims([time, slides[0].out_dim]))


def _slide_natively(
    x: Tensor, slides: Sequence[Slide], kernel: Callable[..., tf.Tensor], out_feature_dim: Dim, use_mask: bool
) -> Tensor:
    """`slide_over` for `kernel(values, the dims of the result's frames, time=, width=, lengths=)`, a native op."""
    run, feature_dim = current_run(), x.require_feature_dim()
    dims, out_dims = [slide.dim for slide in slides], [slide.out_dim for slide in slides]
    outer = x.dims_without(*dims, feature_dim)
    lengths = ops.flatten(run.sizes(dims[0]), [outer]) if _masked_dims(dims, use_mask) else None
    time, *width = (
        native_ops.Windows(run.width(slide.out_dim), slide.size, slide.stride, slide.dilation, _before(slide))
        for slide in slides
    )
    values = ops.flatten(x, [outer, *([dim] for dim in dims), [feature_dim]])
    values = values if width else tf.expand_dims(values, 2)
    raw = kernel(values, [*outer, out_dims[0]], time=time, width=[*width, native_ops.Windows()][0], lengths=lengths)
    raw = raw if width else tf.squeeze(raw, 2)
    time_dim = out_dims[dims.index(x.time_dim)] if x.time_dim in dims else x.time_dim
    dims = [*outer, *out_dims, out_feature_dim]
    return Tensor(raw if len(outer) == 1 else ops.unflatten(raw, dims), dims, time_dim=time_dim, feature_dim=dims[-1])


def _before(slide: Slide) -> int:
    """The padding before the first frame, as `native_ops.Windows` takes it."""
    return -1 if slide.padding == "same" else int(slide.left_padding(0))


def _padded(x: Tensor, slide: Slide, fill: float, per_sequence: bool) -> tuple[Tensor, Dim]:
    """`x` with room for all its windows, and for one even if it is too short to have any."""
    run, padded_dim = current_run(), Dim(name="padded")
    width = x.width(slide.dim)
    needed = (tf.maximum(run.width(slide.out_dim), 1) - 1) * slide.stride + slide.span
    sizes = run.sizes(slide.dim)
    left = slide.left_padding(sizes.raw if per_sequence else width)
    if not (per_sequence and tf.is_tensor(left)):
        return ops.pad(x, slide.dim, left, tf.maximum(needed - left - width, 0), padded_dim, fill), padded_dim
    room = Dim(name="room")
    x = ops.pad(x, slide.dim, slide.span, tf.maximum(needed - width, 0), room, fill)
    starts = sizes.with_raw(slide.span - left)
    indices = ops.elementwise(tf.add, starts, Tensor(tf.range(needed), [padded_dim]))
    return ops.gather(x, room, indices), padded_dim


def _convolve(slides: Sequence[Slide], groups: int, padding: str, weights: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    strides, dilations = [slide.stride for slide in slides], [slide.dilation for slide in slides]
    if groups > 1 and groups == x.shape[-1] and len(slides) == 1 and 1 in (strides[0], dilations[0]):
        depthwise = tf.reshape(weights, [1, slides[0].size, groups, -1])
        steps = [1, strides[0], strides[0], 1]
        return tf.nn.depthwise_conv2d(x[:, None], depthwise, steps, padding, dilations=[1, dilations[0]])[:, 0]
    # TensorFlow takes no stride together with a dilation, and has no gradient for groups on a CPU.
    if max(strides) > 1 and max(dilations) > 1:
        weights, dilations = _dilated(weights, dilations), [1] * len(slides)
    if builds_for_gpu():
        return tf.nn.convolution(x, weights, strides, padding, dilations=dilations)
    parts = zip(tf.split(x, groups, -1), tf.split(weights, groups, -1), strict=True)
    return tf.concat([tf.nn.convolution(part, w, strides, padding, dilations=dilations) for part, w in parts], -1)


def _dilated(weights: tf.Tensor, dilations: Sequence[int]) -> tf.Tensor:
    """The filter with zeros between its taps."""
    for axis, dilation in enumerate(dilations):
        taps = [[tap, *[tf.zeros_like(tap)] * (dilation - 1)] for tap in tf.unstack(weights, axis=axis)]
        weights = tf.stack([frame for tap in taps[:-1] for frame in tap] + taps[-1][:1], axis)
    return weights
