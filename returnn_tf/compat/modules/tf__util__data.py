"""`returnn.tf.util.data`."""

from returnn_tf.compat.objects.data import Data
from returnn_tf.compat.objects.dims import DimensionTag, FeatureDim, SpatialDim
from returnn_tf.network import single_step_dim
from returnn_tf.tensor import batch_dim
from returnn_tf.tensor.marked_dim import ImplicitDynSizeDim, ImplicitSparseDim, OptionalDim

__all__ = [
    "Data",
    "Dim",
    "DimensionTag",
    "FeatureDim",
    "ImplicitDynSizeDim",
    "ImplicitSparseDim",
    "OptionalDim",
    "SpatialDim",
    "batch_dim",
    "single_step_dim",
]

Dim = DimensionTag
