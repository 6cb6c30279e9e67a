"""The files of a pretrained model: fetching them from the Hugging Face Hub, and reading their tensors."""

from __future__ import annotations

import abc
import dataclasses
import json
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

import returnn_tf.frontend as rf
from returnn_tf.base.errors import UserError
from returnn_tf.base.files import PathLike, require_file
from returnn_tf.base.json_text import read_json_object
from returnn_tf.engine.checkpoints.torch_archive import BadArchive, describe, read_archive
from returnn_tf.engine.checkpoints.torch_pickle import TensorView
from returnn_tf.network.initializers import StoredValues

__all__ = ["INSTALL_HINT", "Description", "Read", "Stored", "Weights", "matrix", "model_folder"]

INSTALL_HINT = "Install the extra: pip install 'returnn-tf[pretrained]'."

Read = Callable[[], np.ndarray]
"""Reads an array, in the type that its file has."""

_DESCRIPTIONS = (
    "config.json",
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "added_tokens.json",
    "vocab.json",
)
"""The small files that any of the families reads."""
_TYPES = {"BF16": tf.bfloat16.as_numpy_dtype, "F16": np.float16, "F32": np.float32, "F64": np.float64}


def model_folder(model: PathLike, files: Sequence[str] | None = None) -> Path:
    """`model` if it is a folder. Otherwise it is a name on the Hub, whose files are fetched once.

    Args:
        model: A folder, or a name.
        files: Those to fetch. By default all that describe the model, and its weights in the first format that it has.
    """
    if os.path.isdir(model):
        return Path(model)
    if not isinstance(model, str) or model.startswith((".", "/", "~")) or os.path.exists(model):
        raise UserError(f"{str(model)!r} is not a folder.")
    if files is not None:
        return _fetch(model, files)
    for name in _FORMATS:
        folder = _fetch(model, [*_DESCRIPTIONS, name, f"{name}.index.json"])
        if shards := _shards(folder, name):
            return _fetch(model, shards)
        if (folder / name).exists():
            break
    return folder


def _fetch(model: str, files: Sequence[str]) -> Path:
    try:
        import huggingface_hub
        from huggingface_hub.utils.tqdm import tqdm
    except ImportError as error:
        raise UserError("fetching a model by its name needs huggingface_hub.", INSTALL_HINT) from error

    class LateProgressBar(tqdm):
        """Files that are in the cache already take too little time to show it."""

        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **{**options, "delay": 2})

    try:
        return Path(huggingface_hub.snapshot_download(model, allow_patterns=list(files), tqdm_class=LateProgressBar))
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise UserError(f"{model!r} is no folder, and the Hugging Face Hub does not give it: {cause}") from error


def _shards(folder: Path, name: str) -> list[str]:
    """The files that the weights `name` are split into. There are none without an index."""
    index = folder / f"{name}.index.json"
    return sorted(set(read_json_object(index).get("weight_map", {}).values())) if index.exists() else []


class Description:
    """The entries of a file such as config.json, with checks whose errors name the entry. None counts as not set."""

    def __init__(self, values: Mapping[str, Any], file: str = "config.json") -> None:
        self._values, self._file = values, file

    def get(self, name: str, default: Any = None) -> Any:
        return default if self._values.get(name) is None else self._values[name]

    def number(self, name: str, default: float | None = None) -> Any:
        """A positive number. It has to be an integer unless `default` is a float."""
        value = self.get(name, default)
        if not isinstance(value, int | type(default)) or value is None or value <= 0:
            raise UserError(f"{self._file} needs a positive number as {name!r}, not {value!r}.")
        return value

    def real(self, name: str) -> float:
        """A positive number that has no default, and need not be an integer."""
        return float(self.number(name, None if self.get(name) is None else 1.0))

    def numbers(self, name: str) -> list[int]:
        """A list of positive integers, with at least one."""
        values = self.get(name)
        if not (isinstance(values, list) and values and all(isinstance(each, int) and each > 0 for each in values)):
            raise UserError(f"{self._file} needs a list of positive integers as {name!r}, not {values!r:.60}.")
        return values

    def require(self, supported: Mapping[str, Sequence[Any]]) -> None:
        """Refuse a model with an entry whose value is none of those that we implement."""
        for name, values in supported.items():
            if self.get(name) not in values:
                raise UserError(f"this variant is not supported: {self._file} has {name} = {self.get(name)!r}.")


def matrix(*parts: Read) -> Read:
    """One matrix [in, out] with the outputs of all `parts`, which the files have as [out, in]."""
    return lambda: np.concatenate([read() for read in parts]).T


@dataclasses.dataclass(frozen=True)
class Stored(rf.init.ParamInit):
    """A parameter's initial values, which stay in their file until they are needed."""

    read: Read

    def spec(self, dims: Sequence[rf.Dim]) -> Any:
        return StoredValues(lambda: self.read().astype(np.float32, copy=False))


class Weights:
    """The tensors in a folder's safetensors files, or else in its PyTorch files, by their names without `prefix`."""

    def __init__(self, folder: Path, prefix: str = "") -> None:
        present = (name for name in _FORMATS if (folder / name).exists() or _shards(folder, name))
        if not (name := next(present, None)):
            raise UserError(f"it has no weights: neither {' nor '.join(_FORMATS)}.")
        files = [_FORMATS[name](folder / each) for each in _shards(folder, name) or [name]]
        self._unused = {key.removeprefix(prefix): (file, key) for file in files for key in file.shapes}

    @property
    def unused(self) -> list[str]:
        """The tensors that nothing has taken."""
        return sorted(self._unused)

    def take(self, name: str, *shape: int) -> Read:
        """Check a tensor now, and give the function that reads it."""
        if name not in self._unused:
            raise UserError(f"its files lack the tensor {name!r}.")
        file, key = self._unused.pop(name)
        file.check_type(key)
        if file.shapes[key] != list(shape):
            raise UserError(
                f"the tensor {key!r} has the shape {file.shapes[key]}, but config.json asks for {list(shape)}."
            )
        return lambda: file.read(key)


class _TensorFile(abc.ABC):
    """A file of weights. It stays open, so it may be deleted. Mapping it would keep what was read in memory."""

    shapes: dict[str, list[int]]

    def __init__(self, path: Path) -> None:
        self._path, self._lock = require_file(path), threading.Lock()
        with self._damage_reported(OSError):
            self._file = open(self._path, "rb")  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._version = self._present_version()

    def read(self, key: str) -> np.ndarray:
        try:
            with self._lock:
                return self._read(key)
        finally:
            if self._present_version() != self._version:
                raise UserError("it has changed since the model was loaded.", where=f"file {str(self._path)!r}")

    @abc.abstractmethod
    def check_type(self, key: str) -> None:
        """Refuse a tensor that does not hold floats."""

    @abc.abstractmethod
    def _read(self, key: str) -> np.ndarray: ...

    @contextmanager
    def _damage_reported(self, *errors: type[Exception]) -> Iterator[None]:
        try:
            yield
        except errors as error:
            raise UserError(f"cannot read {self._path.name}: {error}.") from error

    def _present_version(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns


class _SafetensorsFile(_TensorFile):
    def __init__(self, path: Path) -> None:
        try:
            import safetensors
        except ImportError as error:
            raise UserError("reading its weights needs safetensors.", INSTALL_HINT) from error
        super().__init__(path)
        with self._damage_reported(OSError, safetensors.SafetensorError):
            safetensors.safe_open(self._path, framework="np")  # It checks the header against the file.
        self._headers: dict[str, Any] = json.loads(self._file.read(int.from_bytes(self._file.read(8), "little")))
        self._headers.pop("__metadata__", None)
        self._start = self._file.tell()
        self.shapes = {key: header["shape"] for key, header in self._headers.items()}

    def check_type(self, key: str) -> None:
        if (dtype := self._headers[key]["dtype"]) not in _TYPES:
            raise UserError(f"the tensor {key!r} has the type {dtype}, which is not supported.")

    def _read(self, key: str) -> np.ndarray:
        header = self._headers[key]
        values = np.empty(header["shape"], _TYPES[header["dtype"]])
        self._file.seek(self._start + header["data_offsets"][0])
        self._file.readinto(values.reshape(-1).view(np.uint8).data)
        return values


class _TorchFile(_TensorFile):
    """What `torch.save` has written. Its pickle is read as data, and never run."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with self._damage_reported(OSError, BadArchive):
            self._archive = read_archive(self._file)
            if not isinstance(content := self._archive.content, dict):
                raise BadArchive(f"it holds {describe(content)}, not a dict of tensors")
        self._views = {str(key): view for key, view in content.items() if isinstance(view, TensorView)}
        self.shapes = {key: list(view.shape) for key, view in self._views.items()}

    def check_type(self, key: str) -> None:
        with self._damage_reported(BadArchive):
            if (dtype := self._archive.dtype(self._views[key])).kind != "f":
                raise UserError(f"the tensor {key!r} has the type {dtype}, which is not supported.")

    def _read(self, key: str) -> np.ndarray:
        with self._damage_reported(OSError, BadArchive):
            return self._archive.array(self._views[key])


_FORMATS: dict[str, Callable[[Path], _TensorFile]] = {
    "model.safetensors": _SafetensorsFile,
    "pytorch_model.bin": _TorchFile,
}
"""By the name of the file, in the order of preference."""
