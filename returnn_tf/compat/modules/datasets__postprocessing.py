"""`returnn.datasets.postprocessing`."""

from returnn_tf.datasets.combinators.postprocessing import LaplaceOrdering, PostprocessingDataset, Sequential

__all__ = ["LaplaceOrdering", "PostprocessingDataset", "Sequential"]
