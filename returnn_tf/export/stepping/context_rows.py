"""A decoder's context with a row for each sequence, as a server needs it to join requests into one batch.

Such a server concatenates each input along its first axis, and pads the other axes with zeros. That is right for a
layer's output and for its lengths, but not for a mask's size or any other value that speaks of the whole batch. So the
context ends at tensors whose dims are known, and each step computes the rest anew.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import tensorflow as tf

from returnn_tf.tensor import Dim, RunContext, Tensor, batch_dim

__all__ = ["ContextRows", "KnownTensors"]


class KnownTensors:
    """The dims of `tensors`, which have been built in `run`, and the lengths and the widths of those dims."""

    def __init__(self, run: RunContext, tensors: Iterable[Tensor]) -> None:
        self._dims: dict[str, Sequence[Dim]] = {}
        self.widths: dict[str, tuple[tf.Tensor, Dim]] = {}
        self.lengths: dict[Dim, tf.Tensor] = {}
        for x in tensors:
            dynamic = [dim for dim in x.dims_without(batch_dim) if dim.size is None]
            if batch_dim in x.dims and all(
                run.is_bound(dim) and run.sizes(dim).dims == (batch_dim,) for dim in dynamic
            ):
                self.lengths |= {dim: run.sizes(dim).raw for dim in dynamic}
                self._note(x.raw, x.dims)
        for dim, lengths in self.lengths.items():
            self._note(lengths, [batch_dim])
            self._note_width(run.width(dim), dim)
        if self.lengths:  # Otherwise an input has to show the size of the batch.
            self._note_width(run.width(batch_dim), batch_dim)

    def dims_of(self, x: tf.Tensor) -> Sequence[Dim] | None:
        """Also of a known tensor in another layout or with zeros in its padding, which no step then has to make."""
        if x.name in self._dims:
            return self._dims[x.name]
        inputs = x.op.inputs
        if x.op.type == "Transpose" and (order := tf.get_static_value(inputs[1])) is not None:
            dims = self.dims_of(inputs[0])
            return dims and [dims[axis] for axis in order]
        is_masked = x.op.type == "SelectV2" and inputs[2].shape.rank == 0 and tf.get_static_value(inputs[2]) == 0
        return self.dims_of(inputs[1]) if is_masked and x.shape.as_list() == inputs[1].shape.as_list() else None

    def _note(self, x: tf.Tensor, dims: Sequence[Dim]) -> None:
        if tf.is_symbolic_tensor(x):
            self._dims[x.name] = dims

    def _note_width(self, width: int | tf.Tensor, dim: Dim) -> None:
        if not isinstance(width, int) and tf.is_symbolic_tensor(width):
            self.widths[width.name] = width, dim


class _Entry(NamedTuple):
    tensor: tf.Tensor
    dims: Sequence[Dim]

    @property
    def order(self) -> list[int]:
        """That of the axes with the batch first."""
        return sorted(range(len(self.dims)), key=lambda axis: self.dims[axis] is not batch_dim)


class ContextRows:
    """The latest `known` tensors from which a step can compute what it reads.

    Args:
        known: The candidates, besides the inputs.
        read: What a step reads of the results that depend on the inputs alone.
        varying: The ops that depend on the inputs.
    """

    def __init__(self, known: KnownTensors, read: Iterable[tf.Tensor], varying: set[tf.Operation]) -> None:
        self._known = known
        found: dict[str, _Entry] = {}
        self._widths: dict[str, tuple[tf.Tensor, Dim]] = {}
        seen, stack = set(), list(read)[::-1]
        while stack:
            if (x := stack.pop()).name in seen or x.op not in varying:
                continue
            seen.add(x.name)
            if x.name in known.widths:
                self._widths[x.name] = known.widths[x.name]
            elif dims := known.dims_of(x):
                found[x.name] = _Entry(x, dims)
            elif x.op.type == "Placeholder":
                found[x.name] = _Entry(x, [batch_dim, *map(Dim, x.shape[1:])])
            else:
                stack += [*x.op.inputs, *(y for op in x.op.control_inputs for y in op.inputs)]
        for _, dim in self._widths.values():
            if not any(dim in entry.dims for entry in found.values()):
                lengths = known.lengths.get(dim, next(iter(known.lengths.values())))
                found[lengths.name] = _Entry(lengths, [batch_dim])
        self._entries = {f"context_{number}": entry for number, entry in enumerate(found.values())}
        self.tensors = {name: entry.tensor for name, entry in self._entries.items()}

    @property
    def spec(self) -> dict[str, tf.TensorSpec]:
        return {
            name: tf.TensorSpec([x.dims[axis].size for axis in x.order], x.tensor.dtype)
            for name, x in self._entries.items()
        }

    def as_rows(self, context: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        """Values of the `tensors`, with the batch first."""
        return {name: _transposed(context[name], entry.order) for name, entry in self._entries.items()}

    def feeds(self, rows: Mapping[str, tf.Tensor]) -> list[tuple[tf.Tensor, tf.Tensor]]:
        """Pairs of a tensor in the decoder's graph and its value. A width is that of the `rows`, with any padding."""
        values = {
            x.tensor.name: _transposed(rows[name], [x.order.index(axis) for axis in range(len(x.dims))])
            for name, x in self._entries.items()
        }

        def width(dim: Dim) -> tf.Tensor:
            for tensor, dims in self._entries.values():
                if dim in dims:
                    return tf.shape(values[tensor.name])[list(dims).index(dim)]
            return tf.reduce_max(values[self._known.lengths[dim].name])

        widths = [(tensor, width(dim)) for tensor, dim in self._widths.values()]
        return [*((x, values[x.name]) for x in self.tensors.values()), *widths]


def _transposed(x: tf.Tensor, order: list[int]) -> tf.Tensor:
    return x if order == sorted(order) else tf.transpose(x, order)
