"""Stream an XML file, gzipped or not, with short errors."""

from __future__ import annotations

import gzip
import zlib
from collections.abc import Collection, Iterator
from io import BufferedIOBase
from typing import Any
from xml.etree import ElementTree

from returnn_tf.base.errors import UserError
from returnn_tf.base.files import PathLike, require_file

__all__ = ["MAX_DEPTH", "xml_events"]

MAX_DEPTH = 64
_MAX_ENTRY_BYTES = 2**24
_BLOCK_BYTES = 2**14


def xml_events(path: PathLike, root: str, entries: Collection[str]) -> Iterator[tuple[bool, ElementTree.Element]]:
    """(True, element) where one starts and (False, element) where it ends. The caller clears what it has read.

    `entries` are the tags that the file is a list of. One of them must start at least every 16 MiB.
    """
    depth = 0
    try:
        with require_file(path).open("rb") as file:
            source = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
            for event, element in _bounded_events(source, entries):
                if not depth and element.tag != root:
                    raise UserError(f"expected <{root}> as the outermost element, found <{element.tag}>.")
                depth += 1 if event == "start" else -1
                if depth > MAX_DEPTH:
                    raise UserError(f"its elements nest more than {MAX_DEPTH} deep.")
                yield event == "start", element
    except (ElementTree.ParseError, OSError, EOFError, zlib.error, LookupError, ValueError) as error:
        raise UserError(f"this is not a whole XML file: {error}.") from error


def _bounded_events(file: BufferedIOBase, entries: Collection[str]) -> Iterator[Any]:
    parser: Any = ElementTree.XMLPullParser(("start", "end"))
    since_entry = 0
    # The blocks grow with a long entry, because the parser may read an unfinished tag anew for each.
    while block := file.read(max(_BLOCK_BYTES, since_entry // 8)):
        if (since_entry := since_entry + len(block)) > _MAX_ENTRY_BYTES:
            raise UserError(f"it goes on for more than {_MAX_ENTRY_BYTES >> 20} MiB without a <{next(iter(entries))}>.")
        parser.feed(block)
        for event, element in parser.read_events():
            if element.tag in entries:
                since_entry = 0
            yield event, element
    parser.close()
    yield from parser.read_events()
