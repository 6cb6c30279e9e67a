"""Further models whose scores a search adds to those of its own model."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import returnn_tf.frontend as rf
from returnn_tf.base.errors import UserError
from returnn_tf.frontend.backend import primitive_with_parts
from returnn_tf.frontend.search_keys import given_or_key
from returnn_tf.nn.beam_pruning import IMPOSSIBLE
from returnn_tf.nn.ctc_prefix_scores import Prefixes
from returnn_tf.nn.shallow_fusion import check_lm_labels

__all__ = ["CtcPrefixScorer", "ShallowFusion"]

Step = Callable[[rf.Tensor, Any], tuple[rf.Tensor, Any]]


class ShallowFusion:
    """A neural language model for a search, which adds `scale` times its log probabilities.

    `beam_search` and `transducer_search` take it as `lm`, and `ctc_search` as `neural_lm`. The config key
    `search_neural_lm` makes one from the language model's own config and checkpoint.

    Args:
        model: A module like `TransformerDecoder`: it has `default_initial_state(batch_dims=...)`, and a call
            `model(label, spatial_dim=single_step_dim, state=state)` gives the logits of the next label and the new
            state. Its labels are the search's, perhaps followed by its begin and end label. Their dim is its
            `vocab_dim`, if it has one.
        scale: The factor. A negative one subtracts the model, such as an estimate of a decoder's internal one.
        bos_label: Its first input. In `beam_search`, by default that of the search.
        eos_label: The label whose log probability is added at the end. In `beam_search` that is the search's end label.
            CTC needs one, and a transducer adds nothing without.

    Example:
        >>> vocab = rf.Dim(5, name="vocab")
        >>> lm = rf.ShallowFusion(rf.TransformerDecoder(None, vocab, 8, num_layers=1), scale=0.3, bos_label=0)
        >>> log_probs, _ = lm.step(rf.convert_to_tensor(0, sparse_dim=vocab), lm.initial_state([]))
        >>> round(rf.reduce_sum(rf.exp(log_probs), axis=vocab).item(), 4)
        1.0
    """

    def __init__(self, model: Any, *, scale: float, bos_label: int | None = None, eos_label: int | None = None) -> None:
        if not callable(model) or not hasattr(model, "default_initial_state"):
            raise UserError(f"a language model is a module with 'default_initial_state', not {model!r:.60}.")
        if isinstance(scale, bool) or not isinstance(scale, int | float):
            raise UserError(f"the 'scale' of a language model is a number, not {scale!r:.60}.")
        self.model, self.scale, self.bos_label, self.eos_label = model, float(scale), bos_label, eos_label
        self.vocab_dim: rf.Dim | None = getattr(model, "vocab_dim", None)

    def initial_state(self, batch_dims: Sequence[rf.Dim]) -> Any:
        """The model's state before its first input."""
        return self.model.default_initial_state(batch_dims=batch_dims)

    def step(self, label: rf.Tensor, state: Any) -> tuple[rf.Tensor, Any]:
        """The log probabilities of the label after `label`, without the scale, and the new state."""
        label = rf.set_sparse_dim(label, self.vocab_dim or label.sparse_dim)
        logits, state = self.model(label, spatial_dim=rf.single_step_dim, state=state)
        if len(own := logits.remaining_dims(label.dims)) != 1:
            raise UserError(f"for the labels {label}, the language model must give logits, but gave {logits}.")
        log_probs = rf.log_softmax(rf.cast(logits, "float32"), axis=own[0])
        log_probs.feature_dim = own[0]
        return log_probs, state


def check_fit(lm: Any, lm_dim: rf.Dim | None, labels: rf.Dim, blank: int | None = None) -> None:
    """Refuse a language model whose labels `lm_dim`, if they are known, are not a search's `labels`."""
    if not isinstance(lm, ShallowFusion):
        raise UserError(f"'lm' must be an rf.ShallowFusion, not {lm!r:.60}.")
    if blank is not None and lm.bos_label is None:
        raise UserError("'lm' needs a 'bos_label', since this search has none.")
    if lm_dim is None:
        return
    check_lm_labels(lm_dim.size, labels.size or 0, lm.bos_label, lm.eos_label, blank)
    if lm_dim.vocab and labels.vocab:
        for index, (own, other) in enumerate(zip(lm_dim.vocab.labels, labels.vocab.labels, strict=False)):
            if own != other and index != blank:
                message = f"the label {index} is {own!r} for the language model, but {other!r} for the search."
                raise UserError(message, "Train both with the same vocabulary.")


class CtcPrefixScorer:
    """A CTC output for the joint search with an attention decoder, as the `ctc` of `beam_search`.

    A hypothesis's score is then `weight` times its log probability under CTC, plus `1 - weight` times the decoder's.

    Args:
        logits: The scores of the classes in each frame. Class i is the decoder's label i.
        in_spatial_dim: The dim of the frames.
        blank_index: The class of the blank. Negative numbers count from the end.
        weight: From 0 to 1. By default the config key `search_ctc_weight`, or else 0.3.
        label_loop: Whether a label may last several frames.
        input_type: "logits", "log_prob", "prob", or "auto", which tells probabilities by their sum.

    Example:
        >>> time, classes, vocab = rf.Dim(2, name="time"), rf.Dim(3, name="classes"), rf.Dim(2, name="vocab")
        >>> heard = rf.convert_to_tensor(np.float32([[0, 0.9, 0.1], [0, 0.2, 0.8]]), dims=[time, classes])
        >>> ctc = rf.CtcPrefixScorer(heard, in_spatial_dim=time, weight=1.0, input_type="prob")
        >>> rules = {"beam_size": 1, "bos_label": 0, "eos_label": 0, "max_seq_len": 3, "vocab_dim": vocab}
        >>> found = rf.beam_search(None, initial_state=None, batch_dims=[], ctc=ctc, **rules)
        >>> found.labels.raw_tensor.tolist(), round(float(np.exp(found.scores.raw_tensor[0])), 2)
        ([[1]], 0.92)
    """

    def __init__(
        self,
        logits: rf.Tensor,
        *,
        in_spatial_dim: rf.Dim,
        blank_index: int = -1,
        weight: float | None = None,
        label_loop: bool = True,
        input_type: str = "logits",
    ) -> None:
        self.weight = given_or_key(weight, "search_ctc_weight", 0.3)
        if not isinstance(self.weight, int | float) or not 0 <= self.weight <= 1:
            raise UserError(f"the weight of CTC is a number from 0 to 1, not {self.weight!r:.60}.")
        static = [dim for dim in logits.dims if dim.size is not None and dim != in_spatial_dim]
        if in_spatial_dim not in logits.dims or not static:
            raise UserError(f"the logits of CTC must have {in_spatial_dim} and a dim of classes, but are {logits}.")
        classes = logits.feature_dim if logits.feature_dim in static else static[-1]
        self._logits, self._axes = logits, {"axis": in_spatial_dim, "class_dim": classes}
        self._options = {"blank_index": blank_index, "label_loop": label_loop, "input_type": input_type}

    def _initial_state(self, dims: Sequence[rf.Dim]) -> list[rf.Tensor]:
        along_time = rf.zeros([*dims, self._axes["axis"]], dtype="float32")
        return [along_time, along_time, rf.zeros(dims, dtype="int32")]

    def _step(self, label: rf.Tensor, state: Any, vocab_dim: rf.Dim, eos_label: int) -> tuple[rf.Tensor, Any]:
        options = {"labels": label, "eos_label": eos_label, "label_dim": vocab_dim, **self._axes, **self._options}
        scores, *state = primitive_with_parts(
            "ctc_prefix_scores", Prefixes._fields, self._logits, state=list(state), **options
        )
        return scores, state


def with_further_scores(
    step: Step | None,
    initial_state: Any,
    *,
    dims: Sequence[rf.Dim],
    vocab_dim: rf.Dim,
    eos_label: int,
    ctc: CtcPrefixScorer | None,
    lms: Sequence[ShallowFusion],
    label_bonus: float,
) -> tuple[Step, Any]:
    """The step function and the first state of a `beam_search` over `dims`, which end with the beam."""
    if ctc is not None and not isinstance(ctc, CtcPrefixScorer):
        raise UserError(f"'ctc' must be an rf.CtcPrefixScorer, not {ctc!r:.60}.")
    weight = ctc.weight if ctc else 0.0
    if step is None and weight != 1:
        raise UserError("without a 'step', the search needs a 'ctc' with the weight 1.")
    for lm in lms:
        check_fit(lm, getattr(lm, "vocab_dim", None), vocab_dim)
        if lm.eos_label not in (None, eos_label):
            raise UserError(f"the end label of the language model is {lm.eos_label}, but the search's is {eos_label}.")
    first: dict[str, Any] = {"decoder": initial_state} if weight < 1 else {}
    if ctc and weight:
        first["ctc"] = ctc._initial_state(dims)
    if lms := [lm for lm in lms if lm.scale]:
        first |= {"lms": [lm.initial_state(dims[:-1]) for lm in lms], "is_first": rf.constant(True, dims=dims)}

    def fused_step(label: rf.Tensor, old: dict[str, Any]) -> tuple[rf.Tensor, Any]:
        terms, new = [], dict[str, Any]()
        if step and weight < 1:
            log_probs, new["decoder"] = step(label, old["decoder"])
            terms.append((1 - weight) * log_probs if weight else log_probs)
        if ctc and weight:
            log_probs, new["ctc"] = ctc._step(label, old["ctc"], vocab_dim, eos_label)
            terms.append(weight * log_probs)
        if lms:
            new |= {"lms": [], "is_first": rf.zeros_like(old["is_first"])}
        for lm, state in zip(lms, old.get("lms", ()), strict=True):
            given = label if lm.bos_label is None else rf.where(old["is_first"], lm.bos_label, label)
            log_probs, state = lm.step(rf.set_sparse_dim(given, vocab_dim), state)
            new["lms"].append(state)
            check_fit(lm, lm_dim := log_probs.feature_dim, vocab_dim)
            if lm_dim != vocab_dim:
                log_probs, _ = rf.slice(log_probs, axis=lm_dim, size=vocab_dim)
            terms.append(lm.scale * log_probs)
        if label_bonus:
            terms.append(rf.where(rf.range_over_dim(vocab_dim) == eos_label, 0.0, float(label_bonus)))
        return rf.maximum(sum(terms[1:], terms[0]), IMPOSSIBLE), new

    return fused_step, first
