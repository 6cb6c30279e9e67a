"""Beam search over a step function."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tree

import returnn_tf.frontend as rf
from returnn_tf.base.errors import UserError
from returnn_tf.frontend.backend import SearchProblem, current
from returnn_tf.frontend.functions.shapes import laid_out
from returnn_tf.frontend.modules import attention_state
from returnn_tf.frontend.modules.fusion import CtcPrefixScorer, ShallowFusion, Step, with_further_scores
from returnn_tf.frontend.modules.parts import as_dim, static_size
from returnn_tf.frontend.search_keys import given_or_key

__all__ = ["SearchResult", "beam_search"]


class SearchResult(NamedTuple):
    """What `beam_search` finds: the hypotheses of each sequence, best first.

    Args:
        labels: Over the sequences, `beam_dim` and `spatial_dim`.
        scores: Over the sequences and `beam_dim`.
        spatial_dim: It has the lengths of the hypotheses, without the end label.
        beam_dim: The hypotheses.

    Example:
        >>> rf.SearchResult._fields
        ('labels', 'scores', 'spatial_dim', 'beam_dim')
    """

    labels: rf.Tensor
    scores: rf.Tensor
    spatial_dim: rf.Dim
    beam_dim: rf.Dim


def beam_search(
    step: Callable[[rf.Tensor, Any], tuple[rf.Tensor, Any]] | None,
    *,
    initial_state: Any,
    batch_dims: Sequence[rf.Dim],
    vocab_dim: rf.Dim,
    beam_size: int | rf.Dim,
    bos_label: int | rf.Tensor,
    eos_label: int,
    max_seq_len: int | rf.Tensor,
    length_normalization_exponent: float = 0.0,
    ctc: CtcPrefixScorer | None = None,
    lm: ShallowFusion | Sequence[ShallowFusion] | None = None,
    label_bonus: float | None = None,
) -> SearchResult:
    """The best label sequences under a model that scores one label at a time.

    Args:
        step: `step(last_label, state) -> (log probabilities over vocab_dim, new state)`. What it takes from elsewhere,
            such as an encoder, is not copied to the hypotheses. It may be None if `ctc` has all the weight.
        initial_state: A nest of tensors and dims. Each hypothesis starts from a copy.
        batch_dims: The dims of the sequences.
        vocab_dim: The labels.
        beam_size: The number of hypotheses of each sequence, or their dim.
        bos_label: The first `last_label`. It may differ between sequences.
        eos_label: The label that ends a hypothesis.
        max_seq_len: The number of steps after which a hypothesis ends at the latest. It may differ between sequences.
        length_normalization_exponent: A score is `log_prob / steps ** length_normalization_exponent`.
        ctc: The model's CTC output, for a joint search.
        lm: One language model or several. In the task "search", by default that of the key `search_neural_lm`.
        label_bonus: Added for each label but the end. In that task, by default the key `search_label_bonus`.

    Returns:
        The hypotheses. If there are fewer label sequences than `beam_size`, the rest are empty, with the score -1e30.

    Example:
        >>> vocab, last = rf.Dim(3, name="vocab"), rf.Dim(3, name="last")
        >>> bigrams = np.float32([[0.1, 0.1, 0.8], [0.8, 0.1, 0.1], [0.1, 0.8, 0.1]])
        >>> table = rf.convert_to_tensor(np.log(bigrams), dims=[last, vocab])
        >>> def step(label, state):
        ...     return rf.gather(table, indices=label, axis=last), state
        >>> rules = {"beam_size": 2, "bos_label": 0, "eos_label": 0, "max_seq_len": 5}
        >>> found = rf.beam_search(step, initial_state=None, batch_dims=[], vocab_dim=vocab, **rules)
        >>> found.labels.raw_tensor[0].tolist()
        [2, 1]
    """
    if not 0 <= eos_label < static_size(vocab_dim, "vocab_dim"):
        raise UserError(f"'eos_label' is {eos_label}, which is no label of {vocab_dim}.")
    beam_dim = as_dim(beam_size, "beam_size")
    dims = [*batch_dims, beam_dim]

    def spread(x: Any) -> Any:
        return rf.expand_dims(x, [dim for dim in dims if dim not in x.dims]) if isinstance(x, rf.Tensor) else x

    def own_step(label: rf.Tensor, state: Any) -> tuple[rf.Tensor, Any]:
        assert step
        log_probs, state = step(label, state)
        if log_probs.dims_set != set(wanted := [*label.dims, vocab_dim]):
            raise UserError(f"'step' must give log probabilities over {wanted}, but gave {log_probs}.")
        return rf.cast(log_probs, "float32"), state

    lm, bonus = given_or_key(lm, "search_neural_lm", ()), given_or_key(label_bonus, "search_label_bonus", 0.0)
    lms = list(lm) if isinstance(lm, list | tuple) else [lm]
    checked_step: Step = own_step
    if ctc is not None or lms or bonus or step is None:
        checked_step, initial_state = with_further_scores(
            own_step if step else None,
            initial_state,
            dims=dims,
            vocab_dim=vocab_dim,
            eos_label=eos_label,
            ctc=ctc,
            lms=lms,
            label_bonus=bonus,
        )

    first_label = rf.set_sparse_dim(laid_out(rf.zeros(dims, dtype="int32") + bos_label, dims), vocab_dim)
    limit = rf.convert_to_tensor(max_seq_len)
    problem = SearchProblem(
        checked_step, first_label, None, vocab_dim, int(eos_label), limit, length_normalization_exponent
    )
    # In a graph the state holds KV caches, unless tracing the step shows that they get lost.
    if not rf.is_executing_eagerly() and current().owns_hypotheses and len(dims) == 2 and beam_dim.size is not None:
        cached = attention_state.CachedState(initial_state, *dims)
        if cached.has_caches:
            with contextlib.suppress(attention_state.CacheLost):
                return SearchResult(*current().beam_search(_with_kv_caches(problem, cached, spread)), beam_dim)
    problem = problem._replace(state=tree.map_structure(spread, initial_state))
    return SearchResult(*current().beam_search(problem), beam_dim)


def _with_kv_caches(
    problem: SearchProblem, cached: attention_state.CachedState, spread: Callable[[rf.Tensor], rf.Tensor]
) -> SearchProblem:
    def step(label: rf.Tensor, carried: Any) -> tuple[rf.Tensor, Any]:
        log_probs, state = problem.step(label, cached.shown(carried))
        return log_probs, cached.carried(state)

    return problem._replace(step=step, state=cached.first(spread), growing_dims=cached.growing_dims)
