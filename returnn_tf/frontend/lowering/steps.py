"""A config's `train_step` or `forward_step` as a `Graph`."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import tensorflow as tf

import returnn_tf.frontend as rf
from returnn_tf.base import Config, UserError
from returnn_tf.base.errors import EagerOnly, Unavailable, located, suggest
from returnn_tf.frontend.eager.backend import EagerLayers
from returnn_tf.frontend.eager.replay import Replays
from returnn_tf.frontend.lowering.backend import LayerGraph
from returnn_tf.frontend.lowering.python_state import PythonState
from returnn_tf.frontend.precision import policy_kept
from returnn_tf.frontend.run_context import RunCtx, running
from returnn_tf.frontend.settings import OLDEST_VERSION
from returnn_tf.network import ExternData, Graph, Network
from returnn_tf.network.graph import Rules
from returnn_tf.tensor import Template, current_run

__all__ = ["RULES", "graph_of_parameters", "graph_of_step", "make_model"]

RULES = Rules(exact_dims=True, default_behavior_version=OLDEST_VERSION, masks_are_explicit=True)
"""Those of all layers that rf has written, also in a dumped dict."""


def make_model(config: Config, epoch: int, step: int) -> rf.Module:
    """Call `get_model`. It computes on NumPy, so that the model holds nothing of any graph."""
    with rf.use_config(config), running(None):
        rf.behavior_version()
        rf.set_random_seed(config.settings.random_seed)
        model = _function(config, "get_model")(epoch=epoch, step=step, **_device_argument(config))
    if not isinstance(model, rf.Module):
        raise UserError(
            f"it must return an rf.Module, not {model!r:.60}.",
            "PyTorch's own modules cannot run here.",
            "config key 'get_model'",
        )
    return model


def _device_argument(config: Config) -> dict[str, str]:
    """Only RETURNN's PyTorch engine passes one."""
    has_gpu = not config.settings.device.lower().startswith("cpu") and tf.config.get_visible_devices("GPU")
    return {"device": "cuda" if has_gpu else "cpu"} if config.settings.backend == "torch" else {}


def graph_of_step(
    config: Config,
    model: rf.Module,
    extern_data: ExternData,
    stage: str,
    outputs: Sequence[str] = (),
    epoch: int | Callable[[], int] = 1,
) -> Graph:
    """The graph of the config's function `stage`, "train_step" or "forward_step". Each build calls that once.

    Outside a trace, that build computes at once, and so the function can read values.

    Each of `outputs` is one that the step marks, or a layer that it makes.
    """
    return Graph(
        extern_data,
        nodes=[],
        order=[],
        refs={},
        data_keys=[*extern_data, "seq_tag", "seq_idx"],
        needs_whole_sequences=True,
        rules=RULES,
        has_named_layers=False,
        program=_StepProgram(config, model, stage, outputs, epoch),
    )


def graph_of_parameters(config: Config, model: rf.Module, extern_data: ExternData, *, optional: bool) -> Graph:
    """A graph that has all parameters, and nothing else. With `optional`, a checkpoint may lack any of them."""

    def program(graph: Graph, batch: Mapping[str, tf.Tensor]) -> Network:
        layers = LayerGraph(model, {}, lambda key: extern_data.bind(batch)[key])
        with rf.use_config(config), layers.active():
            for parameter in model.parameters():
                layers.value_of(parameter)
        network = layers.assembly.finish(graph, ())
        for node in graph.nodes if optional else ():
            node.options["non_critical_for_restore"] = True
        return network

    return Graph(extern_data, [], [], {}, [], False, rules=RULES, has_named_layers=False, program=program)


class _StepProgram:
    def __init__(
        self, config: Config, model: rf.Module, stage: str, outputs: Sequence[str], epoch: int | Callable[[], int]
    ) -> None:
        self._epoch = epoch
        self._config, self._model, self._stage, self._wanted = config, model, stage, outputs
        self._function = _function(config, stage)
        self._replays = Replays()

    def __call__(self, graph: Graph, batch: Mapping[str, tf.Tensor]) -> Network:
        def read(key: str) -> Any:
            return graph.extern_data.bind(batch, [key])[key]

        layers: LayerGraph | EagerLayers
        if tf.executing_eagerly():
            templates = {key: graph.extern_data.as_bound(key) for key in (*graph.extern_data, "seq_tag", "seq_idx")}
            layers = EagerLayers(self._model, graph.extern_data.bind(batch), self._replays)
        else:
            templates = {key: graph.extern_data.as_bound(key) for key in graph.data_keys}
            layers = LayerGraph(self._model, templates, read, is_stepwise=graph.is_stepwise)
        context = RunCtx(
            stage=self._stage,
            train_flag=current_run().train,
            epoch=self._epoch,
            expected_outputs=self._expected_outputs(),
        )
        context.wanted_outputs = self._wanted
        with rf.use_config(self._config), layers.active(), running(context):
            inputs = rf.TensorDict({key: layers.input(key, like) for key, like in templates.items()})
            with policy_kept():
                if isinstance(layers, LayerGraph):
                    self._trace(inputs, layers)
                else:
                    self._function(model=self._model, extern_data=inputs)
            with located(self._stage):
                made = layers.top.layers if isinstance(layers, LayerGraph) else ()
                self._check(context, made, () if graph.is_stepwise else self._wanted)
            for name, loss in context.losses.items():
                layers.add_loss(name, loss)
            for name, output in context.outputs.data.items():
                layers.add_output(name, output)
        graph.marked_outputs = {
            name: Template(x.dims, x.dtype, sparse_dim=x.sparse_dim) for name, x in context.outputs.data.items()
        }
        return layers.assembly.finish(graph, graph.marked_outputs)

    def _trace(self, inputs: rf.TensorDict, layers: LayerGraph) -> None:
        """Call the step function for a graph. If it needs to run eagerly, this call leaves nothing behind in Python."""
        state = PythonState(self._model, self._function)
        try:
            self._function(model=self._model, extern_data=inputs)
            if layers.failure:
                raise layers.failure
            # PyTorch runs the step for each batch, so its authors count on counters and new draws.
            if self._config.settings.backend == "torch":
                remedy = "Use rf.get_run_ctx().step, an auxiliary rf.Parameter or rf.random_uniform."
                if name := state.advanced_iterator():
                    message = f"it takes from the iterator {name!r}, which a graph would hold fixed."
                    raise UserError(message, remedy, self._stage)
                if change := state.first_change():
                    raise EagerOnly(f"{change}, which a graph would hold fixed.", f"{change}.\n{remedy}", self._stage)
        except EagerOnly:
            state.restore()
            raise

    def _expected_outputs(self) -> rf.TensorDict | None:
        described = self._config.settings.model_outputs
        with located("config key 'model_outputs'"):
            return None if described is None else rf.TensorDict(described)

    def _check(self, context: RunCtx, layers: Collection[str], wanted: Sequence[str]) -> None:
        if self._stage == "train_step" and not context.losses:
            raise UserError("it marks no loss.", "Call mark_as_loss(name) on a tensor.")
        if self._stage == "forward_step":
            context.check_outputs_complete()
            if not context.outputs.data:
                raise UserError("it marks no output.", "Call mark_as_default_output() on a tensor.")
            for name in wanted:
                if name not in context.outputs and name not in layers:
                    raise UserError(f"it marks no output {name!r}.", suggest(name, context.outputs))


def _function(config: Config, key: str) -> Any:
    function = config.settings[key]
    if not callable(function):
        error = Unavailable if function is None else UserError
        raise error(f"the task needs a function here, not {function!r:.60}.", where=f"config key {key!r}")
    return function
