"""`returnn.datasets.meta`."""

from returnn_tf.datasets.combinators import (
    CombinedDataset,
    ConcatDataset,
    ConcatSeqsDataset,
    MetaDataset,
    MultiEpochDataset,
    VariableDataset,
)
from returnn_tf.datasets.sampling.epoch_filter import EpochWiseFilter
from returnn_tf.datasets.synthetic import AnythingDataset

__all__ = [
    "AnythingDataset",
    "CombinedDataset",
    "ConcatDataset",
    "ConcatSeqsDataset",
    "EpochWiseFilter",
    "MetaDataset",
    "MultiEpochDataset",
    "VariableDataset",
]
