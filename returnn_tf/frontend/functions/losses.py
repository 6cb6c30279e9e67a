"""Losses, label smoothing, CTC and edit distance."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import returnn_tf.frontend as rf
from returnn_tf.base.errors import UserError, unknown
from returnn_tf.frontend.backend import primitive
from returnn_tf.frontend.functions.dims import cropped
from returnn_tf.frontend.functions.shapes import having
from returnn_tf.frontend.tensor import Tensor
from returnn_tf.tensor import Dim

__all__ = [
    "cross_entropy",
    "ctc_best_path",
    "ctc_greedy_decode",
    "ctc_loss",
    "edit_distance",
    "have_edit_distance",
    "label_smoothed_log_prob_gradient",
    "label_smoothing",
    "rnnt_loss",
    "smooth_one_hot",
]


def cross_entropy(*, estimated: Tensor, target: Tensor, axis: Dim, estimated_type: str) -> Tensor:
    """The cross-entropy of each frame, in nats.

    Args:
        estimated: The model's distribution over the classes.
        target: Labels, or probabilities over the classes.
        axis: The dim of the classes.
        estimated_type: What `estimated` holds: "logits", "probs" or "log-probs".

    Example:
        >>> classes = rf.Dim(3, name="classes")
        >>> probs = rf.convert_to_tensor([0.5, 0.25, 0.25], dims=[classes])
        >>> label = rf.convert_to_tensor(0, sparse_dim=classes)
        >>> loss = rf.cross_entropy(estimated=probs, target=label, axis=classes, estimated_type="probs")
        >>> print(loss.raw_tensor.round(2))
        0.69
    """
    logarithms = {"logits": functools.partial(rf.log_softmax, axis=axis), "probs": rf.log, "log-probs": rf.identity}
    if estimated_type not in logarithms:
        raise unknown("estimated_type", estimated_type, logarithms)
    classes = {axis} if target.sparse_dim else set()
    if not (target.dims_set | classes <= estimated.dims_set or estimated.dims_set <= target.dims_set | classes):
        raise UserError(f"the estimate {estimated} and the target {target} differ in their axes.")
    if estimated_type == "logits" and target.sparse_dim and _has_one_label_for_each_frame(estimated, target, axis):
        return primitive("sparse_softmax_cross_entropy_with_logits", logits=estimated, targets=target, axis=axis)
    log_probs = logarithms[estimated_type](estimated)  # type: ignore[operator]
    if target.sparse_dim:
        return -rf.gather(log_probs, indices=target.copy_masked(0), axis=axis)
    return -rf.reduce_sum(target * log_probs, axis=axis)


def _has_one_label_for_each_frame(logits: Tensor, target: Tensor, axis: Dim) -> bool:
    fits = axis in logits.dims and target.dims_set == logits.dims_set - {axis} and "int" in target.dtype
    has_classes = axis.size is not None and target.feature_dim_or_sparse_dim.size == axis.size
    return fits and has_classes and rf.is_float_dtype(logits.dtype)


def smooth_one_hot(source: Tensor, *, label_prob: Tensor | float) -> Tensor:
    """The labels `source` as distributions: `label_prob` for the label, and the rest shared evenly by the others.

    Example:
        >>> label = rf.convert_to_tensor(0, sparse_dim=rf.Dim(3, name="classes"))
        >>> print(rf.smooth_one_hot(label, label_prob=0.8).raw_tensor.round(2))
        [0.8 0.1 0.1]
    """
    others = source.feature_dim_or_sparse_dim.dimension - 1
    return rf.sparse_to_dense(source, label_value=label_prob, other_value=(1.0 - label_prob) / others)


def label_smoothing(prob: Tensor, smoothing: Tensor | float, *, axis: Dim | None = None) -> Tensor:
    """Targets in which a share of each class's probability is moved evenly to the other classes.

    Args:
        prob: Labels, or probabilities.
        smoothing: The share to move.
        axis: The dim of the classes of probabilities; by default the feature dim.

    Example:
        >>> label = rf.convert_to_tensor(0, sparse_dim=rf.Dim(3, name="classes"))
        >>> print(rf.label_smoothing(label, 0.2).raw_tensor.round(2))
        [0.8 0.1 0.1]
    """
    if prob.sparse_dim:
        return smooth_one_hot(prob, label_prob=1.0 - smoothing)
    return rf.lerp(prob, (1.0 - prob) / ((axis or prob.feature_dim).dimension - 1), smoothing)


def label_smoothed_log_prob_gradient(
    log_prob: Tensor, smoothing: Tensor | float, *, axis: Dim | None = None, exclude_labels: Sequence[int] | None = None
) -> Tensor:
    """The values of `log_prob`, on which any loss gets the gradient that smoothed targets would give.

    This is label smoothing for losses without a target for each frame, such as CTC.

    Args:
        log_prob: Log probabilities.
        smoothing: The share of the probability to move to the other classes.
        axis: The dim of the classes; by default the feature dim.
        exclude_labels: Classes that take no part in the smoothing, such as the blank.

    Example:
        >>> log_probs = rf.convert_to_tensor([-0.5, -1.5, -2.0])
        >>> rf.label_smoothed_log_prob_gradient(log_probs, 0.1, exclude_labels=[0]).raw_tensor.tolist()
        [-0.5, -1.5, -2.0]
    """
    classes, excluded = axis or log_prob.feature_dim, set(exclude_labels or ())
    count = classes.dimension - len(excluded)
    included = rf.convert_to_tensor(
        [float(label not in excluded) for label in range(classes.dimension)], dims=[classes]
    )
    share = included * smoothing / (count - 1)
    return rf.scaled_gradient_ext(log_prob, scale=1 - count * share, shift=-share, scale_shift_by_sum_over_axis=classes)


def _ctc(kind: str, logits: Tensor, targets: Tensor, time: Dim, label_time: Dim, blank: int, **options: Any) -> Tensor:
    rest = [dim for dim in logits.remaining_dims(time) if dim not in targets.dims]
    classes = logits.feature_dim if logits.feature_dim in rest else rest[-1] if rest else None
    if classes is None or not -classes.dimension <= blank < classes.dimension:
        raise UserError(f"the blank index {blank} is no class of the logits {logits}.")
    logits = having(logits, targets.remaining_dims(label_time))
    return primitive(
        kind,
        logits=logits,
        targets=rf.cast(having(targets, logits.remaining_dims([time, classes])), "int32"),
        input_spatial_dim=time,
        targets_spatial_dim=label_time,
        class_dim=classes,
        blank_index=blank % classes.dimension,
        **options,
    )


def ctc_loss(
    *,
    logits: Tensor,
    logits_normalized: bool = False,
    targets: Tensor,
    input_spatial_dim: Dim,
    targets_spatial_dim: Dim,
    blank_index: int,
    max_approx: bool = False,
    use_native_op: bool | None = None,
    label_loop: bool = True,
) -> Tensor:
    """The CTC loss (Graves et al., 2006): minus the log probability of each target. It is 0 if there is no path.

    Args:
        logits: The scores of the classes, blank included, in each frame.
        logits_normalized: Whether `logits` are log probabilities already.
        targets: The labels, without blanks.
        input_spatial_dim: The dim of the frames.
        targets_spatial_dim: The dim of the labels.
        blank_index: The class of the blank. Negative numbers count from the end.
        max_approx: Take the best path alone, not the sum over all paths.
        use_native_op: If false, compute it with the fallback of stock ops.
        label_loop: Whether a label may last several frames. If false, each takes one.

    Example:
        >>> time, classes = rf.Dim(2, name="time"), rf.Dim(2, name="classes")
        >>> label_time = rf.Dim(1, name="label_time")
        >>> targets = rf.convert_to_tensor([1], dims=[label_time])
        >>> dims = {"input_spatial_dim": time, "targets_spatial_dim": label_time}
        >>> loss = rf.ctc_loss(logits=rf.zeros([time, classes]), targets=targets, blank_index=0, **dims)
        >>> print(rf.exp(-loss).raw_tensor.round(2))
        0.75
    """
    arguments = logits, targets, input_spatial_dim, targets_spatial_dim, blank_index
    options: dict[str, Any] = {"max_approx": max_approx, "use_native": use_native_op is not False}
    return _ctc("ctc_loss", *arguments, logits_normalized=logits_normalized, label_loop=label_loop, **options)


def ctc_best_path(
    *,
    logits: Tensor,
    logits_normalized: bool = False,
    targets: Tensor,
    input_spatial_dim: Dim,
    targets_spatial_dim: Dim,
    blank_index: int,
    label_loop: bool = True,
) -> Tensor:
    """Forced alignment: the class of each frame on the likeliest CTC path that gives the target.

    The arguments are those of `ctc_loss`.

    Example:
        >>> time, classes = rf.Dim(3, name="time"), rf.Dim(2, name="classes")
        >>> logits = rf.convert_to_tensor([[1.0, 0.0], [0.0, 1.0], [1.0, 0.0]], dims=[time, classes])
        >>> label_time = rf.Dim(1, name="label_time")
        >>> targets = rf.convert_to_tensor([1], dims=[label_time])
        >>> dims = {"input_spatial_dim": time, "targets_spatial_dim": label_time}
        >>> rf.ctc_best_path(logits=logits, targets=targets, blank_index=0, **dims).raw_tensor.tolist()
        [0, 1, 0]
    """
    arguments = logits, targets, input_spatial_dim, targets_spatial_dim, blank_index
    path = _ctc("ctc_best_path", *arguments, logits_normalized=logits_normalized, label_loop=label_loop)
    return rf.set_sparse_dim(path, next(dim for dim in logits.dims if dim not in path.dims))


def ctc_greedy_decode(
    logits: Tensor,
    *,
    in_spatial_dim: Dim,
    blank_index: int,
    out_spatial_dim: Dim | None = None,
    target_dim: Dim | None = None,
    wb_target_dim: Dim | None = None,
) -> tuple[Tensor, Dim]:
    """Greedy CTC decoding: the best class of each frame, without repeats and blanks.

    Args:
        logits: The scores of the classes in each frame.
        in_spatial_dim: The dim of the frames.
        blank_index: The class of the blank. Negative numbers count from the end.
        out_spatial_dim: A dim without lengths, to take those of the result; by default a new one.
        target_dim: The `sparse_dim` of the result; by default `wb_target_dim`. The labels keep their numbers.
        wb_target_dim: The dim of the classes with the blank; by default the feature dim.

    Returns:
        The labels and their dim.

    Example:
        >>> time = rf.Dim(5, name="time")
        >>> path = rf.convert_to_tensor([1, 1, 0, 1, 2], dims=[time], sparse_dim=rf.Dim(3, name="classes"))
        >>> labels, _ = rf.ctc_greedy_decode(rf.one_hot(path), in_spatial_dim=time, blank_index=0)
        >>> labels.raw_tensor.tolist()
        [1, 1, 2]
    """
    classes = wb_target_dim or logits.feature_dim
    path, blank = rf.reduce_argmax(logits, axis=classes), blank_index % classes.dimension
    is_new = (path != blank) & (path != rf.shift_right(path, axis=in_spatial_dim, pad_value=blank))
    labels, dim = rf.masked_select(path, mask=is_new, dims=[in_spatial_dim], out_dim=out_spatial_dim)
    return rf.set_sparse_dim(labels, target_dim or classes), dim


def rnnt_loss(
    *,
    logits: Tensor,
    logits_normalized: bool = False,
    targets: Tensor,
    input_spatial_dim: Dim,
    targets_spatial_dim: Dim,
    label_position_dim: Dim | None = None,
    blank_index: int,
    monotonic: bool = False,
) -> Tensor:
    """The transducer loss (Graves, 2012): minus the log probability of each target. It is 0 if there is no path.

    Args:
        logits: The joint network's scores for each frame, number of labels so far, and class.
        logits_normalized: They are log probabilities already.
        targets: The labels, without blanks.
        input_spatial_dim: The dim of the frames.
        targets_spatial_dim: The dim of the labels.
        label_position_dim: The dim of `logits` that counts the labels so far, and is one longer than the targets. By
            default `1 + targets_spatial_dim`, as `rf.pad` gives it, or `targets_spatial_dim + 1`.
        blank_index: The class of the blank.
        monotonic: Each frame emits exactly one label or blank, as in RNA.

    Example:
        >>> time, labels, classes = rf.Dim(2, name="time"), rf.Dim(1, name="labels"), rf.Dim(2, name="classes")
        >>> loss = rf.rnnt_loss(
        ...     logits=rf.zeros([time, 1 + labels, classes]),
        ...     targets=rf.convert_to_tensor([1], dims=[labels]),
        ...     input_spatial_dim=time,
        ...     targets_spatial_dim=labels,
        ...     blank_index=0,
        ... )
        >>> round(rf.exp(-loss).item(), 3)  # two paths of three steps
        0.25
    """
    positions = targets_spatial_dim + 1
    candidates = [label_position_dim] if label_position_dim else [1 + targets_spatial_dim, positions]
    given = next((dim for dim in candidates if dim in logits.dims), None)
    if given is None:
        raise UserError(f"the logits {logits} have no dim {candidates[0]}.", "Name theirs as 'label_position_dim'.")
    rest = [dim for dim in logits.remaining_dims([input_spatial_dim, given]) if dim not in targets.dims]
    classes = logits.feature_dim if logits.feature_dim in rest else rest[-1] if rest else None
    if classes is None or not -classes.dimension <= blank_index < classes.dimension:
        raise UserError(f"the blank index {blank_index} is no class of the logits {logits}.")
    if given is not positions:
        is_long_enough = rf.compare_bc(given.get_size_tensor(), ">", targets_spatial_dim.get_size_tensor())
        rf.assert_(is_long_enough, f"the dim {given} must be one longer than the targets.")
        is_as_wide = given.formula is not None and set(given.formula.operands) == {1, targets_spatial_dim}
        logits, positions = (logits, given) if is_as_wide else (cropped(logits, given, 0, positions), positions)
    logits = having(logits, targets.remaining_dims(targets_spatial_dim))
    return primitive(
        "rnnt_loss",
        logits=logits,
        targets=rf.cast(having(targets, logits.remaining_dims([input_spatial_dim, positions, classes])), "int32"),
        input_spatial_dim=input_spatial_dim,
        targets_spatial_dim=targets_spatial_dim,
        class_dim=classes,
        blank_index=blank_index % classes.dimension,
        logits_normalized=logits_normalized,
        monotonic=monotonic,
    )


def edit_distance(a: Tensor, a_spatial_dim: Dim, b: Tensor, b_spatial_dim: Dim, *, dtype: str = "int32") -> Tensor:
    """The Levenshtein distance of each pair of label sequences.

    Args:
        a: The first labels.
        a_spatial_dim: Their dim.
        b: The second labels.
        b_spatial_dim: Their dim.
        dtype: The dtype of the result.

    Example:
        >>> a, b = rf.convert_to_tensor([1, 2, 3]), rf.convert_to_tensor([1, 4])
        >>> rf.edit_distance(a, a.dims[0], b, b.dims[0]).raw_tensor.tolist()
        2
    """
    rows = [*a.remaining_dims(a_spatial_dim), *b.remaining_dims(b_spatial_dim)]
    a, b = (rf.cast(having(x, rows), "int32") for x in (a, b))
    return rf.cast(
        primitive("edit_distance", a=a, b=b, a_spatial_dim=a_spatial_dim, b_spatial_dim=b_spatial_dim), dtype
    )


def have_edit_distance(*, device: str | None = None) -> bool:
    """Whether `edit_distance` works on `device`. It always does: without the native op, a fallback computes it.

    Example:
        >>> rf.have_edit_distance()
        True
    """
    return True
