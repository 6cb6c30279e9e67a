"""JSON as RETURNN takes it: with `//` and `/* */` comments. It may nest as deep as Python's recursion limit allows."""

from __future__ import annotations

import json
import re
from typing import Any

from returnn_tf.base.errors import UserError
from returnn_tf.base.files import PathLike, read_text

__all__ = ["parse_json", "parse_json_object", "read_json", "read_json_object"]

_STRING_OR_COMMENT = re.compile(r'("(?:[^"\\\n]|\\.)*")|//[^\n]*|/\*.*?(?:\*/|\Z)', re.DOTALL)


def read_json(path: PathLike) -> Any:
    return parse_json(read_text(path), f"file {str(path)!r}")


def read_json_object(path: PathLike) -> dict[str, Any]:
    return parse_json_object(read_text(path), f"file {str(path)!r}")


def parse_json_object(text: str, where: str) -> dict[str, Any]:
    if not isinstance(items := parse_json(text, where), dict):
        raise UserError(f"expected a JSON object, found {items!r:.60}.", where=where)
    return items


def parse_json(text: str, where: str) -> Any:
    plain = text
    if "//" in text or "/*" in text:
        # A comment leaves its line ends behind, so that errors name the right line.
        plain = _STRING_OR_COMMENT.sub(lambda found: found[1] or "\n" * found[0].count("\n") or " ", text)
    try:
        return json.loads(plain)
    except json.JSONDecodeError as error:
        line = text.split("\n")[error.lineno - 1].strip()[:120]
        raise UserError(f"this is not JSON: {error.msg}.", line, f"{where}, line {error.lineno}") from error
    except RecursionError as error:
        raise UserError("the data is nested too deeply.", where=where) from error
    except ValueError as error:  # a number with thousands of digits
        raise UserError(f"cannot read this JSON: {error}.", where=where) from error
