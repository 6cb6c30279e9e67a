"""CTC search with a neural language model. It goes label by label, so that the model runs once for each label."""

from __future__ import annotations

from typing import Any

import returnn_tf.frontend as rf
from returnn_tf.base.errors import UserError
from returnn_tf.frontend.modules.fusion import CtcPrefixScorer, ShallowFusion, check_fit
from returnn_tf.frontend.modules.search import SearchResult, beam_search
from returnn_tf.frontend.settings import current_settings
from returnn_tf.nn.shallow_fusion import ctc_beam_size

__all__ = ["search_with_neural_lm"]


def search_with_neural_lm(
    log_probs: rf.Tensor,
    lm: ShallowFusion,
    *,
    time: rf.Dim,
    class_dim: rf.Dim,
    label_dim: rf.Dim,
    blank_index: int,
    label_loop: bool,
    beam_size: int | None,
) -> SearchResult:
    """The result's labels have the `sparse_dim` `label_dim`. They end before the language model's end label."""
    check_fit(lm, getattr(lm, "vocab_dim", None), label_dim, blank_index % class_dim.dimension)
    if lm.bos_label is None or lm.eos_label is None:
        raise UserError("for CTC, the language model needs a 'bos_label' and an 'eos_label'.")
    log_probs.feature_dim = class_dim
    options: dict[str, Any] = {"blank_index": blank_index, "label_loop": label_loop, "input_type": "log_prob"}
    found = beam_search(
        None,
        initial_state=None,
        batch_dims=log_probs.remaining_dims([time, class_dim]),
        vocab_dim=lm.vocab_dim or label_dim,
        beam_size=ctc_beam_size(beam_size, current_settings()),
        bos_label=lm.bos_label,
        eos_label=lm.eos_label,
        max_seq_len=time.get_size_tensor() + 1,
        ctc=CtcPrefixScorer(log_probs, in_spatial_dim=time, weight=1.0, **options),
        lm=lm,
    )
    return found._replace(labels=rf.set_sparse_dim(found.labels, label_dim))
