"""`returnn.__main__`, once `rnn`: the steps by which a script loads a config and its datasets."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import Any

from returnn_tf.base.command_line import split_settings
from returnn_tf.base.config import set_global_config
from returnn_tf.base.log import log as logger
from returnn_tf.compat.config import ShellConfig
from returnn_tf.compat.modules.datasets__basic import init_dataset
from returnn_tf.compat.modules.log import log
from returnn_tf.compat.modules.util__basic import describe_returnn_version, init_thread_join_hack
from returnn_tf.compat.modules.util__better_exchook import init_faulthandler
from returnn_tf.compat.modules.util__better_exchook import install as init_better_exchook
from returnn_tf.compat.programs.engine import Engine
from returnn_tf.datasets import Dataset
from returnn_tf.datasets.core.from_config import config_dataset

__all__ = [
    "finalize",
    "init",
    "init_backend_engine",
    "init_better_exchook",
    "init_config",
    "init_data",
    "init_dataset",
    "init_faulthandler",
    "init_log",
    "init_thread_join_hack",
    "log",
    "main",
    "print_task_properties",
    "returnn_greeting",
]
VARIABLES = "config", "engine", "train_data", "dev_data", "eval_data"
"""Scripts read these after the functions here have set them."""

config = ShellConfig()
engine: Engine | None = None
train_data: Dataset | None = None
dev_data: Dataset | None = None
eval_data: Dataset | None = None


def main(argv: Sequence[str] | None = None) -> None:
    """Do what the command does. `argv` starts with the name of the program. A failure ends the process."""
    from returnn_tf import cli

    if status := cli.main((argv or sys.argv)[1:]):
        sys.exit(status)


def init(
    config_filename: str | None = None,
    command_line_options: Sequence[str] = (),
    config_updates: Mapping[str, Any] | None = None,
    extra_greeting: str | None = None,
) -> None:
    """All the steps in turn."""
    global engine
    init_config(config_filename, command_line_options, extra_updates=config_updates)
    init_log()
    if extra_greeting:
        logger.info("%s", extra_greeting)
    if config.settings.need_data:
        init_data()
    engine = Engine(config)


def init_config(
    config_filename: str | None = None,
    command_line_options: Sequence[str] = (),
    default_config: Mapping[str, Any] | None = None,
    extra_updates: Mapping[str, Any] | None = None,
) -> None:
    global config
    files, overrides = split_settings(command_line_options or ())
    files = [config_filename, *files] if config_filename else files
    config = ShellConfig.from_files(files, overrides, extra_updates, items=default_config)  # type: ignore[assignment]
    config.update(extra_updates or {})
    set_global_config(config)


def init_log() -> None:
    log.init_by_config(config)


def returnn_greeting(config_filename: str | None = None, command_line_options: Sequence[str] | None = None) -> None:
    logger.info("%s", " ".join([describe_returnn_version(), config_filename or "", *(command_line_options or ())]))


def init_backend_engine() -> None:
    from returnn_tf.engine.devices import select_device

    select_device(config)


def init_data() -> None:
    global train_data, dev_data, eval_data
    keys = "train", "dev", "eval"
    train_data, dev_data, eval_data = (config_dataset(config, key) if config.typed_value(key) else None for key in keys)


def print_task_properties() -> None:
    for dataset in filter(None, [train_data, dev_data, eval_data]):
        logger.info("%r has these keys, each with its size and rank: %s", dataset, dataset.num_outputs)


def finalize(error_occurred: bool = False) -> None:
    """Close the datasets' files and workers."""
    for dataset in filter(None, [train_data, dev_data, eval_data]):
        dataset.finish_epoch(free_resources=True)
    log.flush()
