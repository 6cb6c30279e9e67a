"""The signatures that run a whole network: `serving_default` and `search`."""

from __future__ import annotations

import copy
import functools
from collections.abc import Sequence
from typing import Any, Literal

import tensorflow as tf

from returnn_tf.base.errors import Unavailable
from returnn_tf.base.settings import Settings
from returnn_tf.datasets import Dataset, Vocabulary
from returnn_tf.decoding.words import lexicon_of
from returnn_tf.engine.ctc_output import find_ctc
from returnn_tf.engine.ctc_search import UnknownLabels, ctc_graph
from returnn_tf.engine.inference import fetch_hypotheses
from returnn_tf.engine.inference_target import inference_target
from returnn_tf.engine.model import ModelRuntime, Step, lowered
from returnn_tf.engine.networks import default_outputs
from returnn_tf.engine.search_fusion import fusion_keys
from returnn_tf.engine.searches import search_graph
from returnn_tf.engine.vocabularies import fitting, target_of, vocabulary_of
from returnn_tf.export.portability import ops_watched
from returnn_tf.export.signatures.padding import as_from_dataset, zero_padded
from returnn_tf.export.signatures.signature import Function, Signature, Tensors, on_arrays
from returnn_tf.layers.search.choice import beam_size_of
from returnn_tf.layers.search.transducer import find_transducer_search
from returnn_tf.network import Graph, Mode, Network
from returnn_tf.tensor import RunContext, Target, feed_spec, lengths_key

__all__ = ["NetworkSignatures", "Ops", "output_key"]

Ops = Literal["native", "stock", "onnx"]


class NetworkSignatures:
    """Traces `model` with the `ops` of a `Target`. The `dataset` may know the vocabularies.

    With `needs_forward`, the CTC output of an rf model stands in for a `forward_step` that the config lacks.
    """

    def __init__(self, model: ModelRuntime, dataset: Dataset | None, ops: Ops, needs_forward: bool = False) -> None:
        self._needs_forward = needs_forward
        self.model, self.ops = model.stateless(), ops
        self._settings = settings = model.config.settings
        self._dataset = dataset
        self._search_layers = settings.search_output_layer if settings.is_set(Settings.search_output_layer) else []
        self.lexicon: Vocabulary | None = None  # if a signature gives its words, and not labels
        self._by_outputs: dict[tuple[Any, ...], Signature] = {}

    def target(self, graph: Graph | None = None) -> Target:
        return inference_target(self.model.config, graph, ops=self.ops)

    def forward_graph(self) -> tuple[Graph, list[str]]:
        """What `task = "forward"` builds, and the layers that the config names for it."""
        settings = self._settings
        if self._needs_forward and self.model.module is not None and not settings.forward_step:
            ctc = find_ctc(self.model)
            if ctc and not ctc.options.get("labels_skip_blank"):  # RASR's configs take the blank from the loss.
                return ctc_graph(self.model), ["log_probs"]
        layers = settings.forward_output_layer.split(",") if settings.is_set(Settings.forward_output_layer) else []
        return self._resolved(Mode(losses=False, search=settings.forward_use_search), layers), layers

    def forward(self) -> Signature:
        """What `task = "forward"` computes."""
        return self._signature(*self.forward_graph())

    def search(self) -> Signature:
        """What `task = "search"` computes."""
        return self._signature(self._search_graph, self._search_layers, self.decodes_ctc() or self.is_fused())

    def can_search(self) -> bool:
        """Whether the config names a search's output, or the default outputs come from a search."""
        if self._search_layers:
            return True
        try:
            graph = self._lowered_search
        except UnknownLabels:
            return False
        except Unavailable:
            if self._settings.forward_output_layer == "output":
                raise
            return False  # Such a network need not have a layer "output".
        has_beam = any(map(beam_size_of, graph.nodes)) or "scores" in graph.output_names
        return has_beam or self.decodes_ctc() or self.is_transducer()

    def is_transducer(self) -> bool:
        """Whether the search is a transducer's, which has no steps to export, and no output but its hypotheses."""
        return bool(find_transducer_search(self._lowered_search))

    def is_fused(self) -> bool:
        """Whether config keys add scores to the search. The other signatures would lack those."""
        return bool(fusion_keys(self._settings))

    def decodes_ctc(self) -> bool:
        """Whether the search is that of CTC, which has no steps to export."""
        return any(node.spec.name == "ctc_search" for node in self._lowered_search.nodes)

    @functools.cached_property
    def _search_graph(self) -> Graph:
        default = default_outputs(self.model.config)
        names = self._search_layers or (["output"] if default is None else default)
        return search_graph(self.model, names, dataset=self._dataset)

    @functools.cached_property
    def _lowered_search(self) -> Graph:
        return lowered(self.model.config, self._search_graph)

    def _resolved(self, mode: Mode, layers: Sequence[str]) -> Graph:
        default = default_outputs(self.model.config)
        return self.model.resolve(mode, layers or (["output"] if default is None else default))

    def _signature(self, graph: Graph, layers: Sequence[str], adds_search: bool = False) -> Signature:
        """Of the `layers` or, without any, of all outputs of `graph`. What no mode changes is traced only once."""
        key = (*layers, adds_search, *graph.nodes)
        if key not in self._by_outputs:
            self._by_outputs[key] = self._traced(graph, layers)
        return self._by_outputs[key]

    def _traced(self, graph: Graph, layers: Sequence[str]) -> Signature:
        for node in (node for node in graph.nodes if node.spec.name == "hdf_dump"):
            raise Unavailable("it writes a file through Python, and that cannot be exported.", where=node.where)
        vocabularies: dict[str, Vocabulary] = {}

        def compiled(target: Target) -> Step:
            own = copy.copy(graph)  # A build may fill it in.
            return self.model.compile(own, functools.partial(self._fetch, own, layers, vocabularies), target=target)

        with ops_watched(target := self.target(graph)):
            exported = compiled(target)
        own_target = inference_target(self.model.config, graph)
        engine = functools.cache(
            lambda: on_arrays(self._function(exported if target == own_target else compiled(own_target)))
        )
        templates, function = exported.templates, self._function(exported)
        return Signature(
            feed_spec(templates),
            lambda inputs: function(as_from_dataset(inputs, templates)),
            lambda arrays: engine()(arrays),
            templates,
            vocabularies=vocabularies,
        )

    def _function(self, step: Step) -> Function:
        return lambda batch: step.function(batch, tf.constant(self.model.steps_done, tf.int64))[1]

    def _fetch(
        self, graph: Graph, layers: Sequence[str], found: dict[str, Vocabulary], run: RunContext, network: Network
    ) -> Tensors:
        names = {layer: layer if index else "output" for index, layer in enumerate(layers)}
        if not layers:
            names = {name: name for name in graph.output_names}
        elif "output" in layers[1:]:
            names = {layer: layer for layer in layers}
        outputs = {}
        for layer, name in names.items():
            values, lengths, scores = hypotheses = fetch_hypotheses(run, network, graph, layer)
            outputs[name] = zero_padded(values, lengths)
            outputs |= {lengths_key(name, index): each for index, each in enumerate(lengths)}
            if hypotheses.has_scores:
                outputs[output_key(name, "scores")] = scores
            labels, rows = network[layer].sparse_dim, 2 if hypotheses.has_beam else 1
            own = labels and vocabulary_of(target_of(graph, layer), self.model.extern_data, self._dataset)
            vocabulary = lexicon_of(labels) or own
            is_sentence = values.shape.rank == rows + len(lengths) <= rows + 1
            if labels and vocabulary and fitting(vocabulary, labels.size) and is_sentence:
                found[name] = vocabulary
            self.lexicon = lexicon_of(labels) or self.lexicon
        return outputs


def output_key(output: str, part: str) -> str:
    """The name of something that goes with an output: "scores" for the main one, and else "NAME_scores"."""
    return part if output == "output" else f"{output}_{part}"
