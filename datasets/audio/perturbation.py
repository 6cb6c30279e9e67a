"""Change the speed, tempo, pitch or loudness of samples, to make more of a training set."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import scipy.fft
import scipy.ndimage
import soxr
from numpy.random import RandomState

from returnn_tf.datasets.audio.signals import Signal, spans
from returnn_tf.datasets.audio.spectra import hann

__all__ = ["RandomPermute", "change_pitch", "change_speed", "change_tempo"]

_VOCODER_WINDOW = 2048
_VOCODER_OVERLAP = 4


def change_speed(samples: np.ndarray, factor: float) -> np.ndarray:
    """Play `factor` times as fast, which also raises the pitch."""
    return samples if factor == 1 else soxr.resample(samples, factor, 1)


def change_tempo(samples: np.ndarray, factor: float) -> np.ndarray:
    """Play `factor` times as fast at the same pitch, with a phase vocoder (Flanagan and Golden, 1966)."""
    signal, window, step = Signal(samples), hann(_VOCODER_WINDOW), _VOCODER_WINDOW // _VOCODER_OVERLAP
    count = signal.count_frames(len(window), step)

    def spectrum_of(start: int, stop: int) -> np.ndarray:
        real = scipy.fft.rfft(signal.frames(start, min(stop, count), len(window), step) * window)
        return np.pad(real, [(0, stop - start - len(real)), (0, 0)])

    times = np.arange(0, count, factor)
    joined = np.zeros((len(times) + _VOCODER_OVERLAP - 1, step))
    phase = np.angle(spectrum_of(0, 1))
    for start, stop in spans(len(times), len(window)):
        before, share = times[start:stop].astype(int), (times[start:stop] % 1)[:, None]
        spectrum = spectrum_of(first := min(before[0], count - 1), before[-1] + 2)
        magnitudes, advances = np.abs(spectrum), np.diff(np.angle(spectrum), axis=0)[before - first]
        magnitudes = (1 - share) * magnitudes[before - first] + share * magnitudes[before - first + 1]
        phases = phase + np.cumsum(advances, axis=0)
        frames, phase = scipy.fft.irfft(magnitudes * np.exp(1j * (phases - advances))) * window, phases[-1]
        for delay, part in enumerate(np.split(frames, _VOCODER_OVERLAP, axis=1)):
            joined[start + delay : stop + delay] += part
    # Row r is the sum over the frames r - 3 to r, of which the first and the last rows lack some.
    squares = (window**2).reshape(_VOCODER_OVERLAP, step)
    for row, values in enumerate(joined):
        weights = squares[max(row - len(times) + 1, 0) : row + 1].sum(axis=0)
        np.divide(values, weights, out=values, where=weights > 0)
    return _with_length(joined.ravel()[_VOCODER_WINDOW // 2 :], round(len(samples) / factor))


def change_pitch(samples: np.ndarray, semitones: float) -> np.ndarray:
    factor = 2 ** (semitones / 12)
    return _with_length(change_speed(change_tempo(samples, 1 / factor), factor), len(samples))


def _with_length(samples: np.ndarray, length: int) -> np.ndarray:
    return samples[:length] if length <= len(samples) else np.pad(samples, (0, length - len(samples)))


@dataclass(frozen=True, kw_only=True)
class RandomPermute:
    """The option `random_permute`. A switch is the probability of a change, whose amount lies between the bounds."""

    rnd_scale_lower: float = 0.8
    rnd_scale_upper: float = 1.0
    rnd_zoom_switch: float = 0.2
    rnd_zoom_lower: float = 0.9
    rnd_zoom_upper: float = 1.1
    rnd_zoom_order: int = 3
    rnd_stretch_switch: float = 0.2
    rnd_stretch_lower: float = 0.9
    rnd_stretch_upper: float = 1.2
    rnd_pitch_switch: float = 0.2
    rnd_pitch_lower: float = -1.0
    rnd_pitch_upper: float = 1.0

    def __call__(self, samples: np.ndarray, random: RandomState) -> np.ndarray:
        """The draws come in RETURNN's order, so that a seed gives the same changes. `samples` are overwritten."""
        samples *= random.uniform(self.rnd_scale_lower, self.rnd_scale_upper)
        if random.uniform() < self.rnd_zoom_switch:
            zoom = random.uniform(self.rnd_zoom_lower, self.rnd_zoom_upper)
            samples = scipy.ndimage.zoom(samples, zoom, order=self.rnd_zoom_order)
        if random.uniform() < self.rnd_stretch_switch:
            samples = change_tempo(samples, random.uniform(self.rnd_stretch_lower, self.rnd_stretch_upper))
        if random.uniform() < self.rnd_pitch_switch:
            samples = change_pitch(samples, random.uniform(self.rnd_pitch_lower, self.rnd_pitch_upper))
        return samples
