"""A model that is ready to hear streams of audio."""

from __future__ import annotations

from typing import Any

import numpy as np
import soxr

from returnn_tf.base.errors import UserError
from returnn_tf.datasets.audio.samples import make_resampler
from returnn_tf.engine.model import ModelRuntime
from returnn_tf.speech.features import Features
from returnn_tf.speech.labels import Labels
from returnn_tf.speech.recordings import checked_rate, samples_of
from returnn_tf.streaming.features import CausalFeatures
from returnn_tf.streaming.stepper import StreamModel, StreamStepper

__all__ = ["StreamingRecognizer"]


class StreamingRecognizer:
    """What all streams of a model share: one trace, the labels, and the search of CTC."""

    def __init__(self, runtime: ModelRuntime) -> None:
        runtime.config.settings.check_supported("search")
        features = Features(runtime)
        self.sample_rate = features.sample_rate
        causal = CausalFeatures(features.extractor, self.sample_rate) if features.extractor else None
        self.model = StreamModel(runtime, causal)
        self.labels = Labels(runtime, self.model.target)
        self.decoder = None if self.model.transducer else self.model.ctc_decoder(self.labels.vocabulary)
        self.stepper = StreamStepper(self.model)

    def resampler(self, sample_rate: int | None) -> soxr.ResampleStream | None:
        """For one stream at this rate, unless that is the model's."""
        rate = checked_rate(sample_rate) or self.sample_rate
        return None if rate == self.sample_rate else make_resampler(rate, self.sample_rate)

    @staticmethod
    def mono(piece: Any) -> np.ndarray:
        """The checked samples of a piece, as float32 in an array of our own."""
        if isinstance(piece, bytes | bytearray | memoryview):
            raise UserError(
                "expected an array of samples, got bytes.", "For 16-bit PCM: np.frombuffer(piece, 'int16')."
            )
        return np.array(samples_of(piece))
