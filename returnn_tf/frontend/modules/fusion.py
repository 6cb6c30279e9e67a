"""Further models whose scores a search adds to those of its own model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import returnn_tf.frontend as rf
from returnn_tf.base.errors import UserError

__all__ = ["ShallowFusion"]


class ShallowFusion:
    """A neural language model for `beam_search` or `transducer_search`, which add `scale` times its log probabilities.

    Args:
        model: A module like `TransformerDecoder`: it has `default_initial_state(batch_dims=...)`, and a call
            `model(label, spatial_dim=single_step_dim, state=state)` gives the logits of the next label and the new
            state. Its labels have the numbers of the search's. Their dim is its `vocab_dim`, if it has one.
        scale: The factor.
        bos_label: Its first input. In `beam_search`, by default that of the search.
        eos_label: For a transducer, the label whose log probability is added at the end; by default none. In
            `beam_search` that is the search's end label.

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

    def initial_state(self, batch_dims: Sequence[rf.Dim]) -> Any:
        """The model's state before its first input."""
        return self.model.default_initial_state(batch_dims=batch_dims)

    def step(self, label: rf.Tensor, state: Any) -> tuple[rf.Tensor, Any]:
        """The log probabilities of the label after `label`, without the scale, and the new state."""
        label = rf.set_sparse_dim(label, getattr(self.model, "vocab_dim", None) or label.sparse_dim)
        logits, state = self.model(label, spatial_dim=rf.single_step_dim, state=state)
        if len(own := logits.remaining_dims(label.dims)) != 1:
            raise UserError(f"for the labels {label}, the language model must give logits, but gave {logits}.")
        log_probs = rf.log_softmax(rf.cast(logits, "float32"), axis=own[0])
        log_probs.feature_dim = own[0]
        return log_probs, state
