"""For each layer class that can stream: which frames of its input a frame of its output reads."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import tensorflow as tf

from returnn_tf.base.errors import Unavailable
from returnn_tf.layers.basic.eval import evaluate
from returnn_tf.layers.basic.normalization import batch_norm
from returnn_tf.layers.conv.sliding import make_slides, spatial_dims
from returnn_tf.layers.rec.recurrence import split_initial
from returnn_tf.layers.rec.windows import margins
from returnn_tf.layers.shape.padding import amounts_for
from returnn_tf.network import LayerContext
from returnn_tf.network.builder import arguments_of
from returnn_tf.network.graph import Node, Ref
from returnn_tf.nn.conv import Slide
from returnn_tf.streaming.positions import Linear
from returnn_tf.streaming.timing import Window
from returnn_tf.streaming.tracing import op_across_frames
from returnn_tf.tensor import Dim, Template, Tensor, ops

__all__ = ["Carried", "Recurrence", "Windowed", "require_built_in", "rule_for", "time_of"]


class Windowed(NamedTuple):
    """The layer gives the same for a stretch of its input as for all, except near the ends of the stretch.

    Attributes:
        out_dim: The frames of the result, before the layer gives them any other name.
        positions: The option that holds indices of frames or the encoding of distances, if there is one.
    """

    window: Window
    out_dim: Dim
    positions: str | None = None


Carried = Callable[[str, Tensor], Tensor]
"""Gives the state of this name that the frames so far have left or, at the start, the given initial value."""


class Recurrence(NamedTuple):
    """The layer takes each frame once, and carries all that it needs of the earlier ones in a state.

    Attributes:
        resumed: Gives the layer with the `Carried` state as its initial one.
        last_state: Gives the state after such a layer has been built.
    """

    resumed: Callable[[LayerContext, Carried], Node]
    last_state: Callable[[LayerContext], dict[str, Tensor]]


Rule = Windowed | Recurrence | None
"""None means that each frame of the output reads only the same frame of the inputs."""


class _Layer:
    """A layer as a dry run has built it. `x` is its first input, and `options` include the defaults."""

    def __init__(self, ctx: LayerContext, linear_of: Callable[[Ref], Linear | None]) -> None:
        self.ctx, self.node, self.linear_of = ctx, ctx.node, linear_of
        self.sources, options = arguments_of(ctx)
        self.options: dict[str, Any] = (ctx.node.spec.function.__kwdefaults__ or {}) | options
        self.y = ctx.builder.get(Ref(ctx.node))
        self.x = self.sources[0] if self.sources else self.y
        self.time = time_of(self.x)

    def along_time(self, axes: ops.AxisSpec) -> Dim | None:
        """The time dim of `x`, if it is among `axes`."""
        return self.time if self.time in ops.find_dims(self.x, axes) else None


def time_of(x: Template) -> Dim | None:
    return next((dim for dim in x.own_dims if dim.is_dynamic), None)


def _unknown(node: Node) -> Unavailable:
    return Unavailable(f"it is not known how far the class {node.spec.name!r} looks ahead")


def require_built_in(node: Node) -> None:
    """A config's own class may have the name of one of ours."""
    if not node.spec.function.__module__.startswith(("returnn_tf.layers.", "returnn_tf.network.")):
        raise _unknown(node)


def rule_for(ctx: LayerContext, linear_of: Callable[[Ref], Linear | None]) -> Rule:
    """How the layer of `ctx` streams. One that cannot, or whose class is unknown here, is `Unavailable`."""
    node = ctx.node
    if node.spec.name not in _RULES:
        raise _unknown(node)
    if node.common.control_dependencies_on_output or node.input_options.dropout_on_forward:
        raise Unavailable("a stream does not implement 'control_dependencies_on_output' and 'dropout_on_forward'")
    layer = _Layer(ctx, linear_of)
    if own := node.common.batch_norm:
        _require_running_statistics(layer, layer.y, own if isinstance(own, Mapping) else {})
    if node.spec.name != "activation":
        last = layer.y.feature_dim if node.spec.name in _LINEAR else None
        for name in filter(None, map(layer.options.get, ["activation", "gate_activation"])):
            _require_framewise_activation(layer.y.with_last(*filter(None, [last])), name)
    return _RULES[node.spec.name](layer)


def _whole(hint: str | None = None) -> Unavailable:
    return Unavailable("it looks at the whole recording", hint)


def _framewise(*axis_options: str) -> Callable[[_Layer], Rule]:
    """The rule of a class that works along the axes in these options, or along "F". Any that drops time is refused."""

    def rule(layer: _Layer) -> Rule:
        for name in axis_options:
            is_along_time = layer.x.feature_dim is layer.time if name == "F" else layer.along_time(layer.options[name])
            if is_along_time and layer.time:
                raise _whole()
        return None

    return rule


def _require_framewise(y: Tensor, inputs: list[Tensor], subject: str) -> None:
    if kind := op_across_frames(y, inputs):
        raise Unavailable(f"{subject} has the op {kind}, which may look ahead")


def _require_framewise_activation(x: Tensor, name: str, **options: Any) -> None:
    _require_framewise(ops.activate(x, name, **options), [x], f"its activation {name!r}")


def _activation(layer: _Layer) -> Rule:
    name, x = layer.options["activation"], layer.x
    if name in ("softmax", "log_softmax"):
        if x.feature_dim in (None, layer.time):
            raise _whole()
    elif name != "safe_log":
        _require_framewise_activation(x, name, **layer.options["opts"] or {})
    return None


_BINARY = {
    *("+", "-", "*", "/", "//", "%", "add", "sub", "subtract", "mul", "multiply", "truediv", "divide", "floordiv"),
    *("mod", "floormod", "average", "maximum", "minimum", "pow", "squared_difference", "divide_no_nan", "atan2"),
    *("multiply_no_nan", "logical_and", "logical_or", "logical_xor", "xlogy"),
}


def _combine(layer: _Layer) -> Rule:
    options = layer.options
    if options["eval"] is not None:
        y = evaluate(layer.ctx, layer.sources, options["eval"], options["eval_locals"] or {})
        _require_framewise(y, layer.sources, "its code")
    elif options["kind"] not in _BINARY:
        raise Unavailable(f"it is not known how far the kind {options['kind']!r} looks ahead")
    return None


def _require_running_statistics(layer: _Layer, x: Tensor, options: Mapping[str, Any]) -> None:
    if op_across_frames(batch_norm(layer.ctx, x, **options), [x]):
        hint = "From behaviour version 12, and without 'force_sample', it takes only the running ones."
        raise Unavailable("its batch norm takes statistics of the whole recording", hint)


def _batch_norm(layer: _Layer) -> Rule:
    _require_running_statistics(layer, layer.x, layer.options)
    return None


def _plain(*names: str) -> Callable[[_Layer], Rule]:
    """The rule of a class that works frame by frame unless one of these options is set."""

    def rule(layer: _Layer) -> Rule:
        for name in (name for name in names if layer.options[name] is not None):
            raise Unavailable(f"a stream does not implement its option {name!r}")
        return None

    return rule


def _sliding(slide: Slide, out_dim: Dim) -> Windowed:
    if slide.padding == "same" and slide.stride > 1 and slide.span > 2:
        hint = "Use 'same_static' or a number as the padding; in rf, 'causal', a number, or behaviour version 24."
        raise Unavailable("with a stride, its 'same' padding depends on the length of the whole recording", hint)
    left = int(slide.left_padding(0))
    return Windowed(Window(left, slide.span - left, slide.stride), out_dim)


def _convolution(layer: _Layer) -> Rule:
    options = layer.options
    sizes = options.get("filter_size") or options["pool_size"]
    dims = spatial_dims(layer.x, options["in_spatial_dims"])
    dims += [Dim(1) for _ in sizes[len(dims) :]]  # The options `input_*` make these.
    slides = make_slides(dims, sizes, options["strides"] or sizes, options["dilation_rate"], options["padding"])
    return next((_sliding(slide, slide.out_dim) for slide in slides if slide.dim is layer.time), None)


def _windows(layer: _Layer) -> Rule:
    rows = [row for row in layer.options["windows"] if row[0] is layer.time]
    return next((_sliding(Slide(dim, *rest), out_dim) for dim, out_dim, *rest in rows), None)


def _window(layer: _Layer) -> Rule:
    options = layer.options
    if not (time := layer.along_time(options["axis"])):
        return None
    size, stride, padding = options["window_size"] or options["window_dim"].size, options["stride"], options["padding"]
    left, _ = margins(size, options["window_left"], options["window_right"], padding)
    return Windowed(
        Window(left, size - left, stride), (time if padding == "same" else time - (size - 1)).ceildiv(stride)
    )


def _stft(layer: _Layer) -> Rule:
    options = layer.options
    if not (time := layer.along_time(options["in_spatial_dims"] or "T")):
        return None
    size, shift = options["frame_size"], options["frame_shift"]
    return Windowed(Window(0, size, shift), (time - (size - 1)).ceildiv(shift))


def _pad(layer: _Layer) -> Rule:
    options, dims = layer.options, ops.find_dims(layer.x, layer.options["axes"])
    if not layer.time or layer.time not in dims:
        return None
    if options["mode"].lower() != "constant":
        raise Unavailable(f"a stream does not implement the mode {options['mode']!r} along time")
    left, right = amounts_for(options["padding"], len(dims))[dims.index(layer.time)]
    count = (left.size or 0) if isinstance(left, Dim) else left
    return Windowed(Window(count, 1 - count), left + layer.time + right)


def _crop(layer: _Layer) -> Rule:
    start = layer.options["start"]
    return (
        Windowed(Window(-start, start + 1), layer.options["new_dim"])
        if layer.along_time(layer.options["axis"])
        else None
    )


def _slice(layer: _Layer) -> Rule:
    options = layer.options
    if not (time := layer.along_time(options["axis"])):
        return None
    start, end, step = options["slice_start"] or 0, options["slice_end"], options["slice_step"] or 1
    if step < 0 or (end is not None and end >= 0):
        raise _whole()
    dropped = -(end or 0)
    return Windowed(
        Window(0, start + 1 + dropped, step), ((time.sub_left(start) if start else time) - dropped).ceildiv(step)
    )


def _shift_axis(layer: _Layer) -> Rule:
    options, amount = layer.options, layer.options["amount"]
    if not (time := layer.along_time(options["axis"])):
        return None
    if not options["pad"] or (amount < 0 and options["adjust_size_info"]):
        raise Unavailable("a stream implements only shifts that keep the length", "Use 'slice' for the others.")
    return Windowed(Window(amount, 1 - amount), time)


def _stacking(parts: list[Any], out_dim: Callable[[int], Dim]) -> Windowed:
    """Time is reshaped into `parts`, which streams if each group of neighbouring frames becomes one."""
    first, *sizes = (part.size or -1 if isinstance(part, Dim) else part for part in parts)
    if first != -1 or -1 in sizes:
        raise _whole()
    count = math.prod(sizes)
    return Windowed(Window(0, count, count), out_dim(count))


def _split_dims(layer: _Layer) -> Rule:
    is_number = isinstance(axis := layer.options["axis"], int)
    x = layer.x.with_first(*layer.x.batch_dims) if is_number else layer.x
    time = layer.time
    return _stacking(layer.options["dims"], time.ceildiv) if time and ops.find_dim(x, axis) is time else None


def _reshape(layer: _Layer) -> Rule:
    old, new = layer.options["in_dims"], layer.options["out_dims"]
    if not layer.along_time(old):
        return None
    if len(old) > 1 or not all(isinstance(dim, Dim) for dim in new):
        raise Unavailable("a stream does not implement reshaping time together with other axes")
    return _stacking(new, lambda count: new[0])


def _gather(layer: _Layer) -> Rule:
    if not layer.along_time(layer.options["axis"]):
        return None
    given = layer.node.options["position"]
    indices = layer.linear_of(given) if isinstance(given, Ref) else None
    if not indices or indices.per_position < 1 or indices.length or not (out_dim := time_of(layer.y)):
        raise Unavailable("the frames that it picks are no windows of a fixed size")
    return Windowed(Window(-indices.low, indices.high + 1, indices.per_position), out_dim, "position")


def _attention(layer: _Layer, is_causal: bool, positions: str) -> Windowed:
    size, time = layer.options["chunk_size"], layer.time
    if not (time and (size or is_causal)):
        hint = "Give it a 'chunk_size' and a 'left_context', and train again."
        raise Unavailable("its attention sees all later frames", hint)
    return Windowed(Window(layer.options["left_context"], chunk=size or 1), time, positions)


def _self_attention(layer: _Layer) -> Rule:
    _plain("initial_state")(layer)
    is_along_time = layer.along_time("T")
    return _attention(layer, layer.options["attention_left_only"], "key_shift") if is_along_time else None


def _scaled_dot_attention(layer: _Layer) -> Rule:
    options = layer.options
    queries = options["causal_dim"] or options["query_dim"]
    if options["drop_rate"]:
        raise Unavailable("it drops weights at random")
    if not options["axis"].is_dynamic and not (queries and queries.is_dynamic and options["causal_dim"]):
        return _plain("chunk_size", "distance_keys", "frequencies")(layer)
    found = _attention(layer, options["causal_dim"] is not None, "distance_keys")
    if queries is not layer.time or not options["axis"].is_dynamic:
        raise _whole()
    _plain("bias", "past")(layer)
    return found


def _parts(names: Mapping[str, str]) -> Callable[[LayerContext], dict[str, Tensor]]:
    return lambda ctx: {name: ctx.builder.get(Ref(ctx.node, part)) for name, part in names.items()}


def _with_options(node: Node, **options: Any) -> Node:
    return dataclasses.replace(node, options=node.options | options)


def _weighted_lstm(layer: _Layer) -> Rule:
    def resumed(ctx: LayerContext, carried: Carried) -> Node:
        return _with_options(ctx.node, **{name: carried(name, ctx.get(ctx.node.options[name])) for name in "hc"})

    return Recurrence(resumed, _parts({"h": "h", "c": "c"})) if layer.along_time(layer.options["axis"]) else None


def _cell(layer: _Layer) -> Rule:
    options, prefix = layer.options, "last_state:"
    if isinstance(options["unit"], Mapping):
        raise Unavailable("it is not known how far a loop of layers looks ahead", "A cell, such as 'lstm', streams.")
    if options["state"] or not layer.along_time(options.get("axis") or "T"):
        return None
    if options.get("direction") == -1:
        raise Unavailable("it runs backwards in time")
    parts = [ref.part for ref in layer.ctx.builder.values if ref.node is layer.node and ref.part.startswith(prefix)]
    names = {part.removeprefix(prefix): part for part in parts if part != f"{prefix}*"}
    initial = dict(zip(names, split_initial(options["initial_state"], list(names)), strict=True))

    def resumed(ctx: LayerContext, carried: Carried) -> Node:
        def state(name: str) -> Callable[[Template], Tensor]:
            given = None if str(initial[name]).startswith("keep_over_epoch") else initial[name]
            return lambda like: carried(name, ctx.initial_value(given, like, f"rec/initial_{name}"))

        return _with_options(ctx.node, initial_state={name: state(name) for name in names})

    return Recurrence(resumed, _parts(names))


def _cumsum(layer: _Layer) -> Rule:
    if not (time := layer.along_time(layer.options["axis"])):
        return None
    if layer.options["reverse"]:
        raise Unavailable("it runs backwards in time")
    if layer.node.initial_output is not None or layer.node.common.batch_norm:
        raise Unavailable("a stream does not implement its 'initial_output' and 'batch_norm'")

    def resumed(ctx: LayerContext, carried: Carried) -> Node:
        return dataclasses.replace(ctx.node, initial_output=lambda like: carried("sum", ops.full(like, 0)))

    def last_state(ctx: LayerContext) -> dict[str, Tensor]:
        y = ctx.builder.get(Ref(ctx.node))
        return {"sum": ops.gather(y, time, Tensor(tf.convert_to_tensor(y.width(time) - 1)))}

    return Recurrence(resumed, last_state)


def _positional_encoding(layer: _Layer) -> Rule:
    if layer.options["constant"] >= 0 or not (time := layer.along_time(layer.options["axis"])):
        return None
    _plain("offset")(layer)

    def resumed(ctx: LayerContext, carried: Carried) -> Node:
        return _with_options(ctx.node, offset=carried("position", Tensor(tf.constant(0))))

    def last_state(ctx: LayerContext) -> dict[str, Tensor]:
        return {
            "position": Tensor(
                tf.add(ctx.run.width(time), offset.raw if (offset := ctx.node.options.get("offset")) else 0)
            )
        }

    return Recurrence(resumed, last_state)


_LINEAR = "linear", "forward", "hidden"
_RULES: dict[str, Callable[[_Layer], Rule]] = {
    **dict.fromkeys(["input", "copy", "dropout", "identity", "source", "subnetwork", "scaled_grad"], _framewise()),
    **dict.fromkeys(["cast", "transpose", "swap_axes", "expand_dims", "squeeze", "reinterpret_data"], _framewise()),
    **dict.fromkeys(["merge_dims", "combine_dims", "split", "concat", "join", "stack", "tile"], _framewise()),
    **dict.fromkeys(["constant", "compare", "switch", "fill_unused", "signal_masking", "elemwise_prod"], _framewise()),
    **dict.fromkeys([*_LINEAR, "softmax", "weighted_linear", "weighted_lstm_step", "dot", "gating"], _framewise()),
    **dict.fromkeys(["layer_norm", "weighted_layer_norm", "reduce", "math_norm"], _framewise()),
    **dict.fromkeys(["reduce_out", "tile_features", "mel_filterbank", "dct"], _framewise("F")),
    **dict.fromkeys(["alternating_real_to_complex", "complex_to_alternating_real"], _framewise("F")),
    "complex_linear_projection": _framewise("F"),
    "norm": _framewise("axis", "axes"),
    **dict.fromkeys(["softmax_over_spatial", "top_k", "rfft"], _framewise("axis")),
    "seq_len_mask": _plain("seq_len_source", "start", "window_start"),
    "activation": _activation,
    "combine": _combine,
    "eval": _combine,
    "batch_norm": _batch_norm,
    "conv": _convolution,
    "pool": _convolution,
    "filter_windows": _windows,
    "pool_windows": _windows,
    "window": _window,
    "stft": _stft,
    "pad": _pad,
    "crop": _crop,
    "slice": _slice,
    "shift_axis": _shift_axis,
    "split_dims": _split_dims,
    "reshape": _reshape,
    "gather": _gather,
    "self_attention": _self_attention,
    "scaled_dot_attention": _scaled_dot_attention,
    "weighted_lstm": _weighted_lstm,
    "rec": _cell,
    "rnn_cell": _cell,
    "cumsum": _cumsum,
    "positional_encoding": _positional_encoding,
}
