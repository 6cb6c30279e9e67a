"""Reductions, products and normalisation. They leave padding out, unless `use_mask` is off."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

import returnn_tf.frontend as rf
from returnn_tf.base.errors import UserError, unknown
from returnn_tf.frontend import lengths
from returnn_tf.frontend.backend import has_other_replicas, primitive, primitive_with_parts, sum_over_replicas
from returnn_tf.frontend.functions.arithmetic import promoted
from returnn_tf.frontend.functions.shapes import flattened
from returnn_tf.frontend.settings import current_settings, masks_padding
from returnn_tf.frontend.tensor import Dims, Tensor, as_dims
from returnn_tf.tensor import Dim

__all__ = [
    "cumsum",
    "dot",
    "matmul",
    "moments",
    "normalize",
    "reduce",
    "reduce_all",
    "reduce_any",
    "reduce_argmax",
    "reduce_argmin",
    "reduce_logmeanexp",
    "reduce_logsumexp",
    "reduce_max",
    "reduce_mean",
    "reduce_min",
    "reduce_out",
    "reduce_sum",
    "search_sorted",
    "sort",
    "top_k",
    "top_k_mask",
    "top_p_mask",
]


_LEAST_DTYPES = {"mean": "float16", "logsumexp": "float16", "logmeanexp": "float16", "any": "bool", "all": "bool"}
_LEAST_DTYPES |= dict.fromkeys(["sum", "max", "min", "argmax", "argmin"], "int8")


def lowest(dtype: str) -> Any:
    return np.iinfo(dtype).min if "int" in dtype else -np.inf


def reduce(source: Tensor, *, mode: str, axis: Dims, use_mask: bool = True, distributed: bool = False) -> Tensor:
    """Reduce one or several dims to a single value.

    Args:
        source: The input.
        mode: "sum", "mean", "max", "min", "logsumexp", "logmeanexp", "any", "all", "argmax" or "argmin".
        axis: The dim or dims to reduce. "argmax" and "argmin" take one.
        use_mask: Leave the padding out. If false, it counts like real frames.
        distributed: Also sum over all devices that train together. Only "sum" has this.

    Example:
        >>> batch = rf.Dim(2, name="batch")
        >>> time = rf.Dim(rf.convert_to_tensor([3, 1], dims=[batch]), name="time")
        >>> x = rf.convert_to_tensor([[1, 2, 3], [4, 9, 9]], dims=[batch, time])  # 9 is padding
        >>> rf.reduce(x, mode="sum", axis=time).raw_tensor.tolist()
        [6, 4]
    """
    if distributed and has_other_replicas():
        if mode != "sum":
            raise UserError(f"only a sum can be `distributed`, not {mode!r}.")
        return sum_over_replicas(reduce(source, mode=mode, axis=axis, use_mask=use_mask))
    if mode not in _LEAST_DTYPES:
        raise unknown("mode", mode, _LEAST_DTYPES)
    [x], dims = promoted(source, at_least=_LEAST_DTYPES[mode]), [source.find_dim(dim) for dim in as_dims(axis)]
    if mode == "logmeanexp":
        count = rf.convert_to_tensor(rf.num_elements_of_shape(dims, use_mask=use_mask))
        return reduce(x, mode="logsumexp", axis=dims, use_mask=use_mask) - rf.log(count)
    if mode.startswith("arg") and len(dims) != 1:
        raise UserError(f"{mode} takes one axis, not {dims}.")
    if not dims:
        return x
    x = rf.cast(x, "bool") if mode in ("any", "all") else x
    result = primitive("reduce", x, mode=mode, axes=dims, use_time_mask=use_mask)
    result.sparse_dim = dims[0] if mode.startswith("arg") else result.sparse_dim if mode in ("min", "max") else None
    return result


def reduce_sum(source: Tensor, *, axis: Dims, use_mask: bool = True, distributed: bool = False) -> Tensor:
    """The sum of `source` over the dim or dims `axis`. `use_mask` and `distributed` are as for `reduce`.

    Example:
        >>> batch = rf.Dim(2, name="batch")
        >>> time = rf.Dim(rf.convert_to_tensor([3, 1], dims=[batch]), name="time")
        >>> x = rf.convert_to_tensor([[1, 2, 3], [4, 9, 9]], dims=[batch, time])  # 9 is padding
        >>> rf.reduce_sum(x, axis=time).raw_tensor.tolist()
        [6, 4]
    """
    return reduce(source, mode="sum", axis=axis, use_mask=use_mask, distributed=distributed)


def reduce_mean(source: Tensor, *, axis: Dims, use_mask: bool = True) -> Tensor:
    """The mean of `source` over the dim or dims `axis`. With `use_mask`, padding is left out.

    Example:
        >>> batch = rf.Dim(2, name="batch")
        >>> time = rf.Dim(rf.convert_to_tensor([3, 1], dims=[batch]), name="time")
        >>> x = rf.convert_to_tensor([[1, 2, 3], [4, 9, 9]], dims=[batch, time])  # 9 is padding
        >>> rf.reduce_mean(x, axis=time).raw_tensor.tolist()
        [2.0, 4.0]
    """
    return reduce(source, mode="mean", axis=axis, use_mask=use_mask)


def reduce_max(source: Tensor, *, axis: Dims, use_mask: bool = True) -> Tensor:
    """The greatest value of `source` over the dim or dims `axis`. With `use_mask`, padding is left out.

    Example:
        >>> batch = rf.Dim(2, name="batch")
        >>> time = rf.Dim(rf.convert_to_tensor([3, 1], dims=[batch]), name="time")
        >>> x = rf.convert_to_tensor([[1, 2, 3], [4, 9, 9]], dims=[batch, time])  # 9 is padding
        >>> rf.reduce_max(x, axis=time).raw_tensor.tolist()
        [3, 4]
    """
    return reduce(source, mode="max", axis=axis, use_mask=use_mask)


def reduce_min(source: Tensor, *, axis: Dims, use_mask: bool = True) -> Tensor:
    """The least value of `source` over the dim or dims `axis`. With `use_mask`, padding is left out.

    Example:
        >>> time = rf.Dim(3, name="time")
        >>> x = rf.convert_to_tensor([3, 1, 2], dims=[time])
        >>> rf.reduce_min(x, axis=time).raw_tensor.tolist()
        1
    """
    return reduce(source, mode="min", axis=axis, use_mask=use_mask)


def reduce_logsumexp(source: Tensor, *, axis: Dims, use_mask: bool = True) -> Tensor:
    """`log(sum(exp(source)))` over `axis`, without overflow. With `use_mask`, padding is left out.

    Example:
        >>> classes = rf.Dim(2, name="classes")
        >>> x = rf.convert_to_tensor([1.0, 1.0], dims=[classes])
        >>> print(rf.reduce_logsumexp(x, axis=classes).raw_tensor.round(2))
        1.69
    """
    return reduce(source, mode="logsumexp", axis=axis, use_mask=use_mask)


def reduce_logmeanexp(source: Tensor, *, axis: Dims, use_mask: bool = True) -> Tensor:
    """`log(mean(exp(source)))` over `axis`, without overflow. With `use_mask`, padding is left out.

    Example:
        >>> classes = rf.Dim(2, name="classes")
        >>> x = rf.convert_to_tensor([0.0, 1.0], dims=[classes])
        >>> print(rf.reduce_logmeanexp(x, axis=classes).raw_tensor.round(2))
        0.62
    """
    return reduce(source, mode="logmeanexp", axis=axis, use_mask=use_mask)


def reduce_any(source: Tensor, *, axis: Dims, use_mask: bool = True) -> Tensor:
    """Whether any value of `source` along `axis` is true. With `use_mask`, padding is left out.

    Example:
        >>> time = rf.Dim(2, name="time")
        >>> x = rf.convert_to_tensor([1, 5], dims=[time])
        >>> rf.reduce_any(x > 2, axis=time).raw_tensor.tolist()
        True
    """
    return reduce(source, mode="any", axis=axis, use_mask=use_mask)


def reduce_all(source: Tensor, *, axis: Dims, use_mask: bool = True) -> Tensor:
    """Whether all values of `source` along `axis` are true. With `use_mask`, padding is left out.

    Example:
        >>> time = rf.Dim(2, name="time")
        >>> x = rf.convert_to_tensor([1, 5], dims=[time])
        >>> rf.reduce_all(x > 2, axis=time).raw_tensor.tolist()
        False
    """
    return reduce(source, mode="all", axis=axis, use_mask=use_mask)


def reduce_argmax(source: Tensor, *, axis: Dims, use_mask: bool = True) -> Tensor:
    """The index of the greatest value of `source`, as a label of `axis`. With `use_mask`, padding is left out.

    Example:
        >>> classes = rf.Dim(3, name="classes")
        >>> x = rf.convert_to_tensor([1, 5, 2], dims=[classes])
        >>> rf.reduce_argmax(x, axis=classes).raw_tensor.tolist()
        1
    """
    return reduce(source, mode="argmax", axis=axis, use_mask=use_mask)


def reduce_argmin(source: Tensor, *, axis: Dims, use_mask: bool = True) -> Tensor:
    """The index of the least value of `source`, as a label of `axis`. With `use_mask`, padding is left out.

    Example:
        >>> classes = rf.Dim(3, name="classes")
        >>> x = rf.convert_to_tensor([4, 5, 2], dims=[classes])
        >>> rf.reduce_argmin(x, axis=classes).raw_tensor.tolist()
        2
    """
    return reduce(source, mode="argmin", axis=axis, use_mask=use_mask)


def reduce_out(source: Tensor, *, mode: str, num_pieces: int, out_dim: Dim | None = None) -> Tensor:
    """Reduce each group of neighbouring features to one. With "max" this is maxout.

    Args:
        source: The input.
        mode: As for `reduce`.
        num_pieces: The features in a group.
        out_dim: The features of the result, if that dim exists already.

    Example:
        >>> rf.reduce_out(rf.convert_to_tensor([1, 5, 3, 2]), mode="max", num_pieces=2).raw_tensor.tolist()
        [5, 3]
    """
    pieces, out_dim = Dim(num_pieces, name="pieces"), out_dim or source.feature_dim.div_right(num_pieces)
    result = reduce(rf.split_dims(source, axis=source.feature_dim, dims=[out_dim, pieces]), mode=mode, axis=pieces)
    result.feature_dim = out_dim
    return result


def cumsum(source: Tensor, *, spatial_dim: Dim) -> Tensor:
    """The running sum of `source` along `spatial_dim`, each frame's own value included.

    Example:
        >>> time = rf.Dim(3, name="time")
        >>> x = rf.convert_to_tensor([1, 2, 3], dims=[time])
        >>> rf.cumsum(x, spatial_dim=time).raw_tensor.tolist()
        [1, 3, 6]
    """
    [x] = promoted(source, at_least="int8")
    return rf.set_sparse_dim(primitive("cumsum", x, axis=x.find_dim(spatial_dim)), None)


def matmul(a: Tensor, b: Tensor, *, reduce: Dims, use_mask: bool = True) -> Tensor:
    """A matrix product by dims: the sum of `a * b` over `reduce`.

    Args:
        a: The first factor. Labels count as one-hot vectors.
        b: The second. Other dims that both have, such as the batch, are matched up.
        reduce: The dim or dims to sum over.
        use_mask: Leave their padding out.

    Example:
        >>> inputs, outputs = rf.Dim(2, name="inputs"), rf.Dim(3, name="outputs")
        >>> x = rf.convert_to_tensor([1.0, 10.0], dims=[inputs])
        >>> weight = rf.convert_to_tensor([[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]], dims=[inputs, outputs])
        >>> rf.matmul(x, weight, reduce=inputs).raw_tensor.tolist()
        [41.0, 52.0, 63.0]
    """
    dims = as_dims(reduce)
    for labels, table in [(a, b), (b, a)]:
        if labels.sparse_dim and dims == [labels.sparse_dim] and labels.sparse_dim not in labels.dims:
            return rf.gather(table, indices=labels, axis=dims[0])
    a, b = promoted(a, b, at_least="int8")
    pairs = [(a.find_dim(dim), b.find_dim(dim)) for dim in dims]
    for index, (left, right) in enumerate(pairs):
        if left is not right:  # in a square matrix, the dim itself is the one that stays
            dims[index] = summed = Dim(left.size, name=f"{left.name}:summed")
            a, b = (primitive("reinterpret_data", x, set_dim_tags={d: summed}) for x, d in [(a, left), (b, right)])
        else:
            dims[index] = left
    return rf.set_sparse_dim(primitive("dot", a, b, reduce=dims, use_mask=use_mask), None)


dot = matmul


def moments(
    x: Tensor,
    axis: Dims,
    *,
    use_mask: bool = True,
    correction: float = 0,
    distributed: bool = False,
    compute_dtype: str | None = None,
) -> tuple[Tensor, Tensor]:
    """The mean and the variance.

    Args:
        x: The input.
        axis: The dim or dims to reduce.
        use_mask: Leave the padding out.
        correction: The variance divides by the number of values less this. 1 gives the unbiased estimate.
        distributed: As for `reduce`.
        compute_dtype: That of the results. By default that of `x`, but float32 for 16 bits from version 32.

    Example:
        >>> time = rf.Dim(2, name="time")
        >>> x = rf.convert_to_tensor([1.0, 5.0], dims=[time])
        >>> [moment.raw_tensor.tolist() for moment in rf.moments(x, time)]
        [3.0, 4.0]
    """
    settings, version = current_settings(), rf.behavior_version()
    widens = version >= 32 if settings.rf_moments_float32 is None else settings.rf_moments_float32
    x = rf.cast(x, compute_dtype or ("float32" if widens and x.dtype in ("float16", "bfloat16") else x.dtype))
    if (obeys := settings.rf_moments_use_fixed_masking) is None:
        obeys = masks_padding() or version >= 34
    if distributed and has_other_replicas():
        count = rf.cast(rf.num_elements_of_shape(axis, use_mask=use_mask, distributed=True), x.dtype)
        mean = reduce_sum(x, axis=axis, use_mask=use_mask, distributed=True) / count
        centred = x - rf.stop_gradient(mean)
        squares = rf.square(centred.copy_masked(0) if use_mask else centred)  # Padding must not reach the gradient.
        variance = reduce_sum(squares, axis=axis, use_mask=use_mask, distributed=True) / count
    else:
        mean = reduce_mean(x, axis=axis, use_mask=use_mask or not (obeys or distributed))
        variance = reduce_mean(rf.squared_difference(x, rf.stop_gradient(mean)), axis=axis, use_mask=use_mask)
    if correction:
        count = rf.num_elements_of_shape(axis, use_mask=use_mask, distributed=distributed)
        variance *= count / (count - correction)
    return mean, variance


def normalize(a: Tensor, *, axis: Dims, epsilon: float = 1e-6) -> Tensor:
    """`a` with mean 0 and variance 1 over the dim or dims `axis`. `epsilon` is added to the variance.

    Example:
        >>> features = rf.Dim(2, name="features")
        >>> x = rf.convert_to_tensor([1.0, 5.0], dims=[features])
        >>> print(rf.normalize(x, axis=features).raw_tensor.round(2))
        [-1.  1.]
    """
    mean, variance = moments(a, axis)
    return (a - mean) * rf.rsqrt(variance + epsilon)


def top_k(
    source: Tensor, *, axis: Dims, k: int | Tensor | None = None, k_dim: Dim | None = None, sorted: bool = True
) -> tuple[Tensor, Any, Dim]:
    """The `k` greatest values, in descending order.

    Args:
        source: The input.
        axis: The dim to choose from, or a list of dims.
        k: How many to take. A tensor gives each sequence its own number.
        k_dim: The dim of the result, whose size can stand in for `k`.
        sorted: Has no effect: the values are always sorted.

    Returns:
        The values, their indices (for a list of dims, a list), and `k_dim`.

    Example:
        >>> classes = rf.Dim(3, name="classes")
        >>> x = rf.convert_to_tensor([3.0, 9.0, 5.0], dims=[classes])
        >>> values, indices, _ = rf.top_k(x, axis=classes, k=2)
        >>> values.raw_tensor.tolist(), indices.raw_tensor.tolist()
        ([9.0, 5.0], [1, 2])
    """
    if k is None and k_dim is None:
        raise UserError("top_k needs 'k' or 'k_dim'.")
    k_dim = k_dim or Dim(k, name="top-k")
    if isinstance(k, Tensor):
        lengths.define(k_dim, k)
    dims = [source.find_dim(dim) for dim in as_dims(axis)]
    flat, flat_dim = flattened(source.copy_masked(lowest(source.dtype), dims=dims), dims)
    values, position = primitive_with_parts("top_k", ["indices"], flat, axis=flat_dim, k_dim=k_dim)
    values.sparse_dim = source.sparse_dim
    indices: list[Tensor] = []
    for dim in dims[:0:-1]:
        width = dim.get_dim_value_tensor()
        indices.insert(0, rf.set_sparse_dim(position % width, dim))
        position //= width
    indices.insert(0, rf.set_sparse_dim(position, dims[0]))
    return values, indices if isinstance(axis, Sequence) else indices[0], k_dim


def sort(source: Tensor, *, axis: Dim, descending: bool = False, stable: bool = True) -> tuple[Tensor, Tensor, Dim]:
    """Sort `source` along `axis`, in rising order unless `descending`.

    Equal values keep their order, whatever `stable` says.

    Returns:
        The sorted values, the position that each came from, and their dim.

    Example:
        >>> time = rf.Dim(3, name="time")
        >>> x = rf.convert_to_tensor([3.0, 9.0, 5.0], dims=[time])
        >>> values, positions, _ = rf.sort(x, axis=time)
        >>> values.raw_tensor.tolist(), positions.raw_tensor.tolist()
        ([3.0, 5.0, 9.0], [0, 2, 1])
    """
    out_dim = axis.copy(same_as_self=False, description=f"{axis.name}:sorted")
    values, indices, _ = top_k(source if descending else -source, axis=axis, k_dim=out_dim)
    return values if descending else -values, indices, out_dim


def search_sorted(
    sorted_seq: Tensor, values: Tensor, *, axis: Dim, side: str = "left", out_dtype: str = "int32"
) -> Tensor:
    """The position at which each value would go into a sorted sequence.

    Args:
        sorted_seq: Values in rising order.
        values: The values to place.
        axis: The dim of `sorted_seq`.
        side: "left" places a value before equal ones, and "right" after them.
        out_dtype: The dtype of the positions.

    Example:
        >>> bins = rf.Dim(3, name="bins")
        >>> limits = rf.convert_to_tensor([10, 20, 30], dims=[bins])
        >>> rf.search_sorted(limits, rf.convert_to_tensor([5, 25]), axis=bins).raw_tensor.tolist()
        [0, 2]
    """
    if side not in ("left", "right"):
        raise unknown("side", side, ["left", "right"])
    sorted_seq, own = rf.replace_dim(sorted_seq, in_dim=axis)
    before = rf.compare_bc(sorted_seq, "<" if side == "left" else "<=", values)
    return rf.set_sparse_dim(reduce_sum(rf.cast(before, out_dtype), axis=own), axis)


def top_k_mask(values: Tensor, *, axis: Dim, k: int | Tensor) -> Tensor:
    """True for the `k` greatest of `values` along `axis`, as top-k sampling needs it.

    Example:
        >>> classes = rf.Dim(3, name="classes")
        >>> x = rf.convert_to_tensor([3.0, 9.0, 5.0], dims=[classes])
        >>> rf.top_k_mask(x, axis=classes, k=2).raw_tensor.tolist()
        [False, True, True]
    """
    _, indices, k_dim = top_k(values, axis=axis, k=k)
    return rf.scatter_count(indices=indices, indices_dim=k_dim) > 0


def top_p_mask(
    probs: Tensor, *, axis: Dim, p: Tensor | float, one_more: bool = True, min_tokens_to_keep: int = 1
) -> Tensor:
    """True for the likeliest entries whose sum stays within `p`, as nucleus sampling needs it.

    Args:
        probs: The probabilities.
        axis: The dim of the classes.
        p: The limit of their sum.
        one_more: Also keep the entry that crosses the limit.
        min_tokens_to_keep: The least number of entries to keep. 1 has an effect only through `one_more`.

    Example:
        >>> classes = rf.Dim(3, name="classes")
        >>> probs = rf.convert_to_tensor([0.1, 0.6, 0.3], dims=[classes])
        >>> rf.top_p_mask(probs, axis=classes, p=0.8).raw_tensor.tolist()
        [False, True, True]
    """
    ranked, indices, rank_dim = sort(probs, axis=axis, descending=True)
    count = reduce_sum(cumsum(ranked, spatial_dim=rank_dim) <= p, axis=rank_dim) + int(one_more)
    ranks = rf.scatter(rf.range_over_dim(rank_dim), indices=indices, indices_dim=rank_dim, use_mask=True)
    return ranks < rf.maximum(count, min_tokens_to_keep if min_tokens_to_keep > int(one_more) else 0)
