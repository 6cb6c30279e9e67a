"""What a search has to know about a model's CTC output, read from the losses that the model is trained with."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from returnn_tf.base.errors import EagerOnly, Unavailable
from returnn_tf.engine.model import ModelRuntime, lowered
from returnn_tf.engine.networks import untrained_outputs
from returnn_tf.export.rasr.config_text import Sections
from returnn_tf.export.rasr.search_config import search_sections
from returnn_tf.network import Mode
from returnn_tf.network.graph import Node

__all__ = ["CtcTopology", "ctc_search", "ctc_topology"]

_BEAM_SIZE = 16


class CtcTopology(NamedTuple):
    """The number of the blank, and whether a label may last for several frames."""

    blank: int
    has_label_loop: bool = True


def ctc_search(topology: CtcTopology, labels_file: str) -> Sections:
    """RASR's options for a search without a lexicon."""
    options = {"blank-label-index": topology.blank, "collapse-repeated-labels": topology.has_label_loop}
    return search_sections("timesync", labels_file, _BEAM_SIZE, options)


def ctc_topology(model: ModelRuntime, layers: Sequence[str], size: int) -> CtcTopology | None:
    """That of an output with `size` classes, which the first of the `layers` gives. None if it is not for CTC.

    The layer's own loss decides, or else the model's CTC losses. Without any, one class more than the target has is
    taken for the blank.
    """
    try:
        nodes = lowered(model.config, model.resolve(Mode(losses=False), untrained_outputs(model.config))).nodes
    except (Unavailable, EagerOnly):  # A config may be for recognition only.
        nodes = []
    own = [node for node in nodes if node.path == layers[0]]
    is_framewise = any(node.common.loss == "ce" for node in own)
    found = {_topology(node, size) for node in own} - {None} or {_topology(node, size) for node in nodes} - {None}
    if len(found) > 1:
        raise Unavailable("its CTC losses differ in their blanks or their label loops.")
    if found and not is_framewise:
        return found.pop()
    extern_data, target = model.extern_data, model.extern_data.default_target
    labels = extern_data[target].sparse_dim if target in extern_data else None
    return CtcTopology(size - 1) if labels and labels.size == size - 1 and not is_framewise else None


def _topology(node: Node, size: int) -> CtcTopology | None:
    if node.spec.name == "ctc_loss":
        options = node.options
    elif node.common.loss == "ctc":
        options = (node.common.loss_opts or {}).get("ctc_opts") or {}
    else:
        return None
    has_label_loop = options.get("label_loop", True) and options.get("ctc_merge_repeated", True)
    return CtcTopology(options.get("blank_index", -1) % size, bool(has_label_loop))
