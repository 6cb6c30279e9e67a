"""Look at the values of layers, sequence by sequence."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from returnn_tf.base import UserError
from returnn_tf.engine.model import ModelRuntime
from returnn_tf.export.samples import Sample, padded
from returnn_tf.network import Graph, Mode, Network
from returnn_tf.network.graph import Node, Role
from returnn_tf.tensor import RunContext, Target, Template, Tensor, batch_dim, ops

__all__ = ["Probe", "Reading", "differ", "loops_of"]

_TOLERANCE = 2e-4


class Reading(NamedTuple):
    """`layers` has arrays [batch, hypotheses, time, ...] with zeros as padding, and `lengths` [batch, hypotheses]."""

    layers: dict[str, np.ndarray]
    lengths: dict[str, np.ndarray]
    losses: dict[str, float]


@dataclasses.dataclass
class Probe:
    """Runs a network without changing the model, and reads its outputs or, if `is_deep`, all layers in their order.

    With `in_loop`, no layer is moved out of a loop. Without `has_losses`, a mode's losses are built but not computed.
    """

    model: ModelRuntime
    mode: Mode
    outputs: Sequence[str] | None = None
    train: bool = False
    in_loop: bool = False
    has_losses: bool = True
    is_deep: bool = False
    target: Target | None = None

    def __post_init__(self) -> None:
        self.graph = self.model.resolve(self.mode, self.outputs, train=self.train)
        for node in loops_of(self.graph) if self.in_loop else ():
            node.options["optimize_move_layers_out"] = False
        self._step = self.model.compile(self.graph, self._fetch, train=self.train, target=self.target)
        self.templates = self._step.templates
        self._readings: dict[tuple[int, ...], tuple[list[Sample], Reading]] = {}

    def deepened(self) -> Probe:
        """One that reads all layers, if possible also those in loops."""
        if self._looped:
            with contextlib.suppress(UserError):
                return dataclasses.replace(self, outputs=[*self.graph.refs, *self._looped], is_deep=True)
        return dataclasses.replace(self, is_deep=True)

    def __call__(self, batch: Mapping[str, tf.Tensor]) -> Reading:
        sums, fetched = self.model.run(self._step, batch)
        losses = {name: float(total) for (kind, name), total in sums.items() if kind == "score"}
        values, lengths = ({name: each[name].numpy() for name in self.names} for each in fetched)
        return Reading(values, lengths, losses)

    def read(self, samples: Sequence[Sample], *, junk: bool = False) -> Reading:
        """The same samples are run only once."""
        if (key := (junk, *map(id, samples))) not in self._readings:
            # Keeping the samples keeps their ids from being used again.
            self._readings[key] = list(samples), self(padded(samples, self.templates, junk=junk))
        return self._readings[key][1]

    def node(self, name: str) -> Node:
        """A layer by its path, or by the name of its loss."""
        with_loss = {node.loss_name: node.sources[0].node for node in self.graph.nodes if node.loss_name}
        return self._nodes[name] if name in self._nodes else with_loss[name]

    def first_non_finite(self, batch: Mapping[str, tf.Tensor]) -> Node | None:
        """The first layer with a NaN or, if none has one, with an infinite value. Extern data counts as a layer."""
        layers = {name: x for name, x in self(batch).layers.items() if x.dtype.kind == "f"}
        broken = (name for test in (np.isnan, np.isinf) for name, x in layers.items() if test(x).any())
        return next(map(self.node, broken), None)

    def _fetch(self, run: RunContext, network: Network) -> Any:
        run.updates.clear()
        if not self.has_losses:
            run.losses.clear()
        graph = self.graph
        self._nodes = {node.path: node for node in graph.nodes if node.role in (Role.LAYER, Role.DATA)}
        self._looped = _looped_layers(self._nodes, network.layers)
        outputs = {repr(node.sources[0]) for node in graph.nodes if node.role is Role.LOSS}
        outputs |= set(graph.refs)
        if self.is_deep:
            outputs |= {path for path, node in self._nodes.items() if not node.owner}
        data = [path for path, node in self._nodes.items() if node.role is Role.DATA]
        layers = {name: network[name] for name in [*data, *network.layers] if name in outputs and name in self._nodes}
        self.names = [name for name, x in layers.items() if batch_dim in x.dims and x.dtype != "string"]
        read = {name: _by_sequence(layers[name]) for name in self.names}
        return [{name: each[index] for name, each in read.items()} for index in (0, 1)]


def loops_of(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.spec.name == "rec" and node.body]


def differ(a: np.ndarray, b: np.ndarray) -> bool:
    """Whether two arrays, each filled up with zeros, differ by more than rounding does."""
    if a.ndim != b.ndim:
        return False
    shape = np.maximum(a.shape, b.shape)
    a, b = (np.pad(x, [(0, n) for n in shape - x.shape]) if x.ndim else x for x in (a.astype(float), b.astype(float)))
    scale = np.abs(a).max(where=np.abs(a) < 1e8, initial=0)
    return not np.allclose(a, b, _TOLERANCE, _TOLERANCE * scale, equal_nan=True)


def _looped_layers(nodes: Mapping[str, Node], built: Mapping[str, Template]) -> list[str]:
    """Those whose steps can be stacked, because they have no dynamic dim that exists only inside the loop."""
    outside = {dim for path, x in built.items() if path in nodes and not nodes[path].owner for dim in x.dims}
    return [
        path
        for path, x in built.items()
        if path in nodes and (owner := nodes[path].owner) and owner.spec.name == "rec" and not owner.owner
        if all(dim in outside or not dim.is_dynamic for dim in x.own_dims)
    ]


def _by_sequence(x: Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The axes come in an order that is the same however the layer was built."""
    x, rows = ops.masked(x), [batch_dim, *filter(None, [x.beam_dim])]
    others = sorted(x.dims_without(*rows), key=lambda dim: (dim is not x.time_dim, not dim.is_dynamic, dim.name))
    sizes = ops.longest(x.time_dim, rows) if x.time_dim else ops.full(Template(rows, "int32"), 1)
    values = x.raw_as([*rows, *others]), sizes.raw
    return values if x.beam_dim else (values[0][:, None], values[1][:, None])
