"""Datasets that need no files. For the same seed they make the sequences that RETURNN makes."""

from returnn_tf.datasets.synthetic.anything import AnythingDataset
from returnn_tf.datasets.synthetic.dummy import (
    DummyDataset,
    DummyDatasetMultipleDataKeys,
    DummyDatasetMultipleSequenceLength,
)
from returnn_tf.datasets.synthetic.generating import GeneratingDataset
from returnn_tf.datasets.synthetic.tasks import (
    CopyTaskDataset,
    Task12AXDataset,
    TaskEpisodicCopyDataset,
    TaskNumberBaseConvertDataset,
    TaskVariableAssignmentDataset,
    TaskXmlModelingDataset,
)

__all__ = [
    "AnythingDataset",
    "CopyTaskDataset",
    "DummyDataset",
    "DummyDatasetMultipleDataKeys",
    "DummyDatasetMultipleSequenceLength",
    "GeneratingDataset",
    "Task12AXDataset",
    "TaskEpisodicCopyDataset",
    "TaskNumberBaseConvertDataset",
    "TaskVariableAssignmentDataset",
    "TaskXmlModelingDataset",
]
