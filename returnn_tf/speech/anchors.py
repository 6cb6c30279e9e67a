"""Roughly where the words of a long text are spoken, by comparing its letters with those that a model has heard."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from rapidfuzz.distance import Levenshtein

from returnn_tf.speech.seams import middle
from returnn_tf.speech.transcript import Word

__all__ = ["Anchors"]


class Anchors:
    """Places the `known` words by the `heard` ones, of which there is at least one.

    Attributes:
        times: The middle of each known word in seconds, never falling.
    """

    def __init__(self, known: Sequence[str], heard: Sequence[Word]) -> None:
        (text, bounds), (heard_text, heard_bounds) = _letters(known), _letters([word.text for word in heard])
        # For each known letter, the place of the heard one that it stands for.
        places, is_equal = np.zeros(len(text)), np.zeros(len(text), bool)
        for edit in Levenshtein.opcodes(text, heard_text):
            start, stop = edit.src_start, edit.src_end
            places[start:stop] = np.linspace(edit.dest_start, edit.dest_end, stop - start, endpoint=False)
            is_equal[start:stop] = edit.tag == "equal"
        centres, heard_centres = ((each[:-1] + each[1:]) // 2 for each in (bounds, heard_bounds))
        self.times = np.interp(places[centres], heard_centres, list(map(middle, heard)))
        # A word is confirmed if it was heard with the spaces on both its sides, and nothing in between.
        is_whole = places[bounds[1:]] - places[bounds[:-1]] == np.diff(bounds)
        is_confirmed = is_whole & np.logical_and.reduceat(is_equal[:-1], bounds[:-1]) & is_equal[bounds[1:]]
        self._is_sure_gap = np.append(True, is_confirmed) & np.append(is_confirmed, True)

    def is_between_confirmed_words(self, times: np.ndarray) -> np.ndarray:
        """For each time, whether it is sure which words come before it, and which after."""
        return self._is_sure_gap[np.searchsorted(self.times, times)]


def _letters(words: Sequence[str]) -> tuple[str, np.ndarray]:
    """The words without case and punctuation, with a space before each and at the end, and the places of the spaces."""
    bare = ["".join(filter(str.isalnum, word.casefold())) for word in words]
    return " ".join(["", *bare, ""]), np.cumsum([0, *(len(word) + 1 for word in bare)])
