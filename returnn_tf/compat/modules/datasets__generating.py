"""`returnn.datasets.generating`."""

from contextlib import suppress

from returnn_tf.base import UserError
from returnn_tf.datasets import Dataset, DatasetSeq
from returnn_tf.datasets.sources.static import StaticDataset
from returnn_tf.datasets.synthetic import (
    CopyTaskDataset,
    DummyDataset,
    DummyDatasetMultipleDataKeys,
    DummyDatasetMultipleSequenceLength,
    GeneratingDataset,
    Task12AXDataset,
    TaskEpisodicCopyDataset,
    TaskNumberBaseConvertDataset,
    TaskVariableAssignmentDataset,
    TaskXmlModelingDataset,
)
from returnn_tf.datasets.vocabulary import BytePairEncoding, CharacterTargets, Vocabulary

__all__ = [
    "BytePairEncoding",
    "CharacterTargets",
    "CopyTaskDataset",
    "Dataset",
    "DatasetSeq",
    "DummyDataset",
    "DummyDatasetMultipleDataKeys",
    "DummyDatasetMultipleSequenceLength",
    "GeneratingDataset",
    "StaticDataset",
    "Task12AXDataset",
    "TaskEpisodicCopyDataset",
    "TaskNumberBaseConvertDataset",
    "TaskVariableAssignmentDataset",
    "TaskXmlModelingDataset",
    "Vocabulary",
]

# Without the extra `audio`, the other names must still import.
with suppress(UserError):
    from returnn_tf.datasets.audio import ExtractAudioFeatures, LibriSpeechCorpus

    __all__ += ["ExtractAudioFeatures", "LibriSpeechCorpus"]
