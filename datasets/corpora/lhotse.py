"""Lhotse's manifests: cuts, or recordings with supervisions. Lhotse itself cannot be imported without PyTorch."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from returnn_tf.base.errors import UserError
from returnn_tf.datasets.corpora.manifests import (
    AudioPaths,
    as_channel,
    as_name,
    as_seconds,
    as_shared_name,
    as_transcript,
    at_line,
    check_span,
    json_entries,
    refuse_duplicates,
    repeated_id,
)
from returnn_tf.datasets.corpora.utterance import Effects, Storage, Utterance
from returnn_tf.datasets.files.lists import examples

__all__ = ["read_lhotse_manifest"]

_log = logging.getLogger(__name__)

_Item = TypeVar("_Item")
_Entry = dict[str, Any]
_Channel = int | tuple[int, ...]
_ROUNDING_SECONDS = 0.05
_STORAGE: dict[str, Storage] = {"file": "file", "url": "file", "command": "command"}
_SAVE_AUDIO = "Lhotse's `CutSet.save_audios` writes plain cuts of such audio."


class _Source(NamedTuple):
    file: str
    storage: Storage
    channels: tuple[int, ...]


class _Recording(NamedTuple):
    name: str
    sources: list[_Source]
    seconds: float
    effects: Effects | None
    manifest: str
    line: int


def read_lhotse_manifest(path: str) -> list[Utterance]:
    """`path` has cuts, supervisions or recordings. The latter two find each other by their names."""
    first = next((entry for _, entry in json_entries(path)), {})
    if "sources" in first:
        utterances = _read_recordings(path, _partner(path, "recordings", "supervisions"))
    elif "recording_id" in first and "type" not in first:
        if not (recordings := _partner(path, "supervisions", "recordings")):
            hint = "They lie in the same folder, with 'recordings' where this name has 'supervisions'."
            raise at_line(UserError("these are supervisions, and their recordings are missing.", hint), path, 0)
        utterances = _read_recordings(recordings, path)
    else:
        paths = AudioPaths(path)
        utterances = _parsed(path, lambda entry, line: _cut(entry, paths, path, line))
    refuse_duplicates(utterances)
    return utterances


def _partner(path: str, own: str, other: str) -> str | None:
    folder, name = os.path.split(path)
    partner = os.path.join(folder, name.replace(own, other)).removesuffix(".gz")
    candidates = [partner + ".gz", partner] if name.endswith(".gz") else [partner, partner + ".gz"]
    return next(filter(os.path.exists, candidates), None) if own in name else None


def _parsed(path: str, parse: Callable[[_Entry, int], _Item]) -> list[_Item]:
    items = []
    for line, entry in json_entries(path):
        try:
            items.append(parse(entry, line))
        except UserError as error:
            at_line(error, path, line).where += [] if line else [f"id {entry.get('id')!r:.60}"]
            raise
    return items


def _read_recordings(path: str, supervisions: str | None) -> list[Utterance]:
    paths, recordings = AudioPaths(path), dict[str, _Recording]()

    def add(entry: _Entry, line: int) -> Utterance | None:
        recording = _recording(entry, paths, path, line)
        if (first := recordings.setdefault(recording.name, recording)) is not recording:
            raise repeated_id(recording.name, first.line)
        if supervisions:
            return None
        channels = tuple(channel for source in recording.sources for channel in source.channels)
        whole = {"id": recording.name, "start": 0, "duration": recording.seconds, "channel": list(channels)}
        return _utterance(whole, recording, None, None, path, line)

    def supervised(entry: _Entry, line: int) -> Utterance:
        if not (recording := recordings.get(name := as_name(entry.get("recording_id"), "'recording_id'"))):
            raise UserError(f"it has no audio: the recording {name!r:.80} is not in {path!r}.")
        return _utterance(entry, recording, as_transcript(entry.get("text")), _speaker(entry), str(supervisions), line)

    whole_recordings = _parsed(path, add)
    if not supervisions:
        return list(filter(None, whole_recordings))
    utterances = _parsed(supervisions, supervised)
    used = {utterance.recording for utterance in utterances}
    if unused := [name for name in recordings if name not in used]:
        _log.warning("%s has no supervision of %d recordings: %s.", supervisions, len(unused), examples(unused))
    return utterances


def _cut(entry: _Entry, paths: AudioPaths, manifest: str, line: int) -> Utterance:
    """One utterance, with the texts of all its supervisions."""
    if (kind := entry.get("type")) not in ("MonoCut", "MultiCut", "Cut"):
        if kind is None:
            raise UserError("expected a cut, but 'type' is missing.")
        raise UserError(f"a cut of the type {kind!r:.40} is not implemented.", _SAVE_AUDIO)
    if not isinstance(entry.get("recording"), dict):
        raise UserError("this cut has no 'recording'. Stored 'features' are not read.")
    duration = as_seconds(entry.get("duration"), "'duration'")
    supervisions = sorted(_objects(entry, "supervisions"), key=lambda each: _start_in_cut(each, duration))
    texts = [as_transcript(supervision.get("text")) for supervision in supervisions]
    text = None if not texts or None in texts else " ".join(filter(None, texts))
    speakers = set(map(_speaker, supervisions))
    recording = _recording(entry["recording"], paths, "", 0)
    return _utterance(entry, recording, text, speakers.pop() if len(speakers) == 1 else None, manifest, line)


def _start_in_cut(supervision: _Entry, cut_seconds: float) -> float:
    start, duration = supervision.get("start"), as_seconds(supervision.get("duration"), "a supervision's 'duration'")
    if not isinstance(start, int | float):
        raise UserError(f"expected seconds as a supervision's 'start', found {start!r:.40}.")
    if not -_ROUNDING_SECONDS <= start <= cut_seconds - duration + _ROUNDING_SECONDS:
        message = f"the supervision {supervision.get('id')!r:.80} reaches beyond the cut, so some text has no audio."
        raise UserError(message, "Make the cuts with `trim_to_supervisions(keep_overlapping=False)`.")
    return start


def _speaker(supervision: _Entry) -> str | None:
    return None if supervision.get("speaker") in (None, "") else as_shared_name(supervision["speaker"], "'speaker'")


def _utterance(
    entry: _Entry, recording: _Recording, text: str | None, speaker: str | None, manifest: str, line: int
) -> Utterance:
    """`entry` is a cut or a supervision."""
    start, seconds = as_seconds(entry.get("start"), "'start'"), as_seconds(entry.get("duration"), "'duration'")
    check_span(start, start + seconds, recording.seconds)
    stated_channel = as_channel(entry.get("channel", 0), "'channel'")
    source, channel = _source_of(stated_channel, recording)
    speed = recording.effects.speed if recording.effects else 1.0
    return Utterance(
        as_name(entry.get("id"), "'id'"),
        text,
        source.file,
        start * speed,
        (start + seconds) * speed,
        channel,
        speaker,
        seconds,
        recording.name,
        None if stated_channel == channel else str(_as_tuple(stated_channel)[0] + 1),
        storage=source.storage,
        effects=recording.effects,
        manifest=manifest,
        line=line,
        source_manifest=recording.manifest,
        source_line=recording.line,
    )


def _source_of(channel: _Channel, recording: _Recording) -> tuple[_Source, _Channel]:
    """The source that holds a recording's `channel`, and the number of that within it."""
    wanted = _as_tuple(channel)
    for source in recording.sources:
        if all(each in source.channels for each in wanted):
            found = tuple(map(source.channels.index, wanted))
            return source, found[0] if len(found) == 1 else found
    if missing := set(wanted).difference(*(source.channels for source in recording.sources)):
        raise UserError(f"the recording {recording.name!r:.80} has no channel {min(missing)}.")
    raise UserError("channels from several 'sources' in one utterance are not implemented.", _SAVE_AUDIO)


def _as_tuple(channel: _Channel) -> tuple[int, ...]:
    return channel if isinstance(channel, tuple) else (channel,)


def _recording(entry: _Entry, paths: AudioPaths, manifest: str, line: int) -> _Recording:
    return _Recording(
        as_shared_name(entry.get("id"), "the recording's 'id'"),
        [_source(source, paths) for source in _objects(entry, "sources")],
        as_seconds(entry.get("duration"), "the recording's 'duration'"),
        _effects(_objects(entry, "transforms")),
        manifest,
        line,
    )


def _source(entry: _Entry, paths: AudioPaths) -> _Source:
    if not (storage := _STORAGE.get(kind := as_name(entry.get("type"), "a source's 'type'"))):
        raise UserError(f"a source of the type {kind!r:.40} is not implemented.", _SAVE_AUDIO)
    name = as_shared_name(entry.get("source"), "'source'")
    channels = _as_tuple(as_channel(entry.get("channels"), "'channels'"))
    return _Source(name if storage == "command" else paths(name), storage, channels)


def _effects(transforms: list[_Entry]) -> Effects | None:
    if not transforms:
        return None
    speed, gain, rate = Effects()
    for transform in transforms:
        if (name := transform.get("name")) == "Speed":
            speed *= _argument(transform, "factor", 0.25, 4)
        elif name == "Volume":
            gain *= _argument(transform, "factor", 0, 1000)
        elif name == "Resample":
            rate = int(_argument(transform, "target_sampling_rate", 1000, 768000))
        else:
            raise UserError(f"the transform {name!r:.40} is not implemented.", _SAVE_AUDIO)
    return Effects(speed, gain, rate)


def _argument(transform: _Entry, name: str, low: float, high: float) -> float:
    value = arguments.get(name) if isinstance(arguments := transform.get("kwargs"), dict) else None
    if not isinstance(value, int | float) or not low <= value <= high:
        raise UserError(f"expected {name!r} from {low} to {high} in {transform['name']!r}, found {value!r:.40}.")
    return value


def _objects(entry: _Entry, key: str) -> list[_Entry]:
    values = entry.get(key) or []
    if not isinstance(values, list) or not all(isinstance(value, dict) for value in values):
        raise UserError(f"expected a list of objects as {key!r}, found {values!r:.60}.")
    return values
