"""Gather, scatter, and selection by a mask."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import returnn_tf.frontend as rf
from returnn_tf.base.errors import UserError, unknown
from returnn_tf.frontend import lengths
from returnn_tf.frontend.backend import primitive
from returnn_tf.frontend.functions.dims import cropped, with_padding_computed
from returnn_tf.frontend.functions.reduction import lowest
from returnn_tf.frontend.functions.shapes import filled_outside, flattened, having, reshaped
from returnn_tf.frontend.settings import current_settings, masks_padding, should_mask
from returnn_tf.frontend.tensor import Dims, Tensor, as_dims
from returnn_tf.tensor import Dim

__all__ = [
    "gather",
    "masked_scatter",
    "masked_select",
    "one_hot",
    "pack_padded",
    "pad_packed",
    "repeat",
    "scatter",
    "scatter_argmax",
    "scatter_count",
    "scatter_logmeanexp",
    "scatter_logsumexp",
    "scatter_mean",
    "sparse_to_dense",
]


_SCATTER_MODES = ("sum", "max", "min", "mean", "logsumexp", "logmeanexp", "argmax")


def gather(source: Tensor, *, indices: Tensor | int, axis: Dim | None = None, clip_to_valid: bool = False) -> Tensor:
    """Pick the entries of `source` at `indices`. The result has the dims of `indices` in place of `axis`.

    Args:
        source: The values.
        indices: An int or an integer tensor. Dims that it shares with `source`, such as the batch, are matched up.
        axis: The dim to index; by default the `sparse_dim` of `indices`.
        clip_to_valid: Move an index outside of a sequence to its first or last frame.

    Example:
        >>> time = rf.Dim(3, name="time")
        >>> x = rf.convert_to_tensor([10, 20, 30], dims=[time])
        >>> rf.gather(x, indices=rf.convert_to_tensor([2, 0]), axis=time).raw_tensor.tolist()
        [30, 10]
    """
    position = rf.convert_to_tensor(indices)
    axis = axis or position.sparse_dim
    if axis is None or "int" not in position.dtype:
        raise UserError(f"gather needs integer indices and an 'axis', but got {position} and {axis}.")
    axis = source.find_dim(axis)
    # Going by lengths that depend on further dims would add those to the result.
    has_lengths = axis.need_masking() and axis.get_size_tensor().dims_set <= source.dims_set | position.dims_set
    if clip_to_valid:
        size = axis.get_size_tensor() if has_lengths else axis.get_dim_value_tensor()
        position = rf.maximum(rf.combine_bc(position, "minimum", size - 1), 0)
    position = rf.cast(position, "int32")
    # Code for RETURNN's newer back ends reads beyond a sequence on purpose, as a search does that has put blanks there.
    if clip_to_valid or not (has_lengths and masks_padding() and current_settings().has_net_dict_rules):
        source = source if clip_to_valid and has_lengths else with_padding_computed(source, [axis])
        return primitive("gather", source, position=position, axis=axis)
    in_batch = rf.minimum(position, rf.maximum(axis.get_dim_value_tensor() - 1, 0))
    frames = primitive("gather", source, position=in_batch, axis=axis)
    return filled_outside(frames, rf.compare_bc(position, "<", axis.get_size_tensor()), 0)


def scatter(
    source: Tensor,
    *,
    indices: Tensor,
    indices_dim: Dims,
    mode: str = "sum",
    fill_value: float | None = None,
    out_dim: Dim | None = None,
    use_mask: bool | None = None,
) -> Tensor:
    """Send each frame to the place that its index names, and reduce those that meet there.

    With `mask_padding = False`, padded frames count before behaviour version 23, and as `fill_value` at their indices
    before version 25.

    Args:
        source: The values.
        indices: The place of each frame.
        indices_dim: The dim or dims of the frames. The result has `out_dim` in their place.
        mode: "sum", "max", "min", "mean", "logsumexp", "logmeanexp" or "argmax".
        fill_value: For the places that get no frame. By default 0 for "sum" and "mean", -1 for "argmax", the highest
            value for "min", and the lowest for the others.
        out_dim: The dim of the places; by default the `sparse_dim` of `indices`.
        use_mask: Leave padded frames out; by default as `use_mask_default` says.

    Example:
        >>> time = rf.Dim(3, name="time")
        >>> x = rf.convert_to_tensor([1, 2, 4], dims=[time])
        >>> indices = rf.convert_to_tensor([0, 2, 0], dims=[time], sparse_dim=rf.Dim(3, name="places"))
        >>> rf.scatter(x, indices=indices, indices_dim=time).raw_tensor.tolist()
        [5, 0, 2]
    """
    out_dim, dims = out_dim or indices.sparse_dim, as_dims(indices_dim)
    if mode not in _SCATTER_MODES:
        raise unknown("mode", mode, _SCATTER_MODES)
    if out_dim is None:
        raise UserError(f"scatter needs an 'out_dim', because the indices {indices} have no sparse_dim.")
    if source.dtype == "bool":
        as_ints = rf.cast(source, "int32")
        options = {"mode": mode, "fill_value": int(fill_value or 0), "out_dim": out_dim, "use_mask": use_mask}
        return scatter(as_ints, indices=indices, indices_dim=dims, **options) > 0  # type: ignore[arg-type]
    source, indices = having(source, [*dims, *indices.dims]), rf.cast(having(indices, dims), "int32")
    if should_mask(use_mask, "scatter"):
        if (is_fixed := current_settings().rf_scatter_use_fixed_masking) is None:
            is_fixed = rf.behavior_version() >= 25 or masks_padding()
        if is_fixed or not fill_value or mode not in ("sum", "max", "min"):
            indices = indices.copy_masked(-1, dims=dims)
        else:
            source = source.copy_masked(fill_value, dims=dims)
    else:
        source = with_padding_computed(source, dims)
    indices, flat_dim = flattened(having(indices, dims), dims)
    source = source if len(dims) == 1 else reshaped(source, dims, [flat_dim])
    result = _scattered(having(source, indices.dims), indices, flat_dim, out_dim, mode)
    if fill_value is None:
        limits = {"max": lowest(source.dtype), "argmax": -1}
        limits |= {"min": -limits["max"] - 1, "logsumexp": -float("inf"), "logmeanexp": -float("inf")}
        fill_value = limits.get(mode, 0)
    if mode == "sum" and not fill_value:
        return result
    return rf.where(_scattered(rf.ones_like(indices), indices, flat_dim, out_dim, "sum") > 0, result, fill_value)


def _scattered(x: Tensor, indices: Tensor, axis: Dim, out_dim: Dim, mode: str) -> Tensor:
    """Negative indices are left out. Places without any index hold anything, or 0 for "sum"."""

    def by(mode: str, values: Tensor) -> Tensor:
        return primitive("scatter_nd", values, position=indices, position_axis=axis, out_spatial_dim=out_dim, mode=mode)

    if mode in ("sum", "max", "min"):
        return by(mode, x)
    count = rf.maximum(by("sum", rf.ones(indices.dims, dtype="int32")), 1)
    if mode == "mean":
        return by("sum", x) / count
    top = rf.stop_gradient(by("max", x))
    below = x - gather(top, indices=rf.maximum(indices, 0), axis=out_dim)
    if mode == "argmax":
        return rf.set_sparse_dim(by("max", rf.where(below == 0, rf.range_over_dim(axis), -1)), axis)
    total = rf.maximum(by("sum", rf.exp(rf.where(indices >= 0, below, 0.0))), 1e-30)
    return top + rf.log(total / count if mode == "logmeanexp" else total)


def scatter_count(
    *, indices: Tensor, indices_dim: Dims, out_dim: Dim | None = None, fill_value: int | None = None
) -> Tensor:
    """How often each index occurs: a histogram. The arguments are those of `scatter`.

    Example:
        >>> time = rf.Dim(3, name="time")
        >>> labels = rf.convert_to_tensor([0, 2, 0], dims=[time], sparse_dim=rf.Dim(3, name="classes"))
        >>> rf.scatter_count(indices=labels, indices_dim=time).raw_tensor.tolist()
        [2, 0, 1]
    """
    ones = rf.ones(indices.dims, dtype="int32")
    return scatter(
        ones, indices=indices, indices_dim=indices_dim, out_dim=out_dim, fill_value=fill_value, use_mask=True
    )


def scatter_mean(source: Tensor, **options: Any) -> Tensor:
    """The mean of the frames of `source` that have the same index. The `options` are those of `scatter`.

    Example:
        >>> time = rf.Dim(3, name="time")
        >>> x = rf.convert_to_tensor([1.0, 2.0, 4.0], dims=[time])
        >>> indices = rf.convert_to_tensor([0, 1, 0], dims=[time], sparse_dim=rf.Dim(2, name="places"))
        >>> rf.scatter_mean(x, indices=indices, indices_dim=time).raw_tensor.tolist()
        [2.5, 2.0]
    """
    return scatter(source, mode="mean", **options)


def scatter_logsumexp(source: Tensor, **options: Any) -> Tensor:
    """`log(sum(exp(source)))` over the frames that have the same index. The `options` are those of `scatter`.

    Example:
        >>> time = rf.Dim(3, name="time")
        >>> indices = rf.convert_to_tensor([0, 1, 0], dims=[time], sparse_dim=rf.Dim(2, name="places"))
        >>> print(rf.scatter_logsumexp(rf.ones([time]), indices=indices, indices_dim=time).raw_tensor.round(2))
        [1.69 1.  ]
    """
    return scatter(source, mode="logsumexp", **options)


def scatter_logmeanexp(source: Tensor, **options: Any) -> Tensor:
    """`log(mean(exp(source)))` over the frames that have the same index. The `options` are those of `scatter`.

    Example:
        >>> time = rf.Dim(3, name="time")
        >>> indices = rf.convert_to_tensor([0, 1, 0], dims=[time], sparse_dim=rf.Dim(2, name="places"))
        >>> print(rf.scatter_logmeanexp(rf.ones([time]), indices=indices, indices_dim=time).raw_tensor.round(2))
        [1. 1.]
    """
    return scatter(source, mode="logmeanexp", **options)


def scatter_argmax(source: Tensor, *, invalid_idx: int = -1, **options: Any) -> Tensor:
    """For each index, the position of the greatest of the frames of `source` that have it.

    An index that no frame has gets `invalid_idx`. The `options` are those of `scatter`.

    Example:
        >>> time = rf.Dim(3, name="time")
        >>> x = rf.convert_to_tensor([1.0, 2.0, 4.0], dims=[time])
        >>> indices = rf.convert_to_tensor([0, 2, 0], dims=[time], sparse_dim=rf.Dim(3, name="places"))
        >>> rf.scatter_argmax(x, indices=indices, indices_dim=time).raw_tensor.tolist()
        [2, -1, 1]
    """
    return scatter(source, mode="argmax", fill_value=invalid_idx, **options)


def sparse_to_dense(
    labels: Tensor, *, label_value: Tensor | float, other_value: Tensor | float, axis: Dim | None = None
) -> Tensor:
    """Turn each label into a vector over the classes.

    Args:
        labels: The labels.
        label_value: The entry of the label's own class.
        other_value: The entry of all other classes.
        axis: The dim of the classes; by default the `sparse_dim` of `labels`.

    Example:
        >>> label = rf.convert_to_tensor(1, sparse_dim=rf.Dim(3, name="classes"))
        >>> rf.sparse_to_dense(label, label_value=5, other_value=-1).raw_tensor.tolist()
        [-1, 5, -1]
    """
    axis = axis or labels.sparse_dim
    if axis is None:
        raise UserError(f"{labels} has no sparse_dim.", "Pass the classes as 'axis'.")
    result = rf.where(rf.compare_bc(labels, "==", rf.range_over_dim(axis)), label_value, other_value)
    result.feature_dim = axis
    return result


def one_hot(source: Tensor) -> Tensor:
    """The labels `source` as one-hot float vectors over their `sparse_dim`.

    Example:
        >>> rf.one_hot(rf.convert_to_tensor(1, sparse_dim=rf.Dim(3, name="classes"))).raw_tensor.tolist()
        [0.0, 1.0, 0.0]
    """
    return sparse_to_dense(source, label_value=1.0, other_value=0.0)


def _ranks(mask: Tensor, dims: Sequence[Dim]) -> tuple[Tensor, Tensor, Dim]:
    """Over the flattened `dims`: the mask without padding, and how many entries before each one are true."""
    if mask.dtype != "bool":
        raise UserError(f"the mask is {mask}, not bool.")
    flat, flat_dim = flattened(having(mask, dims).copy_masked(False, dims=dims), dims)
    return flat, rf.cumsum(flat, spatial_dim=flat_dim) - 1, flat_dim


def masked_select(
    tensor: Tensor, *, mask: Tensor, dims: Sequence[Dim], out_dim: Dim | None = None
) -> tuple[Tensor, Dim]:
    """The real frames where `mask` holds, in order, along one new axis.

    Args:
        tensor: The values.
        mask: A bool tensor.
        dims: The dims to select from, which are flattened in this order.
        out_dim: A dim without lengths, to take those of the result; by default a new one.

    Returns:
        The frames and their dim.

    Example:
        >>> time = rf.Dim(3, name="time")
        >>> x = rf.convert_to_tensor([5, 0, 7], dims=[time])
        >>> selected, _ = rf.masked_select(x, mask=x > 0, dims=[time])
        >>> selected.raw_tensor.tolist()
        [5, 7]
    """
    select, out_dim = selecting(mask, as_dims(dims), out_dim)
    return select(tensor), out_dim


def selecting(mask: Tensor, dims: Sequence[Dim], out_dim: Dim | None) -> tuple[Callable[[Tensor], Tensor], Dim]:
    """`masked_select` for any number of tensors: the function that does it, and the dim that it gives."""
    chosen, ranks, flat_dim = _ranks(mask, dims)
    out_dim = lengths.define(out_dim or Dim(None, name="selected"), rf.reduce_sum(chosen, axis=flat_dim))
    origins = _scattered(
        having(rf.range_over_dim(flat_dim), ranks.dims), rf.where(chosen, ranks, -1), flat_dim, out_dim, "sum"
    )

    def select(tensor: Tensor) -> Tensor:
        flat = having(tensor, dims) if len(dims) == 1 else reshaped(having(tensor, dims), dims, [flat_dim])
        return gather(flat, indices=origins, axis=flat_dim)

    return select, out_dim


def masked_scatter(
    source: Tensor, backup: Tensor | None = None, *, mask: Tensor, dims: Sequence[Dim], in_dim: Dim
) -> Tensor:
    """Put frames back at the positions where `mask` holds: the inverse of `masked_select`.

    Args:
        source: The selected frames.
        backup: The values for the other positions; by default zero.
        mask: A bool tensor.
        dims: The dims that the result has in place of `in_dim`.
        in_dim: The dim of the selected frames.

    Example:
        >>> time = rf.Dim(3, name="time")
        >>> x = rf.convert_to_tensor([5, 0, 7], dims=[time])
        >>> selected, dim = rf.masked_select(x, mask=x > 0, dims=[time])
        >>> rf.masked_scatter(selected * 10, mask=x > 0, dims=[time], in_dim=dim).raw_tensor.tolist()
        [50, 0, 70]
    """
    return spreading(mask, as_dims(dims), in_dim)(source, backup)


def spreading(mask: Tensor, dims: Sequence[Dim], in_dim: Dim) -> Callable[[Tensor, Tensor | None], Tensor]:
    """`masked_scatter` for any number of tensors: the function of `source` and `backup` that does it."""
    chosen, ranks, flat_dim = _ranks(mask, dims)
    if len(dims) != 1:
        chosen, ranks = (reshaped(x, [flat_dim], dims) for x in (chosen, ranks))
    room = in_dim + 1  # so that there is a frame to take even if none was selected
    origins = rf.where(chosen, ranks, 0)

    def spread(source: Tensor, backup: Tensor | None) -> Tensor:
        frames = gather(cropped(source, in_dim, 0, room), indices=origins, axis=room)
        return rf.where(chosen, frames, rf.zeros((), dtype=source.dtype) if backup is None else backup)

    return spread


def pack_padded(
    source: Tensor, *, dims: Sequence[Dim], enforce_sorted: bool = False, out_dim: Dim | None = None
) -> tuple[Tensor, Dim]:
    """All real frames along one axis, without the padding.

    Args:
        source: The values.
        dims: The dims to pack, such as batch and time.
        enforce_sorted: Not implemented: true is an error.
        out_dim: A dim without lengths, to take that of the result; by default a new one.

    Returns:
        The frames and their dim.

    Example:
        >>> batch = rf.Dim(2, name="batch")
        >>> time = rf.Dim(rf.convert_to_tensor([3, 1], dims=[batch]), name="time")
        >>> x = rf.convert_to_tensor([[1, 2, 3], [4, 9, 9]], dims=[batch, time])  # 9 is padding
        >>> packed, _ = rf.pack_padded(x, dims=[batch, time])
        >>> packed.raw_tensor.tolist()
        [1, 2, 3, 4]
    """
    if enforce_sorted:
        raise UserError("the option 'enforce_sorted' is not implemented.")
    return masked_select(source, mask=rf.convert_to_tensor(True), dims=dims, out_dim=out_dim)


def pad_packed(source: Tensor, *, in_dim: Dim, dims: Sequence[Dim]) -> Tensor:
    """The inverse of `pack_padded`: the frames of `source` along `in_dim`, spread over `dims` with zeros as padding.

    Example:
        >>> batch = rf.Dim(2, name="batch")
        >>> time = rf.Dim(rf.convert_to_tensor([3, 1], dims=[batch]), name="time")
        >>> x = rf.convert_to_tensor([[1, 2, 3], [4, 9, 9]], dims=[batch, time])  # 9 is padding
        >>> packed, dim = rf.pack_padded(x, dims=[batch, time])
        >>> rf.pad_packed(packed, in_dim=dim, dims=[batch, time]).raw_tensor.tolist()
        [[1, 2, 3], [4, 0, 0]]
    """
    return masked_scatter(source, mask=rf.convert_to_tensor(True), dims=dims, in_dim=in_dim)


def repeat(
    values: Tensor,
    *,
    in_spatial_dim: Dim,
    repeats: Tensor,
    out_spatial_dim: Dim | None = None,
    max_len_factor: float | None = None,
) -> tuple[Tensor, Dim]:
    """Repeat each frame a number of times of its own, as a duration model does.

    Args:
        values: The frames.
        in_spatial_dim: Their dim.
        repeats: How often each frame occurs in the result.
        out_spatial_dim: A dim without lengths, to take those of the result; by default a new one.
        max_len_factor: Shortens the repeats first, by `limit_repeats`.

    Returns:
        The result and its dim.

    Example:
        >>> time = rf.Dim(3, name="time")
        >>> x = rf.convert_to_tensor([5, 6, 7], dims=[time])
        >>> y, _ = rf.repeat(x, in_spatial_dim=time, repeats=rf.convert_to_tensor([2, 0, 1], dims=[time]))
        >>> y.raw_tensor.tolist()
        [5, 5, 7]
    """
    if max_len_factor is not None:
        repeats = rf.limit_repeats(repeats, in_spatial_dim=in_spatial_dim, max_len_factor=max_len_factor)
    repeats = rf.cast(having(repeats, [in_spatial_dim]), "int32").copy_masked(0, dims=[in_spatial_dim])
    out_dim = lengths.define(out_spatial_dim or Dim(None, name="repeated"), rf.reduce_sum(repeats, axis=in_spatial_dim))
    # The frame that a place copies is the number of frames that end at or before it.
    ends, room = rf.cumsum(repeats, spatial_dim=in_spatial_dim), out_dim + 1
    endings = scatter_count(indices=ends, indices_dim=in_spatial_dim, out_dim=room)
    origins = rf.cumsum(cropped(endings, room, 0, out_dim), spatial_dim=out_dim)
    return gather(values, indices=origins, axis=in_spatial_dim, clip_to_valid=True), out_dim
