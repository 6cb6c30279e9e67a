"""Corpora of audio clips with transcripts, and the features made of them. See docs/guide/audio.md."""

from importlib.util import find_spec

from returnn_tf.base.errors import UserError

__all__ = ["AudioFileDataset", "ExtractAudioFeatures", "LibriSpeechCorpus", "OggZipDataset"]

if _missing := [package for package in ("av", "soundfile", "soxr", "scipy") if not find_spec(package)]:
    raise UserError(f"audio datasets need {', '.join(_missing)}.", "Install them: pip install 'returnn-tf[audio]'")

from returnn_tf.datasets.audio.features import ExtractAudioFeatures
from returnn_tf.datasets.audio.files import AudioFileDataset
from returnn_tf.datasets.audio.librispeech import LibriSpeechCorpus
from returnn_tf.datasets.audio.ogg_zip import OggZipDataset
