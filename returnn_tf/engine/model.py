"""A config's network with its parameters, and the traced functions that run it on a batch."""

from __future__ import annotations

import copy
import dataclasses
import functools
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import nullcontext, suppress
from typing import Any

import tensorflow as tf

import returnn_tf.layers  # noqa: F401 (registers the layer classes)
from returnn_tf.base import Config, UserError
from returnn_tf.base.errors import EagerOnly
from returnn_tf.base.log import log
from returnn_tf.base.memory import collector_paused, release_freed_memory
from returnn_tf.datasets.batching.stats import LengthStats
from returnn_tf.engine.checkpoints.conversions import find_value
from returnn_tf.engine.checkpoints.files import Checkpoint, checkpoint_to_load, newest_checkpoint
from returnn_tf.engine.checkpoints.formats import BUNDLE, TORCH
from returnn_tf.engine.checkpoints.loading import ParameterLoader, preloads_for_inference
from returnn_tf.engine.checkpoints.module_loading import ModuleLoader
from returnn_tf.engine.dumps import Dump, dumps_of
from returnn_tf.engine.eager import EagerRun, LoadedParameters
from returnn_tf.engine.labels import ModelLabels
from returnn_tf.engine.networks import Networks
from returnn_tf.engine.optim.mixed_precision import fastest_dtype
from returnn_tf.engine.reporting.scores import batch_means, loss_sums
from returnn_tf.engine.sample_rates import ModelRates
from returnn_tf.engine.stages import Stage, Stages, epoch_of_checkpoint
from returnn_tf.engine.strategy import ONE_DEVICE, Strategy
from returnn_tf.frontend.lowering.backend import variable_name
from returnn_tf.frontend.lowering.steps import graph_of_parameters
from returnn_tf.network import Graph, Network, ShapeStore, VariableStore, build_on
from returnn_tf.nn.weights import GradientOfPackedWeights
from returnn_tf.tensor import RunContext, Target, Template, feed_spec
from returnn_tf.tensor.host import user_errors_restored
from returnn_tf.tensor.run import ParameterStore
from returnn_tf.tensor.tf_internals import (
    call_flat,
    custom_gradients_released,
    lighter_optimization,
    only_reads,
    scratch_graph,
    small_ops_shared,
)

__all__ = ["Fetch", "ModelRuntime", "Step", "explain", "lowered", "run_context", "trace"]

Fetch = Callable[[RunContext, Network], Any]
"""Called once, while tracing, on the built network. Returns the nest of tensors that each step should compute."""
_Batch = Mapping[str, tf.Tensor]


@dataclasses.dataclass(frozen=True)
class Step:
    """One trace for all batch and time sizes. `function(batch, step)` gives the loss sums and what was fetched.

    `on_devices` has a batch and a result for each device. It trusts them to be tensors that fit, as a feed's are.
    Its third argument numbers the batches of a pass.
    """

    function: Callable[[_Batch, tf.Tensor], tuple[Any, Any]]
    on_devices: Callable[[Sequence[_Batch], tf.Tensor, int], list[tuple[Any, Any]]]
    templates: Mapping[str, Template]
    needs_whole_sequences: bool

    dumps: Sequence[Dump] = ()
    is_pure: Callable[[], bool] = lambda: False
    """Whether its runs may overlap: it changes nothing, prints nothing, and does not call Python."""
    tf_graph: tf.Graph | None = None
    is_eager: bool = False
    """It has no trace, but calls rf's step function for each batch. Which keys that reads is not known beforehand."""

    def for_keys(self, keys: Collection[str]) -> Step:
        """The step for data that has `keys`. One that runs eagerly takes all of them that `extern_data` describes."""
        if not self.is_eager:
            return self
        given = {*keys, "seq_tag", "seq_idx"}
        return dataclasses.replace(self, templates={key: like for key, like in self.templates.items() if key in given})


def run_context(
    config: Config,
    graph: Graph,
    store: ParameterStore,
    *,
    train: bool = False,
    step: int | tf.Tensor = 0,
    batch_number: tf.Tensor | None = None,
    target: Target | None = None,
) -> RunContext:
    """The context in which the config wants `graph` built."""
    rules, version = graph.rules, config.settings.behavior_version
    settings: dict[str, Any] = {
        "exact_dims": rules.exact_dims,
        "seed": _seed(config),
        "batch_number": None if train else batch_number,
        "behavior_version": rules.default_behavior_version if version is None else version,
        "mask_padding": config.settings.mask_padding and not rules.masks_are_explicit,
    }
    return RunContext(store, train=train, step=step, config=config, target=target, **settings)


def lowered(config: Config, graph: Graph, *, stepwise: bool = False) -> Graph:
    """`graph` with all the nodes that it has outside training. If a program adds them, that runs in a dry run.

    With `stepwise`, it writes the body of a search so that a caller can run single steps of it.
    """
    if not graph.program:
        return graph
    graph, specs = copy.copy(graph), feed_spec({key: graph.extern_data[key] for key in graph.data_keys})
    graph.is_stepwise = stepwise
    with collector_paused(), scratch_graph("dry_run"), run_context(config, graph, ShapeStore()):
        build_on(graph, {key: tf.compat.v1.placeholder(spec.dtype, spec.shape) for key, spec in specs.items()})
    graph.program = None
    return graph


def trace(
    config: Config,
    graph: Graph,
    store: ParameterStore,
    fetch: Fetch,
    *,
    train: bool,
    more_keys: Iterable[str] = (),
    target: Target | None = None,
) -> Step:
    """Build `graph` into a `tf.function`. Its batches hold the data keys that the graph needs, and `more_keys`."""
    return _trace(config, graph, ONE_DEVICE, [store], fetch, train, more_keys, target or Target())


def _trace(
    config: Config,
    graph: Graph,
    strategy: Strategy,
    stores: Sequence[ParameterStore],
    fetch: Fetch,
    train: bool,
    more_keys: Iterable[str],
    target: Target,
) -> Step:
    templates = {key: graph.extern_data[key] for key in sorted({*graph.data_keys, *more_keys})}
    spec = feed_spec(templates)
    if train and (dtype := fastest_dtype(config)):
        target = dataclasses.replace(target, compute_dtype=dtype)

    def replica_step(
        batches: Sequence[_Batch], number: tf.Tensor, batch_number: tf.Tensor, device: int
    ) -> tuple[Any, Any]:
        batch = batches[device]
        with run_context(
            config, graph, stores[device], train=train, step=number, batch_number=batch_number, target=target
        ) as run:
            run.replica, run.num_replicas = strategy.replica(device), strategy.num_workers * len(stores)
            run.sum_over_replicas = functools.partial(strategy.sum_over_replicas, device)
            fetched = fetch(run, build_on(graph, batch))
            return batch_means(run) if config.settings.backend == "tensorflow" else loss_sums(run.losses), fetched

    def step(number: tf.Tensor, batch_number: tf.Tensor, *tensors: tf.Tensor) -> list[tuple[Any, Any]]:
        batches = [dict(zip(spec, tensors[device * len(spec) :], strict=False)) for device in range(len(stores))]
        with small_ops_shared():
            return strategy.on_devices(functools.partial(replica_step, batches, number, batch_number))

    function = tf.function(step, autograph=False)
    with collector_paused(), custom_gradients_released():
        concrete = function.get_concrete_function(*[tf.TensorSpec([], tf.int64)] * 2, *[*spec.values()] * len(stores))
    # Only the trace shows which keys a graph's program reads. The others need not be in the dataset.
    needed = {key: template for key, template in templates.items() if key in {*graph.data_keys, *more_keys}}
    unread = feed_spec({key: template for key, template in templates.items() if key not in needed})
    blanks = {key: tf.zeros([size or 0 for size in each.shape], each.dtype) for key, each in unread.items()}

    def arguments(batches: Sequence[_Batch], number: tf.Tensor, batch_number: tf.Tensor) -> list[tf.Tensor]:
        data = (blanks[key] if key in blanks else batch[key] for batch in batches for key in spec)
        return [number, batch_number, *data]

    @user_errors_restored()
    def checked(batch: _Batch, number: tf.Tensor) -> tuple[Any, Any]:
        return concrete(*arguments([batch], number, tf.constant(0, tf.int64)))[0]

    @user_errors_restored()
    def on_devices(batches: Sequence[_Batch], number: tf.Tensor, batch_number: int) -> list[tuple[Any, Any]]:
        with tf.device(number.device):
            counter = tf.constant(batch_number, tf.int64)
        # The public call would spend longer on matching the arguments than a small network does on its step.
        with lighter_optimization():
            return call_flat(concrete, arguments(batches, number, counter))

    is_pure = functools.cache(lambda: only_reads(concrete.graph))
    return Step(checked, on_devices, needed, graph.needs_whole_sequences, is_pure=is_pure, tf_graph=concrete.graph)


class ModelRuntime:
    """The parameters outlive each trace. One that a trace uses for the first time is read from `checkpoint`.

    The network is that of `epoch`, by default the checkpoint's. If that is above 1, training resumes there.
    Each device of the `strategy` has its own copy of the parameters in `stores`, and `store` is the first.
    """

    stage: Stage
    store: VariableStore

    def __init__(
        self, config: Config, checkpoint: Checkpoint | None, epoch: int | None = None, strategy: Strategy = ONE_DEVICE
    ) -> None:
        self.config = config
        self.strategy = strategy
        self.checkpoint = checkpoint
        self.sample_rates = ModelRates(config, checkpoint)
        self.labels = ModelLabels(config, checkpoint)
        self.stages = Stages(config)
        self._dumped_files: set[str] = set()
        self._is_stateless = False
        self.steps_done = checkpoint.step() if checkpoint else 0
        self.changes_outside_training = False  # because a layer asks for that
        has_begun = bool(checkpoint and checkpoint.is_mid_epoch and checkpoint.epoch == epoch)
        before = self.stages[epoch - 1] if epoch and epoch > 1 and not has_begun else None
        self.resumes = has_begun or before is not None
        self._enter(epoch or self.loaded_epoch)
        self.is_new_network = bool(before and not before.has_network_of(self.stage))
        if checkpoint:
            log.info("loading %s", checkpoint.name)
        self._loader: ParameterLoader | ModuleLoader
        if self.module is None or config.settings.has_net_dict_rules:
            self._loader = ParameterLoader(
                config,
                checkpoint,
                self.stage if self.is_new_network else None,
                self.resumes,
                values_of=self.store.values_of,
            )
        else:
            self._loader = ModuleLoader(config, self.module, checkpoint, self.resumes, self.store.values_of)

    def advance(self, epoch: int) -> bool:
        """Go on to the network of `epoch`, with the present parameters. If it is another, all traces are outdated."""
        self.is_new_network = not self.stages[epoch].has_network_of(self.stage)
        if self.is_new_network:
            values = {name: param.numpy() for name, param in self.store.variables.items()}
            self._enter(epoch)
            self._loader = ParameterLoader(
                self.config, values, self.stage, resumes=True, values_of=self.store.values_of
            )
        else:
            self.stage = self.stages[epoch]
        return self.is_new_network

    @property
    def preloaded(self) -> list[Checkpoint]:
        """The files that parameters have come from besides `checkpoint`."""
        return self._loader.preloaded

    def _enter(self, epoch: int) -> None:
        self.networks = networks = Networks(self.config, epoch, self.steps_done, self.stages, self._get_model_at(epoch))
        self.stage, self.extern_data, self.resolve = networks.stage, networks.extern_data, networks.resolve
        self.module = networks.module
        self.sample_rates.add_pretrained(self.module)
        self.stores = [VariableStore(_seed(self.config)) for _ in self.strategy.devices]
        self.store = self.stores[0]

    def _get_model_at(self, epoch: int) -> tuple[int, int]:
        """The epoch and the step for `get_model`. With "torch" they are those of the checkpoint's last step."""
        if self.config.settings.backend != "torch" or not self.checkpoint:
            return epoch, self.steps_done
        goes_on = self.config.settings.task == "train" and not self.checkpoint.is_mid_epoch
        return max(epoch - 1, 1) if goes_on else epoch, max(self.steps_done - 1, 0)

    @property
    def checkpoint_ending(self) -> str:
        """The format in which training saves, as `Checkpoint.ending`."""
        return TORCH if self.config.settings.backend == "torch" else BUNDLE

    def to_save(self, device: int = 0) -> dict[str, Any]:
        """What a checkpoint of the model in training holds, by the names that it has there."""
        values: dict[str, Any] = self.stores[device].variables
        if isinstance(self._loader, ModuleLoader):
            values = self._loader.to_save(values, with_aliases=self.checkpoint_ending == TORCH)
        return values | self.sample_rates.record()

    def show_parameters(self) -> None:
        """Let `module` compute on NumPy with the loaded parameters. Each is read when it is first needed."""
        if isinstance(self._loader, ModuleLoader):
            self._loader.show_in_module()
        elif self.module and self.checkpoint:
            for path, parameter in self.module.named_parameters():
                parameter.initial = functools.partial(self._stored, variable_name(path))  # type: ignore[assignment]

    def _stored(self, name: str, *like: Any) -> Any:
        assert self.checkpoint
        with self.checkpoint.arrays() as stored:
            if (value := find_value(name, (), stored)) is None:
                raise UserError(f"the parameter {name!r} is not in it.", where=f"checkpoint {self.checkpoint.name!r}")
            return value

    def take_parameters_back(self) -> None:
        """After `show_parameters`: go on with what code has assigned to the parameters of `module`."""
        stores = [store.variables for store in self.stores]
        if isinstance(self._loader, ModuleLoader):
            self._loader.take_from_module(stores)
        elif self.module and self.checkpoint:
            for path, parameter in self.module.named_parameters():
                for variable in (store[variable_name(path)] for store in stores if variable_name(path) in store):
                    variable.assign(parameter.array())

    def go_back_to(self, checkpoint: Checkpoint) -> None:
        """Take the parameters and the step of an earlier checkpoint of the same network."""
        for store in self.stores:
            checkpoint.restore(store.variables)
        self.steps_done = checkpoint.step()

    @classmethod
    def trained(cls, config: Config, strategy: Strategy = ONE_DEVICE) -> ModelRuntime:
        """The model that `load` or `load_epoch` names, or else the newest one. A pretrained one needs no checkpoint."""
        checkpoint = checkpoint_to_load(config) or newest_checkpoint(config)
        is_preloaded = config.settings.backend == "torch" and preloads_for_inference(config)
        model = cls(config, None, strategy=strategy) if not checkpoint and _may_be_pretrained(config) else None
        if model and model.module and {param.is_pretrained for param in model.module.parameters()} == {True}:
            return model
        if not (checkpoint or config.settings.allow_random_model_init or is_preloaded):
            hint = "Train first, or set `load` to a checkpoint, or set allow_random_model_init = True."
            raise UserError(f"there is no checkpoint of model = {config.settings.model!r}.", hint)
        if not checkpoint and not is_preloaded:
            log.warning("there is no checkpoint, so the parameters keep their initial values.")
        return model or cls(config, checkpoint, strategy=strategy)

    @functools.cached_property
    def loaded_epoch(self) -> int:
        return epoch_of_checkpoint(self.config, self.checkpoint)

    def compile(
        self,
        graph: Graph,
        fetch: Fetch = lambda run, net: (),
        *,
        train: bool = False,
        more_keys: Iterable[str] = (),
        target: Target | None = None,
    ) -> Step:
        """Trace a step that also makes the network's own updates, such as those of batch-norm statistics."""
        built: list[Network] = []
        dumps: list[Dump] = []

        def fetch_and_update(run: RunContext, network: Network) -> Any:
            built.append(network)
            if not self._is_stateless:
                dumps.extend(dumps_of(graph, run, network, self._dumped_files, resumes=self.resumes))
            fetched = fetch(run, network)
            self.apply_updates(run)
            return fetched

        known, target = self.store.names, target or Target()
        is_alone = self.strategy.num_workers * len(self.stores) == 1
        try:
            with self.store.packing() if target.keeps_packed_weights and is_alone else nullcontext() as packed:
                with self.store.drawing_aside():
                    step = _trace(
                        self.config, graph, self.strategy, self.stores, fetch_and_update, train, more_keys, target
                    )
                if dumps and not is_alone:
                    hint = "Run it without distribution."
                    raise UserError("an 'hdf_dump' layer needs all batches on one device.", hint)
                self._load(self.store.added_since(known), built[0])
                if packed:
                    packed.settle(step.tf_graph)
                    release_freed_memory()
        except BaseException as error:
            for store in self.stores:  # A later trace would take these for loaded, and compute with initial values.
                store.remove(store.names - known)
            if isinstance(error, GradientOfPackedWeights) and target.keeps_packed_weights and not target.rounds_weights:
                target = dataclasses.replace(target, keeps_packed_weights=False)
                return self.compile(graph, fetch, train=train, more_keys=more_keys, target=target)
            raise
        built.clear()
        if train and isinstance(self._loader, ModuleLoader):
            self._loader.hold_all()
        return dataclasses.replace(step, dumps=dumps)

    def prepare(
        self,
        graph: Graph,
        fetch: Fetch = lambda run, net: (),
        *,
        train: bool = False,
        more_keys: Iterable[str] = (),
        target: Target | None = None,
    ) -> Step:
        """`compile` or, for a step function of rf that reads values, a step that runs eagerly.

        `fetch` is then called for each batch, and not before the first.
        """
        try:
            return self.compile(graph, fetch, train=train, more_keys=more_keys, target=target)
        except EagerOnly as error:
            if self.strategy.num_workers * len(self.stores) > 1:
                error.message += " On several devices, a step must be a graph."
                raise
            where, line = ", ".join(error.where[-1:]), (error.hint or "").partition("\n")[0]
            log.warning("the step runs eagerly, which is slower than a graph, because of %s: %s", where, line)
        store = self._loaded_parameters()
        context = functools.partial(run_context, self.config, graph, store, train=train, target=target)
        run = EagerRun(self, graph, context, fetch, train)
        templates = {key: graph.extern_data[key] for key in sorted({*graph.data_keys, *more_keys})}
        return Step(run, lambda batches, *numbers: [run(batches[0], *numbers)], templates, True, is_eager=True)

    def graph_of_parameters(self, *, optional: bool = False) -> Graph:
        """A graph that has all parameters of an rf model. With `optional`, the checkpoint may lack any of them."""
        assert self.module is not None
        return graph_of_parameters(self.config, self.module, self.extern_data, optional=optional)

    def _loaded_parameters(self) -> LoadedParameters:
        """Make and load all parameters, since no trace shows which are used. Unused ones need not have been saved."""
        assert self.module is not None
        self.compile(self.graph_of_parameters(optional=True))
        for path, parameter in self.module.named_parameters():
            if (name := variable_name(path)) in self._loader.missing and not parameter.non_critical_for_restore:
                self.store.remove([name])
        return LoadedParameters(self.store.variables)

    def apply_updates(self, run: RunContext) -> None:
        """Make the network's own updates, such as those of batch-norm statistics."""
        if self._is_stateless:
            return
        for variable, value in run.updates:
            variable.assign(value)
        self.changes_outside_training |= bool(run.updates) and not run.train

    def _load(self, new: Mapping[str, tf.Variable], network: Network) -> None:
        self._loader.fill(new, network)
        self.sample_rates.add(self._loader.preloaded)
        self.strategy.take_from_chief(new)
        for store in self.stores[1:]:
            for name, param in new.items():
                store.variables[name].assign(param)

    def run(self, step: Step, batch: _Batch) -> tuple[Any, Any]:
        """The loss sums of one batch, and what was fetched. No state is left over from an earlier batch."""
        self.store.begin_epoch()
        try:
            return step.function(batch, tf.constant(self.steps_done, tf.int64))
        except tf.errors.OpError as error:
            raise explain(error) from error

    def stateless(self) -> ModelRuntime:
        """The same parameters, for traces that keep nothing from batch to batch, change nothing and write no file."""
        model = copy.copy(self)
        store: Any = _StatelessStore(self.store)
        model.store, model.stores, model._is_stateless = store, [store], True
        return model

    def hold_checkpoint(self) -> None:
        """Read now all that later traces may need of the checkpoint, whose files may be gone by then."""
        self._loader.hold_source()
        self.labels.recorded()
        _ = self.trained_lengths

    @functools.cached_property
    def trained_lengths(self) -> dict[str, LengthStats]:
        """How long the sequences of the checkpoint's epoch were, by data key, if it has a note of that."""
        with suppress(UserError):  # Using a model does not need the file that has it.
            notes = self.checkpoint.notes() if self.checkpoint else {}
            return {key: LengthStats(**each) for key, each in notes.get("lengths", {}).items()}
        return {}


class _StatelessStore:
    """A store's parameters, without the state that it keeps from batch to batch."""

    def __init__(self, store: VariableStore) -> None:
        self._store = store
        self.state: Callable[..., tf.Tensor] = ShapeStore().state

    def __getattr__(self, name: str) -> Any:
        return getattr(self._store, name)


def explain(error: tf.errors.OpError) -> UserError:
    """What an op said, without the Python stacks and the node lists that TensorFlow wraps it in."""
    framing = r"\s|$|Graph execution error|Detected at node|<stack traces|\d+ (root error|successful|derived error)"
    lines = [re.sub(r"^\s+\(\d+\) ", "", line) for line in error.message.splitlines()]
    cause = next((line for line in lines if not re.match(framing, line)), type(error).__name__)
    node = re.search(r"\{\{node (.+?)\}\}", error.message)
    hint = "Lower batch_size or max_seqs." if isinstance(error, tf.errors.ResourceExhaustedError) else None
    return UserError(cause[:400], hint, f"op {node[1]!r}" if node else None)


def _may_be_pretrained(config: Config) -> bool:
    """A config that says where its checkpoints go is for fine-tuning, and must not fall back on the first weights."""
    return bool(config.settings.get_model) and not config.settings.model


def _seed(config: Config) -> int:
    return config.settings.random_seed
