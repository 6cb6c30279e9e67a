"""Work on samples in float64 a block at a time, so that a long clip costs little more memory than its result."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from returnn_tf.base.errors import UserError

__all__ = ["Signal", "in_blocks", "spans"]

_BLOCK_VALUES = 2**17
_MAX_FLOAT64_VALUES = 2**22


def spans(count: int, cost: int = 1) -> list[tuple[int, int]]:
    """The start and stop of each block among `count` rows, of which each takes `cost` values to compute."""
    step = max(_BLOCK_VALUES // cost, 1)
    return [(start, min(start + step, count)) for start in range(0, count, step)]


def in_blocks(compute: Callable[[int, int], np.ndarray], count: int, cost: int = 1) -> np.ndarray:
    """All `count` rows, where `compute(start, stop)` gives some. A result of over 32 MB is kept in float32."""
    (start, stop), *others = spans(count, cost)
    first = compute(start, stop)
    if not others:
        return first
    rows = np.empty((count, *first.shape[1:]), first.dtype if count * first[0].size <= _MAX_FLOAT64_VALUES else "f4")
    rows[:stop] = first
    for start, stop in others:
        rows[start:stop] = compute(start, stop)
    return rows


class Signal:
    """`samples`, [time] or [time, channels], after preemphasis and peak normalization. They stay as they are."""

    def __init__(self, samples: np.ndarray, preemphasis: float | None = None, peak_normalization: bool = False) -> None:
        self._samples, self._preemphasis, self._peak = samples, preemphasis, 1.0
        if peak_normalization:
            parts = (self.part(*span) for span in spans(len(samples))) if preemphasis else [samples]
            self._peak = max(max(float(part.max()), -float(part.min())) for part in parts) or 1.0

    def __len__(self) -> int:
        return len(self._samples)

    def part(self, start: int, stop: int) -> np.ndarray:
        """A new float64 array of the samples from `start` to before `stop`, with zeros outside the clip."""
        samples, part = self._samples, np.empty((stop - start, *self._samples.shape[1:]))
        first, last = max(start, 0), max(start, 0, min(stop, len(samples)))
        part[: first - start] = part[last - start :] = 0
        part[first - start : last - start] = samples[first:last]
        if self._preemphasis and (second := max(first, 1)) < last:
            part[second - start : last - start] -= self._preemphasis * samples[second - 1 : last - 1].astype(np.float64)
        if self._peak != 1:
            part /= self._peak
        return part

    def count_frames(self, size: int, step: int, center: bool = True) -> int:
        if (spare := len(self) + (size // 2 * 2 if center else 0) - size) < 0:
            raise UserError(f"its {len(self)} samples do not fill one window of {size}.")
        return spare // step + 1

    def frames(self, start: int, stop: int, size: int, step: int, center: bool = True) -> np.ndarray:
        """[stop - start, size]. With `center`, frame t lies around sample t * step."""
        first = start * step - (size // 2 if center else 0)
        samples = self.part(first, first + (stop - start - 1) * step + size)
        return np.lib.stride_tricks.sliding_window_view(samples, size)[::step]

    def map_frames(
        self, function: Callable[[np.ndarray], np.ndarray], size: int, step: int, center: bool = True
    ) -> np.ndarray:
        """One row for each frame, where `function` makes rows of some frames."""
        count = self.count_frames(size, step, center)
        return in_blocks(
            lambda start, stop: function(self.frames(start, stop, size, step, center)), count, max(size, step)
        )
