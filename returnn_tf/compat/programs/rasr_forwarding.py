"""`returnn.sprint.interface`: the module of RASR's `python-trainer`, which hands over features and takes posteriors.

RASR calls functions of a module, so the model is a global.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from returnn_tf import api
from returnn_tf.base.errors import UserError, located, unknown

__all__ = ["exit", "feedInput", "feedInputForwarding", "init"]

_model: api.Model | None = None
_num_outputs = 0


def init(*, config: str, name: str | None = None, outputDim: int = 0, **_: Any) -> None:
    """`config` is RASR's `pymod-config`, such as "action:forward,configfile:my.config,epoch:3"."""
    global _model, _num_outputs
    if name:
        raise UserError(f"RASR's interface {name!r} is not implemented.", "Give RASR an exported graph.")
    with located("RASR's pymod-config"):
        options = {key: value for key, _, value in (item.partition(":") for item in config.split(",") if item)}
        for key in options.keys() - {"action", "configfile", "epoch"}:
            raise unknown("option", key, ["action", "configfile", "epoch"])
        if options.get("action") == "nop":
            return
        if options.get("action") != "forward" or "configfile" not in options:
            hint = "To train on RASR's features, let the config start RASR, with an ExternSprintDataset."
            raise UserError(f"expected 'action:forward' and a 'configfile', got {config!r}.", hint)
    epoch = {"load": None, "load_epoch": options["epoch"]} if "epoch" in options else {}
    _model, _num_outputs = api.load(options["configfile"], task="forward", **epoch), outputDim


def feedInputForwarding(features: np.ndarray, weights: Any = None, segmentName: str | None = None) -> np.ndarray:
    """The model's output for one segment. Like `features`, it has a column for each frame."""
    if _model is None:
        raise UserError("RASR has sent features, but its pymod-config has no 'action:forward'.")
    with located(f"segment {segmentName!r}"):
        [output] = _model.forward(data=[features.T])
        if output.shape != (expected := (features.shape[1], _num_outputs)):
            raise UserError(f"the model's output has the shape {output.shape}, but RASR expects {expected}.")
    return output.T


feedInput = feedInputForwarding


def exit() -> None:
    global _model
    _model = None
