"""NeMo's manifests: a JSON object on each line."""

from __future__ import annotations

import os
import re
import sys
from typing import Any

from returnn_tf.base.errors import UserError
from returnn_tf.datasets.corpora.manifests import (
    AudioPaths,
    as_channel,
    as_seconds,
    as_shared_name,
    as_transcript,
    at_line,
    check_span,
    json_entries,
    refuse_duplicates,
    tag_of_segment,
    with_distinct_recordings,
)
from returnn_tf.datasets.corpora.utterance import Utterance, stem

__all__ = ["read_nemo_manifest"]

_END_OF_TAG = re.compile(r"(@[\d.e-]+)?(#\d+)?\Z")
_NOT_IMPLEMENTED = {
    "shard_id": "Name the manifest of the audio files, not that of a tarred dataset.",
    "text_filepath": "Write the transcript as 'text'.",
}


def read_nemo_manifest(path: str) -> list[Utterance]:
    """The tag is `audio_filepath`, followed by `@OFFSET` if that is not 0, and by `#CHANNEL` if one is chosen."""
    paths, utterances = AudioPaths(path), []
    for line, entry in json_entries(path):
        try:
            utterances.append(_utterance(entry, paths, path, line))
        except UserError as error:
            raise at_line(error, path, line) from None
    refuse_duplicates(utterances)
    return with_distinct_recordings(utterances, _file_as_written)


def _file_as_written(utterance: Utterance) -> str:
    """Without its extension. Unlike `file`, this does not depend on the working directory."""
    return os.path.splitext(_END_OF_TAG.sub("", utterance.tag))[0]


def _utterance(entry: dict[str, Any], paths: AudioPaths, manifest: str, line: int) -> Utterance:
    for key, hint in _NOT_IMPLEMENTED.items():
        if key in entry:
            raise UserError(f"the key {key!r} is not implemented.", hint)
    if entry.get("_skipme"):
        raise UserError("the key '_skipme' is not implemented.", "Remove the lines that have it set.")
    name = as_shared_name(entry.get("audio_filepath"), "'audio_filepath'")
    offset, duration = entry.get("offset"), entry.get("duration")
    start = 0.0 if offset is None else as_seconds(offset, "'offset'")
    # To NeMo, a duration of 0 means all the rest.
    seconds = None if duration is None else as_seconds(duration, "'duration'") or None
    end = None if seconds is None else start + seconds
    check_span(start, end)
    speaker = entry.get("speaker", entry.get("speaker_id"))
    channel = _channel(entry.get("channel_selector"))
    return Utterance(
        tag_of_segment(name, start) + (f"#{channel}" if isinstance(channel, int) else ""),
        as_transcript(entry.get("text")),
        paths(name),
        start,
        end,
        channel,
        None if speaker in (None, "") else as_shared_name(speaker, "the speaker"),
        seconds,
        sys.intern(stem(name)),
        manifest=manifest,
        line=line,
    )


def _channel(selector: Any) -> int | tuple[int, ...] | None:
    return None if selector is None or selector == "average" else as_channel(selector, "'channel_selector'")
