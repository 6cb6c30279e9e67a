"""The reference of config keys, from their declarations in `Settings`."""

from __future__ import annotations

import itertools
from collections.abc import Iterable

from markdown_text import GENERATED, wrapped

from returnn_tf.base.settings import (
    IGNORED_KEYS,
    KEYS,
    ONLY_VALUES,
    REFUSED_KEYS,
    REFUSED_WITH_BACKEND,
    UNREAD_WITH_BACKEND,
)


def keys_page() -> str:
    blocks = ["# Config keys", f"{GENERATED} [The guide](../guide/config.md) explains configs and `++key value`."]
    for topic, keys in itertools.groupby(KEYS.values(), lambda key: key.topic):
        rows = [(f"`{key.name}`", key.type, _default(key.default), key.doc) for key in keys]
        blocks += [f"## {topic}", _table(["Key", "Type", "Default", "Meaning"], rows)]
    refused = itertools.groupby(REFUSED_KEYS, REFUSED_KEYS.get)
    blocks += [
        "## Keys that are not implemented",
        "Configs for RETURNN may set these. Where one would change the results, it is an error that names it:",
        _table(["Keys", "An error for"], [(_listed(keys), _listed(tasks)) for tasks, keys in refused]),
        "Others depend on `backend`. Those that RETURNN does not read with it either get a warning:",
        _table(
            ["`backend`", "An error in training", "Not read"],
            [
                (f"`{backend!r}`", _listed(REFUSED_WITH_BACKEND.get(backend, ())), _listed(unread))
                for backend, unread in UNREAD_WITH_BACKEND.items()
            ],
        ),
        "These may have one value only:",
        _table(["Key", "Value"], [(f"`{key}`", f"`{value!r}`") for key, value in ONLY_VALUES.items()]),
        wrapped(
            f"These concern debugging or resources. They get a warning, and have no effect: {_listed(IGNORED_KEYS)}."
        ),
    ]
    return "\n\n".join(blocks) + "\n"


def _default(value: object) -> str:
    if value is None or value == ():
        return ""
    return f"`{list(value) if isinstance(value, tuple) else value!r}`"


def _listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _table(header: list[str], rows: Iterable[Iterable[str]]) -> str:
    lines = ["| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in [header, *rows]]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])
