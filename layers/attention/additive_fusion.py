"""The pass that finds additive attention (Bahdanau et al., 2015), so that one op can compute its energies in a search.

The pattern is a `linear` layer on the tanh of a sum. The layers of the sum are built as always, and TensorFlow drops
their ops once nothing reads them. The pass adds no edge, so it moves no layer into or out of a loop.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import tensorflow as tf

from returnn_tf.network import LayerContext
from returnn_tf.network.graph import Node, Ref
from returnn_tf.network.passes import graph_pass, plain_source
from returnn_tf.nn.attention import Summand, additive_energy
from returnn_tf.tensor import Dim, Tensor

_LINEAR = "linear", "forward", "hidden"


@graph_pass
def fuse_additive_attention(nodes: Sequence[Node]) -> None:
    for node in nodes:
        if node.mode.search and node.owner and node.spec.name in _LINEAR and (total := _sum_under_tanh(node)):
            projections = {ref: linear for ref in total.sources if (linear := _projection(ref, node))}
            for linear in projections.values():
                linear.parts |= {Ref(linear, "input"), Ref(linear, "weights")}
            node.fusion = functools.partial(_energy, total.sources, projections)


def _sum_under_tanh(node: Node) -> Node | None:
    """The `combine` layer whose sum, after a tanh, is all that `node` reads."""
    if len(node.sources) != 1 or not node.reads_sources_as_they_are:
        return None
    source, activations = plain_source(node.sources[0], node), []
    if source and source.spec.name == "activation" and len(source.sources) == 1 and not source.options.get("opts"):
        activations.append(source.options["activation"])
        source = plain_source(source.sources[0], node)
    if not source or source.spec.name != "combine" or source.options.get("with_bias"):
        return None
    activations.append(source.options.get("activation"))
    return source if source.options["kind"] in ("add", "+") and list(filter(None, activations)) == ["tanh"] else None


def _projection(ref: Ref, reader: Node) -> Node | None:
    """The `linear` layer behind `ref`, if it is a mere product with its weights."""
    node = plain_source(ref, reader)
    if not node or node.spec.name not in _LINEAR:
        return None
    return None if node.options.get("with_bias", True) or node.options.get("activation") else node


def _energy(
    terms: Sequence[Ref], projections: dict[Ref, Node], ctx: LayerContext, x: Tensor, weights: tf.Tensor, out_dim: Dim
) -> Tensor | None:
    """None unless the terms are at hand in this step, and have the dims of keys, query and feedback."""
    values = ctx.builder.values

    def summand(ref: Ref) -> Summand:
        linear = projections.get(ref)
        if not linear or Ref(linear, "weights") not in values:
            return Summand(ctx.get(ref))
        return Summand(ctx.get(ref), lambda: (ctx.get(Ref(linear, "input")), values[Ref(linear, "weights")].raw))

    if not ctx.step or not all(ref in values for ref in terms):
        return None
    return additive_energy(x, map(summand, terms), weights, out_dim)
