"""How long the layers that have losses are, found without computing them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from returnn_tf.base import Config
from returnn_tf.engine.model import run_context
from returnn_tf.network import Graph, Network, ShapeStore, build_on
from returnn_tf.network.graph import Node, Ref, Role
from returnn_tf.tensor import Dim, Template, Tensor, batch_dim, feed_spec, ops

__all__ = ["LossLengths", "Pairing"]


class Pairing(NamedTuple):
    """A layer, and the time dim of the data that its loss compares it with."""

    layer: str
    target_dim: Dim | None
    is_ctc: bool


class LossLengths:
    """For each pairing and sequence of a batch: the frames that the layer has and those that its target needs."""

    def __init__(self, config: Config, graph: Graph, templates: Mapping[str, Template]) -> None:
        self.pairings: list[Pairing] = []
        self._keys = list(spec := feed_spec(templates))

        def trace(*tensors: tf.Tensor) -> list[tf.Tensor]:
            batch = dict(zip(self._keys, tensors, strict=True))
            with run_context(config, graph, ShapeStore()):
                return list(self._measure(graph, build_on(graph, batch)))

        # Unlike a `tf.function`, this can be cut down to what the results need, without the assertions on the way.
        whole = tf.compat.v1.wrap_function(trace, list(spec.values()))
        self._function: Any = whole.prune(whole.inputs[: len(spec)], whole.outputs) if self.pairings else lambda *_: []

    def __call__(self, batch: Mapping[str, tf.Tensor]) -> dict[Pairing, np.ndarray]:
        """Each array is [2, batch]."""
        return dict(
            zip(self.pairings, map(np.asarray, self._function(*(batch[key] for key in self._keys))), strict=True)
        )

    def _measure(self, graph: Graph, network: Network) -> Iterator[tf.Tensor]:
        for node in graph.nodes:
            refs, ctc = _operands(node)
            if len(refs) != 2 or node.owner:
                continue
            output, target = (network[repr(ref)] for ref in refs)
            if not (output.time_dim and target.time_dim and set(target.batch_dims) == {batch_dim}):
                continue
            needed = _lengths(target) + (_repeats(target) if ctc and ctc["label_loop"] and target.sparse_dim else 0)
            key = _data_key(refs[1].node)
            self.pairings.append(Pairing(repr(refs[0]), graph.extern_data[key].time_dim if key else None, bool(ctc)))
            yield tf.stack([_lengths(output), needed])


def _operands(node: Node) -> tuple[Sequence[Ref], dict[str, Any] | None]:
    """The output and the target of a loss and, if it is CTC, how that works."""
    if node.spec.name == "ctc_loss":
        return [node.options["logits"], node.options["targets"]], {"label_loop": node.options.get("label_loop", True)}
    if node.role is not Role.LOSS:
        return [], None
    if node.common.loss == "ctc":
        return node.sources, {"label_loop": (node.options.get("ctc_opts") or {}).get("ctc_merge_repeated", True)}
    return node.sources if node.common.loss not in ("edit_distance", "bleu", "expected_loss") else [], None


def _data_key(node: Node) -> str | None:
    """The key that a chain of layers starts from."""
    while node.role is not Role.DATA and node.sources:
        node = node.sources[0].node
    return node.name.removeprefix("data:") if node.role is Role.DATA else None


def _lengths(x: Tensor) -> tf.Tensor:
    return ops.longest(x.require_time_dim(), [batch_dim]).raw


def _repeats(target: Tensor) -> tf.Tensor:
    """CTC needs a blank between two equal labels."""
    labels = target.raw_as([batch_dim, target.require_time_dim()])
    is_real = tf.sequence_mask(_lengths(target), tf.shape(labels)[1])
    return tf.math.count_nonzero(tf.equal(labels[:, 1:], labels[:, :-1]) & is_real[:, 1:], 1, dtype=tf.int32)
