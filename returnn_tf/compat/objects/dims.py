"""RETURNN's ways to make a dim, and the lengths that dims give to config code while a layer is being built."""

from __future__ import annotations

from typing import Any

import returnn_tf.frontend  # noqa: F401 (it keeps the lengths that a config declares outside its layers)
from returnn_tf.compat.active import active, require_call
from returnn_tf.compat.objects import lengths
from returnn_tf.compat.objects.data import Data
from returnn_tf.tensor import Dim, DimKind, batch_dim, current_run
from returnn_tf.tensor.length_source import LengthSource


class _AnyDim(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, Dim)

    def __getattr__(cls, name: str) -> Any:
        return getattr(Dim, name)


class DimensionTag(metaclass=_AnyDim):
    """Makes a `Dim`, by any of the signatures that the class has had."""

    def __new__(  # type: ignore[misc]
        cls,
        dimension: Any = None,
        description: str | None = None,
        *,
        name: str | None = None,
        kind: DimKind | None = None,
        dyn_size: Any = None,
        dyn_size_ext: Any = None,
        vocab: Any = None,
        auto_generated: bool = False,
        batch: Any = None,
        derived_from_tag: Dim | None = None,
    ) -> Dim:
        """The last three only helped RETURNN to match dims up, and are not needed."""
        if isinstance(dimension, DimKind):
            kind, dimension = dimension, None
        if kind is DimKind.BATCH:
            return batch_dim
        call, name = active.get(), name or description
        if call is None:
            return Dim(dimension, name=name, kind=kind, vocab=vocab, dyn_size_ext=dyn_size_ext)
        if hasattr(dimension, "dims"):
            dyn_size_ext, dimension = dimension, None
        dim = call.new_dim(name or "unnamed", dimension, kind)
        dyn_size = dyn_size if dyn_size_ext is None else dyn_size_ext.raw_tensor
        return dim if dyn_size is None else lengths.bind(dim, dyn_size)


def SpatialDim(description: str, dimension: int | None = None, **options: Any) -> Any:
    """An axis of time or space. Without a `dimension`, each sequence has its own length."""
    return DimensionTag(dimension, description, kind=DimKind.SPATIAL, **options)


def FeatureDim(description: str, dimension: int | None, **options: Any) -> Any:
    return DimensionTag(dimension, description, kind=DimKind.FEATURE, **options)


class LayerLengths(LengthSource):
    """Answers from the run of the layer that is being built, with `Data` in the batch that config code sees."""

    def sizes(self, dim: Dim) -> Data:
        has_rows = batch_dim in current_run().sizes(lengths.rows_dim(dim)).dims
        return Data.of(lengths.lengths_of(lengths.rows_dim(dim), lengths.rows_dim() if has_rows else None), dim.name)

    def find(self, dim: Dim) -> Data | None:
        return self.sizes(dim) if lengths.is_known(dim) else None

    def declare(self, dim: Dim, sizes: Data) -> None:
        if sizes.raw_tensor is not None:
            lengths.bind(dim, sizes.raw_tensor)

    def share(self, dim: Dim, other: Dim) -> None:
        if lengths.is_known(dim):
            current_run().bind(other, current_run().sizes(dim), current_run().width(dim))

    def width(self, dim: Dim) -> Data:
        return Data.from_tensor(current_run().width(lengths.rows_dim(dim)))

    def is_padded(self, dim: Dim) -> bool:
        return not dim.is_batch and (not lengths.is_known(dim) or bool(current_run().sizes(dim).dims))

    def mask(self, dim: Dim) -> Data:
        like = Data("mask", dims=[batch_dim, dim], dtype="bool")
        return like.with_values(like.get_sequence_mask_broadcast(1))

    def raw_width(self, dim: Dim) -> Any:
        return current_run().width(lengths.rows_dim(dim))

    def is_known(self, dim: Dim) -> bool:
        return lengths.is_known(dim)

    def tie(self, dim: Dim, other: Dim) -> bool:
        if can_tie := self.is_known(dim) != self.is_known(other) and dim.size == other.size:
            self.share(*sorted([dim, other], key=self.is_known, reverse=True))
        return can_tie

    def bind(self, dim: Dim, raw_sizes: Any) -> None:
        lengths.bind(dim, raw_sizes)

    def dim_of(self, raw_sizes: Any) -> Dim | None:
        return require_call("get_tag_from_size_tensor").dim_of_lengths.get(raw_sizes.ref())
