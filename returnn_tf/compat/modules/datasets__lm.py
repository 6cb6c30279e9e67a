"""`returnn.datasets.lm`."""

from returnn_tf.datasets.rasr import Lexicon
from returnn_tf.datasets.text import LmDataset, TranslationDataset
from returnn_tf.datasets.text.cleaners import get_post_processor

__all__ = ["Lexicon", "LmDataset", "TranslationDataset", "convert_to_ascii", "english_cleaners"]

convert_to_ascii, english_cleaners = get_post_processor("convert_to_ascii"), get_post_processor("english_cleaners")
