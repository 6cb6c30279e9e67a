"""A file as the decoding libraries get it."""

from __future__ import annotations

import io
from collections.abc import Callable
from typing import IO, Any

from returnn_tf.datasets.audio import trailers

__all__ = ["MPEG_SYNC", "DecoderInput", "normalized"]

MPEG_SYNC = b"\xff"
"""The first byte of each MP3 frame."""

_MAX_HEADER_BYTES = 2**16


class DecoderInput:
    """Reads `file` from its start. It has no name, so that only the content tells the format.

    With `size` it claims that length. Like C's, its `seek` fails with -1: a damaged header can point anywhere, and an
    exception could not pass through the library.
    """

    def __init__(self, file: IO[bytes], size: int | None = None) -> None:
        file.seek(0)
        self._file, self._size = file, size

    def __getattr__(self, name: str) -> Any:
        if name not in ("read", "readinto", "tell"):
            raise AttributeError(name)
        setattr(self, name, method := getattr(self._file, name))
        return method

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_END and self._size is not None:
            return max(self._size + offset, -1)
        try:
            return self._file.seek(offset, whence)
        except (OSError, ValueError, OverflowError):
            return -1


def normalized(file: IO[bytes]) -> IO[bytes]:
    """`file`, or a copy without what the decoders stumble over: a tag in front, or a size that was left open."""
    file.seek(0)
    head = file.read(24)
    if tag_size := trailers.id3_size(head):
        file.seek(tag_size)
        if not file.read(1).startswith(MPEG_SYNC):  # In MP3, the decoders expect tags.
            file.seek(0)
            content, start = file.read(), 0
            while tag_size := trailers.id3_size(content[start : start + len(head)]):
                start += tag_size
            return normalized(io.BytesIO(content[start:]))
    # These two were written to a pipe. W64 counts the 24 bytes of a chunk's head in its size.
    if head.startswith(b"caff"):
        return _with_size(file, b"data" + b"\xff" * 8, lambda rest: b"data" + rest.to_bytes(8, "big"))
    if head.startswith(b"riff") and head.endswith(b"\xff" * 8):
        file = _with_size(file, b"\xff" * 8, lambda rest: (rest + 24).to_bytes(8, "little"))
        return _with_size(file, b"\xff" * 7 + b"\x7f", lambda rest: (rest + 24).to_bytes(8, "little"))
    return file


def _with_size(file: IO[bytes], placeholder: bytes, replacement: Callable[[int], bytes]) -> IO[bytes]:
    """Replace a placeholder in the header by a function of the number of bytes that follow it."""
    file.seek(0)
    before, found, after = file.read(_MAX_HEADER_BYTES).partition(placeholder)
    if not found:
        return file
    after += file.read()
    return io.BytesIO(before + replacement(len(after)) + after)
