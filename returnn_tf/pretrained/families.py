"""From a pretrained model's name to the config that runs it."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

from returnn_tf.base.errors import UserError, located
from returnn_tf.base.files import PathLike
from returnn_tf.base.json_text import read_json_object
from returnn_tf.pretrained import llama, wav2vec2, whisper
from returnn_tf.pretrained.hub import model_folder

__all__ = ["config_of"]

_FAMILIES: dict[str, Callable[[Path], dict[str, Any]]] = {
    "llama": llama.config_of,
    "wav2vec2": wav2vec2.config_of,
    "whisper": whisper.config_of,
}
"""By the `model_type` in config.json."""


def config_of(model: PathLike) -> dict[str, Any]:
    """The config keys for a pretrained model: a folder, or a name on the Hugging Face Hub."""
    with located(f"the pretrained model {str(model)!r}"):
        family = read_json_object(model_folder(model, ["config.json"]) / "config.json").get("model_type")
        if not isinstance(family, str) or family not in _FAMILIES:
            raise UserError(f"its model_type {family!r} is not supported.", f"We have: {', '.join(_FAMILIES)}.")
        return _FAMILIES[family](model_folder(model))
