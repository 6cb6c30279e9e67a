"""The graph of a network that runs on whole inputs: an acoustic model, a language model or a complete search."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import tensorflow as tf

from returnn_tf.export.rasr.names import batch_major, named_outputs
from returnn_tf.export.rasr.options import GraphOptions
from returnn_tf.export.rasr.variables import GraphStore, node_name
from returnn_tf.export.stepping import LanguageModelStepper
from returnn_tf.network import Graph, Network
from returnn_tf.tensor import RunContext, batch_dim

__all__ = ["TRAIN_FLAG", "add_network", "results_of"]

TRAIN_FLAG = "global_tensor_train_flag/train_flag"

Named = dict[str, tf.Tensor]


def add_network(
    network: Graph,
    batch: Mapping[str, tf.Tensor],
    run: Callable[[bool], RunContext],
    store: GraphStore,
    options: GraphOptions,
) -> list[tf.Tensor]:
    """Fill the default graph, in the run contexts that `run(train)` makes. Returns all that a caller can compute.

    The graph is one step of a `LanguageModelStepper`, with a variable for each entry of the state, if there is any.
    """
    updates: list[tf.Operation] = []

    def built(inputs: Mapping[str, tf.Tensor], train: bool) -> Named:
        def outputs(context: RunContext, layers: Network) -> Named:
            updates.extend(variable.assign(x, read_value=False) for variable, x in context.updates if train)
            return results_of(network, context, layers, options.losses)

        def read(name: str) -> tf.Tensor:
            return store.state(name, stepper.state_spec[name].shape.as_list()[1:], per_epoch=False).value()

        stepper = LanguageModelStepper(network, lambda: run(train), outputs)
        with tf.name_scope("network"):
            results, changes = stepper.step_from(read, inputs)
            updates.extend(store.states[name].assign(x, read_value=False) for name, x in changes.items())
        return results

    results = _by_flag(batch, built) if options.train is None else built(batch, options.train)
    results = {name: tf.identity(x, name) for name, x in results.items()}
    for name, x in results.items():
        if name.startswith("objective/") and options.summaries_name:
            tf.compat.v1.summary.scalar(name, x)
    tf.group(updates, name="post_control_dependencies")
    tf.compat.v1.get_collection_ref("update_ops").extend(updates)
    tf.compat.v1.get_collection_ref("_RETURNN_state_vars").extend(store.states.values())
    return [*results.values(), *(update.inputs[1] for update in updates)]


def results_of(network: Graph, run: RunContext, layers: Network, with_losses: bool) -> Named:
    """The tensors that get names."""
    results = {}
    for scope, (name, x) in named_outputs(network, layers).items():
        results[f"{scope}/output_batch_major"] = batch_major(x)
        rows = x.with_dims([batch_dim, *filter(None, [x.beam_dim])])
        if x.time_dim and set(run.sizes(x.time_dim).dims) <= set(rows.dims):
            results[f"{scope}/output_lengths"] = batch_major(run.sizes(x.time_dim), rows)
        if scores := layers.scores(name):
            results[f"{scope}/output_scores"] = batch_major(scores, rows)
    if with_losses:
        scored = {name: loss.score for name, loss in run.losses.items() if loss.score is not None}
        results |= {f"objective/loss/{node_name(name)}": score for name, score in scored.items()}
        results["objective/objective"] = run.objective()
    return results


def _by_flag(batch: Mapping[str, tf.Tensor], built: Callable[[Mapping[str, tf.Tensor], bool], Named]) -> Named:
    """Build the network twice, and let a placeholder say which runs.

    Unlike `tf.cond`, a switch leaves each result a tensor that can be fetched without feeding what only others need.
    """
    flag = tf.compat.v1.placeholder_with_default(False, [], TRAIN_FLAG)
    sides = []
    for train in (False, True):
        with tf.control_dependencies([tf.identity(tf.raw_ops.Switch(data=flag, pred=flag)[train])]):
            sides.append({name: tf.identity(x) for name, x in built(batch, train).items()})
    return {name: tf.raw_ops.Merge(inputs=[side[name] for side in sides if name in side]).output for name in sides[0]}
