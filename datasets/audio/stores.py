"""Files by name, in a folder or in a zip file. The extension of a name may be in any letter case."""

from __future__ import annotations

import io
import os
import unicodedata
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from returnn_tf.base.errors import UserError, located
from returnn_tf.base.files import MAX_UNPACKED_BYTES, PathLike, require_file
from returnn_tf.base.text import decode
from returnn_tf.datasets.files.lists import examples
from returnn_tf.datasets.files.open_file import OpenFile

__all__ = ["MAX_MEMBER_BYTES", "Folder", "Store", "Zip", "read_member_text"]

MAX_MEMBER_BYTES = 2**31


class Folder:
    """An absolute name stands for itself."""

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)

    def where(self, name: str) -> str:
        return f"file {str(self.path / name)!r}"

    def open(self, name: str) -> IO[bytes]:
        path = self.path / name
        try:
            if not path.is_file():
                neighbours = os.listdir(path.parent) if path.parent.is_dir() else []
                found = _by_spelling(neighbours).get(_spelling(path.name))
                path = require_file(path.with_name(found) if found else path)
            return path.open("rb")
        except (OSError, ValueError) as error:
            raise UserError(f"cannot read it: {getattr(error, 'strerror', error)}.", where=self.where(name)) from error

    def read(self, name: str) -> bytes:
        with self.open(name) as file:
            return file.read()

    def close(self) -> None:
        """Nothing stays open."""


class Zip:
    """Reads the list of members when it is needed, and again in a forked process. It keeps no descriptor of its own."""

    def __init__(self, path: PathLike) -> None:
        self.path = require_file(path)
        self._open: dict[int, zipfile.ZipFile] = {}
        self._spellings: dict[str, str] = {}

    def where(self, name: str) -> str:
        return f"file {str(self.path)!r}, member {name!r}"

    def names(self) -> list[str]:
        return self._archive().namelist()

    def open(self, name: str) -> IO[bytes]:
        """The member is read at once, because only then is its checksum tested."""
        return io.BytesIO(self.read(name))

    def read(self, name: str, limit: int = MAX_MEMBER_BYTES) -> bytes:
        archive = self._archive()
        with located(self.where(name)), _zip_errors():
            if (member := self._member(name)).file_size > limit:
                raise UserError(f"it unpacks to {member.file_size:,} bytes; the limit is {limit:,}.")
            return archive.read(member)

    def _member(self, name: str) -> zipfile.ZipInfo:
        try:
            return self._archive().getinfo(name)
        except KeyError:
            self._spellings = self._spellings or _by_spelling(self.names())
        if found := self._spellings.get(_spelling(name)):
            return self._archive().getinfo(found)
        similar = (other for other in self.names() if Path(other).suffix.lower() == Path(name).suffix.lower())
        raise UserError("there is no such member.", f"Of this kind it has {examples(similar)}.")

    def _archive(self) -> zipfile.ZipFile:
        if os.getpid() not in self._open:
            where = f"file {str(self.path)!r}"
            with located(where), _zip_errors(), self.path.open("rb") as file:
                self._open = {os.getpid(): zipfile.ZipFile(OpenFile(file, where).stream())}
        return self._open[os.getpid()]

    def close(self) -> None:
        self._open, self._spellings = {}, {}


Store = Folder | Zip


def read_member_text(store: Store, name: str) -> str:
    return decode(
        store.read(name, MAX_UNPACKED_BYTES) if isinstance(store, Zip) else store.read(name), store.where(name)
    )


def _spelling(name: str) -> str:
    """The same for an extension in any letter case, and for accents as macOS or as others encode them."""
    stem, extension = os.path.splitext(unicodedata.normalize("NFC", name))
    return stem + extension.lower()


def _by_spelling(names: Iterable[str]) -> dict[str, str]:
    return {_spelling(name): name for name in names}


@contextmanager
def _zip_errors() -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError) as error:
        raise UserError(f"this zip file is cut off, damaged or encrypted: {error!s:.100}.") from error
