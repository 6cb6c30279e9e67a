"""The `Target` of forwarding, search and exports, and the config key `weights_dtype`."""

from __future__ import annotations

import dataclasses
from typing import Literal, get_args

from returnn_tf.base import Config, UserError
from returnn_tf.base.errors import located, unknown
from returnn_tf.native_ops import WeightsDtype
from returnn_tf.network import Graph
from returnn_tf.tensor import Target

__all__ = ["inference_target", "weights_dtype"]

_WHERE = "config key 'weights_dtype'"


def weights_dtype(config: Config) -> WeightsDtype:
    """The config's choice, checked."""
    given, choices = config.settings.weights_dtype, get_args(WeightsDtype)
    if given not in choices:
        with located(_WHERE):
            raise unknown("type of weights", given, choices)
    return given  # type: ignore[return-value]


def inference_target(
    config: Config,
    graph: Graph | None = None,
    *,
    ops: Literal["native", "rasr", "stock", "onnx"] = "native",
    device: Literal["cpu", "gpu"] | None = None,
) -> Target:
    """For a graph that trains nothing. On a CPU, its products read weights that are packed once.

    Args:
        config: Gives `weights_dtype`.
        graph: The network, if it is known.
        ops: Which ops the graph may hold.
        device: Where it will run. By default where this process runs it.
    """
    target = Target(ops=ops, weights=weights_dtype(config))
    if device or (target.rounds_weights and config.settings.device.lower().startswith("cpu")):
        target = dataclasses.replace(target, device=device or "cpu")
    if target.rounds_weights and target.device != "cpu":
        raise UserError(f"{target.weights!r} is only implemented for the CPU.", "Set device = 'cpu'.", _WHERE)
    if target.rounds_weights and ops in ("stock", "onnx"):
        hint = "Export a SavedModel with --native-ops, or remove the key. ONNX files have --weights int8."
        raise UserError(f"{target.weights!r} needs the native ops, which this export is to do without.", hint, _WHERE)
    # Packed weights get no gradient, and a "gradient" layer may ask for one.
    differentiates = graph is not None and any(node.spec.name == "gradient" for node in graph.nodes)
    pays = target.device == "cpu" and ops == "native" and not differentiates
    return dataclasses.replace(target, keeps_packed_weights=pays or target.rounds_weights)
