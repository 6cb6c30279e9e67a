"""Tensors whose axes are found by dim, not by position."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import tensorflow as tf

from returnn_tf.base.errors import UserError
from returnn_tf.tensor.dim import Dim
from returnn_tf.tensor.hoisting import hoisted
from returnn_tf.tensor.template import Template


class Activated(NamedTuple):
    """How a tensor came out of an activation function. Losses and search go back to `input` for precision."""

    name: str
    input: Tensor


class Tensor(Template):
    """A TensorFlow tensor `raw` with a dim for each axis. Never changed once made. Padding may hold anything.

    If it came out of an activation function, `activated` has its input, from which a loss or a logarithm is exact.
    """

    def __init__(
        self,
        raw: tf.Tensor,
        dims: Iterable[Dim] = (),
        *,
        sparse_dim: Dim | None = None,
        time_dim: Dim | None = None,
        feature_dim: Dim | None = None,
        activated: Activated | None = None,
    ) -> None:
        super().__init__(dims, raw.dtype.name, sparse_dim=sparse_dim, time_dim=time_dim, feature_dim=feature_dim)
        if not raw.shape.is_compatible_with(self.shape):
            raise UserError(f"values of shape {raw.shape} do not fit the dims {self}.")
        if tf.is_symbolic_tensor(raw) and raw.shape != self.shape:
            raw.set_shape(self.shape)
        self.raw = raw
        self.activated = activated
        self._layouts = {self.dims: raw}

    @staticmethod
    def of(template: Template, raw: tf.Tensor, dims: Iterable[Dim] | None = None) -> Tensor:
        """Values that are like `template` in all but, perhaps, the `dims`. Labels cast to floats are dense."""
        return Tensor(
            raw,
            template.dims if dims is None else dims,
            sparse_dim=template.sparse_dim if raw.dtype.is_integer or raw.dtype.name == template.dtype else None,
            time_dim=template.time_dim,
            feature_dim=template.feature_dim,
        )

    @staticmethod
    def unchecked(
        raw: tf.Tensor, dims: tuple[Dim, ...], sparse_dim: Dim | None, time_dim: Dim | None, feature_dim: Dim | None
    ) -> Tensor:
        """For values that are known to fit, with the attributes as another tensor has them. It takes far less time."""
        x = object.__new__(Tensor)
        x.raw, x.dims, x.dtype, x.activated, x._layouts = raw, dims, raw.dtype.name, None, {dims: raw}
        x.sparse_dim, x.time_dim, x.feature_dim = sparse_dim, time_dim, feature_dim
        return x

    def with_raw(self, raw: tf.Tensor, dims: Iterable[Dim] | None = None) -> Tensor:
        return Tensor.of(self, raw, dims)

    def with_sparse_dim(self, sparse_dim: Dim | None) -> Tensor:
        return Tensor(self.raw, self.dims, sparse_dim=sparse_dim, time_dim=self.time_dim, feature_dim=self.feature_dim)

    def with_feature_dim(self, feature_dim: Dim) -> Tensor:
        """The same values, with "F" meaning `feature_dim`."""
        return Tensor(self.raw, self.dims, time_dim=self.time_dim, feature_dim=feature_dim)

    def with_time_dim(self, time_dim: Dim) -> Tensor:
        """The same values, with "T" meaning `time_dim`."""
        dims = {"sparse_dim": self.sparse_dim, "time_dim": time_dim, "feature_dim": self.feature_dim}
        activated = self.activated and self.activated._replace(input=self.activated.input.with_time_dim(time_dim))
        return Tensor(self.raw, self.dims, activated=activated, **dims)

    def with_activated(self, name: str, source: Tensor) -> Tensor:
        """The same values, known to be the activation function `name` of `source`."""
        activated = Activated(name, source)
        return Tensor(self.raw, self.dims, time_dim=self.time_dim, feature_dim=self.feature_dim, activated=activated)

    def renamed(self, new: Mapping[Dim, Dim]) -> Tensor:
        """The same values, with some dims replaced by others of the same size."""
        if all(new.get(dim, dim) is dim for dim in self.dims):
            return self
        x = Tensor.of(self.with_renamed(new), self.raw)
        return x.with_activated(self.activated.name, self.activated.input.renamed(new)) if self.activated else x

    def transposed(self, dims: Sequence[Dim]) -> Tensor:
        """The same values with their axes in the order `dims`."""
        if tuple(dims) == self.dims:
            return self
        x = self.with_raw(self.raw_as(dims), dims)
        x.activated = self.activated
        return x

    def with_last(self, *dims: Dim) -> Tensor:
        return self.transposed([*self.dims_without(*dims), *dims])

    def with_first(self, *dims: Dim) -> Tensor:
        return self.transposed([*dims, *self.dims_without(*dims)])

    def raw_as(self, dims: Sequence[Dim]) -> tf.Tensor:
        """The values with their axes in the order `dims`, and an axis of size 1 for each dim that they lack."""
        order = [self.dims.index(dim) for dim in dims if dim in self.dims]
        if len(order) < len(self.dims):
            raise UserError(f"{self} does not fit into the dims {list(dims)}.")
        if tuple(dims) in self._layouts:
            return self._layouts[tuple(dims)]
        with hoisted(self.raw):
            raw = self.raw if order == sorted(order) else tf.transpose(self.raw, order)
            for axis, dim in enumerate(dims):
                if dim not in self.dims:
                    raw = tf.expand_dims(raw, axis)
        if tf.is_symbolic_tensor(self.raw) and raw.graph is self.raw.graph:
            self._layouts[tuple(dims)] = raw
        return raw

    def cast(self, dtype: str | tf.DType) -> Tensor:
        with hoisted(self.raw):
            return self.with_raw(tf.cast(self.raw, dtype))

    def width(self, dim: Dim) -> int | tf.Tensor:
        """The size of the axis `dim`, padding included."""
        axis = self.axis(dim)
        if (size := self.raw.shape[axis]) is not None:
            return size
        return self._widths[axis]

    @functools.cached_property
    def _widths(self) -> list[tf.Tensor]:
        with hoisted(self.raw):
            return tf.unstack(tf.shape(self.raw), len(self.dims))
