"""The graph of a model's search, for the task, the Python API and the exports alike."""

from __future__ import annotations

from collections.abc import Sequence

from returnn_tf.datasets import Dataset
from returnn_tf.engine.ctc_search import graph_with_ctc_searches
from returnn_tf.engine.model import ModelRuntime
from returnn_tf.engine.search_fusion import fused_layers, fusion_keys, offering_keys
from returnn_tf.engine.train_step_search import ctc_graph_with_lm, trains_transducer, transducer_graph
from returnn_tf.engine.vocabularies import target_of
from returnn_tf.layers.search.transducer import find_transducer_search
from returnn_tf.network import SEARCH, Graph, Mode

__all__ = ["search_graph"]


def search_graph(
    model: ModelRuntime,
    names: Sequence[str],
    mode: Mode = SEARCH,
    *,
    dumps: bool = False,
    dataset: Dataset | None = None,
) -> Graph:
    """The graph that gives the outputs `names` in a search, with the scores that the config's keys add.

    A CTC model or a transducer that spells out no search gets one. For rf, no `names` means all that `forward_step`
    marks. The `dataset` may know what the labels spell.
    """

    def plain() -> Graph:
        return graph_with_ctc_searches(model, names, mode, dumps=dumps, dataset=dataset)

    def of_module() -> Graph:
        if set(names) <= {"output"} and trains_transducer(model):
            return transducer_graph(model)
        graph = plain()
        return (
            ctc_graph_with_lm(model, graph) if model.config.settings.search_neural_lm and not graph.program else graph
        )

    if model.module is not None:
        return offering_keys(model, of_module)
    graph = plain()
    if fusion_keys(model.config.settings):
        paths = {name: repr(graph.refs[name]) if name in graph.ctc_targets else name for name in names}
        targets, more = graph.ctc_targets, fused_layers(model, graph)
        graph = model.resolve(mode, list(paths.values()), dumps=dumps, more_layers=more)
        graph.ctc_targets = targets
        for name, path in paths.items():
            graph.refs[name] = graph.refs.pop(path)
    if (node := find_transducer_search(graph)) and node.path in names:
        graph.ctc_targets[node.path] = target_of(graph, node.path)
    return graph
