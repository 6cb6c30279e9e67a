"""One step of the body of a `beam_search` layer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from returnn_tf.base.errors import Unavailable
from returnn_tf.engine.model import ModelRuntime, lowered
from returnn_tf.engine.networks import default_outputs
from returnn_tf.export.stepping.decoder import STEP, Choice, Decoder, Rows, SearchRules, Source, State
from returnn_tf.layers.control.regions import with_dims
from returnn_tf.network import SEARCH, Graph
from returnn_tf.network.builder import Builder, build_part
from returnn_tf.network.graph import Node, Role, with_regions
from returnn_tf.tensor import Template, Tensor, batch_dim, current_run, ops

__all__ = ["decoder_of_beam_search", "recording_search"]

_LABEL = "state_delayed/label"


def decoder_of_beam_search(graph: Graph, batch: Mapping[str, tf.Tensor], name: str, source: Source) -> Decoder:
    """Build the nodes before the first `beam_search` layer, and then its body once. `name` is that of the choice."""
    graph = lowered(current_run().config, graph, stepwise=True)
    search = _search_of(graph)
    if search.options["state"][search.options["label"]][0][-1] not in (search.options.get("lengths") or {}):
        raise Unavailable(
            "its body is written for a beam of one size, so it cannot run step by step.", where=search.where
        )
    builder, before = Builder(), graph.order[: graph.order.index(search)]
    build_part(builder, graph, before, graph.extern_data.bind(batch, _data_keys(before)))
    return _OneStep(builder, search, source).decoder(name)


def recording_search(model: ModelRuntime, steps: int) -> tuple[Graph, Node]:
    """The graph up to the model's first `beam_search` layer, which records its first `steps`, and that layer."""
    graph = lowered(model.config, model.resolve(SEARCH, default_outputs(model.config)))
    search = _search_of(graph)
    search.options["recorded_steps"] = steps
    order = graph.order[: graph.order.index(search) + 1]
    graph.order, graph.nodes, graph.refs, graph.data_keys = order, with_regions(order), {}, _data_keys(order)
    return graph, search


def _search_of(graph: Graph) -> Node:
    search = next((node for node in graph.nodes if node.spec.name == "beam_search"), None)
    if not search:
        hint = "That is the step function of a call of rf.beam_search."
        raise Unavailable("it has no decoder.", hint, "forward_step")
    label_dims, _ = search.options["state"][search.options["label"]]
    if search.owner or list(label_dims[:-1]) != [batch_dim]:
        message = "rf.beam_search must run over the batch dim alone, and outside loops and branches."
        raise Unavailable(message, where="forward_step")
    return search


def _data_keys(nodes: Sequence[Node]) -> list[str]:
    return [node.name.removeprefix("data:") for node in nodes if node.role is Role.DATA]


class _OneStep:
    """The body sees the caller's hypotheses along a dynamic dim, whose size is in the state like that of any other."""

    def __init__(self, builder: Builder, search: Node, source: Source) -> None:
        self._builder, self._options = builder, search.options
        self._state, self._label = self._options["state"], self._options["label"]
        self._initial = {name: builder.get(ref) for name, ref in self._options["initial"].items()}
        self._rows = Rows(source, self._state[self._label][0][-1])
        self._names = self._names_of_state()
        for slot, name in self._names.items():
            first = self._first_value(slot)
            self._rows.add(name, Template(self._state[slot][0], first.dtype), first)

    def _first_value(self, slot: str) -> Tensor:
        """That of the first hypothesis, which at the start is the only one that counts."""
        x, ref = self._initial[slot], self._options["initial"][slot]
        beam_dim = self._initial[self._label].dims[-1]
        if ref.node.spec.name == "expand_dims" and ref.node.options.get("dim") is beam_dim:
            return self._builder.get(ref.node.sources[0])  # It need not be copied to the others first.
        return ops.gather(x, beam_dim, Tensor(tf.constant(0))) if beam_dim in x.dims else x

    def _names_of_state(self) -> dict[str, str]:
        """What the caller keeps, by its name in the body: the label, the model's state, and the lengths of its dims."""
        names = {self._label: _LABEL, **self._options["state_paths"]}
        lengths = [slots for dim, slots in self._options["lengths"].items() if dim is not self._rows.beam_dim]
        for index, (sizes, width) in enumerate(lengths):
            names |= {sizes: f"state/axis{index}_lengths", width: f"state/axis{index}_width"}
        return names

    def decoder(self, choice: str) -> Decoder:
        options, rows = self._options, self._rows
        with current_run().scope(tf.reduce_max(rows.state[STEP])):
            layers = self._built_body()
            scores = rows.joined(layers[options["log_probs"]])
            kept = {name: self._state[slot][1] for slot, name in self._names.items() if name != _LABEL}
            scored = {name: rows.joined(layers[following]) for name, following in kept.items()}
        raw, labels = rows.labels(choice, options["vocab_dim"])
        is_end = labels.with_raw(tf.equal(labels.raw, options["eos_label"]))
        accepted: State = {_LABEL: raw} | rows.with_end(is_end, False)
        limit = ops.expand_to(self._builder.get(options["max_seq_len"]), [batch_dim])
        return Decoder(
            rows.initial,
            rows.state,
            rows.once_begun(accepted),
            scored | {STEP: rows.state[STEP] + 1},
            [Choice(choice, scores, raw, self._initial[self._label].dims[-1].size or 0)],
            tf.cast(limit.raw, tf.int32),
            SearchRules(options["length_normalization_exponent"]),
            list(self._builder.values.values()),
            rows.has_history,
        )

    def _built_body(self) -> dict[str, Tensor]:
        rows, lengths = self._rows, self._options["lengths"]
        raws: dict[str, Any] = dict.fromkeys(lengths[rows.beam_dim], rows.beam_size)
        for slot, name in self._names.items():
            x, dims = rows[name], self._state[slot][0]
            if shared := x.dims_without(*dims):  # Only lengths can be the same for all rows.
                x = Tensor(tf.reduce_max(x.raw, list(map(x.axis, shared))), x.dims_without(*shared))
            raws[slot] = x.raw_as(dims)
        inputs = {name: self._builder.get(ref) for name, ref in self._options["inputs"].items()}
        return self._builder.build_region(self._options["body"], inputs | with_dims(raws, self._state, lengths))
