"""Edit distances between sequences of words, phonemes or any other tokens."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import numpy as np

from returnn_tf.native_ops import edit_distance

__all__ = ["edit_distances"]

_Sequences = Sequence[Sequence[Hashable]]


def edit_distances(hypotheses: _Sequences, references: _Sequences) -> np.ndarray:
    """The Levenshtein distance of each pair."""
    ids: dict[Hashable, int] = {}

    def padded(sequences: _Sequences) -> tuple[np.ndarray, np.ndarray]:
        lengths = np.array([len(sequence) for sequence in sequences], np.int32)
        values = np.zeros((len(sequences), lengths.max(initial=0)), np.int32)
        for row, sequence in zip(values, sequences, strict=True):
            row[: len(sequence)] = [ids.setdefault(token, len(ids)) for token in sequence]
        return values, lengths

    return edit_distance(*padded(hypotheses), *padded(references)).numpy()
