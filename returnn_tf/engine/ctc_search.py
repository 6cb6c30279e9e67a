"""The graph of a search: the model's own, or else one that decodes its CTC output."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

import returnn_tf.frontend as rf
from returnn_tf.base.errors import Unavailable
from returnn_tf.datasets import Dataset, Vocabulary
from returnn_tf.decoding.ctc import beam_size_for
from returnn_tf.decoding.ctc_decoder import CtcDecoder
from returnn_tf.decoding.words import NO_WORDS, WordOptions, refuse_word_keys
from returnn_tf.engine.ctc_output import CtcOutput, find_ctc
from returnn_tf.engine.model import ModelRuntime
from returnn_tf.engine.stages import config_layers
from returnn_tf.engine.vocabularies import target_of, vocabulary_of
from returnn_tf.frontend.lowering.steps import RULES
from returnn_tf.frontend.modules.ctc import search_classes
from returnn_tf.layers.search.choice import beam_size_of
from returnn_tf.network import SEARCH, Graph, Mode, Network, build_on, resolve
from returnn_tf.network.graph import Node, Ref

__all__ = ["UnknownLabels", "ctc_decoder", "ctc_graph", "graph_with_ctc_searches"]

_BLANK_LABELS = "<blank>", "<blk>"


class UnknownLabels(Unavailable):
    """The model has a CTC loss, but which label each of its classes stands for cannot be told."""


def graph_with_ctc_searches(
    model: ModelRuntime,
    names: Sequence[str],
    mode: Mode = SEARCH,
    *,
    dumps: bool = False,
    dataset: Dataset | None = None,
) -> Graph:
    """The graph that gives the outputs `names` in a search. One that holds CTC's scores gives their n-best lists.

    For rf, no `names` means all that `forward_step` marks. The `dataset` may know what the labels spell.
    """
    searches = _Searches(model, dataset, only_log_probs=False)
    if model.module is not None:
        return _graph_of_module(searches, names)
    layers = _layers(model)
    found = {name: ctc for name in names if (ctc := _ctc_of_layer(model, name, layers))}
    if not found:
        graph = model.resolve(mode, names, dumps=dumps)
        if not _own_searches(graph):
            refuse_word_keys(model.config.settings)
        return graph
    entries = {_search_name(name): searches.entry(ctc) for name, ctc in found.items()}
    own = [name for name in names if name not in found]
    graph = model.resolve(mode, [*own, *entries], dumps=dumps, more_layers=entries)
    for name, ctc in found.items():
        graph.refs[name], graph.ctc_targets[name] = graph.refs.pop(_search_name(name)), ctc.target
    return graph


def ctc_graph(model: ModelRuntime) -> Graph:
    """The graph whose output "log_probs" has the CTC output, normalised, and with class i for label i."""
    searches = _Searches(model, None, only_log_probs=True)
    if model.module is not None:
        return _graph_of_module(searches, ["output"])
    name, layers = model.config.settings.search_output_layer[0], _layers(model)
    if name in layers and (own := _own_searches(graph := model.resolve(SEARCH, [name]))):
        graph = model.resolve(SEARCH, [name := own[-1].path])
        searches.note(own[-1].options, target_of(graph, name))
    elif ctc := find_ctc(model) or _ctc_of_layer(model, "output", layers):
        name = _search_name("output")
        graph = model.resolve(SEARCH, [name], more_layers={name: searches.entry(ctc)})
    else:
        raise _no_ctc()
    graph.refs = {"log_probs": Ref(graph.refs[name].node, "log_probs")}
    return searches.described(graph)


def ctc_decoder(model: ModelRuntime, graph: Graph, vocabulary: Vocabulary | None, num_classes: int) -> CtcDecoder:
    """The model's search, for the arrays that `graph` gives. That is a `ctc_graph`, and has been built once."""
    given, settings = graph.ctc_options, model.config.settings
    options = WordOptions(**{name: given.get(name) for name in vars(NO_WORDS)}).completed(settings)
    return CtcDecoder(
        given.get("vocab") or vocabulary,
        num_classes,
        -1 if given.get("labels_skip_blank") else given["blank_index"],
        beam_size=beam_size_for(given.get("beam_size"), options, settings),
        beam_threshold=given.get("beam_threshold"),
        label_loop=given.get("label_loop", True),
        options=options,
    )


class _Searches:
    """Gives the options of the searches that a graph gets, and notes what the graph has to tell about them.

    With `only_log_probs` the search just normalises the scores, and nobody reads its hypotheses.
    """

    def __init__(self, model: ModelRuntime, dataset: Dataset | None, *, only_log_probs: bool) -> None:
        self.model, self.only_log_probs, self._dataset = model, only_log_probs, dataset
        self._targets: dict[str, str] = {}
        self._noted: dict[str, Any] = {}

    def options(self, ctc: CtcOutput, name: str = "output") -> dict[str, Any]:
        """Those of the layer `ctc_search` that gives the output `name`."""
        options, blank = dict(ctc.options), _given_blank(self.model)
        if blank is not None:
            options["blank_index"] = blank
        elif not ctc.is_searchable:
            raise UnknownLabels(
                f"the labels of the CTC loss are computed from {ctc.target!r}, so its classes may mean other labels.",
                "Set 'ctc_blank_index' if class i is label i. Otherwise write the search with ctc_search.",
            )
        self.note(options, ctc.target, name)
        if self.only_log_probs:
            return options | vars(NO_WORDS) | {"beam_size": 1}
        has_words = WordOptions().completed(self.model.config.settings).in_use
        return options | ({"vocab": self._vocabulary(ctc.target)} if has_words else {})

    def entry(self, ctc: CtcOutput) -> dict[str, Any]:
        return {"class": "ctc_search", "from": ctc.layer, **self.options(ctc)}

    def note(self, options: Mapping[str, Any], target: str, name: str = "output") -> None:
        self._noted.update({"blank_index": -1, **options})
        self._targets["log_probs" if self.only_log_probs else name] = target

    def described(self, graph: Graph) -> Graph:
        """`graph`, which from now on shares the notes."""
        graph.ctc_targets, graph.ctc_options = self._targets, self._noted
        return graph

    def _vocabulary(self, key: str) -> Vocabulary | None:
        if vocabulary := vocabulary_of(key, self.model.extern_data, self._dataset):
            return vocabulary
        labels = self.model.labels.recorded().get(key)
        return Vocabulary.create_vocab_from_labels(labels) if labels else None


def _own_searches(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.spec.name == "ctc_search"]


def _search_name(name: str) -> str:
    return name.replace("/", "_").replace(":", "_") + "_ctc_search"


def _layers(model: ModelRuntime) -> Mapping[str, Any]:
    return model.stage.layers or config_layers(model.config, "network")


def _no_ctc() -> Unavailable:
    return Unavailable("the model has no CTC loss.", "For a CTC model without its loss, set 'ctc_blank_index'.")


def _ctc_of_layer(model: ModelRuntime, name: str, layers: Mapping[str, Any]) -> CtcOutput | None:
    """A network without a layer "output" has its CTC output, if any, under that name."""
    if name == "output" and name not in layers:
        return find_ctc(model)
    graph = model.resolve(SEARCH, [name])
    if any(beam_size_of(node) or node.spec.name.endswith(("_search", "transducer")) for node in graph.nodes):
        return None
    ctc, blank = None if model.config.settings.compiled_from_rf else find_ctc(model, name), _given_blank(model)
    if not ctc and blank is not None and name == model.config.settings.search_output_layer[0]:
        return CtcOutput(name, model.extern_data.default_target, {"blank_index": blank})
    return ctc


def _given_blank(model: ModelRuntime) -> int | None:
    return model.config.settings.ctc_blank_index


def _graph_of_module(searches: _Searches, names: Sequence[str]) -> Graph:
    """What `forward_step` marks shows only when it runs. Without a search or a CTC output, `train_step` serves."""
    model = searches.model
    name, ctc = next(iter(names), "output"), functools.cache(lambda: find_ctc(model))
    if not model.config.settings.forward_step:
        if name == "output" and (found := ctc()):
            return _graph_of_train_step(searches, found)
        return model.resolve(SEARCH, names)  # That says what is missing.
    with model.config.temporarily(forward_step=_DecodingStep(searches, name, ctc)):
        graph = searches.described(model.resolve(SEARCH, [] if searches.only_log_probs else names))
    forward = graph.program

    def program(graph: Graph, batch: Mapping[str, tf.Tensor]) -> Network:
        assert forward
        try:
            return forward(graph, batch)
        except _UseTrainStep as use:
            trained = _graph_of_train_step(searches, use.ctc)
            graph.nodes, graph.order, graph.refs = trained.nodes, trained.order, trained.refs
            graph.data_keys = trained.data_keys
            return build_on(trained, batch, trained.data_keys)

    graph.program = program
    return graph


def _graph_of_train_step(searches: _Searches, ctc: CtcOutput) -> Graph:
    """Of all that `train_step` computes, only what leads to the logits."""
    name = _search_name("output")
    graph = resolve({**(ctc.entries or {}), name: searches.entry(ctc)}, searches.model.extern_data, SEARCH, [name])
    search = graph.refs[name].node
    graph.refs = {"log_probs": Ref(search, "log_probs")} if searches.only_log_probs else {"output": Ref(search)}
    graph.rules, graph.has_named_layers = RULES, False
    return searches.described(graph)


class _UseTrainStep(Exception):
    """`forward_step` marks nothing to decode, but `train_step` has a CTC loss."""

    def __init__(self, ctc: CtcOutput) -> None:
        self.ctc = ctc


class _DecodingStep:
    """The config's `forward_step`, followed by a search if it marks CTC's scores, and not labels, as `name`."""

    def __init__(self, searches: _Searches, name: str, ctc: Callable[[], CtcOutput | None]) -> None:
        self._searches, self._model, self._name, self._ctc = searches, searches.model, name, ctc
        self.__wrapped__ = self._model.config.settings.forward_step

    def __call__(self, *, model: rf.Module, extern_data: rf.TensorDict) -> None:
        self.__wrapped__(model=model, extern_data=extern_data)
        context = rf.get_run_ctx()
        if self._searches.only_log_probs and context.ctc_searches:
            self._searches.note(context.ctc_searches[-1][1], self._model.extern_data.default_target)
        else:
            self._add_search(context)
        if not context.ctc_searches:
            refuse_word_keys(self._model.config.settings)
        elif self._searches.only_log_probs:
            context.expected_outputs, context.outputs.data = None, {"log_probs": context.ctc_searches[-1][0]}

    def _add_search(self, context: rf.RunCtx) -> None:
        marked = context.outputs.data
        own = [marked[self._name]] if self._name in marked else list(marked.values()) if self._name == "output" else []
        if self._searches.only_log_probs:
            own = list(marked.values())
        elif not own or not all(rf.is_float_dtype(x.dtype) for x in own):
            return
        frames = [x for x in own if rf.is_float_dtype(x.dtype) and _time_and_classes(x)]
        for x in frames:
            if ctc := self._ctc_of(x, is_alone=len(own) == 1):
                context.expected_outputs, context.outputs.data = None, self._decoded(x, ctc)
                return
        if self._name == "output" and (ctc := self._ctc()):
            raise _UseTrainStep(ctc)
        if self._searches.only_log_probs:
            raise _no_ctc()

    def _ctc_of(self, x: rf.Tensor, is_alone: bool) -> CtcOutput | None:
        """By the key `ctc_blank_index`, or the loss or, in a config that cannot train, the target's labels."""
        extern_data, size = self._model.extern_data, _time_and_classes(x)[1].dimension
        target, blank = extern_data.default_target, _given_blank(self._model)
        labels = extern_data[target].sparse_dim if target in extern_data else None
        if blank is None and self._model.config.settings.train_step:
            ctc = self._ctc()
            return ctc if ctc and ctc.num_classes == size else None
        if blank is None and labels and labels.size == size - 1:
            blank = -1
        if blank is None and labels and labels.vocab and labels.size == size:
            blank = next((labels.vocab.ids[label] for label in _BLANK_LABELS if label in labels.vocab.ids), None)
        fits = is_alone or (labels and labels.size in (size, size - 1))
        return CtcOutput("", target, {"blank_index": blank}) if blank is not None and fits else None

    def _decoded(self, x: rf.Tensor, ctc: CtcOutput) -> dict[str, rf.Tensor]:
        time, classes = _time_and_classes(x)
        options = self._searches.options(ctc, self._name)
        options.update(input_type="auto", axis=time, class_dim=classes)
        words = WordOptions(**{name: options.pop(name, None) for name in vars(NO_WORDS)})
        found = search_classes(x, words, vocab=options.pop("vocab", None) or classes.vocab, **options)
        return {self._name: found.labels, "scores": found.scores}


def _time_and_classes(x: rf.Tensor) -> tuple[rf.Dim, ...]:
    """Empty unless `x` has one number for each sequence, frame and class."""
    own = sorted((dim for dim in x.dims if not dim.is_batch), key=lambda dim: dim.size is not None)
    return tuple(own) if [dim.size is None for dim in own] == [True, False] and len(x.dims) == 3 else ()
