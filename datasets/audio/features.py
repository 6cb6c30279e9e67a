"""From samples to the frames that a network sees: the `audio` options of the audio datasets."""

from __future__ import annotations

import io
import numbers
import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import scipy  # loads the slow scipy.signal on first use
from numpy.random import RandomState

from returnn_tf.base.errors import UserError, located
from returnn_tf.base.files import PathLike, read_text
from returnn_tf.base.registry import check_options, keyword_options
from returnn_tf.base.text import split_lines, split_words
from returnn_tf.datasets.audio.decoding import decode
from returnn_tf.datasets.audio.perturbation import RandomPermute
from returnn_tf.datasets.audio.samples import Audio, converted, mixed_down
from returnn_tf.datasets.audio.signals import Signal, in_blocks, spans
from returnn_tf.datasets.audio.spectra import FEATURES, Analysis

__all__ = ["DELTA_WINDOW", "MIN_DEVIATION", "ExtractAudioFeatures"]

DELTA_WINDOW = 9
MIN_DEVIATION = 1e-2
_PER_SEQUENCE = "per_seq"

_Function = Callable[..., np.ndarray]
_Statistic = float | np.ndarray | PathLike | None


class ExtractAudioFeatures:
    """Samples to float32 frames. The options are in the order in which they act; docs/guide/audio.md explains them."""

    def __init__(
        self,
        *,
        sample_rate: int | None = None,
        num_channels: int | None = None,
        preemphasis: float | None = None,
        peak_normalization: bool = True,
        random_permute: bool | Mapping[str, Any] | None = None,
        pre_process: _Function | None = None,
        features: str | _Function = "mfcc",
        window_len: float = 0.025,
        step_len: float = 0.010,
        num_feature_filters: int | None = None,
        feature_options: Mapping[str, Any] | None = None,
        with_delta: int = 0,
        norm_mean: _Statistic = None,
        norm_std_dev: _Statistic = None,
        join_frames: int | None = None,
        post_process: _Function | None = None,
        random_state: RandomState | None = None,
    ) -> None:
        self.sample_rate = _checked_rate(sample_rate)
        self.num_channels = num_channels
        self.preemphasis = preemphasis
        self.peak_normalization = peak_normalization
        self.random_permute = _random_permute(random_permute)
        self.pre_process = pre_process
        self.features = features.lower() if isinstance(features, str) else features
        self.window_len = window_len
        self.step_len = step_len
        self.num_feature_filters = num_feature_filters or (1 if self.features == "raw" else 40)
        self.feature_options = dict(feature_options or {})
        self.with_delta = int(with_delta)
        self.join_frames = join_frames or 1
        self.post_process = post_process
        self.random_state = random_state or RandomState(1)
        self._check_options()
        size = self.get_feature_dimension() // self.join_frames
        self.norm_mean = _statistic("norm_mean", norm_mean, size)
        self.norm_std_dev = _statistic("norm_std_dev", norm_std_dev, size)
        if isinstance(self.norm_std_dev, np.ndarray) and not (self.norm_std_dev > 0).all():
            raise UserError(f"it holds {self.norm_std_dev.min()}, but must be above 0.", where="option 'norm_std_dev'")

    def _check_options(self) -> None:
        if min(self.num_feature_filters, self.join_frames, self.with_delta + 1) < 1 or self.with_delta >= DELTA_WINDOW:
            raise UserError(
                f"'num_feature_filters' and 'join_frames' start at 1; 'with_delta' is below {DELTA_WINDOW}."
            )
        if self.features == "raw":
            if self.num_feature_filters != 1 or self.feature_options:
                raise UserError("raw samples take neither 'num_feature_filters' nor 'feature_options'.")
        elif self.num_channels:
            raise UserError("'num_channels' works only with 'features': 'raw'.")
        elif self.features in ("raw_ogg", "f0"):
            raise UserError(f"the features {self.features!r} are not implemented.", "Give a function as 'features'.")
        elif isinstance(self.features, str):
            with located("option 'feature_options'" if self.features in FEATURES else "option 'features'"):
                check_options(self.feature_options, keyword_options(FEATURES[self.features]))
        if self.num_channels and self.random_permute:
            raise UserError("'random_permute' does not work with 'num_channels'.")

    @property
    def is_deterministic(self) -> bool:
        """Whether the same samples are sure to give the same frames. A function of the config may not."""
        return not (self.random_permute or self.pre_process or self.post_process or callable(self.features))

    @property
    def takes_mono(self) -> bool:
        """Whether channels are mixed down first. A function of the config gets them all, and may mix them its way."""
        return (self.num_channels or 1) == 1 and not self.pre_process and not callable(self.features)

    @property
    def frame_shape(self) -> tuple[int, ...]:
        return *filter(None, [self.num_channels]), self.get_feature_dimension()

    def get_feature_dimension(self) -> int:
        return self.num_feature_filters * (1 + self.with_delta) * self.join_frames

    def get_audio_features_from_raw_bytes(self, raw_bytes: io.BytesIO, seq_name: str | None = None) -> np.ndarray:
        return self.get_audio_features(*decode(raw_bytes.read(), self.sample_rate, mono=self.takes_mono), seq_name)

    def get_audio_features(self, audio: np.ndarray, sample_rate: int, seq_name: str | None = None) -> np.ndarray:
        """`audio` is [samples] or [samples, channels], and stays as it is."""
        samples = audio if audio.dtype in (np.float32, np.float64) else audio.astype(np.float64)
        samples, sample_rate = converted([Audio(samples, sample_rate)], self.sample_rate, mono=self.takes_mono)
        channels = samples.size // len(samples)
        if self.num_channels not in (None, channels) and not self.pre_process:
            raise UserError(f"it has {channels} channels, but 'num_channels' is {self.num_channels}.")
        frames = self._analysed(self._prepared(samples, sample_rate), sample_rate)
        frames = self._with_deltas(frames)
        self._normalize(frames)
        frames = self._joined(frames)
        if self.post_process:
            frames = _checked("post_process", self.post_process(frames, seq_name=seq_name), self.frame_shape)
        return np.ascontiguousarray(frames, np.float32)

    def _prepared(self, samples: np.ndarray, sample_rate: int) -> Signal:
        signal = Signal(samples, self.preemphasis, self.peak_normalization)
        if self.random_permute:
            signal = Signal(self.random_permute(signal.part(0, len(signal)), self.random_state))
        if self.pre_process:
            options = {"sample_rate": sample_rate, "random_state": self.random_state}
            changed = self.pre_process(audio=signal.part(0, len(signal)), **options)
            if isinstance(changed, np.ndarray) and changed.ndim == 2 and not self.num_channels:
                changed = mixed_down(changed) if changed.shape[1:] == samples.shape[1:] else changed
            signal = Signal(_checked("pre_process", changed, self.frame_shape[:-1] if np.ndim(changed) > 1 else ()))
            if not len(signal):
                raise UserError("the function 'pre_process' returned no samples.")
        return signal

    def _analysed(self, signal: Signal, sample_rate: int) -> np.ndarray:
        """The frames, in an array of our own."""
        size = self.num_feature_filters
        if self.features == "raw":
            return in_blocks(signal.part, len(signal)).reshape(len(signal), *self.frame_shape[:-1], 1)
        if callable(self.features):
            options: dict[str, Any] = {"audio": signal.part(0, len(signal)), "sample_rate": sample_rate}
            options |= {"window_len": self.window_len, "step_len": self.step_len, "num_feature_filters": size}
            frames = self.features(**options | {"random_state": self.random_state} | self.feature_options)
            return _checked("features", frames, (size,)).astype(np.float64)
        window, step = int(self.window_len * sample_rate), int(self.step_len * sample_rate)
        if min(window, step) < 1 or self.window_len > 1:
            raise UserError("'window_len' (at most 1) and 'step_len' are in seconds, and must span at least a sample.")
        return FEATURES[self.features](Analysis(signal, sample_rate, window, step, size), **self.feature_options)

    def _with_deltas(self, frames: np.ndarray) -> np.ndarray:
        """Derivatives of a polynomial fitted to the frames around each (Savitzky and Golay, 1964)."""
        if not self.with_delta:
            return frames
        if len(frames) < DELTA_WINDOW:
            raise UserError(f"it has {len(frames)} frames, but 'with_delta' needs {DELTA_WINDOW}.")

        def with_deltas(start: int, stop: int) -> np.ndarray:
            first = max(start - DELTA_WINDOW, 0)
            around = frames[first : stop + DELTA_WINDOW].astype(np.float64)
            orders = range(1, self.with_delta + 1)
            deltas = [scipy.signal.savgol_filter(around, DELTA_WINDOW, order, order, axis=0) for order in orders]
            return np.concatenate([around, *deltas], axis=-1)[start - first : stop - first]

        return in_blocks(with_deltas, len(frames), frames[0].size)

    def _normalize(self, frames: np.ndarray) -> None:
        """In place."""
        if self.norm_mean is not None:
            frames -= frames.mean(axis=0, dtype=np.float64) if isinstance(self.norm_mean, str) else self.norm_mean
        if self.norm_std_dev is not None:
            is_own = isinstance(self.norm_std_dev, str)
            frames /= np.maximum(_deviation(frames), MIN_DEVIATION) if is_own else self.norm_std_dev

    def _joined(self, frames: np.ndarray) -> np.ndarray:
        """Neighbours side by side, each channel for itself. The last frame repeats to fill the last group."""
        if self.join_frames == 1:
            return frames.astype(np.float32, copy=False)
        filled = np.concatenate([frames, *[frames[-1:]] * (-len(frames) % self.join_frames)], dtype=np.float32)
        groups = filled.reshape(-1, self.join_frames, *frames.shape[1:])
        return np.moveaxis(groups, 1, -2).reshape(-1, *self.frame_shape)


def _checked_rate(rate: object) -> int | None:
    if rate is None:
        return None
    if not isinstance(rate, numbers.Real) or not 1 <= float(rate) < 2**31 or float(rate) % 1:
        raise UserError(f"'sample_rate' is a whole number of Hz, such as 16000, not {rate!r}.")
    return int(float(rate))


def _deviation(frames: np.ndarray) -> np.ndarray:
    """`frames.std(axis=0)`, without a copy of all frames."""
    mean, blocks = frames.mean(axis=0, dtype=np.float64), spans(len(frames), frames[0].size)
    return np.sqrt(sum(np.square(frames[start:stop] - mean).sum(axis=0) for start, stop in blocks) / len(frames))


def _random_permute(options: bool | Mapping[str, Any] | None) -> RandomPermute | None:
    if not isinstance(options, Mapping):
        return RandomPermute() if options else None
    with located("option 'random_permute'"):
        check_options(options, keyword_options(RandomPermute))
    return RandomPermute(**options) if options else None


def _checked(option: str, result: object, frame_shape: tuple[int, ...]) -> np.ndarray:
    if not isinstance(result, np.ndarray) or not result.ndim or result.shape[1:] != frame_shape:
        found = f"the shape {result.shape}" if isinstance(result, np.ndarray) else f"{result!r:.40}"
        raise UserError(f"the function {option!r} returned {found}, not an array of the shape {(None, *frame_shape)}.")
    return result


def _statistic(option: str, value: _Statistic, size: int) -> np.ndarray | str | None:
    """A number for all features, one for each, or "per_seq"."""
    if value is None or (isinstance(value, str) and value == _PER_SEQUENCE):
        return value
    with located(f"option {option!r}"):
        values = _numbers(value) if isinstance(value, str | os.PathLike) else np.asarray(value, np.float64)
        if values.shape not in ((), (size,)):
            raise UserError(f"it has {values.size} values, but there are {size} features.")
        if not np.isfinite(values).all():
            raise UserError("it holds NaN or an infinite value.")
    return values


def _numbers(path: PathLike) -> np.ndarray:
    words = [word for line in split_lines(read_text(path)) for word in split_words(line.partition("#")[0])]
    try:
        return np.array([float(word) for word in words])
    except ValueError as error:
        raise UserError(f"expected numbers only, but {error!s:.80}.", where=f"file {str(path)!r}") from error
