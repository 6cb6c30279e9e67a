"""One step of a search on the new frames of a stream.

Labels that all hypotheses share can no longer change. They leave the state, which so holds only what is still open.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Protocol

import tensorflow as tf

from returnn_tf.decoding.ctc_decoder import CtcDecoder
from returnn_tf.layers.search.transducer import frames_of, search_of
from returnn_tf.native_ops.fallbacks import ctc_prefix_search as prefixes
from returnn_tf.native_ops.fallbacks.common import compacted
from returnn_tf.network import LayerContext
from returnn_tf.network.builder import arguments_of
from returnn_tf.network.graph import Ref
from returnn_tf.network.stepper import Outputs, State
from returnn_tf.streaming.encoder import EncoderStep
from returnn_tf.streaming.rules import time_of
from returnn_tf.tensor import batch_dim

__all__ = ["CtcScores", "GreedyCtc", "PrefixCtc", "SearchStep", "Transducer"]

_NO_SCORE = -1e29


class SearchStep(Protocol):
    """`spec` describes the state. Its values before the first frame are not read, unless they are zeros."""

    @property
    def spec(self) -> Mapping[str, tf.TensorSpec]: ...

    def __call__(self, encoder: EncoderStep, state: State, is_last: tf.Tensor) -> tuple[Outputs, State]: ...


def _outputs(labels: tf.Tensor, length: tf.Tensor, settled: tf.Tensor, score: tf.Tensor, is_last: tf.Tensor) -> Outputs:
    """For the open `labels` of the best hypothesis, of which so many have now `settled`."""
    settled = tf.where(is_last, length, settled)
    return {"labels": labels[:settled], "tentative_labels": labels[settled:length], "score": score}


def _resumed(encoder: EncoderStep, state: State, initial: State, spec: Mapping[str, tf.TensorSpec]) -> State:
    chosen = tf.cond(encoder.has_started(), lambda: dict(state), lambda: dict(initial))
    return {name: tf.ensure_shape(x, spec[name].shape) for name, x in chosen.items()}


class Transducer:
    """The model's own search, which the layer of `ctx` has set up in a dry run."""

    def __init__(self, ctx: LayerContext) -> None:
        search = search_of(ctx)
        self.spec = {
            name: tf.TensorSpec(search.state_shapes[name], x.dtype) for name, x in search.initial_state().items()
        }

    def __call__(self, encoder: EncoderStep, state: State, is_last: tf.Tensor) -> tuple[Outputs, State]:
        def advance(ctx: LayerContext) -> tuple[Outputs, State]:
            search = search_of(ctx)
            new = search.advance(_resumed(encoder, state, search.initial_state(), self.spec), *frames_of(ctx, search))
            found, (settled, new) = search.result(new), search.without_settled(new)
            return _outputs(found.labels[0, 0], found.lengths[0, 0], settled, found.scores[0, 0], is_last), new

        return encoder.at_search(advance)


def _log_probs(encoder: EncoderStep) -> tf.Tensor:
    """[time, classes], with a frame of padding if there are no new ones."""

    def build(ctx: LayerContext) -> tf.Tensor:
        sources, options = arguments_of(ctx)
        ctx.node.spec.function(ctx, *sources, **options)
        x = ctx.builder.get(Ref(ctx.node, "log_probs"))
        return x.raw_as([batch_dim, *filter(None, [time_of(x)]), x.require_feature_dim()])[0]

    return encoder.at_search(build)


class CtcScores:
    """No search: the caller gets the "log_probs" of the new frames."""

    spec: Mapping[str, tf.TensorSpec] = {}

    def __call__(self, encoder: EncoderStep, state: State, is_last: tf.Tensor) -> tuple[Outputs, State]:
        return {"log_probs": _log_probs(encoder)[: encoder.num_frames()]}, {}


class GreedyCtc:
    """Each frame's best class. The state has the last one, plus 1."""

    def __init__(self, decoder: CtcDecoder) -> None:
        self.spec = {"last": tf.TensorSpec([1], tf.int32), "score": tf.TensorSpec([], tf.float32)}
        self._decoder = decoder

    def __call__(self, encoder: EncoderStep, state: State, is_last: tf.Tensor) -> tuple[Outputs, State]:
        log_probs, count = _log_probs(encoder), encoder.num_frames()
        classes, is_real = tf.argmax(log_probs, 1, tf.int32), tf.range(tf.shape(log_probs)[0]) < count
        path = tf.concat([state["last"] - 1, classes], 0)
        is_label = is_real & tf.not_equal(classes, self._decoder.blank_index)
        if self._decoder.label_loop:
            is_label &= tf.not_equal(classes, path[:-1])
        labels = tf.gather(classes, tf.where(is_label)[:, 0])
        score = state["score"] + tf.reduce_sum(tf.where(is_real, tf.reduce_max(log_probs, 1), 0.0))
        outputs = {"labels": labels, "tentative_labels": labels[:0], "score": score, "log_probs": log_probs[:count]}
        return outputs, {"last": path[count : count + 1] + 1, "score": score}


class PrefixCtc:
    """The prefix search in stock ops. The state has its beam, and the open labels of each hypothesis."""

    def __init__(self, decoder: CtcDecoder) -> None:
        size, self._decoder = decoder.beam_size, decoder
        self._beam_spec = {name: tf.TensorSpec([None, size], x.dtype) for name, x in self._first_beam().items()}
        self.spec = self._beam_spec | {"labels": tf.TensorSpec([size, None], tf.int32)}

    def _first_beam(self) -> State:
        return prefixes.first_beam(1, self._decoder.beam_size)._asdict()

    def __call__(self, encoder: EncoderStep, state: State, is_last: tf.Tensor) -> tuple[Outputs, State]:
        decoder, log_probs, count = self._decoder, _log_probs(encoder), encoder.num_frames()
        old = _resumed(encoder, {name: state[name] for name in self._beam_spec}, self._first_beam(), self._beam_spec)
        rules = tf.constant(decoder.blank_index), decoder.beam_threshold, decoder.label_loop
        beam, slots, path = prefixes.advance(prefixes.Beam(**old), log_probs[:, None], count[None], *rules)
        # The frame of padding counts as a blank, after which a label could not go on.
        beam = prefixes.Beam(**{name: tf.where(count > 0, x, old[name]) for name, x in beam._asdict().items()})
        slots = tf.where(count > 0, slots, tf.range(decoder.beam_size))
        scores = prefixes.scores_of(beam)[0]
        is_live = (scores > _NO_SCORE)[:, None]
        joined = tf.concat([tf.gather(state["labels"], slots[0]), path[0]], 1)
        labels, lengths = compacted(joined, tf.not_equal(joined, prefixes.NO_LABEL) & is_live)
        labels = tf.where(tf.range(tf.shape(labels)[1]) < lengths[:, None], labels, prefixes.NO_LABEL)
        differs = tf.reduce_any(tf.not_equal(labels, labels[:1]) & is_live, 0)
        settled = tf.minimum(tf.reduce_sum(tf.cast(tf.cumsum(tf.cast(differs, tf.int32)) < 1, tf.int32)), lengths[0])
        outputs = _outputs(labels[0], lengths[0], settled, scores[0], is_last) | {"log_probs": log_probs[:count]}
        return outputs, beam._asdict() | {"labels": labels[:, settled : tf.reduce_max(lengths)]}
