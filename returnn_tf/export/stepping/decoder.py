"""A decoder as pieces of a graph, and the state that they hand to each other."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import tensorflow as tf

from returnn_tf.base.errors import Unavailable
from returnn_tf.export.stepping.cutting import needed_by
from returnn_tf.network import Network
from returnn_tf.network.stepper import State
from returnn_tf.tensor import Dim, Template, Tensor, batch_dim, current_run, ops

__all__ = ["END_FLAG", "LENGTH", "STEP", "Choice", "Decoder", "Rows", "SearchRules", "Source", "State"]

Source = Callable[[str, tf.TensorSpec], tf.Tensor]
"""Makes the tensor, such as a placeholder or the value of a variable, through which the caller gives some state."""

STEP, END_FLAG, LENGTH = "state/step", "end_flag", "dyn_seq_len"


@dataclasses.dataclass(frozen=True)
class Choice:
    """One decision in a step: `scores` [rows, labels] are log probabilities, and `labels` [rows] the caller's pick."""

    name: str
    scores: tf.Tensor
    labels: tf.Tensor
    beam_size: int
    scale: float = 1.0


@dataclasses.dataclass(frozen=True)
class SearchRules:
    """How the model's own search compares hypotheses: by their summed scores over `steps ** length_exponent`.

    With `by_longest`, final scores are in addition multiplied by `steps of the search ** length_exponent`, and divided
    by the greatest length, which counts an end label. `lost` names the options that these rules cannot express.
    """

    length_exponent: float = 0.0
    by_longest: bool = False
    include_eos: bool = False
    lost: Sequence[str] = ()


@dataclasses.dataclass(frozen=True)
class Decoder:
    """All state has one row for each hypothesis: those of a sequence together, and equally many for each sequence.

    `initial` has a row for each sequence. A step has two halves, both computed from `state`, and each gives the
    entries that it changes. `accepted` takes in the labels of the last choice of the step before, and leaves rows as
    they are that have had no step. `scored` goes with the choices' scores. `limit` is the most steps of each sequence.
    """

    initial: State
    state: State
    accepted: State
    scored: State
    choices: list[Choice]
    limit: tf.Tensor | None
    rules: SearchRules
    outer: Sequence[Tensor]  # the values of all that is built before the step
    has_history: bool  # whether any state grows from step to step
    encoder: Network | None = None  # of a dict: the layers that do not need the decoder

    def limit_given(self, needed: set[tf.Operation], batch: Mapping[str, tf.Tensor]) -> tf.Tensor | None:
        """`limit`, unless it takes an input, such as a target, that is not among the `needed` ops."""
        unfed = {x.op for x in batch.values()} - needed
        return None if self.limit is None or needed_by([self.limit]) & unfed else self.limit


class Rows:
    """Turns rows of state into tensors over the batch and `beam_dim`, and back. So the encoder is never copied."""

    def __init__(self, source: Source, beam_dim: Dim) -> None:
        self.beam_dim = beam_dim
        self.initial: State = {}
        self.state: State = {}
        self._source = source
        self._templates: dict[str, Template] = {}
        self._add_counter(STEP, "int32")
        self.beam_size = tf.size(self.state[STEP]) // current_run().width(batch_dim)

    def add(self, name: str, like: Template, first: Tensor | None = None) -> None:
        """Declare state. It starts as `first`, whose own dims are in the order of `like`, or else as zeros."""
        own = like.dims_without(batch_dim, self.beam_dim)
        if other_beam := next((dim for dim in own if dim.is_batch_like), None):
            raise Unavailable(
                f"the state {name!r} has the beam {other_beam}.", "Put a 'decide' layer after that search."
            )
        first = first or ops.full(like.with_dims([batch_dim, *own]), 0)
        self.initial[name] = ops.ensure_dims(first, batch_dim).with_first(batch_dim).raw
        self.state[name] = self._source(name, tf.TensorSpec([None, *(dim.size for dim in own)], like.dtype))
        self._templates[name] = like.with_dims([batch_dim, self.beam_dim, *own])

    def __getitem__(self, name: str) -> Tensor:
        return self.spread(self.state[name], self._templates[name])

    def labels(self, choice: str, classes: Dim) -> tuple[tf.Tensor, Tensor]:
        """The caller's labels for a choice: as rows, and with dims."""
        raw = self._source(f"stochastic_var_choice_{choice}", tf.TensorSpec([None], tf.int32))
        return raw, self.spread(raw, Template([batch_dim, self.beam_dim], "int32", sparse_dim=classes))

    def spread(self, raw: tf.Tensor, like: Template) -> Tensor:
        shape = [current_run().width(batch_dim), self.beam_size, *tf.unstack(tf.shape(raw))[1:]]
        return Tensor.of(like, tf.reshape(raw, shape))

    def joined(self, x: Tensor) -> tf.Tensor:
        rows = [batch_dim, self.beam_dim]
        return ops.flatten(x, [rows, *([dim] for dim in x.dims_without(*rows))])

    def stored(self, name: str, x: Tensor) -> tf.Tensor:
        """`x` as the rows of the state `name`."""
        like = self._templates[name]
        return self.joined(ops.expand_to(ops.adapt(x, like), like.dims))

    def with_end(self, end: Tensor, include_eos: bool) -> State:
        """Declare the flags and the lengths of hypotheses that can end, and give their next values."""
        before, lengths = self._add_counter(END_FLAG, "bool"), self._add_counter(LENGTH, "int32")
        ended = before | self.joined(end)
        return {END_FLAG: ended, LENGTH: lengths + tf.cast(~(before if include_eos else ended), tf.int32)}

    def once_begun(self, changes: Mapping[str, tf.Tensor]) -> State:
        """`changes` for the rows that have had a step, and the present state for the others."""
        has_begun = self.state[STEP] > 0

        def chosen(name: str) -> tf.Tensor:
            new, old = changes[name], self.state[name]
            if not self._is_history(name):
                return tf.where(tf.reshape(has_begun, [-1, *[1] * (old.shape.rank - 1)]), new, old)
            # A history has the same width in all rows, so either all of them have begun or none has.
            return tf.cond(tf.reduce_any(has_begun), lambda: new, lambda: old)

        return {name: chosen(name) for name in changes}

    @property
    def has_history(self) -> bool:
        return any(map(self._is_history, self._templates))

    def _is_history(self, name: str) -> bool:
        return not all(map(current_run().is_bound, self._templates[name].dims[2:]))

    def _add_counter(self, name: str, dtype: str) -> tf.Tensor:
        self.add(name, Template([batch_dim], dtype))
        return self.state[name]
