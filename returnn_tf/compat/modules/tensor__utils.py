"""`returnn.tensor.utils`: random values for templates, to try a model out."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from returnn_tf.frontend import Dim, Tensor, TensorDict, batch_dim

__all__ = ["tensor_dict_fill_random_numpy_", "tensor_fill_random_numpy_"]

_Sizes = Mapping[Dim, int] | None
_SHORTEST, _LONGEST = 2, 19


def tensor_dict_fill_random_numpy_(
    tensor_dict: TensorDict,
    *,
    rnd: int | np.random.RandomState = 42,
    dyn_dim_max_sizes: _Sizes = None,
    dyn_dim_min_sizes: _Sizes = None,
) -> None:
    """`tensor_fill_random_numpy_` for each tensor."""
    rnd = np.random.RandomState(rnd) if isinstance(rnd, int) else rnd
    for x in tensor_dict.data.values():
        tensor_fill_random_numpy_(x, rnd=rnd, dyn_dim_max_sizes=dyn_dim_max_sizes, dyn_dim_min_sizes=dyn_dim_min_sizes)


def tensor_fill_random_numpy_(
    x: Tensor,
    *,
    min_val: int = 0,
    max_val: int | None = None,
    rnd: np.random.RandomState | None = None,
    dyn_dim_max_sizes: _Sizes = None,
    dyn_dim_min_sizes: _Sizes = None,
) -> bool:
    """Give a template values, and its dynamic dims lengths if they have none. Returns whether it was a template.

    Floats are standard normal, and integers lie from `min_val` to `max_val`. Both limits of a dim's size occur.
    """
    if x.is_eager:
        return False
    rnd = rnd or np.random.RandomState()
    for dim in (batch_dim, *x.dims):
        if dim.size is None and not _has_lengths(dim):
            longest = (dyn_dim_max_sizes or {}).get(dim) or rnd.randint(5, _LONGEST + 1)
            _draw_lengths(dim, (dyn_dim_min_sizes or {}).get(dim, min(_SHORTEST, longest)), longest, rnd)
    shape = [dim.get_dim_value() for dim in x.dims]
    if x.dtype == "bool" or "int" in x.dtype:
        num_classes = 2 if x.dtype == "bool" else x.sparse_dim and x.sparse_dim.size
        x.raw_tensor = rnd.randint(min_val, num_classes or (_LONGEST if max_val is None else max_val) + 1, shape)
    else:
        x.raw_tensor = rnd.normal(size=shape) + (1j * rnd.normal(size=shape) if "complex" in x.dtype else 0)
    return True


def _has_lengths(dim: Dim) -> bool:
    return dim.dyn_size_ext is not None and dim.dyn_size_ext.is_eager


def _draw_lengths(dim: Dim, shortest: int, longest: int, rnd: np.random.RandomState) -> None:
    dims = [] if dim is batch_dim else [batch_dim] if dim.dyn_size_ext is None else dim.dyn_size_ext.dims
    lengths = np.array(rnd.randint(shortest, longest + 1, [each.get_dim_value() for each in dims]), np.int32)
    places = rnd.permutation(lengths.size)
    lengths.flat[places[-1]] = shortest
    lengths.flat[places[0]] = longest
    dim.dyn_size_ext = Tensor(dim.name, dims, "int32", raw_tensor=lengths)
