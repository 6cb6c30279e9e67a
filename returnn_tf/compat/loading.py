"""Load a config, for the command line and the library alike."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from returnn_tf.base import Config
from returnn_tf.base.files import PathLike
from returnn_tf.compat.config import ShellConfig

__all__ = ["load_config"]


def load_config(
    source: PathLike | Sequence[PathLike] | Mapping[str, Any],
    overrides: Mapping[str, str] | None = None,
    /,
    **values: Any,
) -> Config:
    """A new config, whose code sees RETURNN's modules and objects. The process stays as it is.

    Args:
        source: A config file, several that run in turn, or a dict of keys, which is copied.
        overrides: The text of `++key value` pairs.
        **values: Keys that replace the config's own. Its code can ask `config` for them while it runs.

    Returns:
        The config. Use it inside `with config.as_global():`, so that all its code takes it for the global one.
    """
    if isinstance(source, Mapping):
        return ShellConfig.from_files([], overrides, values, items=source)
    return ShellConfig.from_files([source] if isinstance(source, str | os.PathLike) else source, overrides, values)
