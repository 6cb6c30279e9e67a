"""Transcripts by Whisper: of clips, of recordings of any length, and of known text."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import re
import zlib
from collections.abc import Iterable, Sequence

import numpy as np

from returnn_tf.base.errors import UserError
from returnn_tf.base.text import split_words
from returnn_tf.pretrained.whisper.request import DETECT
from returnn_tf.pretrained.whisper.windows import Decoded, WindowDecoder
from returnn_tf.pretrained.whisper.words import HeardWord, timed_word, words_of
from returnn_tf.speech.cutting import filled
from returnn_tf.speech.loudness import Loudness
from returnn_tf.speech.transcript import Transcript

__all__ = ["WhisperRecognizer"]

# These three are from section 4.5 of the paper.
_NO_SPEECH, _LOW_SCORE, _MOST_COMPRESSION = 0.6, -1.0, 2.4
# In shares of a window: how near its end a word may be cut off, and the least that a step or a retry covers.
_MARGIN, _SHORTEST = 1 / 20, 1 / 6
_SEAM_BEFORE, _SEAM_AFTER = 0.15, 0.5  # how many seconds a seam may lie before and after the end of a word
_UNHEARD_SECONDS = 0.5  # So much sound after the last word of a recording is worth another window.
_LOOP_IN_WORD = re.compile(r"(.+?)\1{9,}.*")


class WhisperRecognizer:
    """A `Recognizer` that drops what the model invents in silence, and decodes again where it repeats itself."""

    def __init__(self, windows: WindowDecoder) -> None:
        self._windows, self._tokenizer = windows, windows.tokenizer
        self.sample_rate, self.max_seconds = windows.framing.sample_rate, windows.framing.seconds
        self.usual_seconds, self.word_separator = self.max_seconds / 2, " "

    def recognize(self, clips: Sequence[np.ndarray]) -> list[Transcript]:
        """Each clip is decoded as one window, without time stamps."""
        pairs = zip(clips, self._windows.decode(clips), strict=True)
        return [self._transcript(self._guarded_words(clip, decoded), decoded.language) for clip, decoded in pairs]

    def recognize_recording(self, blocks: Iterable[np.ndarray]) -> Transcript:
        """Each window starts in the pause after the last words that the one before has heard whole."""
        words: list[HeardWord] = []
        language, done, waiting, blocks = DETECT, 0, np.zeros(0, np.float32), iter(blocks)
        size = self._windows.framing.window
        while len(waiting := filled(waiting, blocks, size + 1)):
            window = waiting[:size]
            (decoded,) = self._windows.decode([window], language, timestamps=True)
            heard, used = self._up_to_seam(window, decoded, is_last=len(waiting) <= size)
            words += [each.shifted(done / self.sample_rate) for each in heard]
            language = decoded.language if heard else language
            done, waiting = done + used, waiting[used:]
        return self._transcript(words, language)

    def align(self, clip: np.ndarray, text: str) -> Transcript:
        """The times of the words of `text`, by where the alignment heads look when the decoder reads it."""
        known = split_words(text)
        pieces = [self._tokenizer.text_tokens(f" {word}") for word in known]
        tokens = [token for piece in pieces for token in piece]
        if len(tokens) > (room := self._windows.room(timestamps=False)):
            raise UserError(f"the text has {len(tokens)} tokens, and Whisper aligns at most {room} with one window.")
        decoded, loudness = self._windows.align(clip, tokens), Loudness(clip, self.sample_rate)
        bounds = itertools.pairwise(itertools.accumulate(map(len, pieces), initial=0))
        words = [
            HeardWord(timed_word(word, range(*own), decoded, self._tokenizer, loudness))
            for word, own in zip(known, bounds, strict=True)
        ]
        return self._transcript(words, decoded.language)

    def _guarded_words(self, clip: np.ndarray, decoded: Decoded) -> list[HeardWord]:
        """The words of a whole clip. If the model has got into a loop, it gets the clip again in two parts."""
        loudness, seconds = Loudness(clip, self.sample_rate), len(clip) / self.sample_rate
        if _is_silence(decoded, loudness):
            return []
        if not self._has_failed(decoded):
            return words_of(decoded, self._tokenizer, loudness)
        if seconds < _SHORTEST * self.max_seconds:
            return _without_loop(words_of(decoded, self._tokenizer, loudness))
        cut = round(loudness.quietest(seconds / 3, 2 * seconds / 3) * self.sample_rate)
        parts = clip[:cut], clip[cut:]
        first, second = map(self._guarded_words, parts, self._windows.decode(parts, decoded.language))
        return [*first, *(each.shifted(cut / self.sample_rate) for each in second)]

    def _up_to_seam(self, window: np.ndarray, decoded: Decoded, *, is_last: bool) -> tuple[list[HeardWord], int]:
        """The words that are settled by this window of a long recording, and the samples that they account for."""
        loudness, seconds = Loudness(window, self.sample_rate), len(window) / self.sample_rate
        safe_end = seconds if is_last else seconds - _MARGIN * self.max_seconds
        is_silence = _is_silence(decoded, loudness)
        words = [] if is_silence or self._has_failed(decoded) else words_of(decoded, self._tokenizer, loudness)
        if is_last and words and loudness.sound_after(words[-1].word.end) < _UNHEARD_SECONDS:
            return words, len(window)
        if count := _settled_count(words, safe_end, _SHORTEST * self.max_seconds):
            end, following = words[count - 1].word.end, words[count].word.start if count < len(words) else seconds
            seam = loudness.quietest(end - _SEAM_BEFORE, min(end + _SEAM_AFTER, following + _SEAM_BEFORE))
            return words[:count], max(round(seam * self.sample_rate), 1)
        # The time stamps are of no help. So cut at a pause, and take what comes before it as a clip.
        pause = loudness.quietest(safe_end - _SHORTEST * self.max_seconds, safe_end)
        clip = window if is_last else window[: round(pause * self.sample_rate)]
        if is_silence and loudness.is_steady:
            return [], len(clip)
        return self._guarded_words(clip, *self._windows.decode([clip], decoded.language)), len(clip)

    def _has_failed(self, decoded: Decoded) -> bool:
        text = self._tokenizer.text(decoded.tokens).encode()
        return decoded.is_cut_off or len(text) > _MOST_COMPRESSION * len(zlib.compress(text))

    def _transcript(self, words: Sequence[HeardWord], language: int) -> Transcript:
        codes = {token: code for code, token in self._tokenizer.special.languages.items()}
        text = "".join(f" {each.word.text}" if each.has_space else each.word.text for each in words)
        return Transcript(text.strip(), [each.word for each in words], codes.get(language) if words else None)


def _is_silence(decoded: Decoded, loudness: Loudness) -> bool:
    return decoded.no_speech > _NO_SPEECH and (decoded.score < _LOW_SCORE or loudness.is_steady)


def _settled_count(words: Sequence[HeardWord], latest: float, earliest: float) -> int:
    """How many words to keep: up to the last segment that ends between those times, or else up to a wide gap."""
    places = [index for index, each in enumerate(words) if earliest <= each.word.end <= latest]
    if ends := [index for index in places if words[index].ends_segment]:
        return ends[-1] + 1

    def gap(index: int) -> float:
        return words[index + 1].word.start - words[index].word.end if index + 1 < len(words) else np.inf

    return max(places[-8:], key=gap) + 1 if places else 0


def _without_loop(words: Sequence[HeardWord]) -> list[HeardWord]:
    """The words before the model's loop, and one round of it. A loop is where three words come for the third time."""
    places: dict[tuple[str, ...], list[int]] = collections.defaultdict(list)
    for index in range(len(words) - 2):
        own = places[tuple(each.word.text for each in words[index : index + 3])]
        own.append(index)
        if len(own) == 3:
            words = words[: own[1]]
            break
    texts = (_LOOP_IN_WORD.sub(r"\1", each.word.text) for each in words)
    return [
        dataclasses.replace(each, word=dataclasses.replace(each.word, text=text))
        for each, text in zip(words, texts, strict=True)
    ]
