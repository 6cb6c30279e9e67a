"""Whether the model can be trained."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

import tensorflow as tf

from returnn_tf.base.errors import located
from returnn_tf.check.probe import Probe
from returnn_tf.check.report import Outcome, Status
from returnn_tf.engine.model import ModelRuntime, trace
from returnn_tf.engine.networks import Networks
from returnn_tf.engine.optim.backends import updater_for
from returnn_tf.engine.stages import Stage, Stages
from returnn_tf.export.samples import Sample, padded
from returnn_tf.network import Mode, Network, ShapeStore
from returnn_tf.tensor import RunContext

__all__ = ["TrainingStep", "check_stages"]

_GUARD = "Look there, and just after it, for a log, root or division that can meet 0, and for data that is not finite."


def check_stages(model: ModelRuntime, last_epoch: int) -> Outcome:
    """Build each different network that training would go through."""
    config, stages, count = model.config, Stages(model.config), 0
    last, previous = _layers_alone(model.stage), None
    with config.temporarily():
        for epoch in range(1, last_epoch + 1):
            stage = _layers_alone(stages[epoch])
            if previous and stage.has_network_of(previous):
                continue
            previous, count = stage, count + 1
            if not stage.has_network_of(last):
                with located(f"the network of epoch {epoch}"):
                    graph = Networks(config, epoch, 0, stages).resolve(Mode(losses=True), train=True)
                    trace(config, graph, ShapeStore(), lambda run, network: (), train=True)
    if count == 1:
        return Outcome(Status.SKIPPED, "all epochs have one network")
    return Outcome(Status.OK, f"all {count} networks build")


def _layers_alone(stage: Stage) -> Stage:
    """Some configs note the epoch or its learning rate in each dict, which builds no differently for that."""
    return Stage({name: layer for name, layer in stage.layers.items() if not str(name).startswith("#")})


class TrainingStep:
    """The real step, with the real optimizer. Running it changes the model."""

    def __init__(self, model: ModelRuntime) -> None:
        self._model, self._updater = model, updater_for(model.config, model.module)
        self.graph = model.resolve(Mode(losses=True), train=True)
        self.step = model.compile(self.graph, self._minimize, train=True)

    def _minimize(self, run: RunContext, network: Network) -> dict[str, tf.Tensor]:
        params = self._model.store.trainable
        self._owners = {name: node for name, node in network.owners.items() if name in params}
        gradients = self._updater.minimize(run, params, network.owners)
        return {name: tf.linalg.global_norm([gradient]) for name, gradient in gradients.items()}

    def outcomes(self, samples: list[Sample], new_model: Callable[[], ModelRuntime]) -> dict[str, Outcome]:
        batch = padded(samples, self.step.templates)
        sums, fetched = self._model.run(self.step, batch)
        losses = {name: float(total) for (kind, name), total in sums.items() if kind == "score"}
        if broken := [name for name, loss in losses.items() if not math.isfinite(loss)]:
            node = Probe(new_model(), Mode(losses=True), train=True).deepened().first_non_finite(batch)
            detail = f"the loss of {broken[0]!r} is {losses[broken[0]]}"
            cause = f", and the first value that is not finite is in {node.where}" if node else ""
            return {"training step": Outcome(Status.FINDING, detail + cause, node.path if node else broken[0], _GUARD)}
        norms = {name: float(norm) for name, norm in fetched.items()}
        finite = Outcome(Status.OK, f"the loss of {', '.join(map(repr, losses))} is finite")
        return {"training step": finite, "gradients": self._gradients(norms)}

    def _gradients(self, norms: Mapping[str, float]) -> Outcome:
        if broken := [name for name in self._owners if not math.isfinite(norms.get(name, 0))]:
            detail = f"{len(broken)} are not finite; nearest to the loss is that of {broken[-1]!r}"
            return Outcome(Status.FINDING, detail, self._owners[broken[-1]].path, _GUARD)
        if unreached := [name for name in self._owners if name not in norms]:
            detail = f"no loss reaches {len(unreached)} trainable parameters, such as {unreached[0]!r}"
            fix = "Give the layer a loss, remove what stops the gradient, or set 'trainable': False."
            return Outcome(Status.FINDING, detail, self._owners[unreached[0]].path, fix)
        if not any(norms.values()):
            return Outcome(
                Status.FINDING, "all are 0", fix="See whether the losses can be met, and are not scaled by 0."
            )
        return Outcome(Status.OK, f"all {len(norms)} trainable parameters get a finite one")
