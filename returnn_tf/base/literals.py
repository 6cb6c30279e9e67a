"""Parse the Python-style data files of RETURNN (vocabularies, learning rates, n-best lists) without running them.

Python's own parser would take a hundred times the size of the file in memory. It only reads the rarer forms of strings
and numbers here.
"""

from __future__ import annotations

import ast
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

from returnn_tf.base.errors import UserError
from returnn_tf.base.files import PathLike, read_text

__all__ = ["parse_literal", "read_literal"]

_MAX_DEPTH = 200
_NAMES = {"None": None, "True": True, "False": False, "nan": math.nan, "inf": math.inf}
_NAMES |= {"-nan": math.nan, "-inf": -math.inf}
# NumPy 2 prints its scalars as calls.
_CALLS: dict[str, Callable[..., Any]] = {"float": float} | {
    f"{module}.{name}": convert
    for module in ("np", "numpy")
    for name, convert in {"float32": float, "float64": float, "int32": int, "int64": int, "str_": str}.items()
}
_CLOSING = {"[": "]", "(": ")", "{": "}"}

# Each character of a gap can be matched in one way only, which keeps the time linear.
_GAP = r"\s*(?:\#[^\n]*(?:\n|\Z)\s*)*"
_STRING = "[uUbBrR]{0,2}(?:" + "|".join(
    rf"{q * 3}[^{q}\\]*(?:(?:\\.|{q}(?!{q * 2}))[^{q}\\]*)*{q * 3}|{q}[^{q}\\\n]*(?:\\.[^{q}\\\n]*)*{q}" for q in "'\""
) + ")"  # fmt: skip
_VALUE_ENDS = r"(?=[,:\])}])"
_TOKEN = re.compile(
    rf"""{_GAP}(?:
        (?P<keyword>[A-Za-z_]\w*)\s*={_GAP}|
    )(?:
        (?P<opening>[\[{{]|(?:-?[A-Za-z_][\w.]*[ ]*)?\()
      | (?:
            (?P<plain_string>'[^'\\\n]*'|"[^"\\\n]*"){_VALUE_ENDS}
          | (?P<integer>0|-?[1-9]\d*){_VALUE_ENDS}
          | (?P<decimal>-?\d+\.\d*(?:e[-+]?\d+)?){_VALUE_ENDS}
          | (?P<closing>[\])}}]|\Z)
          | (?P<other>{_STRING}(?:{_GAP}{_STRING})*|-?[ ]*[\w.]+(?:(?<=[eE])[-+]\d+)?|.)
        ){_GAP}(?P<mark>[,:]?)
    )""",
    re.VERBOSE | re.DOTALL | re.ASCII,
)
"""An opening bracket, or a value or a closing bracket together with the comma or colon after it."""


def read_literal(path: PathLike, calls: Mapping[str, Callable[..., Any]] | None = None) -> Any:
    """The value of a file that holds one Python literal; see `parse_literal`."""
    return parse_literal(read_text(path), f"file {str(path)!r}", calls)


def parse_literal(text: str, where: str, calls: Mapping[str, Callable[..., Any]] | None = None) -> Any:
    """Strings, numbers, lists, tuples and dicts, with `nan`, `inf`, NumPy scalars and the constructors in `calls`.

    Brackets nest at most 200 deep. A dict that gives one key two values is an error.
    """
    return _Parser(text, where, _CALLS | dict(calls or {})).parse()


class _Parser:
    def __init__(self, text: str, where: str, constructors: Mapping[str, Callable[..., Any]]) -> None:
        self._text, self._where, self._constructors = text, where, constructors
        self._tokens = _TOKEN.finditer(text)

    def parse(self) -> Any:
        value, end = self._bracketed("", 0)
        if end["mark"] or (value == () and end.start() == 0):
            raise self._malformed("it holds no value", end)
        return value

    def _bracketed(self, opening: str, depth: int) -> tuple[Any, re.Match[str]]:
        """The value that `opening` begins, or without one that of the whole text, and the token that closes it."""
        values: list[Any] = []
        entries: dict[Any, Any] = {}  # of a dict, or the keyword arguments of a call
        is_dict, last_mark = opening == "{", ","
        for token in self._tokens:
            keyword, inner, plain_string, integer, decimal, closing, other, mark = token.groups()
            if keyword and (len(opening) < 2 or closing is not None):
                raise self._code(token)
            if closing is not None:
                break
            if not last_mark:
                raise self._malformed(f"a comma is missing before {self._excerpt(token)}", token)
            try:
                if inner:
                    value, token = self._bracketed(self._checked(inner, depth, token), depth + 1)
                    mark = token["mark"]
                elif plain_string:
                    value = plain_string[1:-1]
                else:
                    value = int(integer) if integer else float(decimal) if decimal else self._other(other, token)
                if (mark == ":") != (is_dict and not values):
                    raise self._malformed(
                        "expected 'key: value'" if is_dict else "a colon stands outside a dict", token
                    )
                if keyword or (is_dict and values):
                    key = keyword or values.pop()
                    if (known := entries.setdefault(key, value)) is not value and known != value:
                        raise self._error(f"the key {key!r:.60} comes twice, with different values.", token)
                else:
                    values.append(value)
            except (TypeError, ValueError, OverflowError) as error:
                raise self._error(f"this is not plain data: {error}.", token) from error
            last_mark = mark
        if closing != _CLOSING.get(opening[-1:], ""):
            cause = f"unmatched {closing!r}" if closing else f"a {opening[-1]!r} is never closed"
            raise self._malformed(cause, token)
        if last_mark == ":":
            raise self._malformed("a key has no value", token)
        if is_dict:
            return entries, token
        if opening == "[":
            return values, token
        if opening in ("", "("):
            return tuple(values) if last_mark or len(values) > 1 else values[0], token
        value = self._constructors[_function_name(opening)](*values, **entries)
        return -value if opening.startswith("-") else value, token

    def _checked(self, opening: str, depth: int, token: re.Match[str]) -> str:
        if depth == _MAX_DEPTH:
            raise self._error(f"the data is nested too deeply: more than {_MAX_DEPTH} brackets.", token)
        if len(opening) > 1 and _function_name(opening) not in self._constructors:
            raise self._code(token)
        return opening

    def _other(self, source: str, token: re.Match[str]) -> Any:
        if source in _NAMES:
            return _NAMES[source]
        if source in "'\"":
            raise self._malformed("a string is never closed", token)
        try:
            value = ast.literal_eval(f"({source})")
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            raise self._code(token) from None
        if isinstance(value, str) and "\\u" in source:
            # JSON writes a character above U+FFFF as a pair of surrogates.
            return value.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
        return value

    def _code(self, token: re.Match[str]) -> UserError:
        return self._error(f"expected plain data, found {self._excerpt(token)}.", token)

    def _malformed(self, cause: str, token: re.Match[str]) -> UserError:
        return self._error(f"this is not a Python literal: {cause}.", token)

    def _error(self, message: str, token: re.Match[str]) -> UserError:
        line = self._text.count("\n", 0, _start(token)) + 1
        return UserError(message, where=f"{self._where}, line {line}")

    def _excerpt(self, token: re.Match[str]) -> str:
        return repr(self._text[_start(token) : _start(token) + 60].partition("\n")[0])


def _function_name(opening: str) -> str:
    return opening.strip("-( ")


def _start(token: re.Match[str]) -> int:
    """Where the token begins, after the gap before it."""
    return next(token.start(group) for group, text in token.groupdict().items() if text is not None)
