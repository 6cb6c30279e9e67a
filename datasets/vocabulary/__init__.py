"""Map text to label ids and back."""

from returnn_tf.datasets.vocabulary.bpe import BytePairEncoding
from returnn_tf.datasets.vocabulary.huggingface import HuggingFaceTokenizer
from returnn_tf.datasets.vocabulary.sampled_bpe import SamplingBytePairEncoding
from returnn_tf.datasets.vocabulary.sentence_pieces import SentencePieces
from returnn_tf.datasets.vocabulary.words import CharacterTargets, Utf8ByteTargets, Vocabulary, as_vocabulary

__all__ = [
    "BytePairEncoding",
    "CharacterTargets",
    "HuggingFaceTokenizer",
    "SamplingBytePairEncoding",
    "SentencePieces",
    "Utf8ByteTargets",
    "Vocabulary",
    "as_vocabulary",
]
