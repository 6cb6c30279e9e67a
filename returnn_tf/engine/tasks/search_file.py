"""The output file of a search, in upstream's two formats."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from returnn_tf.base import Config, UserError
from returnn_tf.base.errors import located, unknown
from returnn_tf.base.log import RESULT, log
from returnn_tf.base.outputs import write_text
from returnn_tf.engine.outputs import claim_output

__all__ = ["Result", "SearchFile"]


class Result(NamedTuple):
    """`value` is a text, a list of (score, text), or a dict of layer name to one of these."""

    corpus_index: int
    tag: str
    value: Any


class SearchFile:
    """`txt` has a line for each sequence, and `py` is a dict by tag. Both are in corpus order."""

    def __init__(self, config: Config, path: str, *, by_layer: bool) -> None:
        self._path = path
        self._format = config.settings.search_output_file_format.lower()
        with located("config key 'search_output_file_format'"):
            if self._format not in ("txt", "py"):
                raise unknown("format", self._format, ("txt", "py"))
            if by_layer and self._format == "txt":
                raise UserError("'txt' cannot hold a list of output layers.", "Use 'py'.")
        claim_output(config, path, "search_data")
        self._values: dict[str, Any] = {}

    def check(self, result: Result) -> None:
        """Refuse a result that the file could not hold beside the earlier ones."""
        first = self._values.setdefault(result.tag, result.value)
        if self._format == "py" and first is not result.value and first != result.value:
            message = f"two sequences with different results have the tag {result.tag!r}, and a dict keeps only one."
            hint = "Give each its own tag, or use search_output_file_format = 'txt'."
            raise UserError(message, hint, f"output file {self._path!r}")

    def write(self, results: Sequence[Result]) -> None:
        for result in results:
            self.check(result)
        results = sorted(results, key=lambda result: result.corpus_index)
        if self._format == "txt":
            lines = [_one_line(result) for result in results]
        else:
            lines = ["{", *(f"{result.tag!r}: {_literal(result.value)}," for result in results), "}"]
        write_text(self._path, "".join(line + "\n" for line in lines))
        log.log(RESULT, "wrote %d results to %s", len(results), self._path)


def _one_line(result: Result) -> str:
    if not isinstance(result.value, str):
        return _literal(result.value)
    if "\n" in result.value or "\r" in result.value:
        log.warning("the result for %r has line breaks, which are written as \\n and \\r.", result.tag)
    return result.value.replace("\n", "\\n").replace("\r", "\\r")


def _literal(value: Any) -> str:
    """Like `repr`, but Python can also read back a score that is not finite."""
    match value:
        case float() if not math.isfinite(value):
            return f"float('{value}')"
        case tuple():
            return f"({', '.join(map(_literal, value))})"
        case list():
            return f"[{', '.join(map(_literal, value))}]"
        case dict():
            return f"{{{', '.join(f'{key!r}: {_literal(item)}' for key, item in value.items())}}}"
    return repr(value)
