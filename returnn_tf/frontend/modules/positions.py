"""Encodings of absolute and relative positions."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

import returnn_tf.frontend as rf
from returnn_tf.base.errors import UserError
from returnn_tf.frontend.backend import is_on_numpy
from returnn_tf.frontend.cache import Cache
from returnn_tf.frontend.modules.parts import divided, static_size, with_feature_dim

__all__ = [
    "LearnedRelativePositionalEncoding",
    "relative_positional_encoding",
    "sinusoidal_encoding",
    "sinusoidal_positional_encoding",
]

T = TypeVar("T")
_Offset = int | rf.Tensor | None

_absolute_cache = Cache(128)
_relative_cache = Cache(128)
_rotary_cache = Cache(128)


def sinusoidal_encoding(
    indices: rf.Tensor, *, feat_dim: rf.Dim, base: float = 1e4, dtype: str | None = None
) -> rf.Tensor:
    """Encode numbers as sines, then cosines, at frequencies that fall geometrically from 1 to `1 / base`.

    Args:
        indices: The numbers, such as positions.
        feat_dim: The dim of the encoding, of an even size.
        base: The lowest frequency is 1 divided by this.
        dtype: By default the default float dtype.

    Example:
        >>> print(rf.sinusoidal_encoding(rf.convert_to_tensor(1), feat_dim=rf.Dim(4, name="model")).raw_tensor.round(2))
        [0.84 0.   0.54 1.  ]
    """
    steps = max(static_size(feat_dim, "feat_dim") // 2 - 1, 1)
    return _waves(indices, feat_dim, math.log(base) / steps, dtype)


def sinusoidal_positional_encoding(
    *,
    spatial_dim: rf.Dim,
    feat_dim: rf.Dim,
    offset: _Offset = None,
    base: float = 1e4,
    dtype: str | None = None,
    device: str | None = None,
) -> rf.Tensor:
    """A Transformer's positional encoding, [spatial_dim, feat_dim]. It is cached, so all layers share it.

    Args:
        spatial_dim: The dim of the positions, or `single_step_dim`.
        feat_dim: The dim of the encoding, of an even size.
        offset: The first position; by default 0. A single step needs it.
        base: The lowest frequency is 1 divided by this.
        dtype: By default the default float dtype.
        device: Only remembered, as the tensor's `device`.

    Example:
        >>> time, model = rf.Dim(3, name="time"), rf.Dim(4, name="model")
        >>> encoding = rf.sinusoidal_positional_encoding(spatial_dim=time, feat_dim=model)
        >>> print(rf.gather(encoding, indices=1, axis=time).raw_tensor.round(2))
        [0.84 0.   0.54 1.  ]
    """

    def compute() -> rf.Tensor:
        encoding = sinusoidal_encoding(_positions(spatial_dim, offset), feat_dim=feat_dim, base=base, dtype=dtype)
        return rf.copy_to_device(encoding, device)

    if spatial_dim == rf.single_step_dim and offset is None:
        raise UserError("the positional encoding of a single step needs its position as 'offset'.")
    dtype = dtype or rf.get_default_float_dtype()
    return _cached(_absolute_cache, (spatial_dim, feat_dim, offset, base, dtype, device), compute)


def relative_positional_encoding(
    *,
    query_spatial_dim: rf.Dim,
    key_value_spatial_dim: rf.Dim,
    feat_dim: rf.Dim,
    query_offset: _Offset = 0,
    dtype: str | None = None,
    device: str | None = None,
) -> tuple[rf.Tensor, rf.Dim]:
    """Sines, then cosines, of each distance from a query to a key (Dai et al., 2019). It is cached.

    The distances rise from that between the last query and the first key.

    Args:
        query_spatial_dim: The dim of the queries, or `single_step_dim` for one that stands at the last key.
        key_value_spatial_dim: The dim of the keys.
        feat_dim: The dim of the encoding, of an even size.
        query_offset: The position of the first query among the keys.
        dtype: By default the default float dtype.
        device: Only remembered, as the tensor's `device`.

    Returns:
        The encoding, and the dim of the distances.

    Example:
        >>> time, model = rf.Dim(3, name="time"), rf.Dim(4, name="model")
        >>> dims = {"query_spatial_dim": time, "key_value_spatial_dim": time}
        >>> encoding, _ = rf.relative_positional_encoding(feat_dim=model, **dims)
        >>> encoding.batch_shape
        (5, 4)
    """

    def compute() -> tuple[rf.Tensor, rf.Dim]:
        distances, dim = _distances(query_spatial_dim, key_value_spatial_dim, query_offset)
        decay = 2 * math.log(1e4) / static_size(feat_dim, "feat_dim")
        return rf.copy_to_device(_waves(distances, feat_dim, decay, dtype), device), dim

    dtype = dtype or rf.get_default_float_dtype()
    key = query_spatial_dim, key_value_spatial_dim, feat_dim, query_offset, dtype, device
    return _cached(_relative_cache, key, compute)


def rotated(
    x: rf.Tensor, spatial_dim: rf.Dim, past: rf.Dim, feat_dim: rf.Dim, frequencies: Sequence[float]
) -> rf.Tensor:
    """`x` with the n-th pair of neighbouring features turned by `position * frequencies[n]`, after the `past`."""

    def compute() -> tuple[rf.Tensor, rf.Tensor, rf.Tensor]:
        feature = rf.range_over_dim(feat_dim)
        side = 2 * (feature % 2) - 1
        signed = rf.convert_to_tensor(np.outer(frequencies, [-1, 1]).ravel().astype(x.dtype), dims=[feat_dim])
        positions = _positions(spatial_dim, past.get_size_tensor_or_int())
        angles = rf.combine_bc(rf.cast(positions, x.dtype), "*", signed)
        return rf.cos(angles), rf.sin(angles), feature - side

    key = spatial_dim, past, feat_dim, tuple(frequencies), x.dtype
    cos, signed_sin, neighbour = _cached(_rotary_cache, key, compute)
    return x * cos + rf.gather(x, indices=neighbour, axis=feat_dim) * signed_sin


class LearnedRelativePositionalEncoding(rf.Module):
    """A learned vector for each distance from a query to a key (Shaw et al., 2018).

    Args:
        feat_dim: The dim of the vectors.
        clipping: Greater distances share the vector of this one.
        dtype: By default the default float dtype.
        causal: Learn only the distances into the past.

    Example:
        >>> time, model = rf.Dim(3, name="time"), rf.Dim(4, name="model")
        >>> positions = rf.LearnedRelativePositionalEncoding(model, clipping=8)
        >>> vectors, distances = positions(query_spatial_dim=time, key_value_spatial_dim=time)
        >>> distances.dimension, positions.pos_emb.batch_shape
        (5, (17, 4))
    """

    def __init__(self, feat_dim: rf.Dim, *, clipping: int = 16, dtype: str | None = None, causal: bool = False) -> None:
        super().__init__()
        self.feat_dim, self.clipping, self.causal = feat_dim, clipping, causal
        self.clipped_spatial_dim = rf.Dim(clipping + 1 + (0 if causal else clipping), name="clipped_distance")
        self.pos_emb = rf.Parameter([self.clipped_spatial_dim, feat_dim], dtype=dtype)

    def __call__(
        self, *, query_spatial_dim: rf.Dim, key_value_spatial_dim: rf.Dim, query_offset: _Offset = None
    ) -> tuple[rf.Tensor, rf.Dim]:
        """The vectors for the distances of `relative_positional_encoding`, and their dim."""
        distances, dim = _distances(query_spatial_dim, key_value_spatial_dim, query_offset)
        return self._look_up(distances), dim

    def full_matrix(
        self, *, query_spatial_dim: rf.Dim, key_value_spatial_dim: rf.Dim, query_offset: _Offset = None
    ) -> rf.Tensor:
        """The vector for each pair of a query and a key."""
        if query_spatial_dim == rf.single_step_dim:
            return self._look_up(_distances(query_spatial_dim, key_value_spatial_dim, query_offset)[0])
        queries = _positions(query_spatial_dim, query_offset)
        return self._look_up(rf.combine_bc(_positions(key_value_spatial_dim), "-", queries))

    def _look_up(self, distances: rf.Tensor) -> rf.Tensor:
        rows = rf.clip_by_value(distances + self.clipping, 0, self.clipping * (1 if self.causal else 2))
        return rf.gather(self.pos_emb, indices=rows, axis=self.clipped_spatial_dim)


def _cached(cache: Cache, key: Any, compute: Callable[[], T]) -> T:
    """`compute()`, made once, and as far outside of loops as its inputs allow."""
    if any(isinstance(part, rf.Tensor) and part.is_eager != is_on_numpy() for part in key):
        return compute()  # An array as the offset in a graph: as a key it would belong to the other back end.
    value = cache.get(key)
    if value is None:
        with rf.control_flow_ctx(None):
            value = compute()
            cache.set(key, value)
    return value


def _positions(dim: rf.Dim, offset: _Offset = None) -> rf.Tensor:
    if dim == rf.single_step_dim:
        return rf.convert_to_tensor(offset)
    positions = rf.range_over_dim(dim)
    return positions if offset is None or _is_zero(offset) else rf.combine_bc(positions, "+", offset)


def _is_zero(offset: _Offset) -> bool:
    return not isinstance(offset, rf.Tensor) and not offset


def _distances(query_dim: rf.Dim, key_dim: rf.Dim, query_offset: _Offset) -> tuple[rf.Tensor, rf.Dim]:
    """All values of a key's position minus a query's, in rising order, and their dim."""
    if query_dim == rf.single_step_dim:
        if not _is_zero(query_offset):
            raise UserError("a single step takes no 'query_offset': it stands at the last key.")
        return rf.combine_bc(_positions(key_dim), "-", rf.last_frame_position_of_dim(key_dim)), key_dim
    last_query = query_dim.get_dim_value_tensor() - 1
    count = last_query + key_dim.get_dim_value_tensor()
    dim = rf.Dim(rf.maximum(count, 0) if isinstance(count, rf.Tensor) else max(count, 0), name="distance")
    return _positions(dim, -last_query if _is_zero(query_offset) else -last_query - query_offset), dim


def _waves(positions: rf.Tensor, feat_dim: rf.Dim, decay: float, dtype: str | None) -> rf.Tensor:
    """Sines and cosines of `positions * exp(-decay * i)`."""
    dtype = dtype or rf.get_default_float_dtype()
    half = divided(feat_dim, 2, "halves for sines and cosines")
    frequencies = rf.exp(rf.range_over_dim(half, dtype=dtype) * -decay)
    angles = rf.combine_bc(rf.cast(positions, dtype), "*", frequencies)
    waves, _ = rf.concat((rf.sin(angles), half), (rf.cos(angles), half), out_dim=feat_dim)
    return with_feature_dim(waves, feat_dim)
