"""`returnn-tf summary`: what a config's network is made of."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from returnn_tf.base import Config, UserError
from returnn_tf.base.files import PathLike
from returnn_tf.base.log import log
from returnn_tf.engine.model import trace
from returnn_tf.engine.networks import Networks, untrained_outputs
from returnn_tf.engine.preflight import check_supported
from returnn_tf.engine.reporting.drawing import Box, draw
from returnn_tf.engine.stages import final_epoch
from returnn_tf.network import SEARCH, Mode, Network, ShapeStore
from returnn_tf.network.graph import Node, Ref, Role
from returnn_tf.network.spec import Unit
from returnn_tf.tensor import Template

__all__ = ["Summary", "summarize"]

_KEYS_OF_A_MODEL = "network", "get_network", "get_model", "compiled_from_rf", "extern_data", "num_outputs"


@dataclasses.dataclass(frozen=True)
class Summary:
    """Each layer with its output, in the order of building, and the parameters by their names in a checkpoint.

    `places` says of each layer in the body of a loop whether it runs "inside" that, or "before" or "after" it.
    """

    layers: Mapping[Node, Template]
    params: Mapping[str, Sequence[int]]
    places: Mapping[Node, str] = dataclasses.field(default_factory=dict)
    inputs: Mapping[str, Template] = dataclasses.field(default_factory=dict)

    def as_json(self) -> dict[str, Any]:
        layers = {
            node.path: {
                "class": node.spec.name,
                "from": [repr(source) for source in node.sources],
                "dims": [dim.name for dim in output.dims],
                "shape": output.shape,
                "dtype": output.dtype,
                "sparse_dim": output.sparse_dim.size if output.sparse_dim else None,
                "loop": self.places.get(node),
            }
            for node, output in self.layers.items()
        }
        return {"params": {name: list(shape) for name, shape in self.params.items()}, "layers": layers}

    def draw(self, path: PathLike) -> None:
        """Write a picture: SVG or, if the name ends in `.dot`, a graph for Graphviz."""
        boxes = {key: Box(key, "input", repr(template), None, []) for key, template in self.inputs.items()}
        names = {*boxes, *(node.path for node in self.layers)}
        for node, output in self.layers.items():
            reads = [read for read in dict.fromkeys(_origins(_reads(node))) if read[0] in names]
            boxes[node.path] = Box(node.path, node.spec.name, repr(output), self.places.get(node), reads)
        draw([*boxes.values()], path)

    def __str__(self) -> str:
        layers = [(node.path, node.spec.name, self.places.get(node, ""), repr(x)) for node, x in self.layers.items()]
        params = [(name, str(list(shape)), f"{math.prod(shape):,}") for name, shape in self.params.items()]
        total = f"{sum(map(math.prod, self.params.values())):,} parameters in {len(layers):,} layers"
        tables = (
            _table([("layer", "class", "loop" * bool(self.places), "output"), *layers]),
            _table([("parameter", "shape", "size"), *params]),
        )
        return "\n\n".join([*tables, total])


def summarize(config: Config, epoch: int | None = None, *, search: bool = False) -> Summary:
    """Build the network that `epoch` is trained with, or else that of a `search`, without data or variables."""
    if epoch is not None and epoch < 1:
        raise UserError(f"epochs count from 1, so there is no epoch {epoch}.")
    check_supported(config, "summary")
    if not any(map(config.has, _KEYS_OF_A_MODEL)):  # such as one that only describes datasets, for the tools
        log.warning("the config has no model: it sets none of %s.", ", ".join(_KEYS_OF_A_MODEL))
        return Summary({}, {})
    networks, store = Networks(config, epoch or final_epoch(config), 0), ShapeStore()
    if search:
        graph = networks.resolve(SEARCH, config.settings.search_output_layer)
    else:
        graph = networks.resolve(Mode(losses=True), untrained_outputs(config), train=True)
    built: list[Network] = []
    step = trace(config, graph, store, lambda run, network: built.append(network), train=not search)
    nodes = {node.path: node for node in graph.nodes}
    layers = {nodes[path]: output for path, output in built[0].layers.items() if path in nodes}
    inputs = {f"data:{key}": template for key, template in step.templates.items()}
    return Summary(layers, store.shapes, dict(_places(layers, built[0].layers_in_loops)), inputs)


def _places(in_order: Iterable[Node], inside: Collection[str]) -> Iterator[tuple[Node, str]]:
    begun = set()
    for node in in_order:
        loops = [owner for owner in node.owners()[1:] if owner.plan.unit and owner.plan.unit.kind is Unit.Kind.LOOP]
        if node.path in inside:
            begun.update(loops)
            yield node, "inside"
        elif loops:
            yield node, "after" if loops[0] in begun else "before"


def _reads(node: Node) -> list[Ref]:
    """A layer that passes its input to its unit is drawn as reading that unit's result alone."""
    passed_on = node.sources if any(inner.role is Role.SOURCE for inner in node.body) else []
    results = [ref for option in node.plan.regions for ref in node.options[option].results.values()]
    return [ref for ref in (*node.needs, *node.roots.values(), *results) if ref not in passed_on]


def _origins(refs: Iterable[Ref], is_previous: bool = False) -> Iterator[tuple[str, bool]]:
    """The layers and inputs that `refs` stand for, each with whether it is read through `prev:`."""
    for node in (ref.node for ref in refs):
        if node.origin:
            yield from _origins([node.origin], True)
        elif node.role is Role.FRAME:
            yield from _origins(node.sources, is_previous)
        elif node.role is Role.SOURCE and node.parent:
            yield from _origins(node.parent.sources, is_previous)
        else:
            yield node.path, is_previous


def _table(rows: Sequence[Sequence[str]]) -> str:
    """Lines are never wrapped or cut, so that they can be searched."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
