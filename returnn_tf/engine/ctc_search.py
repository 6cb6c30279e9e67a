"""The graph of a search: the model's own, or else one that decodes its CTC output."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

import returnn_tf.frontend as rf
from returnn_tf.base.errors import Unavailable
from returnn_tf.engine.ctc_output import CtcOutput, find_ctc
from returnn_tf.engine.model import ModelRuntime
from returnn_tf.engine.stages import config_layers
from returnn_tf.frontend.lowering.steps import RULES
from returnn_tf.frontend.modules.ctc import search_with_log_probs
from returnn_tf.layers.search.choice import beam_size_of
from returnn_tf.network import SEARCH, Graph, Mode, Network, build_on, resolve
from returnn_tf.network.graph import Ref

__all__ = ["UnknownLabels", "ctc_graph", "search_graph"]

_BLANK_LABELS = "<blank>", "<blk>"


class UnknownLabels(Unavailable):
    """The model has a CTC loss, but which label each of its classes stands for cannot be told."""


def search_graph(model: ModelRuntime, names: Sequence[str], mode: Mode = SEARCH, *, dumps: bool = False) -> Graph:
    """The graph that gives the outputs `names` in a search. One that holds CTC's scores gives their n-best lists.

    For rf, no `names` means all that `forward_step` marks.
    """
    if model.module is not None:
        return _graph_of_module(model, names, with_log_probs=False)
    layers = _layers(model)
    found = {name: ctc for name in names if (ctc := _ctc_of_layer(model, name, layers))}
    if not found:
        return model.resolve(mode, names, dumps=dumps)
    searches = {_search_name(name): _entry(model, ctc) for name, ctc in found.items()}
    own = [name for name in names if name not in found]
    graph = model.resolve(mode, [*own, *searches], dumps=dumps, more_layers=searches)
    for name, ctc in found.items():
        graph.refs[name], graph.ctc_targets[name] = graph.refs.pop(_search_name(name)), ctc.target
    return graph


def ctc_graph(model: ModelRuntime) -> Graph:
    """The graph whose output "log_probs" has the CTC output, normalised, and with class i for label i.

    `find_ctc(model).blank_index` is its blank, unless the config sets `ctc_blank_index`.
    """
    if model.module is not None:
        return _graph_of_module(model, ["output"], with_log_probs=True)
    if not (ctc := find_ctc(model) or _ctc_of_layer(model, "output", _layers(model))):
        raise _no_ctc()
    name = _search_name("output")
    graph = model.resolve(SEARCH, [name], more_layers={name: _entry(model, ctc, beam_size=1)})
    graph.refs = {"log_probs": Ref(graph.refs[name].node, "log_probs")}
    graph.ctc_targets = {"log_probs": ctc.target}
    return graph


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
    if any(beam_size_of(node) or node.spec.name.endswith("_search") for node in graph.nodes):
        return None
    ctc, blank = None if model.config.settings.compiled_from_rf else find_ctc(model, name), _given_blank(model)
    if not ctc and blank is not None and name == model.config.settings.search_output_layer[0]:
        return CtcOutput(name, model.extern_data.default_target, {"blank_index": blank})
    return ctc


def _given_blank(model: ModelRuntime) -> int | None:
    return model.config.settings.ctc_blank_index


def _options(model: ModelRuntime, ctc: CtcOutput) -> dict[str, Any]:
    if _given_blank(model) is not None:
        return {**ctc.options, "blank_index": _given_blank(model)}
    if not ctc.is_searchable:
        raise UnknownLabels(
            f"the labels of the CTC loss are computed from {ctc.target!r}, so its classes may mean other labels.",
            "Set 'ctc_blank_index' if class i is label i. Otherwise write the search with ctc_search.",
        )
    return dict(ctc.options)


def _entry(model: ModelRuntime, ctc: CtcOutput, **more: Any) -> dict[str, Any]:
    return {"class": "ctc_search", "from": ctc.layer, **_options(model, ctc), **more}


def _graph_of_module(model: ModelRuntime, names: Sequence[str], *, with_log_probs: bool) -> Graph:
    """What `forward_step` marks shows only when it runs. Without a search or a CTC output, `train_step` serves."""
    name, ctc = next(iter(names), "output"), functools.cache(lambda: find_ctc(model))
    if not model.config.settings.forward_step:
        if name == "output" and (found := ctc()):
            return _graph_of_train_step(model, found, with_log_probs)
        return model.resolve(SEARCH, names)  # That says what is missing.
    targets: dict[str, str] = {}
    with model.config.temporarily(forward_step=_DecodingStep(model, name, ctc, targets, with_log_probs)):
        graph = model.resolve(SEARCH, names)
    graph.ctc_targets = targets
    forward = graph.program

    def program(graph: Graph, batch: Mapping[str, tf.Tensor]) -> Network:
        assert forward
        try:
            return forward(graph, batch)
        except _UseTrainStep as use:
            trained = _graph_of_train_step(model, use.ctc, with_log_probs)
            graph.nodes, graph.order, graph.refs = trained.nodes, trained.order, trained.refs
            graph.data_keys = trained.data_keys
            targets.update(trained.ctc_targets)
            return build_on(trained, batch, trained.data_keys)

    graph.program = program
    return graph


def _graph_of_train_step(model: ModelRuntime, ctc: CtcOutput, with_log_probs: bool) -> Graph:
    """Of all that `train_step` computes, only what leads to the logits."""
    name = _search_name("output")
    entry = _entry(model, ctc, **({"beam_size": 1} if with_log_probs else {}))
    graph = resolve({**(ctc.entries or {}), name: entry}, model.extern_data, SEARCH, [name])
    search = graph.refs[name].node
    graph.refs = {"log_probs": Ref(search, "log_probs")} if with_log_probs else {"output": Ref(search)}
    graph.ctc_targets = dict.fromkeys(graph.refs, ctc.target)
    graph.rules, graph.has_named_layers = RULES, False
    return graph


class _UseTrainStep(Exception):
    """`forward_step` marks nothing to decode, but `train_step` has a CTC loss."""

    def __init__(self, ctc: CtcOutput) -> None:
        self.ctc = ctc


class _DecodingStep:
    """The config's `forward_step`, followed by a search if it marks CTC's scores in place of labels.

    It then notes the target of the output `name` in `targets`.
    """

    def __init__(
        self,
        model: ModelRuntime,
        name: str,
        ctc: Callable[[], CtcOutput | None],
        targets: dict[str, str],
        with_log_probs: bool,
    ) -> None:
        self._model, self._name, self._ctc, self._with_log_probs = model, name, ctc, with_log_probs
        self._targets, self.__wrapped__ = targets, model.config.settings.forward_step

    def __call__(self, *, model: rf.Module, extern_data: rf.TensorDict) -> None:
        self.__wrapped__(model=model, extern_data=extern_data)
        context = rf.get_run_ctx()
        marked = context.outputs.data
        own = [marked[self._name]] if self._name in marked else list(marked.values()) if self._name == "output" else []
        if self._with_log_probs:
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
        if self._with_log_probs:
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
        options = _options(self._model, ctc) | {"input_type": "auto", "axis": time, "class_dim": classes}
        found, log_probs = search_with_log_probs(x, **options, **({"beam_size": 1} if self._with_log_probs else {}))
        self._targets.update(dict.fromkeys([self._name, "log_probs"], ctc.target))
        outputs = {self._name: found.labels, "scores": found.scores}
        return outputs | ({"log_probs": log_probs} if self._with_log_probs else {})


def _time_and_classes(x: rf.Tensor) -> tuple[rf.Dim, ...]:
    """Empty unless `x` has one number for each sequence, frame and class."""
    own = sorted((dim for dim in x.dims if not dim.is_batch), key=lambda dim: dim.size is not None)
    return tuple(own) if [dim.size is None for dim in own] == [True, False] and len(x.dims) == 3 else ()
