"""What all corpora of audio clips with transcripts share."""

from __future__ import annotations

import logging
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.random import RandomState

from returnn_tf.base.errors import UserError, located
from returnn_tf.base.registry import check_options, keyword_options
from returnn_tf.datasets.audio.clips import AnyClip, FeatureLoader
from returnn_tf.datasets.audio.features import ExtractAudioFeatures
from returnn_tf.datasets.core.lazy import lazy
from returnn_tf.datasets.core.on_demand import OnDemandDataset
from returnn_tf.datasets.core.sample_rates import RateChoice, count_by_rate
from returnn_tf.datasets.sampling.epoch_filter import EpochWiseFilter
from returnn_tf.datasets.text.cleaners import get_post_processor
from returnn_tf.datasets.vocabulary import Vocabulary, as_vocabulary
from returnn_tf.datasets.vocabulary.text_encoder import spread_indices

__all__ = ["AudioDataset"]

_log = logging.getLogger(__name__)

_CLIPS_AT_ONCE = 32
_DTYPES = {"data": "float32", "classes": "int32", "orth": "uint8", "raw": "string"}


class AudioDataset(OnDemandDataset):
    """The keys are "data" (features), "classes" (labels), "orth" (the text's UTF-8 bytes) and "raw" (the text).

    Without `audio` there is no "data", and without `targets` no "classes". A subclass lists the clips.
    `use_cache_manager` has no effect.
    """

    has_orth = True
    more_filter_options: tuple[str, ...] = ()

    def __init__(
        self,
        *,
        audio: Mapping[str, Any] | None,
        targets: Mapping[str, Any] | Vocabulary | None = None,
        targets_post_process: Any = None,
        speeds: Sequence[float] = (1.0,),
        cache_byte_size: float = 0,
        decoder: str = "default",
        fixed_random_subset: float | None = None,
        fixed_random_subset_seed: int = 42,
        epoch_wise_filter: Any = None,
        use_cache_manager: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self._random = RandomState(1)
        self.feature_extractor = None if audio is None else _feature_extractor(audio, self._random)
        self._loader = None
        if self.feature_extractor:
            self._loader = FeatureLoader(self.feature_extractor, cache_byte_size, decoder)
            self.rate_choice = RateChoice(self.feature_extractor.sample_rate, self._count_by_rate)
        self.targets = None if targets is None else as_vocabulary(targets)
        self.targets_post_process = get_post_processor(targets_post_process)
        if self.targets:
            self._add_text_encoder("classes", self.targets, clean=self.targets_post_process, sample=self._sample_texts)
        self.epoch_wise_filter = EpochWiseFilter(epoch_wise_filter, more_options=self.more_filter_options)
        self._speeds = _checked_speeds(speeds)
        self._subset = _checked_subset(fixed_random_subset), fixed_random_subset_seed
        self._describe_keys()

    def _describe_keys(self) -> None:
        self.encoders = {"data": self.feature_extractor, "classes": self.targets}
        if self.feature_extractor:
            self.num_inputs = self.feature_extractor.get_feature_dimension()
            self.num_outputs["data"] = self.num_inputs, 1 + len(self.feature_extractor.frame_shape)
        if self.targets:
            self.num_outputs["classes"], self.labels["classes"] = (self.targets.num_labels, 1), self.targets.labels
        if self.has_orth:
            self.num_outputs["orth"], self.labels["orth"] = (256, 1), [chr(byte) for byte in range(256)]
        self.num_outputs["raw"] = 0, 0

    def get_data_dtype(self, key: str) -> str:
        return _DTYPES[key]

    def get_data_shape(self, key: str) -> list[int | None]:
        return list(self.feature_extractor.frame_shape) if key == "data" and self.feature_extractor else []

    def is_data_sparse(self, key: str) -> bool:
        return key in ("classes", "orth")

    # The corpus

    @abstractmethod
    def _list_clips(self) -> Sequence[AnyClip]:
        """All clips in corpus order, and at least one."""

    @lazy
    def clips(self) -> Sequence[AnyClip]:
        with located(f"dataset {self.name!r}"):
            clips = self._list_clips()
            size, seed = self._subset
            if not size:
                return clips
            if not (count := int(size * len(clips) if size < 1 else size)):
                raise UserError(f"'fixed_random_subset' {size} leaves none of its {len(clips)} sequences.")
        _log.info("%s: fixed_random_subset keeps %d of %d sequences.", self.name, min(count, len(clips)), len(clips))
        return [clips[index] for index in RandomState(seed).permutation(len(clips))[:count]]

    def get_total_num_seqs(self, *, fast: bool = False) -> int:
        if fast and "clips" not in vars(self):
            raise NotImplementedError(f"{self!r} has not read its list of clips yet")
        return len(self.clips)

    def corpus_tags(self, indices: np.ndarray) -> list[str]:
        return [self.clips[index].tag for index in indices.tolist()]

    def locate(self, index: int) -> str:
        clip = self.clips[index]
        return f"{super().locate(index)}, {clip.where}"

    def _count_by_rate(self) -> dict[int, float]:
        return count_by_rate(len(self.clips), lambda index: self.clips[index].header().sample_rate)

    def _sample_texts(self) -> list[str]:
        return [self.clips[index].text for index in spread_indices(len(self.clips))]

    def _sort_lengths(self) -> np.ndarray:
        return np.array([clip.length for clip in self.clips], np.int64)

    # Epochs

    def init_seq_order(
        self, epoch: int | None = None, seq_list: Sequence[str] | None = None, seq_order: Sequence[int] | None = None
    ) -> bool:
        self._random.seed(self._get_random_seed_for_epoch(epoch))
        vars(self).pop("_speed_of_clip", None)
        return super().init_seq_order(epoch, seq_list, seq_order)

    def _order_of_epoch(self, epoch: int, num_seqs: int, get_lengths: Callable[[], np.ndarray]) -> np.ndarray:
        return self._filtered(epoch, super()._order_of_epoch(epoch, num_seqs, get_lengths))

    def _filtered(self, epoch: int, order: np.ndarray) -> np.ndarray:
        return self.epoch_wise_filter.apply(epoch, order, self._sort_lengths)

    @cached_property
    def _speed_of_clip(self) -> np.ndarray:
        """Drawn for the whole corpus, so that a clip's speed does not depend on the order or on the worker."""
        return np.random.default_rng(self._get_random_seed_for_epoch(self.epoch)).choice(self._speeds, len(self.clips))

    def finish_epoch(self, *, free_resources: bool = False) -> None:
        if free_resources:
            for store in {clip.store for clip in vars(self).get("clips", ())}:
                store.close()
            if self._loader:
                self._loader.clear()
        super().finish_epoch(free_resources=free_resources)

    # Sequences

    def _read(self, indices: np.ndarray) -> Iterator[dict[str, np.ndarray]]:
        for start in range(0, len(indices), _CLIPS_AT_ONCE):
            block = indices[start : start + _CLIPS_AT_ONCE]
            jobs = [(self.clips[index], float(self._speed_of_clip[index])) for index in block]
            with located(f"dataset {self.name!r}"):
                features = self._loader.load(jobs, self.rate_choice.rate()) if self._loader else None
            for index in block.tolist():
                with located(f"dataset {self.name!r}"):
                    data = ({"data": next(features)} if features else {}) | self._transcript(index)
                yield data

    def _transcript(self, index: int) -> dict[str, np.ndarray]:
        clip, data = self.clips[index], {}
        if self.targets:
            with clip.blamed():
                data["classes"] = np.array(self._text_encoders["classes"](clip.text, index), np.int32)
        if self.has_orth:
            data["orth"] = np.array(bytearray(clip.text.encode()), np.uint8)
        return data | {"raw": np.array(clip.text, object)}


def _feature_extractor(audio: Mapping[str, Any], random: RandomState) -> ExtractAudioFeatures:
    with located("option 'audio'"):
        if not isinstance(audio, Mapping):
            raise UserError(f"expected a dict, or None for no features, not {audio!r:.60}.")
        accepted = keyword_options(ExtractAudioFeatures)
        del accepted["random_state"]
        check_options(audio, accepted)
        return ExtractAudioFeatures(**audio, random_state=random)


def _checked_speeds(speeds: Sequence[float]) -> Sequence[float]:
    is_list = isinstance(speeds, list | tuple) and speeds
    if not is_list or not all(isinstance(speed, int | float) and 0.25 <= speed <= 4 for speed in speeds):
        raise UserError(f"'speeds' is a list of factors from 0.25 to 4, such as [0.9, 1, 1.1], not {speeds!r:.60}.")
    return speeds


def _checked_subset(size: float | None) -> float | None:
    if size and not (isinstance(size, int | float) and size > 0 and (size < 1 or isinstance(size, int))):
        raise UserError(f"'fixed_random_subset' is a share below 1 or a whole number, not {size!r}.")
    return size
