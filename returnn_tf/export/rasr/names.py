"""The inputs and outputs of a graph, under the names that RASR configs use."""

from __future__ import annotations

from collections.abc import Mapping

import tensorflow as tf

from returnn_tf.export.rasr.variables import node_name
from returnn_tf.network import Graph, Network
from returnn_tf.network.graph import PASS_THROUGH, Node
from returnn_tf.network.options import as_list
from returnn_tf.tensor import Dim, Template, Tensor, batch_dim, feed_spec, lengths_key, ops

__all__ = ["batch_major", "echo_inputs", "input_names", "named_outputs", "placeholders"]


def input_names(templates: Mapping[str, Template]) -> dict[str, str]:
    """The name of the placeholder for each entry of a batch. The digit of a size counts the axes after the batch."""
    names = {}
    for key, template in templates.items():
        names[key] = name = f"extern_data/placeholders/{node_name(key)}/{node_name(key)}"
        axes = [axis for axis, dim in enumerate(template.dims[1:]) if dim.is_dynamic]
        names |= {lengths_key(key, index): f"{name}_dim{axis}_size" for index, axis in enumerate(axes)}
    return names


def placeholders(templates: Mapping[str, Template]) -> dict[str, tf.Tensor]:
    names = input_names(templates)
    return {key: tf.compat.v1.placeholder(x.dtype, x.shape, names[key]) for key, x in feed_spec(templates).items()}


def named_outputs(graph: Graph, network: Network) -> dict[str, tuple[str, Tensor]]:
    """By their scopes in the graph, with their names: the named sequences outside loops, or the marked outputs."""
    nodes = [node for node in graph.named_nodes if node.spec is not PASS_THROUGH and node.path in network.layers]
    names = {_scope(node): node.path for node in nodes if network[node.path].time_dim}
    names |= {node_name(name): name for name in graph.marked_outputs}
    return {scope: (name, network[name]) for scope, name in names.items() if batch_dim in network[name].dims}


def _scope(node: Node) -> str:
    """That of its parameters, unless the config has moved those."""
    is_moved = any(each.common.name_scope is not None for each in node.lineage())
    has_cell = node.spec.name in ("rec", "rnn_cell") and node.common.name_scope is None
    return node_name(node.path if is_moved else node.param_scope) + "/rec" * has_cell


def echo_inputs(graph: Graph, batch: Mapping[str, tf.Tensor]) -> None:
    """Upstream has a layer, and so an output, for each sequence that a dict reads or has as a target."""
    targets = {target for node in graph.nodes for target in as_list(node.common.target) if target in batch}
    for key in sorted({*graph.data_keys, *targets}) if graph.named_nodes else ():
        scope = "data" if key == graph.extern_data.default_input else f"data__{node_name(key)}"
        if graph.extern_data[key].time_dim:
            tf.identity(batch[key], f"{scope}/output_batch_major")


def batch_major(x: Tensor, like: Template | None = None) -> tf.Tensor:
    """The batch first, with any beam merged into it, and the features last. `x` is repeated to the dims of `like`."""
    like = like or x
    rows: list[Dim] = [batch_dim, *filter(None, [like.beam_dim])]
    own = sorted(like.dims_without(*rows), key=lambda dim: dim is like.feature_dim)
    return ops.flatten(x, [rows, *([dim] for dim in own)])
