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
from returnn_tf.datasets.corpora.manifests import AudioPaths, as_name, as_seconds, as_transcript, refuse_duplicates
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
        with self._errors() as pyarrow:
            names = self._values(self._audio, "path")
            # A number as `id` counts rows or sentences, and is no name.
            has_ids = "id" in self._schema.names and not pyarrow.types.is_integer(self._schema.field("id").type)
            ids = self._values("id") if has_ids else names
            texts, speakers, durations = (
                next((self._values(name) for name in choices if name in self._schema.names), [None] * len(names))
                for choices in (_TEXT_COLUMNS, _SPEAKER_COLUMNS, ["duration"])
            )
        for row, (tag, text, speaker, duration) in enumerate(zip(ids, texts, speakers, durations, strict=True)):
            with located(f"{place(self.path, 0)}, row {row}"):
                name = as_name(tag or f"{os.path.basename(self.path)}/{row}", "the id")
                utterance = Utterance(
                    name,
                    as_transcript(text),
                    self.path,
                    speaker=None if speaker is None else str(speaker),
                    seconds=None if duration is None else as_seconds(duration, "'duration'"),
                    recording=name,
                    storage="table",
                    position=row,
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
