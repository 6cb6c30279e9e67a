"""The files of a pretrained model: fetching them from the Hugging Face Hub, and reading their tensors."""

from __future__ import annotations

import dataclasses
import json
import os
import re
import threading
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

import returnn_tf.frontend as rf
from returnn_tf.base.errors import UserError
from returnn_tf.base.files import PathLike, require_file
from returnn_tf.base.json_text import read_json_object
from returnn_tf.network.initializers import StoredValues

__all__ = ["INSTALL_HINT", "Read", "Stored", "Weights", "is_pretrained", "model_folder"]

INSTALL_HINT = "Install the extra: pip install 'returnn-tf[llama]'."

Read = Callable[[], np.ndarray]
"""Reads an array, in the type that its file has."""

_FILES = "config.json", "generation_config.json", "tokenizer.json", "model*.safetensors", "model.safetensors.index.json"
_TYPES = {"BF16": tf.bfloat16.as_numpy_dtype, "F16": np.float16, "F32": np.float32, "F64": np.float64}


def is_pretrained(source: object) -> bool:
    """Whether `source` is a model's folder or looks like a name on the Hub, and so is not the path of a config.

    A mistyped path is not sent to the Hub: it ends as configs do, or its first part is a folder here.
    """
    if isinstance(source, str | os.PathLike) and Path(source, "config.json").is_file():
        return True
    if not isinstance(source, str) or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source, re.ASCII):
        return False
    return not (source.endswith((".config", ".cfg", ".conf", ".py", ".json")) or Path(source).parent.exists())


def model_folder(model: PathLike, files: Sequence[str] = _FILES) -> Path:
    """`model` if it is a folder. Otherwise it is a name on the Hub, whose `files` are fetched once."""
    if os.path.isdir(model):
        return Path(model)
    if not isinstance(model, str) or model.startswith((".", "/", "~")) or os.path.exists(model):
        raise UserError(f"{str(model)!r} is not a folder.")
    try:
        import huggingface_hub
    except ImportError as error:
        raise UserError("fetching a model by its name needs huggingface_hub.", INSTALL_HINT) from error
    try:
        return Path(huggingface_hub.snapshot_download(model, allow_patterns=list(files)))
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise UserError(f"{model!r} is no folder, and the Hugging Face Hub does not give it: {cause}") from error


@dataclasses.dataclass(frozen=True)
class Stored(rf.init.ParamInit):
    """A parameter's initial values, which stay in their file until they are needed."""

    read: Read

    def spec(self, dims: Sequence[rf.Dim]) -> Any:
        return StoredValues(lambda: self.read().astype(np.float32, copy=False))


class Weights:
    """The tensors in a folder's safetensors files, by their names without `prefix`."""

    def __init__(self, folder: Path, prefix: str = "") -> None:
        index = folder / "model.safetensors.index.json"
        names = set(read_json_object(index).get("weight_map", {}).values()) if index.exists() else {"model.safetensors"}
        files = [_TensorFile(folder, name) for name in sorted(names)]
        self._unused = {key.removeprefix(prefix): (file, key) for file in files for key in file.tensors}

    @property
    def unused(self) -> list[str]:
        """The tensors that nothing has taken."""
        return sorted(self._unused)

    def take(self, name: str, *shape: int) -> Read:
        """Check a tensor now, and give the function that reads it."""
        if name not in self._unused:
            raise UserError(f"its files lack the tensor {name!r}.")
        file, key = self._unused.pop(name)
        header = file.tensors[key]
        if header["dtype"] not in _TYPES:
            raise UserError(f"the tensor {key!r} has the type {header['dtype']}, which is not supported.")
        if header["shape"] != list(shape):
            raise UserError(
                f"the tensor {key!r} has the shape {header['shape']}, but config.json asks for {list(shape)}."
            )
        return lambda: file.read(key)


class _TensorFile:
    """A safetensors file, which stays open, so it may be deleted. Mapping it would keep what was read in memory."""

    def __init__(self, folder: Path, name: str) -> None:
        try:
            import safetensors
        except ImportError as error:
            raise UserError("reading its weights needs safetensors.", INSTALL_HINT) from error
        self._path, self._lock = require_file(folder / name), threading.Lock()
        try:
            safetensors.safe_open(self._path, framework="np")  # It checks the header against the file.
            self._file = open(self._path, "rb")  # noqa: SIM115
        except (OSError, safetensors.SafetensorError) as error:
            raise UserError(f"cannot read {name}: {error}.") from error
        weakref.finalize(self, self._file.close)
        self._version = self._present_version()
        self.tensors: dict[str, Any] = json.loads(self._file.read(int.from_bytes(self._file.read(8), "little")))
        self.tensors.pop("__metadata__", None)
        self._start = self._file.tell()

    def read(self, key: str) -> np.ndarray:
        header = self.tensors[key]
        values = np.empty(header["shape"], _TYPES[header["dtype"]])
        with self._lock:
            self._file.seek(self._start + header["data_offsets"][0])
            self._file.readinto(values.reshape(-1).view(np.uint8).data)
        if self._present_version() != self._version:
            raise UserError("it has changed since the model was loaded.", where=f"file {str(self._path)!r}")
        return values

    def _present_version(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns
