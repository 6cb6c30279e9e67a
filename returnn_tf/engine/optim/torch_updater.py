"""From an objective to new parameters, by the rules of `backend = "torch"`.

Gradients are summed first, and noise and clipping act on the sum. A parameter that took no part in the loss is left
alone: it gets no decay, and its moments and its count of updates stay.
"""

from __future__ import annotations

import copy
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

import returnn_tf.frontend as rf
from returnn_tf import native_ops
from returnn_tf.base import Config, Settings, UserError
from returnn_tf.base.log import log
from returnn_tf.engine.checkpoints.files import Checkpoint
from returnn_tf.engine.optim.divergence import ADVICE
from returnn_tf.engine.optim.gradient_transforms import GradientTransform
from returnn_tf.engine.optim.optimizers import Gradient
from returnn_tf.engine.optim.schedules import Accumulation, Moment
from returnn_tf.engine.optim.torch_optimizers import Target, TorchOptimizer
from returnn_tf.engine.optim.torch_state import TorchState
from returnn_tf.engine.optim.updater import BaseUpdater, Objective, accumulate, zero_variable
from returnn_tf.network import VariableStore
from returnn_tf.network.graph import Node
from returnn_tf.network.initializers import parse_initializer
from returnn_tf.tensor import RunContext

__all__ = ["TorchUpdater"]

_NORM_EPSILON = 1e-6  # PyTorch adds it to the norm that it divides by.


class _Group(NamedTuple):
    """What the parameters have in common that are updated together.

    `branch` names the `rf.cond` that their gradients come out of, such as that of a layer which may be dropped.
    """

    optimizer: TorchOptimizer
    rate_factor: float
    num_updates: float
    branch: str


class TorchUpdater(BaseUpdater):
    """With `accum_grad_multiple_step`, the step only adds up gradients, and a function of its own applies them."""

    def __init__(self, config: Config, module: rf.Module) -> None:
        super().__init__(config)
        self._state = TorchState(config, module, self.slots)
        self.optimizer = self._state.optimizer
        self._accumulation = Accumulation(config)
        self._transform = GradientTransform.from_config(config.copy(accum_grad_multiple_step=1))
        self._allowed_failures = config.settings.num_allowed_consec_invalid_gradient_steps
        self._logged_norm = _logged_norm(config)
        self._rate = tf.Variable(0.0, dtype=tf.float64)
        self._seed = zero_variable(tf.TensorSpec([2], tf.int64))
        self._failures, self._norm_total, self._norm_count = (
            self._slot(f"tally/{name}") for name in ("failures", "norm_total", "norm_count")
        )
        self._pending = self._slot("pending/count")
        self._groups: dict[_Group, list[str]] = {}
        self._branches: dict[str, str] = {}
        self._params: Mapping[str, tf.Variable] = {}
        self._delayed: Callable[[], Callable[[], None]] | None = None
        self._batches_needed = 1.0

    @property
    def state(self) -> dict[str, tf.Variable]:
        return {"updates": self._state.counts, **self.slots.variables}

    @property
    def is_outdated(self) -> bool:
        """A restored state may have other counts for parameters that the trace updates together."""
        counts, positions = self._state.counts.numpy(), self._state.positions
        return any(len({counts[positions[name]] for name in names}) > 1 for names in self._groups.values())

    def to_save(self, *, is_mid_epoch: bool) -> dict[str, Any]:
        extras = self._extras(with_sums=is_mid_epoch)
        return self._state.to_save(float(self._rate.numpy()), extras)

    def restore(self, checkpoint: Checkpoint, former_names: Mapping[str, str]) -> None:
        self._state.restore(checkpoint, self._extras(with_sums=checkpoint.is_mid_epoch))

    def _extras(self, *, with_sums: bool) -> dict[str, tf.Variable]:
        kinds = ("loss_scale/", "tally/", "pending/") if with_sums else ("loss_scale/", "tally/")
        return {name: variable for name, variable in self.slots.variables.items() if name.startswith(kinds)}

    def trained(self, store: VariableStore) -> dict[str, tf.Variable]:
        """The config's code may freeze and thaw parameters between epochs."""
        parameters = self._state.parameters
        return {
            name: x
            for name, x in store.variables.items()
            if name in parameters and parameters[name].parameter.is_trained
        }

    def begin_step(self, moment: Moment, *, is_first_of_epoch: bool) -> None:
        self._batches_needed = self._accumulation(moment)
        if is_first_of_epoch:
            for tally in (self._failures, self._norm_total, self._norm_count):
                tally.assign(0.0)
            self._clear_sums()  # Batches that were too few for a last update of their epoch are dropped.

    def finish_step(self, steps_done: int) -> None:
        if self._delayed and self._pending.assign_add(1.0).numpy() >= self._batches_needed:
            self._delayed()()
        elif self._delayed:
            return
        if self._allowed_failures is not None and (failures := int(self._failures.numpy())):
            if failures > self._allowed_failures:
                where = "config key 'num_allowed_consec_invalid_gradient_steps'"
                raise UserError(f"the gradient was NaN or infinite in {failures} updates in a row.", ADVICE, where)
            log.warning("skipping the update of step %d, whose gradient is NaN or infinite.", steps_done)

    def epoch_scores(self) -> dict[str, float]:
        if not self._logged_norm or not (count := float(self._norm_count.numpy())):
            return {}
        return {f"train_loss_grad_norm:p{self._logged_norm:g}": float(self._norm_total.numpy()) / count}

    def apply(
        self,
        run: RunContext,
        params: Mapping[str, tf.Variable],
        gradients: Mapping[str, Gradient],
        owners: Mapping[str, Node] | None = None,
        only_if: tf.Tensor | None = None,
    ) -> None:
        self._params = params
        self._groups = self._grouped([name for name in self._state.parameters if name in gradients])
        dense = {name: tf.convert_to_tensor(gradients[name]) for names in self._groups.values() for name in names}
        (first := copy.copy(run)).replica = 0  # All replicas must add the same noise.
        seed = tf.cast(first.random_seed("gradient_noise"), tf.int64)
        for name, each in self._state.parameters.items():
            if each.parameter.is_trained:  # Even if unused: all replicas need the state that the chief saves.
                self._state.slots(name)
        if not self._accumulation:
            _run_if(only_if, lambda: self._update(dense, seed))
            return
        sums = {name: self._slot(f"pending/{name}", params[name].shape) for name in dense}
        self._seed.assign(seed)
        _run_if(only_if, lambda: accumulate(list(sums.values()), list(dense.values())))
        function = tf.function(functools.partial(self._apply_sums, sums), autograph=False)
        self._delayed = functools.cache(function.get_concrete_function)  # traced when it is first needed

    def gradients(
        self, run: RunContext, params: Mapping[str, tf.Variable], objective: Objective = RunContext.objective
    ) -> dict[str, Gradient]:
        gradients = super().gradients(run, params, objective)
        self._branches = {name: name if name in run.intermittent else _branch_of(x) for name, x in gradients.items()}
        return gradients

    def _grouped(self, names: Sequence[str]) -> dict[_Group, list[str]]:
        with tf.init_scope():
            counts = self._state.counts.numpy()
        groups = defaultdict(list)
        for name in names:
            rule, count = self._state.groups[name], counts[self._state.positions[name]]
            groups[_Group(rule.optimizer, rule.rate_factor, count, self._branches[name])].append(name)
        return dict(groups)

    def _slot(self, name: str, shape: Sequence[int] = ()) -> tf.Variable:
        return self.slots.get(name, list(shape), parse_initializer(0.0), False)

    def _apply_sums(self, sums: Mapping[str, tf.Variable]) -> None:
        with tf.device(self._rate.device):
            self._update({name: total.read_value() for name, total in sums.items()}, self._seed.read_value())
            self._clear_sums()

    def _clear_sums(self) -> None:
        for name, total in self.slots.variables.items():
            if name.startswith("pending/"):
                total.assign(tf.zeros(total.shape), read_value=False)

    def _update(self, gradients: Mapping[str, tf.Tensor], seed: tf.Tensor) -> None:
        is_usable = self.loss_scale.adjust(gradients) if self.loss_scale else None
        # A branch that did not run gives zeros here, and no gradient at all in PyTorch.
        has_run = {
            group: native_ops.global_norm([gradients[name] for name in names]) != 0
            for group, names in self._groups.items()
            if group.branch
        }
        self._note_norm(gradients)
        gradients, limit = self._transformed(gradients, seed), self._transform.gradient_clip_global_norm
        needs_norm = limit or self._allowed_failures is not None
        norm = native_ops.global_norm(list(gradients.values())) if needs_norm else tf.constant(0.0)
        scale = tf.minimum(limit / (norm + _NORM_EPSILON), 1.0) if limit else None
        if self._allowed_failures is not None:
            is_finite = tf.math.is_finite(norm)
            self._failures.assign(tf.where(is_finite, 0.0, self._failures + 1))
            is_usable = is_finite if is_usable is None else is_usable & is_finite

        def update_groups() -> None:
            for group, names in self._groups.items():
                update = functools.partial(self._update_group, group, names, gradients, scale)
                _run_if(has_run.get(group), update)

        _run_if(is_usable, update_groups)

    def _note_norm(self, gradients: Mapping[str, tf.Tensor]) -> None:
        if order := self._logged_norm:
            if order == 2:
                norm = native_ops.global_norm(list(gradients.values()))
            else:
                norm = tf.norm([tf.norm(tf.reshape(each, [-1]), order) for each in gradients.values()], order)
            is_finite = tf.math.is_finite(norm)
            self._norm_total.assign_add(tf.where(is_finite, norm, 0.0))
            self._norm_count.assign_add(tf.cast(is_finite, tf.float32))

    def _transformed(self, given: Mapping[str, tf.Tensor], seed: tf.Tensor) -> dict[str, tf.Tensor]:
        """The gradients after noise, and with their values clipped."""
        gradients = dict(given)
        for index, name in enumerate(gradients):
            if deviation := self._transform.gradient_noise:
                shape = self._params[name].shape
                gradients[name] += tf.random.stateless_truncated_normal(shape, seed + [index, 0], stddev=deviation)
            if limit := self._transform.gradient_clip:
                gradients[name] = tf.clip_by_value(gradients[name], -limit, limit)
        return gradients

    def _update_group(
        self,
        group: _Group,
        names: Sequence[str],
        gradients: Mapping[str, tf.Tensor],
        scale: tf.Tensor | None,
    ) -> None:
        state, members = self._state, set(names)
        counts = state.counts.assign_add(tf.constant([name in members for name in state.positions], tf.float64))
        targets = [Target(self._params[name], gradients[name], state.slots(name)) for name in names]
        rate = self._rate.read_value() * group.rate_factor
        group.optimizer.apply(targets, rate, counts[state.positions[names[0]]], scale)


def _run_if(condition: tf.Tensor | None, function: Callable[[], None]) -> None:
    if condition is None:
        function()
    else:
        tf.cond(condition, function, lambda: None)


def _branch_of(gradient: Gradient) -> str:
    """The name of the conditional op that alone gives `gradient`, if there is one."""
    op = (gradient.values if isinstance(gradient, tf.IndexedSlices) else gradient).op
    while op.type in ("Identity", "Reshape", "Transpose", "Cast", "RealDiv"):
        op = op.inputs[0].op
    return op.name if op.type in ("If", "StatelessIf") else ""


def _logged_norm(config: Config) -> float | None:
    """`log_grad_norm` is the order of the norm, or True for 2."""
    given = config.settings.given(Settings.log_grad_norm)
    if not config.settings.log_grad_norm:
        return None
    order = 2.0 if isinstance(given, bool | str) else given
    if not (isinstance(order, int | float) and 0 < order <= math.inf):
        raise UserError(f"expected True or a positive number, got {given!r:.60}.", where="config key 'log_grad_norm'")
    return order
