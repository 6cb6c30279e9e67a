"""The interface between a speech model and the code that reads recordings of any length."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Protocol, runtime_checkable

import numpy as np

from returnn_tf.engine.model import ModelRuntime
from returnn_tf.speech.transcript import Transcript

__all__ = ["CutsRecordings", "OffersRecognizer", "Recognizer", "ScoresClips", "offered_recognizer"]


class Recognizer(Protocol):
    """A model that hears clips: mono float32 samples at its `sample_rate`. Times count from the start of each clip."""

    @property
    def sample_rate(self) -> int:
        """In hertz."""

    @property
    def max_seconds(self) -> float:
        """The longest clip that it should get. A longer recording is cut."""

    @property
    def usual_seconds(self) -> float:
        """The length that the pieces should have, as far as the pauses allow."""

    @property
    def word_separator(self) -> str:
        """What stands between two words: a space, or nothing."""

    def recognize(self, clips: Sequence[np.ndarray]) -> list[Transcript]:
        """The best transcript of each clip."""

    def align(self, clip: np.ndarray, text: str) -> Transcript:
        """The times of the words of `text`, which is known to be what the clip says."""


@runtime_checkable
class CutsRecordings(Protocol):
    """A recognizer that knows best where to cut a long recording, as Whisper with its time stamps does."""

    def recognize_recording(self, blocks: Iterable[np.ndarray]) -> Transcript:
        """The transcript of all `blocks` of samples."""


@runtime_checkable
class ScoresClips(Protocol):
    """A recognizer that may be able to tell which of several ways to cut a recording suits it best."""

    def scorer(self) -> Callable[[Sequence[np.ndarray]], Sequence[float]] | None:
        """What gives, for each clip, the log probability of its best hypothesis, to which every frame contributes."""


@runtime_checkable
class OffersRecognizer(Protocol):
    """An rf module that knows best how to transcribe with itself, as Whisper with its prompts does."""

    def make_recognizer(self, runtime: ModelRuntime) -> Recognizer:
        """The recognizer on the parameters of `runtime`, whose model is this module or holds it."""


def offered_recognizer(runtime: ModelRuntime) -> Recognizer | None:
    """That of the model itself or, failing that, of the first module in it that offers one."""
    modules = runtime.module.modules() if runtime.module is not None else ()
    offering = next((module for module in modules if isinstance(module, OffersRecognizer)), None)
    return None if offering is None else offering.make_recognizer(runtime)
