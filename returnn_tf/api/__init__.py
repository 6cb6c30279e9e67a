"""The Python API. Users reach its names as `returnn_tf.load` and so on."""

from returnn_tf.api.loading import load, train
from returnn_tf.api.model import Hypothesis, Model
from returnn_tf.decoding.kneser_ney import estimate_ngram
from returnn_tf.speech.transcript import Transcript, Word
from returnn_tf.streaming.stream import Stream

__all__ = ["Hypothesis", "Model", "Stream", "Transcript", "Word", "estimate_ngram", "load", "train"]
