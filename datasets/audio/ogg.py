"""The pages of an Ogg file (RFC 3533).

Ogg states no length. libsndfile and FFmpeg both drop a cut page in silence, and libsndfile stops after the first of
several streams that follow each other. So this is the one container whose framing we follow ourselves.
"""

from __future__ import annotations

import io
from typing import IO, NamedTuple

from returnn_tf.datasets.audio import trailers
from returnn_tf.datasets.audio.samples import cut_off

__all__ = ["MAGIC", "Link", "links"]

MAGIC = b"OggS"
_HEADER_BYTES, _FLAGS = 27, 5
_BEGINS_STREAM, _ENDS_STREAM = 2, 4
_PACKET_GOES_ON = 255


class Link(NamedTuple):
    """The bytes of one of the recordings that are chained in a file. Most files have one."""

    start: int
    end: int


def links(file: IO[bytes]) -> list[Link]:
    """The recordings in a file. Tags or padding may stand between and after them."""
    found = _adjacent_links(file, 0)
    while (start := _next_stream(file, found[-1].end)) is not None:
        found += _adjacent_links(file, start)
    return found


def _adjacent_links(file: IO[bytes], position: int) -> list[Link]:
    """Some recorders flag no page as the last, so a file that ends with a whole page and packet counts as whole."""
    size = file.seek(0, io.SEEK_END)
    starts: list[int] = []
    flags, segments = 0, b""
    while True:
        file.seek(position)
        header = file.read(_HEADER_BYTES)
        if not header or not MAGIC.startswith(header[: len(MAGIC)]):
            break
        segments = file.read(header[-1])
        end = position + _HEADER_BYTES + header[-1] + sum(segments)
        if end > size:
            raise cut_off("it ends within an Ogg page")
        if not starts or header[_FLAGS] & ~flags & _BEGINS_STREAM:
            starts.append(position)
        position, flags = end, header[_FLAGS]
    # What follows a flagged end is a tag or padding.
    if not flags & _ENDS_STREAM and (position < size or segments.endswith(bytes([_PACKET_GOES_ON]))):
        raise cut_off(f"its Ogg pages break off at byte {position:,}")
    return [Link(start, end) for start, end in zip(starts, [*starts[1:], position], strict=True)]


def _next_stream(file: IO[bytes], position: int) -> int | None:
    """Where the next Ogg stream begins. A file of another format before it is an error."""
    start = trailers.next_file_start(file, position)
    if start is not None:
        file.seek(start)
        if file.read(len(MAGIC)) != MAGIC:
            trailers.refuse_joined_file(file, start)
    return start
