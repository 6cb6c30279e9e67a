"""What a loop notes of each sequence or, in a search, of each hypothesis: its end, its length, its score, its past."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from contextlib import nullcontext
from typing import NamedTuple

import tensorflow as tf

from returnn_tf.base.errors import UserError
from returnn_tf.network.beams import Beam
from returnn_tf.network.builder import Builder
from returnn_tf.nn.beam_pruning import IMPOSSIBLE
from returnn_tf.tensor import Dim, Template, Tensor, batch_dim, ops
from returnn_tf.tensor.gpu import builds_for_gpu


class Hypotheses(NamedTuple):
    """All have the same dims. `origins` says which hypothesis of an earlier search each one continues."""

    ended: Tensor
    lengths: Tensor
    scores: Tensor
    origins: Tensor

    @staticmethod
    def first(search: Search | None, dims: Sequence[Dim]) -> Hypotheses:
        """Before the first step. Without a search there is one for each entry of `dims`."""
        dims = (
            [batch_dim, search.beam_dim]
            if search
            else sorted(dict.fromkeys(dims), key=lambda dim: dim is not batch_dim)
        )
        ended, lengths, scores = (ops.full(Template(dims, dtype), 0) for dtype in ("bool", "int32", "float32"))
        if not search or not search.outer_dim or not search.outer_scores:
            return Hypotheses(ended, lengths, scores, lengths)
        origins = lengths.with_raw(lengths.raw + tf.range(search.beam_dim.size) % search.outer_dim.size)
        return Hypotheses(ended, lengths, ops.gather(search.outer_scores, search.outer_dim, origins), origins)

    def done(self, count: tf.Tensor, limit: Tensor, search: Search | None) -> Tensor:
        """The sequences for which a loop of their own would have stopped after `count` steps."""
        ended = ops.reduce(self.ended, "all", [search.beam_dim]) if search else self.ended
        return ops.elementwise(tf.logical_or, ended, limit.with_raw(count >= limit.raw))

    def extended(self, end: Tensor | None, done: Tensor, include_eos: bool) -> Hypotheses:
        """After one more step, in which `end` came out."""
        dims = self.ended.dims
        busy = ~done.raw_as(dims)
        ended = self.ended.raw | (busy & end.raw_as(dims)) if end else self.ended.raw
        counts = busy & ~(self.ended.raw if include_eos else ended)
        lengths = self.lengths.raw + tf.cast(counts, tf.int32)
        ended |= self.scores.raw <= IMPOSSIBLE / 2
        return self._replace(ended=Tensor(ended, dims), lengths=Tensor(lengths, dims))


@dataclasses.dataclass(frozen=True)
class Search:
    """The beams of one loop: each step starts in `beam_dim`, and the result is in `final_dim`.

    If the loop's inputs come from an earlier search, it goes on from that one's beam `outer_dim`.
    """

    beam_dim: Dim
    final_dim: Dim
    outer_dim: Dim | None = None
    outer_scores: Tensor | None = None

    def __post_init__(self) -> None:
        if self.outer_dim and (self.outer_dim.size or 0) > (self.beam_dim.size or 0):
            raise UserError(f"the inputs have the beam {self.outer_dim}, which is wider than this search's.")

    def with_first_beam(self, builder: Builder, hypotheses: Hypotheses, count: tf.Tensor) -> Builder:
        """`builder`, knowing the beam with which the step after `count` others starts."""
        live = tf.where(count > 0, self.beam_dim.size, self.outer_dim.size if self.outer_dim else 1)
        builder.beams[self.beam_dim] = Beam(
            hypotheses.scores, self.outer_dim, hypotheses.origins, live, last_is_true=True
        )
        if builder.step:
            builder.step.beam_dim, builder.step.ended = self.beam_dim, hypotheses.ended
        return builder

    def carry(self, builder: Builder, x: Tensor) -> Tensor:
        """`x` at the end of a step, as the next step sees it."""
        last = self._last_beam(builder)
        x, renamed = builder.beams.follow(x, last), {last: self.beam_dim}
        # An axis over the labels of an earlier search has a dim for each beam, which is named after that beam.
        ancestry = builder.beams.ancestry(last)
        for dim in x.own_dims if self.outer_dim else ():
            name = dim.name
            for beam_dim in ancestry[: ancestry.index(self.beam_dim) + 1]:
                name = name.removesuffix(f":{beam_dim.name}")
            if dim.is_dynamic and name != dim.name:
                renamed[dim] = Dim.generated(f"{name}:{self.beam_dim.name}", kind=dim.kind)
        return x.renamed(renamed)

    def advance(self, builder: Builder, old: Hypotheses, done: Tensor) -> tuple[Hypotheses, Tensor]:
        """The hypotheses after a step's choices, and how far each is from the slot of the one that it continues.

        Those of a sequence that is `done` stay as they are, so that its batch mates cannot change its result.
        """
        last = self._last_beam(builder)
        slots, idle = tf.range(self.beam_dim.size), done.raw[:, None]
        sources = tf.where(idle, slots, builder.beams.sources(last, self.beam_dim).raw)
        new = Hypotheses(*(x.with_raw(tf.gather(x.raw, sources, batch_dims=1)) for x in old))
        scores = old.scores.with_raw(tf.where(idle, old.scores.raw, builder.beams[last].scores.raw))
        return new._replace(scores=scores), old.lengths.with_raw(sources - slots)

    def finish(self, outer: Builder, hypotheses: Hypotheses, include_eos: bool, traced: Builder) -> Tensor:
        """Tell `outer` the final beam, and return the lengths in it."""
        _, lengths, scores, origins = (x.renamed({self.beam_dim: self.final_dim}) for x in hypotheses)
        if traced.beams[self._last_beam(traced)].normalized:
            # In each step the choice has scaled up those that had ended, so all count as of the greatest length.
            longest = tf.reduce_max(lengths.raw, -1, keepdims=True) + int(not include_eos)
            scores = scores.with_raw(scores.raw / tf.cast(tf.maximum(longest, 1), tf.float32))
        outer.beams[self.final_dim] = Beam(scores, self.outer_dim, origins)
        return lengths

    def resolve(self, frames: Tensor, path: Tensor | None) -> Tensor:
        """The frames [steps, ...] that belong to each final hypothesis; without a `path`, as they came."""
        if self.beam_dim not in frames.dims or not path:
            return frames.renamed({self.beam_dim: self.final_dim})
        return ops.gather(frames, self.beam_dim, path)

    def _last_beam(self, builder: Builder) -> Dim:
        assert builder.step and builder.step.beam_dim
        return builder.step.beam_dim


def backtrack(moves: Tensor, beam_dim: Dim, final_dim: Dim) -> Tensor:
    """From the moves [steps, batch, beam] of `Search.advance`: the slot that each final hypothesis had in each step."""
    last = tf.broadcast_to(tf.range(beam_dim.size), tf.shape(moves.raw)[1:])
    # One step more than needed, so that there is a frame to stack even if the loop never ran.
    padded = tf.concat([moves.raw, tf.zeros_like(last)[None]], 0)
    with tf.device("CPU") if builds_for_gpu() else nullcontext():  # One read-back, not one for each step.
        slots = tf.scan(lambda at, move: at + tf.gather(move, at, batch_dims=1), padded[::-1], last)[::-1]
    return Tensor(slots[1:], moves.dims_replacing(beam_dim, [final_dim]))
