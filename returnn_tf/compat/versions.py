"""What config code learns when it asks which RETURNN, which back end and which behaviour version it runs on."""

from __future__ import annotations

import weakref

from returnn_tf.base import Config, UserError
from returnn_tf.base.config import global_config, set_global_config
from returnn_tf.compat.config import ShellConfig

__all__ = ["__file__", "__long_version__", "__version__"]

__version__ = "1.20261022.211313"
"""The release of RETURNN that results are compared with. Setups assert that it is recent enough."""
__long_version__ = f"{__version__}+returnn-tf"

_OLDEST_FOR_RF = 16
_only_raised: weakref.WeakKeyDictionary[Config, int] = weakref.WeakKeyDictionary()
"""The configs whose version is not their own choice, but the minimum that some code has asked for."""


def describe_returnn_version() -> str:
    return __long_version__


def describe_tensorflow_version() -> str:
    import tensorflow as tf

    return tf.__version__


def _config() -> Config:
    if not (config := global_config()):
        set_global_config(config := ShellConfig())
    return config


class BehaviorVersion:
    """Reads and sets the key `behavior_version` of the global config."""

    _latest_behavior_version = 38

    @classmethod
    def get(cls) -> int:
        config = global_config() or Config()
        version = config.settings.behavior_version
        return version if version is not None else _OLDEST_FOR_RF if config.settings.get_model else 0

    @classmethod
    def get_if_set(cls) -> int | None:
        """None unless the config or `set` has chosen one."""
        config = global_config() or Config()
        version = config.settings.behavior_version
        return None if version == _only_raised.get(config) else version

    @classmethod
    def is_set(cls) -> bool:
        return cls.get_if_set() is not None

    @classmethod
    def set(cls, version: int | None) -> None:
        if version is None:
            return
        if cls.get_if_set() not in (None, version) or version < _only_raised.get(_config(), 0):
            raise UserError(f"the behaviour version is {cls.get()} already, and cannot become {version}.")
        _only_raised.pop(_config(), None)
        _config().set("behavior_version", version)

    @classmethod
    def set_min_behavior_version(cls, min_behavior_version: int) -> None:
        """Raise the default. A lower version that the config has chosen is an error."""
        if cls.get() >= min_behavior_version:
            return
        if cls.is_set():
            raise UserError(f"this code needs the behaviour version {min_behavior_version}, but it is {cls.get()}.")
        _config().set("behavior_version", min_behavior_version)
        _only_raised[_config()] = min_behavior_version


class BackendEngine:
    """Code asks this to know what raw tensors are. They are TensorFlow's, whatever the key `backend` says."""

    @staticmethod
    def is_tensorflow_selected() -> bool:
        return True

    @staticmethod
    def is_torch_selected() -> bool:
        return False
