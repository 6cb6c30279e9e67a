"""Run a unit over all steps: the layers that were moved out, and the loop over the others."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import tensorflow as tf

from returnn_tf.base.errors import UserError
from returnn_tf.layers.rec.hypotheses import Search
from returnn_tf.layers.rec.initial import initial_holder, initial_output
from returnn_tf.layers.rec.placement import Placement, place
from returnn_tf.layers.rec.unrolling import Length, Loop
from returnn_tf.layers.search.choice import beam_size_of
from returnn_tf.network import LayerContext
from returnn_tf.network.builder import Builder
from returnn_tf.network.graph import Node, Ref, Role
from returnn_tf.tensor import Dim, DimKind, Tensor, batch_dim, current_run, ops


def run_unit(
    ctx: LayerContext,
    source: Tensor | None,
    step_dim: Dim,
    length: Length,
    *,
    imports: Mapping[Ref, Tensor] | None = None,
    move_out: bool = True,
    time_dim: Dim | None = None,
) -> Builder:
    """A builder that has the unit's exports along `step_dim`, which stands for `time_dim`.

    `imports` replace values from outside.
    """
    node = ctx.node
    builder = ctx.builder.child(step_dim=step_dim)
    builder.loop_dim = time_dim or builder.loop_dim
    builder.values.update({ref: ctx.get(ref) for ref in node.imports} | dict(imports or {}))
    end = next(each for each in length.end.node.owners() if each.owner is node) if length.end else None
    placement = place(node.body, end, length_is_known=length.is_known, move_out=move_out)
    for inner in placement.before:
        _build_over_steps(builder, inner, source)
    if placement.inside or not length.is_known:
        _loop(ctx, builder, placement, source, length).unroll(step_dim)
    for inner in placement.after:
        _build_over_steps(builder, inner, source)
    ctx.builder.beams.update(builder.beams.maps[0])
    return builder


def is_lattice(node: Node) -> bool:
    """Whether a unit pairs each step with each label, as a transducer does for its full sum.

    Such a unit runs along its input, and leaves the labels of a `masked_from` on an axis of their own.
    """
    has_labels = any(inner.options.get("masked_from") for inner in node.body)
    return has_labels and not node.common.size_target and all(inner.spec.name != "unmask" for inner in node.body)


def known_length(ctx: LayerContext, step_dim: Dim, include_eos: bool = False) -> Length:
    return Length(ctx.run.sizes(step_dim), ctx.run.width(step_dim), include_eos=include_eos)


def steps_along(ctx: LayerContext, time_dim: Dim) -> Dim:
    """The dim that a unit's layers see in place of `time_dim`. They may attend to that one as to any other."""
    step_dim = ctx.new_dim(f"steps:{time_dim.name}", time_dim.size, DimKind.STEP)
    if ctx.run.is_bound(time_dim):
        ctx.run.bind(step_dim, ctx.run.sizes(time_dim), ctx.run.width(time_dim))
    return step_dim


def export(ctx: LayerContext, builder: Builder, step_dim: Dim, time_dim: Dim) -> None:
    """Pass on what is read outside the unit, with `time_dim` first."""
    for ref in ctx.node.exports:
        if ref != ctx.node.roots["output"] and _sums_up(builder, ref, step_dim):
            ctx.builder.values[ref] = builder.get(ref)
            continue
        x = ops.ensure_dims(builder.get(ref), step_dim).renamed({step_dim: time_dim}).with_first(time_dim)
        ctx.builder.values[ref] = x if time_dim is step_dim else x.with_time_dim(time_dim)


def _sums_up(builder: Builder, ref: Ref, step_dim: Dim) -> bool:
    """Whether a value lacks the steps because they were summed over, and not because it is the same in each."""
    seen, waiting = {ref}, [ref]
    while waiting:
        x = builder.values.get(each := waiting.pop())
        if x and step_dim in x.dims:
            return each is not ref
        waiting += [need for need in each.node.needs if need not in seen and need.node.owner is ref.node.owner]
        seen.update(waiting)
    return False


def _build_over_steps(builder: Builder, node: Node, source: Tensor | None) -> None:
    step_dim = builder.step_dim
    assert step_dim
    makers: dict[Role, Callable[[LayerContext], Tensor | None]] = {
        Role.INDEX: lambda ctx: ops.positions(step_dim),
        Role.SOURCE: lambda ctx: source,
        Role.FRAME: lambda ctx: _along(ctx.get(node.sources[0]), step_dim, node),
        Role.PREVIOUS: lambda ctx: _delayed(ctx, step_dim),
    }
    aligned = _sequences_as_steps(builder, node)
    as_given = {ref: builder.values[ref] for ref in aligned}
    builder.values.update(aligned)
    builder.build(node, makers.get(node.role))
    builder.values.update(as_given)
    x = builder.values.get(Ref(node))
    if source and x and x.time_dim and step_dim not in x.dims and node.owner and is_lattice(node.owner):
        # There, a layer that takes the input's frames from outside the unit means the steps by them.
        run = current_run()
        if run.sizes(x.time_dim) is run.sizes(step_dim):
            builder.values[Ref(node)] = x.renamed({x.time_dim: step_dim})


def _sequences_as_steps(builder: Builder, node: Node) -> dict[Ref, Tensor]:
    """In a unit that unmasks whole sequences, those that a layer reads beside the steps, laid along the steps.

    Viterbi transducers are written like that. They count on all their layers being moved out of the loop, where RETURNN
    does not tell the steps from the time axis of the input or of the target.
    """
    step_dim, unit = builder.step_dim, node.owner
    inputs = {ref: x for ref in node.needs if (x := builder.values.get(ref))}
    if not step_dim or not unit or node.role is not Role.LAYER or all(step_dim not in x.dims for x in inputs.values()):
        return {}
    masks = [builder.values.get(inner.options["mask"]) for inner in unit.body if inner.spec.name == "unmask"]
    frames = {mask.time_dim for mask in masks if mask and mask.time_dim and step_dim not in mask.dims}
    return {
        ref: ops.with_same_lengths(x, x.time_dim, step_dim)
        for ref, x in inputs.items()
        if frames and x.time_dim and x.time_dim in {*frames, builder.loop_dim} and step_dim not in x.dims
    }


def _along(x: Tensor, step_dim: Dim, frame: Node) -> Tensor:
    """In a lattice the labels do not line up with the steps. Only the layers for search read them, and in vain."""
    if not x.time_dim or step_dim in x.dims:
        return x
    if not (frame.owner and is_lattice(frame.owner)):
        return ops.with_same_lengths(x, x.time_dim, step_dim)
    return ops.gather_within(x, x.time_dim, ops.positions(step_dim))


def _delayed(ctx: LayerContext, step_dim: Dim) -> Tensor:
    assert ctx.node.origin
    frames, longer = prepend_initial(ctx.builder, ctx.node.origin, ctx.builder.get(ctx.node.origin), step_dim)
    return Tensor.of(
        frames.with_renamed({longer: step_dim}), frames.raw[(slice(None),) * frames.axis(longer) + (slice(-1),)]
    )


def prepend_initial(builder: Builder, ref: Ref, x: Tensor, dim: Dim) -> tuple[Tensor, Dim]:
    """`x` with the initial output of `ref` as one more frame in front, and the dim that replaces `dim`."""
    given = initial_holder(ref.node).initial_output
    extra = builder.values[given].batch_dims if isinstance(given, Ref) and given in builder.values else []
    x = ops.ensure_dims(x, *extra, dim)
    first = initial_output(ref, builder.values, builder, x.with_dims(x.dims_without(dim)))
    longer = Dim(name="with initial frame", kind=dim.kind)
    return Tensor.of(x.with_renamed({dim: longer}), tf.concat([first.raw_as(x.dims), x.raw], x.axis(dim))), longer


def _loop(ctx: LayerContext, builder: Builder, placement: Placement, source: Tensor | None, length: Length) -> Loop:
    inside, step_dim = set(placement.inside), builder.step_dim
    assert step_dim

    def reads(nodes: list[Node]) -> list[Ref]:
        return [ref for node in nodes for ref in (*node.needs, *node.imports, *filter(None, [node.origin]))]

    frames = {
        ref: _frame_reader(x, step_dim)
        for ref in reads(placement.inside)
        if (x := builder.values.get(ref)) and step_dim in x.dims and not inside.intersection(ref.node.owners())
    }
    for node in placement.inside:
        if node.role in (Role.SOURCE, Role.FRAME):
            x = builder.get(node.sources[0]) if node.sources else source
            assert x
            frames[Ref(node)] = (
                _frame_reader(_along(x, step_dim, node), step_dim) if length.is_known else _open_ended(x)
            )
    wanted = [ref for ref in (*reads(placement.after), *ctx.node.exports) if inside.intersection(ref.node.owners())]
    return Loop(builder, placement.inside, frames, list(dict.fromkeys(wanted)), length, _search(ctx, placement, length))


def _search(ctx: LayerContext, placement: Placement, length: Length) -> Search | None:
    sizes = [size for node in placement.inside if (size := beam_size_of(node))]
    if not sizes:
        return None
    if set(length.limit.dims) - {batch_dim}:
        raise UserError("a search cannot run along the hypotheses of another.", "Put a 'decide' layer between them.")
    beam_dim, final_dim = (ctx.new_dim(name, sizes[-1], DimKind.BEAM) for name in ("previous-beam", "beam"))
    return Search(beam_dim, final_dim, ctx.beam_dim, ctx.builder.beams[ctx.beam_dim].scores if ctx.beam_dim else None)


def _frame_reader(x: Tensor, dim: Dim) -> Callable[[tf.Tensor], Tensor]:
    if dim not in x.dims:
        return lambda count: x
    x = x.with_first(dim)
    # Unlike a gather, a list has a gradient that costs one frame a step, not the whole sequence.
    frames = tf.TensorArray(x.dtype, x.width(dim)).unstack(x.raw)
    getattr(frames, "mark_used", bool)()  # or a plain graph complains about those that no step reads
    return lambda count: x.with_raw(frames.read(count), x.dims[1:])


def _open_ended(x: Tensor) -> Callable[[tf.Tensor], Tensor]:
    """Where the loop may outlast a sequence, zeros follow it."""
    if not x.time_dim:
        return lambda count: x
    longer, width = Dim(name="with final frame"), x.width(x.time_dim)
    read = _frame_reader(ops.pad(ops.masked(x, 0, [x.time_dim]), x.time_dim, 0, 1, longer), longer)
    return lambda count: read(tf.minimum(count, width))
