"""Cut a recording of any length into clips like those that a model was trained on, holding only a window of it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import scipy.ndimage

from returnn_tf.speech.loudness import STEP, Loudness

__all__ = ["ClipLengths", "Piece", "filled", "pieces"]

_WINDOW_CLIPS, _LEAST_WINDOW_SECONDS = 5, 30
_MOST_OVERLAP_SECONDS = 1.5
_SILENCE_KEPT_SECONDS = 0.3
# A place is judged by its share of silence within each of these spans. The first says whether it is in a pause at all.
_PAUSE_SECONDS = 0.2, 0.4, 0.8
_PAUSE_SHARE = 0.85
# The cost of a plan: for each cut, by how far its share of silence is below this one, and for each piece, the square of
# the logarithm of its length in usual lengths.
_FREE_SHARE, _CUT_COST = 0.8, 8.0
_OVERLAP_COST, _UNWANTED_COST = 2.0, 10.0


class ClipLengths(NamedTuple):
    """In seconds."""

    usual: float
    longest: float


class Piece(NamedTuple):
    """A clip of a recording. All times are seconds from the recording's start.

    Attributes:
        samples: From `start` to `end`.
        start: Before the `end` of the previous piece if there was no pause to cut at.
        end: Of the samples.
        cut: Where the next piece takes over. Before `end` if that overlaps this one.
    """

    samples: np.ndarray
    start: float
    end: float
    cut: float


def filled(samples: np.ndarray, blocks: Iterator[np.ndarray], size: int) -> np.ndarray:
    """`samples` and as many of the next blocks as make up `size` samples, if there are so many."""
    parts, count = [samples], len(samples)
    while count < size and (block := next(blocks, None)) is not None:
        parts.append(block)
        count += len(block)
    return np.concatenate(parts) if len(parts) > 1 else samples


def pieces(
    blocks: Iterable[np.ndarray],
    sample_rate: int,
    lengths: ClipLengths,
    is_wanted: Callable[[np.ndarray], np.ndarray] | None = None,
) -> Iterator[Piece]:
    """The clips of a recording. They are cut in pauses if possible, and otherwise overlap. Long silences are left out.

    Args:
        blocks: Its mono samples, in blocks of any size.
        sample_rate: In hertz.
        lengths: No piece is longer than the longest.
        is_wanted: Says of some times whether a cut should fall there.
    """
    step, blocks = round(sample_rate * STEP), iter(blocks)
    size = round(max(_WINDOW_CLIPS * lengths.longest, _LEAST_WINDOW_SECONDS) / STEP)
    planner = _Planner(lengths, step / sample_rate)
    waiting, done, overlap = np.zeros(0, np.float32), 0, 0
    while len(waiting := filled(waiting, blocks, size * step + 1)):
        window, is_last = waiting[: size * step], len(waiting) <= size * step
        loudness = Loudness(window, sample_rate)
        times = (done + np.arange(len(loudness))) * step / sample_rate
        plan = planner.plan(loudness, overlap, is_wanted(times) if is_wanted else None)
        # What lies near the end of the window is planned again, with what follows it.
        settled = len(loudness) if is_last else size - planner.longest
        used = settled
        for start, cut, end in plan:
            if cut > settled:
                used = min(start, used)
                break
            first, last = done * step + start * step, done * step + min(end * step, len(window))
            times = np.array([first, last, min((done + cut) * step, last)]) / sample_rate
            yield Piece(window[start * step : end * step].copy(), *times.tolist())
            overlap = end - cut
        if is_last:
            return
        done, waiting = done + used, waiting[used * step :]


class _Planner:
    """Works in the steps of `Loudness`."""

    def __init__(self, lengths: ClipLengths, step_seconds: float) -> None:
        self.longest = int(lengths.longest / step_seconds)
        self._overlap = min(self.longest // 6, round(_MOST_OVERLAP_SECONDS / STEP))
        self._usual = min(lengths.usual / STEP, 0.75 * self.longest)
        self._spacing = max(min(self.longest // 8, round(_PAUSE_SECONDS[0] / STEP)), 1)

    def plan(self, loudness: Loudness, overlap: int, is_wanted: np.ndarray | None) -> Iterator[tuple[int, int, int]]:
        """The start, cut and end of each piece. So many steps at the start are the `overlap` of an earlier one."""
        silence, is_silent = loudness.silence()
        shares = [scipy.ndimage.uniform_filter1d(silence, round(span / STEP)) for span in _PAUSE_SECONDS]
        is_pause = scipy.ndimage.uniform_filter1d(1.0 * is_silent, round(_PAUSE_SECONDS[0] / STEP)) >= _PAUSE_SHARE
        costs = _CUT_COST * (_FREE_SHARE - np.mean(shares, axis=0)) + np.where(is_pause, 0, _OVERLAP_COST)
        if is_wanted is not None:
            costs += np.where(is_wanted, 0, _UNWANTED_COST)
        # A second cut in the same pause must gain nothing.
        pauses, count = scipy.ndimage.label(is_pause)
        best = np.ravel(scipy.ndimage.minimum_position(costs, pauses, range(1, count + 1))).astype(int)
        costs = np.where(is_pause & ~np.isin(np.arange(len(costs)), best), costs + _CUT_COST, costs)
        margins = np.where(is_pause, 0, self._overlap)
        kept = 2 * round(_SILENCE_KEPT_SECONDS / STEP) + 1
        is_kept = scipy.ndimage.maximum_filter1d(~loudness.long_silences(), kept)
        for (stretch,) in scipy.ndimage.find_objects(scipy.ndimage.label(is_kept)[0]):
            first = min(overlap, stretch.stop) if stretch.start == 0 else stretch.start
            yield from self._pieces(stretch.start, first, stretch.stop, costs, margins)

    def _pieces(
        self, start: int, first: int, stop: int, costs: np.ndarray, margins: np.ndarray
    ) -> Iterator[tuple[int, int, int]]:
        """The cheapest plan from `start` to `stop`, with no cut before `first`, by dynamic programming."""
        cells = range(first + self._overlap + 1, stop - self._overlap - self._spacing, self._spacing)
        inner = np.array([cell + costs[cell : cell + self._spacing].argmin() for cell in cells], int)
        cuts = np.array([first, *inner, stop])
        starts, ends = np.array([start, *inner - margins[inner]]), np.array([first, *inner + margins[inner], stop])
        own_costs = np.array([0, *costs[inner], 0])
        totals, sources = np.zeros(len(cuts)), np.zeros(len(cuts), int)
        for index in range(1, len(cuts)):
            sizes = ends[index] - starts[:index]
            fits = (sizes <= self.longest) & (cuts[:index] + self._overlap <= cuts[index])
            fits[0] |= len(cuts) == 2 or stop - start <= self._overlap
            options = np.where(fits, totals[:index] + np.log(np.maximum(sizes, 1) / self._usual) ** 2, np.inf)
            sources[index] = options.argmin()
            totals[index] = options[sources[index]] + own_costs[index]
        path = [len(cuts) - 1]
        while path[-1]:
            path.append(sources[path[-1]])
        for before, index in itertools.pairwise(reversed(path)):
            yield int(starts[before]), int(cuts[index]), int(ends[index])
