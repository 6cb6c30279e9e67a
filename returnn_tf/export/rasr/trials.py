"""What a compiled graph is tried on, and what the model itself gives for that."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import tree

from returnn_tf.base.errors import located
from returnn_tf.engine.inference_target import inference_target
from returnn_tf.engine.model import ModelRuntime, trace
from returnn_tf.export.rasr.building import BuiltGraph
from returnn_tf.export.rasr.names import batch_major, input_names, named_outputs
from returnn_tf.export.rasr.networks import TRAIN_FLAG, results_of
from returnn_tf.export.rasr.options import GraphOptions
from returnn_tf.export.stepping.building import templates_of
from returnn_tf.export.stepping.language_model import KEEP_HINT, counters_of
from returnn_tf.export.stepping.own_search import forced_trial, own_search
from returnn_tf.export.verification import (
    Arrays,
    Trial,
    real_parts,
    trials_on_batches,
)
from returnn_tf.network import SEARCH, Graph, Network, VariableStore
from returnn_tf.network.params import empty_state
from returnn_tf.tensor import RunContext, Tensor, feed_spec, lengths_key, ops
from returnn_tf.tensor.run import Initializer, dtype_of

__all__ = ["TrialStore", "trials_for"]

_SUBJECT = "the compiled graph"


class TrialStore(VariableStore):
    """Initial values, but none that are all alike, so that no parameter can go missing unnoticed. It keeps no state."""

    def get(self, name: str, shape: Sequence[int], initializer: Initializer, trainable: bool) -> tf.Variable:
        def varied(shape: Sequence[int], random: np.random.Generator) -> np.ndarray:
            values = initializer(shape, random)
            return values + random.uniform(0, 0.2, shape) if values.size and values.min() == values.max() else values

        return super().get(name, shape, varied if dtype_of(initializer).is_floating else initializer, trainable)

    def state(self, name: str, size: int | Sequence[int | None], per_epoch: bool) -> tf.Tensor:
        return empty_state(size)


def trials_for(model: ModelRuntime, options: GraphOptions, built: BuiltGraph, store: TrialStore) -> list[Trial]:
    """The trials on random batches. Making them fills `store` with the parameters that the graph must restore."""
    if not options.decoder:
        flags = [False, True] if options.train is None else [options.train]
        graph = options.resolve(model)
        return [trial for train in flags for trial in _network_trials(model, graph, options, built, store, train)]
    trials = _decoder_trials(model, options, built, store)
    if names := options.side_outputs(model):
        trials += _network_trials(model, model.resolve(SEARCH, names), options, built, store, False)
    return trials


def _traced(model: ModelRuntime, graph: Graph, store: TrialStore, fetch: Any, train: bool) -> Callable[[Arrays], Any]:
    more_keys = graph.extern_data if not graph.data_keys else ()
    target = None if train else inference_target(model.config, graph)
    step = trace(model.config, graph, store, fetch, train=train, more_keys=more_keys, target=target)
    keys = feed_spec(step.templates)
    return lambda batch: step.function({key: tf.constant(batch[key]) for key in keys}, tf.constant(0, tf.int64))[1]


def _network_trials(
    model: ModelRuntime, graph: Graph, options: GraphOptions, built: BuiltGraph, store: TrialStore, train: bool
) -> list[Trial]:
    keeps_state, framewise = bool(built.state_vars) and not options.decoder, {}

    def fetch(run: RunContext, network: Network) -> Any:
        real = {}
        for scope, (name, x) in named_outputs(graph, network).items():
            padded = ops.padded_dims(x.dims)
            real[f"{scope}/output_batch_major"] = batch_major(
                ops.sequence_mask(*padded) if padded else Tensor(tf.constant(True)), x
            )
            if name == "output" and len(x.dims) == 3 and not x.beam_dim:
                framewise[f"{scope}/output_batch_major"] = x.time_dim
        return results_of(graph, run, network, options.losses), real

    function = _traced(model, graph, store, fetch, train)
    templates = templates_of(graph)
    names = {key: f"{name}:0" for key, name in input_names(templates).items()}
    counters = counters_of(templates) if keeps_state else []
    own = [f"{node.name}:0" for node in built.meta.graph_def.node if node.op == "Placeholder"]
    histories = [name for name in own if name not in names.values()] + [names[key] for key in counters]
    words = [key for key in graph.data_keys if templates[key].sparse_dim and templates[key].time_dim]

    def trials(batch: Arrays) -> list[Trial]:
        batch = batch | {key: 0 * batch[key] for key in counters}
        expected, real = tree.map_structure(np.asarray, function(batch))
        if not all(x.size for x in expected.values()):
            return []
        feeds = {names[key]: x for key, x in batch.items()}
        feeds |= dict.fromkeys(histories, np.zeros(len(next(iter(batch.values()))), np.int32))
        feeds |= {f"{TRAIN_FLAG}:0": np.array(train)} if options.train is None else {}
        view = real_parts(real, expected)
        found = [Trial(_SUBJECT, "at_once", {"feeds": feeds, "names": list(expected)}, view(expected), view)]
        if keeps_state and len(words) == 1 and not train:
            given = {"words": names[words[0]], "lengths": names[lengths_key(words[0])], "histories": histories}
            for name in (name for name, dim in framewise.items() if dim is templates[words[0]].time_dim):
                view, arguments = real_parts(real, [name]), {"feeds": feeds, "name": name, **given}
                found.append(
                    Trial(f"{_SUBJECT} in two calls", "in_two_calls", arguments, view(expected), view, KEEP_HINT)
                )
        return found

    with located(_SUBJECT):
        return trials_on_batches(trials, templates)


def _decoder_trials(model: ModelRuntime, options: GraphOptions, built: BuiltGraph, store: TrialStore) -> list[Trial]:
    assert built.description
    templates, search = templates_of(options.resolve(model)), own_search(model, store, options.decoder)
    names, fed = input_names(templates), feed_spec({key: templates[key] for key in built.description["inputs"]})

    def trials(batch: Arrays) -> list[Trial]:
        feeds = {f"{names[key]}:0": batch[key] for key in fed}
        return [forced_trial(f"{_SUBJECT}'s decoder", {"feeds": feeds}, search(batch))]

    with located(_SUBJECT):
        return trials_on_batches(trials, templates)
