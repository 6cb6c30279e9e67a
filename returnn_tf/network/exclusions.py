"""Sequences that no loss can score, such as those with fewer frames than labels.

The code that finds them calls `exclude` with what it has computed. Every loss that is computed from those values, by
whatever layers or config code, then counts as if these sequences had not been in the batch.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import tensorflow as tf
import tree

from returnn_tf.tensor import Dim, Tensor, batch_dim, current_run, ops

__all__ = ["UNALIGNABLE", "Exclusion", "cond", "exclude", "exclusions_behind", "left_out", "take_declared"]

T = TypeVar("T")

UNALIGNABLE = "unalignable sequences"

_OPS_THAT_READ_NO_VALUE = {"Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike"}


@dataclasses.dataclass(frozen=True, eq=False)
class Exclusion:
    """The arguments of one call of `exclude`."""

    values: Sequence[tf.Tensor]
    sequences: Tensor
    reason: str
    diverged: Tensor | None
    is_zero: bool

    def reaches(self, x: tf.Tensor) -> bool:
        """Whether `x` is computed from the values."""
        pending, seen = list(self.values), set()
        while pending:
            if (value := pending.pop()) is x:
                return True
            for op in value.consumers() if tf.is_symbolic_tensor(value) else ():
                if op not in seen and op.type not in _OPS_THAT_READ_NO_VALUE:
                    seen.add(op)
                    pending += op.outputs
        return False


def exclude(
    values: Iterable[Tensor | tf.Tensor],
    sequences: Tensor,
    reason: str = UNALIGNABLE,
    *,
    diverged: Tensor | None = None,
    is_zero: bool = True,
) -> None:
    """Declare that `values` mean nothing where the bool tensor `sequences` is true.

    The log counts these sequences under `reason`. `is_zero` says that the values are 0 there, and so add nothing to a
    sum. `diverged` marks other sequences, whose scores were NaN or infinite although the values do not show it.
    """
    raws = [x.raw if isinstance(x, Tensor) else x for x in values]
    _declared().append(Exclusion(raws, sequences, reason, diverged, is_zero))


def exclusions_behind(*results: Tensor | None) -> list[Exclusion]:
    """Those that bear on any of the `results`."""
    return [each for each in _declared() if any(each.reaches(x.raw) for x in results if x)]


def take_declared() -> list[Exclusion]:
    """Those declared since the last call, which are then forgotten. Eager tensors have no ops to follow."""
    declared = _declared()
    taken, declared[:] = declared[:], []
    return taken


def left_out(exclusions: Sequence[Exclusion], rows: Sequence[Dim]) -> Tensor:
    """Bool over `rows`, which all `exclusions` must have: whether any of them holds anywhere in that row."""
    masks = (ops.reduce(each.sequences, "any", each.sequences.dims_without(*rows)) for each in exclusions)
    return functools.reduce(functools.partial(ops.elementwise, tf.logical_or), masks)


def cond(condition: tf.Tensor, if_true: Callable[[], T], if_false: Callable[[], T]) -> T:
    """`tf.cond`, whose results keep the exclusions that a branch declares."""
    declared = _declared()
    behind: dict[int, list[Exclusion]] = {}  # by the position among the results

    def run(branch: Callable[[], T]) -> tuple[T, tf.Tensor, tf.Tensor]:
        start, results = len(declared), branch()
        inner = [each for each in declared[start:] if batch_dim in each.sequences.dims]
        for position, x in enumerate(tree.flatten(results)):
            behind.setdefault(position, []).extend(each for each in inner if each.reaches(x))
        if not (inner := [each for each in inner if any(each in found for found in behind.values())]):
            return results, tf.constant([False]), tf.constant(False)
        diverged = tf.reduce_any([False, *(tf.reduce_any(each.diverged.raw) for each in inner if each.diverged)])
        return results, left_out(inner, [batch_dim]).raw, diverged

    results, mask, diverged = tf.cond(condition, functools.partial(run, if_true), functools.partial(run, if_false))
    if found := [each for exclusions in behind.values() for each in exclusions]:
        values = [x for position, x in enumerate(tree.flatten(results)) if behind[position]]
        sequences = Tensor(tf.broadcast_to(mask, [current_run().width(batch_dim)]), [batch_dim])
        is_zero = all(each.is_zero for each in found)
        exclude(values, sequences, found[0].reason, diverged=Tensor(diverged), is_zero=is_zero)
    return results


def _declared() -> list[Exclusion]:
    return current_run().memo(Exclusion, list)
