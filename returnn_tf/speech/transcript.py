"""What was said in a recording, and when."""

from __future__ import annotations

import dataclasses

__all__ = ["Transcript", "Word"]


@dataclasses.dataclass(frozen=True)
class Word:
    """A word of a transcript.

    Attributes:
        text: The word, with the punctuation that the model has attached to it.
        start: Seconds from the start of the recording.
        end: Likewise.
        confidence: How sure the model is of it, from 0 to 1.

    Example:
        >>> returnn_tf.Word("yes", 0.5, 0.75, 0.98).end
        0.75
    """

    text: str
    start: float
    end: float
    confidence: float


@dataclasses.dataclass(frozen=True)
class Transcript:
    """What a model has heard in a recording.

    Attributes:
        text: All of it, on one line.
        words: The words of `text`, in order.
        language: The code of the language, such as "en", from a model that knows several.

    Example:
        >>> returnn_tf.Transcript("yes", [returnn_tf.Word("yes", 0.5, 0.75, 0.98)]).words[0].start
        0.5
    """

    text: str
    words: list[Word]
    language: str | None = None
