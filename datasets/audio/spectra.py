"""Short-time spectra and the features made of them. Each takes a signal and gives [frames, features].

The windows, padding and mel scale are those of librosa 0.10 and later, with which RETURNN computes its features.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy.fft
import scipy.sparse

from returnn_tf.base.errors import UserError
from returnn_tf.base.registry import Registry
from returnn_tf.datasets.audio.signals import Signal, in_blocks

__all__ = ["DECIBEL_RANGE", "FEATURES", "MEL_FLOOR", "Analysis", "hann", "mel_filters"]

MEL_FLOOR = 1e-3
DECIBEL_RANGE = 80.0
# Slaney's mel scale is linear up to this knee, and logarithmic above it.
_KNEE_HERTZ, _KNEE_MEL, _LOG_PER_MEL = 1000.0, 15.0, np.log(6.4) / 27


@dataclass(frozen=True)
class Analysis:
    """A signal, the window and step to look at it with (in samples), and the number of features wanted."""

    signal: Signal
    sample_rate: int
    window: int
    step: int
    size: int


def mfcc(
    x: Analysis, *, n_mels: int = 128, fmin: float = 0, fmax: float | None = None, center: bool = True
) -> np.ndarray:
    """Cepstral coefficients, with the frame's root mean square in place of the first."""
    if x.size > n_mels:
        raise UserError(
            f"{n_mels} mel filters cannot give {x.size} coefficients.", "Raise 'n_mels' in feature_options."
        )
    mel_power = _mel_power(x, n_mels, fmin, fmax)

    def energy_and_levels(frames: np.ndarray) -> np.ndarray:
        energy = np.sqrt(np.einsum("tn,tn->t", frames, frames) / x.window)
        return np.column_stack([energy, _decibels(mel_power(frames))])

    def cepstrum(rows: np.ndarray) -> np.ndarray:
        coefficients = scipy.fft.dct(np.maximum(rows[:, 1:], floor, dtype=np.float64), norm="ortho")[:, : x.size]
        coefficients[:, 0] = rows[:, 0]
        return coefficients

    table = x.signal.map_frames(energy_and_levels, x.window, x.step, center)
    floor = table[:, 1:].max() - DECIBEL_RANGE
    return in_blocks(lambda start, stop: cepstrum(table[start:stop]), *table.shape)


def log_mel_filterbank(x: Analysis) -> np.ndarray:
    mel_power = _mel_power(x, x.size)
    return x.signal.map_frames(lambda frames: np.log(np.maximum(mel_power(frames), MEL_FLOOR)), x.window, x.step)


def log_log_mel_filterbank(x: Analysis) -> np.ndarray:
    logs = log_mel_filterbank(x)
    levels = in_blocks(lambda start, stop: _decibels(logs[start:stop] ** 2), *logs.shape)
    return np.maximum(levels, levels.max() - DECIBEL_RANGE, out=levels)


def db_mel_filterbank(
    x: Analysis, *, fmin: float = 0, fmax: float | None = None, min_amp: float = 1e-10, center: bool = True
) -> np.ndarray:
    """RETURNN takes 20 log10 although this is a power, so the values are twice the decibels."""
    if min_amp <= 0:
        raise UserError(f"'min_amp' must be above 0, not {min_amp}.")
    power = _mel_power(x, x.size, fmin, fmax)
    return x.signal.map_frames(lambda rows: 20 * np.log10(np.maximum(power(rows), min_amp)), x.window, x.step, center)


def linear_spectrogram(x: Analysis, *, center: bool = True) -> np.ndarray:
    """Magnitudes, without the one at 0 Hz."""
    margin = 2 * x.size - x.window
    if margin < 0:
        hint = f"Set 'num_feature_filters' to at least {-(-x.window // 2)}."
        raise UserError(f"a window of {x.window} samples has more than {x.size} frequencies.", hint)
    window = np.pad(hann(x.window), (margin // 2, margin - margin // 2))
    return x.signal.map_frames(lambda rows: np.abs(scipy.fft.rfft(rows * window))[:, 1:], len(window), x.step, center)


FEATURES: Registry[Callable[..., np.ndarray]] = Registry(
    "kind of audio features",
    {f.__name__: f for f in (mfcc, log_mel_filterbank, log_log_mel_filterbank, db_mel_filterbank, linear_spectrogram)},
)


@functools.cache
def hann(size: int) -> np.ndarray:
    return np.hanning(size + 1)[:-1]


def _decibels(power: np.ndarray) -> np.ndarray:
    return 10 * np.log10(np.maximum(power, 1e-10))


def _mel_power(
    x: Analysis, count: int, fmin: float = 0, fmax: float | None = None
) -> Callable[[np.ndarray], np.ndarray]:
    """A function from frames of samples to the power in `count` mel filters."""
    filters = mel_filters(x.sample_rate, x.window, count, fmin, fmax or x.sample_rate / 2)

    def power(frames: np.ndarray) -> np.ndarray:
        spectrum = scipy.fft.rfft(frames * hann(x.window))
        return (filters @ (spectrum.real**2 + spectrum.imag**2).T).T

    return power


@functools.cache
def mel_filters(sample_rate: int, window: int, count: int, fmin: float, fmax: float) -> scipy.sparse.csr_array:
    """Triangles of unit area, [count, frequencies]. Sparse, because BLAS would start threads beside the training."""
    if not 0 <= fmin < fmax:
        raise UserError(f"the mel filters cannot reach from {fmin} Hz to {fmax} Hz.", "Check 'fmin' and 'fmax'.")
    corners = _to_hertz(np.linspace(_to_mel(fmin), _to_mel(fmax), count + 2))
    frequencies = np.fft.rfftfreq(window, 1 / sample_rate)
    triples = np.lib.stride_tricks.sliding_window_view(corners, 3)
    triangles = [np.interp(frequencies, triple, [0, 2 / (triple[2] - triple[0]), 0]) for triple in triples]
    return scipy.sparse.csr_array(np.array(triangles))


def _to_mel(hertz: float) -> float:
    ratio = hertz / _KNEE_HERTZ
    return _KNEE_MEL * ratio if ratio < 1 else _KNEE_MEL + np.log(ratio) / _LOG_PER_MEL


def _to_hertz(mels: np.ndarray) -> np.ndarray:
    return _KNEE_HERTZ * np.where(mels < _KNEE_MEL, mels / _KNEE_MEL, np.exp((mels - _KNEE_MEL) * _LOG_PER_MEL))
