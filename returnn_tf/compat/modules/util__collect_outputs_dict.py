"""`returnn.util.collect_outputs_dict`."""

from __future__ import annotations

import fnmatch
from collections.abc import MutableMapping, Sequence
from typing import Any

__all__ = ["CollectOutputsDict"]


class CollectOutputsDict(dict[str, Any]):
    """For an encoder's `collected_outputs`: it takes only the keys that match a pattern, such as "1*"."""

    def __init__(self, *items: Any, allowed_key_patterns: Sequence[str] | None = None, **named: Any) -> None:
        super().__init__(*items, **named)
        self.allowed_key_patterns = allowed_key_patterns

    def is_key_allowed(self, key: str) -> bool:
        patterns = self.allowed_key_patterns
        return patterns is None or any(fnmatch.fnmatchcase(key, pattern) for pattern in patterns)

    def __setitem__(self, key: str, value: Any) -> None:
        if self.is_key_allowed(key):
            super().__setitem__(key, value)

    # Those of `dict` would bypass `__setitem__`.
    update, setdefault = MutableMapping.update, MutableMapping.setdefault
