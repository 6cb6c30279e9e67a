"""Pretrained models of Hugging Face as rf models. `hub` fetches and reads their files, and each family has a file."""

from returnn_tf.pretrained.families import config_of
from returnn_tf.pretrained.hub import is_pretrained, model_folder
from returnn_tf.pretrained.llama import load_llama

__all__ = ["config_of", "is_pretrained", "load_llama", "model_folder"]
