"""`returnn.sprint.cache`, once `SprintCache`: reading single entries of RASR's archives."""

from __future__ import annotations

from collections.abc import KeysView
from typing import Any

from returnn_tf.base.errors import UserError, located, unknown
from returnn_tf.base.files import PathLike
from returnn_tf.datasets.files.lists import read_items
from returnn_tf.datasets.rasr.archive import read_index
from returnn_tf.datasets.rasr.labeling import split_state
from returnn_tf.datasets.rasr.payloads import parse_alignments, parse_features

__all__ = ["FileArchive", "FileArchiveBundle", "open_file_archive"]


class FileArchive:
    """An archive, or a bundle of them."""

    def __init__(self, filename: PathLike, must_exists: bool = True, encoding: str = "ascii") -> None:
        if not must_exists:
            raise UserError("returnn_tf's FileArchive only reads.", "Write a cache with the task 'forward'.")
        self._entries, self._encoding = read_index(filename), encoding
        self.allophones: list[str] = []

    def file_list(self) -> KeysView[str]:
        return self._entries.keys()

    def has_entry(self, filename: str) -> bool:
        return filename in self._entries

    def set_allophones(self, f: PathLike) -> None:
        self.allophones = read_items(f)

    def get_allophones_list(self) -> list[str]:
        return self.allophones

    def read(self, filename: str, typ: str) -> Any:
        """A "str"; for "feat" the times and the vectors; for "align" each (frame, allophone, state, weight)."""
        if typ not in ("feat", "align", "str"):
            raise unknown("typ", typ, ["feat", "align", "str"])
        if filename not in self._entries:
            raise unknown("entry", filename, self._entries)
        entry = self._entries[filename]
        with located(f"{entry.where}, sequence {filename!r}"):
            if typ == "str":
                return entry.read().decode(self._encoding)
            if typ == "feat":
                vectors, times = parse_features(entry.read())
                return list(times), list(vectors)
            states = [
                (each, 0) if alignment.are_emissions else split_state(each)
                for alignment in parse_alignments(entry.read())
                for each in alignment.ids.tolist()
            ]
        return [(frame, allophone, state, 1) for frame, (allophone, state) in enumerate(states)]


FileArchiveBundle = FileArchive


def open_file_archive(archive_filename: PathLike, must_exists: bool = True, encoding: str = "ascii") -> FileArchive:
    return FileArchive(archive_filename, must_exists, encoding)
