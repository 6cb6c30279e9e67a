"""What `ExtractAudioFeatures` does, in stock ops, for exports and streams. Like that class, it computes in float64."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable

import numpy as np
import scipy  # loads the slow scipy.signal on first use
import tensorflow as tf

from returnn_tf.base import UserError
from returnn_tf.datasets.audio.features import DELTA_WINDOW, MIN_DEVIATION, ExtractAudioFeatures
from returnn_tf.datasets.audio.spectra import DECIBEL_RANGE, MEL_FLOOR, hann, mel_filters

__all__ = ["GraphFeatures"]

_FRAMES_AT_ONCE = 2048


class GraphFeatures:
    """The frames that `extractor` makes of clips with the given sample rate.

    Attributes:
        step: The samples from one frame to the next.
        fft_size: The samples in a frame.
        margin: The zeros that are added at each end of a clip.
    """

    def __init__(self, extractor: ExtractAudioFeatures, sample_rate: int) -> None:
        for option in ("pre_process", "features", "post_process"):
            if callable(getattr(extractor, option)):
                hint = "Export without --from-audio."
                raise UserError(f"the audio option {option!r} is a Python function, which cannot be exported.", hint)
        self.extractor = copy.copy(extractor)
        self.extractor.random_permute = None  # That is for training.
        self.sample_rate = sample_rate
        self.is_raw = extractor.features == "raw"
        self._size = extractor.num_feature_filters
        self._window, self.step = int(extractor.window_len * sample_rate), int(extractor.step_len * sample_rate)
        self.fft_size = 2 * self._size if extractor.features == "linear_spectrogram" else self._window
        self.margin = self.fft_size // 2 if extractor.feature_options.get("center", True) else 0

    def samples_for(self, frames: int) -> int:
        """The fewest samples that give so many frames before any are joined."""
        frames = max(frames, DELTA_WINDOW if self.extractor.with_delta else 1)
        return frames if self.is_raw else max((frames - 1) * self.step + self.fft_size - 2 * self.margin, 1)

    def __call__(self, samples: tf.Tensor, lengths: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Padded clips to padded frames and their numbers."""
        shape, counts = self.extractor.frame_shape, self._count(lengths)
        width = tf.reduce_max(counts)

        def padded_frames(clip: tuple[tf.Tensor, tf.Tensor]) -> tf.Tensor:
            frames = self.of_clip(clip[0][: clip[1]])
            frames = tf.pad(frames, [[0, width - tf.shape(frames)[0]], *[[0, 0]] * len(shape)])
            return tf.ensure_shape(frames, [None, *shape])

        return tf.map_fn(padded_frames, (samples, lengths), fn_output_signature=tf.float32), counts

    def _count(self, lengths: tf.Tensor) -> tf.Tensor:
        """The number of frames of each clip."""
        frames = lengths if self.is_raw else (lengths + 2 * self.margin - self.fft_size) // self.step + 1
        return -(-frames // self.extractor.join_frames)

    def of_clip(self, samples: tf.Tensor) -> tf.Tensor:
        """The frames of one clip without padding."""
        options, x = self.extractor, tf.cast(samples, tf.float64)
        if options.preemphasis:
            x = tf.concat([x[:1], x[1:] - options.preemphasis * x[:-1]], 0)
        if options.peak_normalization:
            x = tf.math.divide_no_nan(x, tf.reduce_max(tf.abs(x)))
        if self.is_raw:
            frames = x[..., None]
        else:
            analyse: Callable[..., tf.Tensor] = getattr(self, f"_{options.features}")
            own = {key: value for key, value in options.feature_options.items() if key != "center"}
            frames = analyse(x, **own)
        return self._joined(tf.cast(self._normalized(self._with_deltas(frames)), tf.float32))

    def _map_frames(self, function: Callable[[tf.Tensor], tf.Tensor], samples: tf.Tensor, size: int) -> tf.Tensor:
        """A row of `size` values for each frame. It goes in blocks, as frames take many times the memory of samples."""
        padded, stride = tf.pad(samples, [[self.margin] * 2]), _FRAMES_AT_ONCE * self.step

        def add_block(start: tf.Tensor, rows: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            part = padded[start : start + stride - self.step + self.fft_size]
            return start + stride, tf.concat([rows, function(tf.signal.frame(part, self.fft_size, self.step))], 0)

        return tf.while_loop(
            lambda start, rows: start + self.fft_size <= tf.size(padded),
            add_block,
            (0, tf.zeros([0, size], tf.float64)),
            shape_invariants=(tf.TensorShape([]), tf.TensorShape([None, size])),
            parallel_iterations=2,
        )[1]

    def _magnitudes(self, frames: tf.Tensor) -> tf.Tensor:
        spare = self.fft_size - self._window
        return tf.abs(tf.signal.rfft(frames * np.pad(hann(self._window), (spare // 2, spare - spare // 2))))

    def _mel_power(self, samples: tf.Tensor, count: int, fmin: float = 0, fmax: float | None = None) -> tf.Tensor:
        filters = mel_filters(self.sample_rate, self._window, count, fmin, fmax or self.sample_rate / 2).toarray().T
        return self._map_frames(lambda frames: tf.square(self._magnitudes(frames)) @ filters, samples, count)

    def _mfcc(self, samples: tf.Tensor, n_mels: int = 128, **band: float) -> tf.Tensor:
        cosines = scipy.fft.dct(np.eye(n_mels), norm="ortho")[:, 1 : self._size]
        power = self._map_frames(lambda frames: tf.reduce_mean(tf.square(frames), 1, keepdims=True), samples, 1)
        return tf.concat([tf.sqrt(power), _decibels(self._mel_power(samples, n_mels, **band)) @ cosines], 1)

    def _log_mel_filterbank(self, samples: tf.Tensor) -> tf.Tensor:
        return tf.math.log(tf.maximum(self._mel_power(samples, self._size), MEL_FLOOR))

    def _log_log_mel_filterbank(self, samples: tf.Tensor) -> tf.Tensor:
        return _decibels(tf.square(self._log_mel_filterbank(samples)))

    def _db_mel_filterbank(self, samples: tf.Tensor, min_amp: float = 1e-10, **band: float) -> tf.Tensor:
        return 20 / math.log(10) * tf.math.log(tf.maximum(self._mel_power(samples, self._size, **band), min_amp))

    def _linear_spectrogram(self, samples: tf.Tensor) -> tf.Tensor:
        return self._map_frames(lambda frames: self._magnitudes(frames)[:, 1:], samples, self._size)

    def _with_deltas(self, frames: tf.Tensor) -> tf.Tensor:
        """A polynomial's highest derivative is constant, so the frames at the ends share their window's."""
        if not self.extractor.with_delta:
            return frames
        count = tf.shape(frames)[0]
        starts = tf.clip_by_value(tf.range(count) - DELTA_WINDOW // 2, 0, count - DELTA_WINDOW)
        windows = tf.gather(frames, starts[:, None] + tf.range(DELTA_WINDOW))
        orders = range(1, self.extractor.with_delta + 1)
        weights = [scipy.signal.savgol_coeffs(DELTA_WINDOW, order, order, use="dot") for order in orders]
        return tf.concat([frames, *(tf.tensordot(windows, each, [[1], [0]]) for each in weights)], -1)

    def _normalized(self, frames: tf.Tensor) -> tf.Tensor:
        mean, deviation = self.extractor.norm_mean, self.extractor.norm_std_dev
        if mean is not None:
            frames -= tf.reduce_mean(frames, 0) if isinstance(mean, str) else mean
        if isinstance(deviation, str):
            return frames / tf.maximum(tf.math.reduce_std(frames, 0), MIN_DEVIATION)
        return frames if deviation is None else frames / deviation

    def _joined(self, frames: tf.Tensor) -> tf.Tensor:
        count, group = tf.shape(frames)[0], self.extractor.join_frames
        if group == 1:
            return frames
        firsts = tf.range(0, count, group)
        return tf.concat([tf.gather(frames, tf.minimum(firsts + k, count - 1)) for k in range(group)], -1)


def _decibels(power: tf.Tensor) -> tf.Tensor:
    level = 10 / math.log(10) * tf.math.log(tf.maximum(power, 1e-10))
    return tf.maximum(level, tf.reduce_max(level) - DECIBEL_RANGE)
