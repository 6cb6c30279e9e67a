"""Steps of rf that cannot be traced, because their Python code reads values. Each batch calls the step function."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from returnn_tf.base import UserError
from returnn_tf.engine.reporting.scores import batch_means, loss_sums
from returnn_tf.frontend.lowering.backend import variable_name
from returnn_tf.network import Graph, Network, build_on
from returnn_tf.tensor import LossValue, RunContext
from returnn_tf.tensor.host import user_errors_restored
from returnn_tf.tensor.run import Initializer

if TYPE_CHECKING:
    from returnn_tf.engine.model import Fetch, ModelRuntime, Step

__all__ = ["EagerRun", "LoadedParameters"]

_Batch = Mapping[str, tf.Tensor]


@dataclasses.dataclass
class LoadedParameters:
    """A store that makes no variables. Those that the checkpoint lacked are an error only if the step uses them."""

    variables: Mapping[str, tf.Variable]

    def get(self, name: str, shape: Sequence[int], initializer: Initializer, trainable: bool) -> tf.Variable:
        if name not in self.variables:
            raise UserError(f"the checkpoint has no parameter {name!r}.", "Is it that of another model?")
        return self.variables[name]

    def state(self, name: str, size: int | Sequence[int | None], per_epoch: bool) -> tf.Variable:
        raise UserError("a step that runs eagerly keeps no state from batch to batch.")


class EagerRun:
    """Like the function of a traced `Step`: it gives the loss sums of a batch, and what `fetch` takes of its network.

    Args:
        model: Has all its parameters loaded.
        graph: Its program is the step function.
        context: Makes the run context for a `step` and a `batch_number`.
        fetch: Called for each batch. In training it is traced instead: see `_Update`.
        train: Whether `fetch` updates the parameters.
    """

    def __init__(
        self, model: ModelRuntime, graph: Graph, context: Callable[..., RunContext], fetch: Fetch, train: bool
    ) -> None:
        self._model, self._graph, self._context, self._fetch = model, graph, context, fetch
        self._update = _Update(model, fetch) if train else None

    @user_errors_restored()
    def __call__(self, batch: _Batch, number: tf.Tensor, batch_number: int = 0) -> tuple[Any, Any]:
        with self._context(step=number, batch_number=tf.constant(batch_number, tf.int64)) as run:
            if self._update:
                fetched = self._update(run, self._gradients(run, batch), number)
            else:
                fetched = self._fetch(run, build_on(self._graph, batch))
            self._model.apply_updates(run)
            return batch_means(run) if run.config.settings.backend == "tensorflow" else loss_sums(run.losses), fetched

    def _gradients(self, run: RunContext, batch: _Batch) -> dict[str, tf.Tensor]:
        with tf.GradientTape() as tape:
            tape.watch([param for param in self._model.store.variables.values() if param.dtype.is_floating])
            build_on(self._graph, batch)
            objective = run.objective()
        found = tape.gradient(objective, _trained(self._model))
        return {name: tf.convert_to_tensor(gradient) for name, gradient in found.items() if gradient is not None}


def _trained(model: ModelRuntime) -> dict[str, tf.Variable]:
    """Asks the module, since the config's code may have frozen or thawed a parameter after its variable was made."""
    assert model.module is not None
    names = {variable_name(path) for path, parameter in model.module.named_parameters() if parameter.is_trained}
    return {name: variable for name, variable in model.store.variables.items() if name in names}


class _Update:
    """The optimizer's part of a training step, which stays a graph. Variables bring it the losses and gradients.

    That graph has the model's parameters, and losses that claim to have those gradients. So `fetch` treats it like any
    network. It is traced again when the names of the losses change, or a further parameter gets or loses
    its gradient.
    """

    def __init__(self, model: ModelRuntime, fetch: Fetch) -> None:
        self._model, self._fetch = model, fetch
        self._gradients: dict[str, tf.Variable] = {}
        self._scores: dict[str, tf.Variable] = {}
        self._trained: set[str] = set()
        self._intermittent: set[str] = set()
        self._steps: dict[tuple[str, ...], Step] = {}
        self._traced(["objective"], _trained(model))  # The optimizer needs its state before that is restored.

    def __call__(self, run: RunContext, gradients: Mapping[str, tf.Tensor], number: tf.Tensor) -> Any:
        scores = {name: loss.score for name, loss in run.losses.items() if loss.score is not None and loss.scale}
        if not gradients:
            raise UserError("no loss depends on a trainable parameter.", where="train_step")
        unused = self._trained - gradients.keys()
        if not (self._trained.issuperset(gradients) and self._intermittent.issuperset(unused)):
            self._trained.update(gradients)
            self._intermittent.update(unused)
            self._steps.clear()
        if (names := tuple(scores)) not in self._steps:
            self._steps[names] = self._traced(names, self._trained)
        for name, score in scores.items():
            self._scores[name].assign(score, read_value=False)
        for name in self._trained:
            held = self._gradients[name]
            held.assign(gradients[name] if name in gradients else tf.zeros_like(held), read_value=False)
        return self._steps[names].on_devices([{}], number, 0)[0][1]

    def _traced(self, losses: Sequence[str], params: Collection[str]) -> Step:
        self._scores |= {name: tf.Variable(0.0, False) for name in losses if name not in self._scores}
        names, variables = sorted(params), self._model.store.variables
        for name in set(names) - self._gradients.keys():
            self._gradients[name] = tf.Variable(tf.zeros_like(variables[name]), False)

        @tf.custom_gradient
        def with_gradients(score: tf.Tensor, *values: tf.Tensor) -> tuple[tf.Tensor, Callable[..., Any]]:
            return tf.identity(score), lambda scale: [None, *(scale * self._gradients[name] for name in names)]

        def fetch(run: RunContext, network: Network) -> Any:
            scores = [tf.convert_to_tensor(self._scores[name]) for name in losses]
            scores[0] = with_gradients(scores[0], *(run.read(name, variables[name]) for name in names))
            run.losses |= {name: LossValue(x, None, tf.constant(1.0)) for name, x in zip(losses, scores, strict=True)}
            run.intermittent = self._intermittent
            return self._fetch(run, network)

        return self._model.compile(self._model.graph_of_parameters(), fetch, train=True)
