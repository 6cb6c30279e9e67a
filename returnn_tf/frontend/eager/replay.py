"""Makes eager calls of layers cheap: a kind of call that recurs is traced once, and after that only its ops are run.

A layer's Python code, and TensorFlow's own around each op, take ten times as long as the small ops of a search step.
"""

from __future__ import annotations

import dataclasses
import functools
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from returnn_tf.base import UserError
from returnn_tf.network.builder import LayerRunner
from returnn_tf.network.exclusions import take_declared
from returnn_tf.tensor import Dim, RunContext, Tensor, batch_dim
from returnn_tf.tensor.tf_internals import is_stateful, op_runner, scratch_graph

__all__ = ["Call", "Replays"]

_MAX_KINDS = 8192
_CALLS_BEFORE_TRACING = 2
_PLAIN_TYPES, _SEQUENCES = (str, int, float), (list, tuple)

_Layout = tuple[tuple[int, ...], tuple[int | None, ...]]
"""The numbers of a tensor's dims, and of its sparse, time and feature dim."""

_int32 = functools.lru_cache(1024)(tf.constant)


class Call:
    """One call of a layer class. Its `key` is the same for all calls that make the same ops.

    In the key, dims are numbered in the order in which they occur, and described by all that a layer can see of them.
    """

    def __init__(
        self, run: RunContext, kind: str, sources: Sequence[Tensor], options: dict[str, Any], parts: Sequence[str]
    ) -> None:
        self.run, self.kind, self.sources, self.options, self.parts = run, kind, sources, options, parts
        self.tensors: list[Tensor] = []
        self.numbers: dict[Dim, int] = {}
        self.bound: list[Dim] = []  # the dynamic dims that have lengths
        self._dims: list[Hashable] = []
        self.is_unique = False  # An option, such as an array, has no key.
        self.key = kind, self._key_of(sources), self._key_of(options), tuple(parts), tuple(self._dims)

    def _key_of(self, value: Any) -> Hashable:
        if value is None or isinstance(value, _PLAIN_TYPES):
            return repr(value)
        if isinstance(value, Tensor):
            self.tensors.append(value)
            return value.dtype, self.layout(value, self._number)
        if isinstance(value, Dim):
            return Dim, self._number(value)
        if isinstance(value, _SEQUENCES):
            return tuple(map(self._key_of, value))
        if isinstance(value, dict):
            return dict, tuple(map(self._key_of, value)), tuple(map(self._key_of, value.values()))
        self.is_unique = True
        return None

    def _number(self, dim: Dim) -> int:
        if dim not in self.numbers:
            self.numbers[dim], sizes = len(self.numbers), None
            if dim.size is None and self.run.is_bound(dim):
                self.bound.append(dim)
                sizes = tuple(map(self._number, self.run.sizes(dim).dims))
            self._dims.append((self.numbers[dim], dim.size, dim.kind.value, dim is batch_dim, sizes))
        return self.numbers[dim]

    @staticmethod
    def layout(x: Tensor, number: Callable[[Dim], int]) -> _Layout:
        marked = x.sparse_dim, x.time_dim, x.feature_dim
        return tuple(map(number, x.dims)), tuple([None if dim is None else number(dim) for dim in marked])

    def inputs(self) -> list[Any]:
        """The values of its tensors, and then the lengths and the width of each bound dim."""
        extents = (raw for dim in self.bound for raw in (self.run.sizes(dim).raw, self.run.width(dim)))
        return [*(x.raw for x in self.tensors), *(_int32(x) if isinstance(x, int) else x for x in extents)]


class _Op(NamedTuple):
    run: Callable[[list[Any]], Sequence[Any]]
    inputs: list[int]
    first_output: int
    num_outputs: int


@dataclasses.dataclass
class _Replay:
    """The ops of a call. They read and write a list of values, which starts with the call's inputs."""

    values: list[Any]
    """What follows the inputs: constants, and room for the outputs of the ops."""
    ops: list[_Op]
    results: list[tuple[int, _Layout]]
    bindings: list[tuple[int, int, _Layout, int]]
    """For each dim that the layer gives lengths: its number, where they are, their layout, and where its width is."""

    def __call__(self, call: Call) -> list[Tensor]:
        values, dims = call.inputs() + self.values, list(call.numbers)
        for run, inputs, first, count in self.ops:
            values[first : first + count] = run([values[index] for index in inputs]) or ()

        def tensor(index: int, layout: _Layout) -> Tensor:
            sparse, time, feature = (None if number is None else dims[number] for number in layout[1])
            return Tensor.unchecked(values[index], tuple(dims[number] for number in layout[0]), sparse, time, feature)

        for number, sizes, layout, width in self.bindings:
            call.run.bind(dims[number], tensor(sizes, layout), values[width])
        return [tensor(*result) for result in self.results]


class _NotReplayable(Exception):
    """The call depends on more than its inputs, or does more than to give tensors and lengths."""


class Replays:
    """The traced calls of one step function. They serve all batches. Those that were used last are kept."""

    def __init__(self) -> None:
        self._known: OrderedDict[Hashable, _Replay | int | None] = OrderedDict()  # or the number of calls so far

    def results(self, call: Call, name: str, layers: LayerRunner) -> list[Tensor]:
        """What `layers.run` gives for `call`. No gradient tape sees the ops of a replay."""
        known = None if call.is_unique else self._known.setdefault(call.key, 0)
        if isinstance(known, _Replay):
            self._known.move_to_end(call.key)
            try:
                return known(call)
            except tf.errors.InvalidArgumentError:
                pass  # The layer itself will put that into words.
        elif known is not None:
            self._known[call.key] = known + 1 if known < _CALLS_BEFORE_TRACING else _replay_of(call, layers)
            if len(self._known) > _MAX_KINDS:
                self._known.popitem(last=False)
        return layers.run(call.kind, name, call.sources, call.options, call.parts)


def _replay_of(call: Call, layers: LayerRunner) -> _Replay | None:
    try:
        with scratch_graph("replay") as graph:
            return _traced(call, layers, graph)
    except (_NotReplayable, UserError):
        return None


def _traced(call: Call, layers: LayerRunner, graph: tf.Graph) -> _Replay:
    inputs: list[tf.Tensor] = []

    def fed(value: Any) -> Any:
        if isinstance(value, Tensor):
            inputs.append(tf.compat.v1.placeholder(value.dtype, value.shape))
            return value.with_raw(inputs[-1])
        if isinstance(value, dict):
            return {key: fed(item) for key, item in value.items()}
        return type(value)(map(fed, value)) if isinstance(value, list | tuple) else value

    def number(dim: Dim) -> int:
        if dim not in call.numbers:
            raise _NotReplayable
        return call.numbers[dim]

    sources, options = fed(call.sources), fed(call.options)
    # The iteration is no input of the replay. So a layer that needs it for a random seed is not replayed.
    with call.run.blank(iteration=tf.compat.v1.placeholder(tf.int64, [])) as run:
        for dim in call.bound:
            run.bind(dim, fed(call.run.sizes(dim)), fed(Tensor(tf.constant(0))).raw)
        results = layers.run(call.kind, call.kind, sources, options, call.parts)
        new = [dim for dim in call.numbers if dim.size is None and dim not in call.bound and run.is_bound(dim)]
        extents = [(number(dim), run.sizes(dim), tf.convert_to_tensor(run.width(dim))) for dim in new]
        if take_declared() or graph.captures:
            raise _NotReplayable
    outputs = [*(x.raw for x in results), *(raw for _, sizes, width in extents for raw in (sizes.raw, width))]
    places, values, ops = _program(graph, inputs, outputs)
    return _Replay(
        values,
        ops,
        [(places[x.raw.name], Call.layout(x, number)) for x in results],
        [(dim, places[x.raw.name], Call.layout(x, number), places[width.name]) for dim, x, width in extents],
    )


def _program(
    graph: tf.Graph, inputs: Sequence[tf.Tensor], outputs: Sequence[tf.Tensor]
) -> tuple[dict[str, int], list[Any], list[_Op]]:
    """The place of each tensor in the list of values, that list after the inputs, and the ops that `outputs` need."""
    needed = {x.op for x in outputs} | {op for op in graph.get_operations() if op.type == "Assert"}
    for op in reversed(graph.get_operations()):
        if op in needed:
            needed.update([x.op for x in op.inputs], op.control_inputs)
    places = {x.name: index for index, x in enumerate(inputs)}
    values: list[Any] = []
    ops = []
    for op in (op for op in graph.get_operations() if op in needed and op.type != "NoOp"):
        first = len(inputs) + len(values)
        if op.type == "Identity":
            places[op.outputs[0].name] = places[op.inputs[0].name]
        elif op.type == "Const":
            with tf.init_scope():
                values.append(tf.constant(tf.make_ndarray(op.get_attr("value")), op.outputs[0].dtype))
            places[op.outputs[0].name] = first
        elif op.type != "Placeholder" or op.outputs[0].name not in places:
            if op.type == "Placeholder" or (is_stateful(op) and op.type != "Assert") or not (run := op_runner(op)):
                raise _NotReplayable
            ops.append(_Op(run, [places[x.name] for x in op.inputs], first, len(op.outputs)))
            places |= {x.name: first + index for index, x in enumerate(op.outputs)}
            values += [None] * len(op.outputs)
    return places, values, ops
