"""Frame-synchronous beam search for transducers: an initial state, advancing it over frames, and reading its result.

In one step, each hypothesis that has not yet taken its frame's blank takes that or a label, and the best of all go on.
When all have taken the blank, the sequence moves to its next frame. Each sequence does so at its own pace, so a batch
needs one loop. With a beam of 1 this is the usual greedy search.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from typing import NamedTuple, Protocol

import tensorflow as tf

from returnn_tf.base import Settings, UserError
from returnn_tf.nn.beam_pruning import IMPOSSIBLE, log_add
from returnn_tf.tensor.gpu import builds_for_gpu
from returnn_tf.tensor.ops.control import raw_loop

__all__ = ["Hypotheses", "Networks", "Rules", "TransducerSearch", "default_beam_size"]

State = dict[str, tf.Tensor]

_NETWORKS, _NUM_FRAMES = "networks/", "num_frames"
_MAX_BEAM_SIZE = 1024  # Each two hypotheses are compared.


def default_beam_size(settings: Settings) -> int:
    return settings.beam_size if settings.is_set(Settings.beam_size) else 4


@dataclasses.dataclass(frozen=True)
class Rules:
    """Which paths a search follows, and how it scores them. `rf.transducer_search` explains the options."""

    num_classes: int
    blank_index: int
    beam_size: int
    max_labels_per_frame: int
    monotonic: bool
    label_bonus: float = 0.0
    lm_scale: float = 0.0
    lm_eos_label: int | None = None
    internal_lm_scale: float = 0.0

    def __post_init__(self) -> None:
        if not isinstance(self.blank_index, int) or not -self.num_classes <= self.blank_index < self.num_classes:
            raise UserError(f"'blank_index' is {self.blank_index!r}, but there are {self.num_classes} classes.")
        for name in "beam_size", "max_labels_per_frame":
            if not isinstance(value := getattr(self, name), int) or value < 1:
                raise UserError(f"{name!r} is a positive whole number, not {value!r}.")
        if self.beam_size > _MAX_BEAM_SIZE:
            raise UserError(f"a transducer's 'beam_size' is at most {_MAX_BEAM_SIZE}, not {self.beam_size}.")

    @property
    def blank(self) -> int:
        return self.blank_index % self.num_classes


class Networks(Protocol):
    """The prediction and the joint network of one batch, and perhaps a language model.

    Their state belongs to the labels of each hypothesis so far. `step` counts the iterations of the loop.
    """

    @property
    def state_shapes(self) -> Mapping[str, tf.TensorShape]: ...

    def first_state(self) -> State:
        """The state of hypotheses without labels."""

    def logits(self, state: State, frame: tf.Tensor, wanted: tf.Tensor, step: tf.Tensor) -> tf.Tensor:
        """[batch, beam, classes] for a `frame` [batch, features]. Only the `wanted` [batch, beam] are read."""

    def lm_log_probs(self, state: State) -> tf.Tensor | None:
        """[batch, beam, labels], if there is a language model."""

    def next_state(
        self, state: State, sources: tf.Tensor | None, labels: tf.Tensor, has_label: tf.Tensor, step: tf.Tensor
    ) -> State:
        """The state of the hypotheses `sources`, or else of the same ones, after `labels` where they `has_label`."""


class Hypotheses(NamedTuple):
    """A search's result, best first. The first three are [batch, beam, labels], and the others [batch, beam]."""

    labels: tf.Tensor
    frames: tf.Tensor
    log_probs: tf.Tensor
    lengths: tf.Tensor
    scores: tf.Tensor


class _Beam(NamedTuple):
    """As in `Hypotheses`, but the last axis of the first three always has room for one more label."""

    labels: tf.Tensor
    frames: tf.Tensor
    log_probs: tf.Tensor
    lengths: tf.Tensor
    scores: tf.Tensor
    path_scores: tf.Tensor
    """Of the best of the paths that `scores` sums over. `frames` and `log_probs` are those of that path."""
    shared: tf.Tensor
    """[batch, beam, beam]: how many labels each two have in common at their start."""


class _Place(NamedTuple):
    """For each sequence, its `frame` and the `num_labels` emitted in it. `has_blank` is for each hypothesis."""

    frame: tf.Tensor
    num_labels: tf.Tensor
    has_blank: tf.Tensor


class _Picks(NamedTuple):
    """The best ways to go on [batch, beam]: their scores, and the hypothesis and the class of each."""

    scores: tf.Tensor
    sources: tf.Tensor
    classes: tf.Tensor


class TransducerSearch:
    """The search over one batch. The result does not depend on how the frames are divided among calls of `advance`.

    Args:
        networks: The model.
        rules: The options.
        batch_size: The number of sequences.
    """

    def __init__(self, networks: Networks, rules: Rules, batch_size: int | tf.Tensor) -> None:
        self.networks, self.rules, self._batch_size = networks, rules, batch_size

    @property
    def state_shapes(self) -> dict[str, tf.TensorShape]:
        """The shape of each entry of the state, with None for the batch and for what grows."""
        size = self.rules.beam_size
        shapes = [[None, size, None]] * 3 + [[None, size]] * 3 + [[None, size, size]]
        return _joined(_Beam(*map(tf.TensorShape, shapes)), self.networks.state_shapes, tf.TensorShape([None]))

    def initial_state(self) -> State:
        """The state before the first frame."""
        size = self.rules.beam_size
        zeros = tf.zeros([self._batch_size, size], tf.int32)
        # At first only one hypothesis counts, so that the others do not repeat it.
        scores = tf.cast(zeros, tf.float32) + tf.one_hot(0, size, 0.0, IMPOSSIBLE)
        empty, shared = zeros[..., None], tf.zeros([self._batch_size, size, size], tf.int32)
        beam = _Beam(empty, empty, tf.cast(empty, tf.float32), zeros, scores, scores, shared)
        return _joined(beam, self.networks.first_state(), zeros[:, 0])

    def advance(self, state: State, frames: tf.Tensor, lengths: tf.Tensor) -> State:
        """The state after the first `lengths` [batch] of the `frames` [batch, time, features]."""
        beam, networks, earlier = _split(state)
        last = tf.shape(frames)[1] - 1

        def step(index: tf.Tensor, place: _Place, beam: _Beam, networks: State) -> tuple[object, ...]:
            frame = tf.gather(frames, tf.minimum(place.frame, last), batch_dims=1)
            has_frame = place.frame < lengths
            moves = has_frame[:, None] & ~place.has_blank
            log_probs = tf.nn.log_softmax(self.networks.logits(networks, frame, moves, index))
            gains = self._gains(log_probs, self._label_terms(networks, frame, moves, index), moves, place.num_labels)
            picks = self._best(beam, gains)
            has_label = tf.not_equal(picks.classes, self.rules.blank) & (picks.scores > IMPOSSIBLE)
            beam = self._extended(beam, picks, has_label, gains, log_probs, earlier + place.frame)
            sources = picks.sources if self.rules.beam_size > 1 else None
            networks = self.networks.next_state(
                networks, sources, tf.where(has_label, picks.classes, 0), has_label, index
            )
            return index + 1, self._next_place(place, has_label, has_frame), beam, networks

        zeros, shapes = tf.zeros_like(lengths), _split(self.state_shapes)
        _, _, beam, networks = raw_loop(
            lambda index, place, *_: tf.reduce_any(place.frame < lengths),
            step,
            (tf.constant(0), _Place(zeros, zeros, tf.zeros_like(beam.lengths, tf.bool)), beam, networks),
            (tf.TensorShape([]), _Place(shapes[2], shapes[2], shapes[0].lengths), *shapes[:2]),
        )
        width = _longest(beam.lengths) + 1
        return _joined(_Beam(*(x[..., :width] for x in beam[:3]), *beam[3:]), networks, earlier + lengths)

    def result(self, state: State) -> Hypotheses:
        """The hypotheses, if the sequences end here. Those that only fill up the beam are empty."""
        beam, networks, _ = _split(state)
        is_filler, scores = beam.scores <= IMPOSSIBLE, beam.scores
        found = [*beam[:3], tf.where(is_filler, 0, beam.lengths)]
        if (eos := self.rules.lm_eos_label) is not None and (lm := self.networks.lm_log_probs(networks)) is not None:
            # A transducer whose targets end with that label has emitted it, and so has had its score.
            last = tf.gather(beam.labels, tf.maximum(beam.lengths - 1, 0)[..., None], batch_dims=2)[..., 0]
            end = tf.where((beam.lengths > 0) & tf.equal(last, eos), 0.0, self.rules.lm_scale * lm[..., eos])
            scores = tf.maximum(scores + end, IMPOSSIBLE / 2)
            scores, order = tf.math.top_k(tf.where(is_filler, IMPOSSIBLE, scores), self.rules.beam_size)
            found = [tf.gather(x, order, batch_dims=1) for x in found]
        width = _longest(found[3])
        labels, frames, log_probs = (x[..., :width] for x in found[:3])
        return Hypotheses(labels, frames, log_probs, found[3], scores)

    def without_settled(self, state: State) -> tuple[tf.Tensor, State]:
        """How many labels at the start no later frame can change in any sequence, and the state without those."""
        beam, networks, num_frames = _split(state)
        agreed = beam.lengths[:, :1]
        if self.rules.beam_size > 1:
            agreed = tf.where(beam.scores > IMPOSSIBLE, beam.shared[:, 0], agreed)
        count = tf.reduce_min(agreed)
        lengths, shared = (tf.maximum(x - count, 0) for x in (beam.lengths, beam.shared))
        rest = {name: x[..., count:] for name, x in zip(_Beam._fields[:3], beam, strict=False)}
        return count, _joined(beam._replace(lengths=lengths, shared=shared, **rest), networks, num_frames)

    def _label_terms(self, networks: State, frame: tf.Tensor, moves: tf.Tensor, index: tf.Tensor) -> list[tf.Tensor]:
        """What the bonus and the language models add to the score of each class that is a label."""
        rules, count = self.rules, self.rules.num_classes
        terms = [tf.constant(float(rules.label_bonus))] if rules.label_bonus else []
        if rules.lm_scale and (lm := self.networks.lm_log_probs(networks)) is not None:
            lm = tf.pad(lm[..., :count], [[0, 0], [0, 0], [0, max(count - lm.shape[-1], 0)]])
            terms.append(rules.lm_scale * tf.maximum(lm, IMPOSSIBLE))
        if rules.internal_lm_scale:
            logits = self.networks.logits(networks, tf.zeros_like(frame), moves, index)
            internal = tf.nn.log_softmax(logits + tf.one_hot(rules.blank, count, IMPOSSIBLE, 0.0))
            terms.append(-rules.internal_lm_scale * internal)
        return terms

    def _gains(
        self, log_probs: tf.Tensor, label_terms: list[tf.Tensor], moves: tf.Tensor, num_labels: tf.Tensor
    ) -> tf.Tensor:
        """What each class adds to each hypothesis. One that waits has only the blank, at no cost."""
        rules, gains = self.rules, log_probs
        if label_terms:
            gains += tf.where(tf.one_hot(rules.blank, rules.num_classes, True, False), 0.0, sum(label_terms))
        only_blank = tf.one_hot(rules.blank, rules.num_classes, 0.0, IMPOSSIBLE)
        if not rules.monotonic:
            gains += tf.where((num_labels < rules.max_labels_per_frame)[:, None, None], 0.0, only_blank)
        return tf.where(moves[..., None], gains, only_blank)

    def _best(self, beam: _Beam, gains: tf.Tensor) -> _Picks:
        """Candidates with equal labels are merged before the beam is pruned."""
        totals, count = beam.scores[..., None] + gains, self.rules.num_classes
        # `top_k` may drop NaN, which has to be reported.
        has_nan = tf.math.is_nan(tf.reduce_sum(totals, [1, 2]))[:, None]
        stand_ins = None
        if self.rules.beam_size > 1:
            totals, stand_ins = self._merged(beam, gains, totals)
        scores, at = tf.math.top_k(_flat(totals), self.rules.beam_size)
        if stand_ins is not None:
            at = tf.where(tf.equal(at % count, self.rules.blank), tf.gather(stand_ins, at // count, batch_dims=1), at)
        scores = tf.where(scores > IMPOSSIBLE / 2, scores, IMPOSSIBLE)
        return _Picks(tf.where(has_nan, float("nan"), scores), at // count, at % count)

    def _merged(self, beam: _Beam, gains: tf.Tensor, totals: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Each hypothesis's blank takes over the score of the one other candidate that may have the same labels.

        Returns:
            The new `totals`, and for each blank the candidate with the better path, as an index of all candidates.
        """
        size, count, blank = self.rules.beam_size, self.rules.num_classes, self.rules.blank
        numbers, own, other = tf.range(size), beam.lengths[:, :, None], beam.lengths[:, None]
        if self.rules.monotonic:  # The other is one label shorter, and emits that label now.
            is_partner = tf.equal(own, other + 1)
            classes = tf.gather(beam.labels, tf.maximum(own - 1, 0), batch_dims=2)[..., 0]
        else:  # The other has the same labels, and has taken the blank in an earlier step or takes it in a later one.
            is_partner = tf.equal(own, other) & (numbers[:, None] < numbers)
            classes = tf.zeros_like(beam.lengths) + blank
        is_live = beam.scores > IMPOSSIBLE
        is_partner &= tf.equal(beam.shared, other) & is_live[:, :, None] & is_live[:, None]
        weights = tf.cast(is_partner, tf.float32)
        sources = tf.argmax(weights, -1, tf.int32)
        partners = sources * count + classes
        partner_gains = tf.gather(_flat(gains), partners, batch_dims=1)
        partner_gains = tf.where(tf.reduce_any(is_partner, -1), partner_gains, IMPOSSIBLE)

        def of_partner(scores: tf.Tensor) -> tf.Tensor:
            return tf.gather(scores, sources, batch_dims=1) + partner_gains

        sums = log_add(totals[..., blank], of_partner(beam.scores))
        is_taken = tf.matmul(weights, tf.one_hot(classes, count), transpose_a=True) > 0
        totals = tf.where(
            is_taken, IMPOSSIBLE, tf.where(tf.one_hot(blank, count, True, False), sums[..., None], totals)
        )
        is_better = of_partner(beam.path_scores) > beam.path_scores + gains[..., blank]
        return totals, tf.where(is_better, partners, numbers * count + blank)

    def _extended(
        self, beam: _Beam, picks: _Picks, has_label: tf.Tensor, gains: tf.Tensor, log_probs: tf.Tensor, frame: tf.Tensor
    ) -> _Beam:
        """The hypotheses that `picks` names. `frame` [batch] counts from the start of the search."""
        follow = functools.partial(tf.gather, indices=picks.sources, batch_dims=1)
        if self.rules.beam_size > 1:
            beam = _Beam(*map(follow, beam))
        at = picks.sources * self.rules.num_classes + picks.classes
        gain, log_prob = (tf.gather(_flat(x), at, batch_dims=1) for x in (gains, log_probs))
        width = tf.shape(beam.labels)[2]
        is_new = has_label[..., None] & tf.equal(tf.range(width), beam.lengths[..., None])
        lengths = beam.lengths + tf.cast(has_label, tf.int32)
        # A GPU would have to tell the host whether more room is needed.
        always_grows = not tf.executing_eagerly() and builds_for_gpu()
        room = [[0, 0], [0, 0], [0, 1 if always_grows else tf.cast(_longest(lengths) >= width, tf.int32)]]
        labels, frames, log_probs = (
            tf.pad(tf.where(is_new, new[..., None], old), room)
            for old, new in zip(beam[:3], (picks.classes, frame[:, None], log_prob), strict=True)
        )
        shared = beam.shared
        if self.rules.beam_size > 1:
            shared = follow(tf.transpose(shared, [0, 2, 1]))
            following = tf.gather(labels, shared, batch_dims=2)
            agree = tf.equal(following, tf.transpose(following, [0, 2, 1]))
            shared += tf.cast(agree & (shared < tf.minimum(lengths[:, :, None], lengths[:, None])), tf.int32)
        return _Beam(labels, frames, log_probs, lengths, picks.scores, beam.path_scores + gain, shared)

    def _next_place(self, place: _Place, has_label: tf.Tensor, has_frame: tf.Tensor) -> _Place:
        if self.rules.monotonic:
            return place._replace(frame=place.frame + tf.cast(has_frame, tf.int32))
        stays = tf.reduce_any(has_label, -1)
        frame = place.frame + tf.cast(has_frame & ~stays, tf.int32)
        return _Place(frame, tf.where(stays, place.num_labels + 1, 0), stays[:, None] & ~has_label)


def _joined(beam: _Beam, networks: Mapping[str, tf.Tensor], num_frames: tf.Tensor) -> State:
    return beam._asdict() | {_NETWORKS + name: x for name, x in networks.items()} | {_NUM_FRAMES: num_frames}


def _split(state: State) -> tuple[_Beam, State, tf.Tensor]:
    networks = {name.removeprefix(_NETWORKS): x for name, x in state.items() if name.startswith(_NETWORKS)}
    return _Beam(*(state[name] for name in _Beam._fields)), networks, state[_NUM_FRAMES]


def _flat(x: tf.Tensor) -> tf.Tensor:
    """[batch, beam, classes] as [batch, candidates]."""
    return tf.reshape(x, [-1, x.shape[1] * x.shape[2]])


def _longest(lengths: tf.Tensor) -> tf.Tensor:
    return tf.maximum(tf.reduce_max(lengths), 0)
