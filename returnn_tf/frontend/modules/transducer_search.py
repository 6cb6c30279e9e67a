"""Greedy and beam search with a transducer's prediction and joint network."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import tree

import returnn_tf.frontend as rf
from returnn_tf.base.errors import UserError
from returnn_tf.frontend.backend import TransducerProblem, TransducerState, current
from returnn_tf.frontend.functions.shapes import laid_out
from returnn_tf.frontend.modules.fusion import ShallowFusion, check_fit
from returnn_tf.frontend.modules.parts import as_dim, static_size
from returnn_tf.frontend.search_keys import given_or_key
from returnn_tf.frontend.settings import current_settings
from returnn_tf.nn.transducer_search import Rules, default_beam_size

__all__ = ["TransducerResult", "transducer_search"]


class TransducerResult(NamedTuple):
    """What `transducer_search` finds: the hypotheses of each sequence, best first. It begins like `SearchResult`.

    Args:
        labels: Over the sequences, `beam_dim` and `spatial_dim`, without blanks.
        scores: Over the sequences and `beam_dim`.
        spatial_dim: It has the lengths of the hypotheses.
        beam_dim: The hypotheses.
        frames: For each label, the frame that has emitted it on the hypothesis's best path.
        log_probs: For each label, its log probability in that frame, by the joint network alone.

    Example:
        >>> rf.TransducerResult._fields
        ('labels', 'scores', 'spatial_dim', 'beam_dim', 'frames', 'log_probs')
    """

    labels: rf.Tensor
    scores: rf.Tensor
    spatial_dim: rf.Dim
    beam_dim: rf.Dim
    frames: rf.Tensor
    log_probs: rf.Tensor


def transducer_search(
    encoder: rf.Tensor,
    *,
    in_spatial_dim: rf.Dim,
    prediction: Callable[[rf.Tensor, Any], tuple[rf.Tensor, Any]],
    initial_state: Any,
    joint: Callable[[rf.Tensor, rf.Tensor], rf.Tensor],
    class_dim: rf.Dim,
    blank_index: int,
    beam_size: int | rf.Dim | None = None,
    max_labels_per_frame: int = 5,
    monotonic: bool = False,
    label_bonus: float | None = None,
    lm: ShallowFusion | None = None,
    internal_lm_scale: float | None = None,
    target_dim: rf.Dim | None = None,
) -> TransducerResult:
    """The best label sequences under a transducer. `Transducer` has ready networks, and calls this.

    The search goes frame by frame. Hypotheses with equal labels are merged, so a score sums over all paths that the
    beam has kept. In the task "search", `label_bonus`, `lm` and `internal_lm_scale` are by default the config keys
    `search_label_bonus`, `search_neural_lm` and `search_internal_lm_scale`.

    Args:
        encoder: The frames, over the sequences, `in_spatial_dim` and features.
        in_spatial_dim: The dim of the frames.
        prediction: `prediction(last_label, state) -> (output, new state)`. The first `last_label` is the blank.
        initial_state: A nest of tensors and dims.
        joint: `joint(frame, output) -> logits over class_dim`.
        class_dim: The labels and the blank.
        blank_index: The class of the blank. Negative numbers count from the end.
        beam_size: The number of hypotheses of each sequence, or their dim. With 1 the search is greedy. By default the
            config key, or else 4.
        max_labels_per_frame: After so many labels in one frame, a hypothesis must take the blank.
        monotonic: Each frame emits exactly one label or blank. Set it as in `rnnt_loss`.
        label_bonus: Added to the score for each label. It offsets the deletions that a language model causes.
        lm: A language model, with its `bos_label`.
        internal_lm_scale: Subtracts this much of each label's log probability under the internal language model: the
            joint network on a frame of zeros, without the blank.
        target_dim: The `sparse_dim` of the result; by default `class_dim`. The labels keep their numbers.

    Returns:
        The hypotheses. If there are fewer label sequences than `beam_size`, the rest are empty, with the score -1e30.

    Example:
        >>> batch, time, classes = rf.Dim(1, name="batch"), rf.Dim(3, name="time"), rf.Dim(3, name="classes")
        >>> heard = rf.convert_to_tensor([[1, 0, 2]], dims=[batch, time], sparse_dim=classes)
        >>> found = rf.transducer_search(
        ...     5 * rf.one_hot(heard),
        ...     in_spatial_dim=time,
        ...     prediction=lambda label, state: (-9 * rf.one_hot(label) * rf.cast(label > 0, "float32"), state),
        ...     initial_state=None,
        ...     joint=lambda frame, output: frame + output + rf.convert_to_tensor([2.0, 0.0, 0.0], dims=[classes]),
        ...     class_dim=classes,
        ...     blank_index=0,
        ... )
        >>> found.labels.raw_tensor[0, 0, :2].tolist(), found.frames.raw_tensor[0, 0, :2].tolist()
        ([1, 2], [0, 2])
    """
    frame = _frame_of(encoder, in_spatial_dim)
    rows, size = frame.dims[0], default_beam_size(current_settings()) if beam_size is None else beam_size
    beam_dim, label_dim = as_dim(size, "beam_size"), target_dim or class_dim
    dims = [rows, beam_dim]
    rules = Rules(
        static_size(class_dim, "class_dim"),
        blank_index,
        static_size(beam_dim, "beam_size"),
        max_labels_per_frame,
        bool(monotonic),
        float(given_or_key(label_bonus, "search_label_bonus", 0)),
        internal_lm_scale=float(given_or_key(internal_lm_scale, "search_internal_lm_scale", 0)),
    )
    if (lm := given_or_key(lm, "search_neural_lm")) is not None:
        check_fit(lm, getattr(lm, "vocab_dim", None), label_dim, rules.blank)
        rules = dataclasses.replace(rules, lm_scale=lm.scale, lm_eos_label=lm.eos_label)

    def after(label: rf.Tensor, lm_label: rf.Tensor, state: Any, lm_state: Any) -> TransducerState:
        output, state = prediction(label, state)
        lm_log_probs, lm_state = lm.step(rf.set_sparse_dim(lm_label, label_dim), lm_state) if lm else (None, None)
        return TransducerState(output, lm_log_probs, state, lm_state)

    def predict(label: rf.Tensor, has_label: rf.Tensor, old: TransducerState) -> TransducerState:
        new = after(label, label, old.prediction_state, old.lm_state)
        return rf.nested.mask_nested(new, mask=has_label, mask_value=old)

    def checked_joint(frame: rf.Tensor, output: rf.Tensor) -> rf.Tensor:
        logits = joint(frame, output)
        if not isinstance(logits, rf.Tensor) or logits.dims_set - {*dims} != {class_dim}:
            raise UserError(f"'joint' must give logits over {[*dims, class_dim]}, but gave {logits!r:.80}.")
        return rf.cast(logits, "float32")

    def spread(x: Any) -> Any:
        return laid_out(x, [*dims, *(dim for dim in x.dims if dim not in dims)]) if isinstance(x, rf.Tensor) else x

    blanks = rf.constant(rules.blank, dims=[rows], dtype="int32", sparse_dim=class_dim)
    starts = rf.constant(lm.bos_label or 0, dims=[rows], dtype="int32") if lm else blanks
    first = after(blanks, starts, initial_state, lm.initial_state([rows]) if lm else None)
    if not isinstance(first.prediction, rf.Tensor):
        raise UserError(f"'prediction' must give a tensor and the state, but gave {first.prediction!r:.80} first.")
    if first.lm_log_probs is not None:
        check_fit(lm, first.lm_log_probs.feature_dim, label_dim, rules.blank)
    state = tree.map_structure(spread, first)
    problem = TransducerProblem(
        encoder, in_spatial_dim, frame, dims, predict, checked_joint, state, class_dim, label_dim, rules
    )
    labels, scores, frames, log_probs, spatial_dim = current().transducer_search(problem)
    return TransducerResult(rf.set_sparse_dim(labels, label_dim), scores, spatial_dim, beam_dim, frames, log_probs)


def _frame_of(encoder: rf.Tensor, time: rf.Dim) -> rf.Tensor:
    """The template of one frame: [sequences, features]."""
    if not isinstance(encoder, rf.Tensor) or time not in encoder.dims or len(encoder.dims) != 3:
        raise UserError(f"the encoder must have a dim of sequences, {time} and features, but is {encoder!r:.80}.")
    first, second = encoder.remaining_dims(time)
    is_swapped = second.is_batch_dim() or second in time.get_size_tensor().dims or first is encoder.marked_feature_dim
    dims = [second, first] if is_swapped else [first, second]
    return rf.Tensor("frame", dims, encoder.dtype, feature_dim=dims[1])
