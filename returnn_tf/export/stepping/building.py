"""Build a model's decoder into the current graph."""

from __future__ import annotations

from collections.abc import Mapping

import tensorflow as tf

from returnn_tf.export.stepping.beam_search import decoder_of_beam_search
from returnn_tf.export.stepping.decoder import Decoder, Source
from returnn_tf.export.stepping.units import decoder_of_unit
from returnn_tf.network import Graph
from returnn_tf.network.graph import Role
from returnn_tf.tensor import Template

__all__ = ["build_decoder", "keys_in_binding_order", "templates_of"]


def build_decoder(graph: Graph, batch: Mapping[str, tf.Tensor], layer: str, source: Source) -> Decoder:
    """The encoder and one step of the decoder, in the current run context. `graph` is resolved for search.

    The decoder is the `rec` layer `layer`. If the graph has no layer of that name, it is the first `beam_search` layer,
    and `layer` only names its choice.
    """
    if layer not in graph.refs:
        return decoder_of_beam_search(graph, batch, layer, source)
    return decoder_of_unit(graph, graph.extern_data.bind(batch, keys_in_binding_order(graph)), layer, source)


def keys_in_binding_order(graph: Graph) -> list[str]:
    """The first key gives the batch its size. So it must be one that a caller feeds, and not only a target."""
    layers = [node for node in graph.nodes if node.role is not Role.LOSS]
    read = {
        ref.node.name.removeprefix("data:") for node in layers for ref in node.sources if ref.node.role is Role.DATA
    }
    targets = {node.common.target for node in layers if isinstance(node.common.target, str)}
    extern_data = graph.extern_data

    def rank(key: str) -> tuple[bool, ...]:
        return key not in read, key in targets, not extern_data[key].time_dim, key != extern_data.default_input

    return sorted(graph.data_keys, key=rank) or [extern_data.default_input]


def templates_of(graph: Graph) -> dict[str, Template]:
    """All data keys that a caller could feed."""
    return {key: graph.extern_data[key] for key in [*graph.extern_data, "seq_tag", "seq_idx"]}
