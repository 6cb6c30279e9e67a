"""The text of RASR's configs and label lists."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from returnn_tf.base.log import log
from returnn_tf.datasets import Vocabulary
from returnn_tf.engine.vocabularies import BLANK

__all__ = ["Sections", "config_text", "label_names", "lines", "path_text"]

Sections = dict[str, Mapping[str, Any]]
"""The options under each selector. An option whose value is None is left out."""

# RASR has no escapes: these would end a value, or be replaced in it.
_SYNTAX = re.compile(r'[#"\n\r]|\$[(\[]|\s$')


def config_text(comment: str, sections: Sections) -> str:
    parts = [lines(*(f"# {line}" for line in comment.splitlines()))]
    for selector, options in sections.items():
        given = {name: str(x).lower() if isinstance(x, bool) else x for name, x in options.items() if x is not None}
        parts.append(lines(f"[{selector}]", *(f"{name} = {value}" for name, value in given.items())))
    return "\n".join(parts)


def path_text(path: Path) -> str:
    """A path as a config's value: absolute or, if RASR would read that as syntax, from the path's own folder."""
    if not _SYNTAX.search(str(path)):
        return str(path)
    name = "." if not path.suffix else _SYNTAX.sub("_", path.name)
    log.warning("a RASR config cannot hold the path %r, and has %r in its place.", str(path), name)
    return name


def label_names(vocabulary: Vocabulary | None, count: int, blank: int | None = None) -> list[str]:
    """A name for each of `count` outputs: all different, and without spaces, as RASR needs them.

    An output that the `vocabulary` lacks is named by its number.
    """
    labels = vocabulary.labels if vocabulary and vocabulary.num_labels in (count - 1, count) else []
    names: dict[str, None] = {}
    for index in range(count):
        name = BLANK if index == blank else (labels[index] if index < len(labels) else "") or str(index)
        name = re.sub(r"[\s\x00-\x1f]", lambda match: f"<U+{ord(match[0]):04X}>", name)
        while name in names:
            name += f"<{index}>"
        names[name] = None
    return list(names)


def lines(*texts: str) -> str:
    return "".join(f"{text}\n" for text in texts)
