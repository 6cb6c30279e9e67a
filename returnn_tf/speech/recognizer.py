"""The interface between a speech model and the code that reads recordings of any length."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from returnn_tf.speech.transcript import Transcript

__all__ = ["Recognizer"]


class Recognizer(Protocol):
    """A model that hears clips: mono float32 samples at its `sample_rate`. Times count from the start of each clip."""

    @property
    def sample_rate(self) -> int:
        """In hertz."""

    @property
    def max_seconds(self) -> float:
        """The longest clip that it should get. A longer recording is cut."""

    def recognize(self, clips: Sequence[np.ndarray]) -> list[Transcript]:
        """The best transcript of each clip."""

    def align(self, clip: np.ndarray, text: str) -> Transcript:
        """The times of the words of `text`, which is known to be what the clip says."""
