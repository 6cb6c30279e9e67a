"""The tables of Mozilla's Common Voice, such as `train.tsv`, beside the folder `clips`."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator

from returnn_tf.base.errors import UserError
from returnn_tf.datasets.corpora.manifests import (
    as_seconds,
    as_transcript,
    at_line,
    numbered_lines,
    refuse_duplicates,
    span_in_row,
    tag_of_segment,
    with_distinct_recordings,
)
from returnn_tf.datasets.corpora.plain import tab_fields
from returnn_tf.datasets.corpora.utterance import Utterance, stem

__all__ = ["is_common_voice_header", "read_common_voice_table"]


def is_common_voice_header(line: str) -> bool:
    return {"path", "sentence"} <= set(_column_names(line))


def read_common_voice_table(path: str) -> list[Utterance]:
    """The tag is the column `path`, followed by `@START` for a segment that does not start at 0."""
    folder, utterances = os.path.dirname(path), []
    clips = os.path.join(folder, "clips" if os.path.isdir(os.path.join(folder, "clips")) else "", "")
    lengths = _read_lengths(os.path.join(folder, "clip_durations.tsv"))
    for line, row in _rows(path, "path", "sentence"):
        try:
            utterances.append(_utterance(row, clips, lengths, path, line))
        except UserError as error:
            raise at_line(error, path, line) from None
    refuse_duplicates(utterances)
    return with_distinct_recordings(utterances, lambda each: os.path.splitext(each.file.removeprefix(clips))[0])


def _utterance(row: dict[str, str], clips: str, lengths: dict[str, float], manifest: str, line: int) -> Utterance:
    if not (name := row["path"]):
        raise UserError("it has no audio: the column 'path' is empty.")
    file = name if "." in name else f"{name}.mp3"  # The first releases leave out the extension.
    start, end = span_in_row(row)
    return Utterance(
        tag_of_segment(name, start),
        as_transcript(row["sentence"]),
        file if file.startswith("/") else clips + file,
        start,
        end,
        speaker=sys.intern(row.get("client_id", "")) or None,
        seconds=end - start if end else None if start else lengths.get(file),
        recording=stem(file),
        may_be_cut=True,
        manifest=manifest,
        line=line,
    )


def _read_lengths(path: str) -> dict[str, float]:
    lengths = {}
    for line, row in _rows(path, "clip", "duration[ms]") if os.path.exists(path) else ():
        try:
            lengths[row["clip"]] = as_seconds(row["duration[ms]"], "the duration, in thousandths") / 1000
        except UserError as error:
            raise at_line(error, path, line) from None
    return lengths


def _rows(path: str, *needed: str) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row by the names in the header. Editors drop the empty fields at the end of a row."""
    lines = numbered_lines(path)
    number, header = next(lines, (1, ""))
    names = _column_names(header)
    if any(names.count(name) != 1 for name in needed):
        raise at_line(UserError(f"expected the columns {needed}, each once, found {header!r:.80}."), path, number)
    fewest = max(map(names.index, needed)) + 1
    for number, line in lines:
        fields = tab_fields(line)
        if len(fields) != len(names) and '"' in line:  # Quotes in two sentences or fields may seem to enclose tabs.
            fields = [field for part in line.split("\t") for field in tab_fields(part)]
        if len(fields) < len(names) and fields[-1].startswith('"') and fields[-1].count('"') % 2:
            raise at_line(UserError("a field in quotes goes on in the next line.", "Join the lines."), path, number)
        if len(fields) < fewest or any(fields[len(names) :]):
            raise at_line(UserError(f"it has {len(fields)} columns, but the header {len(names)}."), path, number)
        if any(fields):
            yield number, dict(zip(names, fields, strict=False))


def _column_names(header: str) -> list[str]:
    return [name.lower().replace(" ", "_") for name in tab_fields(header)]
