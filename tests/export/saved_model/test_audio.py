"""Features in the graph, against those of the datasets."""

from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from audio_files import RATE, encoded, signal, write_files

from returnn_tf.datasets.audio import ExtractAudioFeatures
from returnn_tf.datasets.audio.graph_features import GraphFeatures
from returnn_tf.datasets.audio.spectra import FEATURES

OPTIONS = [
    {"features": "mfcc", "num_feature_filters": 5, "with_delta": 2, "feature_options": {"n_mels": 20, "fmax": 3000}},
    {"features": "log_mel_filterbank", "norm_mean": "per_seq", "norm_std_dev": "per_seq", "join_frames": 3},
    {"features": "log_log_mel_filterbank", "preemphasis": 0.9, "peak_normalization": False, "window_len": 0.0201},
    {"features": "db_mel_filterbank", "feature_options": {"fmin": 60, "center": False}, "norm_mean": np.arange(40)},
    {"features": "linear_spectrogram", "num_feature_filters": 105, "norm_std_dev": 2},
    {"features": "raw", "num_channels": 2, "join_frames": 7},
]


def test_each_kind_of_features_has_a_case():
    assert {options["features"] for options in OPTIONS} == {*FEATURES, "raw"}


@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: options["features"])
def test_like_the_dataset(options, monkeypatch):
    monkeypatch.setattr("returnn_tf.datasets.audio.graph_features._FRAMES_AT_ONCE", 8)
    extractor = ExtractAudioFeatures(**options)
    features = GraphFeatures(extractor, RATE)
    lengths = [1500, features.samples_for(1), 1203]
    clips = np.float32([signal(1500, 0), signal(1500, 1), np.zeros(1500)])
    clips = np.stack([clips, clips[:, ::-1]], -1) if extractor.num_channels else clips
    frames, counts = features(tf.constant(clips), tf.constant(lengths))
    for row, length in enumerate(lengths):
        expected = extractor.get_audio_features(clips[row, :length], RATE)
        np.testing.assert_allclose(frames[row, : counts[row]], expected, rtol=1e-5, atol=1e-5)


CONFIG = """
audio = {"features": "log_mel_filterbank", "num_feature_filters": 3, "with_delta": 1, "random_permute": True}
clips = {"class": "AudioFileDataset", "path": "clips", "audio": audio}
train = dev = {"class": "MetaDataset", "datasets": {"clips": clips}, "data_map": {"data": ("clips", "data")},
               "seq_order_control_dataset": "clips"}
extern_data["data"]["dim"] = 6
network = {"output": {"class": "eval", "from": "data", "eval": "2 * source(0)"}}
"""


def test_from_audio(exporter):
    write_files(Path("clips"), {f"{i}.wav": encoded(signal(1000 + 300 * i, i)) for i in range(2)})
    with_callback = CONFIG + "audio['post_process'] = lambda frames, **_: frames"
    assert "'post_process' is a Python function" in exporter.refusal(with_callback, "--from-audio")

    call = exporter.export(CONFIG, "--from-audio")
    assert f"{RATE} Hz" in exporter.outcome.out
    extractor = ExtractAudioFeatures(features="log_mel_filterbank", num_feature_filters=3, with_delta=1)
    outputs = call("serving_default", data=signal()[None], data_lengths=[2000])
    np.testing.assert_allclose(outputs["output"][0], 2 * extractor.get_audio_features(signal(), RATE), atol=1e-5)
    with pytest.raises(tf.errors.InvalidArgumentError, match="data_lengths needs"):
        call("serving_default", data=signal()[None], data_lengths=[100])
