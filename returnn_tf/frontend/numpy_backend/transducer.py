"""`rf.transducer_search` at once: the search of the graphs, around networks that rf computes call by call."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
import tensorflow as tf

import returnn_tf.frontend as rf
from returnn_tf.frontend.numpy_backend.arrays import grouped, made
from returnn_tf.frontend.tensor import Tensor
from returnn_tf.nn.transducer_search import State, TransducerSearch
from returnn_tf.tensor import Dim

if TYPE_CHECKING:
    from returnn_tf.frontend.backend import TransducerProblem


def transducer_search(problem: TransducerProblem) -> tuple[Tensor, Tensor, Tensor, Tensor, Dim]:
    (rows, features), time = problem.frame.dims, problem.spatial_dim
    frames, lengths = grouped(problem.encoder, [rows], [time], [features]), grouped(time.get_size_tensor(), [rows])
    with tf.init_scope():
        search = TransducerSearch(_Networks(problem), problem.rules, len(lengths))
        found = search.result(search.advance(search.initial_state(), tf.constant(frames), tf.constant(lengths)))
    spatial_dim = Dim(made(found.lengths, problem.dims), name="hypothesis")
    labels, places, log_probs = (made(x, [*problem.dims, spatial_dim]) for x in found[:3])
    return labels, made(found.scores, problem.dims), places, log_probs, spatial_dim


class _Networks:
    """Their state may hold any of rf's objects, so they keep it themselves."""

    def __init__(self, problem: TransducerProblem) -> None:
        self._problem, self._state = problem, problem.state

    @property
    def state_shapes(self) -> Mapping[str, tf.TensorShape]:
        return {}

    def first_state(self) -> State:
        return {}

    def logits(self, state: State, frame: tf.Tensor, wanted: tf.Tensor, step: tf.Tensor) -> tf.Tensor:
        given = self._problem.frame.copy_template()
        given.raw_tensor = np.asarray(frame)
        return self._by_hypothesis(self._problem.joint(given, self._state.prediction))

    def lm_log_probs(self, state: State) -> tf.Tensor | None:
        return None if self._state.lm_log_probs is None else self._by_hypothesis(self._state.lm_log_probs)

    def next_state(
        self, state: State, sources: tf.Tensor | None, labels: tf.Tensor, has_label: tf.Tensor, step: tf.Tensor
    ) -> State:
        dims = self._problem.dims
        if sources is not None:
            self._state = rf.nested.gather_nested(self._state, indices=rf.set_sparse_dim(made(sources, dims), dims[1]))
        if np.any(has_label):
            given = rf.set_sparse_dim(made(labels, dims), self._problem.class_dim)
            self._state = self._problem.predict(given, made(has_label, dims), self._state)
        return {}

    def _by_hypothesis(self, x: Tensor) -> tf.Tensor:
        rows, beam_dim = self._problem.dims
        return tf.constant(grouped(x, [rows], [beam_dim], x.remaining_dims([rows, beam_dim])))
