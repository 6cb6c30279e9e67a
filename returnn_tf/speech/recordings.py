"""What is to be transcribed: files, the utterances of corpora, and arrays."""

from __future__ import annotations

import dataclasses
import functools
import numbers
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from returnn_tf.base.errors import UserError, located
from returnn_tf.datasets.audio.decoding import finite
from returnn_tf.datasets.audio.samples import BLOCK_SAMPLES, Audio, mixed_down, resampled_blocks
from returnn_tf.datasets.audio.utterances import UtteranceReader
from returnn_tf.datasets.corpora import Utterance, is_corpus

__all__ = ["Recording", "checked_rate", "recording_of", "samples_of"]

_MOST_CHANNELS = 32
_LOUDEST = 8.0  # Filters overshoot 1, but not by so much.


@dataclasses.dataclass(frozen=True)
class Recording:
    """Audio that can be read more than once.

    Attributes:
        read: Gives its blocks. It is told the rate that is wanted, and may have another.
        where: Its place, for an error message.
        text: What is known to be said in it.
    """

    read: Callable[[int], Iterable[Audio]]
    where: str
    text: str | None = None

    @staticmethod
    def of_utterance(utterance: Utterance, reader: UtteranceReader) -> Recording:
        return Recording(lambda _: reader.blocks(utterance), utterance.where, utterance.text)

    def blocks(self, sample_rate: int) -> Iterator[np.ndarray]:
        """Its mono samples at that rate."""
        mono = (Audio(mixed_down(samples), rate) for samples, rate in self.read(sample_rate))
        return (block.samples for block in resampled_blocks(mono, sample_rate))


def recording_of(audio: Any, sample_rate: int | None, where: str) -> Recording:
    """That of a path, or of an array at `sample_rate`, which is by default the model's."""
    if isinstance(audio, str | os.PathLike):
        path = os.fspath(audio)
        if sample_rate is not None:
            raise UserError("'sample_rate' is for arrays. A file states its own.", where=where)
        if is_corpus(path):
            raise UserError(f"{path!r} is a folder or a corpus.", "Use `transcribe_corpus` or `align_corpus`.", where)
        return Recording.of_utterance(Utterance(path, None, path), UtteranceReader())
    rate = checked_rate(sample_rate)
    with located(where):
        return Recording(functools.partial(_blocks_of_array, _checked(audio), rate), where)


def checked_rate(sample_rate: Any) -> int | None:
    """The argument `sample_rate`, if it is given."""
    if sample_rate is None:
        return None
    if not isinstance(sample_rate, numbers.Real) or sample_rate % 1 or sample_rate <= 0:
        raise UserError(f"'sample_rate' is a whole number of hertz, such as 16000, not {sample_rate!r:.40}.")
    return int(float(sample_rate))


def samples_of(array: Any) -> np.ndarray:
    """As mono float32 from -1 to 1. It is [samples], or has an axis of channels before or after that."""
    samples = _checked(array)
    if samples.dtype.kind != "f":
        samples = samples / 2 ** (8 * samples.itemsize - 1) - (1 if samples.dtype.kind == "u" else 0)
    samples = finite(Audio(mixed_down(samples.astype(np.float32)), 0)).samples
    if (peak := np.abs(samples).max(initial=0)) > _LOUDEST:
        hint = "Scale them, or give the integers as int16."
        raise UserError(f"expected floats from -1 to 1, but one sample has the size {peak:.0f}.", hint)
    return samples


def _checked(given: Any) -> np.ndarray:
    """[samples] or [samples, channels], without a copy."""
    if not hasattr(given, "__array__") or not (array := np.asarray(given)).ndim:
        raise UserError(f"expected the path of an audio file or an array of samples, got {given!r:.60}.")
    if array.dtype.kind != "f" and array.dtype not in (np.int16, np.int32, np.uint8):
        raise UserError(f"samples are floats, int16, int32 or uint8, not {array.dtype}.")
    if array.ndim == 2 and 0 < array.shape[0] <= _MOST_CHANNELS < array.shape[1]:
        array = array.T
    if array.ndim > 2 or (array.ndim == 2 and not 0 < array.shape[1] <= _MOST_CHANNELS):
        hint = "Give samples, not features. For several recordings, give a list."
        raise UserError(f"expected [samples] or [samples, channels], got the shape {array.shape}.", hint)
    return array


def _blocks_of_array(array: np.ndarray, own_rate: int | None, wanted_rate: int) -> Iterator[Audio]:
    for start in range(0, len(array), BLOCK_SAMPLES):
        yield Audio(samples_of(array[start : start + BLOCK_SAMPLES]), own_rate or wanted_rate)
