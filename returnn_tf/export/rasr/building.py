"""Build a config's model into a plain graph with the saver and the collections that RASR looks for."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Any

import tensorflow as tf
import tree

from returnn_tf import native_ops
from returnn_tf.base.errors import UserError
from returnn_tf.engine.inference_target import inference_target
from returnn_tf.engine.model import ModelRuntime, run_context, trace
from returnn_tf.export.portability import ops_watched
from returnn_tf.export.rasr.names import echo_inputs, placeholders
from returnn_tf.export.rasr.networks import add_network
from returnn_tf.export.rasr.options import GraphOptions
from returnn_tf.export.rasr.steps import add_decoder
from returnn_tf.export.rasr.variables import GraphStore, Rewiring, assignments
from returnn_tf.export.stepping.building import templates_of
from returnn_tf.export.stepping.cutting import crossings, needed_by, reached_from
from returnn_tf.network import Graph, Mode, ShapeStore

__all__ = ["BuiltGraph", "build_graph"]

STATE_VARS = "_RETURNN_state_vars"


@dataclasses.dataclass(frozen=True)
class BuiltGraph:
    """`params` are names in the graph, by those in a checkpoint. `description` is a step-by-step graph's JSON."""

    meta: tf.compat.v1.MetaGraphDef
    params: dict[str, str]
    description: dict[str, Any] | None
    libraries: list[str]
    outputs: list[tf.Tensor]

    @property
    def state_vars(self) -> list[str]:
        found = self.meta.collection_def.get(STATE_VARS)
        return [name.removesuffix(":0") for name in found.node_list.value] if found else []

    @property
    def layer_vars(self) -> list[str]:
        """What upstream lists as the model's parameters: these, and the state that layers keep."""
        return sorted([*self.params.values(), *([] if self.description else self.state_vars)])


def build_graph(model: ModelRuntime, options: GraphOptions, *, has_saver: bool = True) -> BuiltGraph:
    """With `has_saver`, the graph may count on its own saver to bring in the parameters."""
    network, rewiring, description = options.resolve(model), Rewiring(), None
    store = GraphStore(_names_in_training(model, network))
    packs = has_saver and options.for_cpu and options.train is False and not options.decoder and _keeps_state(network)
    target = inference_target(model.config, ops="rasr", device="cpu" if options.for_cpu else "gpu")
    target = dataclasses.replace(target, keeps_packed_weights=target.keeps_packed_weights or packs)
    with tf.Graph().as_default() as graph, ops_watched(target):
        batch = placeholders(templates_of(network))
        step = tf.compat.v1.train.create_global_step()

        def run(train: bool) -> Any:
            return run_context(model.config, network, store, train=train, step=step.value(), target=target)

        results: list[tf.Tensor] = []
        if options.decoder:
            description = add_decoder(network, batch, lambda: run(False), options)
        else:
            results = add_network(network, batch, run, store, options)
        echo_inputs(network, batch)
        if options.summaries_name:
            _add_summaries(store.params, options.summaries_name)
        saver = tf.compat.v1.train.Saver({**store.params, "global_step": step}, max_to_keep=None)
        if packs:
            _prepare_on_restore(graph, saver, store, results, rewiring)
        meta = saver.export_meta_graph(clear_devices=True)
    rewiring.apply(meta.graph_def)
    libraries = _libraries(meta.graph_def)
    if description:
        restore = {"op": meta.saver_def.restore_op_name, "filename": meta.saver_def.filename_tensor_name}
        description |= {"restore": restore, "required_libraries": libraries}
    return BuiltGraph(
        meta, {name: param.op.name for name, param in store.params.items()}, description, libraries, results
    )


def _layers(network: Graph) -> list[Mapping[str, Any]]:
    return [node.options for node in network.nodes]


def _keeps_state(network: Graph) -> bool:
    """Such a model gets a few frames in each call, so that it pays to keep its weights packed."""
    return any("keep_over_epoch" in str(options.get("initial_state")) for options in _layers(network))


def _names_in_training(model: ModelRuntime, network: Graph) -> list[str]:
    """A learned first state has another name in a loop than outside, and training may have moved its cell out."""
    if not any("var" in tree.flatten(options.get("initial_state")) for options in _layers(network)):
        return []
    store = ShapeStore()
    with contextlib.suppress(UserError):  # A config for recognition only may fail in any way in training.
        trace(model.config, model.resolve(Mode(), train=True), store, lambda run, built: (), train=True)
    return list(store.shapes)


def _add_summaries(params: Mapping[str, tf.Variable], name: str) -> None:
    """The root mean square of each parameter, and whatever the losses and the config's code have added."""
    for key, param in params.items():
        tf.compat.v1.summary.scalar(f"rms/{key}", tf.sqrt(tf.reduce_mean(tf.square(param))))
    tf.identity(tf.compat.v1.summary.merge_all(), name)


def _prepare_on_restore(
    graph: tf.Graph, saver: tf.compat.v1.train.Saver, store: GraphStore, results: list[tf.Tensor], rewiring: Rewiring
) -> None:
    """Let the restore op compute, once, what depends on parameters alone."""
    restore = graph.get_operation_by_name(saver.saver_def.restore_op_name)
    restored = {assign.inputs[0].op: assign.inputs[1] for assign in restore.control_inputs}
    inputs = [op.outputs[0] for op in graph.get_operations() if op.type == "Placeholder"]
    changing = [*inputs, *(state.handle for state in store.states.values())]
    params = [param.handle for param in store.params.values()]
    values = rewiring.through_variables(crossings(graph, results, changing, params), "prepared/value_")
    for op in needed_by(value for _, value in values) & reached_from(graph, params):
        for index, tensor in enumerate(op.inputs):
            if tensor.op.type == "ReadVariableOp":
                rewiring.inputs[op, index] = restored[tensor.op.inputs[0].op]
    rewiring.waits[restore] = assignments("prepared/assign_all", values)


def _libraries(graph_def: tf.compat.v1.GraphDef) -> list[str]:
    nodes = [*graph_def.node, *(node for function in graph_def.library.function for node in function.node_def)]
    return [str(native_ops.library_path())] if any(node.op.startswith("Returnn") for node in nodes) else []
