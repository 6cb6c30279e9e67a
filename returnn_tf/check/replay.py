"""`returnn-tf replay`: run the step that a NaN stopped once more, and say where the NaN arose."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from returnn_tf.base import Config, UserError
from returnn_tf.check.probe import Probe
from returnn_tf.engine.checkpoints.files import Checkpoint
from returnn_tf.engine.devices import select_device
from returnn_tf.engine.model import ModelRuntime
from returnn_tf.engine.optim.backends import updater_for
from returnn_tf.engine.optim.divergence import FailedStep
from returnn_tf.engine.strategy import Strategy
from returnn_tf.network import Mode, Network
from returnn_tf.tensor import RunContext

__all__ = ["replay"]


def replay(config: Config, prefix: str | None = None) -> tuple[bool, str]:
    """Whether anything is not finite in the step saved as `prefix` (by default the newest), and a report."""
    select_device(config)
    with config.temporarily():
        return _replay(config, prefix)


def _replay(config: Config, prefix: str | None) -> tuple[bool, str]:
    if not (checkpoint := Checkpoint.named(prefix) if prefix else FailedStep.newest(config.settings.model or "")):
        raise UserError(
            f"model = {config.settings.model!r} has no saved step.", "Training saves one when a loss is NaN."
        )
    step = FailedStep.load(checkpoint)
    (strategy := Strategy()).rank = step.replica  # for the same dropout
    model = ModelRuntime(config, checkpoint, checkpoint.epoch, strategy)
    probe = Probe(model, Mode(losses=True), train=True).deepened()
    finding = _in_parameters(model) or _in_layers(probe, step) or _in_gradients(model, step)
    head = f"Step {model.steps_done + 1} of epoch {checkpoint.epoch}, from {checkpoint.prefix}:"
    return bool(finding), f"{head}\n{finding or 'All losses and gradients are finite this time.'}"


def _in_parameters(model: ModelRuntime) -> str | None:
    for name, param in model.store.trainable.items():
        if not np.isfinite(param.numpy()).all():
            return (
                f"The parameter {name!r} was not finite before this step, so an earlier update broke it.\n"
                "With debug_add_check_numerics_ops = True, training stops at the step that has such a gradient."
            )
    return None


def _in_layers(probe: Probe, step: FailedStep) -> str | None:
    reading = probe(batch := step.batch_for(probe.templates))
    if not (broken := [name for name, loss in reading.losses.items() if not np.isfinite(loss)]):
        return None  # An infinite value that no loss sees, as in a mask, is no fault.
    if node := probe.first_non_finite(batch):
        values = reading.layers[node.path]
        rows = np.flatnonzero(~np.isfinite(values).reshape(len(values), -1).all(1))
        tags = f", for {', '.join(repr(step.tags[row]) for row in rows)}" if len(values) == len(step.tags) else ""
        return f"The first value that is not finite is in {node.where}{tags}."
    return f"All layers are finite, but the loss of {broken[0]!r} is {reading.losses[broken[0]]}."


def _in_gradients(model: ModelRuntime, step: FailedStep) -> str | None:
    model.config.set("tf_amp", None)  # An overflow under the loss scale is no fault.
    updater, places = updater_for(model.config, model.module), {}

    def norms(run: RunContext, network: Network) -> dict[str, tf.Tensor]:
        places.update({name: node.where for name, node in network.owners.items()})
        gradients = updater.gradients(run, model.store.trainable)
        return {name: tf.linalg.global_norm([gradient]) for name, gradient in gradients.items()}

    traced = model.compile(model.resolve(Mode(losses=True), train=True), norms, train=True)
    _, found = model.run(traced, step.batch_for(traced.templates))
    if broken := [name for name in places if not np.isfinite(found.get(name, 0.0))]:
        return (
            f"The losses are finite, but not the gradient of {broken[-1]!r}.\n"
            f"It arose in {places[broken[-1]]}, or between that and the loss."
        )
    return None
