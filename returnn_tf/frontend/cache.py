"""The cache for rf's tensors."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import returnn_tf.frontend as rf
from returnn_tf.frontend.backend import is_on_numpy
from returnn_tf.tensor import Dim, cache

__all__ = ["Cache"]


class Cache(cache.Cache):
    """Results by key, for what several layers share, such as a positional encoding.

    Keys are nests of tensors, dims, numbers, strings and None, and are held weakly. In a graph, an entry belongs to the
    loop or branch that it was set in.

    Args:
        max_size: The most entries to keep. The least recently used one is evicted.

    Example:
        >>> cache, time = rf.Cache(16), rf.Dim(3, name="time")
        >>> cache.set(("positions", time), rf.range_over_dim(time))
        >>> cache.get(("positions", time)).raw_tensor.tolist()
        [0, 1, 2]
    """

    _tensor_type = rf.Tensor

    def set(self, key: Any, value: Any) -> None:
        """Keep `value`, a nest of any kind, under `key`."""
        # Even under `control_flow_ctx(None)`, what depends on a loop is made in that loop, and must end with it.
        places = [x.raw_tensor.place for x in self._tensors(value) if x.has_value and not x.is_eager]
        places = [place for place in (rf.get_current_control_flow_ctx(), *places) if place and place.is_open]
        with rf.control_flow_ctx(max(places, key=lambda place: place.depth, default=None)):
            super().set(key, value)

    def _is_eager(self, x: rf.Tensor | None) -> bool:
        return is_on_numpy() if x is None else x.is_eager

    def _raw(self, x: rf.Tensor) -> Any:
        return x.raw_tensor

    def _extent(self, dim: Dim) -> tuple[Any, Any] | None:
        if (sizes := dim.dyn_size_ext) is None or not sizes.has_value:
            return None
        return sizes.raw_tensor, dim.get_dim_value() if sizes.is_eager else None

    def _renamed(self, x: rf.Tensor, new: Mapping[Dim, Dim]) -> rf.Tensor:
        if x.is_eager:
            result = rf.Tensor.holding(x.raw_tensor, [new[dim] for dim in x.dims], x.dtype, x.name)
        else:
            result = x.copy()
            for dim in (dim for dim in x.dims if new[dim] is not dim):
                result, _ = rf.replace_dim(result, in_dim=dim, out_dim=new[dim])
        result.sparse_dim = x.sparse_dim and new[x.sparse_dim]
        result.feature_dim = x.marked_feature_dim and new[x.marked_feature_dim]
        result.device = x.device
        return result
