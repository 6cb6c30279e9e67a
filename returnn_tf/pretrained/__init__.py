"""Pretrained models of Hugging Face as rf models. `hub` fetches and reads their files, and each family has a file."""

from returnn_tf.base.model_names import is_pretrained
from returnn_tf.pretrained.families import config_of
from returnn_tf.pretrained.hub import model_folder
from returnn_tf.pretrained.llama import load_llama
from returnn_tf.pretrained.wav2vec2 import load_wav2vec2
from returnn_tf.pretrained.whisper import load_whisper

__all__ = ["config_of", "is_pretrained", "load_llama", "load_wav2vec2", "load_whisper", "model_folder"]
