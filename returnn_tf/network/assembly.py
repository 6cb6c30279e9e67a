"""A layer dict that is built while it is written."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from returnn_tf.network.builder import Builder, Network, finish
from returnn_tf.network.extern_data import ExternData
from returnn_tf.network.graph import Graph, Node, Ref, Role, with_regions
from returnn_tf.network.resolve import Resolver
from returnn_tf.network.scope import Scope
from returnn_tf.network.spec import Mode
from returnn_tf.tensor import Tensor


class Assembly:
    """Each entry may read earlier ones, and values that were given names. Look any of them up by its name."""

    def __init__(self) -> None:
        self._scope = Scope({}, Mode(), ExternData({}))
        self._resolver = Resolver(self._scope, ())
        self._builder = Builder()
        self._order: list[Node] = []

    def give(self, name: str, value: Tensor) -> None:
        head, _, part = name.partition("/")
        self._builder.values[Ref(self._scope.given(head), part)] = value

    def give_data(self, key: str, value: Tensor) -> None:
        """Make `value` the key `key` of the extern data."""
        self._order.append(node := self._scope.given(f"data:{key}", Role.DATA))
        self._builder.values[Ref(node)] = value

    def add(self, name: str, options: Mapping[str, Any], *, is_trial: bool = False) -> None:
        """Build a layer. A trial, such as a layer of a loop's body, only shows its dims, and joins no graph."""
        self._scope.layers[name] = options
        for node in self._resolver.link_from(self._scope.layer(name)):
            self._builder.build(node)
            if not is_trial:
                self._order.append(node)

    def __getitem__(self, name: str) -> Tensor:
        return self._builder.get(self._scope.lookup(name))

    def finish(self, graph: Graph, outputs: Iterable[str]) -> Network:
        """Make `graph` hold all that was added, with the layers `outputs` as its results."""
        for node in self._order:
            node.after = [ref.node for ref in node.needs]
        graph.order, graph.nodes = self._order, with_regions(self._order)
        graph.refs = {name: self._scope.lookup(name) for name in outputs}
        graph.data_keys = [node.name.removeprefix("data:") for node in self._order if node.role is Role.DATA]
        return finish(self._builder, graph.refs)
