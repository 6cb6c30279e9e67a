"""Convolution and pooling. TensorFlow has the channels last, and ONNX right after the batch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from returnn_tf.export.onnx.conversion import Inexpressible, Translator, constant_of, rank_of, translates
from returnn_tf.export.onnx.graph import Value


@translates("Conv2D", "Conv3D", "DepthwiseConv2dNative")
def _conv(g: Translator, op: tf.Operation, x: Value, filters: Value) -> Value:
    *window, inputs, outputs = op.inputs[1].shape
    if None in (*window, inputs, outputs):
        raise Inexpressible("with filters of an unknown size")
    groups = (op.inputs[0].shape[-1] or inputs) // inputs
    if op.type == "DepthwiseConv2dNative":
        filters, groups = g.reshape(filters, [*window, 1, inputs * outputs]), inputs
    dilations = op.get_attr("dilations")[1:-1]
    spans = [(size - 1) * dilation + 1 for size, dilation in zip(window, dilations, strict=True)]
    x = _channels_first(g, op, x, len(window))
    if op.get_attr("padding") == b"SAME" and max(op.get_attr("strides")) > 1:
        x, padding = g.op("Pad", x, _same_pads(g, op, x, spans)), {}
    else:
        padding = _padding(op, spans)
    filters = g.transpose(filters, [len(window) + 1, len(window), *range(len(window))])
    y = g.op("Conv", x, filters, group=groups, strides=op.get_attr("strides")[1:-1], dilations=dilations, **padding)
    return _channels_last(g, y, len(window))


@translates("Conv2DBackpropInput")
def _transposed_conv(g: Translator, op: tf.Operation, shape: Value, filters: Value, x: Value) -> Value:
    """All frames that the filters reach, and then as many cut off or added as it takes to get the `shape`."""
    if max(op.get_attr("dilations")) > 1 or op.get_attr("padding") == b"EXPLICIT":
        raise Inexpressible("with a dilation or explicit padding")
    x, filters = _channels_first(g, op, x, 2), g.transpose(filters, [3, 2, 0, 1])
    y = g.op("ConvTranspose", x, filters, strides=op.get_attr("strides")[1:-1])
    wanted = g.vector(g.item(shape, 1), g.item(shape, 2))
    excess = g.op("Max", g.op("Sub", g.op("Shape", y, start=2), wanted), 0)
    start = g.op("Div", excess, 2) if op.get_attr("padding") == b"SAME" else g.vector(0, 0)
    y = g.op("Pad", y, g.vector(*[0] * 6, g.op("Max", g.op("Sub", wanted, g.op("Shape", y, start=2)), 0)))
    return _channels_last(g, g.op("Slice", y, start, g.op("Add", start, wanted), [2, 3]), 2)


@translates("MaxPool", "MaxPool3D", "AvgPool", "AvgPool3D")
def _pool(g: Translator, op: tf.Operation, x: Value) -> Value:
    window, strides = op.get_attr("ksize")[1:-1], op.get_attr("strides")[1:-1]
    x, options = _channels_first(g, op, x, len(window)), {"kernel_shape": window, "strides": strides}
    operator = "MaxPool" if op.type.startswith("Max") else "AveragePool"
    if op.get_attr("padding") != b"SAME" or max(strides) == 1:
        y = g.op(operator, x, **options, **_padding(op, window))
    elif operator == "MaxPool":
        y = g.op(operator, g.op("Pad", x, _same_pads(g, op, x, window), -np.inf), **options)
    else:  # The mean over the real frames alone.
        ones = g.op("Expand", g.constant(1, x.dtype), g.vector(1, 1, g.op("Shape", x, start=2)))
        pads = _same_pads(g, op, x, window)
        y = g.op("Div", *(g.op(operator, g.op("Pad", each, pads), **options) for each in (x, ones)))
    return _channels_last(g, y, len(window))


@translates("SpaceToBatchND")
def _space_to_batch(g: Translator, op: tf.Operation, x: Value, block: Value, amounts: Value) -> Value:
    """With its inverse below, this is how TensorFlow dilates a window."""
    sizes, rank = constant_of(block), rank_of(op.inputs[0])
    count = len(sizes)
    pads = g.reshape(g.transpose(g.int64(amounts), [1, 0]), [-1])
    x = g.op("Pad", x, pads, None, list(range(1, count + 1)))
    blocks, rest = (
        [g.op("Div", g.size(x, 1 + n), size) for n, size in enumerate(sizes)],
        g.op("Shape", x, start=count + 1),
    )
    split = g.reshape(x, g.vector(g.size(x, 0), *(n for pair in zip(blocks, sizes, strict=True) for n in pair), rest))
    order = [*range(2, 2 * count + 1, 2), 0, *range(1, 2 * count, 2), *range(2 * count + 1, rank + count)]
    return g.reshape(g.transpose(split, order), g.vector(g.op("Mul", g.size(x, 0), int(np.prod(sizes))), *blocks, rest))


@translates("BatchToSpaceND")
def _batch_to_space(g: Translator, op: tf.Operation, x: Value, block: Value, crops: Value) -> Value:
    sizes, rank = constant_of(block), rank_of(op.inputs[0])
    count, rows = len(sizes), g.op("Div", g.size(x, 0), int(np.prod(sizes)))
    split = g.reshape(x, g.vector(*sizes, rows, g.op("Shape", x, start=1)))
    order = [count, *(axis for n in range(count) for axis in (count + 1 + n, n)), *range(2 * count + 1, rank + count)]
    widths = g.op("Mul", g.op("Shape", x, start=1, end=count + 1), sizes)
    y = g.reshape(g.transpose(split, order), g.vector(rows, widths, g.op("Shape", x, start=count + 1)))
    before, after = (g.op("Gather", g.int64(crops), np.int64(side), axis=1) for side in range(2))
    return g.op("Slice", y, before, g.op("Sub", widths, after), list(range(1, count + 1)))


def _channels_first(g: Translator, op: tf.Operation, x: Value, axes: int) -> Value:
    if not op.get_attr("data_format").endswith(b"C"):
        raise Inexpressible("with the channels first")
    return g.transpose(x, [0, axes + 1, *range(1, axes + 1)])


def _channels_last(g: Translator, x: Value, axes: int) -> Value:
    return g.transpose(x, [0, *range(2, axes + 2), 1])


def _padding(op: tf.Operation, spans: Sequence[int]) -> dict[str, Any]:
    """The attribute for padding that does not depend on the number of frames."""
    if op.get_attr("padding") == b"EXPLICIT":
        amounts = op.get_attr("explicit_paddings")[2:-2]
        return {"pads": amounts[::2] + amounts[1::2]}
    is_same = op.get_attr("padding") == b"SAME"
    return {"pads": [(span - 1) // 2 for span in spans] + [span // 2 for span in spans]} if is_same else {}


def _same_pads(g: Translator, op: tf.Operation, x: Value, spans: Sequence[int]) -> Value:
    """What "SAME" adds to `x` [N, C, ...] for windows with strides."""
    last = g.op("Mod", g.op("Sub", g.op("Shape", x, start=2), 1), op.get_attr("strides")[1:-1])
    total = g.op("Max", g.op("Sub", [span - 1 for span in spans], last), 0)
    before = g.op("Div", total, 2)
    return g.vector(0, 0, before, 0, 0, g.op("Sub", total, before))
