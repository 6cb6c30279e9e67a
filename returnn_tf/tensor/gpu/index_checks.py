"""Checks of labels and other indices. Where a CPU kernel fails on one that is out of range, a GPU kernel gives 0."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import tensorflow as tf

from returnn_tf.tensor.gpu import builds_for_gpu

# A fault is one int64, so that a loop can keep the greatest: limit * _LIMIT + index + _OFFSET, or 0 for none.
_LIMIT, _OFFSET = 2**32, 2**31
_faults_of_loop: dict[tf.Graph, list[tf.Tensor]] = {}


def checked_indices(
    indices: tf.Tensor, limit: int | tf.Tensor, check: Callable[[tf.Tensor], tf.Tensor] | None = None
) -> tf.Tensor:
    """`indices`, for a kernel that takes 0 .. `limit` - 1. On a GPU, any other makes the run fail as on a CPU.

    `check` runs on the CPU, gives the indices back, and has the error. By default that is the one of `tf.gather`.
    A loop would have to wait for it in each step, so there the error comes after the loop, and the result is int64.
    """
    if not builds_for_gpu():
        return indices
    if indices.shape.rank and (faults := _faults_of_loop.get(tf.compat.v1.get_default_graph())) is not None:
        wide, limit = tf.cast(indices, tf.int64), tf.cast(limit, tf.int64)
        codes = tf.clip_by_value(wide, -_OFFSET, _OFFSET - 1) + (limit * _LIMIT + _OFFSET)
        is_bad = (wide < 0) | (wide >= limit)
        faults.append(tf.reduce_max(tf.where(is_bad, codes, 0)))
        return tf.where(is_bad, tf.zeros([], tf.int64), wide)
    with tf.device("CPU"):
        return check(indices) if check else tf.gather(tf.range(tf.cast(limit, indices.dtype)), indices)


@contextmanager
def faults_collected() -> Iterator[list[tf.Tensor]]:
    """Around the trace of a loop's body. The loop passes the greatest of the faults of all steps to `report`."""
    graph = tf.compat.v1.get_default_graph()
    try:
        yield _faults_of_loop.setdefault(graph, [])
    finally:
        del _faults_of_loop[graph]


def report(fault: tf.Tensor) -> list[tf.Operation]:
    """The ops that fail if there was a fault. In the body of a further loop there are none: that one takes over."""
    if (faults := _faults_of_loop.get(tf.compat.v1.get_default_graph())) is not None:
        faults.append(fault)
        return []
    with tf.device("CPU"):
        indices = tf.repeat(fault % _LIMIT - _OFFSET, tf.sign(fault))
        found = tf.gather(tf.range(fault // _LIMIT), indices)
        return [tf.debugging.Assert(tf.reduce_all(found < 0), ["an index is out of range"])]
