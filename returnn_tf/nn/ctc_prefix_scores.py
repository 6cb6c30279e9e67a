"""CTC as a model of the next label, for a search that goes label by label (Graves, 2008; Watanabe et al., 2017).

The prefix probability of some labels sums over all paths whose labels begin with them. A label's score is the share of
that probability which is left once it has been appended. The scores of all labels come from one matrix product, so none
has to be pruned beforehand, and the recursion over the frames runs only for the label that a hypothesis has taken.
"""

from __future__ import annotations

from typing import NamedTuple

import tensorflow as tf

from returnn_tf.base.errors import UserError
from returnn_tf.nn.beam_pruning import IMPOSSIBLE, log_add

__all__ = ["CtcPrefixScorer", "Prefixes"]

_FLOOR = -70.0  # A smaller log probability of a class counts as this, so that float32 holds the products.
_NOT_BEGUN, _EMPTY, _FIRST_LABEL = 0, 1, 2


class Prefixes(NamedTuple):
    """The labels of each hypothesis so far. Before the first step, all is 0.

    Attributes:
        total: [batch, beam, time]: the log probability that the frames up to this one spell the labels.
        in_blank: The same, for the paths that end in a blank.
        last: [batch, beam]: the last label plus 2, or 1 if there is none.
    """

    total: tf.Tensor
    in_blank: tf.Tensor
    last: tf.Tensor


class CtcPrefixScorer:
    """What all steps share.

    Args:
        log_probs: [batch, time, classes], normalised.
        lengths: [batch].
        blank_index: The class of the blank. Negative numbers count from the end.
        eos_label: The label that gets the probability of the end. If CTC has it as a class, emitting that ends too.
        num_labels: How many labels get a score. Those that are no class, and the blank, get -inf.
        label_loop: Whether a label may last several frames.
    """

    def __init__(
        self,
        log_probs: tf.Tensor,
        lengths: tf.Tensor,
        *,
        blank_index: int,
        eos_label: int,
        num_labels: int,
        label_loop: bool,
    ) -> None:
        self._num_classes = count = log_probs.shape[-1]
        if not -count <= blank_index < count:
            raise UserError(f"the blank index is {blank_index}, but there are {count} classes.")
        blank_index %= count
        needed = count - (blank_index == count - 1)
        if not needed <= num_labels <= needed + 2:
            classes = f"{count} classes, with the blank at {blank_index}"
            raise UserError(f"the search has {num_labels} labels, but CTC has {classes}.")
        if not 0 <= eos_label < num_labels:
            raise UserError(f"'eos_label' is {eos_label}, but there are {num_labels} labels.")
        self._blank, self._eos, self._num_labels, self._label_loop = blank_index, eos_label, num_labels, label_loop
        is_real = tf.range(tf.shape(log_probs)[1]) < lengths[:, None]
        log_probs = tf.where(is_real[..., None], tf.maximum(log_probs, _FLOOR), 0.0)
        self._lengths, self._is_real = lengths, is_real[:, None]
        self._probs, self._by_class = tf.exp(log_probs), tf.transpose(log_probs, [0, 2, 1])
        self._blanks = self._by_class[:, blank_index, None]
        self._only_blanks = tf.cumsum(self._blanks, 2)

    def step(self, old: Prefixes, labels: tf.Tensor) -> tuple[tf.Tensor, Prefixes]:
        """Append `labels` [batch, beam], except in the first step, and score the next ones [batch, beam, labels]."""
        labels = tf.clip_by_value(labels, 0, self._num_classes - 1)  # That only changes hypotheses which have ended.
        emissions = tf.gather(self._by_class, labels, batch_dims=1)
        new = self._extended(old, labels, emissions)
        return self._scores(new, emissions), new

    def _extended(self, old: Prefixes, labels: tf.Tensor, emissions: tf.Tensor) -> Prefixes:
        ready = old.total
        if self._label_loop:  # A repeat needs a blank before it.
            ready = tf.where(tf.equal(labels + _FIRST_LABEL, old.last)[..., None], old.in_blank, ready)
        ready = _from_start(ready, old.last)[..., :-1]
        in_label = _after_runs(ready, emissions) if self._label_loop else ready + emissions
        in_blank = _after_runs(_from_start(in_label, old.last * 0)[..., :-1], self._blanks)
        has_begun = old.last > _NOT_BEGUN
        return Prefixes(
            tf.where(has_begun[..., None], log_add(in_label, in_blank), self._only_blanks),
            tf.where(has_begun[..., None], in_blank, self._only_blanks),
            tf.where(has_begun, labels + _FIRST_LABEL, _EMPTY),
        )

    def _scores(self, prefixes: Prefixes, emissions: tf.Tensor) -> tf.Tensor:
        total = _from_start(prefixes.total, prefixes.last)
        weights, scale = self._scaled(total[..., :-1])
        scores = tf.math.log(tf.matmul(weights, self._probs)) + scale
        classes = tf.range(self._num_classes)
        if self._label_loop:
            weights, scale = self._scaled(_from_start(prefixes.in_blank, prefixes.last)[..., :-1] + emissions)
            repeat = tf.math.log(tf.reduce_sum(weights, -1, keepdims=True)) + scale
            scores = tf.where(tf.equal(classes + _FIRST_LABEL, prefixes.last[..., None]), repeat, scores)
        scores = tf.where(tf.equal(classes, self._blank), IMPOSSIBLE, tf.maximum(scores, IMPOSSIBLE))
        missing = [[0, 0], [0, 0], [0, max(self._num_labels - self._num_classes, 0)]]
        scores = tf.pad(scores, missing, constant_values=IMPOSSIBLE)[..., : self._num_labels]
        end = log_add(tf.gather(total, self._lengths, axis=2, batch_dims=1), scores[..., self._eos])
        scores = tf.where(tf.one_hot(self._eos, self._num_labels, True, False), end[..., None], scores)
        return tf.where(scores <= IMPOSSIBLE / 2, float("-inf"), tf.nn.log_softmax(scores))

    def _scaled(self, log_probs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The probabilities in the real frames, divided by their largest, and the logarithm of that."""
        log_probs = tf.where(self._is_real, log_probs, IMPOSSIBLE)
        scale = tf.maximum(tf.reduce_max(log_probs, -1, keepdims=True), IMPOSSIBLE)
        return tf.exp(log_probs - scale), scale


def _from_start(log_probs: tf.Tensor, last: tf.Tensor) -> tf.Tensor:
    """With the value for no frame at all in front. No frame spells the empty prefix, and no other."""
    return tf.concat([tf.where(tf.equal(last, _EMPTY), 0.0, IMPOSSIBLE)[..., None], log_probs], -1)


def _after_runs(ready: tf.Tensor, emissions: tf.Tensor) -> tf.Tensor:
    """The recursion `y[t] = log_add(y[t - 1], ready[t]) + emissions[t]`: a class lasts for one frame or more.

    Its closed form takes differences of sums over all frames, which float32 would round too coarsely.
    """
    ready, emissions = tf.cast(ready, tf.float64), tf.cast(emissions, tf.float64)
    sums = tf.cumsum(emissions, 2)
    return tf.cast(sums + tf.math.cumulative_logsumexp(ready - (sums - emissions), 2), tf.float32)
