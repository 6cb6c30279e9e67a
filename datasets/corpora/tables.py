"""Hugging Face datasets with an audio column, as Parquet or Arrow files, read by pyarrow."""

from __future__ import annotations

import bisect
import itertools
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from returnn_tf.base.errors import UserError, located
from returnn_tf.base.files import has_extension, require_file
from returnn_tf.base.json_text import read_json_object
from returnn_tf.datasets.corpora.manifests import (
    START_COLUMNS,
    TIME_COLUMNS,
    AudioPaths,
    as_name,
    as_seconds,
    as_transcript,
    refuse_duplicates,
    span_in_row,
    tag_of_segment,
)
from returnn_tf.datasets.corpora.utterance import Utterance, place

__all__ = ["AudioTable", "files_of_saved_dataset", "read_tables"]

_TEXT_COLUMNS = "text", "sentence", "transcription", "transcript", "normalized_text"
_SPEAKER_COLUMNS = "speaker_id", "speaker", "client_id"


def files_of_saved_dataset(folder: str) -> list[str]:
    """The Arrow files in a folder of `save_to_disk`."""
    state = os.path.join(folder, "state.json")
    files = read_json_object(state).get("_data_files")
    if not isinstance(files, list) or not all(isinstance(file, dict) for file in files):
        raise UserError("expected a list of files as '_data_files'.", where=place(state, 0))
    with located(place(state, 0)):
        return [os.path.join(folder, as_name(file.get("filename"), "'filename'")) for file in files]


def read_tables(files: Sequence[str]) -> list[Utterance]:
    utterances = [utterance for file in files for utterance in AudioTable(file).utterances()]
    refuse_duplicates(utterances)
    return utterances


class AudioTable:
    """One file. Parquet is read in whole groups of rows, of which the last is kept. Arrow is mapped into memory."""

    def __init__(self, path: str) -> None:
        self.path, self._paths = path, AudioPaths(path)
        self._group: tuple[int, Any] = -1, None
        require_file(path)
        with self._errors() as pyarrow:
            self._parquet = pyarrow.parquet.ParquetFile(path) if has_extension(path, ".parquet") else None
            if self._parquet:
                self._schema, metadata = self._parquet.schema_arrow, self._parquet.metadata
                sizes = [metadata.row_group(group).num_rows for group in range(metadata.num_row_groups)]
                self._first_rows = [0, *itertools.accumulate(sizes)]
            else:
                self._arrow = pyarrow.ipc.open_stream(pyarrow.memory_map(path)).read_all()
                self._schema = self._arrow.schema
            structs = [field for field in self._schema if pyarrow.types.is_struct(field.type)]
            columns = [field.name for field in structs if {part.name for part in field.type} == {"bytes", "path"}]
            if "audio" not in columns and len(columns) != 1:
                message = f"expected one audio column, or one named 'audio', among {self._schema.names!r:.200}."
                raise UserError(message, "HuggingFaceDataset reads any columns.")
            self._audio = "audio" if "audio" in columns else columns[0]

    def utterances(self) -> Iterator[Utterance]:
        """The tag is the column `id`, or else the audio's path and start if no two rows share them, or else the row."""
        with self._errors() as pyarrow:
            types, kinds = dict(zip(self._schema.names, self._schema.types, strict=True)), pyarrow.types
            paths = self._values(self._audio, "path")
            # A number as `id` counts rows or sentences, and is no name.
            id_columns = ["id"] if "id" in types and not kinds.is_integer(types["id"]) else []
            ids, texts, speakers = (
                next((self._values(name) for name in choices if name in types), [None] * len(paths))
                for choices in (id_columns, _TEXT_COLUMNS, _SPEAKER_COLUMNS)
            )
            numbers = [name for name, kind in types.items() if kinds.is_floating(kind) or kinds.is_integer(kind)]
            times = {name: self._values(name) for name in numbers if name in TIME_COLUMNS}
        starts = next((values for name, values in times.items() if name in START_COLUMNS), [0] * len(paths))
        has_names = all(paths) and len(set(zip(paths, starts, strict=True))) == len(paths)
        for row, (path, tag, text, speaker) in enumerate(zip(paths, ids, texts, speakers, strict=True)):
            with located(f"{place(self.path, 0)}, row {row}"):
                cells = {name: values[row] for name, values in times.items()}
                start, end = span_in_row(cells)
                seconds = end - start if end else None if start else cells.get("duration")
                if not tag:
                    tag = tag_of_segment(path, start) if has_names else f"{os.path.basename(self.path)}/{row}"
                utterance = Utterance(
                    as_name(tag, "the id"),
                    as_transcript(text),
                    self.path,
                    start,
                    end,
                    speaker=None if speaker is None else str(speaker),
                    seconds=None if seconds is None else as_seconds(seconds, "'duration'"),
                    recording=tag,
                    storage="table",
                    position=row,
                    may_be_cut=True,
                    manifest=self.path,
                )
            yield utterance

    def audio(self, row: int) -> bytes | str:
        """The content of the audio file in a row, or else its path."""
        with self._errors():
            if self._parquet:
                group = bisect.bisect_right(self._first_rows, row) - 1
                if (kept := self._group)[0] != group:
                    kept = self._group = group, self._parquet.read_row_group(group, [self._audio]).column(0)
                cell = kept[1][row - self._first_rows[group]].as_py()
            else:
                cell = self._arrow.column(self._audio)[row].as_py()
        if not cell or not (cell["bytes"] or cell["path"]):
            raise UserError("this row has no audio.")
        return cell["bytes"] or self._paths(cell["path"])

    def forget_rows(self) -> None:
        self._group = -1, None

    def _values(self, column: str, part: str | None = None) -> list[Any]:
        table = self._parquet.read([f"{column}.{part}" if part else column]) if self._parquet else self._arrow
        table = table.select([column])
        return (table.flatten().column(f"{column}.{part}") if part else table.column(0)).to_pylist()

    @contextmanager
    def _errors(self) -> Iterator[Any]:
        """Gives the library."""
        with located(place(self.path, 0)):
            try:
                import pyarrow.parquet
            except ImportError as error:
                raise UserError("reading it needs pyarrow.", "pip install 'returnn-tf[huggingface]'") from error
            try:
                yield pyarrow
            except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
                raise UserError(f"this is not a whole Parquet or Arrow file: {error!s:.120}") from error
