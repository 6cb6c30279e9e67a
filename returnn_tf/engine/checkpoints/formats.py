"""The formats of checkpoints: TensorFlow's bundles, PyTorch's `.pt` files and, for reading, safetensors."""

from __future__ import annotations

import dataclasses
import errno
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from returnn_tf.base import UserError
from returnn_tf.base.errors import suggest
from returnn_tf.base.leftovers import scratch_folder
from returnn_tf.engine.checkpoints.torch_archive import Archive, BadArchive, describe, opened_archive, write_archive
from returnn_tf.engine.checkpoints.torch_pickle import TensorView

__all__ = [
    "BUNDLE",
    "EPOCH",
    "OPTIMIZER_NPZ",
    "OPTIMIZER_PT",
    "STEP",
    "TORCH",
    "Contents",
    "Damaged",
    "Format",
    "Stored",
    "format_for",
    "read_optimizer_npz",
    "torch_file",
]

BUNDLE, TORCH = ".index", ".pt"
"""How the file ends that makes a checkpoint complete."""
OPTIMIZER_NPZ, OPTIMIZER_PT = ".optimizer.npz", ".opt.pt"
STEP, EPOCH = "global_step", "epoch"

_NOTES = "notes"
_OURS = "returnn_tf"
_OPTIMIZER_FORMAT = 1
_DAMAGE_HINT = "Restore its files, or use an earlier epoch."


class Damaged(UserError):
    """A checkpoint's files cannot be read."""


@dataclasses.dataclass(frozen=True)
class Contents:
    """What is saved. `optimizer` has variables by name or, for a `.pt` file, all of the file beside it."""

    arrays: Mapping[str, Any]
    step: int
    epoch: int | None = None
    optimizer: Mapping[str, Any] | None = None
    notes: Mapping[str, Any] = dataclasses.field(default_factory=dict)


class Stored(Mapping[str, np.ndarray]):
    """The arrays of an open checkpoint. Each is read when it is asked for."""

    def __init__(
        self,
        shapes: Mapping[str, Sequence[int]],
        dtypes: Mapping[str, tf.DType],
        read: Callable[[str], Any],
        step: int = 0,
        epoch: int | None = None,
    ) -> None:
        self.shapes, self.dtypes, self._read = shapes, dtypes, read
        self.step, self.epoch = step, epoch

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self.shapes:
            raise KeyError(name)
        return np.asarray(self._read(name))

    def __contains__(self, name: object) -> bool:
        return name in self.shapes

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self.shapes))

    def __len__(self) -> int:
        return len(self.shapes)


class Format:
    """Reads and writes the checkpoint whose files start with `prefix`, and which `prefix + ending` completes."""

    def __init__(self, prefix: str, ending: str) -> None:
        self._prefix, self._path = prefix, prefix + ending

    def opened(self, files: Sequence[str], key: str | None) -> AbstractContextManager[Stored]:
        """`key` is that of the parameters in a `.pt` file: None for the file as a whole, "" for wherever they are."""
        raise NotImplementedError

    def notes(self) -> dict[str, Any]:
        return {}

    def write(self, contents: Contents) -> None:
        raise UserError("checkpoints in this format can only be read.", where=f"checkpoint {self._path!r}")


def format_for(prefix: str, ending: str) -> Format:
    """PyTorch's files may have any name, such as "model.bin"."""
    if ending == BUNDLE:
        return _Bundle(prefix, ending)
    return (_Safetensors if (prefix + ending).endswith(".safetensors") else _Torch)(prefix, ending)


class _Bundle(Format):
    """TensorFlow's `.index` and `.data` files. The notes are in the optimizer's file."""

    @contextmanager
    def opened(self, files: Sequence[str], key: str | None) -> Iterator[Stored]:
        prefix = os.path.abspath(self._prefix)
        with ExitStack() as stack:
            # TensorFlow takes the path for a pattern, and so would not find a checkpoint in a folder such as "run[2]".
            if re.search(r"[][*?\\]", prefix) or os.path.isdir(prefix):
                prefix = str(stack.enter_context(scratch_folder()) / "model")
                for path in files:
                    os.symlink(os.path.abspath(path), prefix + path[len(self._prefix) :])
            try:
                yield _StoredBundle(tf.train.load_checkpoint(prefix))
            except (tf.errors.OpError, ValueError, IndexError, RuntimeError) as error:
                cause = str(getattr(error, "message", error)).replace(prefix, self._prefix)
                where = f"checkpoint {self._prefix!r}"
                raise Damaged(f"it is damaged or incomplete: {cause}", _DAMAGE_HINT, where) from error

    def notes(self) -> dict[str, Any]:
        path, saved = self._prefix + OPTIMIZER_NPZ, {}
        with suppress(Damaged):  # Restoring the optimizer reports that.
            saved = read_optimizer_npz(path, only=_NOTES) if os.path.exists(path) else {}
        return json.loads(saved[_NOTES].tobytes()) if _NOTES in saved else {}

    def write(self, contents: Contents) -> None:
        counters = {STEP: contents.step} | ({} if contents.epoch is None else {EPOCH: contents.epoch})
        tensors = {**contents.arrays, **{name: tf.constant(count, tf.int64) for name, count in counters.items()}}
        values, slices = [tf.convert_to_tensor(value) for value in tensors.values()], [""] * len(tensors)
        meta = tf.compat.v1.MetaGraphDef(meta_info_def={"tensorflow_version": tf.__version__})
        Path(self._prefix + ".meta").write_bytes(meta.SerializeToString())
        with ThreadPoolExecutor(1) as thread:  # Each of the two files keeps a core busy with its checksums.
            bundle = thread.submit(
                tf.raw_ops.SaveV2,
                prefix=self._prefix,
                tensor_names=list(tensors),
                shape_and_slices=slices,
                tensors=values,
            )
            if contents.optimizer:
                # NumPy reads tensors one at a time, and on a CPU in place. A variable it would copy first.
                arrays = {
                    name: tf.convert_to_tensor(value) if isinstance(value, tf.Variable) else value
                    for name, value in contents.optimizer.items()
                }
                arrays[_NOTES] = np.frombuffer(json.dumps(contents.notes).encode(), np.uint8)
                path = self._prefix + OPTIMIZER_NPZ
                np.savez(path, format_version=_OPTIMIZER_FORMAT, global_step=contents.step, **arrays)
            bundle.result()


class _StoredBundle(Stored):
    """Config code that gets it as a `reader` may also call the methods of TensorFlow's."""

    def __init__(self, reader: Any) -> None:
        self._reader, shapes = reader, reader.get_variable_to_shape_map()
        step, epoch = (int(reader.get_tensor(name)) if shapes.get(name) == [] else None for name in (STEP, EPOCH))
        super().__init__(shapes, reader.get_variable_to_dtype_map(), reader.get_tensor, step or 0, epoch)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._reader, name)


def read_optimizer_npz(path: str, only: str | None = None) -> dict[str, np.ndarray]:
    """The arrays of the optimizer's file beside a bundle, or `only` one of them and the step."""
    hint, where = "Delete it to go on with a fresh optimizer.", f"optimizer state {path!r}"
    try:
        with np.load(path, allow_pickle=False) as file:
            version = int(file["format_version"])
            if version > _OPTIMIZER_FORMAT:
                raise UserError(f"it has the format {version}, from a later release of returnn_tf.", hint, where)
            return {STEP: file[STEP]} | {name: file[name] for name in file if only in (None, name)}
    except (UserError, MemoryError):
        raise
    except Exception as error:  # Damage to the headers of the archive and its arrays raises a dozen kinds.
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):  # The file itself may be intact.
            raise UserError(f"cannot read it: {error.strerror}.", hint, where) from error
        raise Damaged(f"{error!s:.200}", hint, where) from error


class _Torch(Format):
    """A dict of "model", "epoch" and "step". What RETURNN does not know stands under the key "returnn_tf"."""

    @contextmanager
    def opened(self, files: Sequence[str], key: str | None) -> Iterator[Stored]:
        with torch_file(self._path) as archive:
            content = archive.content
            views = self._state_dict(content, key)
            views |= {name: view for name, view in _ours(content).items() if isinstance(view, TensorView)}
            step, epoch = (value if type(value := content.get(name)) is int else None for name in ("step", "epoch"))
            if not all(0 <= count < 2**62 for count in (step or 0, epoch or 0)):
                raise BadArchive("its step or its epoch is out of range")
            yield Stored(
                {name: list(view.shape) for name, view in views.items()},
                {name: tf.as_dtype(archive.dtype(view)) for name, view in views.items()},
                lambda name: archive.array(views[name]),
                1 if step is None else step,  # RETURNN counts so for a bare state dict.
                epoch,
            )

    def _state_dict(self, content: dict[Any, Any], key: str | None) -> dict[str, TensorView]:
        where = f"checkpoint {self._path!r}"
        if key and key not in content:
            hint = f"{suggest(key, content)} For a bare state dict, set 'checkpoint_key' to None."
            raise UserError(f"it has no key {key!r}.", hint, where)
        state = content if key is None else content.get(key or "model", content)
        entries = state.items() if isinstance(state, dict) else ()
        views = {name: view for name, view in entries if isinstance(name, str) and isinstance(view, TensorView)}
        if not views:
            found = f"the keys {list(state)!r:.100}" if isinstance(state, dict) else describe(state)
            raise UserError(f"expected a state dict of tensors, but found {found}.", where=where)
        return views

    def notes(self) -> dict[str, Any]:
        with suppress(Damaged, ValueError, RecursionError), torch_file(self._path) as archive:
            if isinstance(text := _ours(archive.content).get(_NOTES), str):
                return notes if isinstance(notes := json.loads(text), dict) else {}
        return {}

    def write(self, contents: Contents) -> None:
        ours = {name: array for name, array in contents.arrays.items() if name.startswith(f"{_OURS}/")}
        model = {name: array for name, array in contents.arrays.items() if name not in ours}
        counters = {"step": contents.step} | ({} if contents.epoch is None else {"epoch": contents.epoch})
        write_archive(self._path, {"model": model, **counters, _OURS: {**ours, _NOTES: json.dumps(contents.notes)}})
        if contents.optimizer:
            write_archive(self._prefix + OPTIMIZER_PT, {**contents.optimizer, **counters})


def _ours(content: dict[Any, Any]) -> dict[str, Any]:
    ours = content.get(_OURS)
    return {name: value for name, value in ours.items() if isinstance(name, str)} if isinstance(ours, dict) else {}


@contextmanager
def torch_file(path: str) -> Iterator[Archive]:
    """An open `.pt` file whose content is a dict. Raises `Damaged`."""
    where = f"checkpoint {path!r}"
    try:
        with opened_archive(path) as archive:
            if not isinstance(archive.content, dict):
                hint = "Save its state_dict() instead: no code in a file is ever run."
                raise UserError(f"it holds {describe(archive.content)}, and no dict.", hint, where)
            yield archive
    except BadArchive as error:
        raise Damaged(f"it is damaged, or no file of PyTorch's that we read: {error}.", _DAMAGE_HINT, where) from error
    except OSError as error:
        raise UserError(f"cannot read it: {error.strerror or error}.", where=where) from error


class _Safetensors(Format):
    @contextmanager
    def opened(self, files: Sequence[str], key: str | None) -> Iterator[Stored]:
        where = f"checkpoint {self._path!r}"
        try:
            import safetensors
        except ImportError as error:
            raise UserError("reading it needs safetensors.", "Run `pip install safetensors`.", where) from error
        try:
            with safetensors.safe_open(self._path, framework="np") as file:
                slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (it is no dict)
                shapes = {name: each.get_shape() for name, each in slices.items()}
                dtypes = {name: _safetensors_dtype(each.get_dtype(), where) for name, each in slices.items()}
                yield Stored(shapes, dtypes, lambda name: file.get_tensor(name).astype(dtypes[name].as_numpy_dtype))
        except (OSError, safetensors.SafetensorError) as error:
            raise Damaged(f"it is damaged or incomplete: {error}", _DAMAGE_HINT, where) from error


def _safetensors_dtype(code: str, where: str) -> tf.DType:
    """Values in bfloat16 come as float32."""
    if match := re.fullmatch(r"([FIU])(\d+)", code):
        return tf.as_dtype({"F": "float", "I": "int", "U": "uint"}[match[1]] + match[2])
    if code not in ("BF16", "BOOL"):
        raise UserError(f"it has values of the type {code}, which is not supported.", where=where)
    return tf.float32 if code == "BF16" else tf.bool
