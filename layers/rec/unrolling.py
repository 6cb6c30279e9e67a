"""The loop itself: steps until every sequence is done, and the frames that they leave."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import tensorflow as tf

from returnn_tf.base.errors import UserError
from returnn_tf.layers.rec.hypotheses import Hypotheses, Search, backtrack
from returnn_tf.layers.rec.stepping import find_shapes, placeholder, take_step
from returnn_tf.layers.search.independence import unit_is_independent
from returnn_tf.network.builder import Builder
from returnn_tf.network.fusion import Fusion
from returnn_tf.network.graph import IN_EACH_STEP, Node, Ref
from returnn_tf.network.state import Step
from returnn_tf.tensor import Dim, Template, Tensor, batch_dim, current_run, ops
from returnn_tf.tensor.gpu import builds_for_gpu
from returnn_tf.tensor.ops.control import new_stack, push, stacked

# Finished sequences leave the batch when they make up this share of it. Each time costs a copy of the encoder.
_IDLE_SHARE = 0.2


@dataclasses.dataclass(frozen=True)
class Length:
    """How long a loop runs: `limit` steps for each sequence, or fewer if there is an `end` to say so.

    If the lengths are known beforehand, `width` is the size of their axis.
    """

    limit: Tensor
    width: int | tf.Tensor | None = None
    end: Ref | None = None
    include_eos: bool = False

    @property
    def is_known(self) -> bool:
        return self.width is not None


class _Progress(NamedTuple):
    """What one step hands to the next."""

    count: tf.Tensor
    state: dict[str, Tensor]
    hypotheses: Hypotheses
    stacks: list[tf.Tensor]


class Loop:
    """Runs `nodes` step by step, and gives `outer` the values of `wanted` along `step_dim`.

    `frames` reads this step's frame of each sequence that the nodes need.
    """

    def __init__(
        self,
        outer: Builder,
        nodes: Sequence[Node],
        frames: dict[Ref, Callable[[tf.Tensor], Tensor]],
        wanted: Sequence[Ref],
        length: Length,
        search: Search | None,
    ) -> None:
        self.outer, self.nodes, self.frames, self.wanted = outer, nodes, frames, wanted
        self.length, self.search = length, search
        self.run = current_run()
        needs = (ref for node in nodes for ref in (*node.needs, *node.imports, *filter(None, [node.origin])))
        self.constants = {ref: outer.values[ref] for ref in needs if ref in outer.values and ref not in frames}
        self.shapes = find_shapes(self._start_scratch_step, nodes)
        self.constants |= {ref: x for ref, x in outer.values.items() if ref in outer.looked_up and ref not in frames}
        self.outputs = [self._frame_template(ref) for ref in wanted]

    def unroll(self, step_dim: Dim) -> None:
        search, shapes = self.search, self.shapes
        end = shapes.builder.get(self.length.end) if self.length.end else None
        if end and (end.dtype != "bool" or end.own_dims):
            raise UserError(f"the layer 'end' must give one bool for each sequence, not {end}.")
        extra = [dim for x in filter(None, [end, self.length.limit]) for dim in x.dims]
        extra += [batch_dim] if extra or not end else []  # An `end` without any axis ends all sequences at once.
        hypotheses = Hypotheses.first(search, extra)
        before = search.with_first_beam(self.outer.child(), hypotheses, tf.constant(0)) if search else self.outer
        self._follow_earlier_search(before)
        state = {key: shapes.step.initial[key](before, template) for key, template in shapes.carried.items()}
        templates = self.outputs + ([hypotheses.lengths] if search else [])
        progress = _Progress(tf.constant(0), state, hypotheses, [new_stack(template) for template in templates])
        progress = self._run_shrinking(progress) if self._can_shrink() else self._run(progress)

        raw_dim = Dim(name="steps taken", kind=step_dim.kind)
        values = [stacked(stack, like, raw_dim) for stack, like in zip(progress.stacks, templates, strict=True)]
        lengths = progress.hypotheses.lengths
        if search:
            path = backtrack(values.pop(), search.beam_dim, search.final_dim)
            pairs = zip(self.wanted, values, strict=True)
            values = [search.resolve(x, None if _keeps_beam(ref) else path) for ref, x in pairs]
            lengths = search.finish(self.outer, progress.hypotheses, self.length.include_eos, shapes.builder)
        if not self.length.is_known:
            self.run.bind(step_dim, lengths)
        for ref, x in zip(self.wanted, values, strict=True):
            x = Tensor.of(x.with_renamed({raw_dim: step_dim}), _fitted(x.raw, self.run.width(step_dim)))
            self.outer.values[ref] = ops.activate(x, _deferred_activation(shapes.builder.get(ref)))

    def _start_scratch_step(self) -> Builder:
        count = tf.compat.v1.placeholder(tf.int32, [])
        hypotheses = Hypotheses.first(self.search, [])
        return self._start_step(self.outer.child(scratch=True), count, hypotheses, placeholder)

    def _start_step(
        self, parent: Builder, count: tf.Tensor, hypotheses: Hypotheses, restrict: Callable[[Tensor], Tensor]
    ) -> Builder:
        builder = parent.child(step=Step(count, Tensor(count), total=None if self.search else self.length.width))
        builder.values.update({ref: restrict(read(count)) for ref, read in self.frames.items()})
        self._follow_earlier_search(self.search.with_first_beam(builder, hypotheses, count) if self.search else builder)
        return builder

    def _follow_earlier_search(self, builder: Builder) -> None:
        """State may lie along the labels of an earlier search, and needs their lengths for the current hypotheses."""
        for x in self.constants.values():
            if self.search and x.beam_dim and x.beam_dim is self.search.outer_dim and x.time_dim:
                builder.beams.follow(x, self.search.beam_dim)

    def _frame_template(self, ref: Ref) -> Template:
        x = _to_store(self.shapes.builder.get(ref))
        if growing := [dim for dim in x.dims if not self.run.is_bound(dim) and not dim.is_batch_like]:
            message = f"its axis {growing[0]} changes from step to step, so it cannot be read outside the loop."
            raise UserError(message, where=ref.node.where)
        return x.with_renamed({x.beam_dim: self.search.beam_dim} if self.search and x.beam_dim else {})

    def _run(self, progress: _Progress, rows: tf.Tensor | None = None) -> _Progress:
        """Take steps until all sequences are done or, if only `rows` of the batch are left, until enough are."""
        run, batch_size = self.run, 0 if rows is None else self.run.width(batch_dim)

        def restrict(x: Tensor) -> Tensor:
            return x if rows is None else ops.batch_rows(x, rows)

        def widen(x: Tensor) -> Tensor:
            return x if rows is None else _in_rows(x, rows, batch_size)

        parent, limit = self.outer.child(), restrict(self.length.limit)
        parent.values.update({ref: restrict(x) for ref, x in self.constants.items()})

        def goes_on(progress: _Progress) -> tf.Tensor:
            if self.length.is_known and rows is None:
                return progress.count < self.length.width
            busy = ~progress.hypotheses.done(progress.count, limit, self.search).raw
            return tf.reduce_any(busy) if rows is None else tf.reduce_mean(tf.cast(busy, tf.float32)) > 1 - _IDLE_SHARE

        def step(progress: _Progress) -> _Progress:
            with run.scope(progress.count):
                builder = self._start_step(parent, progress.count, progress.hypotheses, restrict)
                return self._step(builder, progress, limit, widen)

        with run.scope(restrict=None if rows is None else restrict):
            if rows is not None:
                run.bind(batch_dim, Tensor(tf.size(rows)), tf.size(rows))
            return ops.while_loop(goes_on, step, progress)

    def _step(
        self, builder: Builder, progress: _Progress, limit: Tensor, widen: Callable[[Tensor], Tensor]
    ) -> _Progress:
        step, search, length = builder.step, self.search, self.length
        assert step
        step.old = progress.state
        hypotheses = progress.hypotheses
        done = hypotheses.done(progress.count, limit, search)
        if search and not builder.is_scratch:
            builder.fusion = self._fusion(builder, search, hypotheses, done)
        take_step(builder, self.nodes)

        def carried(x: Tensor) -> Tensor:
            return search.carry(builder, x) if search else x

        def frame_of(ref: Ref) -> Tensor:
            x = _to_store(builder.get(ref))
            if search and ref.part in IN_EACH_STEP and x.beam_dim and x.beam_dim.size == search.beam_dim.size:
                return x.renamed({x.beam_dim: search.beam_dim})
            return carried(x)

        frames = list(map(frame_of, self.wanted))
        if search:
            hypotheses, moves = search.advance(builder, hypotheses, done)
            frames.append(moves)
        if not length.is_known or search:
            end = carried(builder.get(length.end)) if length.end else None
            hypotheses = hypotheses.extended(end, done, length.include_eos)
        templates = [*self.outputs, *frames[len(self.outputs) :]]
        frames = [
            widen(ops.expand_to(ops.adapt(x, like), like.dims)) for x, like in zip(frames, templates, strict=True)
        ]
        stacks = [push(stack, frame) for stack, frame in zip(progress.stacks, frames, strict=True)]
        return _Progress(
            progress.count + 1, {key: carried(step.new[key]) for key in progress.state}, hypotheses, stacks
        )

    def _fusion(self, builder: Builder, search: Search, hypotheses: Hypotheses, done: Tensor) -> Fusion:
        """If only labels leave the loop, the fused layers skip the hypotheses that have ended or not yet begun."""
        origins = [node.origin for node in self.nodes if node.origin]
        results = {*self.wanted, *origins, *filter(None, [self.length.end]), *builder.looked_up}
        gives_labels = all(x.sparse_dim or x.dtype == "bool" for x in self.outputs)
        gives_labels &= not any(_keeps_beam(ref) for ref in self.wanted)
        active = None
        if gives_labels and unit_is_independent(self.nodes, self.shapes.builder.values):
            is_live = tf.range(search.beam_dim.size) < builder.beams[search.beam_dim].live
            active = hypotheses.ended.with_raw(is_live & ~hypotheses.ended.raw & ~done.raw[:, None])
        return Fusion(self.nodes, builder.values, results, active)

    def _can_shrink(self) -> bool:
        """Whether the loop is a search for inference in which the batch is the only thing that tensors share."""
        # A GPU gains little from fewer rows, and would have to tell the host which are left.
        if not self.search or self.search.outer_dim or self.run.train or builds_for_gpu():
            return False
        tensors = [*self.constants.values(), *self.shapes.builder.values.maps[0].values(), self.length.limit]
        return all(dim is batch_dim or dim is x.beam_dim for x in tensors for dim in x.batch_dims)

    def _run_shrinking(self, progress: _Progress) -> _Progress:
        """Like `_run`, but sequences that are done leave the batch, and stop costing time."""

        def shrink(rows: tf.Tensor, progress: _Progress) -> tuple[tf.Tensor, _Progress]:
            done = progress.hypotheses.done(progress.count, ops.batch_rows(self.length.limit, rows), self.search)
            busy = tf.cast(tf.where(~done.raw)[:, 0], tf.int32)
            state = {key: ops.batch_rows(x, busy) for key, x in progress.state.items()}
            hypotheses = Hypotheses(*(ops.batch_rows(x, busy) for x in progress.hypotheses))
            return tf.gather(rows, busy), progress._replace(state=state, hypotheses=hypotheses)

        def stage(carried: tuple[Tensor, _Progress, Hypotheses]) -> tuple[Tensor, _Progress, Hypotheses]:
            rows, progress, results = carried
            progress = self._run(progress, rows.raw)
            pairs = zip(results, progress.hypotheses, strict=True)
            updated = [old.with_raw(tf.tensor_scatter_nd_update(old.raw, rows.raw[:, None], x.raw)) for old, x in pairs]
            left, progress = shrink(rows.raw, progress)
            return rows.with_raw(left), progress, Hypotheses(*updated)

        first = ops.positions(batch_dim), progress, progress.hypotheses
        _, progress, results = ops.while_loop(lambda carried: tf.size(carried[0].raw) > 0, stage, first)
        return progress._replace(hypotheses=results)


def _fitted(frames: tf.Tensor, width: int | tf.Tensor) -> tf.Tensor:
    """Cut off the step that only ended the sequences, or pad to a width that is greater than any length."""
    missing = tf.maximum(width - tf.shape(frames)[0], 0)
    return tf.pad(frames[:width], [[0, missing], *[[0, 0]] * (frames.shape.rank - 1)])


def _keeps_beam(ref: Ref) -> bool:
    return ref.part in IN_EACH_STEP or ref.node.spec.name == "decide_keep_beam"


def _deferred_activation(x: Tensor) -> str | None:
    """Of probabilities the logits are stored, so that a loss after the loop is as exact as one without a loop."""
    if x.activated and x.activated.name in ("softmax", "exp") and x.activated.input.dims[-1:] == (x.feature_dim,):
        return x.activated.name
    return None


def _to_store(x: Tensor) -> Tensor:
    return x.activated.input if x.activated and _deferred_activation(x) else x


def _in_rows(x: Tensor, rows: tf.Tensor, batch_size: int | tf.Tensor) -> Tensor:
    """The inverse of `ops.batch_rows`, with zeros in the other rows."""
    if batch_dim not in x.dims:
        return x
    first = x.with_first(batch_dim)
    shape = tf.concat([[batch_size], tf.shape(first.raw)[1:]], 0)
    return first.with_raw(tf.scatter_nd(rows[:, None], first.raw, shape)).transposed(x.dims)
