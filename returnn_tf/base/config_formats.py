"""The two kinds of config that are not Python: JSON with comments, and lines of a key and its value."""

from __future__ import annotations

import keyword
import re
from collections.abc import Iterator
from typing import Any, Literal

from returnn_tf.base.errors import UserError
from returnn_tf.base.files import PathLike, has_extension
from returnn_tf.base.json_text import parse_json_object
from returnn_tf.base.text import SPACES, split_lines, split_words, trim

__all__ = ["format_of", "parse_json", "parse_lines", "place"]

# What follows a name at the start of a Python statement: an assignment, an annotation or a call.
_KEY_AND_VALUE = re.compile(r"([\w.-]+)\s+(?![-+*/|]?=|:\s|\()(\S.*)", re.ASCII)


def format_of(path: PathLike, text: str) -> Literal["python", "json", "lines"]:
    """RETURNN takes a file for Python only if it starts with `#!` or ends in `.py`. We also go by its first line."""
    if text.lstrip(SPACES).startswith("#!") or has_extension(path, ".py"):
        return "python"
    if text.lstrip(SPACES).startswith(("{", "//", "/*")):
        return "json"
    match = _KEY_AND_VALUE.fullmatch(next((line for _, line in _lines(text)), ""))
    return "lines" if match and not keyword.iskeyword(match[1]) else "python"


def parse_json(path: PathLike, text: str) -> dict[str, Any]:
    return parse_json_object(text, place(path))


def parse_lines(path: PathLike, text: str) -> list[tuple[int, str, str]]:
    """The number, the key and the value of each line."""
    found = []
    for number, line in _lines(text):
        key = split_words(line)[0]
        if not (value := trim(line[len(key) :])) or "=" in key or value.startswith("="):
            hint = "The file's first setting has that form. If the file is Python, start it with #!rnn.py"
            raise UserError(f"expected a key, a space and a value, found {line!r:.80}.", hint, place(path, number))
        found.append((number, key, value))
    return found


def place(path: PathLike, line: int | None = None) -> str:
    """For an error."""
    return f"config {str(path)!r}" + (f", line {line}" if line else "")


def _lines(text: str) -> Iterator[tuple[int, str]]:
    """Without comments and empty lines."""
    stripped = (trim(line.partition("#")[0]) for line in split_lines(text))
    return ((number, line) for number, line in enumerate(stripped, 1) if line)
