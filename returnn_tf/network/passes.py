"""Passes over the nodes of a graph, between resolving and building. The layers that a pass is about register it."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from returnn_tf.network.graph import Node, Ref

__all__ = ["graph_pass", "plain_source", "run_passes"]

Pass = Callable[[Sequence[Node]], None]

_PASSES: list[Pass] = []
_COPIES = "copy", "subnetwork"


def graph_pass(function: Pass) -> Pass:
    """Register a function that changes nodes in place. It must not change what any of them computes."""
    _PASSES.append(function)
    return function


def run_passes(nodes: Sequence[Node]) -> None:
    for function in _PASSES:
        function(nodes)


def plain_source(ref: Ref, reader: Node) -> Node | None:
    """The layer behind `ref` and any copies of it, if a fusion in `reader` may compute past it.

    That takes a layer in the same body, whose output is just what its class makes of its sources.
    """
    node, common = ref.node, ref.node.common
    has_effects = common.control_dependencies_on_output or common.debug_print_layer_output
    is_altered = common.batch_norm or common.size_target or not node.reads_sources_as_they_are
    if ref.part or node.owner is not reader.owner or has_effects or is_altered:
        return None
    return plain_source(node.sources[0], reader) if node.spec.name in _COPIES and len(node.sources) == 1 else node
