"""The files of a checkpoint: finding them, and changing them safely. See docs/guide/training.md."""

from __future__ import annotations

import dataclasses
import glob
import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from returnn_tf.base import Config, UserError
from returnn_tf.base.errors import suggest
from returnn_tf.base.files import PathLike, require_file
from returnn_tf.base.log import log
from returnn_tf.base.outputs import partial_folder, refuse_if_output, reserved, write_text
from returnn_tf.base.settings import Settings
from returnn_tf.engine.checkpoints.conversions import Arrays, find_value
from returnn_tf.engine.checkpoints.formats import (
    BUNDLE,
    OPTIMIZER_NPZ,
    STEP,
    TORCH,
    Contents,
    Damaged,
    Format,
    Stored,
    format_for,
    read_optimizer_npz,
)

__all__ = [
    "BATCH",
    "Checkpoint",
    "Damaged",
    "Variables",
    "all_checkpoints",
    "checkpoint_to_load",
    "file_error_cause",
    "newest_checkpoint",
    "saved_checkpoints",
    "saved_mid_epoch",
    "start_epoch",
    "stated_num_epochs",
]

Variables = Mapping[str, tf.Variable]

BATCH = ".batch.npz"
_POINTER, _POINTER_FIELD = "checkpoint", "model_checkpoint_path"
_SUFFIX = r"\.(index|meta|data-\d+-of-\d+|optimizer\.npz|batch\.npz|pt|opt\.pt)"
_MID_EPOCH = r"\.(?:step\d+|nan\d*)"
_OPTIONAL_STATE = (
    "sum/",
    "latest/",
    "loss_scale/",
)  # A change of accumulation or precision need not cost Adam its moments.


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """The files whose names start with `prefix`. They are complete if the `main_file` exists.

    `ending` is that file's, and so says the format: ".index" for TensorFlow's and ".pt" for PyTorch's. It is empty for
    a lone file of another name, such as "model.safetensors".
    """

    prefix: str
    ending: str = dataclasses.field(default=BUNDLE, compare=False)

    @classmethod
    def of_epoch(cls, model: str, epoch: int, *, pretraining: bool = False, ending: str = BUNDLE) -> Checkpoint:
        return cls(f"{model}{'.pretrain' if pretraining else ''}.{epoch:03d}", ending)

    @classmethod
    def within_epoch(cls, model: str, epoch: int, step: int, ending: str = BUNDLE) -> Checkpoint:
        return cls(f"{model}.{epoch:03d}.step{step}", ending)

    @classmethod
    def at(cls, path: PathLike) -> Checkpoint:
        """The checkpoint with this prefix, or with this as one of its files, whether or not it exists."""
        path = os.fspath(path)
        if path.endswith(TORCH) and os.path.exists(path + BUNDLE) and not os.path.exists(path):
            return cls(path)
        prefix = re.sub(_SUFFIX + "$", "", path)
        if path.endswith((TORCH, BUNDLE)):
            return cls(prefix, os.path.splitext(path)[1] or path[len(prefix) :])
        return cls(prefix, next((each for each in (BUNDLE, TORCH, "") if os.path.isfile(prefix + each)), BUNDLE))

    @classmethod
    def named(cls, path: PathLike) -> Checkpoint:
        """Like `at`, but it must exist."""
        checkpoint = cls.at(path)
        require_file(checkpoint.main_file)
        return checkpoint

    @property
    def main_file(self) -> str:
        return self.prefix + self.ending

    @property
    def name(self) -> str:
        """What `at` takes for this checkpoint, even if one of another format has the same prefix."""
        return self.prefix if self.ending == BUNDLE else self.main_file

    @property
    def _format(self) -> Format:
        return format_for(self.prefix, self.ending)

    @property
    def epoch(self) -> int | None:
        match = re.search(rf"\.(\d+)({_MID_EPOCH})?$", self.prefix)
        return int(match[1]) if match else None

    @property
    def epoch_through_links(self) -> int | None:
        """`epoch`, or that of the checkpoint which this one links to, as job managers' "best" and "average" do."""
        return self.epoch or Checkpoint.at(os.path.realpath(self.main_file)).epoch

    @property
    def is_mid_epoch(self) -> bool:
        return bool(re.search(rf"\.\d+{_MID_EPOCH}$", self.prefix))

    @property
    def is_failed_step(self) -> bool:
        return bool(re.search(r"\.\d+\.nan\d*$", self.prefix))

    def files(self, *, of_any_format: bool = False) -> list[str]:
        """Those that exist, the main file first."""
        if not self.ending:
            return [self.prefix] if os.path.lexists(self.prefix) else []
        paths = glob.glob(glob.escape(self.prefix) + ".*")
        own = [path for path in paths if re.fullmatch(_SUFFIX, path[len(self.prefix) :])]
        if not of_any_format:
            own = [path for path in own if path.endswith(TORCH) == (self.ending == TORCH) or path.endswith(BATCH)]
        return sorted(own, key=lambda path: path != self.main_file)

    def shares_files_with(self, other: Checkpoint) -> bool:
        """Whether it is the same under another name, or either links to the other."""
        return not {*map(os.path.realpath, self.files())}.isdisjoint(map(os.path.realpath, other.files()))

    def require_absent(self) -> None:
        """Empty files do not count, because job managers hand such over."""
        if any(os.path.exists(path) and os.path.getsize(path) for path in self.files()):
            raise self._error("it exists already.", "Choose another name, or add --overwrite to replace it.")

    def verify(self) -> None:
        """Read the parameters once, which tests the checksums. Raises `Damaged`."""
        with self.arrays() as stored:
            for name in stored:
                stored[name]

    def notes(self) -> dict[str, Any]:
        """Those that `save` was given, or none if they are lost."""
        return self._format.notes()

    def step(self) -> int:
        """How many batches the parameters were trained on."""
        with self.arrays() as stored:
            return stored.step

    def stored_epoch(self) -> int | None:
        """The epoch that stands in the file. Only the back ends "torch" and "tensorflow" put it there."""
        with self.arrays() as stored:
            return stored.epoch

    def fits(self, params: Variables) -> bool:
        """Whether it has all of `params`, in their shapes."""
        with self.arrays() as stored:
            return all(name in stored and list(stored.shapes[name]) == list(x.shape) for name, x in params.items())

    def restore(self, params: Variables) -> None:
        with self.arrays() as stored:
            for name, param in params.items():
                self.assign(param, name, find_value(name, param.shape, stored), stored)

    @contextmanager
    def arrays(self, key: str | None = "") -> Iterator[Stored]:
        """All that it holds, by name. Each array is read when it is asked for. For `key`, see `Format.opened`."""
        require_file(self.main_file)
        for path in (files := self.files()):
            refuse_if_output(path)
        with self._format.opened(files, key) as stored:
            yield stored

    def assign(self, param: tf.Variable, name: str, value: np.ndarray | None, stored: Arrays) -> None:
        """Give `param` the `value` that was found for `name` among this checkpoint's arrays, or say why not."""
        if value is None:
            raise self._error(f"the network's parameter {name!r} is not in it.", suggest(name, stored))
        if (shape := list(np.shape(value))) != list(param.shape):
            raise self._error(f"{name!r} has the shape {shape}, but the network needs {list(param.shape)}.")
        param.assign(tf.cast(value, param.dtype))

    def restore_optimizer(self, state: Variables, former_names: Mapping[str, str] | None = None) -> None:
        """Fill `state` from the file beside the parameters. If it is missing, damaged or does not fit, say so."""
        path = self.prefix + OPTIMIZER_NPZ
        if not os.path.exists(path):
            log.info("%s has no optimizer state, so the optimizer starts afresh.", self.prefix)
            return
        try:
            saved = read_optimizer_npz(path)
        except Damaged as error:
            log.warning(
                "%r is damaged (%s). The parameters are kept, and the optimizer starts afresh.", path, error.message
            )
            return
        for name in state.keys() - saved.keys():
            slot, _, param = name.partition("/")
            if (former := f"{slot}/{(former_names or {}).get(param)}") in saved:
                saved[name] = saved[former]
        needed = [name for name in state if name in saved or not name.startswith(_OPTIONAL_STATE)]
        fits = all(name in saved and saved[name].shape == tuple(state[name].shape) for name in needed)
        if not fits or saved[STEP] != self.step():
            log.warning("%r is for other parameters or another optimizer, so the optimizer starts afresh.", path)
            return
        for name in needed:
            state[name].assign(saved[name])

    def save(
        self,
        params: Mapping[str, Any],
        step: int,
        optimizer_state: Mapping[str, Any] | None = None,
        notes: Mapping[str, Any] | None = None,
        *,
        epoch: int | None = None,
        replace: bool = True,
    ) -> None:
        """Write all files in a temporary folder, and move them into place with the main file last."""
        folder, name = Path(self.prefix).parent, Path(self.prefix).name
        with self.writing(), partial_folder(self.prefix) as scratch:
            contents = Contents(params, step, epoch, optimizer_state, notes or {})
            format_for(str(scratch / name), self.ending).write(contents)
            files = sorted(scratch.iterdir(), key=lambda file: file.name == name + self.ending)
            for file in files:
                with file.open("rb") as stream:
                    os.fsync(stream.fileno())
            if not replace:
                self.require_absent()
            self.delete()
            for file in files:
                file.replace(folder / file.name)
            _sync_folder(folder)
        if not self.is_mid_epoch and not (folder / _POINTER).exists():
            self.mark_as_newest()

    def mark_as_newest(self) -> None:
        """Name it in the file from which TensorFlow's tools learn that, unless that file is something else."""
        pointer, name = Path(self.prefix).with_name(_POINTER), Path(self.prefix).name
        if self.ending == BUNDLE and (not pointer.exists() or _is_pointer(pointer)):
            with reserved(pointer, wait_seconds=60):
                write_text(pointer, f"{_POINTER_FIELD}: {json.dumps(name, ensure_ascii=False)}\n")

    def unmark_as_newest(self) -> None:
        """For a folder that has no checkpoint left."""
        if _is_pointer(pointer := Path(self.prefix).with_name(_POINTER)):
            pointer.unlink()

    @contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise self._error(f"cannot write it: {error.strerror or error}.") from error
        except tf.errors.OpError as error:
            raise self._error(f"cannot write it: {file_error_cause(error)}.") from error

    def delete(self) -> None:
        for path in self.files():
            os.remove(path)

    def move_to(self, folder: Path) -> Checkpoint:
        """Move its files into `folder`, on the same file system, and return it under its new name.

        A conversion to the other format goes with it, or that would be taken for this checkpoint afterwards.
        """
        with self.writing():
            folder.mkdir(exist_ok=True)
            for path in map(Path, self.files(of_any_format=True)):
                if path.is_symlink():  # A relative link would point elsewhere from there.
                    (folder / path.name).symlink_to(path.resolve())
                    path.unlink()
                else:
                    path.rename(folder / path.name)
        return Checkpoint(str(folder / Path(self.prefix).name), self.ending)

    def _error(self, message: str, hint: str | None = None) -> UserError:
        return UserError(message, hint, f"checkpoint {self.name!r}")


def file_error_cause(error: tf.errors.OpError) -> str:
    """What the system said. TensorFlow words that as "<node> <file>; <cause> [Op:<name>]", and may add more lines."""
    return error.message.partition("\n")[0].rpartition("; ")[2].partition(" [Op:")[0]


def _is_pointer(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_POINTER_FIELD)) in (b"", _POINTER_FIELD.encode())


def _sync_folder(folder: Path) -> None:
    """The new names must be on the disk before an older checkpoint is deleted. Not every file system can tell."""
    descriptor = os.open(folder, os.O_RDONLY)
    with suppress(OSError):
        os.fsync(descriptor)
    os.close(descriptor)


def saved_checkpoints(model: str | None) -> dict[int, Checkpoint]:
    """The complete checkpoints of `model` by epoch, in ascending order. Epoch 0 is untrained, and left out."""
    return {each.epoch: each for each in all_checkpoints(model) if each.epoch and not each.is_mid_epoch}


def saved_mid_epoch(model: str | None) -> list[Checkpoint]:
    """The complete checkpoints from the middle of an epoch, the newest last."""
    return [each for each in all_checkpoints(model) if each.is_mid_epoch and not each.is_failed_step]


def all_checkpoints(model: str | None) -> list[Checkpoint]:
    """Every complete checkpoint of `model`, the newest last. Epoch 0 and the saves of failed steps are among them.

    A bundle beside a `.pt` file of the same name is a conversion of that, and does not count.
    """
    if not model:
        return []
    endings = (path[len(model) :] for path in sorted(glob.glob(glob.escape(model) + ".*")))
    matches = (re.fullmatch(rf"((?:\.pretrain)?\.\d{{3,}}(?:{_MID_EPOCH})?)(\.index|\.pt)", each) for each in endings)
    found = {match[1]: Checkpoint(model + match[1], match[2]) for match in matches if match}.values()
    return sorted(found, key=lambda each: (each.epoch, not each.is_mid_epoch, len(each.prefix), each.prefix))


def stated_num_epochs(config: Config) -> int | None:
    """`num_epochs` without its default, which limits training but not which checkpoints count."""
    return config.settings.num_epochs if config.settings.is_set(Settings.num_epochs) else None


def newest_checkpoint(config: Config) -> Checkpoint | None:
    """The last checkpoint of the config's `model`, up to `num_epochs`."""
    saved, limit = saved_checkpoints(config.settings.model), stated_num_epochs(config)
    return next((saved[epoch] for epoch in reversed(saved) if not limit or epoch <= limit), None)


def start_epoch(config: Config) -> int | None:
    """The epoch that the config wants training to start with. None means wherever its checkpoints end."""
    if (given := config.settings.start_epoch) == "auto":
        return None
    if not re.fullmatch(r"-?\d+(\.0*)?", given):
        raise UserError(f"expected a whole number or 'auto', got {given!r}.", where="config key 'start_epoch'")
    return int(float(given))


def checkpoint_to_load(config: Config) -> Checkpoint | None:
    """The checkpoint that `load`, or else `load_epoch` (also spelt `epoch`), asks for."""
    if load := config.settings.load:
        return Checkpoint.named(load)
    key = "load_epoch" if config.settings.load_epoch > 0 or config.settings.task == "train" else "epoch"
    if (epoch := config.settings[key]) <= 0:
        return None
    saved = saved_checkpoints(config.settings.model)
    if epoch not in saved:
        hint = f"There are the epochs {list(saved)[-12:]}." if saved else "There is none at all."
        message = f"model = {config.settings.model!r} has no checkpoint of epoch {epoch}."
        raise UserError(message, hint, f"config key {key!r}")
    return saved[epoch]
