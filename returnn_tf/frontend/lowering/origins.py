"""Which module and which line of the user's code has written an entry. Errors that come after the trace need that."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType
from typing import Any, NamedTuple

from returnn_tf.base.blame import calling_line
from returnn_tf.frontend.module import Module

__all__ = ["Origins", "note_origin"]

_active: ContextVar[Origins | None] = ContextVar("origins", default=None)


class _Origin(NamedTuple):
    entry: Mapping[str, Any]  # Keeps its id from being used again.
    module: Module | None
    line: str | None


class Origins:
    """Those of the entries that are written while it is `noting`. That slows a trace down, so it is off by default."""

    def __init__(self) -> None:
        self.by_id: dict[int, _Origin] = {}

    @contextmanager
    def noting(self) -> Iterator[None]:
        token = _active.set(self)
        try:
            yield
        finally:
            _active.reset(token)

    def where(self, entry: Mapping[str, Any], model: Module | None) -> list[str]:
        """The places for an error: the innermost module, by its path in `model`, and the line. They may be unknown."""
        if model is None or not (origin := self.by_id.get(id(entry))):
            return []
        paths = (path for path, module in model.named_modules() if path and module is origin.module)
        modules = [f"module {path!r} ({type(origin.module).__name__})" for path in paths]
        return [*modules[:1], *filter(None, [origin.line])]


def note_origin(entry: Mapping[str, Any]) -> None:
    if (origins := _active.get()) is None:
        return
    frame: FrameType | None = sys._getframe()
    while frame and not (frame.f_code.co_varnames[:1] == ("self",) and isinstance(frame.f_locals.get("self"), Module)):
        frame = frame.f_back
    origins.by_id[id(entry)] = _Origin(entry, frame and frame.f_locals["self"], calling_line()[0])
