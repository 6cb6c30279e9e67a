"""Random small networks for `bench_random_networks.py`. A seed gives a network dict, its data and its weights.

A network grows by moves. Each move adds a few layers to one dict, reads values that are already there, and returns the
value that it makes. Moves that make a container (a sub-network, a loop, a mask, a branch) grow a dict inside it.
"""

from __future__ import annotations

import dataclasses
import itertools
import random
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

__all__ = ["Case", "extern_data", "generate", "padded", "sequences", "weights"]

Layer = dict[str, Any]
_VERSIONS = (0, 1, 3, 6, 10, 11, 12, 16, 17, 18, 21, 30)
_FEATURES, _LABELS = 3, 4


@dataclasses.dataclass
class Case:
    """`outputs` are the layers to compare. With `search`, inference is a beam search.

    `differences` names the entries of `bench_random_networks.DOCUMENTED` that the network touches.
    """

    seed: int
    version: int
    network: dict[str, Layer]
    outputs: list[str] = dataclasses.field(default_factory=lambda: ["output"])
    search: bool = False
    differences: list[str] = dataclasses.field(default_factory=list)


def extern_data(time_dim: object) -> dict[str, Any]:
    """The keys "frames" and "values" have an entry for each frame of "data". "classes" has a length of its own."""
    framewise = {"same_dim_tags_as": {"t": time_dim}, "available_for_inference": True}
    return {
        "data": {"dim": _FEATURES, **framewise},
        "frames": {"dim": _LABELS, "sparse": True, **framewise},
        "values": {"dim": 2, **framewise},
        "classes": {"dim": _LABELS, "sparse": True},
        "speaker": {"dim": 2, "shape": (2,), "available_for_inference": True},
    }


def sequences(seed: int, *, same_length: bool = False) -> list[dict[str, np.ndarray]]:
    """Three sequences. The last label of "classes" is its only 0."""
    rng = np.random.default_rng(seed)
    lengths = [7, 7, 7] if same_length else rng.permutation([6, 7, 9])
    return [
        {
            "data": np.float32(rng.normal(size=(length, _FEATURES))),
            "frames": np.int32([1, *rng.integers(0, _LABELS, length - 1)]),
            "values": np.float32(rng.uniform(size=(length, 2))),
            "classes": np.int32([*rng.integers(1, _LABELS, (length - 1) // 2 - 1), 0]),
            "speaker": np.float32(rng.uniform(size=2)),
        }
        for length in lengths
    ]


def padded(batch: Sequence[dict[str, np.ndarray]], key: str) -> tuple[np.ndarray, np.ndarray]:
    """One data key of a batch, padded with zeros, and its lengths."""
    arrays = [sequence[key] for sequence in batch]
    lengths = np.int32([len(array) for array in arrays])
    values = np.zeros((len(arrays), lengths.max(), *arrays[0].shape[1:]), arrays[0].dtype)
    for row, array in zip(values, arrays, strict=True):
        row[: len(array)] = array
    return values, lengths


def weights(name: str, shape: Sequence[int]) -> np.ndarray:
    """The value of a parameter, from its name alone. None is 0 or 1, so that none can be left out unnoticed."""
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    return np.float32(rng.uniform(0.5, 1.5, shape) if name.endswith("variance") else rng.normal(0, 0.6, shape))


@dataclasses.dataclass(frozen=True)
class _Value:
    """Floats over the batch, perhaps a `time` axis, and `size` features. Times of one name have the same lengths."""

    name: str
    size: int
    time: str | None


class _Dict:
    """A dict of layers while it grows. In the unit of a loop, `steps` is the time that the loop runs along."""

    def __init__(self, case: Case, rng: random.Random, inputs: Sequence[_Value], outer: _Dict | None = None) -> None:
        self.case, self.rng, self.outer = case, rng, outer
        self.layers: dict[str, Layer] = {}
        self.values, self.unread = list(inputs), list(inputs)
        self.numbers: Iterator[int] = outer.numbers if outer else itertools.count()
        self.step_number: str = f"base:{outer.step_number}" if outer else ""
        self.depth: int = outer.depth + 1 if outer else 0
        self.steps: str | None = outer.steps if outer else None
        self.has_targets: bool = outer.has_targets if outer else True
        self.has_losses: bool = outer.has_losses if outer else True

    def chance(self, probability: float) -> bool:
        return self.rng.random() < probability

    def one_of(self, *choices: Any) -> Any:
        return self.rng.choice(choices)

    def maybe(self, probability: float, **options: Any) -> Layer:
        return options if self.chance(probability) else {}

    def size(self) -> int:
        return self.rng.randint(2, 4)

    def differs(self, topic: str) -> None:
        if topic not in self.case.differences:
            self.case.differences.append(topic)

    def new_name(self, stem: str) -> str:
        """It is unique in the network: upstream takes the axes of layers with the same name for the same."""
        return f"{stem}{next(self.numbers)}"

    def add(self, kind: str, source: _Value | str | Sequence[_Value | str], /, **options: Any) -> str:
        """Add a layer of the class `kind`, and return its name."""
        sources = [source] if isinstance(source, _Value | str) else source
        names = [each.name if isinstance(each, _Value) else each for each in sources]
        name = self.new_name(kind)
        self.layers[name] = {"class": kind, "from": names[0] if len(names) == 1 else names, **options}
        return name

    def linear(self, source: _Value | str | Sequence[_Value | str], size: int, **options: Any) -> str:
        return self.add("linear", source, **{"activation": None, "n_out": size, **options})

    def like(self, x: _Value, kind: str, /, **options: Any) -> _Value:
        """Add a layer whose output has the axes of its input."""
        return dataclasses.replace(x, name=self.add(kind, x, **options))

    def pick(self, fits: Callable[[_Value], bool] = lambda x: True) -> _Value:
        """Mostly the newest value that nothing reads yet."""
        fresh, every = [x for x in self.unread if fits(x)], [x for x in self.values if fits(x)]
        x = fresh[-1] if fresh and self.chance(0.8) else self.rng.choice(every)
        self.unread = [other for other in self.unread if other != x]
        return x

    def partner(self, x: _Value, *, same_size: bool = False) -> _Value:
        """A value that can be combined with `x`, perhaps one from outside."""
        outside = [y for y in self.outside() if y.time is None or (y.time == x.time and not self.steps)]
        if outside and self.chance(0.3):
            y = self.rng.choice(outside)
            y = y if x.time or not y.time else x
        else:
            y = self.pick(lambda y: y.time in (x.time, None)) if x in self.values else x
        return _Value(self.linear(y, x.size), x.size, y.time) if same_size and y.size != x.size else y

    def outside(self) -> list[_Value]:
        return [dataclasses.replace(x, name=f"base:{x.name}") for x in self.outer.values] if self.outer else []

    def grow(self, count: int) -> None:
        for _ in range(count):
            x = self.pick()
            moves = [*_FRAME_MOVES, *(_TIME_MOVES if x.time else _STEP_MOVES if self.steps else [])]
            if self.depth < 2 and self.chance(0.45 - 0.2 * self.depth):
                moves = [_subnetwork, _subnetwork, _cond]
                moves += [_loop, _loop, _loop, _masked] if x.time else [_masked, _masked] if self.steps else []
            self.keep(self.rng.choice(moves)(self, x))

    def keep(self, x: _Value) -> None:
        self.values.append(x)
        self.unread.append(x)

    def finish(self, fits: Callable[[_Value], bool] = lambda x: True) -> _Value:
        """Add the layer "output", and perhaps a loss."""
        x = self.pick(fits)
        self.layers["output"] = {"class": "copy", "from": x.name}
        if self.has_losses and self.chance(0.5):
            _loss(self, self.pick())
        return dataclasses.replace(x, name="output")


def generate(seed: int) -> Case:
    """The same case for the same `seed`."""
    rng = random.Random(seed)
    case = Case(seed, rng.choice(_VERSIONS), {})
    top = _Dict(case, rng, [_Value("data", _FEATURES, "data")])
    top.grow(rng.randint(2, 4))
    ending = rng.random()
    if ending < 0.2:
        _decoder(top, top.pick(lambda x: bool(x.time)))
    output = top.finish()
    _loss(top, output)
    if ending > 0.7:
        _extra(top)
    for x in top.unread:
        if x.name in top.layers and top.chance(0.8):
            top.layers[x.name]["is_output_layer"] = True
            case.outputs.append(x.name)
        elif top.chance(0.8):
            _loss(top, x)
    for layer in top.layers.values():
        if "max_seq_len" in layer and top.chance(0.4):
            _soft_targets(layer["unit"], top.one_of("prev:output", "output"))
    case.network = top.layers
    return case


def _loss(net: _Dict, x: _Value) -> str:
    """A loss on a new layer that reads `x`."""
    time = x.time or net.steps
    options = net.maybe(0.2, loss_scale=0.5) | net.maybe(0.05, only_on_eval=True)
    loss_options = net.maybe(0.2, use_normalized_loss=True)
    kinds = ["as_is"]
    if net.has_targets and time == "data":
        kinds += ["ce", "ce", "mse", "bin_ce", *([] if net.steps else ["ctc"])]
    elif net.has_targets and time is None:
        kinds += ["mse"]
    kind = net.rng.choice(kinds)
    if kind == "ce":
        loss_options |= net.one_of({}, {}, {"label_smoothing": 0.1}, {"focal_loss_factor": 2.0})
    options |= {"loss": kind, **({"loss_opts": loss_options} if loss_options else {})}
    if kind in ("ce", "ctc"):
        return net.add("softmax", x, target="frames" if kind == "ce" else "classes", **options)
    if kind == "as_is":
        return net.add("reduce", net.add("activation", x, activation="sin"), mode="sum", axis="F", **options)
    target = "values" if time else "speaker"
    if not net.outer and kind == "mse" and net.chance(0.3):
        target = net.one_of("", "layer:") + net.add("activation", f"data:{target}", activation="cos")
    return net.linear(x, 2, target=target, **options)


# Moves that treat each frame alone.

_FRAME_MOVES: list[Callable[[_Dict, _Value], _Value]] = []
_TIME_MOVES: list[Callable[[_Dict, _Value], _Value]] = []
_STEP_MOVES: list[Callable[[_Dict, _Value], _Value]] = []


def _move(*kinds: list[Any], weight: int = 1) -> Callable[[Any], Any]:
    def register(move: Any) -> Any:
        for moves in kinds:
            moves += [move] * weight
        return move

    return register


def _parameter_options(net: _Dict) -> Layer:
    scope = net.maybe(0.1, name_scope=net.new_name(net.one_of("scope", "deep/scope")))
    return net.maybe(0.25, L2=0.1) | net.maybe(0.08, trainable=False) | scope


@_move(_FRAME_MOVES, weight=3)
def _linear(net: _Dict, x: _Value) -> _Value:
    sources, size = [x, net.partner(x)] if net.chance(0.3) else [x], net.size()
    options = net.maybe(0.2, with_bias=False) | net.maybe(0.15, use_transposed_weights=True) | _parameter_options(net)
    activation = net.one_of(None, "tanh", "relu", "sigmoid", "gelu", "log_softmax")
    return _Value(net.linear(sources, size, activation=activation, **options), size, x.time)


@_move(_FRAME_MOVES, weight=2)
def _shared_parameters(net: _Dict, x: _Value) -> _Value:
    first = net.linear(x, x.size, activation="tanh", **net.maybe(0.4, L2=0.1))
    sharing = net.one_of(
        {"reuse_params": first},
        {"reuse_params": {"map": {"W": {"reuse_layer": first}, "b": None}}},
        {"reuse_params": {"map": {"b": {"reuse_layer": first}}, "auto_create_missing": True}},
        {"name_scope": first},
    )
    return _Value(net.linear(first, x.size, **sharing, **net.maybe(0.3, L2=0.2)), x.size, x.time)


@_move(_FRAME_MOVES, weight=2)
def _elementwise(net: _Dict, x: _Value) -> _Value:
    kind, options = net.one_of(
        ("activation", {"activation": net.one_of("tanh", "swish", "elu", "softplus", "softmax", "abs", "log_sigmoid")}),
        ("eval", {"eval": "tf.sin(source(0)) * scale", "eval_locals": {"scale": 1.5}}),
        ("scaled_grad", {"scale": -0.5}),
        ("layer_norm", _parameter_options(net)),
        ("norm", {"axes": "F"}),
        ("cumsum", {"axis": "F", "reverse": net.chance(0.5)}) if not net.steps else ("dropout", {}),
    )
    # The variance of two numbers is often so small that rounding decides the gradient.
    return net.like(_Value(net.linear(x, 4), 4, x.time) if "norm" in kind else x, kind, **options)


@_move(_FRAME_MOVES, weight=2)
def _combine(net: _Dict, x: _Value) -> _Value:
    sources = [x, net.partner(x, same_size=True)][:: net.one_of(1, -1)]
    if net.chance(0.15):
        code = "source(0) * tf.reduce_sum(self.sources[0].params['W'])"
        return _Value(net.add("eval", net.linear(x, x.size), eval=code), x.size, x.time)
    if net.chance(0.3):
        return _Value(net.add("eval", sources, eval="source(0) * tf.tanh(source(1))"), x.size, x.time)
    kind = net.one_of("add", "sub", "mul", "average", "maximum", "squared_difference")
    return _Value(net.add("combine", sources, kind=kind, **net.maybe(0.2, activation="tanh")), x.size, x.time)


@_move(_FRAME_MOVES)
def _concatenate(net: _Dict, x: _Value) -> _Value:
    y = net.partner(x)
    return _Value(net.add("copy", [x, y]), x.size + y.size, x.time)


@_move(_FRAME_MOVES)
def _switch(net: _Dict, x: _Value) -> _Value:
    condition = net.add("compare", x, kind=net.one_of("greater", "less_equal"), value=0.123)
    other = net.one_of(0.5, net.add("activation", x, activation="cos"))
    return _Value(net.add("switch", [], condition=condition, true_from=x.name, false_from=other), x.size, x.time)


@_move(_FRAME_MOVES)
def _variable(net: _Dict, x: _Value) -> _Value:
    if net.chance(0.3):
        other = net.add("constant", [], value=0.7)
    else:
        other = net.add("variable", [], shape=(x.size,), add_batch_axis=net.chance(0.5), **net.maybe(0.3, L2=0.1))
    return _Value(net.add("combine", [x, other], kind=net.one_of("add", "mul")), x.size, x.time)


@_move(_FRAME_MOVES, weight=3)
def _along_features(net: _Dict, x: _Value) -> _Value:
    wide = net.linear(x, 6, activation="tanh")
    kind, options, part, size = net.one_of(
        ("gating", {"activation": "tanh"}, "", 3),
        ("reduce_out", {"mode": net.one_of("max", "mean"), "num_pieces": 2}, "", 3),
        ("split", {"axis": "F", "size_splits": [2, 4]}, "/1", 4),
        ("split", {"axis": "F", "num_splits": 2}, "/0", 3),
        ("slice", {"axis": "F", "slice_start": 1, "slice_step": 2}, "", 3),
        ("pad", {"axes": "F", "padding": (1, 0), "value": 0.5}, "", 7),
        ("reduce", {"axis": "F", "mode": net.one_of("logsumexp", "min", "mean"), "keep_dims": True}, "", 1),
        ("math_norm", {"axes": "F", "p": 2, "keep_dims": True}, "", 1),
    )
    name = net.add(kind, wide, **options) + part
    return _Value(name, size, x.time) if size > 1 else _Value(net.linear(name, 2), 2, x.time)


@_move(_FRAME_MOVES, weight=2)
def _through_a_grid(net: _Dict, x: _Value) -> _Value:
    """The features as an array of 2 by 3."""
    grid = net.add("split_dims", net.linear(x, 6), axis="F", dims=(2, 3))
    if net.chance(0.3):
        grid = net.add("swap_axes", grid, axis1="dim:2", axis2="dim:3")
    kind, options, size = net.one_of(
        ("merge_dims", {"axes": ["dim:3", "dim:2"]}, 6),
        ("merge_dims", {"axes": ["dim:2", "dim:3"], "keep_order": True}, 6),
        ("reduce", {"axis": "dim:2", "mode": "max"}, 3),
        ("reduce", {"axis": "dim:3", "mode": "sum"}, 2),
        ("gather", {"axis": "dim:2", "position": 1}, 3),
    )
    return _Value(net.add(kind, grid, **options), size, x.time)


@_move(_FRAME_MOVES)
def _axes_of_equal_size(net: _Dict, x: _Value) -> _Value:
    grid = net.add("split_dims", net.linear(x, 4), axis="F", dims=(2, 2))
    line = net.one_of(net.add("variable", [], shape=(2,), add_batch_axis=False), net.linear(x, 2))
    both = net.add("combine", [grid, line][:: net.one_of(1, -1)], kind="mul")
    return _Value(net.add("reduce", both, axis="F", mode="sum"), 2, x.time)


@_move(_FRAME_MOVES)
def _stack(net: _Dict, x: _Value) -> _Value:
    x = _Value(net.linear(x, 3), 3, x.time)
    if net.chance(0.5):
        stacked = net.add("stack", [x, net.add("activation", x, activation="cos")])
    else:
        stacked = net.add("tile", net.add("expand_dims", x, axis="spatial"), multiples={"dim:1": 2})
    return _Value(net.add("reduce", stacked, axis="dim:2", mode="sum"), 3, x.time)


@_move(_FRAME_MOVES, weight=2)
def _products(net: _Dict, x: _Value) -> _Value:
    x = _Value(net.linear(x, 4), 4, x.time)
    if net.chance(0.3):
        return net.like(x, "elemwise_prod", axes="F")
    if net.chance(0.3):
        return _Value(net.add("concat", [(x.name, "F"), (net.linear(x, 2), "F")]), 6, x.time)
    matrix = net.add("variable", [], shape=(4, 3), add_batch_axis=False)
    axes = {"red1": "F", "red2": "dim:4", "var1": ["B", "T?"], "var2": "dim:3", "add_var2_if_empty": False}
    return _Value(net.add("dot", [x, matrix], **axes), 3, x.time)


@_move(_FRAME_MOVES)
def _embed_the_best(net: _Dict, x: _Value) -> _Value:
    best = net.add("reduce", net.linear(x, 3), axis="F", mode="argmax")
    return _Value(net.linear(best, size := net.size()), size, x.time)


# Moves along a time axis, or along the steps of a loop.


def _new_time(net: _Dict, x: _Value, name: str, size: int | None = None) -> _Value:
    return _Value(name, size or x.size, f"{x.time} {name}")


def _is_long(x: _Value) -> bool:
    """Whether each sequence is sure to have a few frames."""
    return x.time == "data"


@_move(_TIME_MOVES, weight=3)
def _convolution(net: _Dict, x: _Value) -> _Value:
    size, padding = net.size(), net.one_of("same", "valid") if _is_long(x) else "same"
    options = net.one_of({}, {}, {"strides": 2}, {"dilation_rate": 2})
    if net.chance(0.6):
        options |= {"filter_size": (net.one_of(2, 3),), "n_out": size} | net.maybe(0.3, with_bias=True, L2=0.1)
        name = net.add("conv", x, padding=padding, activation=net.one_of(None, "tanh"), **options)
    else:
        size, options = x.size, {"pool_size": (net.one_of(2, 3),), "strides": options.get("strides", 1)}
        name = net.add("pool", x, mode=net.one_of("max", "avg"), padding=padding, **options)
    keeps_time = padding == "same" and options.get("strides", 1) == 1
    return _Value(name, size, x.time) if keeps_time else _new_time(net, x, name, size)


@_move(_TIME_MOVES, _STEP_MOVES)
def _window(net: _Dict, x: _Value) -> _Value:
    sides = {"window_right": 0, "window_left": 4} if not x.time or net.chance(0.3) else {}
    windows = net.add("window", net.linear(x, 2), window_size=5, **sides)
    return _Value(net.add("merge_dims", windows, axes=["dim:5", "dim:2"], keep_order=True), 10, x.time)


@_move(_TIME_MOVES, _STEP_MOVES, weight=3)
def _cell(net: _Dict, x: _Value) -> _Value:
    unit, size = net.one_of("gru", "standardlstm", "basiclstm", "zoneoutlstm", "basicrnn"), net.size()
    options = net.maybe(0.2, L2=0.1) | net.maybe(0.2, initial_state=net.one_of("ones", "var"))
    if not x.time:
        return _Value(net.add(net.one_of("rec", "rnn_cell"), x, unit=unit, n_out=size, **options), size, None)
    name = net.add("rec", x, unit=unit, n_out=size, direction=net.one_of(1, -1), **options)
    if net.chance(0.25) and not net.steps:
        key = {"key": net.one_of("c", "h")} if "lstm" in unit else {}
        return _Value(net.add("get_last_hidden_state", name, n_out=size, **key), size, None)
    return _Value(name, size, x.time)


@_move(_TIME_MOVES, _STEP_MOVES, weight=2)
def _self_attention(net: _Dict, x: _Value) -> _Value:
    options = {"num_heads": net.one_of(1, 2), "total_key_dim": 4, "attention_left_only": not x.time or net.chance(0.5)}
    if x.time and net.chance(0.3):
        options["key_shift"] = net.add("relative_positional_encoding", x, n_out=4 // options["num_heads"], clipping=2)
    return _Value(net.add("self_attention", x, n_out=4, **options), 4, x.time)


@_move(_TIME_MOVES, _STEP_MOVES, weight=2)
def _by_position(net: _Dict, x: _Value) -> _Value:
    if net.chance(0.4):
        return net.like(x, "cumsum", axis="T")
    if net.chance(0.5):
        return net.like(_Value(net.linear(x, 4), 4, x.time), "positional_encoding", add_to_input=True)
    numbers = net.one_of(net.add("range_in_axis", x, axis="T"), net.add("length", x)) if x.time else net.step_number
    wave = net.add("activation", net.add("cast", numbers, dtype="float32"), activation="cos")
    return _Value(net.add("combine", [x, wave], kind="mul"), x.size, x.time)


@_move(_TIME_MOVES, weight=2)
def _batch_norm(net: _Dict, x: _Value) -> _Value:
    """Outside training, upstream's old default changes the statistics, and ours does not."""
    options = {"masked_time": net.chance(0.6), "update_sample_only_in_training": True}
    options |= net.maybe(0.4, param_version=net.one_of(1, 2)) | net.maybe(0.2, use_sample=0.5)
    if net.steps:
        return _linear(net, x)
    if net.chance(0.3):
        return _Value(net.linear(x, 3, batch_norm=options), 3, x.time)
    return net.like(_Value(net.linear(x, 3), 3, x.time), "batch_norm", **options)


@_move(_TIME_MOVES, weight=2)
def _over_all_frames(net: _Dict, x: _Value) -> _Value:
    if net.chance(0.3):
        return net.like(x, "softmax_over_spatial")
    if net.chance(0.2):
        return net.like(x, "seq_len_mask", mask_value=0.25)
    if net.chance(0.2):
        return _Value(net.add("gather", x, axis="T", position=0), x.size, None)
    return _Value(net.add("reduce", x, axis="T", mode=net.one_of("sum", "mean", "max", "logsumexp")), x.size, None)


@_move(_TIME_MOVES, weight=4)
def _other_lengths(net: _Dict, x: _Value) -> _Value:
    kind, options = net.one_of(
        ("pad", {"axes": "T", "padding": net.one_of((1, 0), (1, 2)), "value": 0.5}),
        ("prefix_in_time", {"prefix": 0.5, "repeat": 2}),
        ("postfix_in_time", {"postfix": 0.5}),
        ("slice", {"axis": "T", **net.one_of({"slice_step": 2}, {"slice_start": int(_is_long(x))})}),
        ("shift_axis", {"axis": "T", "amount": net.one_of(1, -1), "adjust_size_info": False}),
        ("repeat", {"repetitions": 2, "axis": "T"}),
        ("resize", {"axis": "T", "factor": 2, "kind": net.one_of("nn", "fill")}),
        ("transposed_conv", {"filter_size": [3], "strides": [2], "n_out": x.size, "activation": None}),
    )
    options |= {"fill_value": 0.5} if options.get("kind") == "fill" else {}
    return _new_time(net, x, net.add(kind, x, **options))


@_move(_TIME_MOVES, weight=3)
def _across_frames(net: _Dict, x: _Value) -> _Value:
    """Layers that see time as one axis among others."""
    x = _Value(net.linear(x, 4, activation="tanh"), 4, x.time)
    kind = net.one_of("image", "pairs", "part", "norm", "flat")
    if kind == "image":
        options = {"filter_size": (3, 2), "padding": "same", "in_spatial_dims": ["T", "dim:4"], "activation": None}
        image = net.add("conv", net.add("split_dims", x, axis="F", dims=(4, 1)), n_out=2, **options)
        return _Value(net.add("merge_dims", image, axes=["dim:4", "dim:2"], keep_order=True), 8, x.time)
    if kind == "pairs":
        pairs = net.add("split_dims", x, axis="T", dims=(-1, 2))
        return _new_time(net, x, net.add("merge_dims", pairs, axes=["dim:2", "dim:4"], keep_order=True), 8)
    if kind == "flat" and not net.outer:
        return _Value(net.add("unflatten_batch", net.linear(net.add("flatten_batch", x), 2)), 2, x.time)
    net.differs("padding")
    if kind == "part":
        start = net.add("constant", [], value=0, dtype="int32", with_batch_dim=True)
        part = net.add("slice_nd", x, start=start, size=1)
        return _Value(net.add("reduce", part, axis="dim:1", mode="sum"), 4, None)
    return net.like(x, "norm", axes=["T", "F"])


@_move(_STEP_MOVES, weight=4)
def _attention(net: _Dict, x: _Value) -> _Value:
    """From a step of a loop to a sequence outside it."""
    encoders = [y for y in net.outside() if y.time]
    if not encoders:
        return _linear(net, x)
    encoder = net.rng.choice(encoders)
    if net.outer and encoder.time == net.steps:  # The loop's own axis would be mistaken for its steps.
        longer = net.outer.add("prefix_in_time", encoder.name.removeprefix("base:"), prefix=0.5)
        encoder = _Value(f"base:{longer}", encoder.size, longer)
    query = net.linear(x, encoder.size)
    energy = net.linear(net.add("combine", [encoder, query], kind="add", activation="tanh"), 1, with_bias=False)
    attended = net.add("softmax_over_spatial", energy)
    if net.chance(0.5):
        context = net.add("generic_attention", [], weights=attended, base=encoder.name)
    else:
        attended = net.add("squeeze", attended, axis="F")
        context = net.add("reduce", net.add("combine", [encoder, attended], kind="mul"), axis="T", mode="sum")
    return _Value(context, encoder.size, None)


# Containers.


def _read_inside(net: _Dict, name: str, inner: _Dict, output: _Value, *, must_mark: bool) -> _Value:
    """The container's result by its own name, or one of its layers by a path."""
    own = [x for x in inner.values if x.name in inner.layers and x.time == output.time]
    if own and net.chance(0.3):
        x = net.rng.choice(own)
        inner.layers[x.name] |= {"is_output_layer": True} if must_mark else {}
        return dataclasses.replace(x, name=f"{name}/{x.name}")
    return dataclasses.replace(output, name=f"{name}/output" if net.chance(0.3) else name)


def _subnetwork(net: _Dict, x: _Value) -> _Value:
    sources, options = [x], _parameter_options(net)
    inputs = [_Value("data", x.size, x.time)]
    if net.chance(0.3):
        sources.append(y := net.partner(x))
        inputs = [_Value("data", x.size + y.size, x.time)]
        if net.chance(0.5):
            options["concat_sources"] = False
            inputs = [dataclasses.replace(y, name="data:1"), dataclasses.replace(x, name="data:0")]
    inner = _Dict(net.case, net.rng, inputs, net)
    inner.grow(net.rng.randint(1, 2))
    output = inner.finish()
    name = net.add("subnetwork", sources, subnetwork=inner.layers, **options)
    if net.has_losses and net.chance(0.15):
        net.layers[name]["loss"] = "as_is"
    y = _read_inside(net, name, inner, output, must_mark=False)
    if net.steps:  # Used for sure, so that upstream can be asked for its losses in another way.
        net.add("copy", y, is_output_layer=True)
    return y


def _unit(net: _Dict, time: str | None, first: Callable[[_Dict], _Value]) -> tuple[_Dict, str | None]:
    """The dict of a loop, and the layer in it that is read by `prev:`, if there is one."""
    inner = _Dict(net.case, net.rng, [], net)
    inner.steps, inner.step_number, inner.has_targets = time, ":i", net.has_targets and not net.steps
    x, size = first(inner), net.size()
    state = net.new_name("state") if net.chance(0.75) else None
    inner.keep(_Value(inner.linear([x, f"prev:{state}"], 3, activation="tanh"), 3, None) if state else x)
    inner.grow(net.rng.randint(1, 2))
    if state:
        initial = net.one_of({}, {}, {"initial_output": net.one_of("ones", 0.5, "var", "apply(0)")})
        inner.layers[state] = {"class": "linear", "from": inner.pick().name, "activation": "tanh", "n_out": size}
        inner.layers[state] |= initial
        inner.keep(_Value(state, size, None))
    return inner, state


def _loop(net: _Dict, x: _Value) -> _Value:
    inner, state = _unit(net, x.time, lambda inner: _Value("data:source", x.size, None))
    output = inner.finish()
    options = net.maybe(0.25, optimize_move_layers_out=False) | net.maybe(0.15, L2=0.1)
    name = net.add("rec", x, unit=inner.layers, **options, **net.maybe(0.05, trainable=False))
    if state and not net.steps and net.chance(0.15):
        inner.layers[state]["need_last"] = True
        last = net.add("rec_last_output", [], rec_layer=name, sub_layer_name=state)
        return _Value(last, inner.layers[state]["n_out"], None)
    return dataclasses.replace(_read_inside(net, name, inner, output, must_mark=True), time=x.time)


def _decoder(net: _Dict, encoder: _Value) -> None:
    """A loop with a choice. It searches in inference and, as an extra network, perhaps in training."""
    net.case.search = net.chance(0.7)
    context = _Value(net.add("reduce", encoder, axis="T", mode="mean"), encoder.size, None)
    had_losses, net.has_losses = net.has_losses, net.chance(0.5)

    def first(unit: _Dict) -> _Value:
        """It depends on all earlier labels in their order, so that no two hypotheses have the same score."""
        sources = [unit.linear("prev:output", 2), f"base:{context.name}", "prev:history"]
        unit.layers["history"] = {"class": "linear", "from": sources, "activation": "tanh", "n_out": 3}
        return _Value("history", 3, None)

    inner, _ = _unit(net, "classes", first)
    if net.has_losses:
        _loss(inner, inner.pick())
    net.has_losses = had_losses
    scores = inner.add("softmax", [inner.pick(), "history"], target="classes", loss="ce")
    inner.layers[scores] |= net.maybe(0.5, loss_only_on_non_search=True)
    choice = {"class": "choice", "from": scores, "target": "classes", "beam_size": net.one_of(1, 2, 3)}
    inner.layers["output"] = choice | {"initial_output": 0} | net.maybe(0.4, length_normalization=False)
    inner.layers["end"] = {"class": "compare", "from": "output", "value": 0}
    options = net.maybe(0.5, include_eos=True) | net.maybe(0.2, optimize_move_layers_out=False)
    options |= net.maybe(0.8, target="classes")
    name = net.add("rec", [], unit=inner.layers, max_seq_len=5, is_output_layer=True, **options)
    net.case.outputs += [name, net.add("decide", name, is_output_layer=True)]
    if net.chance(0.5):
        prefix = net.one_of("extra.search", "extra.search1", "extra.a.search_b")
        net.case.outputs.append(net.add("decide", f"{prefix}:{name}", is_output_layer=True))
        if inner.layers["output"].get("length_normalization", True) or "include_eos" not in options:
            net.differs("search")
        if net.chance(0.6):
            risk = {"loss": {"class": "edit_distance"}, "loss_kind": "error"}
            net.add("copy", f"{prefix}:{name}", target="classes", loss="expected_loss", loss_opts=risk)


def _soft_targets(unit: dict[str, Layer], labels: str) -> None:
    """A loss in a decoder whose target depends on the hypothesis, as in optimal completion distillation."""
    unit["teacher"] = {"class": "softmax", "from": labels, "n_out": 3, "trainable": False}
    unit["student"] = {"class": "softmax", "from": "history", "n_out": 3, "target": "layer:teacher", "loss": "mse"}
    unit["student"]["collocate_with"] = "output"


def _closed(net: _Dict, x: _Value, moves: Sequence[Any], size: int) -> tuple[_Dict, _Value]:
    """A sub-network of one of the `moves` that reads only `x`, and the value from which it makes its output."""
    inner = _Dict(net.case, net.rng, [dataclasses.replace(x, name="data")])
    inner.depth, inner.steps, inner.has_targets, inner.numbers = 2, net.steps, False, net.numbers
    y = net.rng.choice(moves)(inner, inner.pick())
    inner.layers["output"] = {"class": "linear", "from": y.name, "activation": None, "n_out": size}
    for layer in inner.layers.values():
        layer.pop("L2", None)  # Upstream drops it here, and has no other way to say the same.
    return inner, y


def _masked(net: _Dict, x: _Value) -> _Value:
    if x.time == "data" and not net.outer:
        labels = "data:frames"
    else:
        labels = net.add("reduce", net.linear(x, 4), axis="F", mode="argmax")
    mask = net.add("compare", labels, kind="not_equal", value=0)
    size = net.size()
    unit = net.one_of(
        {"class": "linear", "from": "data", "activation": "tanh", "n_out": size} | net.maybe(0.3, L2=0.1),
        {"class": "rec", "from": "data", "unit": "gru", "n_out": size},
        *[{"class": "subnetwork", "from": "data"}] * 2,
    )
    if unit["class"] == "subnetwork":
        inner, y = _closed(net, dataclasses.replace(x, time=x.time and "masked"), [_linear, _cell, _combine], size)
        if net.has_losses and net.chance(0.4):
            _loss(inner, y)
        unit["subnetwork"] = inner.layers
    name = net.add("masked_computation", x, mask=mask, unit=unit, is_output_layer=True)
    if x.time and net.chance(0.4):
        return _new_time(net, x, name, size)
    if x.time:  # Outside a loop, upstream cannot unmask the layer itself.
        return _Value(net.add("unmask", net.add("copy", name), mask=mask), size, x.time)
    return _Value(net.add("unmask", name, mask=mask) if net.chance(0.5) else name, size, None)


def _cond(net: _Dict, x: _Value) -> _Value:
    if net.chance(0.5):
        condition = net.add("train_flag", [])
    else:
        condition = net.add("compare", net.add("variable", [], shape=(), add_batch_axis=False), kind="less", value=0.0)
    inner, _ = _closed(net, x, [_linear, _elementwise, _combine], x.size)
    branches = [
        net.one_of(
            {"class": "subnetwork", "from": x.name, "subnetwork": inner.layers},
            {"class": "linear", "from": x.name, "activation": "tanh", "n_out": x.size} | net.maybe(0.3, L2=0.1),
        ),
        {"class": "activation", "from": x.name, "activation": "cos"},
    ][:: net.one_of(1, -1)]
    options = net.maybe(0.3, name_scope=net.one_of("", net.new_name("scope"))) | net.maybe(0.15, L2=0.1)
    name = net.add("cond", [], condition=condition, true_layer=branches[0], false_layer=branches[1], **options)
    return _Value(name, x.size, x.time)


def _extra(net: _Dict) -> None:
    """Build layers once more in an extra network, with the same parameters."""
    prefix = net.one_of("extra", "extra.second", "extra.a_1")
    # Upstream updates shared statistics in no fixed order, and lets the branches of a cond read the main network.
    plain = {name: layer for name, layer in net.layers.items() if not re.search("batch_norm|'cond'", repr(layer))}
    readers = [name for name, layer in plain.items() if layer["from"] == "data" and "subnetwork" not in repr(layer)]
    if readers and net.chance(0.6):  # Layers of the extra network read this one in place of the original.
        name = net.rng.choice(readers)
        flipped = net.add("eval", "data", eval="-source(0)")
        net.layers[f"{prefix}:{name}"] = net.layers[name] | {"from": flipped}
    with_loss = [name for name, layer in plain.items() if layer.get("loss") and "subnetwork" not in layer]
    for name in ["output", net.rng.choice(with_loss)]:
        if net.chance(0.5):
            net.layers[f"{prefix}:{name}"] = dict(net.layers[name])
    own = [x for x in net.values if x.name.partition("/")[0] in plain]
    x = net.rng.choice(own or [_Value("data", _FEATURES, "data")])
    head, _, part = x.name.partition("/")
    if part and net.layers[head]["class"] != "subnetwork":  # Without an entry, upstream reads the main network's part.
        net.layers.setdefault(f"{prefix}:{head}", dict(net.layers[head]))
    x = dataclasses.replace(x, name=f"{prefix}:{x.name}") if own else x
    if net.chance(0.3):  # This one exists only there.
        name = _loss(net, x)
        net.layers[f"{prefix}:{name}"] = net.layers.pop(name)
    else:
        net.case.outputs.append(net.add("copy", x, is_output_layer=True))
