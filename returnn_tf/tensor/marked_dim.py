"""Dims as an `out_shape` lists them where they need not be axes of the tensor."""

from __future__ import annotations

import dataclasses

from returnn_tf.tensor.dim import Dim

__all__ = ["ImplicitDim", "ImplicitDynSizeDim", "ImplicitSparseDim", "MarkedDim", "OptionalDim"]


@dataclasses.dataclass(frozen=True)
class MarkedDim:
    tag: Dim


class OptionalDim(MarkedDim):
    """An axis that may be missing."""


class ImplicitDim(MarkedDim):
    """A dim that the tensor depends on without having it as an axis."""


class ImplicitSparseDim(ImplicitDim):
    """That of its classes."""


class ImplicitDynSizeDim(ImplicitDim):
    """One along which the lengths of an axis differ, such as the batch."""
