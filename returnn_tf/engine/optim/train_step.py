"""The training step of one network, on all devices of this worker."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import tensorflow as tf

from returnn_tf.base import UserError
from returnn_tf.base.log import log
from returnn_tf.engine.checkpoints.files import Checkpoint
from returnn_tf.engine.model import ModelRuntime, Step
from returnn_tf.engine.optim.backends import updater_for
from returnn_tf.engine.optim.divergence import Guard
from returnn_tf.engine.optim.optimizers import Gradient
from returnn_tf.engine.optim.schedules import Moment, RateSchedule
from returnn_tf.engine.reporting.scores import Scores
from returnn_tf.engine.reporting.tensorboard import TensorBoard
from returnn_tf.engine.xla.buckets import compiled
from returnn_tf.engine.xla.clusters import exclude_varying_ops, inner_graphs_excluded
from returnn_tf.network import Graph, Mode, Network
from returnn_tf.tensor import RunContext, Target

__all__ = ["TrainStep"]


class TrainStep:
    """Call `begin_step`, run `step`, and call `finish_step`. Each device has its own updater and parameters."""

    def __init__(self, model: ModelRuntime, tensorboard: TensorBoard) -> None:
        self._model, self._strategy, self._tensorboard = model, model.strategy, tensorboard
        self._guards_losses = model.config.settings.stop_on_nonfinite_train_score
        self._guards_gradients = model.config.settings.debug_add_check_numerics_ops
        self._strategy.begin_network(model.stage.settings)
        self._updaters = []
        for device in self._strategy.devices:
            with tf.device(device):
                self._updaters.append(updater_for(model.config, model.module))
        self.updater = self._updaters[0]
        self.guard = Guard()
        self._minimized: list[str] = []
        self._schedule, self._epoch_rate = RateSchedule(model.config), 0.0
        if (
            model.config.settings.backend == "tensorflow"
        ):  # Its weight decay also reaches those that the step leaves out.
            model.compile(model.graph_of_parameters())
        self.trace()

    def trace(self) -> Step:
        """Make `step` anew, for the model's code as it is now. The optimizer keeps its state."""
        model = self._model
        with ExitStack() as aside:
            for updater in self._updaters:
                aside.enter_context(updater.slots.drawing_aside())
            graph = model.resolve(Mode(losses=True), train=True)
            if model.config.settings.jit_compile:
                self.step = self._trace_for_xla(graph)
            elif model.config.settings.maximize_grad_norm:  # Our own ops have no second derivatives.
                self.step = model.compile(graph, self._minimize, train=True, target=Target(ops="stock"))
            else:
                self.step = model.prepare(graph, self._minimize, train=True)
        return self.step

    def _trace_for_xla(self, graph: Graph) -> Step:
        model, settings = self._model, self._model.config.settings
        if self._strategy.num_workers * len(self._strategy.devices) > 1:
            raise UserError("it is implemented for one device only.", where="config key 'jit_compile'")
        if settings.jit_max_buckets < 1:
            raise UserError(
                f"expected 1 or more, got {settings.jit_max_buckets}.", where="config key 'jit_max_buckets'"
            )
        reads_padding = False

        def minimize(run: RunContext, network: Network) -> dict[str, Any]:
            nonlocal reads_padding
            fetched = self._minimize(run, network)
            exclude_varying_ops(tf.compat.v1.get_default_graph())
            reads_padding = run.padding.is_read
            return fetched

        with inner_graphs_excluded():
            target = Target(ops="stock" if settings.maximize_grad_norm else "xla")
            step = model.compile(graph, minimize, train=True, target=target)
        return compiled(model, step, reads_padding=reads_padding)

    def _minimize(self, run: RunContext, network: Network) -> dict[str, Any]:
        strategy, device = self._strategy, self._strategy.device(run)
        self._former_names = network.former_names
        updater = self._updaters[device]
        params = updater.trained(self._model.stores[device])
        gradients = updater.gradients(run, params, strategy.objective)
        self._minimized = [name for name, loss in run.losses.items() if loss.score is not None and loss.scale]
        watched = dict(self._watched(run, gradients))
        with tf.control_dependencies([self.guard.check(watched, device)] if watched else []):
            run.updates[:] = [(variable, tf.identity(value)) for variable, value in run.updates]
            gradients = strategy.combine(run, gradients)
            updater.apply(run, params, gradients, network.owners, only_if=strategy.may_update(run))
        return self._tensorboard.norms(gradients)

    def _watched(self, run: RunContext, gradients: dict[str, Gradient]) -> Iterator[tuple[str, tf.Tensor]]:
        """What must be finite."""
        for name, loss in run.losses.items():
            if self._guards_losses and loss.score is not None:
                yield f"the loss of layer {name!r}", loss.score
        # With a loss scale, an overflow is no fault. The parameters nearest to the loss come first.
        for name in reversed(gradients) if self._guards_gradients and not self.updater.loss_scale else ():
            yield f"the gradient of {name!r}", tf.linalg.global_norm([gradients[name]])

    def require_learning(self, scores: Scores, epoch: int) -> None:
        """Refuse an epoch in which no sequence has counted in any loss that is minimised."""
        if self._minimized and not any(map(scores.has_scored, self._minimized)):
            cause = "; ".join(scores.counters()) or "the losses had no frame to score"
            hint = "Each sequence needs enough frames for its labels, after all pooling, and RASR must not skip it."
            raise UserError(
                f"epoch {epoch} learnt from no sequence, so it is not saved ({cause}).", hint, "dataset 'train'"
            )

    def restore(self, checkpoint: Checkpoint) -> None:
        self.updater.restore(checkpoint, self._former_names)
        for other in self._updaters[1:]:
            for name, variable in other.state.items():
                variable.assign(self.updater.state[name])

    def set_learning_rate(self, rate: float) -> None:
        """Give the rate of the epoch."""
        self._epoch_rate = rate
        self._use_rate(rate)

    def rate_at(self, moment: Moment) -> float:
        """The epoch's rate, after a `dynamic_learning_rate` that takes plain numbers."""
        return self._schedule(moment, self._epoch_rate)

    def begin_step(self, moment: Moment, *, is_first_of_epoch: bool) -> None:
        if self._schedule:
            self._use_rate(self.rate_at(moment))
        for updater in self._updaters:
            updater.begin_step(moment, is_first_of_epoch=is_first_of_epoch)

    def _use_rate(self, rate: float) -> None:
        for updater in self._updaters:
            updater.set_learning_rate(rate * self._strategy.rate_factor)

    def finish_step(self) -> None:
        self._model.steps_done += 1
        for updater in self._updaters:
            updater.finish_step(self._model.steps_done)

    def average(self) -> None:
        self._strategy.average([store.variables for store in self._model.stores])

    def align(self) -> None:
        self._strategy.align([store.variables for store in self._model.stores], [each.state for each in self._updaters])

    def report_loss_scale(self) -> None:
        if scale := self.updater.loss_scale:
            message = "the loss scale is %g; %d steps so far were skipped because a gradient overflowed."
            log.info(message, scale.value.numpy(), scale.skipped_steps.numpy())
