"""One step of the layers before a search: from a piece of the stream to the frames that it makes ready.

Each layer is built by its own function, as for a whole recording, but on a stretch of its input. Kernels and ONNX
Runtime are spared empty tensors: a stretch without frames has one of padding.
"""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Hashable, Mapping
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from returnn_tf.network import LayerContext
from returnn_tf.network.builder import Builder
from returnn_tf.network.graph import Node, Ref, Role
from returnn_tf.network.stepper import State
from returnn_tf.streaming.plan import Kind, Stage, StreamPlan
from returnn_tf.streaming.rules import Recurrence, Windowed, time_of
from returnn_tf.streaming.timing import Clock, Length, Window
from returnn_tf.tensor import Template, Tensor, batch_dim, current_run, ops
from returnn_tf.tensor.target import Site

if TYPE_CHECKING:  # It needs the extra "audio".
    from returnn_tf.streaming.features import CausalFeatures

__all__ = ["EncoderState", "EncoderStep"]

_COUNTS, _SAMPLES = "counts", "samples"


class EncoderState:
    """The names and shapes of what the layers keep between steps. All of it starts as zeros, or without frames.

    Attributes:
        spec: The count of each clock, the frames that wait for a reader, and the states of recurrent layers.
        buffers: By the layer whose frames wait, and by the clocks and the window of their readers.
        carried: By the recurrent layer and the name that it gives the state.
    """

    def __init__(self, plan: StreamPlan, samples: tf.TensorSpec | None) -> None:
        self.spec = {_COUNTS: tf.TensorSpec([len(plan.clocks.all)], tf.int64)}
        self.spec |= {_SAMPLES: samples} if samples else {}
        self.buffers: dict[Hashable, str] = {}
        self.carried: dict[tuple[Node, str], str] = {}
        for node, stage in plan.stages.items():
            for ref in stage.inputs if stage.kind is Kind.FRAMES else ():
                source, key = plan.stages[ref.node], _buffer_key(ref, stage)
                waits = isinstance(stage.rule, Windowed) or source.clock is not stage.given
                if source.kind is Kind.FRAMES and waits and key not in self.buffers:
                    self.buffers[key] = self._added("frames", plan.templates[ref])
            self.carried |= {(node, name): self._added(name, like) for name, like in stage.state.items()}

    def _added(self, word: str, like: Template) -> str:
        name = f"{word}_{len(self.spec)}"
        self.spec[name] = tf.TensorSpec([1 if dim is batch_dim else dim.size for dim in like.dims], like.dtype)
        return name


def _buffer_key(ref: Ref, stage: Stage) -> Hashable:
    return ref, stage.given, stage.clock, stage.rule.window if isinstance(stage.rule, Windowed) else None


@dataclasses.dataclass(frozen=True)
class _Stretch:
    """The part of their input that some layers run on in this step. Positions are int64, and sizes int32.

    Attributes:
        start: Its first frame, counted from the start of the stream.
        next_start: That of the next step.
        size: Its frames.
        width: Those with padding.
        out_size: The frames of the result that are right, or have been given before.
        context: How many of those have been given before.
    """

    start: tf.Tensor
    next_start: tf.Tensor
    size: tf.Tensor
    width: tf.Tensor
    out_size: tf.Tensor
    context: tf.Tensor | None = None


class _Place:
    """A builder and a run context in which the time dims have the lengths of a stretch."""

    def __init__(self, plan: StreamPlan, builder: Builder, stretch: _Stretch) -> None:
        with current_run().scope():
            self.run = copy.copy(current_run())
        self.run.site = Site(context_frames=stretch.context)
        self.builder, self.stretch = builder.child(), stretch
        self._plan, self._bound = plan, set[Length]()

    def bind(self, length: Length, size: tf.Tensor, width: tf.Tensor) -> None:
        """Give all time dims of this `length` a `size`, unless they have one here."""
        if length not in self._bound:
            self._bound.add(length)
            sizes = Tensor(size[None], [batch_dim])
            for dim in (dim for dim, own in self._plan.dims.items() if own == length):
                self.run.bind(dim, sizes, width)


class EncoderStep:
    """Builds the step in the current run context.

    Args:
        plan: The stages.
        names: Where the state has what.
        state: That before the step.
        piece: The next frames of the data key [time, ...] or, with `features`, its samples.
        is_last: Whether the stream ends with them.
        features: What the dataset makes of samples.

    Attributes:
        builder: Has the parameters.
        state: That after the step.
    """

    def __init__(
        self,
        plan: StreamPlan,
        names: EncoderState,
        state: Mapping[str, tf.Tensor],
        piece: tf.Tensor,
        is_last: tf.Tensor,
        features: CausalFeatures | None,
    ) -> None:
        self._plan, self._names, self._old_state, clocks = plan, names, state, plan.clocks
        self._old = dict(zip(clocks.all, tf.unstack(state[_COUNTS], len(clocks.all)), strict=True))
        self._new = clocks.counts(self._old[clocks.stream] + tf.cast(tf.shape(piece)[0], tf.int64), is_last)
        self.state: State = {_COUNTS: tf.stack(list(self._new.values()))}
        self.builder = Builder()
        self._frames: dict[Ref, Tensor] = {}
        self._made: dict[Hashable, Any] = {}
        current_run().bind(batch_dim, Tensor(tf.constant(1)), tf.constant(1))
        for node, stage in plan.stages.items():
            if stage.kind is Kind.CONSTANT:
                self.builder.build(node)
            elif node.role is Role.DATA:
                self._frames[Ref(node)] = self._data(plan.templates[Ref(node)], piece, features)
            elif stage.kind is Kind.FRAMES:
                self._build(node, stage)

    def has_started(self) -> tf.Tensor:
        """Whether the search has got a frame in an earlier step."""
        return self._old[self._plan.clock] > 0

    def num_frames(self) -> tf.Tensor:
        """How many it gets in this step."""
        return self._stretch(self._plan.clock).size

    def at_search(self, make: Callable[[LayerContext], Any]) -> Any:
        """What `make` gives for the layer of the search, whose source then has the new frames."""
        plan, source, results = self._plan, self._plan.search.sources[0], []
        place = self._shared_place(plan.clock)
        length = plan.length_of(time_of(plan.templates[source]))
        assert length
        place.bind(length, place.stretch.size, place.stretch.width)
        place.builder.values[source] = self._frames[source]
        with place.run:
            place.builder.build(plan.search, lambda ctx: results.append(make(ctx)))
        return results[0]

    def _once(self, key: Hashable, make: Callable[[], Any]) -> Any:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def _stretch(self, given: Clock, clock: Clock | None = None, window: Window | None = None) -> _Stretch:
        """Without a `window`, the new frames of the clock `given`."""

        def new_frames() -> _Stretch:
            size = tf.cast(self._new[given] - self._old[given], tf.int32)
            return _Stretch(self._old[given], self._new[given], size, tf.maximum(size, 1), size)

        def with_context() -> _Stretch:
            assert window and clock
            first, next_first = (window.first(counts[clock], counts[given]) for counts in (self._old, self._new))
            start = first * window.stride
            out_size, context, available = (
                tf.cast(count, tf.int32)
                for count in (self._new[clock] - first, self._old[clock] - first, self._new[given] - start)
            )
            needed = window.needed(tf.maximum(out_size, 1))
            size = tf.minimum(available, needed)
            width = tf.maximum(tf.where(out_size > 0, size, needed), window.min_width)
            return _Stretch(start, next_first * window.stride, size, width, out_size, context)

        return self._once(("stretch", given, window and clock, window), with_context if window else new_frames)

    def _shared_place(self, clock: Clock) -> _Place:
        return self._once(("place", clock), lambda: _Place(self._plan, self.builder, self._stretch(clock)))

    def _buffered(self, name: str, raw: tf.Tensor, axis: int, source: Clock, stretch: _Stretch) -> tf.Tensor:
        """The `stretch` of a layer whose new frames are `raw`. What a later step needs stays in the buffer `name`."""
        joined = tf.concat([self._old_state[name], raw], axis)
        start, stop = (tf.cast(each - stretch.start, tf.int32) for each in (stretch.next_start, self._new[source]))
        self.state[name] = _cut(joined, axis, start, stop)
        return _padded(_cut(joined, axis, 0, stretch.size), axis, stretch.width - stretch.size)

    def _new_frames(self, raw: tf.Tensor, axis: int, stretch: _Stretch) -> tf.Tensor:
        """Of a layer's result on a `stretch` with context."""
        assert stretch.context is not None
        return _cut(_padded(raw, axis, 1), axis, stretch.context, tf.maximum(stretch.out_size, stretch.context + 1))

    def _data(self, like: Template, piece: tf.Tensor, features: CausalFeatures | None) -> Tensor:
        clocks, time = self._plan.clocks, time_of(like)
        assert time
        if features:
            stretch = self._stretch(clocks.stream, self._plan.data_clock, features.window)
            frames = features.of_clip(self._buffered(_SAMPLES, piece, 0, clocks.stream, stretch))
            raw = tf.cast(self._new_frames(frames, 0, stretch), like.dtype)
        else:
            stretch = self._stretch(clocks.stream)
            raw = _padded(piece, 0, stretch.width - stretch.size)
        return Tensor.of(like, raw[None], [batch_dim, time, *like.dims_without(batch_dim, time)]).transposed(like.dims)

    def _build(self, node: Node, stage: Stage) -> None:
        plan, rule = self._plan, stage.rule
        assert stage.given
        if isinstance(rule, Windowed):
            place = _Place(plan, self.builder, self._stretch(stage.given, stage.clock, rule.window))
        else:
            place = self._shared_place(stage.given)
        stretch = place.stretch
        for length in stage.lengths:
            place.bind(length, stretch.size, stretch.width)
        if isinstance(rule, Windowed):
            place.bind(plan.dims[rule.out_dim], stretch.out_size, tf.maximum(stretch.out_size, 1))
        with place.run:
            for ref in stage.inputs:
                if plan.stages[ref.node].kind is Kind.FRAMES:
                    place.builder.values[ref] = self._input(ref, stage, stretch)
                else:
                    self._build_positions(ref.node, place)
            built = self._build_recurrence(node, stage, rule, place) if isinstance(rule, Recurrence) else node
            if built is node:
                place.builder.build(node)
        for ref in {Ref(node), *node.parts} & plan.templates.keys():
            y = place.builder.get(Ref(built, ref.part))
            is_windowed = isinstance(rule, Windowed)
            self._frames[ref] = y.with_raw(self._new_frames(y.raw, _time_axis(y), stretch)) if is_windowed else y

    def _input(self, ref: Ref, stage: Stage, stretch: _Stretch) -> Tensor:
        x, name = self._frames[ref], self._names.buffers.get(_buffer_key(ref, stage))
        if not name:
            return x
        source = self._plan.clock_of(ref)
        return self._once(name, lambda: x.with_raw(self._buffered(name, x.raw, _time_axis(x), source, stretch)))

    def _build_recurrence(self, node: Node, stage: Stage, rule: Recurrence, place: _Place) -> Node:
        """Returns the layer that has stood in for `node`."""
        names = {name: self._names.carried[node, name] for name in stage.state}

        def carried(name: str, initial: Tensor) -> Tensor:
            old = Tensor.of(stage.state[name], self._old_state[names[name]])
            return ops.where(Tensor(place.stretch.start > 0), old, initial)

        resumed = rule.resumed(LayerContext(place.builder, node), carried)
        place.builder.build(resumed)
        for name, last in rule.last_state(LayerContext(place.builder, resumed)).items():
            raw = last.raw_as(stage.state[name].dims)
            self.state[names[name]] = tf.where(place.stretch.size > 0, raw, self._old_state[names[name]])
        return resumed

    def _build_positions(self, node: Node, place: _Place) -> None:
        """Build what comes from positions and lengths. Windows count positions from the start of their stretch."""
        plan, builder, stage = self._plan, place.builder, self._plan.stages[node]
        if Ref(node) in builder.values:
            return
        if stage.kind is Kind.MASK:
            builder.values[Ref(node)] = ops.full(plan.templates[Ref(node)], True)
            return
        for ref in stage.inputs:
            self._build_positions(ref.node, place)
        for ref in node.sources:
            if ref not in builder.values:
                builder.values[ref] = ops.full(plan.templates[ref], 0)
        builder.build(node)
        if node.spec.name == "range_in_axis" and place.stretch.context is None:
            y = builder.get(Ref(node))
            builder.values[Ref(node)] = y.with_raw(y.raw + tf.cast(place.stretch.start, y.dtype))


def _time_axis(x: Tensor) -> int:
    time = time_of(x)
    assert time
    return x.axis(time)


def _cut(raw: tf.Tensor, axis: int, start: int | tf.Tensor, stop: tf.Tensor) -> tf.Tensor:
    return raw[(*[slice(None)] * axis, slice(start, stop))]


def _padded(raw: tf.Tensor, axis: int, count: int | tf.Tensor) -> tf.Tensor:
    return tf.pad(raw, [[0, count if each == axis else 0] for each in range(raw.shape.rank)])
