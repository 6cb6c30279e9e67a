"""Random access to the lines of large text files."""

from __future__ import annotations

import functools
import itertools
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from returnn_tf.base.errors import UserError
from returnn_tf.base.files import MAX_LINE_LENGTH, PathLike, line_too_long, require_file
from returnn_tf.base.text import SPACES, decode
from returnn_tf.datasets.core.ragged import joined, offsets
from returnn_tf.datasets.files.open_file import OpenFile, temporary_space
from returnn_tf.datasets.text.unpacking import kind_of, line_blocks
from returnn_tf.datasets.vocabulary.text_encoder import spread_indices

__all__ = ["Lines"]

_SCAN_BYTES = 2**20
_LINES_PER_READ = 4096
_NEWLINE, _RETURN = b"\n\r"


class Lines:
    """The lines of some files, numbered through. They stay on disk, and the index takes 8 or 12 bytes for each.

    Files that are not plain UTF-8 are first unpacked into one temporary file. With `limit`, only that many
    lines of each file are read, and `estimated_total` is a guess at how many all of them hold.
    """

    def __init__(self, paths: Sequence[PathLike], *, skip_empty: bool, limit: int | None = None) -> None:
        with ExitStack() as stack:
            spool = functools.cache(lambda: stack.enter_context(temporary_space()))
            self._files = [_File(require_file(path), spool, skip_empty, limit) for path in paths]
        self.counts = [len(file.starts) for file in self._files]
        self.estimated_total = sum(file.estimated_total for file in self._files)
        self.num_bytes = joined([file.lengths for file in self._files])
        self._starts = joined([file.starts for file in self._files])
        self._first_lines = offsets(np.array(self.counts))
        for file in self._files:
            del file.starts, file.lengths

    def __len__(self) -> int:
        return len(self._starts)

    def read(self, indices: np.ndarray) -> list[str]:
        """These lines, without the white space around them."""
        numbers, parts = self._file_numbers(indices), {}
        for number in np.unique(numbers).tolist():
            chosen = indices[numbers == number]
            starts = self._starts[chosen].astype(np.int64)
            parts[number] = iter(self._files[number].content.read(starts, self.num_bytes[chosen]))
        lines = list(map(next, map(parts.__getitem__, numbers.tolist())))
        try:
            # Behind a line end, no line can be taken for the beginning of a file.
            text = decode(b"\n".join([b"", *lines, b""]), "the corpus")
        except UserError as error:
            cause = error.__cause__
            assert isinstance(cause, UnicodeDecodeError)
            error.where = [self.locate(indices[cause.object.count(b"\n", 1, cause.start)])]
            raise
        return list(map(str.strip, text.split("\n")[1:-1], itertools.repeat(SPACES)))

    def sample(self) -> Iterator[str]:
        """Some lines from all over the files."""
        return (self.read(index)[0] for index in spread_indices(len(self))[:, None])

    def each(self, indices: np.ndarray) -> Iterator[tuple[int, str]]:
        """Like `read` for any number of lines, each with its index."""
        for start in range(0, len(indices), _LINES_PER_READ):
            block = indices[start : start + _LINES_PER_READ]
            yield from zip(block.tolist(), self.read(block), strict=True)

    def locate(self, index: int) -> str:
        return self._files[self._file_numbers(np.array([index]))[0]].locate(int(self._starts[index]))

    def _file_numbers(self, indices: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._first_lines, indices, side="right") - 1


class _File:
    """The index of one file's lines in `content`, which is the file itself, or the temporary one from `spool`."""

    content: OpenFile
    starts: np.ndarray
    lengths: np.ndarray
    estimated_total: int

    def __init__(
        self, path: Path, spool: Callable[[], tuple[IO[bytes], OpenFile]], skip_empty: bool, limit: int | None
    ) -> None:
        self._where = f"file {str(path)!r}"
        self.kind = kind_of(path)
        self._skip_empty = skip_empty and self.kind != "bliss"
        self._begin = 0
        with self._failures_reported():
            if self.kind == "plain":
                with path.open("rb") as file:
                    self.content = OpenFile(file, self._where)
                    self._index(file, limit)
            else:
                target, self.content = spool()
                self._begin = target.seek(0, os.SEEK_END)
                share = self._unpack(path, target, limit)
                self._index(target, None)
                self.estimated_total = round(self.estimated_total / share)
        self.starts, self.lengths = self.starts[:limit], self.lengths[:limit]

    @contextmanager
    def _failures_reported(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            hint = f"Packed files need room in {tempfile.gettempdir()!r}; TMPDIR chooses another folder."
            raise UserError(f"cannot read it: {error}.", None if error.filename else hint, self._where) from error

    def _unpack(self, path: Path, target: IO[bytes], limit: int | None) -> float:
        """Write at least `limit` lines, and return their share of the file."""
        count = 0
        for lines, share in line_blocks(path, self.kind):
            target.write("\n".join([*lines, ""]).encode())
            if limit and (count := count + len(lines) - lines.count("") * self._skip_empty) >= limit:
                return share
        return 1.0

    def _index(self, file: IO[bytes], limit: int | None) -> None:
        size = file.seek(0, os.SEEK_END)
        offset_type = np.uint32 if size < 2**32 else np.int64
        starts, lengths, count, share = [np.zeros(0, offset_type)], [np.zeros(0, np.int32)], 0, 1.0
        num_scanned = 0
        for block_starts, block_lengths, position in _scan(file, self._begin):
            if block_lengths.max(initial=0) > MAX_LINE_LENGTH:
                raise line_too_long(f"{self._where}, line {num_scanned + block_lengths.argmax() + 1}")
            num_scanned += len(block_starts)
            kept = block_lengths > 0 if self._skip_empty and not block_lengths.all() else slice(None)
            starts.append(block_starts[kept].astype(offset_type))
            lengths.append(block_lengths[kept].astype(np.int32))
            if (count := count + len(starts[-1])) >= (limit or np.inf):
                share = position / size
                break
        self.starts, self.lengths = np.concatenate(starts), np.concatenate(lengths)
        self.estimated_total = round(count / share)

    def locate(self, offset: int) -> str:
        number = 1
        for starts, _, _ in _scan(self.content.stream(), self._begin):
            number += int(np.count_nonzero(starts < offset))
            if (starts >= offset).any():
                break
        return f"{self._where}, {'segment' if self.kind == 'bliss' else 'line'} {number}"


def _scan(file: IO[bytes], begin: int) -> Iterator[tuple[np.ndarray, np.ndarray, int]]:
    """The starts and lengths of the lines from `begin` on, without their ends, and how far the file has been read.

    A line that is too long is the last, and is not followed to its end.
    """
    start = position = file.seek(begin)
    follows_return = False
    for content, ends, has_returns in _blocks(file):
        if len(ends):
            starts = np.concatenate([[start], ends[:-1] + (position + 1)])
            lengths = ends + position - starts
            if has_returns or follows_return:
                # Both bytes of a CRLF are among the ends, but between them is no line.
                is_second = (content.take(ends - 1) == _RETURN) & (content[ends] == _NEWLINE)
                if ends[0] == 0:
                    is_second[0] = follows_return and content[0] == _NEWLINE
                starts, lengths = starts[~is_second], lengths[~is_second]
            yield starts, lengths, position + len(content)
            start = position + ends[-1] + 1
        position, follows_return = position + len(content), content[-1] == _RETURN
        if position - start > MAX_LINE_LENGTH:
            break
    if start < position:
        yield np.array([start]), np.array([position - start]), position


def _blocks(file: Any) -> Iterator[tuple[np.ndarray, np.ndarray, bool]]:
    """The rest of the file in blocks, each with the places of its LFs and CRs, and whether there is a CR.

    Another thread works one block ahead.
    """
    buffers, is_end = itertools.cycle([bytearray(_SCAN_BYTES), bytearray(_SCAN_BYTES)]), np.empty(_SCAN_BYTES, bool)

    def read(buffer: bytearray) -> tuple[np.ndarray, np.ndarray, bool]:
        size = file.readinto(buffer)
        content = np.frombuffer(buffer, np.uint8, size)
        found = np.equal(content, _NEWLINE, out=is_end[:size])
        if has_returns := buffer.find(_RETURN, 0, size) >= 0:
            found |= content == _RETURN
        return content, np.flatnonzero(found), has_returns

    with ThreadPoolExecutor(1) as thread:
        ahead = thread.submit(read, next(buffers))
        while len((block := ahead.result())[0]):
            ahead = thread.submit(read, next(buffers))
            yield block
