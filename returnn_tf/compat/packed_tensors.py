"""rf's names for storage layouts. Upstream packs tensors to spare its kernels the padding, which ours skip anyway.

A packed tensor keeps its dims and values there. So here there is one layout, and packing changes nothing.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import returnn_tf.frontend as rf

__all__ = [
    "TensorLayout",
    "get_tensor_layout",
    "is_packed",
    "pack",
    "pack_import",
    "packed_flat_content",
    "packed_regap",
    "unpack",
]


@dataclasses.dataclass(frozen=True)
class TensorLayout:
    device: str | None = None


def get_tensor_layout(x: rf.Tensor) -> TensorLayout:
    return TensorLayout(x.device)


def is_packed(source: rf.Tensor) -> bool:
    return False


def pack(
    source: rf.Tensor,
    *,
    dims: Sequence[rf.Dim] | None = None,
    out_dim: rf.Dim | None = None,
    gap: int = 0,
    align: int = 1,
    total_bound: int | None = None,
) -> rf.Tensor:
    return source


def unpack(source: rf.Tensor) -> rf.Tensor:
    return source


def packed_regap(
    source: rf.Tensor,
    gap: int,
    *,
    align: int | None = None,
    layout_lens: rf.Tensor | None = None,
    total_bound: int | None = None,
    content_bound: int | None = None,
) -> rf.Tensor:
    return source


def packed_flat_content(source: rf.Tensor, *, out_dim: rf.Dim | None = None) -> tuple[rf.Tensor, rf.Dim]:
    """The real frames of all sequences, one sequence after the other, and their dim."""
    padded = [dim for dim in source.dims if dim.need_masking()]
    outer = [dim for each in padded for dim in each.get_size_tensor().dims]
    return rf.pack_padded(source, dims=list(dict.fromkeys([*outer, *padded])), out_dim=out_dim)


def pack_import(
    inner_flat: rf.Tensor,
    *,
    batch_dim: rf.Dim,
    spatial_dim: rf.Dim,
    packed_dim: rf.Dim,
    feature_dim: rf.Dim | None = None,
) -> rf.Tensor:
    """The inverse of `packed_flat_content`."""
    padded = rf.pad_packed(inner_flat, in_dim=packed_dim, dims=[batch_dim, spatial_dim])
    padded.feature_dim = feature_dim or padded.marked_feature_dim
    return padded
