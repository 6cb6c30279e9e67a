"""`returnn.datasets.numpy_dump`."""

from returnn_tf.datasets.sources.numpy_dump import NumpyDumpDataset

__all__ = ["NumpyDumpDataset"]
