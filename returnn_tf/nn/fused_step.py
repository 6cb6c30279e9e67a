"""Tensors whose computation is put off, so that one op can run many layers of a search's step.

A layer that can be fused gives a `Deferred`, which only describes its values. When some other code reads the `raw`
of one, a single `native_ops.fused_step` computes it together with all others that are still needed.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterable

import tensorflow as tf

from returnn_tf import native_ops
from returnn_tf.native_ops.step_values import Attention, NewCache, Product, Rows, Value, in_order
from returnn_tf.nn.weights import packed
from returnn_tf.tensor import Dim, Template, Tensor, current_run

RowDims = tuple[Dim, Dim]
"""The sequences and the beam."""


def row_dims(x: Template) -> RowDims | None:
    """Those of `x`, if it has a row of floats of a fixed size for each hypothesis of a beam of a fixed size."""
    beam_dim = current_run().site.beam_dim or x.beam_dim
    is_rows = len(x.dims) >= 2 and x.dims[1] is beam_dim and all(dim.size for dim in x.dims[1:])
    return (x.dims[0], x.dims[1]) if is_rows and x.dtype == "float32" else None


def row_features(x: Template) -> Dim | None:
    """The one dim of the rows of `x`, if it has such rows."""
    return x.dims[2] if row_dims(x) and len(x.dims) == 3 and not x.sparse_dim else None


def row_width(x: Template) -> int:
    return math.prod(dim.size or 0 for dim in x.dims[2:])


class Deferred(Tensor):
    """A tensor like `template` that `step` computes as `value`, once `raw` is read."""

    def __init__(self, template: Template, value: Value, rows: RowDims, step: FusedStep) -> None:
        Template.__init__(
            self, template.dims, template.dtype, time_dim=template.time_dim, feature_dim=template.feature_dim
        )
        self.value, self.rows, self.step = value, rows, step
        self.activated, self._layouts = None, {}

    @functools.cached_property
    def raw(self) -> tf.Tensor:
        return self.step.compute(self)


class FusedStep:
    """The deferred tensors of one step of a search, in the graph that is being built.

    Args:
        needed: Gives the tensors that are yet to be read. One that it leaves out is computed anew if it is read.
        active: Bool over the sequences and a beam: the hypotheses whose results count. The others may get zeros.
    """

    def __init__(self, needed: Callable[[], Iterable[Tensor]] = tuple, active: Tensor | None = None) -> None:
        self._needed, self._graph = needed, tf.compat.v1.get_default_graph()
        self._is_active = {active.dims: tf.cast(active.raw, tf.int32)} if active else {}
        self._inputs: dict[int, Rows] = {}
        self._new_caches: dict[Value, list[NewCache]] = {}
        self._known: dict[Value, tf.Tensor] = {}

    def is_pending(self, x: Tensor) -> bool:
        """Whether `x` is deferred here, and has not been computed yet."""
        return isinstance(x, Deferred) and x.step is self and x.value not in self._known

    def value_of(self, x: Tensor) -> Value:
        """The rows of `x`, whose first dims are the sequences and the beam."""
        if isinstance(x, Deferred) and x.step is self:
            return x.value
        return self._inputs.setdefault(id(x.raw), Rows(row_width(x), x.raw))

    def defer(self, value: Value, like: Template) -> Deferred:
        """A tensor with the dims of `like`, which begin with the sequences and the beam."""
        rows = like.dims[0], like.dims[1]
        if rows not in self._is_active:
            self._is_active[rows] = tf.ones([current_run().width(dim) for dim in rows], tf.int32)
        return Deferred(like, value, rows, self)

    def linear(
        self, x: Tensor, weights: tf.Tensor, out_dim: Dim, bias: tf.Tensor | None, *, transposed: bool = False
    ) -> Deferred | None:
        """`nn.linear` over the `row_features` of `x`. None if it has none."""
        if not row_features(x) or not out_dim.size or weights.dtype != tf.float32:
            return None
        product = Product(out_dim.size, self.value_of(x), packed(weights, transposed=transposed), bias)
        return self.defer(product, Template([*x.dims[:2], out_dim], x.dtype, feature_dim=out_dim))

    def defer_cache(self, attention: Attention, likes: Iterable[Template], rows: RowDims) -> list[Deferred]:
        """The keys and the values of the cache of `attention`, with this step in it."""
        parts = self._new_caches[attention] = [NewCache(0, attention, part) for part in range(2)]
        return [Deferred(like, part, rows, self) for like, part in zip(likes, parts, strict=True)]

    def compute(self, x: Deferred) -> tf.Tensor:
        """The values of `x`. They lie in the step's own graph, even if a branch or an inner loop asks for them."""
        is_current = tf.compat.v1.get_default_graph() is self._graph
        with contextlib.nullcontext() if is_current else self._graph.as_default():
            if x.value not in self._known:
                self._compute_with_others(x)
            raw = self._known[x.value]
            if isinstance(x.value, NewCache) or len(x.dims) == 3:
                return raw
            return tf.reshape(raw, [-1, *x.shape[1:]])

    def _compute_with_others(self, x: Deferred) -> None:
        others = (each for each in self._needed() if isinstance(each, Deferred) and self.is_pending(each))
        wanted = [x.value, *(each.value for each in others if each.rows == x.rows)]
        # An attention writes its cache in any case.
        caches = [part for value in in_order(wanted, self._known) for part in self._new_caches.get(value, ())]
        wanted = [value for value in dict.fromkeys([*wanted, *caches]) if value not in self._known]
        with tf.name_scope("fused"):
            results = native_ops.fused_step(wanted, self._is_active[x.rows], self._known)
        self._known.update(zip(wanted, results, strict=True))
