"""A clip's entry in a corpus, and the way from it to features."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from returnn_tf.base.errors import UserError, located, unknown
from returnn_tf.datasets.audio import graph_decoding
from returnn_tf.datasets.audio.decoding import Header, decode, read_header
from returnn_tf.datasets.audio.features import ExtractAudioFeatures
from returnn_tf.datasets.audio.perturbation import change_speed
from returnn_tf.datasets.audio.samples import Audio, converted
from returnn_tf.datasets.audio.stores import Store
from returnn_tf.datasets.audio.utterances import UtteranceReader
from returnn_tf.datasets.corpora import Utterance

__all__ = ["AnyClip", "Clip", "FeatureLoader", "UtteranceClip"]

_DECODERS = "default", "tensorflow-io"


class Clip(NamedTuple):
    """`length` is what orderings sort by, if the corpus states one."""

    tag: str
    text: str
    store: Store
    file: str
    length: int = 0

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """Name the sequence and its file in any UserError."""
        with located(f"sequence {self.tag!r}"), located(self.where):
            yield

    def header(self) -> Header:
        with self.blamed(), self.store.open(self.file) as file:
            return read_header(file)

    @property
    def where(self) -> str:
        return self.store.where(self.file)

    def content(self) -> bytes:
        return self.store.read(self.file)

    def audio(self, sample_rate: int | None, *, mono: bool) -> Audio:
        with self.store.open(self.file) as file:
            return decode(file, sample_rate, mono=mono)


class UtteranceClip(NamedTuple):
    """The same for an utterance, which may be a segment or a channel of a file."""

    utterance: Utterance
    store: UtteranceReader

    @property
    def tag(self) -> str:
        return self.utterance.tag

    @property
    def text(self) -> str:
        return self.utterance.text or ""

    @property
    def length(self) -> int:
        """Hundredths of a second."""
        if self.utterance.seconds is None:
            return int(self.header().seconds * 100)
        return round(self.utterance.seconds * 100)

    @property
    def where(self) -> str:
        return self.store.where(self.utterance)

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        with located(f"sequence {self.tag!r}"), located(self.utterance.where), located(self.where):
            yield

    def header(self) -> Header:
        with self.blamed():
            return self.store.header(self.utterance)

    def content(self) -> bytes:
        """The audio file, or nothing if the utterance is not simply all of one."""
        utterance = self.utterance
        if utterance.is_segment or utterance.channel is not None or utterance.effects or utterance.storage != "file":
            return b""
        with self.store.open(utterance) as file:
            return file.read()

    def audio(self, sample_rate: int | None, *, mono: bool) -> Audio:
        return self.store.read(self.utterance, sample_rate, mono=mono)


AnyClip = Clip | UtteranceClip


class FeatureLoader:
    """Reads, decodes and analyses clips. It keeps the first `cache_bytes` of features for later epochs."""

    def __init__(self, extractor: ExtractAudioFeatures, cache_bytes: float, decoder: str) -> None:
        if cache_bytes and not extractor.is_deterministic:
            raise UserError(
                "'cache_byte_size' would freeze what 'random_permute' or a function among the audio options does.",
                "Remove one of them. 'speeds' works with the cache.",
            )
        if decoder not in _DECODERS:
            raise unknown("decoder", decoder, _DECODERS)
        self._decodes_in_graph = decoder == "tensorflow-io"
        if self._decodes_in_graph:
            graph_decoding.require_decoder()
        self._extractor = extractor
        self._cache_bytes = cache_bytes
        self.clear()

    def clear(self) -> None:
        self._cache: dict[tuple[AnyClip, float, int | None], np.ndarray] = {}
        self._used_bytes = 0

    def load(self, jobs: Sequence[tuple[AnyClip, float]], sample_rate: int | None) -> Iterator[np.ndarray]:
        """The features of each clip at its speed, lazily and in order, because they may draw random numbers."""
        missing = [clip for clip, speed in jobs if (clip, speed, sample_rate) not in self._cache]
        decoded = _decoded_in_graph(missing) if self._decodes_in_graph else {}
        for clip, speed in jobs:
            if (features := self._cache.get((clip, speed, sample_rate))) is None:
                with clip.blamed():
                    samples, rate = self._audio(clip, decoded.get(clip), sample_rate)
                    samples = change_speed(samples, speed)
                    features = self._extractor.get_audio_features(samples, rate, clip.tag)
                    del samples  # They take more memory than the features, and the caller may not return soon.
                if self._used_bytes + features.nbytes <= self._cache_bytes:
                    self._cache[clip, speed, sample_rate] = features
                    self._used_bytes += features.nbytes
            # A caller may change its array in place.
            yield features.copy() if (clip, speed, sample_rate) in self._cache else features

    def _audio(self, clip: AnyClip, decoded: Audio | None, sample_rate: int | None) -> Audio:
        if decoded:
            return converted([decoded], sample_rate, mono=self._extractor.takes_mono)
        return clip.audio(sample_rate, mono=self._extractor.takes_mono)


def _decoded_in_graph(clips: Sequence[AnyClip]) -> dict[AnyClip, Audio | None]:
    """A clip that fails here is read again in its turn, so that errors come in the order of the sequences."""
    try:
        contents = [clip.content() for clip in clips]
    except UserError:
        return {}
    return dict(zip(clips, graph_decoding.decode_in_graph(contents), strict=True))
