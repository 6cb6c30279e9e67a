"""Transcripts as text files: plain, Kaldi's `text`, JSON, CTM, SRT subtitles and Praat's TextGrid."""

from __future__ import annotations

import dataclasses
import json
import re
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from returnn_tf.base.text import split_words
from returnn_tf.datasets.corpora import Utterance
from returnn_tf.speech.seams import in_order, shifted
from returnn_tf.speech.transcript import Transcript, Word

__all__ = ["FORMATS", "Entry", "Format"]

# Usual limits of a subtitle.
_LINE_CHARACTERS, _CUE_LINES, _CUE_SECONDS, _CUE_PAUSE_SECONDS, _CUE_LEAST_SECONDS = 42, 2, 7.0, 0.7, 1.0
_SENTENCE_END = re.compile(r"[.?!。？！]['\"”’)]*$")  # noqa: RUF001
# Players take these for markup, and SRT has no escapes. A word joiner behind them is not shown.
_SRT_MARKUP = re.compile(r"<(?=/?(?:[bius]|br|font)\b)|\{(?=\\|\w:)|--(?=>)|\\(?=[Nnh])", re.IGNORECASE)


class Entry(NamedTuple):
    """An utterance with its `transcript`, which is None if it has failed, and its length in `seconds`."""

    utterance: Utterance
    transcript: Transcript | None
    seconds: float

    @property
    def words(self) -> list[Word]:
        """With times from the start of the utterance's recording."""
        return in_order(shifted(self.transcript.words, self.utterance.start)) if self.transcript else []


class Format(NamedTuple):
    """`write` gives the text piece by piece, as the entries come. Some formats hold only one recording."""

    write: Callable[[Iterable[Entry]], Iterator[str]]
    extension: str
    is_for_one_recording: bool = False


def _txt(entries: Iterable[Entry]) -> Iterator[str]:
    """A failure leaves an empty line, so that the other lines keep their places."""
    return (f"{entry.transcript.text if entry.transcript else ''}\n" for entry in entries)


def _kaldi(entries: Iterable[Entry]) -> Iterator[str]:
    for utterance, transcript, _ in entries:
        if transcript:
            yield " ".join(["_".join(split_words(utterance.tag)), *split_words(transcript.text)]) + "\n"


def _json(entries: Iterable[Entry]) -> Iterator[str]:
    opening = "[\n"
    for entry in entries:
        if transcript := entry.transcript:
            fields = {"id": entry.utterance.tag, "text": transcript.text, "language": transcript.language}
            words = list(map(dataclasses.asdict, entry.words))
            yield opening + json.dumps(fields | {"words": words}, ensure_ascii=False)
            opening = ",\n"
    yield "[]\n" if opening == "[\n" else "\n]\n"


def _ctm(entries: Iterable[Entry]) -> Iterator[str]:
    for entry in entries:
        name = " ".join(entry.utterance.ctm_name)
        if entry.transcript and not entry.transcript.words:
            yield f";; {name} no words\n"
        yield "".join(
            f"{name} {word.start:.3f} {word.end - word.start:.3f} {word.text} {word.confidence:.3f}\n"
            for word in entry.words
        )


def _srt(entries: Iterable[Entry]) -> Iterator[str]:
    cues = sorted(cue for entry in entries for cue in _cues(entry))
    for number, (start, end, text) in enumerate(cues, 1):
        room = cues[number][0] if number < len(cues) else end
        end = max(end, min(start + _CUE_LEAST_SECONDS, room))
        lines = "\n".join(_lines(text))
        yield f"{number}\n{_clock(start)} --> {_clock(end)}\n{_SRT_MARKUP.sub(_defused, lines)}\n\n"


def _cues(entry: Entry) -> Iterator[tuple[float, float, str]]:
    """A subtitle ends with a sentence, at a pause, or when it is full."""
    whole, position = entry.transcript.text if entry.transcript else "", 0
    start, end, text = 0.0, 0.0, ""
    for word in entry.words:
        stop = whole.index(word.text, position) + len(word.text)
        spaced, position = whole[position:stop], stop
        is_full = word.end - start > _CUE_SECONDS or len(_lines(text + spaced)) > _CUE_LINES
        if text and (is_full or word.start - end > _CUE_PAUSE_SECONDS or _SENTENCE_END.search(text)):
            yield start, end, text
            text = ""
        start, end, text = start if text else word.start, word.end, text + spaced if text else word.text
    if text:
        yield start, end, text


def _lines(text: str) -> list[str]:
    """Only a script without spaces is broken within its runs of letters."""
    return textwrap.wrap(text, _LINE_CHARACTERS, break_long_words=not text.isascii(), break_on_hyphens=False)


def _defused(markup: re.Match[str]) -> str:
    return markup[0] + "\N{WORD JOINER}"


def _clock(seconds: float) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds // 1000:02},{milliseconds % 1000:03}"


def _textgrid(entries: Iterable[Entry]) -> Iterator[str]:
    """The tier "words" or, if the corpus names several speakers in the recording, one for each."""
    by_speaker: dict[str, list[Word]] = {}
    end = 0.001
    for entry in entries:
        by_speaker.setdefault(entry.utterance.speaker or "", []).extend(entry.words)
        end = max(end, entry.utterance.start + entry.seconds)
    tiers = {
        f"{speaker} - words" if len(by_speaker) > 1 else "words": in_order(sorted(words, key=lambda word: word.start))
        for speaker, words in by_speaker.items()
    }
    end = max([round(end, 3), *(words[-1].end for words in tiers.values() if words)])
    yield f'File type = "ooTextFile"\nObject class = "TextGrid"\n\nxmin = 0\nxmax = {end}\n'
    yield f"tiers? <exists>\nsize = {len(tiers)}\nitem []:\n"
    for number, (name, words) in enumerate(tiers.items(), 1):
        intervals = list(_intervals(words, end))
        yield f'    item [{number}]:\n        class = "IntervalTier"\n        name = {_quoted(name)}\n'
        yield f"        xmin = 0\n        xmax = {end}\n        intervals: size = {len(intervals)}\n"
        for index, (low, high, text) in enumerate(intervals, 1):
            fields = f"xmin = {low}", f"xmax = {high}", f"text = {_quoted(text)}"
            yield f"        intervals [{index}]:\n" + "".join(f"            {field}\n" for field in fields)


def _intervals(words: Sequence[Word], end: float) -> Iterator[tuple[float, float, str]]:
    """A tier has no gaps, so the pauses are intervals without text."""
    time = 0.0
    for word in words:
        if word.start > time:
            yield time, word.start, ""
        yield word.start, (time := word.end), word.text
    if end > time:
        yield time, end, ""


def _quoted(text: str) -> str:
    return '"' + text.replace('"', '""') + '"'


FORMATS = {
    "txt": Format(_txt, ".txt"),
    "kaldi": Format(_kaldi, ".text"),
    "json": Format(_json, ".json"),
    "ctm": Format(_ctm, ".ctm"),
    "srt": Format(_srt, ".srt", is_for_one_recording=True),
    "textgrid": Format(_textgrid, ".TextGrid", is_for_one_recording=True),
}
