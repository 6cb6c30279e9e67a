"""wav2vec 2.0 (Baevski et al., 2020). `model` has its modules, and `loading` fills them from Hugging Face's files."""

from returnn_tf.pretrained.wav2vec2.loading import config_of, load_wav2vec2
from returnn_tf.pretrained.wav2vec2.model import Wav2Vec2

__all__ = ["Wav2Vec2", "config_of", "load_wav2vec2"]
