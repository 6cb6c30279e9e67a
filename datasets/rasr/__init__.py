"""Data from the speech recognition toolkit RASR, once called Sprint. See docs/guide/rasr-data.md."""

from returnn_tf.datasets.rasr.bliss import Segment, read_segments
from returnn_tf.datasets.rasr.cache import SprintCacheDataset
from returnn_tf.datasets.rasr.extern import ExternSprintDataset
from returnn_tf.datasets.rasr.labeling import AllophoneLabeling
from returnn_tf.datasets.rasr.lexicon import Lexicon
from returnn_tf.datasets.rasr.writer import writing_cache

__all__ = [
    "AllophoneLabeling",
    "ExternSprintDataset",
    "Lexicon",
    "Segment",
    "SprintCacheDataset",
    "read_segments",
    "writing_cache",
]
