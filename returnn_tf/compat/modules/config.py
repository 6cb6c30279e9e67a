"""`returnn.config`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from returnn_tf import base
from returnn_tf.base import UserError
from returnn_tf.base.config import global_config, set_global_config
from returnn_tf.compat.config import ShellConfig as Config

__all__ = ["Config", "get_global_config", "global_config_ctx", "set_global_config"]


def get_global_config(
    *, raise_exception: bool = True, auto_create: bool = False, return_empty_if_none: bool = False
) -> base.Config | None:
    """The config that the calling code belongs to."""
    config = global_config()
    if config is None and auto_create:
        set_global_config(config := Config())
    if config is None and return_empty_if_none:
        return Config()
    if config is None and raise_exception:
        raise UserError("get_global_config was called, but no config has been loaded.")
    return config


@contextmanager
def global_config_ctx(config: base.Config | None) -> Iterator[None]:
    """Make `config` the global one for a block. rf follows its keys, but keeps the behaviour version."""
    config = config or Config()
    with config.as_global(), ExitStack() as stack:
        if any(key.startswith("rf_") for key in config.given_keys()):
            import returnn_tf.frontend as rf

            stack.enter_context(rf.use_config(config.copy(behavior_version=rf.behavior_version())))
        yield
