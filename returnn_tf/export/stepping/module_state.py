"""The state of an rf language model as tensors of the two kinds that RASR manages."""

from __future__ import annotations

from typing import Any

import tensorflow as tf
import tree

import returnn_tf.frontend as rf
from returnn_tf.base import UserError
from returnn_tf.frontend.backend import current
from returnn_tf.frontend.functions.shapes import having
from returnn_tf.frontend.lowering.backend import LayerGraph
from returnn_tf.frontend.lowering.places import Entry
from returnn_tf.frontend.modules.kept_state import Stateful
from returnn_tf.tensor import Dim, Tensor, batch_dim, current_run, ops

__all__ = ["keep_in_state"]


def keep_in_state(function: Stateful, initial_state: Any, time_dim: Dim) -> Any:
    """Call `function` on the state that the current run keeps between calls, and keep its new one.

    A tensor with an empty axis is a history, which RASR pads with zeros on the left. An integer counts the frames of
    the histories. Of any other tensor the state holds the change since the start, because RASR starts with zeros.
    """
    graph = current()
    if (
        not isinstance(graph, LayerGraph)
        or graph.place()
        or current_run().memo("keeper", lambda: function) is not function
    ):
        raise UserError("rf.with_kept_state can be called once, and only outside loops and branches.")
    state = _KeptState(graph, initial_state)
    output, new = function(state.read())
    try:
        tree.assert_same_structure(initial_state, new, check_types=False)
    except (TypeError, ValueError):
        raise UserError(f"the new state {new!r:.200} differs in its structure from 'initial_state'.") from None
    state.write(tree.flatten(new), time_dim)
    return output


class _KeptState:
    def __init__(self, graph: LayerGraph, initial: Any) -> None:
        self._graph, self._initial, self._run = graph, initial, current_run()
        self._leaves = tree.flatten(initial)
        self._states: dict[int, tf.Tensor] = {}
        self._kept: dict[int, tf.Tensor] = {}
        self._firsts: dict[int, Tensor] = {}
        for index, (path, x) in enumerate(tree.flatten_with_path(initial)):
            if isinstance(x, rf.Tensor) and x.dtype == "float32":
                self._declare(index, "/".join(map(str, ["keep_state", *path])), x)
        used = [_is_used(kept, axis) for index, kept in self._kept.items() if (axis := self._axis(index))]
        # A history begins with its first frame that is not all zeros.
        self._lengths: Any = tf.reduce_sum(tf.sign(tf.cumsum(tf.add_n(used), 1)), 1) if used else None

    def _declare(self, index: int, name: str, x: rf.Tensor) -> None:
        self._firsts[index] = first = self._graph.value(having(x, [batch_dim])).with_first(batch_dim)
        sizes = [dim.size for dim in first.dims[1:]]
        if None in sizes or sizes.count(0) > 1:
            raise UserError(f"the state {x} must have fixed sizes, of which one may be 0 for a history.")
        shape = [size or None for size in sizes] if 0 in sizes else [tf.TensorShape(sizes).num_elements()]
        self._states[index] = state = self._run.params.state(name, shape, per_epoch=False)
        old = state[: (rows := first.width(batch_dim))]
        self._kept[index] = tf.pad(old, [[0, rows - tf.shape(old)[0]], *[[0, 0]] * len(shape)])

    def _axis(self, index: int) -> int | None:
        """That of a history."""
        return next((axis for axis, dim in enumerate(self._firsts[index].dims) if dim.size == 0), None)

    def read(self) -> Any:
        history = Dim(name="kept history")
        if self._lengths is not None:
            history.dyn_size_ext = self._given(Tensor(self._lengths, [batch_dim]))

        def leaf(index: int, x: Any) -> Any:
            if index in self._kept:
                value = self._given(self._value(index, history))
                value.feature_dim = x.marked_feature_dim
                return value
            if isinstance(x, Dim) and x.size == 0:
                return history
            if isinstance(x, rf.Tensor) and (self._lengths is None or "int" not in x.dtype or x.sparse_dim):
                raise UserError(
                    f"RASR cannot keep the state {x}.", "It takes floats, and counts of a history's frames."
                )
            return x + rf.cast(history.get_size_tensor(), x.dtype) if isinstance(x, rf.Tensor) else x

        return tree.unflatten_as(self._initial, [leaf(*pair) for pair in enumerate(self._leaves)])

    def _value(self, index: int, history: Dim) -> Tensor:
        first, kept, axis = self._firsts[index], self._kept[index], self._axis(index)
        if axis is None:
            return first.with_raw(first.raw + ops.unflatten(kept, first.dims))
        width = tf.shape(kept)[axis]
        places = tf.minimum(width - self._lengths[:, None] + ops.positions(history).raw, width - 1)
        return Tensor(
            tf.gather(kept, places, axis=axis, batch_dims=1), first.dims_replacing(first.dims[axis], [history])
        )

    def write(self, leaves: list[Any], time_dim: Dim) -> None:
        for index, state in self._states.items():
            first, new, axis = (
                self._firsts[index],
                self._graph.value(having(leaves[index], [batch_dim])),
                self._axis(index),
            )
            if axis is None:
                self._run.keep(state, tf.reshape(new.raw_as(first.dims) - first.raw, tf.shape(self._kept[index])))
                continue
            [grown] = new.dims_without(*first.dims)
            raw = new.raw_as(first.dims_replacing(first.dims[axis], [grown]))
            places = tf.minimum(self._lengths[:, None] + ops.positions(time_dim).raw, new.width(grown) - 1)
            self._run.keep(state, tf.concat([self._kept[index], tf.gather(raw, places, axis=axis, batch_dims=1)], axis))

    def _given(self, x: Tensor) -> rf.Tensor:
        self._graph.assembly.give(name := self._graph.new_name("kept"), x)
        return self._graph.tensor(Entry(name, self._graph.top))


def _is_used(history: tf.Tensor, axis: int) -> tf.Tensor:
    """[batch, frames]: 1 where a frame holds anything but zeros."""
    others = [each for each in range(1, history.shape.rank) if each != axis]
    return tf.cast(tf.reduce_any(tf.not_equal(history, 0), others), tf.int32)
