"""The state of a loop, whose dims may differ between iterations: a history grows, and a beam fills.

Such a dim is replaced by a dynamic one whose lengths are part of the state. Which dims these are shows only when the
body is traced, so each trace may widen the state, until one fits.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import returnn_tf.frontend as rf
from returnn_tf.base import UserError
from returnn_tf.frontend.functions.shapes import laid_out
from returnn_tf.frontend.tensor import Tensor
from returnn_tf.tensor import Dim

Move = tuple[Dim, Dim]
"""A dim of the state, and the one that the body gives in its place."""


@dataclasses.dataclass(eq=False)
class Slot:
    """A tensor or a dim of the state: its value before the loop, and its dims inside."""

    name: str
    start: Any
    dims: list[Dim]


class Slots:
    def __init__(self, leaves: Sequence[Any], new_name: Callable[[str], str]) -> None:
        self._new_name = new_name
        self.of_leaf = {index: self._slot(x) for index, x in enumerate(leaves) if isinstance(x, Tensor | Dim)}
        self.lengths: dict[Dim, tuple[Slot, Slot]] = {}  # the sizes and the width of each dim that changes
        self._starts: dict[Dim, Dim] = {}  # what it is before the loop

    def _slot(self, start: Tensor | Dim) -> Slot:
        return Slot(self._new_name("state"), start, [start] if isinstance(start, Dim) else list(start.dims))

    def tensors(self) -> list[Slot]:
        own = [slot for slot in self.of_leaf.values() if isinstance(slot.start, Tensor)]
        return [*own, *(slot for pair in self.lengths.values() for slot in pair)]

    def renamed(self) -> dict[Dim, Dim]:
        return {start: dim for dim, start in self._starts.items()}

    def make_dynamic(self, dim: Dim) -> None:
        """Let the state say how long `dim` is, whether or not the body changes it."""
        dynamic = self._dim_for((dim, Dim(None)), {})
        for slot in self.of_leaf.values():
            slot.dims = [dynamic if each is dim else each for each in slot.dims]

    def first_value(self, slot: Slot) -> Tensor:
        dims = [self._starts.get(dim, dim) for dim in slot.dims]
        return laid_out(slot.start, dims)

    def next_values(self, leaves: Sequence[Any]) -> list[tuple[Slot, Tensor]] | None:
        """Each tensor slot with its next value, whose axes match the slot's. None if the state had to be widened."""
        pairs = [(slot, leaves[index]) for index, slot in self.of_leaf.items()]
        for slot, new in pairs:
            is_like = (
                isinstance(new, Dim) if isinstance(slot.start, Dim) else getattr(new, "dtype", 0) == slot.start.dtype
            )
            if not is_like:
                raise UserError(f"the body of rf.while_loop turns {slot.start} into {new}.")
        moves = [(slot.dims[0], new) for slot, new in pairs if isinstance(new, Dim)]
        before = [(slot, slot.dims[:]) for slot, _ in pairs] + [(s, s.dims[:]) for s in self.tensors()]
        in_loop: dict[Move, Dim] = {}
        targets = []
        for slot, new in pairs:  # grows while it is worked through
            targets.append(_targets(slot, new, [*moves, *in_loop]))
            for axis, move in enumerate(zip(slot.dims, targets[-1], strict=True)):
                if move not in in_loop:
                    in_loop[move] = self._dim_for(move, in_loop)
                    pairs += self._next_lengths(in_loop[move], move[1])
                slot.dims[axis] = in_loop[move]
        arrivals = {new: dim for (_, new), dim in in_loop.items()}
        for (slot, new), dims in zip(pairs, targets, strict=True):
            slot.dims += [arrivals.get(dim, dim) for dim in getattr(new, "dims", ()) if dim not in dims]
        if any(slot.dims != dims for slot, dims in before):
            self.lengths = {dim: pair for dim, pair in self.lengths.items() if dim in in_loop.values()}
            return None
        return [
            (slot, laid_out(new, dims))
            for (slot, new), dims in zip(pairs, targets, strict=True)
            if isinstance(new, Tensor)
        ]

    def _dim_for(self, move: Move, in_loop: dict[Move, Dim]) -> Dim:
        """The dim that stands for this move in the loop. It is new unless the old one can serve."""
        old, new = move
        if old not in in_loop.values() if old in self.lengths else old is new or old.size == new.size is not None:
            return old
        dim = Dim(None, name=old.name)
        start = self._starts[dim] = self._starts.get(old, old)
        sizes = self._slot(start.get_size_tensor() if old is start else self.lengths[old][0].start)
        sizes.dims = list(old.get_size_tensor().dims)
        self.lengths[dim] = sizes, self._slot(rf.convert_to_tensor(start.get_dim_value_tensor()))
        return dim

    def _next_lengths(self, dim: Dim, new: Dim) -> list[tuple[Slot, Tensor]]:
        if dim not in self.lengths:
            return []
        values = new.get_size_tensor(), rf.convert_to_tensor(new.get_dim_value_tensor())
        return list(zip(self.lengths[dim], values, strict=True))


def _targets(slot: Slot, new: Tensor | Dim, known: Sequence[Move]) -> list[Dim]:
    """For each dim of the slot, the one that takes its place in `new`. If there is none, it is the dim itself."""
    dims = [new] if isinstance(new, Dim) else new.dims
    moves = {
        old: to for old, to in known if old in slot.dims and old not in dims and to in dims and to not in slot.dims
    }
    lost = [dim for dim in slot.dims if dim not in dims and dim not in moves]
    gained = [dim for dim in dims if dim not in slot.dims and dim not in moves.values()]
    if lost and gained and len(lost) + len(gained) > 2:
        hint = "Put the dims that change into the state too, so that they can be paired."
        raise UserError(f"the body of rf.while_loop replaces the dims {lost} of {slot.start} by {gained}.", hint)
    moves |= zip(lost, gained, strict=False)
    return [moves.get(dim, dim) for dim in slot.dims]
