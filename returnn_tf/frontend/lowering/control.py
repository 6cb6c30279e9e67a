"""Branches and loops: their bodies become dicts of their own inside one entry."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import tensorflow as tf
import tree

import returnn_tf.frontend as rf
from returnn_tf import tensor as core
from returnn_tf.base import UserError
from returnn_tf.frontend.backend import needs_eager
from returnn_tf.frontend.functions.shapes import having
from returnn_tf.frontend.lowering.places import Entry, Place
from returnn_tf.frontend.lowering.slots import Slot, Slots
from returnn_tf.frontend.tensor import Tensor
from returnn_tf.frontend.tensor_array import TensorArray
from returnn_tf.tensor import Dim

if TYPE_CHECKING:
    from returnn_tf.frontend.lowering.backend import LayerGraph

_MAX_TRACES = 8


def _leaves(nest: Any) -> list[Any]:
    return [rf.convert_to_tensor(x) if isinstance(x, int | float) else x for x in tree.flatten(nest)]


def _leaves_like(nest: Any, other: Any, what: str) -> list[Any]:
    try:
        tree.assert_same_structure(nest, other, check_types=False)
    except (TypeError, ValueError):
        raise UserError(f"{what} differ in structure: {other!r:.200} and {nest!r:.200}.") from None
    return _leaves(nest)


def _name_in(graph: LayerGraph, place: Place, x: Tensor) -> str:
    """The name of a result of a body, which may also be a layer from outside."""
    entry = graph.entry(x)
    place.captured.update({} if entry.place is place else {entry.name: entry})
    return entry.name


def _add(
    graph: LayerGraph, kind: str, bodies: Sequence[Place], sources: Sequence[Tensor] = (), **options: Any
) -> Entry:
    inputs = {name: entry for body in bodies for name, entry in body.captured.items()}
    entry = graph.add(kind, sources, {"inputs": inputs, **options})
    entry.place.effects += [entry] if any(body.effects for body in bodies) else []
    return entry


def branch(graph: LayerGraph, condition: Tensor, *functions: Callable[[], Any]) -> Any:
    """Where a result has a dim in only one of the branches, the other repeats it."""

    def trace(function: Callable[[], Any], wanted: Sequence[Any] | None) -> tuple[Place, Any, list[Any], list[str]]:
        with graph.body() as place:
            result = function()
            leaves = _leaves(result) if wanted is None else _leaves_like(result, first, "the results of rf.cond")
            leaves = [_fitted(*pair) for pair in zip(leaves, wanted or leaves, strict=True)]
            return place, result, leaves, [_name_in(graph, place, x) for x in leaves if isinstance(x, Tensor)]

    if_true, first, leaves, true_names = trace(functions[0], None)
    if_false, _, wider, false_names = trace(functions[1], leaves)
    if any(isinstance(a, Tensor) and a.dims_set != b.dims_set for a, b in zip(leaves, wider, strict=True)):
        if_true, first, leaves, true_names = trace(functions[0], wider)
    for dim in (dim for x in leaves for dim in (x.dims if isinstance(x, Tensor) else [x] * isinstance(x, Dim))):
        if not graph.knows(dim):
            raise needs_eager(f"the dim {dim} was made in a branch of rf.cond.", "Make it before the branch.")
    results = {str(index): pair for index, pair in enumerate(zip(true_names, false_names, strict=True))}
    bodies: dict[str, Any] = {"if_true": if_true.layers, "if_false": if_false.layers}
    entry = _add(graph, "branch", [if_true, if_false], condition=condition, results=results, **bodies)
    parts = iter(results)
    return tree.unflatten_as(
        first, [_marked_like(graph.tensor(entry, next(parts)), x) if isinstance(x, Tensor) else x for x in leaves]
    )


def _fitted(leaf: Any, other: Any) -> Any:
    """One branch's result, with all the dims of the other's."""
    if isinstance(leaf, Tensor) and isinstance(other, Tensor):
        if leaf.dtype == other.dtype and (leaf.dims_set <= other.dims_set or other.dims_set <= leaf.dims_set):
            return having(leaf, other.dims)
    elif not isinstance(leaf, TensorArray) and type(leaf) is type(other) and leaf == other:
        return leaf
    raise UserError(f"one branch of rf.cond gives {other}, and the other {leaf}.", "They need like dims and dtypes.")


def _marked_like(x: Tensor, other: Tensor, renamed: Mapping[Dim, Dim] | None = None) -> Tensor:
    labels, features = ((renamed or {}).get(dim, dim) for dim in (other.sparse_dim, other.marked_feature_dim))  # type: ignore[arg-type]
    x.sparse_dim, x.feature_dim = labels, features if features in x.dims else None
    return x


def while_loop(graph: LayerGraph, condition: Callable[[Any], Tensor], body: Callable[[Any], Any], initial: Any) -> Any:
    loop = LoopBody(graph, body, initial, condition)
    options = loop.traced()
    slots, steps = loop.slots, Dim(None, name="steps")
    goes_on = slots.of_leaf[max(slots.of_leaf)].name
    entry = loop.add("while_loop", condition=goes_on, stacks=loop.stacks, steps_dim=steps, **options)

    def grown(index: int, array: TensorArray) -> TensorArray:
        new = [(graph.tensor(entry, f"stack{index}"), steps)] if f"stack{index}" in loop.stacks else []
        return dataclasses.replace(array, stretches=[*array.parts(), *new], items=())

    return loop.state(lambda slot: graph.tensor(entry, slot.name), grown)


class FunctionBody:
    """A function of tensors like `templates`, traced in `place`. `arguments` and `result` are names of layers there."""

    def __init__(self, graph: LayerGraph, function: Callable[..., Tensor], templates: Sequence[Tensor]) -> None:
        self.arguments = [graph.new_name("argument") for _ in templates]
        with graph.body() as self.place:
            given = []
            for name, like in zip(self.arguments, templates, strict=True):
                with self.place.entered():
                    raw = tf.compat.v1.placeholder(like.dtype, [dim.size for dim in like.dims])
                    graph.assembly.give(name, core.Tensor(raw, like.dims))
                given.append(_marked_like(graph.tensor(Entry(name, self.place)), like))
            self.result = _name_in(graph, self.place, function(*given))


class LoopBody:
    """A function from a state to the next. With a `condition`, its value is one more leaf of the state, the last."""

    def __init__(
        self,
        graph: LayerGraph,
        body: Callable[[Any], Any],
        initial: Any,
        condition: Callable[[Any], Tensor] | None = None,
    ) -> None:
        self._graph, self._condition, self._body = graph, condition, body
        self._initial = tree.unflatten_as(initial, _leaves(initial))
        self._leaves = self._with_condition(tree.flatten(self._initial))
        self.slots = Slots(self._leaves, graph.new_name)

    def traced(self) -> dict[str, Any]:
        """The options that describe the loop. The body is traced until the dims of its state settle; see `Slots`."""
        slots = self.slots
        for _ in range(_MAX_TRACES):
            with self._graph.body() as self._place:
                following = self._trace(self._place)
                values = slots.next_values(following)
                if values is None:
                    continue
                state = {slot.name: (slot.dims, self.name_of(x)) for slot, x in values}
                self.stacks = self._stacks(following)
            return {
                "initial": {slot.name: slots.first_value(slot) for slot in slots.tensors()},
                "body": self._place.layers,
                "state": state,
                "lengths": {dim: (sizes.name, width.name) for dim, (sizes, width) in slots.lengths.items()},
            }
        raise UserError("the dims of the state of rf.while_loop do not settle.", "Does it gain an axis each time?")

    def name_of(self, x: Tensor) -> str:
        """While the body is traced: the name under which it gives `x` as a result."""
        return _name_in(self._graph, self._place, x)

    def add(
        self, kind: str, sources: Sequence[Tensor] = (), other_bodies: Sequence[Place] = (), **options: Any
    ) -> Entry:
        """Add the layer that runs the traced body, and perhaps others."""
        return _add(self._graph, kind, [self._place, *other_bodies], sources, **options)

    def _with_condition(self, leaves: list[Any]) -> list[Any]:
        return [*leaves, self._condition(tree.unflatten_as(self._initial, leaves))] if self._condition else leaves

    def _trace(self, place: Place) -> list[Any]:
        """The leaves of the next state."""
        graph, slots = self._graph, self.slots
        with place.entered():
            for slot in slots.tensors():
                raw = tf.compat.v1.placeholder(slot.start.dtype, [dim.size for dim in slot.dims])
                graph.assembly.give(slot.name, core.Tensor(raw, slot.dims))
            for dim, (sizes, width) in slots.lengths.items():
                place.run.bind(dim, graph.assembly[sizes.name], graph.assembly[width.name].raw)
                place.definers[dim] = Entry(sizes.name, place)

        def grown(index: int, array: TensorArray) -> TensorArray:
            return TensorArray(array.tensor_template, is_being_grown=True)

        state = self._body(self.state(lambda slot: graph.tensor(Entry(slot.name, place)), grown))
        leaves = _leaves_like(state, self._initial, "the states before and after the body of rf.while_loop")
        return self._with_condition(leaves)

    def state(self, value: Callable[[Slot], Tensor], array: Callable[[int, TensorArray], TensorArray]) -> Any:
        """The nest of the state, with the `value` of each slot and what `array` makes of each TensorArray."""

        def leaf(index: int, old: Any) -> Any:
            slot = self.slots.of_leaf.get(index)
            if slot is None:
                return array(index, old) if isinstance(old, TensorArray) else old
            return slot.dims[0] if isinstance(old, Dim) else _marked_like(value(slot), old, self.slots.renamed())

        return tree.unflatten_as(self._initial, [leaf(*pair) for pair in enumerate(tree.flatten(self._initial))])

    def _stacks(self, following: Sequence[Any]) -> dict[str, tuple[list[Dim], str, str]]:
        stacks = {}
        for index, (old, new) in enumerate(zip(self._leaves, following, strict=True)):
            if isinstance(old, TensorArray):
                if not new.is_being_grown or len(new.items) > 1:
                    raise needs_eager(
                        "a loop of a graph can push at most one item in each iteration to a TensorArray of its state.",
                        "Use an array for each.",
                    )
                for item in new.items:
                    stacks[f"stack{index}"] = list(item.dims), item.dtype, self.name_of(item)
            elif index not in self.slots.of_leaf and old != new:
                raise UserError(f"{old!r} in the state of rf.while_loop is no tensor, so it cannot become {new!r}.")
        return stacks
