"""What an earlier attempt has left of the epochs that a run is about to train: checkpoints, scores and rates.

That happens with `start_epoch`, after damage, and when the checkpoints were deleted. None of it may be taken for this
run's, and none of it is destroyed.
"""

from __future__ import annotations

import filecmp
import itertools
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from returnn_tf.base import Config, UserError
from returnn_tf.base.log import log
from returnn_tf.base.outputs import write_text
from returnn_tf.engine.checkpoints.files import Checkpoint, all_checkpoints, newest_checkpoint
from returnn_tf.engine.checkpoints.resuming import Start
from returnn_tf.engine.optim.learning_rate_file import EpochData, History, RateSource

__all__ = ["Abandoned", "move_aside"]


class Abandoned:
    """Takes the earlier attempt out of `history` at once, in memory. The files change only with `set_aside`.

    `is_loaded` says whether the config reads a checkpoint.
    """

    def __init__(self, config: Config, start: Start, history: History, is_loaded: Callable[[Checkpoint], bool]) -> None:
        self._config, self._start, self._history = config, start, history
        self._own = all_checkpoints(config.settings.model)
        self._checkpoints = [each for each in self._own if self._is_later(each, is_loaded)]
        self._require_intent()
        self._old_text, self._forgotten = history.text(), self._forget()

    def require_unread(self, sources: Sequence[Checkpoint]) -> None:
        """Refuse to abandon any of the `sources` of this run's parameters. The command could never be repeated."""
        for source in sources:
            if any(map(source.shares_files_with, self._checkpoints)):
                message = (
                    f"the run starts from {source.prefix!r}, which training from epoch {self._start.epoch} abandons."
                )
                hint = "Give this run another `model`, or load a copy of that checkpoint."
                raise UserError(message, hint, "config key 'start_epoch'")

    def set_aside(self) -> None:
        """Move the checkpoints and a copy of the history out of the way."""
        if self._checkpoints:
            folder = move_aside(self._config, self._checkpoints)
            log.warning("moved an earlier attempt's checkpoints from epoch %d on to %s.", self._start.epoch, folder)
        if self._forgotten and self._history.path:
            write_text(copy := _free_name(self._history.path), self._old_text)
            first = self._forgotten[0]
            log.warning("dropping an earlier attempt's scores and rates from epoch %d on. They are in %s.", first, copy)
        if self._history.text() != self._old_text:
            self._history.save()

    def _is_later(self, checkpoint: Checkpoint, is_loaded: Callable[[Checkpoint], bool]) -> bool:
        start = self._start
        if not checkpoint.epoch:
            return start.epoch == 1 and not start.is_mid_epoch and not is_loaded(checkpoint)
        if start.is_mid_epoch and start.checkpoint and start.checkpoint.shares_files_with(checkpoint):
            return False
        if checkpoint.epoch == start.epoch and not start.was_chosen:
            # Older saves and failed steps of the epoch under way are this run's own.
            return checkpoint in start.damaged
        return checkpoint.epoch >= start.epoch

    def _require_intent(self) -> None:
        """A lower `num_epochs` than the run has reached is no request to give up the epochs after it."""
        intact = [each for each in self._checkpoints if each not in self._start.damaged and each.epoch]
        if not self._start.was_chosen and (later := [each for each in intact if not each.is_failed_step]):
            message = f"this run would train epoch {self._start.epoch}, but {later[-1].prefix!r} is further already."
            hint = f"Raise num_epochs to go on from there, or set start_epoch = {self._start.epoch} to abandon it."
            raise UserError(message, hint, "config key 'num_epochs'")

    def _forget(self) -> list[int]:
        """Returns the epochs whose dropped scores are worth a copy. Rates that the user has written stay."""
        history, first = self._history, self._start.epoch
        # A run that goes on within an epoch keeps that epoch's rate.
        trained = [epoch for epoch in sorted(history) if epoch >= first + self._start.is_mid_epoch]
        trained = [epoch for epoch in trained if history[epoch].scores]
        self._require_unshared(trained)
        # A run that was killed before it saved these epochs now merely repeats them.
        goes_on = self._start.checkpoint in self._own and not self._start.was_chosen
        entries = [history[epoch] for epoch in trained]
        repeats = goes_on and all(data.rate_source and not history.checkpoint_of(data) for data in entries)
        lost = []
        if not any(each.epoch and not each.is_failed_step for each in self._own):
            earlier = [epoch for epoch in sorted(history) if epoch < first and history[epoch].scores]
            self._forget_deleted_run(trained)
            lost = [epoch for epoch in earlier if epoch not in history]
        for epoch in trained:
            data = history.pop(epoch)
            if data.is_rate_by_hand:
                history[epoch] = EpochData(data.learning_rate)
        return [] if repeats else [*lost, *trained]

    def _forget_deleted_run(self, trained: Sequence[int]) -> None:
        history, first = self._history, self._start.epoch
        for epoch in [epoch for epoch in history if epoch < first and history[epoch].rate_source == RateSource.ASSUMED]:
            del history[epoch]
        if self._has_past_of_deleted_run():
            for epoch in [epoch for epoch in history if epoch < first]:
                del history[epoch]
        untrained = [epoch for epoch in history if epoch >= first and not history[epoch].scores]
        by_hand = sorted([*untrained, *(epoch for epoch in trained if history[epoch].is_rate_by_hand)])
        if any(history[epoch].rate_source is None for epoch in trained):
            # Other programs also store the rates that they plan, so none here is known to be the user's.
            for epoch in untrained:
                del history[epoch]
            for epoch in trained:
                history[epoch] = EpochData(history[epoch].learning_rate, history[epoch].scores)
        elif by_hand and any(history.checkpoint_of(history[each]) for each in trained):
            message = f"its run's checkpoints are gone, and it has rates set by hand, the first for epoch {by_hand[0]}."
            hint = (
                "Delete the file to take the config's rates, or leave only rates with `error={}` in it to take those."
            )
            raise UserError(message, hint, history.where)

    def _has_past_of_deleted_run(self) -> bool:
        """Whether the epochs before the first are of checkpoints that are gone, and not of the one that is loaded."""
        history, start = self._history, self._start
        saved = {epoch: data for epoch, data in history.items() if epoch < start.epoch and history.checkpoint_of(data)}
        if not saved or not start.checkpoint or any(map(self._other_model, saved.values())):
            return False
        # The loaded checkpoint may be one of them, moved or copied. Then it knows the same past.
        known = {epoch: EpochData(**data) for epoch, data in start.checkpoint.notes().get("history", ())}
        ours, theirs = saved[max(saved)], known.get(max(saved))
        is_same = theirs and theirs.meta == ours.meta and theirs.scores.items() <= ours.scores.items()
        return not is_same

    def _require_unshared(self, trained: Sequence[int]) -> None:
        """With the history of another model, this run would steer its rate and its clean-up by the wrong scores."""
        history, start = self._history, self._start
        if start.checkpoint and start.checkpoint in self._own and start.checkpoint.epoch == start.epoch - 1:
            other = start.epoch - 1 in history and self._other_model(history[start.epoch - 1])
            # The main file holds all parameters or their checksums, so a copy of the checkpoint has the same.
            if other and not filecmp.cmp(Checkpoint.at(other).main_file, start.checkpoint.main_file, shallow=False):
                hint = (
                    f"Give each model its own `learning_rate_file`. This one's may be in '{history.path}.abandoned-*'."
                )
                raise UserError(f"it has the scores of another model, {other!r}.", hint, history.where)
        for epoch in () if start.was_chosen else trained:
            if other := self._other_model(history[epoch]):
                message = f"it has the scores of another model, {other!r}, for epochs that this run would train."
                hint = f"Give this run its own `learning_rate_file`, or set start_epoch = {start.epoch} to drop them."
                raise UserError(message, hint, history.where)

    def _other_model(self, data: EpochData) -> str | None:
        """The checkpoint that an entry is of, if that exists and is none of this model's."""
        prefix = self._history.checkpoint_of(data)
        if not prefix or not os.path.exists(Checkpoint.at(prefix).main_file):
            return None
        return None if any(os.path.realpath(each.prefix) == os.path.realpath(prefix) for each in self._own) else prefix


def move_aside(config: Config, checkpoints: Sequence[Checkpoint]) -> Path:
    """Move `checkpoints` of the config's model, the newest last, to a new folder in which no task looks."""
    folder = _free_name(str(config.settings.model))
    for checkpoint in checkpoints:  # If we are killed before the last, the model's newest is still the same.
        checkpoint.move_to(folder)
    if newest := newest_checkpoint(config):
        newest.mark_as_newest()
    else:
        checkpoints[-1].unmark_as_newest()
    return folder


def _free_name(path: str) -> Path:
    names = (Path(f"{path}.abandoned-{number}") for number in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name))
