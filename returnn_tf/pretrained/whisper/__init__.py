"""Whisper (Radford et al., 2022): speech recognition and translation by a Transformer on windows of 30 seconds."""

from returnn_tf.pretrained.whisper.loading import config_of, load_whisper
from returnn_tf.pretrained.whisper.model import Whisper

__all__ = ["Whisper", "config_of", "load_whisper"]
