"""The dataset under a key of the config, with the defaults that other keys give it."""

from __future__ import annotations

import re
from typing import Any

from returnn_tf.base import Config, UserError
from returnn_tf.base.blame import user_code
from returnn_tf.base.log import log
from returnn_tf.datasets.core.dataset import Dataset
from returnn_tf.datasets.core.factory import MODULES, init_dataset

__all__ = ["STANDARD_NAMES", "config_dataset"]

STANDARD_NAMES = "train", "dev", "eval"


def config_dataset(config: Config, key: str, spec: Any = None) -> Dataset:
    """Make the dataset `spec`, by default the value of `key`.

    Besides what `init_dataset` takes, this may be the name of a standard dataset, or text: a dict in Python,
    "config:EXPRESSION", "CLASS:option=value, ...", or "sprint:ARGUMENTS" for the config's `sprint_trainer_exec_path`.
    """
    spec = spec or config.typed_value(key)
    if isinstance(spec, str) and spec in STANDARD_NAMES and key not in STANDARD_NAMES:
        return config_dataset(config, spec)
    if not spec:
        hint = f"For example: {key} = {{'class': 'HDFDataset', 'files': ['{key}.hdf']}}"
        raise UserError(f"the task needs the dataset {key!r}, which the config does not define.", hint)
    limit = {"_debug_limit_line_count": config.settings.lm_dataset_debug_limit_line_count}
    defaults: dict[str, Any] = limit | {
        "_inner_defaults": limit,
        "random_seed_offset": config.settings.dataset_random_seed_offset,
    }
    if key in STANDARD_NAMES:
        defaults |= {
            "seq_ordering": config.settings.batching if key == "train" else "sorted",
            "window": config.settings.window,
            "context_window": config.settings.context_window,
        }
    spec = _from_text(config, key, spec) if isinstance(spec, str) else spec
    dataset = init_dataset(spec, name=key, defaults={option: value for option, value in defaults.items() if value})
    if config.settings.backend == "torch":
        _leave_uncut(dataset)
    return dataset


def _leave_uncut(dataset: Dataset) -> None:
    """RETURNN's PyTorch engine takes a dataset's sequences as they are, and chunks them by the config's keys alone."""
    if dataset.chunking not in (None, 0, "0") or dataset.context_frames:
        message = "with backend = 'torch', 'context_window' and the own 'chunking' of the dataset %r have no effect."
        log.warning(message, dataset.name)
    dataset.chunking, dataset.min_chunk_size, dataset.context_frames = None, None, {}


def _from_text(config: Config, key: str, text: str) -> Any:
    kind, _, rest = text.partition(":")
    if kind == "sprint":
        if not (trainer := config.settings.sprint_trainer_exec_path):
            raise UserError("'sprint:' needs the config key 'sprint_trainer_exec_path'.", where=f"dataset {key!r}")
        return {"class": "ExternSprintDataset", "sprintTrainerExecPath": trainer, "sprintConfigStr": rest}
    if kind == "config":
        code = rest
    elif rest and (kind in MODULES or re.fullmatch(r"\w+Dataset", kind)):
        code = f"{{'class': {kind!r}, **dict({rest})}}"
    elif text.lstrip().startswith("{"):
        code = text
    else:
        return text
    with user_code(f"dataset {key!r}, {text!r:.80}"):
        # This text is part of the config or of the command line, so it is trusted like the config's own code.
        return eval(code.strip(), config.typed_dict)
