"""From a config to a `Model`: `load` and `train`."""

from __future__ import annotations

import difflib
import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from returnn_tf import compat, pretrained
from returnn_tf.api.model import Model
from returnn_tf.api.scope import ConfigScope
from returnn_tf.base import Config, UserError
from returnn_tf.base.errors import unknown
from returnn_tf.base.files import PathLike
from returnn_tf.base.leftovers import scratch_folder
from returnn_tf.base.settings import KNOWN_KEYS
from returnn_tf.engine import run_training
from returnn_tf.engine.checkpoints.files import newest_checkpoint
from returnn_tf.engine.devices import log_device, warn_about_unused_gpu

__all__ = ["load", "train"]

ConfigSource = PathLike | Sequence[PathLike] | Mapping[str, Any] | Config

_TYPO_SIMILARITY = 0.88  # A keyword that is less like any of our keys may be one that the config's functions read.


def load(config: ConfigSource, /, **keys: Any) -> Model:
    """Load the model that a config has trained, or a pretrained one.

    The checkpoint is that of the key `load`, else that of `load_epoch`, else the newest one of `model`.

    Args:
        config: The path of a config file, several that run in turn, or a dict of config keys. A config file is
            Python code, and is run. It sees `task = "search"`, unless `keys` give another task.
            Or a pretrained model: its folder, or its name on the Hugging Face Hub.
        **keys: Config keys that replace the config's own, as `++key value` does on the command line.

    Returns:
        The model. It has read its checkpoint, so training may go on and delete that.

    Raises:
        UserError: The config has a mistake, or there is no checkpoint.

    Example:
        >>> config = {
        ...     "extern_data": {"data": {"dim": 2}},
        ...     "network": {"output": {"class": "softmax", "from": "data", "n_out": 3}},
        ...     "allow_random_model_init": True,
        ... }
        >>> model = returnn_tf.load(config, random_seed=7)
        >>> model.forward(data=[np.ones((4, 2))])[0].shape
        (4, 3)
    """
    if isinstance(config, str | os.PathLike) and pretrained.is_pretrained(config):
        config = pretrained.config_of(config)
    with (scope := _scope(config, {"task": "search"} | keys)).entered() as loaded:
        warn_about_unused_gpu(loaded)
        log_device(loaded)
    return Model(scope)


def train(config: ConfigSource, /, **keys: Any) -> Model:
    """Train as `returnn-tf CONFIG` does, going on from the newest checkpoint if there is one.

    Args:
        config: As for `load`. If it has no `model`, no checkpoint stays on the disk.
        **keys: Config keys that replace the config's own.

    Returns:
        The model after the last epoch, as `load` gives it.

    Raises:
        UserError: The config or the data has a mistake, or the training has diverged.

    Example:
        >>> sequence = {"data": np.eye(2, dtype="float32"), "classes": np.int32([1, 0])}
        >>> config = {
        ...     "train": {"class": "StaticDataset", "data": [sequence], "output_dim": {"classes": (2, 1)}},
        ...     "extern_data": {"data": {"dim": 2}, "classes": {"dim": 2, "sparse": True}},
        ...     "network": {"output": {"class": "softmax", "from": "data", "loss": "ce"}},
        ...     "batch_size": 100,
        ... }
        >>> model = returnn_tf.train(config, num_epochs=5)
        >>> model.forward(data=[sequence["data"]])[0].argmax(axis=1).tolist()
        [1, 0]
    """
    if str(task := keys.pop("task", "train")).lower() != "train":
        raise UserError(f"`train` cannot run the task {task!r}.", "Use `load`, and a method of its model.")
    with ExitStack() as stack:
        with _scope(config, keys | {"task": "train"}).entered() as running:
            if not running.settings.model:
                folder = stack.enter_context(scratch_folder())
                running.update({"model": str(folder / "model"), "save_interval": sys.maxsize})
            run_training(running)
            newest = newest_checkpoint(running)
        return load(config, **(keys | {"load": newest.name} if newest else keys))


def _scope(source: ConfigSource, keys: Mapping[str, Any]) -> ConfigScope:
    if isinstance(source, Config):
        scope = ConfigScope(source, **keys)
    elif isinstance(source, str | os.PathLike | Sequence | Mapping):
        scope = ConfigScope(compat.load_config(source, **keys))
    else:
        raise UserError(f"expected the path of a config, or a dict of its keys, got {source!r:.60}.")
    with scope.entered() as config:
        for key, _ in config.suspicious_keys():
            if key in keys.keys() - KNOWN_KEYS and difflib.get_close_matches(key, KNOWN_KEYS, cutoff=_TYPO_SIMILARITY):
                raise unknown("config key", key, KNOWN_KEYS)
    return scope
