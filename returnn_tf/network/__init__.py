"""Name resolution, the builder, parameter stores and the registries. No concrete layer is known here."""

from returnn_tf.network.builder import Network, build, build_on
from returnn_tf.network.context import LayerContext, single_step_dim
from returnn_tf.network.extern_data import ExternData
from returnn_tf.network.graph import Graph
from returnn_tf.network.losses import LossTerms
from returnn_tf.network.params import ShapeStore, VariableStore
from returnn_tf.network.resolve import resolve
from returnn_tf.network.spec import SEARCH, Mode, layer, loss

__all__ = [
    "SEARCH",
    "ExternData",
    "Graph",
    "LayerContext",
    "LossTerms",
    "Mode",
    "Network",
    "ShapeStore",
    "VariableStore",
    "build",
    "build_on",
    "layer",
    "loss",
    "resolve",
    "single_step_dim",
]
