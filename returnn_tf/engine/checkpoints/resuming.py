"""Where training starts, and saving all that it needs to go on from there."""

from __future__ import annotations

import base64
import dataclasses
import re
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from returnn_tf.base import Config, UserError
from returnn_tf.base.errors import located
from returnn_tf.base.leftovers import remove
from returnn_tf.base.locks import folder_locked, history_locked
from returnn_tf.base.log import log
from returnn_tf.base.outputs import remove_stale_partials
from returnn_tf.base.stalls import waiting_for
from returnn_tf.datasets.batching.checksum import Change, EpochChecksum, Sums
from returnn_tf.engine.checkpoints.files import (
    Checkpoint,
    Damaged,
    all_checkpoints,
    checkpoint_to_load,
    saved_checkpoints,
    saved_mid_epoch,
    start_epoch,
    stated_num_epochs,
)
from returnn_tf.engine.epoch_runner import EpochRunner, Position
from returnn_tf.engine.model import ModelRuntime
from returnn_tf.engine.optim.divergence import ADVICE
from returnn_tf.engine.optim.learning_rate import LearningRateControl
from returnn_tf.engine.optim.learning_rate_file import EpochData
from returnn_tf.engine.optim.train_step import TrainStep

__all__ = ["Saver", "Start", "check_parameters", "files_taken", "starting_point"]


@dataclasses.dataclass(frozen=True)
class Start:
    """The first epoch to train, the checkpoint to take its parameters from, and the newer ones that are damaged.

    `was_chosen` says that the user has named the epoch, with `start_epoch`.
    """

    checkpoint: Checkpoint | None
    epoch: int
    damaged: tuple[Checkpoint, ...] = ()
    was_chosen: bool = False

    @property
    def is_mid_epoch(self) -> bool:
        return bool(self.checkpoint and self.checkpoint.is_mid_epoch and self.checkpoint.epoch == self.epoch)


@contextmanager
def files_taken(config: Config) -> Iterator[None]:
    """Keep other runs from the model's folder and the learning-rate file, and clear up after one that was killed."""
    with ExitStack() as locks:
        if prefix := config.settings.model:
            locks.enter_context(folder_locked(Path(prefix).parent))
            _remove_partial_checkpoints(Path(prefix))
        if history := config.settings.learning_rate_file:
            locks.enter_context(history_locked(Path(history)))
        yield


def _remove_partial_checkpoints(prefix: Path) -> None:
    """Under the folder's lock, nobody else can be writing one. Other jobs' outputs may have like names."""
    remove_stale_partials(prefix.parent)
    pattern = rf"\.{re.escape(prefix.name)}(\.pretrain)?\.\d{{3,}}(\.step\d+|\.nan\d*)?\.\w+\.partial"
    for path in prefix.parent.iterdir():
        if re.fullmatch(pattern, path.name):
            remove(path)


def starting_point(config: Config) -> Start:
    if (epoch := start_epoch(config)) is not None:
        checkpoint = checkpoint_to_load(config) or saved_checkpoints(config.settings.model).get(epoch - 1)
        if epoch < 1 or (epoch > 1 and not checkpoint):
            where = "config key 'start_epoch'"
            raise UserError(f"there is no checkpoint of epoch {epoch - 1} to go on from.", where=where)
        return Start(checkpoint or _imported(config), epoch, was_chosen=True)
    own, damaged = _newest_intact(config)
    if own and (config.settings.load or config.settings.load_epoch > 0):
        log.warning("going on from %s. To start from `load` or `load_epoch`, set start_epoch.", own.prefix)
    if not own and (imported := _imported(config)):
        return Start(imported, 1, damaged)
    if not (checkpoint := own or checkpoint_to_load(config)):
        return Start(None, 1, damaged)
    return Start(checkpoint, (checkpoint.epoch or 0) + (not checkpoint.is_mid_epoch), damaged)


def _newest_intact(config: Config) -> tuple[Checkpoint | None, tuple[Checkpoint, ...]]:
    prefix, limit = config.settings.model, stated_num_epochs(config)
    # Sorting is stable: an epoch's own checkpoint stays behind those from its middle.
    saved = sorted([*saved_mid_epoch(prefix), *saved_checkpoints(prefix).values()], key=lambda each: each.epoch or 0)
    saved = [each for each in saved if not limit or (each.epoch or 0) <= limit]
    damaged: list[Checkpoint] = []
    for checkpoint in reversed(saved):
        try:
            checkpoint.verify()
            return checkpoint, tuple(damaged)
        except Damaged as error:
            if checkpoint == saved[0] and checkpoint.epoch != 1:
                raise  # Starting anew would cost more than the user may want to pay.
            log.warning("passing over the %s: %s", error.where[-1], error.message.splitlines()[0])
            damaged.append(checkpoint)
    return None, tuple(damaged)


def _imported(config: Config) -> Checkpoint | None:
    with located("config key 'import_model_train_epoch1'"):
        return Checkpoint.named(path) if (path := config.settings.import_model_train_epoch1) else None


class Saver:
    """Writes checkpoints with notes on what they lack: the position in the epoch, and state kept between batches."""

    def __init__(
        self, model: ModelRuntime, control: LearningRateControl, start: Start, is_loaded: Callable[[Checkpoint], bool]
    ) -> None:
        self.prefix = model.config.settings.model
        self._seconds = model.config.settings.save_interval_seconds if self.prefix else 0.0
        self.checksum = EpochChecksum() if self.prefix else None
        self._is_loaded = is_loaded
        self._position = Position()
        self._sums: Sums | None = None
        self._model, self._strategy, self._control, self._start = model, model.strategy, control, start
        self._saved_steps, self._saved_at = model.steps_done, time.monotonic()

    def note_rollback(self) -> None:
        """The model has gone back to an earlier checkpoint, and its step with it."""
        self._saved_steps = self._model.steps_done

    @property
    def is_due(self) -> bool:
        return 0 < self._seconds <= time.monotonic() - self._saved_at

    def save_epoch(self, epoch: int, train_step: TrainStep, train_runner: EpochRunner) -> None:
        if self.prefix:
            is_pretraining, ending = self._model.stage.is_pretraining, self._model.checkpoint_ending
            checkpoint = Checkpoint.of_epoch(self.prefix, epoch, pretraining=is_pretraining, ending=ending)
            if epoch:
                self._control.history.note_checkpoint(epoch, checkpoint.prefix)
            if epoch or not self._is_loaded(checkpoint):  # A run may start from the initial model of an earlier one.
                lengths = {key: dataclasses.asdict(each) for key, each in train_runner.stats.lengths.items()}
                self._save(checkpoint, train_step, lengths=lengths)

    def save_progress(self, epoch: int, train_step: TrainStep, train_runner: EpochRunner) -> None:
        """Save in the middle of `epoch`, unless there has been no step since the last save."""
        if self.prefix and self.checksum and self._model.steps_done != self._saved_steps:
            train_step.align()
            check_parameters(self._model, epoch)
            positions = self._strategy.exchange(dataclasses.asdict(train_runner.position))
            sums = self._strategy.exchange(
                self.checksum.after(train_runner.position.steps * len(self._strategy.devices))
            )
            checkpoint = Checkpoint.within_epoch(
                self.prefix, epoch, self._model.steps_done, self._model.checkpoint_ending
            )
            self._save(checkpoint, train_step, positions=positions, checksums=sums, layout=train_runner.layout)

    def _save(self, checkpoint: Checkpoint, train_step: TrainStep, **notes: Any) -> None:
        model = self._model
        carried = (store.carried(per_epoch=checkpoint.is_mid_epoch) for store in model.stores)
        own = [{name: _packed(variable.numpy()) for name, variable in each.items()} for each in carried]
        notes["carried"] = [states for worker in self._strategy.exchange(own) for states in worker]
        notes["labels"] = model.labels.record(model.extern_data)
        # The scores may steer the learning rate while their file is unset or lost. They also tell whose a file is.
        history = self._control.history
        notes["history"] = [[epoch, dataclasses.asdict(data)] for epoch, data in history.items() if data.scores]
        if self._strategy.is_chief:
            with waiting_for(f"the disk to take {checkpoint.prefix}"):
                epoch = None if model.config.settings.has_net_dict_rules else checkpoint.epoch
                optimizer = train_step.updater.to_save(is_mid_epoch=checkpoint.is_mid_epoch)
                checkpoint.save(model.to_save(), model.steps_done, optimizer, notes, epoch=epoch)
                if not checkpoint.is_mid_epoch:
                    checkpoint.mark_as_newest()
                for older in saved_mid_epoch(self.prefix):
                    if older != checkpoint and not self._is_loaded(older):
                        older.delete()
            log.debug("saved %s", checkpoint.prefix)
        self._saved_steps, self._saved_at = model.steps_done, time.monotonic()

    def restore(self, train_step: TrainStep, train_runner: EpochRunner) -> None:
        """Bring back all but the parameters, which the model loads itself."""
        start, checkpoint, model, strategy = self._start, self._start.checkpoint, self._model, self._strategy
        if not checkpoint or not model.resumes:
            return
        notes = checkpoint.notes()
        if self._control.reads_scores and (not self._control.history.path or self._has_lost_history()):
            past = (entry for entry in notes.get("history", ()) if entry[0] < start.epoch)
            self._control.history.update({epoch: EpochData(**data) for epoch, data in past})
        if model.is_new_network:
            return
        train_step.restore(checkpoint)
        if len(carried := notes.get("carried", ())) == strategy.num_workers * len(strategy.devices):
            for device, store in enumerate(model.stores):
                for name, variable in store.carried(per_epoch=True).items():
                    if packed := carried[strategy.replica(device)].get(name):
                        variable.assign(_unpacked(*packed))
        if start.is_mid_epoch:
            self._restore_position(notes, train_step, train_runner)

    def _has_lost_history(self) -> bool:
        """Whether the run simply goes on from its own checkpoint, and its learning-rate file is gone."""
        is_own = self._start.checkpoint in all_checkpoints(self.prefix)
        return is_own and not self._start.was_chosen and not Path(self._control.history.path or "").exists()

    def _restore_position(self, notes: dict[str, Any], train_step: TrainStep, train_runner: EpochRunner) -> None:
        if "positions" not in notes:
            self._begin_again("the position in the epoch was lost with the optimizer's file")
        elif notes["layout"] != train_runner.layout:
            self._begin_again("the batch options or the devices have changed")
        elif train_step.step.dumps and notes["positions"][0]["steps"]:
            self._begin_again("an 'hdf_dump' layer has to see all batches")
        else:
            self._position = Position(**notes["positions"][self._strategy.rank])
            self._sums = Sums(*notes["checksums"][self._strategy.rank]) if "checksums" in notes else None
            self._go_to_position(train_runner)
            log.info("going on with epoch %d after its step %d.", self._start.epoch, self._position.steps)

    def recover_from(self, change: Change, train_runner: EpochRunner) -> None:
        """Prepare the next attempt at the resumed epoch, whose first batches were not what they had been."""
        if change == Change.UNSURE:
            log.info("the same sequences have other values now. Reading them again, to see if that is random.")
            self._go_to_position(train_runner)
        else:
            self._begin_again("the training data or its order has changed")

    def _go_to_position(self, train_runner: EpochRunner) -> None:
        train_runner.begin_at(self._position)
        if self.checksum:
            self.checksum.expect(self._position.steps * len(self._strategy.devices), self._sums)

    def _begin_again(self, cause: str) -> None:
        log.warning("%s, so epoch %d takes its data from the beginning.", cause, self._start.epoch)


def _packed(array: np.ndarray) -> tuple[tuple[int, ...], str]:
    return array.shape, base64.b64encode(array.astype("<f4").tobytes()).decode()


def _unpacked(shape: list[int], text: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text), "<f4").reshape(shape)


def check_parameters(model: ModelRuntime, epoch: int) -> None:
    """No loss shows what the last update did, and a broken checkpoint would be resumed from."""
    for name, param in model.store.variables.items():
        values = np.asarray(tf.convert_to_tensor(param))  # On a CPU, that copies nothing.
        if not np.isfinite(values).all() and (param.trainable or np.isnan(values).any()):
            raise UserError(f"the parameter {name!r} holds NaN or inf, so epoch {epoch} is not saved.", ADVICE)
