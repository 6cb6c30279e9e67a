"""Find out how each layer before a search depends on time, or which of them looks ahead."""

from __future__ import annotations

import dataclasses
import enum
import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from returnn_tf.base.errors import Unavailable
from returnn_tf.network import LayerContext, Network
from returnn_tf.network.graph import Graph, Node, Ref, Role
from returnn_tf.network.options import map_leaves
from returnn_tf.streaming.positions import Linear, is_mask, linear_after
from returnn_tf.streaming.rules import Recurrence, Windowed, require_built_in, rule_for, time_of
from returnn_tf.streaming.timing import Clock, Clocks, Length, Window
from returnn_tf.tensor import Dim, Template, batch_dim

__all__ = ["Kind", "LooksAhead", "Stage", "StreamPlan"]

_READ_ONLY_DIMS = "length", "range_in_axis", "relative_positional_encoding"


class LooksAhead(Unavailable):
    """The layer `node` keeps the model from streaming."""

    def __init__(self, node: Node, cause: str, hint: str | None = None) -> None:
        super().__init__(f"{cause}, so the model cannot stream.", hint, node.where)
        self.node = node


class Kind(enum.Enum):
    """What the output of a layer depends on."""

    CONSTANT = "nothing that a stream changes"
    FRAMES = "the frames of the stream"
    MASK = "only whether a frame is real"
    POSITIONS = "the position of each frame"
    DISTANCES = "the distance between two frames, for each there is"
    LENGTH = "the length of the whole recording"


@dataclasses.dataclass(eq=False)
class Stage:
    """How a layer is built in a step of a stream.

    Attributes:
        inputs: What must be built before it.
        lengths: Those of the time dims that it, or any of its inputs but frames, needs.
        linear: Its value, if that is plain arithmetic on positions and lengths.
        given: For frames: the clock of those that all its inputs have.
        clock: For frames: that of its output.
        state: For a `Recurrence`: what it carries.
    """

    kind: Kind
    inputs: list[Ref]
    lengths: frozenset[Length] = frozenset()
    linear: Linear | None = None
    given: Clock | None = None
    clock: Clock | None = None
    rule: Windowed | Recurrence | None = None
    state: dict[str, Template] = dataclasses.field(default_factory=dict)


class StreamPlan:
    """The stages of all layers that the node `search` needs. Make it inside the dry run that has built `network`.

    Args:
        graph: The model, with its nodes.
        network: Its layers.
        search: The layer whose first source is to stream.
        key: The data key that comes in pieces.
        features: If the stream has samples: the window and the number of the frames of `key`.

    Attributes:
        stages: In the order of building.
        dims: The length of each time dim.
        data_clock: That of the frames of `key`.
        clock: That of the frames which the search gets.
        templates: Of all stages, and of what they read.
    """

    def __init__(
        self, graph: Graph, network: Network, search: Node, key: str, features: tuple[Window, Length] | None
    ) -> None:
        self.clocks, self.search, self.key = Clocks(), search, key
        self.data_clock = self.clocks.stream
        if features:
            self.data_clock = self.clocks.after(self.clocks.stream, *features, features[1] == Length())
        self.dims: dict[Dim, Length] = {}
        for dim in [dim for dim in graph.extern_data[key].dims if dim.is_dynamic][:1]:
            self.dims[dim] = self.data_clock.length
        self._network = network
        self._found: dict[Node, Stage | LooksAhead] = {}
        self._definers: dict[Dim, Node] = {}  # of dims whose lengths come from those of time, but that are no time
        for node in _ancestors(graph, search):
            try:
                self._found[node] = self._stage(node)
            except LooksAhead as refusal:
                self._found[node] = refusal
        inputs = self._inputs_of_search(graph)
        needed = self._with_inputs(ref.node for ref in inputs)
        self.stages = {node: self._known(node) for node in graph.order if node in needed}
        self.clock = self.clock_of(search.sources[0])
        refs = [*inputs, *map(Ref, self.stages), *(ref for node in self.stages for ref in _reads(node))]
        self.templates = {ref: (x := network[repr(ref)]).with_dims(x.dims) for ref in refs}
        del self._network, self._found

    def clock_of(self, ref: Ref) -> Clock:
        clock = self.stages[ref.node].clock
        assert clock
        return clock

    def length_of(self, dim: Dim | None) -> Length | None:
        """None unless `dim` is a time dim."""
        if dim and dim not in self.dims and dim.size is None and dim.formula:
            symbol, operands = dim.formula
            sizes = [each.size if isinstance(each, Dim) else each for each in operands]
            known = [size for size in sizes if size is not None]
            timed = operands[sizes.index(None)] if len(known) == len(sizes) - 1 else None
            if isinstance(timed, Dim) and (symbol in "+*" or sizes[0] is None) and (length := self.length_of(timed)):
                product = math.prod(known)
                steps = {"+": (1, sum(known), 1), "-": (1, -sum(known), 1), "*": (product, 0, 1), "//": (1, 0, product)}
                self.dims[dim] = length.then(*steps.get(symbol, (1, product - 1, product)))
        return self.dims.get(dim) if dim else None

    def _inputs_of_search(self, graph: Graph) -> list[Ref]:
        search, source = self.search, self.search.sources[0]
        inner = [node for node in graph.nodes if search in node.owners()[1:]]
        others = [ref for ref in _reads(search) if ref != source]
        others += [source for node in inner if source in node.needs and (node.owner, node.name) != (search, "encoder")]
        if self._of(source, search).kind is not Kind.FRAMES:
            raise LooksAhead(search, f"its input does not come from the frames of {self.key!r}")
        for ref in others:
            if self._of(ref, search).kind is not Kind.CONSTANT:
                raise LooksAhead(search, "its networks read more of the recording than one frame at a time")
        return [source, *others]

    def _with_inputs(self, nodes: Iterable[Node]) -> set[Node]:
        found, waiting = set(), list(nodes)
        while waiting:
            if (node := waiting.pop()) not in found:
                found.add(node)
                waiting += [ref.node for ref in self._known(node).inputs]
                waiting += [ref.node for ref in node.needs if node.reuse]  # Those declare its parameters.
        return found

    def _known(self, node: Node) -> Stage:
        if isinstance(found := self._found[node], LooksAhead):
            raise found.with_traceback(None)
        return found

    def _of(self, ref: Ref, reader: Node) -> Stage:
        stage = self._known(ref.node)
        if ref.part and stage.kind is not Kind.CONSTANT and self._time(ref) is not self._time(Ref(ref.node)):
            raise LooksAhead(reader, "it reads a state that is known only when the recording has ended")
        return stage

    def _time(self, ref: Ref) -> Dim | None:
        return time_of(self._network[repr(ref)])

    def _stage(self, node: Node) -> Stage:
        if repr(Ref(node)) not in self._network:
            raise LooksAhead(node, "it has no output")
        y, ctx = self._network[repr(Ref(node))], self._network.context_of(node)
        if node.role is Role.DATA:
            if (key := node.name.removeprefix("data:")) != self.key:
                raise LooksAhead(node, f"a stream has only the data key {self.key!r}, but the model reads {key!r} too")
            self._require_frames(node, y)
            return Stage(Kind.FRAMES, [], clock=self.data_clock)
        reads = {ref: self._of(ref, node) for ref in _reads(node)}
        linear = linear_after(node, [reads[ref].linear for ref in node.sources], y)
        dims = [dim for dim in (*y.dims, *_leaves(node.options, Dim)) if dim.is_dynamic]
        inputs = list(dict.fromkeys([*reads, *(ref for ref in node.needs if not self._gives_only_batch(ref, dims))]))
        if not any(map(self.length_of, dims)) and all(map(self._is_constant, inputs)):
            return Stage(Kind.CONSTANT, inputs, linear=linear)
        try:
            require_built_in(node)
            if node.spec.name in _READ_ONLY_DIMS:
                return self._stage_of_dim(ctx, y, reads, linear)
            if node.spec.name == "range_from_length":
                return self._stage_of_new_dim(node, y, reads)
            if any(stage.kind is Kind.FRAMES for stage in reads.values()):
                return self._stage_of_frames(ctx, y, reads)
            return self._stage_of_positions(ctx, y, reads, linear)
        except LooksAhead:
            raise
        except Unavailable as error:
            raise LooksAhead(node, error.message, error.hint) from None

    def _gives_only_batch(self, ref: Ref, dims: list[Dim]) -> bool:
        """rf lets an entry wait for the data that gives the batch its size."""
        return ref.node.role is Role.DATA and not {*dims} & {*self._network[repr(ref)].dims}

    def _is_constant(self, ref: Ref) -> bool:
        return isinstance(found := self._found.get(ref.node), Stage) and found.kind is Kind.CONSTANT

    def _stage_of_dim(self, ctx: LayerContext, y: Template, reads: dict[Ref, Stage], linear: Linear | None) -> Stage:
        """A layer that takes only a dim from its source, which a step replaces by zeros."""
        node = ctx.node
        if any(stage.kind is not Kind.FRAMES for stage in reads.values()) or len(reads) > 1:
            raise Unavailable("a stream does not implement this layer on that input")
        lengths = frozenset(filter(None, (self.length_of(self._time(ref)) for ref in reads)))
        if node.spec.name == "relative_positional_encoding":
            if node.options.keys() & {"query_spatial_dim", "key_value_spatial_dim", "query_offset"}:
                raise Unavailable("a stream implements only the distances among the frames of its input")
            return Stage(Kind.DISTANCES, [], lengths)
        if node.spec.name == "length":
            axis = node.options.get("axis", "T")
            time = axis if isinstance(axis, Dim) else next(map(self._time, reads)) if axis in ("T", "t") else None
            length = self.length_of(time)
            linear = Linear(per_length=1, length=length) if length and y.dtype.startswith("int") else None
            return Stage(Kind.LENGTH, [], lengths | {length} if length else lengths, linear)
        if length := self.length_of(y.dims[0]):
            return Stage(Kind.POSITIONS, [], lengths | {length}, linear)
        if definer := self._definers.get(y.dims[0]):
            return Stage(Kind.LENGTH, [Ref(definer)], self._known(definer).lengths, linear)
        raise Unavailable(f"it is not known how the dim {y.dims[0]} grows with the recording")

    def _stage_of_new_dim(self, node: Node, y: Template, reads: dict[Ref, Stage]) -> Stage:
        [dim], size = y.dims, reads[node.sources[0]]
        if size.kind is Kind.FRAMES:
            raise Unavailable("it takes a length from the frames")
        if (
            (given := size.linear)
            and given.length
            and given.per_length > 0
            and given.low == given.high
            and not given.is_clipped
        ):
            self.dims.setdefault(dim, given.length.then(given.per_length, given.low))
        else:
            self._definers[dim] = node
        return Stage(Kind.LENGTH, list(reads), size.lengths)

    def _stage_of_positions(
        self, ctx: LayerContext, y: Template, reads: dict[Ref, Stage], linear: Linear | None
    ) -> Stage:
        node, time = ctx.node, time_of(y)
        if sum(dim.is_dynamic for dim in y.dims) > 1:
            raise _pairs_of_frames()
        repeats = node.spec.name == "expand_dims" or (
            node.spec.name == "constant" and not np.ndim(node.options.get("value", 0))
        )
        if time and not (repeats or any(map(self._time, reads))):
            hint = "To look up each frame's row in a table, gather at the positions of the frames."
            raise Unavailable("it fits values to the length of the whole recording", hint)
        self._note_renamed_time(node, y)
        length = self.length_of(time)
        if length and is_mask(node, [reads[ref].linear for ref in node.sources], length):
            return Stage(Kind.MASK, [], frozenset([length]))
        lengths = frozenset([length] if length else []).union(*(stage.lengths for stage in reads.values()))
        kinds = {Kind.POSITIONS if stage.kind is Kind.MASK else stage.kind for stage in reads.values()}
        kinds -= {Kind.CONSTANT}
        if linear:
            is_distance = (linear.is_distance or kinds == {Kind.DISTANCES}) and time in self._definers
            is_absolute = length and not (linear.length or linear.ceiling)
            kind = Kind.POSITIONS if is_absolute else Kind.DISTANCES if is_distance else Kind.LENGTH
        else:
            kind = kinds.pop() if len(kinds) == 1 else Kind.LENGTH if kinds else Kind.POSITIONS
            times = {self.length_of(dim) or dim for dim in filter(None, map(self._time, reads))}
            is_along_same_dim = bool(time) and times <= {length or time} and (length or kind is Kind.DISTANCES)
            if kind is not Kind.LENGTH and (not is_along_same_dim or rule_for(ctx, self._linear_of)):
                kind = Kind.LENGTH
        return Stage(kind, list(reads), lengths, linear)

    def _stage_of_frames(self, ctx: LayerContext, y: Template, reads: dict[Ref, Stage]) -> Stage:
        node, rule = ctx.node, rule_for(ctx, self._linear_of)
        frames = {ref: stage.clock for ref, stage in reads.items() if stage.clock}
        others = {ref: stage for ref, stage in reads.items() if stage.kind not in (Kind.FRAMES, Kind.CONSTANT)}
        lengths = {self.dims[time] for time in map(self._time, frames) if time}
        if len({length.rate for length in lengths}) > 1:
            raise Unavailable("its inputs have different frame rates")
        self._require_frames(node, y)
        given = self.clocks.slowest(frames.values())
        if isinstance(rule, Windowed):
            return self._stage_of_window(node, y, reads, rule, given, lengths, others)
        if self._note_renamed_time(node, y) and (new := self.length_of(time_of(y))) and new.rate == given.length.rate:
            lengths.add(new)
        if self.length_of(time_of(y)) not in lengths:
            raise Unavailable("it moves frames in a way that a stream does not implement")
        for stage in others.values():
            if stage.kind not in (Kind.POSITIONS, Kind.MASK) or not stage.lengths <= lengths:
                raise _needs_length()
        if rule and (others.keys() | frames.keys()) - {*node.sources}:
            raise Unavailable("its state or its weights depend on the recording")
        state = {name: x.with_dims(x.dims) for name, x in rule.last_state(ctx).items()} if rule else {}
        return Stage(Kind.FRAMES, list(reads), frozenset(lengths), None, given, given, rule, state)

    def _stage_of_window(
        self,
        node: Node,
        y: Template,
        reads: dict[Ref, Stage],
        rule: Windowed,
        given: Clock,
        lengths: set[Length],
        others: dict[Ref, Stage],
    ) -> Stage:
        out_length, window = self.length_of(rule.out_dim), rule.window
        if len(lengths) > 1 or not out_length or out_length.rate * window.stride != given.length.rate:
            raise Unavailable("it moves frames in a way that a stream does not implement")
        for ref, stage in others.items():
            fits = stage.kind is Kind.DISTANCES
            if node.spec.name == "gather":
                fits = stage.linear is not None and stage.linear.ceiling in (None, *lengths)
            if not (fits and ref == node.options.get(rule.positions or "") and stage.lengths <= {*lengths, out_length}):
                raise _needs_length()
        if any(reads[ref].kind is not Kind.FRAMES for ref in _attended(node)):
            raise Unavailable("some of its frames do not come from the recording")
        if (encoded := node.options.get(rule.positions or "")) and encoded not in others:
            raise Unavailable(f"its {rule.positions!r} is no encoding of the distances between its frames")
        if keeps_length := out_length in lengths:
            window = dataclasses.replace(window, reach=max(window.reach, 1))
        if (time := time_of(y)) and not self.length_of(time):
            self.dims[time] = out_length
        clock = self.clocks.after(given, window, out_length, keeps_length)
        return Stage(Kind.FRAMES, list(reads), frozenset(lengths), None, given, clock, rule._replace(window=window))

    def _note_renamed_time(self, node: Node, y: Template) -> bool:
        """Whether the layer only describes its input anew. A new name for time then gets the length of the old one."""
        is_renaming = node.spec.name == "reinterpret_data"
        length = self.length_of(self._time(node.sources[0])) if is_renaming else None
        if length and (time := time_of(y)) and not self.length_of(time):
            self.dims[time] = length
        return is_renaming

    def _require_frames(self, node: Node, y: Template) -> None:
        if not (count := sum(dim.is_dynamic for dim in y.dims)):
            raise LooksAhead(node, "it looks at the whole recording")
        if count > 1:
            error = _pairs_of_frames()
            raise LooksAhead(node, error.message, error.hint)
        if {*y.batch_dims} - {batch_dim}:
            raise LooksAhead(node, "a stream does not implement merging the batch with other axes")

    def _linear_of(self, ref: Ref) -> Linear | None:
        return self._known(ref.node).linear


def _pairs_of_frames() -> Unavailable:
    hint = "For attention, use a layer or a module that takes a 'chunk_size'."
    return Unavailable("it has two axes that grow with the recording", hint)


def _needs_length() -> Unavailable:
    return Unavailable("it needs the length of the whole recording")


def _ancestors(graph: Graph, last: Node) -> list[Node]:
    """The top-level nodes that must be built before `last`, in their order."""
    needed = set(last.after)
    for node in reversed(graph.order):
        needed.update(node.after if node in needed else ())
    return [node for node in graph.order if node in needed]


def _leaves(value: Any, kind: type) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, value)
    return [leaf for leaf in found if isinstance(leaf, kind)]


def _reads(node: Node) -> list[Ref]:
    """The values that a layer takes. `node.needs` also has those that it only waits for."""
    others = [node.options, node.mentions, node.targets, node.initial_output]
    return list(dict.fromkeys([*node.sources, *_leaves(others, Ref), *node.imports]))


def _attended(node: Node) -> list[Ref]:
    """The inputs along which a window slides."""
    return [*node.sources, *(node.options[name] for name in ("keys", "values") if name in node.options)]
