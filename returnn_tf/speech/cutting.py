"""Cut a recording of any length into clips like those that a model was trained on, holding only a window of it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import scipy.ndimage

from returnn_tf.speech.loudness import STEP, Loudness

__all__ = ["ClipLengths", "Piece", "filled", "likeliest_pieces", "pieces"]

_WINDOW_CLIPS, _LEAST_WINDOW_SECONDS = 5, 30
_MOST_OVERLAP_SECONDS = 1.5
_SILENCE_KEPT_SECONDS = 0.3
_SHORTEST_SECONDS = 0.4
# A place is judged by its share of silence within each of these spans. The first says whether it is in a pause at all.
_PAUSE_SECONDS = 0.2, 0.4, 0.5
_PAUSE_SHARE = 0.7
# The cost of a plan: for each cut, by how far its share of silence is below this one, and for each piece, the square of
# the logarithm of its length in usual lengths.
_FREE_SHARE, _CUT_COST = 0.87, 12.0
_OVERLAP_COST, _UNWANTED_COST = 2.0, 10.0
# For `likeliest_pieces`. Trying longer runs of pieces takes more time, and gains nothing.
_MOST_JOINED, _PIECES_AT_ONCE = 4, 32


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
        cost: How bad a place for a cut that is, on the scale of a log probability. Negative in a clear pause.
    """

    samples: np.ndarray
    start: float
    end: float
    cut: float
    cost: float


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
    *,
    at_all_pauses: bool = False,
) -> Iterator[Piece]:
    """The clips of a recording. They are cut in pauses if possible, and otherwise overlap. Long silences are left out.

    Args:
        blocks: Its mono samples, in blocks of any size.
        sample_rate: In hertz.
        lengths: No piece is longer than the longest.
        is_wanted: Says of some times whether a cut should fall there.
        at_all_pauses: Cut wherever there is a pause, however short the pieces get.
    """
    step, blocks = round(sample_rate * STEP), iter(blocks)
    size = round(max(_WINDOW_CLIPS * lengths.longest, _LEAST_WINDOW_SECONDS) / STEP)
    planner = _Planner(lengths, step / sample_rate, at_all_pauses)
    waiting, done, overlap = np.zeros(0, np.float32), 0, 0
    while len(waiting := filled(waiting, blocks, size * step + 1)):
        window, is_last = waiting[: size * step], len(waiting) <= size * step
        loudness = Loudness(window, sample_rate)
        times = (done + np.arange(len(loudness))) * step / sample_rate
        plan = planner.plan(loudness, overlap, is_wanted(times) if is_wanted else None)
        # What lies near the end of the window is planned again, with what follows it.
        settled = len(loudness) if is_last else size - planner.longest
        used = settled
        for start, cut, end, cost in plan:
            if cut > settled:
                used = min(start, used)
                break
            low, middle, high = ((done * step + min(at * step, len(window))) / sample_rate for at in (start, cut, end))
            yield Piece(window[start * step : end * step].copy(), low, high, middle, cost)
            overlap = end - cut
        if is_last:
            return
        done, waiting = done + used, waiting[used * step :]


def likeliest_pieces(
    blocks: Iterable[np.ndarray],
    sample_rate: int,
    lengths: ClipLengths,
    score: Callable[[Sequence[np.ndarray]], Sequence[float]],
) -> Iterator[Piece]:
    """Like `pieces`, but the model decides in which pauses to cut: where the sum of its scores is highest.

    A model that knows only single short utterances needs that, since loudness does not tell a pause within an utterance
    from one after it. `score` gives the log probability of each clip's best hypothesis. It hears everything about
    six times.
    """
    parts, waiting = pieces(blocks, sample_rate, lengths, at_all_pauses=True), list[Piece]()
    scores: dict[tuple[float, float], float] = {}
    while waiting := [*waiting, *(new := list(itertools.islice(parts, _PIECES_AT_ONCE)))]:
        options = dict(_runs(waiting, lengths.longest))
        unheard = [piece for piece in options.values() if (piece.start, piece.end) not in scores]
        heard = score([piece.samples for piece in unheard]) if unheard else []
        scores = {span: value for span, value in scores.items() if span[0] >= waiting[0].start}
        scores |= {(piece.start, piece.end): value for piece, value in zip(unheard, heard, strict=True)}
        best: dict[int, tuple[float, list[tuple[int, int]]]] = {0: (0.0, [])}
        for (first, stop), piece in options.items():
            total = best[first][0] + scores[piece.start, piece.end] - piece.cost
            if stop not in best or total > best[stop][0]:
                best[stop] = total, [*best[first][1], (first, stop)]
        # The last choices may change with what follows.
        settled = len(waiting) - (2 * _MOST_JOINED if len(new) == _PIECES_AT_ONCE else 0)
        runs = [run for run in best[len(waiting)][1] if run[1] <= settled]
        yield from (options[run] for run in runs)
        waiting = waiting[runs[-1][1] :]


def _runs(parts: Sequence[Piece], longest: float) -> Iterator[tuple[tuple[int, int], Piece]]:
    """The pieces that adjoining `parts` make up, each with the start and the stop of its parts."""
    for first, piece in enumerate(parts):
        yield (first, first + 1), piece
        for index, part in enumerate(parts[first + 1 : first + _MOST_JOINED], first + 1):
            if part.start != piece.end or part.end - piece.start > longest:
                break
            piece = part._replace(samples=np.concatenate([piece.samples, part.samples]), start=piece.start)
            yield (first, index + 1), piece


class _Planner:
    """Works in the steps of `Loudness`."""

    def __init__(self, lengths: ClipLengths, step_seconds: float, at_all_pauses: bool) -> None:
        self.longest, self._at_all_pauses = int(lengths.longest / step_seconds), at_all_pauses
        self._overlap = min(self.longest // 6, round(_MOST_OVERLAP_SECONDS / STEP))
        self._usual = min(lengths.usual / STEP, 0.75 * self.longest)
        self._spacing = min(self.longest // 8, round(_PAUSE_SECONDS[0] / STEP))
        self._shortest = min(self.longest // 4, round(_SHORTEST_SECONDS / STEP))

    def plan(
        self, loudness: Loudness, overlap: int, is_wanted: np.ndarray | None
    ) -> Iterator[tuple[int, int, int, float]]:
        """The start, cut, end and cost of each piece. An earlier piece has gone `overlap` steps beyond its cut."""
        silence, is_silent = loudness.silence()
        share = np.mean([_mean_around(silence, span) for span in _PAUSE_SECONDS], axis=0)
        is_pause = _mean_around(1.0 * is_silent, _PAUSE_SECONDS[0]) >= _PAUSE_SHARE
        is_pause &= is_silent & (share >= _PAUSE_SHARE)
        costs = _CUT_COST * (_FREE_SHARE - share) + np.where(is_pause, 0, _OVERLAP_COST)
        if is_wanted is not None:
            costs += np.where(is_wanted, 0, _UNWANTED_COST)
        # Each pause has one best place, about in its middle. A second cut there must gain nothing.
        pauses, count = scipy.ndimage.label(is_pause)
        centred = costs - 0.1 * _mean_around(silence, 3 * _PAUSE_SECONDS[-1])
        best = np.ravel(scipy.ndimage.minimum_position(centred, pauses, range(1, count + 1))).astype(int)
        is_best = np.isin(np.arange(len(costs)), best)
        plan_costs = np.where(is_pause & ~is_best, costs + _CUT_COST, costs)
        if self._at_all_pauses:
            plan_costs = np.where(is_best, costs - _CUT_COST, plan_costs)
        margins = np.where(is_pause, 0, self._overlap)
        is_kept = scipy.ndimage.maximum_filter1d(~loudness.long_silences(), 2 * round(_SILENCE_KEPT_SECONDS / STEP) + 1)
        for (stretch,) in scipy.ndimage.find_objects(scipy.ndimage.label(is_kept)[0]):
            shared = 0 if stretch.start else min(2 * overlap, stretch.stop)
            for start, cut, end in self._pieces(stretch.start, stretch.stop, shared, plan_costs, margins):
                yield start, cut, end, float(costs[cut]) if cut < stretch.stop else 0.0

    def _pieces(
        self, start: int, stop: int, shared: int, costs: np.ndarray, margins: np.ndarray
    ) -> Iterator[tuple[int, int, int]]:
        """The cheapest plan for a stretch, whose first `shared` steps an earlier piece has too. Dynamic programming."""
        cells = range(start, stop, self._spacing)
        inner = np.array([cell + costs[cell : min(cell + self._spacing, stop)].argmin() for cell in cells], int)
        cuts, margins = np.array([start, *inner, stop]), np.array([0, *margins[inner], 0])
        starts, ends = cuts - margins, cuts + margins
        ends[0] += shared
        own_costs = np.array([0, *costs[inner], 0])
        totals, sources = np.zeros(len(cuts)), np.zeros(len(cuts), int)
        for index in range(1, len(cuts)):
            sizes = np.maximum(ends[index] - starts[:index], 1)
            # No step is in more than two pieces.
            is_apart = (ends[:index] <= starts[index]) & (cuts[index] - cuts[:index] >= self._shortest)
            is_apart[0] |= index == len(cuts) - 1
            excess = np.log(sizes / self._usual).clip(0 if self._at_all_pauses else None, np.inf)
            options = np.where(is_apart & (sizes <= self.longest), totals[:index] + excess**2, np.inf)
            sources[index] = options.argmin()
            totals[index] = options[sources[index]] + own_costs[index]
        path = [len(cuts) - 1]
        while path[-1]:
            path.append(sources[path[-1]])
        for before, index in itertools.pairwise(reversed(path)):
            yield int(starts[before]), int(cuts[index]), int(ends[index])


def _mean_around(values: np.ndarray, seconds: float) -> np.ndarray:
    return scipy.ndimage.uniform_filter1d(values, round(seconds / STEP))
