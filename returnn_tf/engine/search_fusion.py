"""Bring the config keys that add scores to a search into it: as layers of a dict, or as defaults for rf's searches."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from returnn_tf.base import Settings, UserError
from returnn_tf.base.errors import located
from returnn_tf.decoding.words import NO_WORDS, WordOptions
from returnn_tf.engine.ctc_search import ctc_graph
from returnn_tf.engine.model import ModelRuntime
from returnn_tf.engine.neural_lm import WHERE, NeuralLm, neural_lm_of
from returnn_tf.engine.vocabularies import target_of_node
from returnn_tf.frontend.search_keys import SearchKeys
from returnn_tf.layers.search.choice import beam_size_of
from returnn_tf.layers.search.transducer import find_transducer_search
from returnn_tf.network import Graph, Network
from returnn_tf.network.graph import Node
from returnn_tf.network.options import as_list
from returnn_tf.nn.shallow_fusion import ctc_beam_size

__all__ = ["fused_layers", "fusion_keys", "offering_keys"]

_KEYS = "search_neural_lm", "search_internal_lm_scale", "search_label_bonus"

Layers = dict[str, Any]


def fusion_keys(settings: Settings) -> dict[str, Any]:
    """Those of the keys that the config uses."""
    keys = {key: settings[key] for key in _KEYS if settings[key]}
    if (weight := settings.search_ctc_weight) is not None:  # Here 0 differs from the default of rf.CtcPrefixScorer.
        if not 0 <= weight <= 1:
            raise UserError(f"it is from 0 to 1, not {weight}.", where="config key 'search_ctc_weight'")
        keys["search_ctc_weight"] = weight
    return keys


def offering_keys(model: ModelRuntime, make_graph: Callable[[], Graph]) -> Graph:
    """For rf: the graph of `make_graph`, whose searches get the keys. It is an error if none takes one."""
    if not (values := fusion_keys(model.config.settings)):
        return make_graph()
    lm = neural_lm_of(model)
    keys = SearchKeys(values | ({"search_neural_lm": lm.fusion} if lm else {}))
    if lm:
        lm.check_labels(model, model.extern_data.default_target)
    with keys.offered():
        graph = make_graph()
    if not (forward := graph.program):
        keys.require_taken()
        return graph

    def program(graph: Graph, batch: Mapping[str, tf.Tensor]) -> Network:
        with keys.offered():
            network = forward(graph, batch)
        keys.require_taken()
        return network

    graph.program = program
    return graph


def fused_layers(model: ModelRuntime, graph: Graph) -> Layers:
    """The entries that replace or join those of the layer dict, so that the search in `graph` follows the keys."""
    keys, lm = fusion_keys(model.config.settings), neural_lm_of(model)
    if node := find_transducer_search(graph):
        return _for_transducer(model, node, target_of_node(graph, node), keys, lm)
    choices = [node for node in graph.nodes if beam_size_of(node)]
    if len(choices) == 1 and len(choices[0].sources) == 1 and (loop := choices[0].parent) and "end" in loop.roots:
        return _for_decoder(model, loop, choices[0], target_of_node(graph, choices[0]), keys, lm)
    searches = [node for node in graph.nodes if node.spec.name == "ctc_search" and not node.options.get("beam_dim")]
    if len(searches) == 1 and not choices and not searches[0].parent:
        target = next(iter(graph.ctc_targets.values()), None) or target_of_node(graph, searches[0])
        return _for_ctc(model, searches[0], target, keys, lm)
    hint = (
        "That is CTC's, a transducer's, or one 'choice' beside a layer 'end'. For others, use the layer 'fuse_scores'."
    )
    raise UserError("it needs a network with one search.", hint, f"config key {next(iter(keys))!r}")


def _for_transducer(model: ModelRuntime, node: Node, target: str, keys: Layers, lm: NeuralLm | None) -> Layers:
    _refuse(keys, "search_ctc_weight", "a transducer")
    if node.spec.name != "transducer":
        raise UserError("a dict that rf has written cannot take it.", where=f"config key {next(iter(keys))!r}")
    options = {key.removeprefix("search_"): value for key, value in keys.items() if key != "search_neural_lm"}
    if lm:
        lm.check_labels(model, target)
        options |= {"lm": lm.layers, "lm_scale": lm.scale, "lm_eos_label": lm.eos_label}
    return _replacing(node, {**node.given, **options})


def _for_decoder(
    model: ModelRuntime, loop: Node, choice: Node, target: str, keys: Layers, lm: NeuralLm | None
) -> Layers:
    _refuse(keys, "search_internal_lm_scale", "an attention decoder")
    weight, eos, last = keys.get("search_ctc_weight", 0), _end_label(loop, choice), f"prev:{choice.name}"
    sources = [(as_list(choice.given["from"])[0], 1 - weight, choice.options.get("input_type", "prob"))]
    outside: Layers = {}
    added: Layers = {}
    if weight:
        with located("config key 'search_ctc_weight'"):
            outside["search_ctc"] = ctc_graph(model).refs["log_probs"].node.given
        path = "base:" * len(list(loop.lineage())) + "search_ctc"
        added["search_ctc"] = _prefix_scores(path, outside["search_ctc"], last, eos)
        sources.append(("search_ctc", weight, "log_prob"))
    if lm:
        lm.check_labels(model, target)
        if lm.eos_label not in (None, eos):
            raise UserError(f"its end label is {lm.eos_label}, but the decoder's is {eos}.", where=WHERE)
        added["search_lm"] = {"class": "subnetwork", "from": last, "subnetwork": lm.layers}
        sources.append(("search_lm", lm.scale, "auto"))
    added["search_scores"] = _sum(sources, keys, eos)
    added[choice.name] = {"initial_output": 0, **choice.given, "from": "search_scores", "input_type": "log_prob"}
    return outside | _replacing(loop, {**loop.given, "unit": {**loop.given["unit"], **added}})


def _for_ctc(model: ModelRuntime, search: Node, target: str, keys: Layers, lm: NeuralLm | None) -> Layers:
    """A loop that goes label by label takes the place of the layer `search`, which then only normalises the frames."""
    for key in "search_ctc_weight", "search_internal_lm_scale":
        _refuse(keys, key, "CTC alone")
    if not lm:
        raise UserError("CTC takes it only with 'search_neural_lm'.", where="config key 'search_label_bonus'")
    words = WordOptions(**{name: search.options.get(name) for name in vars(NO_WORDS)}).completed(model.config.settings)
    if others := [*words.in_use, *(["beam_threshold"] if search.options.get("beam_threshold") else [])]:
        raise UserError(f"it cannot be combined with {others[0]!r}.", "Use one of the two.", WHERE)
    lm.check_labels(model, target)
    if (eos := lm.eos_label) is None:
        hint = "Give the key as {'config': PATH, 'eos_label': ID}."
        raise UserError("for CTC, the language model needs an end label.", hint, WHERE)
    frames, loop = f"{search.path}_frames", f"{search.path}_loop"
    size = ctc_beam_size(search.options.get("beam_size"), model.config.settings)
    rules = {"beam_size": size, "input_type": "log_prob", "length_normalization": False, "initial_output": 0}
    unit = {
        "ctc": _prefix_scores(f"base:{frames}", search.given, "prev:output", eos) | {"label_dim": lm.num_labels},
        "lm": {"class": "subnetwork", "from": "prev:output", "subnetwork": lm.layers},
        "scores": _sum([("ctc", 1, "log_prob"), ("lm", lm.scale, "auto")], keys, eos),
        "output": {"class": "choice", "from": "scores", **rules},
        "end": {"class": "compare", "from": "output", "value": eos},
    }
    labels = model.extern_data[target].sparse_dim if target in model.extern_data else None
    return {
        frames: {**search.given, "beam_size": 1},
        loop: {"class": "rec", "from": [], "unit": unit, "max_seq_len": f"max_len_from('{frames}/log_probs') + 1"},
        search.path: {"class": "reinterpret_data", "from": loop, "set_sparse_dim": labels},
    }


def _prefix_scores(path: str, search: Mapping[str, Any], labels: str, eos: int) -> Layers:
    """A layer `ctc_prefix_scores` on the frames of the layer `ctc_search` at `path`, whose entry is `search`."""
    blank = -1 if search.get("labels_skip_blank") else search.get("blank_index", -1)
    options = {"blank_index": blank, "label_loop": search.get("label_loop", True), "input_type": "log_prob"}
    return {"class": "ctc_prefix_scores", "from": f"{path}/log_probs", "labels": labels, "eos_label": eos, **options}


def _sum(sources: list[tuple[str, float, str]], keys: Mapping[str, Any], eos: int) -> Layers:
    names, scales, types = map(list, zip(*sources, strict=True))
    options = {"scales": scales, "input_types": types, "label_bonus": keys.get("search_label_bonus", 0.0)}
    return {"class": "fuse_scores", "from": names, "eos_label": eos, **options}


def _refuse(keys: Mapping[str, Any], key: str, search: str) -> None:
    if key in keys:
        raise UserError(f"the search of {search} does not use it.", where=f"config key {key!r}")


def _end_label(loop: Node, choice: Node) -> int:
    end = loop.roots["end"].node
    is_plain = end.spec.name == "compare" and end.options.get("kind", "equal") == "equal"
    if not is_plain or [ref.node for ref in end.sources] != [choice] or not isinstance(end.options.get("value"), int):
        hint = f"Make it a 'compare' of {choice.name!r} with a 'value', or use the layer 'fuse_scores'."
        raise UserError("it does not tell the end label.", hint, end.where)
    return end.options["value"]


def _replacing(node: Node, entry: Layers) -> Layers:
    """The top-level entry that holds `node`, with `entry` for that."""
    while parent := node.parent:
        if parent.spec.name != "subnetwork":
            raise UserError("the keys for fusion cannot reach a search inside this layer.", where=parent.where)
        entry, node = {**parent.given, "subnetwork": {**parent.given["subnetwork"], node.name: entry}}, parent
    return {node.name: entry}
