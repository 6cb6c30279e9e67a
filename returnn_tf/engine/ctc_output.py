"""Which layer of a model CTC trains, and with which blank and target."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from returnn_tf.base.errors import EagerOnly, Unavailable
from returnn_tf.engine.model import ModelRuntime, lowered
from returnn_tf.engine.networks import untrained_outputs
from returnn_tf.engine.vocabularies import target_of
from returnn_tf.network import Graph, Mode
from returnn_tf.network.graph import Node, Ref, Role
from returnn_tf.tensor import Dim

__all__ = ["CtcOutput", "find_ctc"]

_PASS_ON = {"copy", "identity", "subnetwork", "reinterpret_data", "cast", "input"}
_NORMALIZERS = {"softmax", "log_softmax", "log", "safe_log"}


@dataclasses.dataclass(frozen=True)
class CtcOutput:
    """The input of a CTC loss.

    Attributes:
        layer: Its name in the layer dict or, for rf, in `entries`.
        target: The data key whose labels it gives.
        options: What the layer `ctc_search` needs to know of it.
        entries: For rf: the layer dict that `train_step` has written.
        is_searchable: False if the loss's labels are computed from the target's in a way that cannot be undone.
    """

    layer: str
    target: str
    options: Mapping[str, Any]
    entries: Mapping[str, Any] | None = None
    is_searchable: bool = True

    @property
    def blank_index(self) -> int:
        """The blank's class in the "log_probs" of `ctc_graph`. A negative one counts from the end."""
        return -1 if self.options.get("labels_skip_blank") else self.options["blank_index"]

    @property
    def label_loop(self) -> bool:
        return self.options.get("label_loop", True)

    @property
    def num_classes(self) -> int | None:
        """Known for rf only."""
        classes = self.options.get("class_dim")
        return classes.size if isinstance(classes, Dim) else None


def find_ctc(model: ModelRuntime, layer: str | None = None) -> CtcOutput | None:
    """The model's CTC output or, for a layer dict, the one that is `layer` but for copies and a softmax.

    Of several, one for the labels of a data key wins, then one for the default target, then the one with the most
    layers below it. For rf this takes a dry run of `train_step`.
    """
    try:
        graph = lowered(model.config, model.resolve(Mode(losses=False), untrained_outputs(model.config)))
    except (Unavailable, EagerOnly):  # A config may be for recognition only.
        return None
    is_from_rf = model.module is not None or model.config.settings.compiled_from_rf
    entries = graph.as_net_dict() if is_from_rf else None
    found = [each for node in graph.nodes if not node.owner and (each := _trained_by(node, graph, entries))]
    if layer is not None:
        wanted = _origin(model.resolve(Mode(losses=False), [layer]).refs[layer].node)
        found = [(node, output) for node, output in found if _origin(node) == wanted]
    default = model.extern_data.default_target
    depth = {node: len(_ancestors([node])) for node, _ in found}
    ranked = sorted(found, key=lambda each: (each[1].is_searchable, each[1].target == default, depth[each[0]]))
    return ranked[-1][1] if ranked else None


def _trained_by(node: Node, graph: Graph, entries: Mapping[str, Any] | None) -> tuple[Node, CtcOutput] | None:
    """If `node` has a CTC loss or is one: the node whose output that trains."""
    if node.role is Role.LAYER and node.common.loss == "ctc":
        loss_opts = node.common.loss_opts or {}
        ctc_opts = loss_opts.get("ctc_opts") or {}
        options = {
            "blank_index": ctc_opts.get("blank_index", -1),
            "label_loop": bool(ctc_opts.get("label_loop", True) and ctc_opts.get("ctc_merge_repeated", True)),
            "input_type": "logits" if loss_opts.get("output_in_log_space") else "prob",
        }
        target = target_of(dataclasses.replace(graph, refs={node.path: Ref(node)}), node.path)
        return node, CtcOutput(node.path, target, options, entries)
    if node.spec.name != "ctc_loss":
        return None
    logits, labels = node.options["logits"], _ancestors([node.options["targets"].node], by_sources=True)
    keys = [each.name.removeprefix("data:") for each in labels if each.role is Role.DATA]
    target = next(iter(keys), graph.extern_data.default_target)
    options = {
        "blank_index": node.options.get("blank_index", -1),
        "label_loop": node.options.get("label_loop", True),
        "input_type": "logits",
        "axis": node.options.get("input_spatial_dim", "T"),
        "class_dim": node.options.get("class_dim", "F"),
    }
    changes = [each for each in labels if each.spec.name in ("combine", "eval") and _reads_data(each)]
    is_shifted = options["blank_index"] == 0 and len(changes) == 1 and _adds_one(changes[0])
    options["labels_skip_blank"] = is_shifted
    return logits.node, CtcOutput(repr(logits), target, options, entries, bool(keys) and (is_shifted or not changes))


def _ancestors(nodes: Iterable[Node], *, by_sources: bool = False) -> list[Node]:
    """The nodes and all that they read. `by_sources` leaves out what only their options name, such as positions."""
    found = dict.fromkeys(nodes)
    waiting = list(found)
    while waiting:
        node = waiting.pop()
        for ref in node.sources if by_sources else node.needs:
            if ref.node not in found:
                found[ref.node] = None
                waiting.append(ref.node)
    return list(found)


def _reads_data(node: Node) -> bool:
    return any(each.role is Role.DATA for each in _ancestors([node], by_sources=True))


def _adds_one(node: Node) -> bool:
    constants = [ref.node.options.get("value") for ref in node.sources if ref.node.spec.name == "constant"]
    return node.options.get("kind") == "add" and len(node.sources) == 2 and list(map(str, constants)) == ["1"]


def _origin(node: Node) -> str:
    """The layer whose scores `node` passes on, perhaps normalised."""
    while node.role is Role.LAYER and len(node.sources) == 1 and not node.sources[0].part:
        is_normalizer = node.spec.name == "activation" and node.options.get("activation") in _NORMALIZERS
        if not (is_normalizer or node.spec.name in _PASS_ON):
            break
        node = node.sources[0].node
    return node.path
