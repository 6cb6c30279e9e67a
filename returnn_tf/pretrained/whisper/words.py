"""From a window's tokens to its words with their times."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from returnn_tf.pretrained.whisper.tokens import WhisperTokenizer
from returnn_tf.pretrained.whisper.windows import Decoded
from returnn_tf.speech.loudness import Loudness
from returnn_tf.speech.transcript import Word

__all__ = ["HeardWord", "timed_word", "words_of"]

_UNSPACED_LANGUAGES = "zh", "yue", "ja", "th", "lo", "my", "km", "bo"
_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


@dataclasses.dataclass(frozen=True)
class HeardWord:
    """A word, whether a space stands before it, and whether a time stamp that ends a segment comes after it."""

    word: Word
    has_space: bool = True
    ends_segment: bool = False

    def shifted(self, seconds: float) -> HeardWord:
        times = {"start": round(self.word.start + seconds, 3), "end": round(self.word.end + seconds, 3)}
        return dataclasses.replace(self, word=dataclasses.replace(self.word, **times))  # type: ignore[arg-type]


def words_of(decoded: Decoded, tokenizer: WhisperTokenizer, loudness: Loudness) -> list[HeardWord]:
    """Spaces part the words. In a script without spaces, each token that completes a character does."""
    special, tokens = tokenizer.special, decoded.tokens
    is_unspaced = any(special.languages.get(code) == decoded.language for code in _UNSPACED_LANGUAGES)
    groups: list[list[int]] = []
    before = " "
    for places, text in _whole_characters(tokens, tokenizer):
        is_break = before[-1:].isspace() or text[:1].isspace()
        if is_break or (is_unspaced and text[:1].isalnum() and not (text[:1] + before[-1:]).isascii()):
            groups.append([])
        groups[-1] += places
        before = text
    words, before = list[HeardWord](), " "
    for places in groups:
        text = tokenizer.text(tokens[places])
        if text.strip():
            has_space = before[-1:].isspace() or text[:1].isspace()
            ends_segment = bool((tokens[places[-1] + 1 :][:1] >= special.first_timestamp).any())
            word = timed_word(" ".join(text.split()), places, decoded, tokenizer, loudness)
            words.append(HeardWord(word, has_space and not (is_unspaced and not words), ends_segment))
        before = text
    return words


def timed_word(
    text: str, places: Sequence[int], decoded: Decoded, tokenizer: WhisperTokenizer, loudness: Loudness
) -> Word:
    """The word of the tokens at `places`. Punctuation is not spoken, so it counts for neither time nor confidence."""
    texts = {place: tokenizer.text(decoded.tokens[[place]]) for place in places}
    spoken = [place for place, own in texts.items() if _INCOMPLETE in own or any(map(str.isalnum, own))] or [*places]
    start, end = loudness.trimmed(decoded.spans[spoken[0], 0], decoded.spans[spoken[-1], 1])
    return Word(text, round(start, 3), round(end, 3), float(decoded.probabilities[spoken].mean()))


def _whole_characters(tokens: np.ndarray, tokenizer: WhisperTokenizer) -> Iterator[tuple[list[int], str]]:
    """The shortest runs of text tokens that end with a whole character: their places, and their text."""
    places: list[int] = []
    for place in np.flatnonzero(tokens < tokenizer.special.end).tolist():
        places.append(place)
        if not (text := tokenizer.text(tokens[places])).endswith(_INCOMPLETE):
            yield places, text
            places = []
    if places:
        yield places, tokenizer.text(tokens[places])
