"""Audio files that Kaldi's tables name other than by a path: members of archives, and what commands print."""

from __future__ import annotations

import io
import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from returnn_tf.base.errors import UserError
from returnn_tf.base.text import decode, trim
from returnn_tf.datasets.audio.samples import cut_off

__all__ = ["MAX_OUTPUT_BYTES", "archive_member", "command_output"]

MAX_OUTPUT_BYTES = 2**32
_BLOCK_BYTES = 2**20
_SHOWN_BYTES = 300


def archive_member(archive: IO[bytes], offset: int) -> IO[bytes]:
    """The audio file at `offset`: WAV as Kaldi writes it, or any format after kaldiio's mark "AUDIO" and a size."""
    total = archive.seek(0, io.SEEK_END)
    archive.seek(min(offset, total))
    head = archive.read(16)
    if head.startswith(b"RIFF"):
        start, size = offset, 8 + int.from_bytes(head[4:8], "little")
    elif head.startswith(b"AUDIO") and len(head) > 5:
        start, size = offset + 6 + head[5], int.from_bytes(head[6 : 6 + head[5]], "little")
    else:
        hint = "Matrices of features, NumPy arrays and pickles are not read."
        raise UserError(f"no audio file starts there, but {head[:8]!r}; the archive has {total:,} bytes.", hint)
    if start + size > total:
        raise cut_off(f"the archive has {total - start:,} of its {size:,} bytes")
    return io.BufferedReader(_Window(archive, start, size))


class _Window(io.RawIOBase):
    """A part of a file as a file of its own."""

    def __init__(self, file: IO[bytes], start: int, size: int) -> None:
        self._file, self._start, self._size, self._position = file, start, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if (position := offset + (0, self._position, self._size)[whence]) < 0:
            raise OSError("cannot seek before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        if (size := min(len(buffer), self._size - self._position)) <= 0:
            return 0
        self._file.seek(self._start + self._position)
        content = self._file.read(size)
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)


@contextmanager
def command_output(command: str) -> Iterator[IO[bytes]]:
    """Run a shell command in the working directory, as Kaldi does. The caller has made sure that this is allowed."""
    if "\0" in command:
        raise UserError("the command holds a null character.")
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as messages:
        options: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": messages}
        with subprocess.Popen(command, shell=True, **options) as process:
            assert process.stdout
            while block := process.stdout.read(_BLOCK_BYTES):
                if output.tell() + len(block) > MAX_OUTPUT_BYTES:
                    process.kill()
                    raise UserError(f"the command prints more than {MAX_OUTPUT_BYTES:,} bytes.")
                output.write(block)
        if process.returncode or not output.tell():
            messages.seek(max(messages.seek(0, io.SEEK_END) - _SHOWN_BYTES, 0))
            cause = f"failed with status {process.returncode}" if process.returncode else "printed nothing"
            raise UserError(f"the command {cause}.", trim(decode(messages.read(), "", errors="replace")))
        output.seek(0)
        yield output
