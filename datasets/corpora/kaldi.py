"""Kaldi's data folders.

kaldiio and kaldi-native-io read the archives but not the folders, and run any command that they meet.
"""

from __future__ import annotations

import logging
import os
import re
import sys
from collections.abc import Callable, Container, Iterable, Iterator
from typing import NamedTuple, TypeVar

from returnn_tf.base.errors import UserError
from returnn_tf.base.text import split_words, trim
from returnn_tf.datasets.corpora.manifests import (
    AudioPaths,
    as_seconds,
    as_transcript,
    at_line,
    check_span,
    numbered_lines,
    repeated_id,
    rows_with_ids,
)
from returnn_tf.datasets.corpora.utterance import Storage, Utterance
from returnn_tf.datasets.files.lists import examples

__all__ = ["read_kaldi_folder"]

_log = logging.getLogger(__name__)

_Value = TypeVar("_Value")
_IN_ARCHIVE = re.compile(r"(.+):(\d{1,18})")
_TO_THE_END = re.compile(r"-1(\.0*)?")
_CHANNEL_OF_SIDE = {"A": 0, "B": 1, "a": 0, "b": 1, "1": 0, "2": 1}


class _Source(NamedTuple):
    file: str
    storage: Storage
    position: int
    line: int


class _Segment(NamedTuple):
    recording: str
    start: float
    end: float | None
    channel: int | None
    line: int


def read_kaldi_folder(folder: str) -> list[Utterance]:
    """The utterances in the order of `segments`, or without that file of `wav.scp`."""
    scp, segments_file = os.path.join(folder, "wav.scp"), os.path.join(folder, "segments")
    paths = AudioPaths(scp)
    sources = _table(scp, lambda value, line: _source(value, line, paths))
    lengths = _optional_table(folder, "reco2dur", _duration)
    sides = _read_sides(os.path.join(folder, "reco2file_and_channel"), sources)
    if os.path.lexists(segments_file):
        manifest = segments_file
        segments = _table(manifest, lambda value, line: _segment(value, line, sources, lengths))
        used = {segment.recording for segment in segments.values()}
        if unused := [name for name in sources if name not in used]:
            _log.warning("%s has no segment of %d recordings of wav.scp: %s.", manifest, len(unused), examples(unused))
    else:
        manifest = scp
        segments = {name: _Segment(name, 0.0, None, None, source.line) for name, source in sources.items()}
    known = segments, os.path.basename(manifest)
    texts = _optional_table(folder, "text", lambda value, _: as_transcript(value), known)
    speakers = _optional_table(folder, "utt2spk", _speaker, known)
    durations = _optional_table(folder, "utt2dur", _duration)

    utterances = []
    for tag, (recording, start, end, channel, line) in segments.items():
        file, storage, position, source_line = sources[recording]
        if end is not None:
            seconds: float | None = end - start
        else:
            seconds = lengths[recording] - start if recording in lengths else durations.get(tag)
        name, side = sides.get(recording, (recording, None))
        # A command has usually picked the side already.
        may_be_mono = channel is None and side in _CHANNEL_OF_SIDE
        utterances.append(
            Utterance(
                tag,
                texts.get(tag),
                file,
                start,
                end,
                _CHANNEL_OF_SIDE[side] if side and may_be_mono else channel,
                speakers.get(tag),
                seconds,
                name,
                side,
                may_be_mono,
                storage,
                position,
                manifest=manifest,
                line=line,
                source_manifest=scp,
                source_line=source_line,
            )
        )
    return utterances


def _read_sides(path: str, recordings: Iterable[str]) -> dict[str, tuple[str, str | None]]:
    """A recording that the file lacks would get both sides of a call, with the text of one."""
    if not os.path.lexists(path):
        return {}
    sides = _table(path, _file_and_side)
    if missing := [name for name in recordings if name not in sides]:
        raise at_line(UserError(f"it lacks {len(missing)} recordings of 'wav.scp': {examples(missing)}."), path, 0)
    return sides


def _rows(path: str) -> Iterator[tuple[int, str, str]]:
    return rows_with_ids(numbered_lines(path), path)


def _table(
    path: str, parse: Callable[[str, int], _Value], known: tuple[Container[str], str] | None = None
) -> dict[str, _Value]:
    """`known` are the ids that may occur, with the name of the file that lists them."""
    table: dict[str, _Value] = {}
    for number, key, value in _rows(path):
        try:
            if key in table:
                raise repeated_id(key, next(first for first, other, _ in _rows(path) if other == key))
            if known and key not in known[0]:
                message = f"the utterance {key!r:.80} has no audio: it is not in {known[1]!r}."
                raise UserError(message, "Add it there, or remove this line.")
            table[key] = parse(value, number)
        except UserError as error:
            raise at_line(error, path, number) from None
    return table


def _optional_table(
    folder: str, name: str, parse: Callable[[str, int], _Value], known: tuple[Container[str], str] | None = None
) -> dict[str, _Value]:
    path = os.path.join(folder, name)
    return _table(path, parse, known) if os.path.lexists(path) else {}


def _source(value: str, line: int, paths: AudioPaths) -> _Source:
    if value in ("", "-", "|") or value.startswith("|"):
        raise UserError(
            f"expected an id and then a file, FILE:OFFSET or 'COMMAND |', found {value!r:.60} after the id."
        )
    if value.endswith("|"):
        return _Source(trim(value[:-1]), "command", 0, line)
    if value[-1].isdigit() and (member := _IN_ARCHIVE.fullmatch(value)):
        return _Source(paths(member[1]), "archive", int(member[2]), line)
    return _Source(paths(value), "file", 0, line)


def _segment(value: str, line: int, recordings: Container[str], lengths: dict[str, float]) -> _Segment:
    fields = split_words(value)
    if len(fields) not in (3, 4) or (len(fields) == 4 and not re.fullmatch("[0-9]{1,4}", fields[3])):
        raise UserError(f"expected an id and then RECORDING START END [CHANNEL], found {value!r:.80} after the id.")
    recording, start = sys.intern(fields[0]), as_seconds(fields[1], "the start")
    end = None if _TO_THE_END.fullmatch(fields[2]) else as_seconds(fields[2], "the end")
    if recording not in recordings:
        raise UserError(f"the recording {recording!r:.80} is not in 'wav.scp'.")
    check_span(start, end, lengths.get(recording))
    return _Segment(recording, start, end, int(fields[3]) if len(fields) == 4 else None, line)


def _duration(value: str, line: int) -> float:
    return as_seconds(value, "the duration")


def _speaker(value: str, line: int) -> str:
    if not value:
        raise UserError("the speaker is missing.")
    return sys.intern(value)


def _file_and_side(value: str, line: int) -> tuple[str, str | None]:
    if len(fields := split_words(value)) != 2:
        raise UserError(f"expected an id and then FILE SIDE, such as 'call7 A', found {value!r:.80} after the id.")
    return fields[0], fields[1]
