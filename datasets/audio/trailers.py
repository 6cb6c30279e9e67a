"""What follows the last sample of a file. Decoders stop there, also where more audio comes."""

from __future__ import annotations

import io
import re
from typing import IO

from returnn_tf.base.errors import UserError

__all__ = ["TAGS", "id3_size", "next_file_start", "refuse_joined_file", "refuse_unstated_samples"]

TAGS = b"ID3", b"TAG", b"APETAGEX", b"LYRICS"
"""How the tags start that programs put before or after a file of any format."""

_FILE_START = re.compile(
    rb"RIF[FX]....WAVE|RF64....WAVE|FORM....AIF[FC]|\.snd\0\0\0[\x18-\xff]|caff\0\x01\0\0"
    rb"|fLaC[\0\x80]\0\0\x22|OggS\0\x02\0\0|\0\0\0[\x10-\x40]ftyp|wvpk...\0[\x02-\x10]\x04",
    re.DOTALL,
)
_FILE_START_BYTES = 12
_CHUNK_START = re.compile(rb"[A-Za-z_(][ -~]{3}(?P<size>....)", re.DOTALL)
_ID3_HEADER = re.compile(rb"ID3[\x02-\x04].(?P<flags>.)(?P<size>[\0-\x7f]{4})", re.DOTALL)
_ID3_HEADER_BYTES, _ID3_HAS_FOOTER = 10, 0x10
_PADDING = b"\0\xff"
_STRAY_BYTES = 32  # such as a line end, or a part of a sample
_BLOCK_BYTES = 2**20


def id3_size(content: bytes) -> int:
    """The size of the ID3v2 tag that `content` starts with, or 0."""
    if not (header := _ID3_HEADER.match(content)):
        return 0
    size = sum(byte << 7 * place for place, byte in enumerate(reversed(header["size"])))
    return size + _ID3_HEADER_BYTES * (2 if header["flags"][0] & _ID3_HAS_FOOTER else 1)


def next_file_start(file: IO[bytes], start: int) -> int | None:
    """The first byte from `start` on at which an audio file begins."""
    position, block = file.seek(start), b""
    while more := file.read(_BLOCK_BYTES):
        position, block = position + len(more), block[-_FILE_START_BYTES:] + more
        if found := _FILE_START.search(block):
            return position - len(block) + found.start()
    return None


def refuse_joined_file(file: IO[bytes], start: int) -> None:
    """Raise a `UserError` if another audio file begins at or after the byte `start`."""
    if (position := next_file_start(file, start)) is not None:
        message = f"a second audio file starts at byte {position:,}, as it does after `cat`."
        raise UserError(message, "Join recordings with an audio tool: sox A B JOINED.")


def refuse_unstated_samples(file: IO[bytes], end: int) -> None:
    """Raise a `UserError` unless only metadata follows the byte `end`, where the header lets the samples end."""
    size = file.seek(0, io.SEEK_END)
    file.seek(end)
    while rest := file.read(_BLOCK_BYTES):
        rest = rest.lstrip(_PADDING)
        position = file.tell() - len(rest)
        if tag_size := id3_size(rest):
            file.seek(position + tag_size)
        elif size - position <= _STRAY_BYTES or rest.startswith(TAGS) or _starts_with_chunk(rest, size - position):
            return
        elif rest:
            raise UserError(
                f"its header leaves out its last {size - end:,} bytes, as it does if the recorder was killed.",
                "If they are samples, write the file anew: sox --ignore-length OLD NEW. If not, leave out that option.",
            )


def _starts_with_chunk(content: bytes, room: int) -> bool:
    """A chunk of WAV, AIFF or CAF has a name, and a size that fits into the file."""
    chunk = _CHUNK_START.match(content)
    return chunk is not None and min(int.from_bytes(chunk["size"], "little"), int.from_bytes(chunk["size"])) <= room
