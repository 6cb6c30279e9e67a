"""Keep what a call does with a config from the caller, and from other models."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from returnn_tf.base import Config
from returnn_tf.base.blame import config_mistakes
from returnn_tf.engine.devices import on_device

__all__ = ["ConfigScope"]


class ConfigScope:
    """A config with some `keys` changed, which holds only while it is `entered`.

    The config's functions read its variables, so a copy would not do. Pretraining stages and config code set further
    keys. Those last from one block to the next, but between the blocks the config is as its owner left it.
    """

    def __init__(self, config: Config, **keys: Any) -> None:
        self._config, self._keys = config, keys
        self._lock = threading.RLock()

    @contextmanager
    def entered(self) -> Iterator[Config]:
        config = self._config
        with self._lock, config.temporarily(**self._keys), config.as_global(), config_mistakes(), on_device(config):
            yield config
            self._keys = dict(config.typed_dict)

    @contextmanager
    def running(self) -> Iterator[None]:
        """For a call of a traced function that runs none of the config's code. It costs far less than `entered`."""
        with self._lock, self._config.temporarily(**self._keys), on_device(self._config):
            yield
