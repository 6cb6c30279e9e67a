"""How samples become the input of a model: as they did in the datasets of its config."""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from returnn_tf.base import Config, UserError
from returnn_tf.base.errors import Unavailable, located
from returnn_tf.base.log import log
from returnn_tf.base.registry import check_options, keyword_options
from returnn_tf.datasets import BatchOptions
from returnn_tf.datasets.audio import ExtractAudioFeatures
from returnn_tf.datasets.core.from_config import config_dataset
from returnn_tf.datasets.core.sample_rates import RateChoice
from returnn_tf.engine.model import ModelRuntime

__all__ = ["Features", "dataset_encoders"]

_DATASET_KEYS = "dev", "eval", "search_data", "forward_data", "train"
_OPTION_OF_KEY = {"data": "audio", "classes": "targets"}
_MOST_BATCH_SECONDS, _MOST_BATCH_CLIPS = 60, 64
_SET_OPTIONS = "Set 'transcribe_audio' to the audio options, such as {'features': 'log_mel_filterbank'}."


class Features:
    """Call it with the mono samples of a clip at `sample_rate`, to get the value of the data key `key`.

    Attributes:
        key: The model's input.
        extractor: Makes the features, or is None for a model that takes the samples as they are.
    """

    def __init__(self, runtime: ModelRuntime) -> None:
        self._runtime, self.key = runtime, runtime.extern_data.default_input
        template = runtime.extern_data.require(self.key)
        if template.sparse_dim or not str(template.dtype).startswith("float"):
            raise Unavailable(f"this is no model of speech: its input {self.key!r} is {template}.")
        self._frame_shape = [dim.size for dim in template.dims if dim.size is not None]
        self.extractor = _extractor(runtime.config, self.key)
        if self.extractor is None and self._frame_shape not in ([], [1]):
            raise Unavailable(f"no dataset of the config says how {self.key!r} is made from audio.", _SET_OPTIONS)
        if self.extractor and (self.extractor.num_channels or 1) > 1:
            raise Unavailable("transcribing with 'num_channels' above 1 is not implemented.", "Use task = 'search'.")

    def __call__(self, samples: np.ndarray) -> np.ndarray:
        if self.extractor is None:
            return samples.reshape(-1, *self._frame_shape)
        self.extractor.random_state.seed(1)  # A function that dithers must not make a clip depend on earlier ones.
        return self.extractor.get_audio_features(samples, self.sample_rate, "clip")

    @functools.cached_property
    def sample_rate(self) -> int:
        """In hertz."""
        choice = RateChoice(self.extractor.sample_rate if self.extractor else None)
        choice.imposed = self._runtime.sample_rates.rates
        if not (rate := choice.rate()):
            raise Unavailable("the model's sample rate is not known.", "Set the config key 'sample_rate'.")
        return rate

    @functools.cached_property
    def frames_per_second(self) -> float:
        """Measured, because the config's own functions may make the frames."""
        noise = np.random.default_rng(0).uniform(-0.5, 0.5, 2 * self.sample_rate).astype(np.float32)
        return len(self(noise)) / 2

    @functools.cached_property
    def batch_options(self) -> BatchOptions:
        """A config's `batch_size` may be meant for a large card, and so can only make the batches smaller."""
        settings, size = self._runtime.config.settings, round(_MOST_BATCH_SECONDS * self.frames_per_second)
        own = settings.given(type(settings).batch_size)
        own = own.get(self.key) if isinstance(own, Mapping) else own
        size = min(size, int(own)) if isinstance(own, int | float) and own >= 1 else size
        return BatchOptions(batch_size=size, max_seqs=_MOST_BATCH_CLIPS)


def dataset_encoders(config: Config, key: str) -> Iterator[tuple[str, Any]]:
    """For each dataset of the config that makes the data `key` from audio or text: its name, and what does that.

    A corpus of audio gives its option "audio" or "targets" unopened, since a model is also used where that is missing.
    """
    for name in _DATASET_KEYS:
        if not (spec := config.settings[name]):
            continue
        try:
            spec = spec() if callable(spec) else spec
            if isinstance(spec, Mapping) and isinstance(spec.get("audio"), Mapping):
                encoder = spec.get(_OPTION_OF_KEY.get(key, ""))
                has_context = bool(spec.get("context_window") or config.settings.context_window)
            else:
                dataset = config_dataset(config, name, spec)
                encoder, has_context = dataset.encoders.get(key), key in dataset.context_frames
                dataset.finish_epoch(free_resources=True)
        except UserError as error:
            log.warning("going on without the dataset %r: %s", name, error.message)
            continue
        if encoder and has_context:
            raise Unavailable("transcribing with 'context_window' is not implemented.", where=f"dataset {name!r}")
        if encoder:
            yield name, encoder


def _extractor(config: Config, key: str) -> ExtractAudioFeatures | None:
    if (own := config.settings.transcribe_audio) is not None:
        with located("config key 'transcribe_audio'"):
            return _without_augmentation(own)
    for name, encoder in dataset_encoders(config, key):
        with located(f"dataset {name!r}"):
            extractor = _without_augmentation(encoder)
            if name == "train" and extractor.pre_process:
                message = "its 'pre_process' may augment the audio, and no 'dev' set shows what to do outside training."
                raise Unavailable(message, _SET_OPTIONS)
            return extractor
    return None


def _without_augmentation(given: Any) -> ExtractAudioFeatures:
    if isinstance(given, Mapping):
        check_options(given, keyword_options(ExtractAudioFeatures))
        given = ExtractAudioFeatures(**given)
    if not isinstance(given, ExtractAudioFeatures):
        raise UserError(f"expected a dict of audio options, not {given!r:.60}.")
    extractor = copy.copy(given)
    extractor.random_permute, extractor.random_state = None, np.random.RandomState(1)
    return extractor
