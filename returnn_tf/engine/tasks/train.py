"""`task = "train"`: the loop over epochs."""

from __future__ import annotations

import dataclasses
import functools
import math
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

import tensorflow as tf

import returnn_tf.frontend as rf
from returnn_tf.base import Config, UserError
from returnn_tf.base.blame import user_code
from returnn_tf.base.log import RESULT, log
from returnn_tf.base.stopping import RunAgain, StopSignals
from returnn_tf.datasets.batching.checksum import Change, DataChanged
from returnn_tf.datasets.batching.feed import Batch
from returnn_tf.engine.checkpoints.cleanup import Cleanup
from returnn_tf.engine.checkpoints.files import Checkpoint, all_checkpoints, saved_checkpoints
from returnn_tf.engine.checkpoints.loading import LoadedCheckpoints
from returnn_tf.engine.checkpoints.restarts import Abandoned, move_aside
from returnn_tf.engine.checkpoints.resuming import Saver, check_parameters, files_taken, starting_point
from returnn_tf.engine.data import eval_sources, train_source
from returnn_tf.engine.epoch_runner import EpochRunner
from returnn_tf.engine.model import ModelRuntime
from returnn_tf.engine.optim.best_model import LastBestModel
from returnn_tf.engine.optim.divergence import ADVICE, FailedStep
from returnn_tf.engine.optim.learning_rate import LearningRateControl
from returnn_tf.engine.optim.schedules import Moment
from returnn_tf.engine.optim.train_step import TrainStep
from returnn_tf.engine.reporting.scores import format_scores
from returnn_tf.engine.reporting.tensorboard import TensorBoard
from returnn_tf.engine.strategy import ONE_DEVICE, Strategy
from returnn_tf.engine.tasks.evaluate import eval_runners, evaluate, scores_of_dataset
from returnn_tf.network import Mode

__all__ = ["Training"]


class _PassCalledOff(Exception):
    """All workers have learnt that one of them has other data than before the run was stopped."""

    def __init__(self, change: Change) -> None:
        super().__init__(change)
        self.change = change


class Training:
    """Trains from the newest checkpoint, or from the start, up to `num_epochs`.

    With `handles_signals`, it answers the `STOP_SIGNALS` by saving its state and raising `RunAgain`.
    """

    def __init__(self, config: Config, strategy: Strategy = ONE_DEVICE, *, handles_signals: bool = True) -> None:
        self._strategy = strategy
        self._save_interval = max(config.settings.save_interval, 1)
        self._save_initial = config.settings.save_epoch1_initial_model
        self._cleanup = Cleanup.from_config(config)
        with ExitStack() as held:
            self._signals = held.enter_context(StopSignals()) if handles_signals else StopSignals()
            if strategy.is_chief:
                held.enter_context(files_taken(config))
            self._prepare(config)
            self._held = held.pop_all()

    def _prepare(self, config: Config) -> None:
        strategy = self._strategy
        self._control = LearningRateControl(config)
        self._control.history.is_read_only = not strategy.is_chief
        self._tensorboard = TensorBoard(config if strategy.is_chief else Config())
        self._start = start = starting_point(config)
        self._epochs = range(start.epoch, (config.settings.num_epochs or sys.maxsize - 1) + 1)
        self._loaded = LoadedCheckpoints(config)
        self._abandoned = (
            Abandoned(config, start, self._control.history, self._loaded.includes) if self._epochs else None
        )
        self._control.report_overruled(self._epochs.start)
        self._model = ModelRuntime(config, start.checkpoint, start.epoch, strategy)
        hint = "All workers need the same config, and must see the same model folder."
        strategy.require_same([start.epoch, self._model.steps_done], "the first [epoch, step]", hint)
        self._saver = Saver(self._model, self._control, start, self._loaded.includes)
        self._open_data()
        self._build(start.epoch)
        if self._abandoned:
            self._abandoned.require_unread([*filter(None, [start.checkpoint]), *self._model.preloaded])
        self._saver.restore(self._train_step, self._train_runner)

    def _open_data(self) -> None:
        config = self._model.config
        self._train_source = dataclasses.replace(train_source(config, self._strategy), checksum=self._saver.checksum)
        self._eval_sources = eval_sources(config, self._strategy)
        self._model.labels.train_on(self._train_source.dataset)
        self._model.sample_rates.train_on(self._train_source.dataset, resumes=self._model.resumes)

    def _build(self, epoch: int) -> None:
        """Make all that depends on the network."""
        model = self._model
        self._loaded.add_stage(model.stage)
        self._train_step = TrainStep(model, self._tensorboard)
        self._train_runner = EpochRunner(model, self._train_step.step, self._train_source)
        self._eval_runners = eval_runners(model, self._eval_sources)
        for one in self._eval_runners:  # or a mistake would show only after a whole epoch
            one.check_data(epoch)
        self._traced_epochs = dict.fromkeys([self._train_runner, *self._eval_runners], model.networks.epoch)
        LastBestModel.from_config(model.config)  # It must be valid.
        size = sum(math.prod(param.shape) for param in model.store.trainable.values())
        log.info("training %s parameters with %s", f"{size:,}", self._train_step.updater.optimizer)

    def run(self) -> None:
        with self._held:
            if not self._saver.prefix:
                log.warning("the config has no `model`, so no checkpoint will be saved.")
            self._set_aside_abandoned()
            last_done, checkpoint = self._epochs.start - 1, self._start.checkpoint
            if not (checkpoint and checkpoint.is_mid_epoch):
                if last_done:
                    self._complete_history(last_done)
                elif self._save_initial:
                    self._saver.save_epoch(0, self._train_step, self._train_runner)
            if not self._epochs:
                log.log(RESULT, "nothing to train: epoch %d is done. Raise num_epochs to go on.", last_done)
            for epoch in self._epochs:
                self._enter_stage(epoch)
                self._run_epoch(epoch)

    def scores_of(self, epoch: int) -> Mapping[str, float]:
        """Those of an epoch that has run, by their names in the learning-rate file."""
        return self._control.history[epoch].scores

    def _set_aside_abandoned(self) -> None:
        """Only now that the config has proved usable, and all workers have read what they need."""
        self._strategy.exchange(None)
        if self._abandoned and self._strategy.is_chief:
            self._abandoned.set_aside()

    def _enter_stage(self, epoch: int) -> None:
        model, before = self._model, self._model.stage
        if model.advance(epoch):
            log.info("epoch %d has another network, so the optimizer starts afresh.", epoch)
            if not model.stage.has_settings_of(before):
                for source in (self._train_source, *self._eval_sources):
                    source.dataset.finish_epoch(free_resources=True)
                self._open_data()
            self._build(epoch)
        if (rate := model.stages.learning_rate(epoch)) is not None:
            self._control.set_rate(epoch, rate)
        if not (epoch == self._start.epoch and self._start.is_mid_epoch):
            self._use_last_best_model(epoch)

    def _use_last_best_model(self, epoch: int) -> None:
        model = self._model
        if not model.config.settings.has_net_dict_rules or not (rule := LastBestModel.from_config(model.config)):
            return
        best = self._strategy.exchange(rule.better_epoch(self._control, epoch, model.stages.num_pretrain_epochs))[0]
        if best is None:
            return
        checkpoint = saved_checkpoints(self._saver.prefix).get(best)
        if not checkpoint or not checkpoint.fits(model.store.variables):
            cause = "is of another network" if checkpoint else "does not exist"
            log.warning("use_last_best_model: epoch %d has the best score, but its checkpoint %s.", best, cause)
            return
        log.log(RESULT, "epoch %d starts from epoch %d, whose score is better, with a fresh optimizer.", epoch, best)
        model.go_back_to(checkpoint)
        self._saver.note_rollback()
        self._build(epoch)

    @contextmanager
    def _pass(self, epoch: int, runner: EpochRunner) -> Iterator[None]:
        """Around a pass over a dataset: call the config's hooks, and renew a trace that no longer holds."""
        model, is_training = self._model, runner is self._train_runner
        settings, networks = model.config.settings, model.networks
        networks.epoch = epoch
        has_hooks = settings.backend == "torch" and (settings.epoch_start or settings.epoch_end)
        if has_hooks:
            self._call_hook("epoch_start", epoch, runner.source.name)
        is_of_other_epoch = networks.reads_epoch and self._traced_epochs.get(runner) != epoch
        if has_hooks or is_of_other_epoch or (is_training and self._train_step.updater.is_outdated):
            runner.use_step(
                self._train_step.trace() if is_training else model.prepare(model.resolve(Mode(losses=True)))
            )
            self._traced_epochs[runner] = epoch
        yield
        if has_hooks:
            self._call_hook("epoch_end", epoch, runner.source.name)

    def _call_hook(self, key: str, epoch: int, dataset_name: str) -> None:
        model = self._model
        if hook := model.config.settings[key]:
            model.show_parameters()
            with rf.use_config(model.config), user_code(f"config key {key!r}"):
                hook(epoch=epoch, step=model.steps_done, model=model.module, dataset_name=dataset_name)
            model.take_parameters_back()

    def _run_epoch(self, epoch: int) -> None:
        model, is_saved = self._model, epoch % self._save_interval == 0 or epoch == self._epochs[-1]
        self._train(epoch)
        # A run that is killed after saving lacks only the evaluation, which the next one makes up for.
        saves_late = self._eval_runners and (model.changes_outside_training or model.store.carried(per_epoch=False))
        if saves_late:
            self._saver.save_progress(epoch, self._train_step, self._train_runner)
        elif is_saved:
            self._saver.save_epoch(epoch, self._train_step, self._train_runner)
        scores = self._evaluate(self._eval_runners, epoch)
        self._refuse_divergence(epoch, scores, is_new=True)
        self._control.record(epoch, scores)
        self._tensorboard.write(model.steps_done, self._control.history[epoch].scores)
        self._tensorboard.flush()
        if saves_late:
            self._train_step.align()
            if is_saved:
                self._saver.save_epoch(epoch, self._train_step, self._train_runner)
                self._control.history.save()
        self._control.check_measure(epoch)
        if self._cleanup and self._strategy.is_chief:
            saved = {past: each for past, each in saved_checkpoints(self._saver.prefix).items() if past <= epoch}
            self._cleanup(saved, self._control.history, functools.partial(self._is_still_needed, epoch))

    def _is_still_needed(self, epoch: int, checkpoint: Checkpoint) -> bool:
        self._loaded.add_stages_after(epoch)
        return self._loaded.includes(checkpoint)

    def _complete_history(self, epoch: int) -> None:
        history = self._control.history
        scores = history[epoch].scores if epoch in history else {}
        if not scores and self._control.reads_scores:
            log.warning("no learning_rate_file has scores of epoch %d, so the control of the rate starts anew.", epoch)
        if not (history.path or scores):
            return
        unscored = [source.name for source in self._eval_sources if not scores_of_dataset(source.name, scores)]
        unscored = self._strategy.exchange(unscored)[0]
        if unscored and self._model.is_new_network:
            with self._model.config.temporarily():
                model = ModelRuntime(self._model.config, self._model.checkpoint, strategy=self._strategy)
                runners = eval_runners(model, [source for source in self._eval_sources if source.name in unscored])
                scores = self._evaluate(runners, epoch)
        else:
            scores = self._evaluate([one for one in self._eval_runners if one.source.name in unscored], epoch)
        self._refuse_divergence(epoch, scores, is_new=len(unscored) == len(self._eval_sources))
        self._control.record(epoch, scores)

    def _refuse_divergence(self, epoch: int, scores: Mapping[str, float], *, is_new: bool) -> None:
        """No training loss shows what an epoch's last update did. `is_new`: no earlier score speaks for the model."""
        config, history = self._model.config, self._control.history
        broken = [name for name, score in scores.items() if math.isnan(score)]
        if not broken or not config.settings.stop_on_nonfinite_train_score:
            return
        message, steps = f"{broken[0]} is nan after epoch {epoch}.", self._model.steps_done
        saved = [each for each in all_checkpoints(self._saver.prefix) if each.epoch == epoch and each.step() == steps]
        if saved and is_new and self._strategy.is_chief:
            message += f" So that no task takes it for good, its checkpoint is now in {move_aside(config, saved)}."
            if epoch in history:
                history[epoch].meta.pop("checkpoint", None)
                history.save()
        raise UserError(message, ADVICE)

    def _train(self, epoch: int) -> None:
        rate, runner = self._agree_on_rate(epoch), self._train_runner
        self._train_step.set_learning_rate(rate)
        try:
            with self._stopping_on_failure(epoch), self._pass(epoch, runner):
                self._run_train_epoch(epoch)
        except UserError as error:
            self._explain_divergence(error, epoch)
            raise
        if not runner.stats.num_batches:
            raise UserError(f"epoch {epoch} has no batch: {runner.stats}.", where="dataset 'train'")
        self._train_step.require_learning(runner.scores, epoch)
        scores, position = runner.scores.named("train_") | self._train_step.updater.epoch_scores(), runner.position
        first_step = self._model.steps_done - position.steps
        first_rate = self._train_step.rate_at(Moment(first_step, epoch, 0.0, 0.0))
        message = "epoch %d: %s (learning rate %.3g, %.1f s)"
        log.log(RESULT, message, epoch, format_scores(scores), first_rate, position.seconds)
        self._train_step.report_loss_scale()
        self._train_step.align()
        check_parameters(self._model, epoch)
        data = self._control.history[epoch]
        data.scores.clear()  # of an earlier attempt at this epoch
        data.meta |= {
            "global_train_step": first_step,
            "epoch_num_train_steps": position.steps,
            "epoch_train_time_secs": round(position.seconds),
            "effective_learning_rate": first_rate,
        }
        if not self._model.config.settings.has_net_dict_rules:
            data.meta |= {"base_learning_rate": rate, "global_train_step_end": self._model.steps_done}
        self._control.record(epoch, scores)

    def _agree_on_rate(self, epoch: int) -> float:
        rate = self._control.begin_training(epoch)
        if epoch == self._epochs.start:
            hint = "All workers need the same config, and must see the same learning_rate_file."
            self._strategy.require_same(rate, "the learning rate", hint)
        return self._strategy.exchange(rate)[0]  # Only the chief sees later edits of the file.

    def _run_train_epoch(self, epoch: int) -> None:
        goes_on = functools.partial(self._goes_on, epoch)
        while True:
            try:
                try:
                    return self._train_runner.run(epoch, f"epoch {epoch} train", self._finish_step, goes_on)
                except DataChanged as error:
                    goes_on(
                        False, error.change
                    )  # The other workers are waiting for this exchange before the first step.
            except _PassCalledOff as error:
                self._saver.recover_from(error.change, self._train_runner)

    def _goes_on(self, epoch: int, has_batch: bool, change: Change = Change.NONE) -> bool:
        """Before each step, the workers settle what any one of them has come to want."""
        dues = self._saver.is_due, self._strategy.average_is_due(self._model.steps_done)
        steps_in_epoch, *shares = self._train_runner.progress
        has_batch, signal, change, saves, averages, *agreed = self._strategy.all_reduce_max(
            has_batch, self._signals.received, change, *dues, *(-1 if share is None else share for share in shares)
        )
        if change:
            raise _PassCalledOff(Change(change))
        if has_batch and signal:
            self._stop(epoch, signal)
        if has_batch and averages:
            self._train_step.average()
        if has_batch and saves:
            self._saver.save_progress(epoch, self._train_step, self._train_runner)
        if has_batch:
            moment = Moment(self._model.steps_done, epoch, *(None if share < 0 else share for share in agreed))
            self._train_step.begin_step(moment, is_first_of_epoch=not steps_in_epoch)
        return has_batch

    def _finish_step(self, batch: Batch, fetched: Any) -> None:
        self._train_step.finish_step()
        if self._tensorboard:
            (scores := self._train_runner.new_scores()).add(self._train_runner.latest_sums)
            self._tensorboard.write(self._model.steps_done, scores.named("batch/") | fetched)

    def _evaluate(self, runners: list[EpochRunner], epoch: int) -> dict[str, float]:
        def goes_on(has_batch: bool) -> bool:
            has_batch, signal = self._strategy.all_reduce_max(has_batch, self._signals.received)
            if has_batch and signal:
                self._stop(epoch, signal)
            return has_batch

        with self._stopping_on_failure(epoch):
            return evaluate(runners, epoch, goes_on, functools.partial(self._pass, epoch))

    @contextmanager
    def _stopping_on_failure(self, epoch: int) -> Iterator[None]:
        """A signal to stop may also have ended a process that the step needs. The steps before it are still good."""
        try:
            yield
        except (UserError, tf.errors.OpError) as error:
            if not (signal := self._signals.received):
                raise
            log.warning("a step failed after %s: %s", signal, error.message)
            if self._strategy.num_workers == 1:
                self._stop(epoch, signal)
            # A save needs all workers, and the others may be waiting within the step.
            raise RunAgain(f"stopped by {signal} in epoch {epoch}. A new run goes on from the last save.") from error

    def _stop(self, epoch: int, signal: str) -> NoReturn:
        self._saver.save_progress(epoch, self._train_step, self._train_runner)
        self._tensorboard.flush()
        if not self._saver.prefix:
            advice = "The config has no `model`, so nothing is saved."
        elif self._model.config.settings.start_epoch != "auto":
            advice = "Run it again without start_epoch to go on."
        else:
            advice = "Run the same command again to go on."
        raise RunAgain(f"stopped by {signal} in epoch {epoch}, after step {self._model.steps_done}. {advice}")

    def _explain_divergence(self, error: UserError, epoch: int) -> None:
        """If `error` is the guard's, put it into words, and save the step."""
        if not (finding := self._train_step.guard.finding(error.__cause__)):
            return
        device, what = finding
        error.message, error.hint = f"{what} in step {self._model.steps_done + 1}.", ADVICE
        del error.where[1:]  # the guard's op
        if prefix := self._saver.prefix:
            saved = FailedStep.save(prefix, self._model, epoch, device, self._train_runner.latest_batches[device])
            error.hint += f"\nThe step is saved as {saved.prefix}: `returnn-tf replay CONFIG` names the layer."
