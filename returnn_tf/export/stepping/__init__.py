"""Decoders and language models as `Stepper`s, from which each exporter derives its own way to pass state."""

from returnn_tf.export.stepping.decoder import END_FLAG, LENGTH, STEP
from returnn_tf.export.stepping.decoder_stepper import LIMIT, DecoderStepper
from returnn_tf.export.stepping.language_model import LanguageModelStepper

__all__ = ["END_FLAG", "LENGTH", "LIMIT", "STEP", "DecoderStepper", "LanguageModelStepper"]
