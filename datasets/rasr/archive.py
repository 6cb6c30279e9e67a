"""RASR's archives ("caches"): a file or folder of named payloads, or a bundle that lists several."""

from __future__ import annotations

import mmap
import zlib
from pathlib import Path
from typing import NamedTuple

from returnn_tf.base.errors import UserError, located
from returnn_tf.base.files import PathLike, read_bytes, require_file
from returnn_tf.datasets.files.lists import named_file, read_items
from returnn_tf.datasets.rasr.binary import Cursor

__all__ = ["ENTRY_END", "ENTRY_START", "MAGIC", "Entry", "read_index"]

MAGIC = b"SP_ARC1\0"
ENTRY_START, ENTRY_END = b"\x55\xaa\x55\xaa", b"\xaa\x55\xaa\x55"
_SIZES_BYTES = 12  # size, packed size, checksum
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


class Entry(NamedTuple):
    """Where a payload lies. No file stays open, since a bundle may list thousands."""

    path: Path
    size: int
    start: int | None = None  # None: the payload is the whole file
    packed_size: int = 0

    @property
    def where(self) -> str:
        return f"file {str(self.path)!r}"

    def read(self) -> bytes:
        if self.start is None:
            return read_bytes(self.path)
        stored_size = self.packed_size or self.size
        try:
            with self.path.open("rb") as file:
                file.seek(self.start)
                stored, end = file.read(stored_size), file.read(len(ENTRY_END))
            if end != ENTRY_END:
                raise UserError("it is cut off or damaged: this entry does not end where it should.")
            payload = (
                zlib.decompressobj(_GZIP_OR_ZLIB).decompress(stored, self.size + 1) if self.packed_size else stored
            )
        except (OSError, zlib.error) as error:
            raise UserError(f"cannot read this entry: {error}.") from error
        if len(payload) != self.size:
            raise UserError(f"it is damaged: this entry does not unpack to its {self.size:,} bytes.")
        return payload


def read_index(path: PathLike) -> dict[str, Entry]:
    """The entries by name, in stored order and without their attributes. In a bundle, the later archive wins."""
    if not str(path).lower().endswith(".bundle"):
        return _archive_index(Path(path))
    with located(f"file {str(path)!r}"):
        archives = dict.fromkeys(named_file(line, inside=path) for line in read_items(path))
        return {name: entry for archive in archives for name, entry in _archive_index(archive).items()}


def _archive_index(path: Path) -> dict[str, Entry]:
    if path.is_dir():
        files = sorted(file for file in path.rglob("[!.]*") if file.is_file())
        entries = {file.relative_to(path).as_posix(): Entry(file, file.stat().st_size) for file in files}
    else:
        entries = _file_index(require_file(path))
    return {name: entry for name, entry in entries.items() if name and not name.endswith(".attribs")}


def _file_index(path: Path) -> dict[str, Entry]:
    with located(f"file {str(path)!r}"):
        try:
            with path.open("rb") as file:
                header = file.read(len(MAGIC) + 1)
                if header[:-1] != MAGIC:
                    raise UserError("this is not a RASR archive.", "The name of a bundle must end in '.bundle'.")
                with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                    return _from_table(path, content) if header[-1] else _scan(path, content, is_whole=True)
        except OSError as error:
            raise UserError(f"cannot read it: {error.strerror}.") from error


def _from_table(path: Path, content: mmap.mmap) -> dict[str, Entry]:
    try:
        [table_start] = Cursor(content, len(content) - 8).numbers("Q")
        before = content[max(table_start - len(ENTRY_END), 0) : table_start]
        if before != ENTRY_END and table_start != len(MAGIC) + 1:
            raise UserError("no entry ends where the table should start.")
        table, entries = Cursor(content, table_start), {}
        for _ in range(table.u32()):
            name, (position, size, packed_size) = table.text(), table.numbers("QII")
            if position + _SIZES_BYTES + (packed_size or size) > table_start:
                raise UserError("an entry lies beyond the table.")
            entries[name] = Entry(path, size, position + _SIZES_BYTES, packed_size)
        return entries
    except UserError:
        # The entries themselves show where the file breaks off.
        raise _broken_after(_scan(path, content, is_whole=False), "its table of entries is missing") from None


def _scan(path: Path, content: mmap.mmap, *, is_whole: bool) -> dict[str, Entry]:
    """Walk from entry to entry, as for an archive whose writer did not close it. Only a whole one must end there."""
    cursor, entries = Cursor(content, len(MAGIC) + 1), dict[str, Entry]()
    while cursor.remaining:
        try:
            if cursor.take(len(ENTRY_START)) != ENTRY_START:
                raise UserError("no entry starts here.")
            name = cursor.text()
        except UserError:
            if is_whole:
                raise _broken_after(entries, "what follows is no entry") from None
            break
        with located(f"sequence {name!r}"):
            size, packed_size, _ = cursor.numbers("III")
            entries[name] = Entry(path, size, cursor.position, packed_size)
            cursor.skip((packed_size or size) + len(ENTRY_END))
    return entries


def _broken_after(entries: dict[str, Entry], symptom: str) -> UserError:
    last = f"sequence {next(reversed(entries))!r}" if entries else "its header"
    return UserError(f"it is cut off or damaged after {last}: {symptom}.")
