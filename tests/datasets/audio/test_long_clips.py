"""Features are computed in blocks, which must change neither their values nor grow with the clip."""

import tracemalloc

import numpy as np
import pytest
from audio_files import RATE, encoded, signal, write_files

from returnn_tf.datasets import init_dataset
from returnn_tf.datasets.audio import ExtractAudioFeatures, decoding, signals

OPTIONS = [
    {"features": "mfcc", "with_delta": 2, "preemphasis": 0.97, "feature_options": {"n_mels": 40}},
    {"features": "log_mel_filterbank", "norm_mean": "per_seq", "norm_std_dev": "per_seq"},
    {"features": "log_log_mel_filterbank", "window_len": 0.0252},
    {"features": "db_mel_filterbank", "feature_options": {"center": False}, "step_len": 0.03},
    {"features": "linear_spectrogram", "num_feature_filters": 100},
    {"features": "raw", "preemphasis": 0.9, "norm_std_dev": "per_seq"},
]
STRETCHED = {"features": "raw", "random_permute": {"rnd_stretch_switch": 1, "rnd_pitch_switch": 1}}


@pytest.mark.parametrize("options", [*OPTIONS, STRETCHED], ids=lambda options: options["features"])
def test_blocks_give_the_values_of_the_whole(options, monkeypatch):
    sound = signal(9001) * np.linspace(0, 1, 9001) ** 8
    whole = ExtractAudioFeatures(**options).get_audio_features(sound, RATE)
    monkeypatch.setattr(signals, "_BLOCK_VALUES", 700)
    np.testing.assert_allclose(ExtractAudioFeatures(**options).get_audio_features(sound, RATE), whole, 1e-6, 1e-6)
    monkeypatch.setattr(signals, "_MAX_FLOAT64_VALUES", 0)
    np.testing.assert_allclose(ExtractAudioFeatures(**options).get_audio_features(sound, RATE), whole, 1e-5, 2e-5)


@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: options["features"])
def test_memory_is_that_of_the_samples_and_the_features(options, tmp_path, monkeypatch):
    """With blocks so small that a minute counts as long."""
    length = 60 * RATE
    write_files(tmp_path, {"x.wav": encoded(signal(length))})
    ExtractAudioFeatures(**options).get_audio_features(signal(9000), RATE)  # imports and tables
    monkeypatch.setattr(decoding, "BLOCK_SAMPLES", 2**13)
    monkeypatch.setattr(signals, "_BLOCK_VALUES", 2**13)
    monkeypatch.setattr(signals, "_MAX_FLOAT64_VALUES", 0)
    dataset = init_dataset({"class": "AudioFileDataset", "path": tmp_path, "audio": options})
    tracemalloc.start()
    try:
        features = next(dataset.sequences()).features["data"]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1.5 * 4 * length + 2 * features.nbytes
