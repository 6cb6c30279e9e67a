"""Where a clip has sound, and where its pauses are."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np
import scipy.ndimage

__all__ = ["STEP", "Loudness"]

STEP = 0.01  # seconds
_PAUSE_STEPS = 10
_MOST_DECIBELS = 60  # What lies further below the peak is silence all the same.
_STEADY_DECIBELS, _EMPTY_DECIBELS = 4, 2.5
# Hiss hides a voice in the whole level, but not from 300 to 1200 Hz. In so narrow a band, mere noise wavers more.
_VOICE_BINS, _STEADY_VOICE_DECIBELS = slice(3, 13), 8
_LEAST_STEADY_STEPS = 30  # One vowel may fill a shorter clip.
_CLICK_STEPS, _WORD_STEPS = 5, 10  # What is shorter is a click; what a word has at least.
_PAUSE_IN_WORD_SECONDS, _REACH_SECONDS = 0.2, 0.8
_CONTEXT_STEPS, _LONG_SILENCE_STEPS = 300, 121
# A pause lies this share of the way from the speech around it down to the noise, within these limits in decibels.
_PAUSE_DEPTH, _PAUSE_DECIBELS = 0.65, (8, 32)
_MOST_DECIBELS_BETWEEN_VOICES, _WEAKEST_SOUND_DECIBELS = 15, 18


class Loudness:
    """The level of each hundredth of a second. All times are in seconds."""

    def __init__(self, samples: np.ndarray, sample_rate: int) -> None:
        step = round(sample_rate * STEP)
        # Differences weigh the frequencies of speech above an offset and a hum.
        changes = np.diff(samples.astype(float), prepend=samples[0])
        power = np.square(_in_steps(changes, step)).mean(axis=1)
        self._levels = _decibels(power)
        self._smooth = _smooth_decibels(power)
        spectra = np.fft.rfft(_in_steps(samples, step) * np.hanning(step))[:, _VOICE_BINS]
        # The last term covers what leaks into the band from a tone outside it.
        self._voice = _smooth_decibels(np.square(np.abs(spectra)).sum(axis=1) / step**2 + power / 1000)
        peak = self._smooth.max()
        floor = max(np.percentile(self._smooth, 10), peak - _MOST_DECIBELS)
        self._is_sound = self._levels > floor + (peak - floor) / 4
        has_voice = np.ptp(self._voice) >= _STEADY_VOICE_DECIBELS
        self.is_steady = bool(peak - floor < _STEADY_DECIBELS and not has_voice)
        """Whether the level never changes as that of speech does: this is silence, a tone, or even noise."""
        is_telling = len(power) >= _LEAST_STEADY_STEPS or not power.any()
        self.is_empty = bool(is_telling and np.ptp(self._smooth) < _EMPTY_DECIBELS and not has_voice)
        """Whether it is so steady that not even the faintest word can be in it."""

    def __len__(self) -> int:
        return len(self._levels)

    def silence(self) -> tuple[np.ndarray, np.ndarray]:
        """For each step how silent it is, from 0 to 1, and whether it is too far below the speech to be a part of it.

        Each voice is measured against its own level.
        """
        half = _CONTEXT_STEPS // 2
        before, after = (
            scipy.ndimage.maximum_filter1d(self._smooth, _CONTEXT_STEPS + 1, origin=side * half) for side in (1, -1)
        )
        speech = np.maximum(np.minimum(before, after), np.maximum(before, after) - _MOST_DECIBELS_BETWEEN_VOICES)
        noise = scipy.ndimage.minimum_filter1d(self._smooth, _CONTEXT_STEPS + 1)
        depth = np.clip(_PAUSE_DEPTH * (speech - noise), *_PAUSE_DECIBELS)
        below = speech - scipy.ndimage.median_filter(self._levels, _CLICK_STEPS + 2)
        return np.clip(2 * below / depth - 1, 0, 1), below > np.maximum(depth, _WEAKEST_SOUND_DECIBELS)

    def long_silences(self) -> np.ndarray:
        """For each step, whether it is in more than a second of steady sound far below the loudest, or of nothing."""
        levels = np.stack([self._smooth, self._voice])
        high = scipy.ndimage.maximum_filter1d(levels, _LONG_SILENCE_STEPS)
        spread, voice_spread = high - scipy.ndimage.minimum_filter1d(levels, _LONG_SILENCE_STEPS)
        is_steady = (spread < _STEADY_DECIBELS) & (voice_spread < _STEADY_VOICE_DECIBELS)
        is_middle = is_steady & (high[0] < self._smooth.max() - _MOST_DECIBELS_BETWEEN_VOICES)
        return scipy.ndimage.maximum_filter1d(is_middle | self.is_empty, _LONG_SILENCE_STEPS)

    def around(self, spans: Sequence[tuple[float, float]], seconds: float) -> list[tuple[float, float]]:
        """The sound that belongs to each of the consecutive `spans` of words, in a clip of `seconds`.

        A model may place a word in the pause before or after it. So the words part at quiet points that leave each of
        them some sound, and each then takes the sound that is nearest.
        """
        is_sound = self._is_sound | (self._levels > self._smooth.max() - _WEAKEST_SOUND_DECIBELS)
        sounds = np.flatnonzero(scipy.ndimage.binary_opening(is_sound, np.ones(_CLICK_STEPS))) * STEP
        limits, starts = [0.0], [*(start for start, _ in spans), seconds]
        for (_, end), start, next_start in zip(spans, starts[1:], starts[2:], strict=False):
            between = sounds[(sounds >= limits[-1]) & (sounds < next_start)][_WORD_STEPS:-_WORD_STEPS]
            low, high = np.clip(between[[0, -1]], end, start) if len(between) else (end, start)
            limits.append(min(max(self.quietest(low, high), end), start))
        pairs = zip(spans, itertools.pairwise([*limits, seconds]), strict=False)
        return [
            _nearest_sound(sounds[(sounds >= low) & (sounds + STEP / 2 < high)], *span) for span, (low, high) in pairs
        ]

    def trimmed(self, start: float, end: float) -> tuple[float, float]:
        """That stretch without the silence at its ends, unless it is all silence."""
        first = round(start / STEP)
        if not len(sounds := np.flatnonzero(self._is_sound[first : round(end / STEP)])):
            return float(start), float(end)
        return float(max(start, (first + sounds[0]) * STEP)), float(min(end, (first + sounds[-1] + 1) * STEP))

    def quietest(self, start: float, end: float) -> float:
        """The best place for a cut in that stretch."""
        first = min(max(round(start / STEP), 0), len(self._smooth) - 1)
        return float(first + self._smooth[first : max(round(end / STEP), first + 1)].argmin()) * STEP

    def spread(self, start: float, end: float, count: int) -> np.ndarray:
        """So many times in that stretch, with equal amounts of sound between them."""
        if not len(sounds := np.flatnonzero(self._is_sound[round(start / STEP) : round(end / STEP)])):
            return np.linspace(start, end, count + 2)[1:-1]
        return start + STEP * np.quantile(sounds, np.linspace(0, 1, count + 2)[1:-1])

    def sound_after(self, time: float) -> float:
        """For how long there is sound after `time`."""
        return float(self._is_sound[round(time / STEP) :].sum()) * STEP


def _nearest_sound(sounds: np.ndarray, start: float, end: float) -> tuple[float, float]:
    """Where those `sounds` start and end that no pause parts from the ones in that span, or nearest to it."""
    if not len(sounds):
        return float(start), float(end)
    runs = np.cumsum(np.diff(sounds, prepend=sounds[0]) > _PAUSE_IN_WORD_SECONDS)
    first, last = (np.abs(sounds - time).argmin() for time in (start, end))
    own = sounds[(runs >= runs[first]) & (runs <= runs[last])]
    low, high = max(own[0], sounds[first] - _REACH_SECONDS), min(own[-1], sounds[last] + _REACH_SECONDS)
    return float(low), float(high + STEP)


def _in_steps(samples: np.ndarray, step: int) -> np.ndarray:
    return np.pad(samples, (0, -len(samples) % step), "symmetric").reshape(-1, step)


def _smooth_decibels(power: np.ndarray) -> np.ndarray:
    return _decibels(scipy.ndimage.uniform_filter1d(power, _PAUSE_STEPS))


def _decibels(power: np.ndarray) -> np.ndarray:
    return 10 * np.log10(np.maximum(power, 1e-12))
