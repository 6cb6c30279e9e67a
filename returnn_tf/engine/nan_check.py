"""Keep a model that computes NaN from giving results: NaN itself, or labels that were chosen by it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import tensorflow as tf

from returnn_tf.base import UserError
from returnn_tf.network import Network
from returnn_tf.network.graph import Node
from returnn_tf.tensor import Tensor, ops

__all__ = ["find_nan", "refuse_nan"]


def find_nan(network: Network, nodes: Iterable[Node], layers: Iterable[str]) -> dict[str, tf.Tensor]:
    """While tracing: for each layer on which `layers` rest, whether it has NaN outside its padding."""
    by_path = {node.path: node for node in nodes}
    return {
        name: tf.reduce_any(ops.masked(Tensor(tf.math.is_nan(x.raw), x.dims), False).raw)
        for name, x in _deciding_values(network, by_path, layers)
    }


def refuse_nan(found: Mapping[str, np.ndarray]) -> None:
    """After a step: raise a `UserError` if the result of `find_nan` says so."""
    for name, has_nan in found.items():
        if has_nan:
            hint = "Check the input for NaN and inf. If the training has diverged, use an earlier epoch."
            raise UserError("it computes NaN.", hint, f"layer {name!r}")


def _deciding_values(
    network: Network, nodes: Mapping[str, Node], layers: Iterable[str]
) -> Iterator[tuple[str, Tensor]]:
    """A layer's own numbers or, for labels, the scores of their beam or else the numbers that they were made from."""
    queue, seen = list(layers), set()
    while queue:
        if (name := queue.pop()) in seen or name not in network:
            continue
        seen.add(name)
        if (output := network[name]).raw.dtype.is_floating:
            yield name, output
        elif scores := network.scores(name):
            yield name, scores
        elif name in nodes:
            queue += map(repr, nodes[name].sources)
