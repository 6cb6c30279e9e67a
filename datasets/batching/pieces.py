"""Stretches of sequences: what chunking cuts, filters drop and batches are made of."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from returnn_tf.datasets.core.reader import Lengths

__all__ = ["Pieces"]


@dataclass(frozen=True)
class Pieces:
    """Piece i is `counts[key][i]` frames from `starts[key][i]` on of the sequence at position `seqs[i]`."""

    seqs: np.ndarray
    starts: Lengths
    counts: Lengths

    @classmethod
    def whole(cls, first_seq: int, lengths: Lengths) -> Pieces:
        """One piece for each sequence of a block."""
        seqs = first_seq + np.arange(len(next(iter(lengths.values()))))
        return cls(seqs, dict.fromkeys(lengths, np.zeros_like(seqs)), lengths)

    def widened(self, context: Mapping[str, tuple[int, int]]) -> Pieces:
        """With more frames on the left and on the right for some keys."""
        return Pieces(
            self.seqs,
            self.starts | {key: self.starts[key] - left for key, (left, _) in context.items()},
            self.counts | {key: self.counts[key] + sum(sides) for key, sides in context.items()},
        )

    def __len__(self) -> int:
        return len(self.seqs)

    def __getitem__(self, chosen: slice | np.ndarray) -> Pieces:
        return Pieces(
            self.seqs[chosen],
            {key: starts[chosen] for key, starts in self.starts.items()},
            {key: counts[chosen] for key, counts in self.counts.items()},
        )

    def __add__(self, other: Pieces) -> Pieces:
        return Pieces(
            np.concatenate([self.seqs, other.seqs]),
            {key: np.concatenate([starts, other.starts[key]]) for key, starts in self.starts.items()},
            {key: np.concatenate([counts, other.counts[key]]) for key, counts in self.counts.items()},
        )
