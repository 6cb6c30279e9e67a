"""What the tools share: how they fail, and how they name a dataset."""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable, Sequence

from returnn_tf.base import Config, UserError
from returnn_tf.base.log import configure
from returnn_tf.cli.arguments import add_overwrite_flag
from returnn_tf.cli.loading import load_config
from returnn_tf.cli.program import exit_status
from returnn_tf.datasets import Dataset, init_dataset
from returnn_tf.datasets.core.from_config import config_dataset

__all__ = ["SOURCE_HELP", "add_overwrite_flag", "open_dataset", "position", "run", "stop_after"]

SOURCE_HELP = "a config file, HDF files joined by commas, or a dataset's dict in Python"


def run(
    parser: argparse.ArgumentParser, action: Callable[[argparse.Namespace], None], words: Sequence[str] | None
) -> int:
    """Parse `words`, by default the process's own, call `action`, and return the exit status."""
    arguments = parser.parse_args(words)

    def configured_action() -> None:
        configure(Config({"log_verbosity": getattr(arguments, "verbosity", None)}))
        action(arguments)

    return exit_status(configured_action)


def open_dataset(source: str, key: str | None = None) -> Dataset:
    """The dataset that `source` describes (see `SOURCE_HELP`); of a config, that under `key`, by default "train"."""
    if source.lstrip().startswith("{") or source.lower().endswith((".hdf", ".hdf5", ".h5")):
        if key:
            raise UserError(f"only a config has datasets by name, such as {key!r}.", where="the command line")
        return config_dataset(Config({"dataset": source}), "dataset")
    if "," in source and not os.path.exists(source):
        return init_dataset(source)
    config = load_config([source], {})
    dataset = config_dataset(config, key or "train", (config.settings.eval_datasets or {}).get(key))
    if dataset.rate_choice.corpora():
        from returnn_tf.engine.sample_rates import impose_rate_of_config

        impose_rate_of_config(config, dataset)
    return dataset


def position(text: str) -> int:
    """The type of a flag that counts from 0."""
    if int(text) < 0:
        raise ValueError(text)
    return int(text)


def stop_after(last: int) -> int | None:
    """The end of a slice up to and including position `last`. A negative one means no end."""
    return None if last < 0 else last + 1
