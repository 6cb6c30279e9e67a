"""CTC decoding."""

from __future__ import annotations

from typing import Any

import returnn_tf.frontend as rf
from returnn_tf.base.errors import UserError
from returnn_tf.decoding import ctc
from returnn_tf.frontend.backend import primitive_with_parts
from returnn_tf.frontend.modules.search import SearchResult
from returnn_tf.frontend.settings import current_settings

__all__ = ["ctc_search"]


def ctc_search(
    logits: rf.Tensor,
    *,
    in_spatial_dim: rf.Dim,
    blank_index: int,
    beam_size: int | None = None,
    beam_threshold: float | None = None,
    label_loop: bool = True,
    input_type: str = "logits",
    class_dim: rf.Dim | None = None,
    target_dim: rf.Dim | None = None,
) -> SearchResult:
    """The best label sequences of a CTC model.

    Args:
        logits: The scores of the classes, blank included, in each frame.
        in_spatial_dim: The dim of the frames.
        blank_index: The class of the blank. Negative numbers count from the end.
        beam_size: The number of hypotheses; by default the config's. 1 is greedy.
        beam_threshold: Drop hypotheses whose score is this far below the best one's.
        label_loop: Whether a label may last several frames.
        input_type: "logits", "log_prob", "prob", or "auto", which tells probabilities by their sum.
        class_dim: The dim of the classes; by default the feature dim.
        target_dim: The `sparse_dim` of the result; by default `class_dim`. The labels keep their numbers.

    Returns:
        The hypotheses. If there are fewer than `beam_size`, the rest are empty, with the score -1e30.

    Example:
        >>> time, classes = rf.Dim(2, name="time"), rf.Dim(2, name="classes")
        >>> logits = rf.convert_to_tensor(np.log(np.float32([[0.4, 0.6], [0.4, 0.6]])), dims=[time, classes])
        >>> found = rf.ctc_search(logits, in_spatial_dim=time, blank_index=1, beam_size=2)
        >>> found.spatial_dim.dyn_size.tolist(), [round(float(p), 2) for p in np.exp(found.scores.raw_tensor)]
        ([1, 0], [0.64, 0.36])
    """
    others = [dim for dim in logits.remaining_dims(in_spatial_dim) if dim.size is not None]
    classes = class_dim or (logits.feature_dim if logits.feature_dim in others else others[-1] if others else None)
    if classes not in others:
        raise UserError(f"the logits {logits} have no dim of classes.", "Name it as 'class_dim'.")
    options: dict[str, Any] = {"beam_size": beam_size, "beam_threshold": beam_threshold, "label_loop": label_loop}
    axes: dict[str, Any] = {"axis": in_spatial_dim, "class_dim": classes, "target_dim": target_dim}
    return search_with_log_probs(logits, blank_index=blank_index, input_type=input_type, **axes, **options)[0]


def search_with_log_probs(
    x: rf.Tensor, *, class_dim: rf.Dim, target_dim: rf.Dim | None = None, beam_size: int | None = None, **options: Any
) -> tuple[SearchResult, rf.Tensor]:
    """The layer `ctc_search` with its `options`: the hypotheses, and the part "log_probs"."""
    size = ctc.checked_beam_size(current_settings().beam_size if beam_size is None else beam_size)
    beam_dim, spatial_dim = rf.Dim(size, name="beam"), rf.Dim(None, name="hypothesis")
    dims = {"class_dim": class_dim, "beam_dim": beam_dim, "out_spatial_dim": spatial_dim}
    parts = "scores", "log_probs"
    labels, scores, log_probs = primitive_with_parts("ctc_search", parts, x, beam_size=size, **dims, **options)
    return SearchResult(rf.set_sparse_dim(labels, target_dim or class_dim), scores, spatial_dim, beam_dim), log_probs
