"""The one place where bytes become text, and text becomes lines and words.

Python's `splitlines`, `split` and `strip` also act on U+0085, U+2028, U+00A0 and other characters that the field's
tools take for parts of a word. Use the functions here on what users wrote.
"""

from __future__ import annotations

import io
import re
from collections.abc import Iterable, Iterator

import webencodings

from returnn_tf.base.errors import UserError

__all__ = ["SPACES", "decode", "decode_blocks", "split_lines", "split_words", "trim"]

SPACES = " \t\n\r\v\f"
"""White space in C, and so in RASR, Kaldi, SRILM, KenLM and sclite."""

_WORD = re.compile(f"[^{SPACES}]+")


def decode(content: bytes, where: str, errors: str = "strict") -> str:
    """The text of a whole file or zip member. See `decode_blocks`."""
    return "".join(decode_blocks([content], where, errors))


def decode_blocks(blocks: Iterable[bytes], where: str, errors: str = "strict") -> Iterator[str]:
    """The text of a stream that is cut anywhere, piece by piece, with LF for each of LF, CRLF and CR.

    The bytes are UTF-8, or UTF-16 with a byte order mark. Anything else is an error that names `where` and the line,
    unless `errors` is "replace".
    """
    line_ends, line = io.IncrementalNewlineDecoder(None, translate=True), 1
    try:
        for text in webencodings.iter_decode(blocks, webencodings.UTF8, errors)[0]:
            yield (text := line_ends.decode(text))
            line += text.count("\n")
    except UnicodeDecodeError as error:
        line += line_ends.decode(error.object[: error.start].decode(error.encoding), final=True).count("\n")
        cause = f"this is not {error.encoding.upper()} text."
        raise UserError(cause, "Save it as UTF-8.", f"{where}, line {line}") from error
    yield line_ends.decode("", final=True)


def split_lines(text: str) -> list[str]:
    """The lines without their ends, which are LF, CRLF or CR. The last line needs none."""
    lines = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    return lines if lines[-1] else lines[:-1]


def split_words(text: str) -> list[str]:
    """What stands between `SPACES`. A no-break space is part of its word."""
    # The only white space that Python calls printable is the plain space, and `split` is thrice as fast as a pattern.
    return text.split() if text.isprintable() else _WORD.findall(text)


def trim(text: str) -> str:
    """Without the `SPACES` at both ends."""
    return text.strip(SPACES)
