"""What the readers of manifests share. This runs for each of millions of lines, so a place is named only to fail."""

from __future__ import annotations

import json
import math
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from returnn_tf.base.errors import UserError
from returnn_tf.base.files import read_line_blocks
from returnn_tf.base.json_text import read_json
from returnn_tf.base.text import SPACES, split_words, trim
from returnn_tf.datasets.corpora.utterance import MAX_OVERSHOOT_SECONDS, Utterance, outside_of_recording, place

__all__ = [
    "START_COLUMNS",
    "TIME_COLUMNS",
    "AudioPaths",
    "as_channel",
    "as_name",
    "as_seconds",
    "as_shared_name",
    "as_transcript",
    "at_line",
    "check_span",
    "json_entries",
    "numbered_lines",
    "parse_json_line",
    "refuse_duplicates",
    "repeated_id",
    "rows_with_ids",
    "span_in_row",
    "tag_of_segment",
    "with_distinct_recordings",
]

START_COLUMNS = "start", "start_time", "begin_time", "offset"
TIME_COLUMNS = *START_COLUMNS, "end", "end_time", "duration"

_MAX_SECONDS = 1e7
_ID_AND_GAP = re.compile(f"[{SPACES}]*([^{SPACES}]+)[{SPACES}]*")


def at_line(error: UserError, path: str, line: int) -> UserError:
    """`error`, with this place unless it has one."""
    error.where = error.where or [place(path, line)]
    return error


def numbered_lines(path: str) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, as they are."""
    number = 0
    for lines, _ in read_line_blocks(path):
        for number, line in enumerate(lines, number + 1):  # noqa: B020
            if line.strip(SPACES):
                yield number, line


def rows_with_ids(lines: Iterable[tuple[int, str]], path: str) -> Iterator[tuple[int, str, str]]:
    """The number of each line that is not blank, its first word, and the rest, as in all of Kaldi's tables."""
    for number, line in lines:
        if row := _ID_AND_GAP.match(line):
            if not row[1].isprintable():
                message = f"the id {row[1]!r:.60} holds a control character or an unusual space."
                raise UserError(message, "A plain space or a tab ends an id.", place(path, number))
            yield number, row[1], trim(line[row.end() :])


def json_entries(path: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """The objects of a JSON Lines file with their lines, or those of one JSON array with the line 0."""
    for index, (number, line) in enumerate(numbered_lines(path)):
        if not index and line.lstrip().startswith("["):
            yield from ((0, _as_object(entry, path, 0)) for entry in read_json(path))
            return
        yield number, parse_json_line(line, path, number)


def parse_json_line(line: str, path: str, number: int) -> dict[str, Any]:
    try:
        return _as_object(json.loads(line), path, number)
    except RecursionError:
        raise at_line(UserError("the data is nested too deeply."), path, number) from None
    except ValueError as error:
        cause = f"this is not JSON: {getattr(error, 'msg', error)}."
        raise at_line(UserError(cause, "Each line holds one whole object."), path, number) from None


def _as_object(entry: object, path: str, line: int) -> dict[str, Any]:
    if not isinstance(entry, dict):
        raise at_line(UserError(f"expected a JSON object, found {entry!r:.60}."), path, line)
    return entry


def as_seconds(value: Any, what: str) -> float:
    """A time from a number or its text."""
    try:
        if not isinstance(value, bool) and 0 <= (seconds := float(value)) < _MAX_SECONDS:
            return seconds
    except (TypeError, ValueError, OverflowError):
        pass
    raise UserError(f"expected seconds as {what}, such as 1.25, found {value!r:.40}.")


def as_channel(value: Any, what: str) -> int | tuple[int, ...]:
    """A channel's number, or a tuple of several."""
    channels = value if isinstance(value, list) else [value]
    # pandas writes 1 as 1.0 in a column with gaps.
    channels = [int(each) if isinstance(each, float) and each.is_integer() else each for each in channels]
    if not channels or not all(type(channel) is int and channel >= 0 for channel in channels):
        raise UserError(f"expected a number from 0 or a list of them as {what}, found {value!r:.60}.")
    return channels[0] if len(channels) == 1 else tuple(channels)


def as_name(value: object, what: str) -> str:
    """An id or a path, which JSON may give as a number."""
    if type(value) not in (str, int) or value == "":
        raise UserError(f"{what} is missing." if value is None else f"expected text as {what}, found {value!r:.60}.")
    return _encodable(str(value))


def as_shared_name(value: object, what: str) -> str:
    """Likewise, for one that many utterances repeat. It takes its memory once."""
    return sys.intern(as_name(value, what))


def as_transcript(value: object) -> str | None:
    """The words with one space between them."""
    if value is None:
        return None
    if not isinstance(value, str):
        raise UserError(f"expected text as the transcript, found {value!r:.60}.")
    if "\0" in value:
        raise UserError(f"the transcript {value!r:.60} holds a null character.")
    return _encodable(" ".join(split_words(value)))


def _encodable(text: str) -> str:
    """JSON can escape half of a surrogate pair."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise UserError(f"{text!r:.60} holds half of a character.") from None
    return text


def check_span(start: float, end: float | None, recording_seconds: float | None = None) -> None:
    if end is not None and end <= start:
        raise UserError(f"the segment ends at {end:g} s, which is not after its start at {start:g} s.")
    limit = math.inf if recording_seconds is None else recording_seconds
    if start >= limit or (end or 0) > limit + MAX_OVERSHOOT_SECONDS:
        raise outside_of_recording(start, end, recording_seconds)


def span_in_row(row: Mapping[str, Any]) -> tuple[float, float | None]:
    """The start and the end of a segment, from a table's `TIME_COLUMNS`. Without a column of starts, it is all."""
    if row.keys().isdisjoint(START_COLUMNS):
        return 0.0, None
    times = {name: as_seconds(row[name], repr(name)) for name in TIME_COLUMNS if row.get(name) not in (None, "")}
    if (start := next((times[name] for name in START_COLUMNS if name in times), None)) is None:
        if times.keys() - {"duration"}:
            raise UserError("the segment has an end, but no start.")
        return 0.0, None
    end = None
    if name := next((name for name in times if name not in START_COLUMNS), None):
        end = times[name] + (start if name == "duration" else 0)
    check_span(start, end)
    return start, end


def tag_of_segment(file: str, start: float) -> str:
    """For a format that has no ids."""
    return f"{file}@{start}" if start else file


def with_distinct_recordings(utterances: list[Utterance], full_name: Callable[[Utterance], str]) -> list[Utterance]:
    """If two audio files have one `recording`, all get their `full_name`, so that a CTM file keeps them apart."""
    files: dict[str | None, str] = {}
    if all(files.setdefault(each.recording, each.file) == each.file for each in utterances):
        return utterances
    return [each._replace(recording=full_name(each)) for each in utterances]


def repeated_id(name: str, first_line: int) -> UserError:
    return UserError(f"the id {name!r} comes twice" + (f", first in line {first_line}." if first_line else "."))


def refuse_duplicates(utterances: Sequence[Utterance]) -> None:
    seen: dict[str, Utterance] = {}
    for utterance in utterances:
        if (first := seen.setdefault(utterance.tag, utterance)) is not utterance:
            raise at_line(repeated_id(utterance.tag, first.line), utterance.manifest, utterance.line)


class AudioPaths:
    """Finds the files that a manifest names. A relative name starts at its folder or at the working directory.

    Toolkits differ in this. The first name of each folder that exists in one of the two places decides for the others.
    """

    def __init__(self, manifest: str) -> None:
        self._beside = os.path.join(os.path.dirname(manifest), "")
        self._prefixes: dict[str, str] = {}

    def __call__(self, name: str) -> str:
        if name.startswith("/") or "://" in name:
            return name
        if name.startswith("~/"):
            return os.path.expanduser(name)
        folder = name.rpartition("/")[0]
        if (prefix := self._prefixes.get(folder)) is None:
            found = [prefix for prefix in (self._beside, "") if os.path.isfile(prefix + name)]
            if not found:
                return self._beside + name
            if not os.path.samefile(found[0] + name, found[-1] + name):
                message = f"{name!r} exists both in {self._beside!r} and in the working directory."
                raise UserError(message, "Write absolute paths, or work in another directory.")
            prefix = self._prefixes[folder] = found[0]
        return sys.intern(prefix + name)
