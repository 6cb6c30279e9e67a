"""What a dataset reads when it is first needed, and can read again after it has freed its resources."""

from __future__ import annotations

from functools import cached_property
from typing import TypeVar

__all__ = ["forget", "lazy"]

T = TypeVar("T")


class lazy(cached_property[T]):
    """A cached property that `forget` drops."""


def forget(owner: object) -> None:
    for name in list(vars(owner)):
        if isinstance(getattr(type(owner), name, None), lazy):
            del vars(owner)[name]
