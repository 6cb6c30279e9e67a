"""Where a clip has sound, and where its pauses are."""

from __future__ import annotations

import numpy as np
import scipy.ndimage

__all__ = ["Loudness"]

_STEP = 0.01  # seconds
_PAUSE_STEPS = 10
_MOST_DECIBELS = 60  # What lies further below the peak is silence all the same.
_STEADY_DECIBELS = 4


class Loudness:
    """The level of each hundredth of a second. All times are in seconds."""

    def __init__(self, samples: np.ndarray, sample_rate: int) -> None:
        step = round(sample_rate * _STEP)
        # Differences weigh the frequencies of speech above an offset and a hum.
        changes = np.diff(samples.astype(float), prepend=samples[0])
        power = np.square(np.pad(changes, (0, -len(changes) % step), "symmetric")).reshape(-1, step).mean(axis=1)
        self._levels = _decibels(power)
        self._smooth = _decibels(scipy.ndimage.uniform_filter1d(power, _PAUSE_STEPS))
        peak = self._smooth.max()
        floor = max(np.percentile(self._smooth, 10), peak - _MOST_DECIBELS)
        self._is_sound = self._levels > floor + (peak - floor) / 4
        self.is_steady = bool(peak - floor < _STEADY_DECIBELS)
        """Whether the level never changes as that of speech does: this is silence, a tone, or even noise."""

    def trimmed(self, start: float, end: float) -> tuple[float, float]:
        """That stretch without the silence at its ends, unless it is all silence."""
        first = round(start / _STEP)
        if not len(sounds := np.flatnonzero(self._is_sound[first : round(end / _STEP)])):
            return float(start), float(end)
        return float(max(start, (first + sounds[0]) * _STEP)), float(min(end, (first + sounds[-1] + 1) * _STEP))

    def quietest(self, start: float, end: float) -> float:
        """The best place for a cut in that stretch."""
        first = min(max(round(start / _STEP), 0), len(self._smooth) - 1)
        return float(first + self._smooth[first : max(round(end / _STEP), first + 1)].argmin()) * _STEP

    def sound_after(self, time: float) -> float:
        """For how long there is sound after `time`."""
        return float(self._is_sound[round(time / _STEP) :].sum()) * _STEP


def _decibels(power: np.ndarray) -> np.ndarray:
    return 10 * np.log10(np.maximum(power, 1e-12))
