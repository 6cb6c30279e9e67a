"""Join the words of consecutive pieces of a recording, so that each is there once."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence

import numpy as np

from returnn_tf.speech.transcript import Word

__all__ = ["extend_over_seam", "in_order", "middle", "shifted"]

_EDGE_SHARE = 0.2  # of an overlap: near its ends, one of the pieces may have heard a part of a word
_TOLERANCE_SECONDS = 0.25
_SHORTEST_SECONDS = 0.001


def middle(word: Word) -> float:
    return (word.start + word.end) / 2


def shifted(words: Iterable[Word], seconds: float) -> list[Word]:
    return [dataclasses.replace(word, start=word.start + seconds, end=word.end + seconds) for word in words]


def extend_over_seam(words: list[Word], following: Sequence[Word], start: float, end: float) -> None:
    """Add the words of a piece that begins at `start` to those of the earlier ones, of which the last had this `end`.

    Where both have heard the same stretch, they change over at a word that both have, or else between words.
    """
    if start >= end:
        words += following
        return
    first = len(words)
    while first and words[first - 1].end > start:
        first -= 1
    before, after = words[first:], [word for word in following if word.start < end]
    low, high = start + _EDGE_SHARE * (end - start), end - _EDGE_SHARE * (end - start)
    if shared := [(i, j) for i, j in _shared(before, after) if low <= middle(before[i]) <= high]:
        i, j = min(shared, key=lambda pair: abs(middle(before[pair[0]]) - (start + end) / 2))
        words[first + i + 1 :] = following[j + 1 :]
        return
    times = np.linspace(low, high, 41)
    middles = np.array([start, end, *map(middle, [*before, *after])])
    seam = times[np.abs(times[:, None] - middles).min(axis=1).argmax()]
    words[first:] = [word for word in before if middle(word) < seam]
    words += [word for word in following if middle(word) >= seam]


def in_order(words: Sequence[Word]) -> list[Word]:
    """In whole milliseconds, each with a duration, and none before the end of the one before it."""
    result: list[Word] = []
    for word, following in zip(words, [*words[1:], None], strict=False):
        start = round(max(word.start, result[-1].end if result else 0), 3)
        end = min(word.end, (word.end + following.start) / 2) if following else word.end
        end = round(max(end, start + _SHORTEST_SECONDS), 3)
        result.append(Word(word.text, float(start), float(end), round(word.confidence, 4)))
    return result


def _shared(before: Sequence[Word], after: Sequence[Word]) -> list[tuple[int, int]]:
    """The places of equal words that are each other's nearest in time."""
    if not (before and after):
        return []
    distances = np.abs(np.subtract.outer(list(map(middle, before)), list(map(middle, after))))
    return [
        (i, j)
        for i, j in enumerate(distances.argmin(axis=1).tolist())
        if distances[:, j].argmin() == i and distances[i, j] <= _TOLERANCE_SECONDS and before[i].text == after[j].text
    ]
