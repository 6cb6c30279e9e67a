"""Eager beam search: all labels of all hypotheses are ranked, and the whole state is reordered."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

import returnn_tf.frontend as rf
from returnn_tf.frontend.numpy_backend.arrays import grouped, made, values
from returnn_tf.frontend.tensor import Tensor
from returnn_tf.nn.beam_pruning import IMPOSSIBLE
from returnn_tf.tensor import Dim

if TYPE_CHECKING:
    from returnn_tf.frontend.backend import SearchProblem


def beam_search(problem: SearchProblem) -> tuple[Tensor, Tensor, Dim]:
    label, state, vocab_dim = problem.first_label, problem.state, problem.vocab_dim
    dims, exponent = list(label.dims), problem.length_normalization_exponent

    def length_weights(steps: Tensor) -> Tensor:
        return rf.cast(rf.maximum(steps, 1), "float32") ** -exponent

    def is_at_limit(length: Tensor) -> Tensor:
        return rf.cast(length, problem.max_seq_len.dtype) >= problem.max_seq_len

    steps = length = rf.zeros(dims, dtype="int32")  # `steps` counts the end label, and `length` does not
    history_dim = Dim(0, name="history")
    history = rf.zeros([*dims, history_dim], dtype="int32", sparse_dim=vocab_dim)
    # At first only one hypothesis counts, so that the others do not repeat it.
    log_prob = rf.zeros(dims) + rf.where(rf.range_over_dim(dims[-1]) == 0, 0.0, IMPOSSIBLE)
    ended = is_at_limit(length)
    while not values(ended).all():
        log_probs, state = problem.step(label, state)
        steps = steps + rf.cast(~ended, "int32")
        log_prob, source, label = _pruned(problem, log_probs, log_prob, ended, length_weights(steps))
        kept = history, steps, length, ended, state
        history, steps, length, ended, state = rf.nested.gather_nested(kept, indices=source)
        history, history_dim = rf.cum_concat_step(label, prev_accum=history, axis=history_dim)
        goes_on = ~ended & (label != problem.eos_label) & (log_prob > IMPOSSIBLE)
        length = length + rf.cast(goes_on, "int32")
        ended = ~goes_on | is_at_limit(length)
    is_real = ~(log_prob <= IMPOSSIBLE)  # NaN stays, so that it is reported.
    spatial_dim = Dim(rf.where(is_real, length, 0), name="hypothesis")
    labels, _ = rf.slice(history, axis=history_dim, size=spatial_dim)
    return labels, rf.where(is_real, log_prob * length_weights(steps), IMPOSSIBLE), spatial_dim


def _pruned(
    problem: SearchProblem, log_probs: Tensor, log_prob: Tensor, ended: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """For each new hypothesis, best first: its log probability, the one that it continues, and its label."""
    *rows, beam_dim = dims = list(problem.first_label.dims)
    shape = [dim.get_dim_value() for dim in dims]
    size, num_labels = shape[-1], problem.vocab_dim.dimension

    def per_hypothesis(x: Tensor) -> np.ndarray:
        return grouped(x, rows, [beam_dim])[..., None]

    after_end = np.where(np.arange(num_labels) == problem.eos_label, 0, IMPOSSIBLE).astype("float32")
    has_no_choice = per_hypothesis(ended | (log_prob <= IMPOSSIBLE))
    scores = np.where(has_no_choice, after_end, grouped(log_probs, rows, [beam_dim], [problem.vocab_dim]))
    with np.errstate(all="ignore"):
        totals = np.maximum(per_hypothesis(log_prob) + scores, IMPOSSIBLE)
        ranking = np.where(np.isnan(totals), np.inf, totals * per_hypothesis(weights))
    best = np.argsort(-ranking.reshape(-1, size * num_labels), kind="stable")[:, :size]
    source, label = (made(each.reshape(shape), dims, "int32") for each in np.divmod(best, num_labels))
    source.sparse_dim, label.sparse_dim = beam_dim, problem.vocab_dim
    best_totals = np.take_along_axis(totals.reshape(-1, size * num_labels), best, -1)
    return made(best_totals.reshape(shape), dims, "float32"), source, label
