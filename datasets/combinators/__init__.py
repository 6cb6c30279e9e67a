"""Datasets made of other datasets. Over corpora that are read in bulk, those without workers are read in bulk too.

`postprocessing` is imported on its own, because it needs rf and so TensorFlow.
"""

from returnn_tf.datasets.combinators.by_epoch import MultiEpochDataset, VariableDataset
from returnn_tf.datasets.combinators.combined import CombinedDataset, ConcatDataset
from returnn_tf.datasets.combinators.concat_seqs import ConcatSeqsDataset
from returnn_tf.datasets.combinators.distribute_files import DistributeFilesDataset
from returnn_tf.datasets.combinators.meta import MetaDataset
from returnn_tf.datasets.combinators.multi_proc import MultiProcDataset

__all__ = [
    "CombinedDataset",
    "ConcatDataset",
    "ConcatSeqsDataset",
    "DistributeFilesDataset",
    "MetaDataset",
    "MultiEpochDataset",
    "MultiProcDataset",
    "VariableDataset",
]
