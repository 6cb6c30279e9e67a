"""Durations: how many frames of an alignment each label takes."""

from __future__ import annotations

import returnn_tf.frontend as rf
from returnn_tf.base import UserError
from returnn_tf.frontend.tensor import Tensor
from returnn_tf.tensor import Dim

__all__ = ["ctc_durations_from_path", "ctc_no_label_loop_blank_durations_from_path", "limit_repeats"]


def ctc_durations_from_path(
    *,
    path: Tensor,
    path_spatial_dim: Dim,
    blank_index: int,
    targets_spatial_dim: Dim | None = None,
    out_spatial_dim: Dim | None = None,
    check_dims: bool = True,
    stop_on_failed_check: bool = True,
) -> tuple[Tensor, Dim]:
    """The frames that a CTC path spends in each state: blanks, the first label, blanks, the second, and so on.

    Args:
        path: The class of each frame, as from `ctc_best_path`.
        path_spatial_dim: The dim of the frames.
        blank_index: The class of the blank.
        targets_spatial_dim: The dim of the N labels that the path gives, if there is one.
        out_spatial_dim: The dim of the 2 N + 1 states, if there is one.
        check_dims: Fail if those dims do not have the lengths that the path implies.
        stop_on_failed_check: Only true is implemented.

    Returns:
        The durations and their dim.

    Example:
        >>> time = rf.Dim(5, name="time")
        >>> path = rf.convert_to_tensor([0, 7, 7, 8, 0], dims=[time])
        >>> durations, _ = rf.ctc_durations_from_path(path=path, path_spatial_dim=time, blank_index=0)
        >>> durations.raw_tensor.tolist()
        [1, 2, 0, 1, 1]
    """
    is_label = path != blank_index
    begins = is_label & (path != rf.shift_right(path, axis=path_spatial_dim, pad_value=blank_index))
    given = targets_spatial_dim, out_spatial_dim
    out_dim = _dim_of_states(begins, path_spatial_dim, 2, *given, check_dims, stop_on_failed_check)
    state = 2 * rf.cumsum(begins, spatial_dim=path_spatial_dim) - is_label
    return rf.scatter_count(indices=state, indices_dim=path_spatial_dim, out_dim=out_dim), out_dim


def ctc_no_label_loop_blank_durations_from_path(
    *,
    path: Tensor,
    path_spatial_dim: Dim,
    blank_index: int,
    targets_spatial_dim: Dim | None = None,
    out_spatial_dim: Dim | None = None,
    check_dims: bool = True,
    stop_on_failed_check: bool = True,
) -> tuple[Tensor, Dim]:
    """For a path in which each label takes one frame: the blanks before each of its N labels, and after the last.

    The arguments are those of `ctc_durations_from_path`, but `out_spatial_dim` has the length N + 1.

    Example:
        >>> time = rf.Dim(5, name="time")
        >>> path = rf.convert_to_tensor([0, 0, 7, 7, 0], dims=[time])
        >>> blanks, _ = rf.ctc_no_label_loop_blank_durations_from_path(path=path, path_spatial_dim=time, blank_index=0)
        >>> blanks.raw_tensor.tolist()
        [2, 0, 1]
    """
    is_label, given = path != blank_index, (targets_spatial_dim, out_spatial_dim)
    out_dim = _dim_of_states(is_label, path_spatial_dim, 1, *given, check_dims, stop_on_failed_check)
    gap = rf.where(is_label, -1, rf.cumsum(is_label, spatial_dim=path_spatial_dim))
    return rf.scatter_count(indices=gap, indices_dim=path_spatial_dim, out_dim=out_dim), out_dim


def _dim_of_states(
    begins: Tensor, time: Dim, per_label: int, labels_dim: Dim | None, out_dim: Dim | None, checks: bool, stops: bool
) -> Dim:
    """The dim of `per_label * N + 1` states, where N labels begin along `time`."""
    if checks and not stops:
        raise UserError("stop_on_failed_check=False is not implemented.", "Pass check_dims=False.")
    num_labels = rf.reduce_sum(begins, axis=time)
    for dim, expected in (labels_dim, num_labels), (out_dim, per_label * num_labels + 1):
        if checks and dim is not None:
            rf.assert_(dim.get_size_tensor() == expected, f"the lengths of {dim} do not fit the labels of the path.")
    return out_dim or (labels_dim or Dim(num_labels, name="labels")) * per_label + 1


def limit_repeats(repeats: Tensor, *, in_spatial_dim: Dim, max_len_factor: float) -> Tensor:
    """Shorten durations in proportion, so that their sum is at most `max_len_factor` times their number.

    `repeats` has the durations along `in_spatial_dim`. A duration above 0 stays at least 1.

    Example:
        >>> time = rf.Dim(3, name="time")
        >>> repeats = rf.convert_to_tensor([1, 0, 9], dims=[time])
        >>> rf.limit_repeats(repeats, in_spatial_dim=time, max_len_factor=2).raw_tensor.tolist()
        [1, 0, 5]
    """
    if max_len_factor < 1:
        raise UserError(f"'max_len_factor' is at least 1, not {max_len_factor}.")
    repeats = rf.cast(repeats, "int32").copy_masked(0, dims=[in_spatial_dim])
    least = rf.minimum(repeats, 1)
    room = in_spatial_dim.get_size_tensor() * float(max_len_factor) - rf.reduce_sum(least, axis=in_spatial_dim)
    share = rf.minimum(room / rf.maximum(rf.reduce_sum(repeats - least, axis=in_spatial_dim), 1), 1.0)
    return least + rf.cast((repeats - least) * share, "int32")
