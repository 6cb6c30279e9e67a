"""What became of an epoch's sequences."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

__all__ = ["EpochStats", "LengthStats"]


@dataclass
class LengthStats:
    """The frames of one data key in the rows of batches."""

    num_rows: int = 0
    total: int = 0
    longest: int = 0

    def add(self, lengths: np.ndarray) -> None:
        self.num_rows += len(lengths)
        self.total += int(lengths.sum())
        self.longest = max(self.longest, int(lengths.max()))


@dataclass
class EpochStats:
    """What became of the sequences of one epoch. The counts are final once its last batch has been taken.

    Args:
        num_seqs: All sequences that the dataset gave, the dropped ones too.
        num_chunks: The chunks that they were cut into, or 0 without chunking.
        num_batches: The batches that were made.
        num_frames: The frames of all data keys in use, without padding.
        num_padded_frames: The frames of padding.
        dropped: How many were dropped, by unit (such as "sequence") and reason.
        lengths: How long this worker's sequences or chunks were, by data key.

    Example:
        >>> from returnn_tf.datasets import EpochStats
        >>> stats = EpochStats(num_seqs=4, num_batches=1, num_frames=9, num_padded_frames=3)
        >>> stats.drop(1, "sequence", "over max_seq_length")
        >>> print(stats)
        3 sequences in 1 batch, 25.0% padding, dropped 1 sequence over max_seq_length
    """

    num_seqs: int = 0
    num_chunks: int = 0
    num_batches: int = 0
    num_frames: int = 0
    num_padded_frames: int = 0
    dropped: Counter[tuple[str, str]] = field(default_factory=Counter)
    lengths: dict[str, LengthStats] = field(default_factory=dict, compare=False)

    def drop(self, count: int, unit: str, reason: str) -> None:
        """Note that `count` of a `unit`, such as "sequence", were left out for `reason`."""
        if count:
            self.dropped[unit, reason] += int(count)

    @property
    def num_dropped_seqs(self) -> int:
        """The whole sequences that were left out, for any reason."""
        return sum(count for (unit, _), count in self.dropped.items() if unit == "sequence")

    @property
    def padding_share(self) -> float:
        """The share of padding among the frames of all batches, from 0 to 1."""
        return self.num_padded_frames / max(self.num_frames + self.num_padded_frames, 1)

    def __str__(self) -> str:
        chunks = f" as {_count(self.num_chunks, 'chunk')}" if self.num_chunks else ""
        dropped = ", ".join(f"{_count(count, unit)} {reason}" for (unit, reason), count in self.dropped.items())
        return (
            f"{_count(self.num_seqs - self.num_dropped_seqs, 'sequence')}{chunks} in "
            f"{_count(self.num_batches, 'batch')}, {self.padding_share:.1%} padding, dropped {dropped or 'none'}"
        )


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 'es' if noun.endswith('ch') else 's'}"
