"""Whether the graph that is being traced will leave this machine."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_is_exporting = ContextVar("is exporting", default=False)


@contextmanager
def exporting() -> Iterator[None]:
    """What the block traces must run on any device, so it takes no form that is made for a GPU."""
    token = _is_exporting.set(True)
    try:
        yield
    finally:
        _is_exporting.reset(token)


def is_exporting() -> bool:
    return _is_exporting.get()
