"""Tell a pretrained model from a config, without reading either."""

from __future__ import annotations

import os
import re
from pathlib import Path

__all__ = ["is_pretrained"]


def is_pretrained(source: object) -> bool:
    """Whether `source` is a model's folder or looks like a name on the Hub, and so is not the path of a config.

    A mistyped path is not sent to the Hub: it ends as configs do, or its first part is a folder here.
    """
    if isinstance(source, str | os.PathLike) and Path(source, "config.json").is_file():
        return True
    if not isinstance(source, str) or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source, re.ASCII):
        return False
    return not (source.endswith((".config", ".cfg", ".conf", ".py", ".json")) or Path(source).parent.exists())
