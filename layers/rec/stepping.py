"""One step of a unit, and the search for the shapes that its steps pass on to each other."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import tensorflow as tf

from returnn_tf.base.errors import UserError
from returnn_tf.layers.basic.eval import declared_template
from returnn_tf.layers.rec.initial import initial_holder, initial_output
from returnn_tf.layers.search.choice import beam_size_of
from returnn_tf.network import LayerContext
from returnn_tf.network.builder import Builder
from returnn_tf.network.graph import Node, Ref, Role
from returnn_tf.network.state import Step
from returnn_tf.tensor import Dim, Template, Tensor, batch_dim, current_run, ops
from returnn_tf.tensor.tf_internals import scratch_graph

_OUTPUT = "#output"


def output_key(previous: Node) -> str:
    """The key of the state that holds the value of a `prev:` node."""
    return previous.path + _OUTPUT


def take_step(builder: Builder, nodes: Sequence[Node]) -> None:
    """Build `nodes` for the step of `builder`, which already has the values of this step's frames."""
    step = builder.step
    assert step
    for node in nodes:
        if node.role is Role.INDEX:
            builder.values[Ref(node)] = step.index
        elif node.origin:
            builder.values[Ref(node)] = step.old.get(output_key(node)) or _first_guess(builder, step, node.origin.node)
        elif node.role is Role.LAYER:
            _build(builder, step, node)
    for node in nodes:
        if node.origin:
            step.new[output_key(node)] = builder.get(node.origin)
            step.initial[output_key(node)] = functools.partial(initial_output, node.origin, builder.values)


class Shapes(NamedTuple):
    """A step built in a scratch graph. `carried` has the templates of what it passes on, in the beam it starts with."""

    builder: Builder
    step: Step
    carried: dict[str, Template]


def find_shapes(start: Callable[[], Builder], nodes: Sequence[Node]) -> Shapes:
    """Trace the step, feed the shapes of its outputs back as `prev:`, and repeat until they stay as they are.

    `start()` makes a scratch builder for one step. At first a scalar stands in for what is not known yet.
    """
    previous: dict[str, Template] = {}
    with scratch_graph():
        for _ in range(len(nodes) + 10):
            with current_run().scope():
                builder = start()
                step = builder.step
                assert step
                beam_dim, step.failures = step.beam_dim, {}
                step.old = {key: placeholder(template) for key, template in previous.items()}
                take_step(builder, nodes)
                carried = {key: _in_beam(builder, x, beam_dim) for key, x in step.new.items()}
                given = {output_key(node): builder.get(Ref(node)) for node in nodes if node.origin} | previous
                changed = {
                    key: template
                    for key, template in carried.items()
                    if key.endswith(_OUTPUT) and (key not in given or _shape(template) != _shape(given[key]))
                }
            if not changed:
                _raise_first_cause(builder, step.failures)
                return Shapes(builder, step, carried | previous)
            previous = {key: x for key, x in carried.items() if key.endswith(_OUTPUT)} | previous | changed
    key, template = next(iter(changed.items()))
    message = f"the shape of {key.removesuffix(_OUTPUT)!r} changes in every step; it has got to {template}."
    raise UserError(message, "A layer in that cycle must bring the size back, as 'linear' does.")


def placeholder(template: Template) -> Tensor:
    return Tensor.of(template, tf.compat.v1.placeholder(template.dtype, template.shape))


def _build(builder: Builder, step: Step, node: Node) -> None:
    try:
        builder.build(node)
        if step.failures and node.common.size and not builder.get(Ref(node)).dims:
            builder.values[Ref(node)] = _stand_in(builder, node)
    except UserError as error:
        if step.failures is None:
            raise
        step.failures[node] = error
        stand_in = _stand_in(builder, node, has_failed=True)
        builder.values.update(dict.fromkeys((Ref(node), *node.exports, *node.parts), stand_in))


def _first_guess(builder: Builder, step: Step, node: Node) -> Tensor:
    """What `prev:` gives in the first trace. The better the guess, the fewer traces must follow."""
    guess: Template = _stand_in(builder, node)
    target = next(iter(node.targets), None)
    if beam_size_of(node) and isinstance(target, Template) and target.sparse_dim:
        guess = Template([batch_dim], "int32", sparse_dim=target.sparse_dim)
    layers = [each for each in (node.owner.body if node.owner else []) if each.role is Role.LAYER]
    imports = [ref for each in layers for ref in each.needs if ref.node.owner is not node.owner]
    attended = {dim for ref in imports if (x := builder.values.get(ref)) for dim in x.own_dims if dim.is_dynamic}
    unknown = [dim for dim in guess.own_dims if not current_run().is_bound(dim)]
    if len(attended) == len(unknown) == 1 and not attended.intersection(guess.dims):
        guess = guess.with_renamed({unknown[0]: attended.pop()})
    if step.beam_dim and batch_dim in guess.dims and not guess.beam_dim and _follows_search(node):
        guess = guess.with_dims(guess.dims_replacing(batch_dim, [batch_dim, step.beam_dim]))
    return placeholder(guess)


def _follows_search(node: Node) -> bool:
    """Whether a layer depends on a choice of its own loop that searches."""
    seen, pending = {node}, [node]
    while pending:
        each = pending.pop()
        refs = [*each.needs, *each.imports, *filter(None, [each.origin])]
        pending += (found := {ref.node for ref in refs if ref.node.owner is node.owner} - seen)
        seen |= found
    return any(map(beam_size_of, seen))


def _stand_in(builder: Builder, node: Node, has_failed: bool = False) -> Tensor:
    """For an output that is not known yet: what the config says of it, or else a scalar.

    A layer that lacks only a layer in its options, such as the start of a window, is taken to be like its input.
    """
    holder = initial_holder(node)
    initial, out_type = holder.initial_output, holder.common.out_type or {}
    if isinstance(initial, Ref) and initial in builder.values:
        return placeholder(builder.values[initial])
    dtype = out_type.get("dtype") or ("bool" if isinstance(initial, bool) else None)
    with contextlib.suppress(UserError):
        if declared := declared_template(holder, [x for ref in holder.sources if (x := builder.values.get(ref))]):
            return placeholder(declared)
    if not out_type.get("sparse") and (holder.common.size or node.common.size):
        out_dim = LayerContext(builder, holder if holder.common.size else node).out_dim()
        return placeholder(Template([batch_dim, out_dim], dtype or "float32"))
    sources = [builder.values.get(ref) for ref in node.sources]
    waits_for_option = any(
        not x.dims for ref in node.needs if ref not in node.sources and (x := builder.values.get(ref))
    )
    if has_failed and waits_for_option and sources and all(x and x.dims for x in sources):
        return placeholder(builder.get(node.sources[0]))
    dtypes = (x.dtype for ref in node.needs if not ref.node.origin and (x := builder.values.get(ref)))
    return placeholder(Template([], dtype or ("int32" if out_type.get("sparse") else next(dtypes, "float32"))))


def _in_beam(builder: Builder, x: Tensor, beam_dim: Dim | None) -> Template:
    if x.beam_dim in builder.beams.ancestry(beam_dim):
        x = builder.beams.follow(x, beam_dim)
    return x.with_renamed({x.beam_dim: beam_dim} if x.beam_dim and beam_dim else {})


def _shape(x: Template) -> Hashable:
    """Generated static dims count by their size, as their formulas may grow from trace to trace."""
    dims = tuple(dim.size if dim.is_generated and dim.size and not dim.is_batch_like else dim for dim in x.dims)
    return dims, x.dtype, x.sparse_dim and x.sparse_dim.size, x.feature_dim and x.axis(x.feature_dim)


def _raise_first_cause(builder: Builder, failures: Mapping[Node, UserError]) -> None:
    """A layer that only fails for want of its inputs is not the one to blame."""
    for node, error in failures.items():
        if all(x.dims for ref in node.needs if ref.node.role is not Role.INDEX and (x := builder.values.get(ref))):
            raise error
    for error in failures.values():
        hint = "If a shape in a 'prev:' cycle could not be found, give a layer in it 'n_out' or 'out_type'."
        error.hint = f"{error.hint}\n{hint}" if error.hint else hint
        raise error


def take_nested_step(ctx: LayerContext, source: Tensor | None, mask: Tensor | None = None) -> None:
    """Build a unit inside a loop as part of that loop's step. Where `mask` is false, it keeps its state and outputs."""
    outer, node = ctx.require_step(), ctx.node
    step = Step(outer.count, outer.index, outer.old, initial=outer.initial, failures=outer.failures)
    if mask:
        step.index = ctx.state("count", Template(mask.dims, "int32"))
        ctx.set_state("count", ops.elementwise(tf.add, step.index, mask.cast(tf.int32)))
    builder = ctx.builder.child(step=step)
    if mask:
        source = source and _without_masked_labels(source, mask)
        labels = [ref for ref in node.imports if ctx.builder.get(ref).sparse_dim]
        builder.values.update({ref: _without_masked_labels(ctx.get(ref), mask) for ref in labels})
    for inner in node.body:
        if inner.role is Role.FRAME:
            builder.values[Ref(inner)] = ctx.get(inner.sources[0])
        elif inner.role is Role.SOURCE and source:
            builder.values[Ref(inner)] = source
    take_step(builder, node.body)
    outputs = {ref: builder.get(ref) for ref in node.exports}
    if not mask:
        outer.new |= step.new
        ctx.builder.values.update(outputs)
        return
    for ref, value in outputs.items():
        key, holder = f"{ref!r}#held", Ref(node) if ref == node.roots["output"] else ref
        step.new[key], outer.initial[key] = value, functools.partial(initial_output, holder, builder.values)
    outer.new |= {key: _updated(ctx, mask, new, outer.old.get(key, new)) for key, new in step.new.items()}
    ctx.builder.values.update({ref: outer.new[f"{ref!r}#held"] for ref in outputs})


def _without_masked_labels(x: Tensor, mask: Tensor) -> Tensor:
    """A unit runs on all rows, but may be unable to take the labels that its mask leaves out, such as a blank."""
    return ops.where(mask, x, 0) if x.sparse_dim and not x.own_dims else x


def _updated(ctx: LayerContext, mask: Tensor, new: Tensor, old: Tensor) -> Tensor:
    beams = ctx.builder.beams
    beam_dim = beams.newest(x.beam_dim for x in (mask, new, old))
    mask, new, old = (beams.follow(x, beam_dim) for x in (mask, new, old))
    if ctx.builder.is_scratch:
        return ops.where(mask, new, new)
    for dim in new.dims:
        if not ctx.run.is_bound(dim):
            old = ops.pad(old, dim, new.width(dim) - old.width(dim), 0, dim)
    return ops.where(mask, new, old)
