"""The unit of a rec layer, cut in two at its last choice."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence

import tensorflow as tf

from returnn_tf.base.errors import Unavailable, located
from returnn_tf.export.stepping.decoder import STEP, Choice, Decoder, Rows, SearchRules, Source, State
from returnn_tf.layers.rec.layer import step_limit
from returnn_tf.layers.rec.stepping import find_shapes, output_key, placeholder, take_step
from returnn_tf.layers.search.choice import beam_size_of, choice, log_probs_of
from returnn_tf.network import Graph, LayerContext, Network
from returnn_tf.network.builder import Builder, build_part
from returnn_tf.network.graph import Node, Ref, Role
from returnn_tf.network.inputs import joined_input
from returnn_tf.network.state import Step
from returnn_tf.tensor import Dim, DimKind, Template, Tensor, batch_dim, current_run, ops

__all__ = ["choices_of", "decoder_of_unit", "independent_of"]

_NEUTRAL_OPTIONS = {"base_beam_score_scale": 1, "random_sample_scale": 0, "custom_score_combine": None}
_NEUTRAL_OPTIONS |= {"keep_beams": False, "cheating": False}


def choices_of(loop: Node) -> list[Node]:
    """The choices in the unit of `loop`, in the order in which a step makes them."""
    choices = [node for node in loop.body if node.spec.function is choice]
    if loop.spec.name != "rec" or loop.owner or not choices:
        hint = "Name a top-level 'rec' layer that has a 'choice' layer in its unit."
        raise Unavailable("it is no decoder.", hint, loop.where)
    for node in choices:
        if not beam_size_of(node) or len(node.sources) != 1:
            hint = "It needs one source of scores, and must not have 'search': False."
            raise Unavailable("a caller cannot make this choice step by step.", hint, node.where)
    return choices


def independent_of(others: Iterable[Node], order: Sequence[Node]) -> list[Node]:
    """The nodes of `order` that need none of `others` in the same step."""
    dependent = set(others)
    for node in order:
        if dependent.intersection(node.after):
            dependent.add(node)
    return [node for node in order if node not in dependent]


def decoder_of_unit(graph: Graph, inputs: Mapping[str, Tensor], layer: str, source: Source) -> Decoder:
    """Build all that does not need `layer`, and then its unit for one step."""
    loop = graph.refs[layer].node
    choices = choices_of(loop)
    builder = _StepBuilder()
    build_part(builder, graph, independent_of([loop], graph.order), inputs)
    with current_run().scope():
        return _Unit(builder, loop, choices, source).decoder()


class _StepBuilder(Builder):
    """Lets `choose` stand in for the choices of the decoder."""

    choices: Sequence[Node] = ()
    choose: Callable[[LayerContext], Tensor]

    def build(self, node: Node, make: Callable[[LayerContext], Tensor | None] | None = None) -> None:
        super().build(node, self.choose if node in self.choices else make)


class _Unit:
    """The late nodes need the last choice's label, so they are built in the second half, from pending values."""

    def __init__(self, outer: _StepBuilder, loop: Node, choices: Sequence[Node], source: Source) -> None:
        self.outer, self.loop, self.choices = outer, loop, choices
        outer.choices, outer.choose = choices, self._choose
        self.run = current_run()
        self.ctx = LayerContext(outer, loop)
        self.input = joined_input(self.ctx) if loop.sources else None
        self.rows = Rows(source, Dim(name="hypotheses", kind=DimKind.BEAM))
        self.run.bind(self.rows.beam_dim, Tensor(self.rows.beam_size), self.rows.beam_size)
        self.index = self.rows[STEP]
        self.late = self._late_nodes()
        self.names: dict[str, str] = {}
        self.labels: dict[Node, tuple[tf.Tensor, Tensor]] = {}

    def decoder(self) -> Decoder:
        self._declare_state()
        with self.run.scope(tf.reduce_max(self.index.raw)):
            first = self._start(self.outer, self.index, self._old_state())
            early = [node for node in self.loop.body if node not in self.late]
            first.values.update({Ref(node): self.rows[self.names[output_key(node)]] for node in self._late_previous()})
            take_step(first, early)
            scores = [self._scores(LayerContext(first, node)) for node in self.choices]
            flat_scores = [self.rows.joined(each) for each in scores]
            scored = self._new_state(first) | {STEP: self.rows.state[STEP] + 1}
        pending, values = self._pending(first)
        accepted = self._accept(values, scores[-1].dims[-1])
        choices = [
            Choice(self._short(node.path), raw, self.labels[node][0], node.options["beam_size"], _scale(node))
            for node, raw in zip(self.choices, flat_scores, strict=True)
        ]
        rows, rest = self.rows, (self._limit(), self._rules(), list(self.outer.values.values()), self.rows.has_history)
        return Decoder(rows.initial, rows.state, accepted, scored | pending, choices, *rest, Network(self.outer, {}))

    def _late_nodes(self) -> list[Node]:
        """What needs the last choice in the same step, and the `prev:` nodes that keep any of that."""
        body = self.loop.body
        late = set(body).difference(independent_of(self.choices[-1:], body))
        return [node for node in body if node in late or (node.origin and late & set(node.origin.node.owners()))]

    def _late_previous(self) -> list[Node]:
        return [node for node in self.late if node.origin]

    def _declare_state(self) -> None:
        def start() -> Builder:
            return self._start(self.outer.child(scratch=True), placeholder(self.index), {})

        shapes = find_shapes(start, self.loop.body)
        late = tuple(node.path + separator for node in self.late for separator in "#/")
        for key, like in shapes.carried.items():
            name = self._short(key).replace("prev:", "").replace("#", "/")
            self.names[key] = f"state_delayed/{name}" if key.startswith(late) else f"state/{name}"
            for_sequences = like.with_dims([batch_dim, *like.dims_without(batch_dim, self.rows.beam_dim)])
            with located(self.loop.where):
                self.rows.add(self.names[key], like, shapes.step.initial[key](self.outer, for_sequences))

    def _old_state(self) -> dict[str, Tensor]:
        return {key: self.rows[name] for key, name in self.names.items()}

    def _new_state(self, builder: Builder) -> State:
        assert builder.step
        return {self.names[key]: self.rows.stored(self.names[key], x) for key, x in builder.step.new.items()}

    def _start(self, parent: Builder, index: Tensor, old: dict[str, Tensor]) -> Builder:
        builder = parent.child(step=Step(tf.reduce_max(index.raw), index, old))
        for node in self.loop.body:
            if node.role in (Role.SOURCE, Role.FRAME):
                x = parent.get(node.sources[0]) if node.sources else self.input
                assert x
                axis = self.loop.options.get("axis") if node.role is Role.SOURCE else None
                builder.values[Ref(node)] = _frame(x, ops.find_dim(x, axis) if axis else x.time_dim, index)
        return builder

    def _scores(self, ctx: LayerContext) -> Tensor:
        scores = log_probs_of(ctx.get(ctx.node.sources[0]), ctx.node.options.get("input_type", "prob"))
        return ops.expand_to(scores, [batch_dim, self.rows.beam_dim, scores.require_feature_dim()])

    def _choose(self, ctx: LayerContext) -> Tensor:
        classes = ctx.get(ctx.node.sources[0]).require_feature_dim()
        if ctx.builder.is_scratch:
            labels = placeholder(Template(self.index.dims, "int32", sparse_dim=classes))
        else:
            self.labels[ctx.node] = self.rows.labels(self._short(ctx.node.path), classes)
            labels = self.labels[ctx.node][1]
        ctx.provide("out_0", labels)
        return labels

    def _pending(self, first: Builder) -> tuple[State, dict[Ref, Tensor]]:
        """What the second half reads of the first: as the rows to store, and as the values that it then sees."""
        reads = [ref for node in self.late if node not in self.choices for ref in (*node.needs, *node.imports)]
        reads += filter(None, [self.loop.roots.get("end")])
        stored, values = {}, {}
        for ref in dict.fromkeys(reads):
            if ref not in first.values.maps[0] or ref.node in self.late:
                continue
            values[ref] = x = first.get(ref)
            if growing := [dim for dim in x.dims if not self.run.is_bound(dim)]:
                message = f"its axis {growing[0]} changes from step to step, so no layer after the choice can read it."
                raise Unavailable(message, "Read the label of the step before, by 'prev:'.", ref.node.where)
            if self.rows.beam_dim in x.dims:
                self.rows.add(name := f"pending/{self._short(repr(ref))}", x)
                stored[name], values[ref] = self.rows.stored(name, x), self.rows[name]
        return stored, values

    def _accept(self, pending: Mapping[Ref, Tensor], classes: Dim) -> State:
        last, rows, index = self.choices[-1], self.rows, self.index.with_raw(tf.maximum(self.index.raw - 1, 0))
        self.labels[last] = rows.labels(self._short(last.path), classes)
        # Before the first step the label may be anything, and must not make a look-up fail.
        labels = ops.where(self.index.with_raw(self.index.raw > 0), self.labels[last][1], 0)
        with self.run.scope(tf.reduce_max(index.raw)):
            second = self.outer.child(step=Step(tf.reduce_max(index.raw), index, self._old_state()))
            second.values.update({**pending, Ref(last): labels, Ref(last, "out_0"): labels})
            take_step(second, [node for node in self.late if node is not last])
            changes = self._new_state(second)
            if end := self.loop.roots.get("end"):
                changes |= rows.with_end(second.get(end), bool(self.loop.options.get("include_eos")))
        return rows.once_begun(changes)

    def _limit(self) -> tf.Tensor | None:
        try:
            return ops.expand_to(step_limit(self.ctx, self.input), [batch_dim]).raw
        except Unavailable:  # The caller's search may have a limit of its own.
            return None

    def _rules(self) -> SearchRules:
        options = self.choices[-1].options
        normalizes = options.get("length_normalization", True)
        exponent = options.get("length_normalization_exponent", 1.0) if normalizes else 0.0
        include_eos = bool(self.loop.options.get("include_eos"))
        return SearchRules(exponent, normalizes, include_eos, list(_lost_options(self.choices)))

    def _short(self, path: str) -> str:
        return path.removeprefix(f"{self.loop.path}/")


def _frame(x: Tensor, dim: Dim | None, index: Tensor) -> Tensor:
    """Each hypothesis's own frame of `x`. Zeros follow the end of a sequence."""
    if not dim:
        return x
    longer = Dim(name="with final frame")
    frames = ops.pad(ops.masked(x, 0, [dim]), dim, 0, 1, longer)
    return ops.gather(frames, longer, index.with_raw(tf.minimum(index.raw, x.width(dim))))


def _scale(node: Node) -> float:
    return float(node.options.get("prob_scale", 1.0))


def _lost_options(choices: Iterable[Node]) -> Iterable[str]:
    for node in choices:
        for name, neutral in _NEUTRAL_OPTIONS.items():
            if node.options.get(name) is not None and node.options[name] != neutral:
                yield f"{name!r} of {node.path!r}"
