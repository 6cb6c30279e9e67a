"""Corpora, their order in each epoch, and batches.

`init_dataset` makes any dataset from a dict as a config holds it. The base classes are for datasets of your own, and
`HDFWriter` stores data for `HDFDataset`. Importing this package does not load TensorFlow.
"""

from returnn_tf.datasets.batching.options import BatchOptions
from returnn_tf.datasets.batching.stats import EpochStats
from returnn_tf.datasets.core.cached import CachedDataset2
from returnn_tf.datasets.core.dataset import Dataset
from returnn_tf.datasets.core.factory import get_dataset_class, init_dataset
from returnn_tf.datasets.core.indexed import IndexedDataset
from returnn_tf.datasets.core.ordered import OrderedDataset
from returnn_tf.datasets.core.sequence import DatasetSeq
from returnn_tf.datasets.hdf import HDFDataset, HDFWriter, NextGenHDFDataset
from returnn_tf.datasets.vocabulary import CharacterTargets, Vocabulary

__all__ = [
    "BatchOptions",
    "CachedDataset2",
    "CharacterTargets",
    "Dataset",
    "DatasetSeq",
    "EpochStats",
    "HDFDataset",
    "HDFWriter",
    "IndexedDataset",
    "NextGenHDFDataset",
    "OrderedDataset",
    "Vocabulary",
    "get_dataset_class",
    "init_dataset",
]
