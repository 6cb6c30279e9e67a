"""Calls of functions. Those that `nn.kernels.composite` has marked become ONNX's own operators."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from returnn_tf.export.onnx.conversion import Inexpressible, Translator, translates
from returnn_tf.export.onnx.graph import Value
from returnn_tf.export.onnx.weights import stored
from returnn_tf.nn.kernels import composite_of
from returnn_tf.nn.recurrent import GATE_ORDER
from returnn_tf.tensor.tf_internals import called_graph

_ONNX_GATE_ORDER = "iofj"
_NEVER = -1e30  # an energy that gives no weight


class _Call(NamedTuple):
    """The graph to add to, and the static shapes of the tensors among the arguments."""

    g: Translator
    shapes: dict[str, tf.TensorShape]


@translates("PartitionedCall", "StatefulPartitionedCall")
def _call(g: Translator, op: tf.Operation, *inputs: Any) -> Any:
    """A composite with an option or a type that its operator lacks is translated op by op, as any function is."""
    marked = composite_of(op)
    if marked and all(isinstance(x, Value) and x.dtype in (np.float32, np.int32) for x in inputs):
        function, arguments = _COMPOSITES[marked.name], marked.options | dict(zip(marked.inputs, inputs, strict=True))
        if arguments.keys() <= inspect.signature(function).parameters.keys():
            try:
                return function(
                    _Call(g, {k: x.shape for k, x in zip(marked.inputs, op.inputs, strict=True)}), **arguments
                )
            except Inexpressible:
                pass
    return g.inline(called_graph(op, "f"), inputs)


def _frame_norm(
    call: _Call, x: Value, scale: Value, epsilon: float, bias: Value | None = None, rms: bool = False
) -> Value:
    if not rms:
        return call.g.op("LayerNormalization", x, scale, bias, epsilon=float(epsilon))
    y = call.g.op("RMSNormalization", x, scale, epsilon=float(epsilon))
    return call.g.op("Add", y, bias) if bias else y


def _lstm(
    call: _Call, x: Value, w_recurrent: Value, lengths: Value, h0: Value, c0: Value, reverse: bool = False
) -> list[Value]:
    """Its input is projected already, but the operator must have a matrix."""
    identity = call.g.constant(np.eye(call.shapes["w_recurrent"][1]), np.float32)
    return _lstm_layer(call, x, identity, w_recurrent, lengths, h0, c0, reverse=reverse)


def _lstm_layer(
    call: _Call,
    inputs: Value,
    w_input: Value,
    w_recurrent: Value,
    lengths: Value,
    h0: Value,
    c0: Value,
    bias: Value | None = None,
    reverse: bool = False,
) -> list[Value]:
    g, size = call.g, call.shapes["w_recurrent"][0]

    def by_gate(weights: Value) -> np.ndarray:
        if weights.array is None:
            raise Inexpressible
        gates = dict(zip(GATE_ORDER, np.split(weights.array, 4, -1), strict=True))
        return np.concatenate([gates[gate] for gate in _ONNX_GATE_ORDER], -1).T[None]

    matrices = [stored(g, g.constant(by_gate(each))) for each in (w_input, w_recurrent)]
    biases = bias and np.pad(by_gate(bias), [(0, 0), (0, 4 * size)])
    first = [g.op("Unsqueeze", each, [0]) for each in (h0, c0)]
    options = {"hidden_size": size, "direction": "reverse" if reverse else "forward"}
    y, *last = g.node("LSTM", [inputs, *matrices, biases, lengths, *first], [np.float32] * 3, **options)
    has_frames = g.op("Unsqueeze", g.op("Greater", lengths, 0), [1])  # An empty sequence keeps its state.
    states = [g.where(has_frames, g.op("Squeeze", new, [0]), old) for new, old in zip(last, (h0, c0), strict=True)]
    return [g.op("Squeeze", y, [1]), *states]


def _attention(
    call: _Call,
    query: Value,
    keys: Value,
    values: Value,
    scale: float = 1.0,
    causal: bool = False,
    query_lengths: Value | None = None,
    key_lengths: Value | None = None,
    past: Value | None = None,
    distance_keys: Value | None = None,
    zero_distance: Value | int = 0,
    content_bias: Value | None = None,
    distance_bias: Value | None = None,
    frequencies: Value | None = None,
) -> Value:
    """`native_ops.attention`. Masks and relative positions go into the operator's bias. Padded queries are computed."""
    g = call.g
    if isinstance(scale, Value) or scale <= 0:
        raise Inexpressible
    num_queries, num_keys = (g.cast(g.size(x, 1), np.int32) for x in (query, keys))
    query_at, key_at = (g.reshape(g.op("Range", 0, count, 1), [1, 1, -1, 1]) for count in (num_queries, num_keys))
    query_at = g.op("Add", query_at, _per_sequence(g, past)) if past else query_at
    visible = None
    if key_lengths:
        is_key = g.op("Less", key_at, _per_sequence(g, key_lengths))
        is_padding = g.op("Not", g.op("Squeeze", is_key, [1, 3]))
        keys, values = (_zeroed(g, x, is_padding) for x in (keys, values))  # It may hold NaN.
        visible = g.transpose(is_key, [0, 1, 3, 2])
    query, keys, values = (g.transpose(x, [0, 2, 1, 3]) for x in (query, keys, values))
    if causal:
        is_earlier = g.op("LessOrEqual", g.transpose(key_at, [0, 1, 3, 2]), query_at)
        visible = g.op("And", visible, is_earlier) if visible else is_earlier
    if frequencies:
        size = call.shapes["query"][3]
        query, keys = _rotated(g, query, query_at, frequencies, size), _rotated(g, keys, key_at, frequencies, size)

    def biased(bias: Value | None) -> Value:
        return g.op("Add", query, g.op("Unsqueeze", bias, [1])) if bias else query

    bias = visible and g.where(visible, g.constant(0, np.float32), _NEVER)
    if distance_keys:
        scaled = g.op("Mul", biased(distance_bias), scale)
        energy = _distance_energy(g, scaled, distance_keys, zero_distance, num_queries, num_keys)
        bias = g.op("Add", energy, bias) if bias else energy
    elif bias:
        bias = g.op("Expand", bias, g.vector(1, 1, num_queries, 1))
    return g.transpose(_attended(g, biased(content_bias), keys, values, bias, float(scale)), [0, 2, 1, 3])


def _attended(g: Translator, query: Value, keys: Value, values: Value, bias: Value | None, scale: float) -> Value:
    """The operator, which fails without queries or keys, as for a clip that is shorter than a frame."""
    full, empty = Translator(g), Translator(g)
    full.add_output(full.op("Attention", query, keys, values, bias, scale=scale), None)
    shape = g.vector(g.op("Shape", query, end=3), g.size(values, 3))
    empty.add_output(empty.op("Expand", empty.constant(0, query.dtype), shape), None)
    has_frames = g.op("Greater", g.op("Min", g.op("Size", query), g.op("Size", keys)), 0)
    return g.node("If", [has_frames], [query.dtype], then_branch=full, else_branch=empty)[0]


def _per_sequence(g: Translator, x: Value) -> Value:
    return g.reshape(x, [-1, 1, 1, 1])


def _rotated(g: Translator, x: Value, positions: Value, frequencies: Value, size: int) -> Value:
    """Each pair of neighbouring features, turned by its position times its frequency."""
    features = np.arange(size)
    angles = g.op("Mul", g.cast(positions, np.float32), g.op("Gather", frequencies, features // 2))
    sines = g.op("Mul", g.op("Sin", angles), np.where(features % 2, 1, -1).astype(np.float32))
    partners = g.op("Gather", x, features ^ 1, axis=3)
    return g.op("Add", g.op("Mul", x, g.op("Cos", angles)), g.op("Mul", partners, sines))


def _distance_energy(
    g: Translator, query: Value, table: Value, zero: Value | int, num_queries: Value, num_keys: Value
) -> Value:
    """[B, H, T, S], from the product with each distance in -T..S - 1. Rows that are read 1 shorter are shifted by 1."""
    rows = g.op("Add", g.op("Range", g.op("Neg", num_queries), num_keys, 1), zero)
    rows = g.op("Clip", rows, 0, g.op("Sub", g.cast(g.size(table, 1), np.int32), 1))
    by_distance = g.op("MatMul", query, g.transpose(g.op("Gather", table, rows, axis=1), [0, 2, 3, 1]))
    heads, width = g.op("Shape", query, end=2), g.op("Add", num_queries, num_keys)
    flat = g.reshape(by_distance, g.vector(heads, g.op("Mul", num_queries, width)))
    flat = g.op("Slice", flat, g.vector(num_queries), [2**62], [2])
    shifted = g.reshape(flat, g.vector(heads, num_queries, g.op("Sub", width, 1)))
    return g.op("Slice", shifted, [0], g.vector(num_keys), [3])


def _conv(
    call: _Call,
    x: Value,
    filters: Value,
    count: Value | int,
    time: list[int],
    width: list[int],
    bias: Value | None = None,
    lengths: Value | None = None,
) -> Value:
    """`native_ops.conv` of `x` [B, T, W, C]. One copy of the frames masks, pads and shifts each sequence."""
    g, (_, _, columns, channels), (*_, inputs, outputs) = call.g, call.shapes["x"], call.shapes["filters"]
    if None in (columns, channels, inputs, outputs):
        raise Inexpressible
    (size, stride, dilation, before), span = time, (time[0] - 1) * time[2] + 1
    batch, frames = g.size(x, 0), g.size(x, 1)
    count = g.int64(count) if isinstance(count, Value) else g.constant(count, np.int64)
    ends = g.reshape(g.int64(lengths) if lengths else frames, [-1, 1])
    excess = g.op("Max", g.op("Sub", span - 1, g.op("Mod", g.op("Sub", ends, 1), stride)), 0)
    needed = g.op("Add", g.op("Mul", g.op("Max", g.op("Sub", count, 1), 0), stride), span)
    at = g.op("Sub", g.op("Range", 0, needed, 1), g.op("Div", excess, 2) if before < 0 else before)
    # Conv fails on too few frames, but not on an empty batch.
    rows = g.op("Range", 0, g.op("Mul", batch, g.op("Min", count, 1)), 1)
    is_padding = g.op("Or", g.op("Less", at, 0), g.op("GreaterOrEqual", at, ends))
    firsts = g.op("Mul", g.reshape(g.op("Range", 0, batch, 1), [-1, 1]), frames)
    places = g.op("Add", firsts, g.op("Max", g.op("Min", at, g.op("Sub", frames, 1)), 0))
    places, is_padding = (g.op("Gather", g.op("Expand", y, g.op("Shape", places)), rows) for y in (places, is_padding))
    x = _zeroed(g, g.op("Gather", g.reshape(x, [-1, columns, channels]), places), is_padding)

    new_columns, across, step, spacing, left = width
    reach = (across - 1) * spacing + 1
    left = max(reach - 1 - (columns - 1) % step, 0) // 2 if left < 0 else left
    right = max((new_columns - 1) * step + reach - left - columns, 0)
    axes = [(stride, dilation, 0, 0), (step, spacing, left, right)]
    is_turned = columns == across == new_columns == 1  # The kernels are fast along the last axis.
    if is_turned:
        x, filters = g.reshape(x, g.vector(-1, 1, needed, channels)), g.reshape(filters, [1, size, inputs, outputs])
    strides, dilations, starts, stops = map(list, zip(*(axes[::-1] if is_turned else axes), strict=True))
    options = {"group": channels // inputs, "strides": strides, "dilations": dilations, "pads": starts + stops}
    y = g.op("Conv", g.transpose(x, [0, 3, 1, 2]), g.transpose(filters, [3, 2, 0, 1]), bias, **options)
    return g.reshape(g.transpose(y, [0, 2, 3, 1]), g.vector(batch, count, new_columns, outputs))


def _zeroed(g: Translator, x: Value, is_padding: Value) -> Value:
    """`x` [B, T, ...] with zeros where `is_padding` [B, T]. Unlike `Where`, this touches only those frames."""
    places = g.transpose(g.op("NonZero", is_padding), [1, 0])
    zeros = g.op("Expand", g.constant(0, x.dtype), g.vector(g.size(places, 0), g.op("Shape", x, start=2)))
    return g.op("ScatterND", x, places, zeros)


def _checked(call: _Call, x: Value, faults: Value, message: str) -> Value:
    """ONNX has no assertion. But a look-up outside a table fails, and the error shows the name of its node."""
    g = call.g
    return g.op("Add", x, g.op("Gather", g.constant([0], x.dtype), faults, name=message))


def _checked_lengths(call: _Call, name: str, lengths: Value, rows: Value, width: Value, least: int) -> Value:
    g = call.g
    is_wrong = g.op("Or", g.op("Less", lengths, least), g.op("Greater", lengths, width))
    missing = g.op("Abs", g.op("Sub", g.op("Size", lengths), g.int64(rows)))
    faults = g.op("Add", g.op("ReduceSum", g.int64(is_wrong)), missing)
    return _checked(call, lengths, faults, f"{name} needs a length for each row, from {least} to the padded size")


_COMPOSITES: dict[str, Callable[..., Any]] = {
    "attention": _attention,
    "checked": _checked,
    "checked_lengths": _checked_lengths,
    "conv_in_windows": _conv,
    "frame_norm": _frame_norm,
    "lstm": _lstm,
    "lstm_layer": _lstm_layer,
}
