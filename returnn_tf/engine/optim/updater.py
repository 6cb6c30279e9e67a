"""From an objective to new parameters: gradients, their accumulation, weight decay, and the optimizer."""

from __future__ import annotations

import abc
import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf
import tree

from returnn_tf import native_ops
from returnn_tf.base import Config, UserError
from returnn_tf.base.errors import located, unknown
from returnn_tf.base.registry import check_options, keyword_options
from returnn_tf.engine.checkpoints.files import Checkpoint
from returnn_tf.engine.optim.gradient_transforms import GradientTransform
from returnn_tf.engine.optim.mixed_precision import LossScale, ScaleOptions
from returnn_tf.engine.optim.optimizers import Gradient, Optimizer, optimizer_from_config
from returnn_tf.engine.optim.schedules import Moment
from returnn_tf.network import VariableStore
from returnn_tf.network.callbacks import network_for
from returnn_tf.network.graph import Node
from returnn_tf.network.initializers import parse_initializer
from returnn_tf.tensor import RunContext
from returnn_tf.tensor.recomputation import with_recomputation
from returnn_tf.tensor.tf_internals import ResourceVariable, eager_device

__all__ = ["BaseUpdater", "Objective", "Updater", "accumulate", "zero_variable"]

Objective = Callable[[RunContext], tf.Tensor]
_COUNT = tf.TensorSpec([], tf.int64)


class _Rule(NamedTuple):
    """How one parameter is updated. Each update first takes the share `decay` off it."""

    param: tf.Variable
    optimizer: Optimizer
    transform: GradientTransform
    decay: float


class _Context(NamedTuple):
    """What an update needs to know of the latest step."""

    rate: tf.Tensor
    seed: tf.Tensor
    norms: dict[str, tf.Tensor]


class BaseUpdater(abc.ABC):
    """Trace `minimize` into the training step, and call `finish_step` after each run of that step."""

    optimizer: object
    _rate: tf.Variable

    def __init__(self, config: Config) -> None:
        self.slots = VariableStore(seed=0)
        options = ScaleOptions.from_config(config)
        self.loss_scale = LossScale(self.slots, options) if options else None

    @property
    @abc.abstractmethod
    def state(self) -> dict[str, tf.Variable]:
        """All that a resumed run needs. It is complete once `minimize` has been traced."""

    @property
    def is_outdated(self) -> bool:
        """Whether `minimize` has to be traced again for a state that was restored."""
        return False

    def to_save(self, *, is_mid_epoch: bool) -> Mapping[str, Any]:
        """The optimizer's state for `Checkpoint.save`."""
        return self.state

    def restore(self, checkpoint: Checkpoint, former_names: Mapping[str, str]) -> None:
        checkpoint.restore_optimizer(self.state, former_names)

    def trained(self, store: VariableStore) -> dict[str, tf.Variable]:
        """The parameters to minimise by."""
        return store.trainable

    def set_learning_rate(self, rate: float) -> None:
        self._rate.assign(rate)

    def begin_step(self, moment: Moment, *, is_first_of_epoch: bool) -> None:  # noqa: B027 (most need nothing here)
        """Called before each run of the step."""

    @abc.abstractmethod
    def finish_step(self, steps_done: int) -> None:
        """Make the updates that are due, if the step has only added up gradients."""

    def epoch_scores(self) -> dict[str, float]:
        """What it has measured in the present epoch, by the names in the learning-rate file."""
        return {}

    def minimize(
        self, run: RunContext, params: Mapping[str, tf.Variable], owners: Mapping[str, Node] | None = None
    ) -> dict[str, Gradient]:
        """Add the ops that update `params`, by the options of the layers that own them. Returns the gradients."""
        gradients = self.gradients(run, params)
        self.apply(run, params, gradients, owners)
        return gradients

    def gradients(
        self,
        run: RunContext,
        params: Mapping[str, tf.Variable],
        objective: Objective = RunContext.objective,
    ) -> dict[str, Gradient]:
        differentiate = self.loss_scale.gradients if self.loss_scale else tf.gradients
        found = with_recomputation(run, objective(run), lambda total: differentiate(total, list(params.values())))
        gradients = {name: gradient for name, gradient in zip(params, found, strict=True) if gradient is not None}
        if not gradients:
            raise UserError("no loss depends on a trainable parameter.", "Give a layer a 'loss', such as \"ce\".")
        if run.config and (factor := run.config.settings.maximize_grad_norm):
            bonus = -factor * tf.linalg.global_norm(list(map(tf.convert_to_tensor, gradients.values())))
            extra = tf.gradients(bonus, [params[name] for name in gradients], unconnected_gradients="zero")
            gradients = {name: tf.add(own, more) for (name, own), more in zip(gradients.items(), extra, strict=True)}
        return gradients

    @abc.abstractmethod
    def apply(
        self,
        run: RunContext,
        params: Mapping[str, tf.Variable],
        gradients: Mapping[str, Gradient],
        owners: Mapping[str, Node] | None = None,
        only_if: tf.Tensor | None = None,
    ) -> None:
        """Add the ops that update `params`, or add up their gradients, in the steps in which `only_if` holds."""


class Updater(BaseUpdater):
    """The rules for layer dicts, and for rf models under the default `backend`.

    With `accum_grad_multiple_step`, the step only adds up gradients, and a function of its own applies them:
    no step then pays for a branch.
    """

    optimizer: Optimizer

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.optimizer = optimizer_from_config(config)
        self._config = config
        self._transform = GradientTransform.from_config(config)
        self._schedule = _schedule(config)
        self._decouples = config.settings.decouple_constraints
        self._counts = {self._transform.interval: zero_variable(_COUNT)}
        self._rate = tf.Variable(0.0)
        self._rules: dict[str, _Rule] = {}
        self._latest: Any = None
        self._delayed: dict[int, Callable[[], Callable[[], None]]] = {}

    @property
    def state(self) -> dict[str, tf.Variable]:
        main = self._transform.interval
        counts = {"updates" if each == main else f"updates/{each}": count for each, count in self._counts.items()}
        latest = {}
        if context := self._latest:  # A delayed update reads this even if its own step was skipped.
            norms = {f"latest/norm/{tag}": norm for tag, norm in context.norms.items()}
            latest = {"latest/rate": context.rate, "latest/seed": context.seed, **norms}
        return counts | self.slots.variables | latest

    def gradients(
        self, run: RunContext, params: Mapping[str, tf.Variable], objective: Objective = RunContext.objective
    ) -> dict[str, Gradient]:
        if self._decouples:
            run.penalties.clear()
        return super().gradients(run, params, objective)

    def apply(
        self,
        run: RunContext,
        params: Mapping[str, tf.Variable],
        gradients: Mapping[str, Gradient],
        owners: Mapping[str, Node] | None = None,
        only_if: tf.Tensor | None = None,
    ) -> None:
        self._rules = {name: self._rule(params[name], (owners or {}).get(name)) for name in sorted(gradients)}
        rate = self._schedule(run.step, tf.convert_to_tensor(self._rate))
        (first := copy.copy(run)).replica = 0  # All replicas must add the same noise.
        context = _Context(tf.cast(rate, tf.float32), first.random_seed("gradient_noise"), self._norms(gradients))

        def update() -> None:
            for interval in sorted({rule.transform.interval for rule in self._rules.values()}):
                self._add_group(interval, gradients, context)

        if self.loss_scale:
            is_usable = self.loss_scale.adjust(gradients)
            only_if = is_usable if only_if is None else only_if & is_usable
        if only_if is None:
            update()
        else:
            tf.cond(only_if, update, lambda: None)

    def finish_step(self, steps_done: int) -> None:
        for interval, traced in self._delayed.items():
            if steps_done % interval == 0:
                traced()()

    def _rule(self, param: tf.Variable, owner: Node | None) -> _Rule:
        lineage = list(owner.lineage()) if owner else []
        decay = 2 * owner.l2 if owner and self._decouples else 0.0
        if not (node := next((node for node in lineage if node.common.updater_opts), None)):
            return _Rule(param, self.optimizer, self._transform, decay)
        options = dict(node.common.updater_opts or {})
        with located(f"{node.where}, 'updater_opts'"):
            check_options(options, keyword_options(GradientTransform), also=["optimizer", "learning_rate_multiplier"])
            optimizer = optimizer_from_config(self._config, options.pop("optimizer", None))
        factor = optimizer.learning_rate_multiplier * options.pop("learning_rate_multiplier", 1.0)
        optimizer = dataclasses.replace(optimizer, learning_rate_multiplier=factor)
        return _Rule(param, optimizer, self._transform.with_options(options), decay)

    def _norms(self, gradients: Mapping[str, Gradient]) -> dict[str, tf.Tensor]:
        tagged: dict[str, list[Gradient]] = {}
        for name, rule in self._rules.items():
            for tag in ("", *rule.transform.tags):
                tagged.setdefault(tag, []).append(gradients[name])
        needed = sorted({tag for rule in self._rules.values() for tag in rule.transform.norm_tags})
        if missing := [tag for tag in needed if tag not in tagged]:
            raise unknown("tag for a global norm", missing[0], filter(None, tagged))
        return {tag: native_ops.global_norm(tagged[tag]) for tag in needed}

    def _add_group(self, interval: int, gradients: Mapping[str, Gradient], context: _Context) -> None:
        """The parameters that are updated every `interval` steps."""
        names = [name for name, rule in self._rules.items() if rule.transform.interval == interval]
        if interval not in self._counts:
            self._counts[interval] = zero_variable(_COUNT)
        if interval > 1 and self._latest is None:
            self._latest = tree.map_structure(zero_variable, context)
        for name in names:
            self._optimizer_slots(name)
        if interval == 1:
            self._apply(interval, {name: gradients[name] for name in names}, context)
            return
        accumulate([self._slot("sum", name) for name in names], [gradients[name] for name in names])
        # As upstream, the global norm is that of the last batch alone. Configs have their limits tuned to that.
        tree.map_structure(lambda variable, value: variable.assign(value), self._latest, context)
        function = tf.function(functools.partial(self._apply_sums, interval, names), autograph=False)
        self._delayed[interval] = functools.cache(function.get_concrete_function)  # traced when it is first needed

    def _slot(self, kind: str, name: str, value: float = 0.0) -> tf.Variable:
        param = self._rules[name].param
        # One op updates both, and a layer may have a `param_device`.
        with tf.device(param.device), eager_device(param.device):
            return self.slots.get(f"{kind}/{name}", list(param.shape), parse_initializer(value), False)

    def _optimizer_slots(self, name: str) -> list[tf.Variable]:
        return [self._slot(kind, name, value) for kind, value in self._rules[name].optimizer.slots.items()]

    def _apply_sums(self, interval: int, names: list[str]) -> None:
        sums = {name: self._slot("sum", name) for name in names}
        with tf.device(self._rate.device):
            context = tree.map_structure(tf.convert_to_tensor, self._latest)
            self._apply(interval, {name: total.read_value() for name, total in sums.items()}, context)
            for total in sums.values():
                total.assign(tf.zeros(total.shape, total.dtype))

    def _apply(self, interval: int, gradients: Mapping[str, Gradient], context: _Context) -> None:
        count = tf.cast(self._counts[interval].assign_add(1), tf.float32)
        groups: list[tuple[Any, list[str]]] = []  # Optimizers can be compared, but not hashed.
        for name, gradient in gradients.items():
            key = self._rules[name][1:], isinstance(gradient, tf.IndexedSlices)
            if (names := next((names for other, names in groups if other == key), None)) is None:
                groups.append((key, names := []))
            names.append(name)
        for _, names in groups:
            self._apply_alike({name: gradients[name] for name in names}, context, count)

    def _apply_alike(self, gradients: Mapping[str, Gradient], context: _Context, count: tf.Tensor) -> None:
        """For gradients of one kind, whose parameters have equal rules. On a CPU, most rules take one op for all."""
        first = next(iter(gradients))
        (_, optimizer, transform, decay), is_sparse = self._rules[first], isinstance(gradients[first], tf.IndexedSlices)
        may_fuse = native_ops.is_enabled() and not (is_sparse and optimizer.skips_unused_rows)
        fused = optimizer.fused_rule(context.rate, count) if may_fuse else None
        if fused and transform.is_elementwise and not is_sparse:
            fused = transform.folded_into(fused, context.norms)
        else:
            numbers = {name: index for index, name in enumerate(self._rules)}
            gradients = {
                name: transform(x, context.norms, context.seed, numbers[name]) for name, x in gradients.items()
            }
        params, slots = [self._rules[name].param for name in gradients], list(map(self._optimizer_slots, gradients))
        if fused:
            fused = fused._replace(decay=decay + (1 - decay) * fused.decay) if decay else fused
            native_ops.update_parameters(params, list(map(tf.convert_to_tensor, gradients.values())), slots, fused)
            return
        for param, gradient, own in zip(params, gradients.values(), slots, strict=True):
            if decay:
                param.assign_sub(decay * param)
            optimizer.apply(param, gradient, own, context.rate, count)


def accumulate(sums: Sequence[tf.Variable], gradients: Sequence[Gradient]) -> None:
    """Add each gradient to its sum."""
    dense = list(map(tf.convert_to_tensor, gradients))
    if native_ops.is_enabled():
        native_ops.update_parameters(sums, dense, [()] * len(sums), native_ops.UpdateRule(g_rate=-1.0))
        return
    for total, gradient in zip(sums, dense, strict=True):
        total.assign_add(gradient, read_value=False)


def zero_variable(like: tf.Tensor | tf.TensorSpec) -> tf.Variable:
    """Unlike `tf.Variable`, this may be called during a trace."""
    with tf.init_scope():
        return ResourceVariable(tf.zeros(like.shape, like.dtype), trainable=False)


def _schedule(config: Config) -> Callable[[tf.Tensor, tf.Tensor], tf.Tensor]:
    """`dynamic_learning_rate`, as a function of the step and the epoch's rate."""
    given = config.settings.dynamic_learning_rate
    if not given:
        return lambda step, rate: rate
    if callable(given):

        def call(step: tf.Tensor, rate: tf.Tensor) -> tf.Tensor:
            return given(network=network_for(config, step), global_train_step=step, learning_rate=rate)

        return call
    if not isinstance(given, Mapping) or given.keys() != {"interval", "decay"}:
        expected = "expected a function, or a dict with 'interval' and 'decay'"
        raise UserError(f"{expected}, got {given!r:.60}.", where="config key 'dynamic_learning_rate'")
    return lambda step, rate: rate * float(given["decay"]) ** tf.cast(step % given["interval"], tf.float32)
