"""Which tokens a search may choose next."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np

import returnn_tf.frontend as rf
from returnn_tf.nn.beam_pruning import IMPOSSIBLE
from returnn_tf.pretrained.whisper.tokens import SpecialTokens

__all__ = ["TokenRules"]


@dataclasses.dataclass(frozen=True)
class TokenRules:
    """Rules out the suppressed tokens and, if there are time stamps, all that would break their order.

    With time stamps a text is a row of segments, each between its start and its end:
    `<|0.00|> Yes.<|1.20|><|1.50|> No.<|2.00|>`.

    Attributes:
        special: The special tokens.
        suppressed: Tokens that never come.
        suppressed_first: Tokens that do not come first.
        latest_first_timestamp: How many steps of time the first segment may begin after the window does.
    """

    special: SpecialTokens
    suppressed: Sequence[int]
    suppressed_first: Sequence[int]
    latest_first_timestamp: int | None

    def initial_state(self) -> rf.State:
        """The tokens so far; whether a segment has begun and not ended; and the last time stamp."""
        values = {"count": 0, "in_segment": 0, "timestamp": self.special.first_timestamp}
        return rf.State({name: rf.convert_to_tensor(value, dtype="int32") for name, value in values.items()})

    def apply(
        self, logits: rf.Tensor, last: rf.Tensor, state: rf.State, *, vocab_dim: rf.Dim, timestamps: bool
    ) -> tuple[rf.Tensor, rf.State]:
        """The log probabilities of the token after `last`, and the new state. At first, `last` ends the prompt."""
        never = [*self.suppressed, self.special.no_timestamps] if timestamps else self.suppressed
        offsets = np.zeros((2, vocab_dim.dimension), np.float32)
        offsets[:, never] = offsets[0, self.suppressed_first] = IMPOSSIBLE
        table = rf.convert_to_tensor(offsets, dims=[rf.Dim(2, name="is_later"), vocab_dim])
        logits += rf.gather(table, indices=rf.minimum(state.count, 1), axis=table.dims[0])
        if timestamps:
            logits, state = self._with_ordered_timestamps(logits, last, state, vocab_dim)
        return rf.log_softmax(logits, axis=vocab_dim), rf.State({**state, "count": state.count + 1})

    def _with_ordered_timestamps(
        self, logits: rf.Tensor, last: rf.Tensor, state: rf.State, vocab_dim: rf.Dim
    ) -> tuple[rf.Tensor, rf.State]:
        special, size, last = self.special, vocab_dim.dimension, rf.set_sparse_dim(last, None)
        is_first, was_time = state.count == 0, last >= special.first_timestamp
        in_segment = rf.where(was_time, 1 - state.in_segment, state.in_segment)
        timestamp = rf.where(was_time, last, state.timestamp)
        has_begun, has_ended = was_time & (in_segment == 1), was_time & (in_segment == 0)

        # A segment has text and a duration. The next one may begin when it ends.
        earliest = rf.where(has_begun, size, timestamp + in_segment)
        limit = self.latest_first_timestamp
        latest = rf.where(is_first, size if limit is None else special.first_timestamp + limit, size)
        times, time_dim = rf.slice(logits, axis=vocab_dim, start=special.first_timestamp)
        time_ids = rf.range_over_dim(time_dim) + special.first_timestamp
        fits = rf.compare_bc(time_ids, ">=", earliest) & rf.compare_bc(time_ids, "<=", latest)
        times = rf.where(fits, times, IMPOSSIBLE)

        # Between segments, only the end of all text may come in place of a time stamp.
        others, other_dim = rf.slice(logits, axis=vocab_dim, end=special.first_timestamp)
        lowest = rf.where(is_first, size, rf.where(has_ended, special.end, 0))
        others = rf.where(rf.compare_bc(rf.range_over_dim(other_dim), ">=", lowest), others, IMPOSSIBLE)
        # Many neighbouring time stamps share the probability that it is time for one, so their sum counts.
        is_time = rf.reduce_logsumexp(times, axis=time_dim) > rf.reduce_max(others, axis=other_dim)
        others = rf.where(is_time, IMPOSSIBLE, others)
        logits, _ = rf.concat((others, other_dim), (times, time_dim), out_dim=vocab_dim)
        return logits, rf.State(count=state.count, in_segment=in_segment, timestamp=timestamp)
