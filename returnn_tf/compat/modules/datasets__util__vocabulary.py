"""`returnn.datasets.util.vocabulary`."""

from returnn_tf.datasets.vocabulary import (
    BytePairEncoding,
    CharacterTargets,
    HuggingFaceTokenizer,
    SamplingBytePairEncoding,
    SentencePieces,
    Utf8ByteTargets,
    Vocabulary,
)

__all__ = [
    "BytePairEncoding",
    "CharacterTargets",
    "HuggingFaceTokenizer",
    "SamplingBytePairEncoding",
    "SentencePieces",
    "Utf8ByteTargets",
    "Vocabulary",
]
