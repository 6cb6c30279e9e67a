import numpy as np
import pytest
import scipy.signal
from audio_files import RATE, signal

from returnn_tf.base import UserError
from returnn_tf.datasets.audio import ExtractAudioFeatures
from returnn_tf.datasets.audio.perturbation import change_pitch, change_speed, change_tempo

NO_CHANGE = {"rnd_zoom_switch": 0, "rnd_stretch_switch": 0, "rnd_pitch_switch": 0}
NARROW = {"n_mels": 26, "fmin": 60, "fmax": 3800, "center": False}
PER_SEQ = {"norm_mean": "per_seq", "norm_std_dev": "per_seq"}

# From RETURNN 1.20261022 with librosa 0.11: the shape, and six values spread evenly over the array.
RECORDED = [
    ({}, (26, 40), [0.36557, 1.46377, -2.27825, -27.3906, -4.61357, -8.9553]),
    (
        {"num_feature_filters": 13, "with_delta": 2, "preemphasis": 0.97, "feature_options": NARROW},
        (23, 39),
        [0.194344, 0.891724, 18.3386, -0.171755, -1.46668, 0.962692],
    ),
    (
        {"features": "log_mel_filterbank", "num_feature_filters": 20},
        (26, 20),
        [-0.625467, 2.18588, -4.33385, -4.70455, -4.05443, -5.51591],
    ),
    (
        {"features": "log_log_mel_filterbank", "num_feature_filters": 20},
        (26, 20),
        [-4.07591, 6.79251, 12.7375, 13.4504, 12.1586, 14.8323],
    ),
    (
        {"features": "db_mel_filterbank", "join_frames": 3, "window_len": 0.0251, **PER_SEQ},
        (9, 120),
        [3.01353, -0.396055, -0.273568, -0.978107, 0.303922, -1.19194],
    ),
    (
        {"features": "linear_spectrogram", "num_feature_filters": 256, "peak_normalization": False},
        (26, 256),
        [2.06679, 0.583864, 0.353709, 0.40269, 0.291076, 0.320048],
    ),
    (
        {"features": "raw", "norm_mean": 0.5, "norm_std_dev": 2},
        (2000, 1),
        [-0.170961, -0.348922, -0.474428, -0.456323, -0.546548, -0.614347],
    ),
    (
        {"features": "raw", "random_permute": NO_CHANGE | {"rnd_zoom_switch": 1}},
        (1800, 1),
        [0.139648, -0.186881, -0.42058, -0.384579, -0.534935, -0.643732],
    ),
    (
        {"features": "raw", "random_permute": NO_CHANGE | {"rnd_stretch_switch": 1}},
        (2019, 1),
        [0.140047, 0.630537, -0.419842, 0.289278, -0.108572, -0.203293],
    ),
    (
        {"features": "raw", "random_permute": NO_CHANGE | {"rnd_pitch_switch": 1}},
        (2000, 1),
        [0.122704, -0.244226, 0.521502, -0.345821, 0.460806, 0.183261],
    ),
]


def extract(samples=None, **options):
    return ExtractAudioFeatures(**options).get_audio_features(signal() if samples is None else samples, RATE, "tag")


@pytest.mark.parametrize(("options", "shape", "values"), RECORDED)
def test_features_are_returnns(options, shape, values):
    frames = extract(**options)
    assert (frames.shape, frames.dtype) == (shape, np.float32)
    np.testing.assert_allclose(frames.ravel()[np.linspace(0, frames.size - 1, 6).astype(int)], values, 1e-5, 1e-4)


def test_the_spectrogram_is_scipys():
    *_, spectrum = scipy.signal.stft(signal(), nperseg=200, noverlap=120, padded=False)
    frames = extract(features="linear_spectrogram", num_feature_filters=100, peak_normalization=False)
    np.testing.assert_allclose(frames, 100 * np.abs(spectrum[1:].T), atol=1e-5)


@pytest.mark.parametrize(
    ("change", "length", "hertz"),
    [
        (lambda x: change_speed(x, 1.25), 12800, 500),
        (lambda x: change_tempo(x, 1.25), 12800, 400),
        (lambda x: change_pitch(x, 12), 16000, 800),
    ],
)
def test_perturbing_a_tone(change, length, hertz):
    changed = change(np.sin(2 * np.pi * 400 * np.arange(2 * RATE) / RATE))
    assert len(changed) == length
    assert np.abs(np.fft.rfft(changed)).argmax() * RATE / length == pytest.approx(hertz, abs=1)


def test_statistics_from_files_as_people_save_them(tmp_path):
    (tmp_path / "mean").write_bytes(b"\xef\xbb\xbf# mean\r\n1.0\r\n\r\n-2E0")
    options = {"num_feature_filters": 2, "join_frames": 2}
    frames = extract(**options, norm_mean=tmp_path / "mean", norm_std_dev=[2, 4])
    np.testing.assert_allclose(frames, (extract(**options) - [1, -2, 1, -2]) / [2, 4, 2, 4], atol=1e-5)


def test_silence_stays_finite_and_the_input_is_not_changed():
    assert np.isfinite(extract(np.zeros(800), **PER_SEQ)).all()
    samples = signal()
    extract(samples, preemphasis=0.9)
    np.testing.assert_array_equal(samples, signal())


def test_channels_stay_apart():
    frames = extract(np.array([[1, 2], [3, 4], [5, 8]]), features="raw", num_channels=2, join_frames=2)
    np.testing.assert_array_equal(frames * 8, [[[1, 3], [2, 4]], [[5, 5], [8, 8]]])


def test_the_configs_functions_are_called_by_keyword():
    def features(audio, sample_rate, random_state, window_len, step_len, num_feature_filters, scale):
        return audio.reshape(-1, num_feature_filters) * scale

    frames = extract(
        np.array([[0.5, 0], [1, 0], [0, 0], [-1, 0]]),
        pre_process=lambda audio, sample_rate, random_state: audio[::-1, 0],
        features=features,
        num_feature_filters=2,
        feature_options={"scale": 2},
        post_process=lambda frames, seq_name: frames + len(seq_name),
    )
    np.testing.assert_array_equal(frames, [[1, 3], [5, 4]])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"features": "log_mel"}, "unknown kind of audio features 'log_mel'"),
        ({"features": "f0"}, "'f0' are not implemented"),
        ({"feature_options": {"n_mel": 3}}, "Did you mean 'n_mels'"),
        ({"random_permute": {"rnd_zoom": 1}}, "unknown option 'rnd_zoom'"),
        ({"num_channels": 2}, "only with 'features': 'raw'"),
        ({"norm_mean": [1, 2]}, "2 values, but there are 40 features"),
        ({"norm_std_dev": 0}, "must be above 0"),
        ({"norm_mean": __file__}, "expected numbers only"),
        ({"sample_rate": "16k"}, "whole number of Hz"),
        ({"sample_rate": 16}, "8,000 Hz cannot be resampled to 16 Hz"),
        ({"window_len": 25}, "in seconds"),
        ({"num_feature_filters": 200}, "128 mel filters cannot give 200"),
        ({"features": "raw", "num_channels": 2}, "1 channels, but 'num_channels' is 2"),
        ({"samples": np.zeros(0)}, "no samples"),
        ({"samples": np.ones(100), "with_delta": True}, "2 frames, but 'with_delta' needs 9"),
        ({"samples": np.ones(100), "feature_options": {"center": False}}, "do not fill one window"),
        ({"post_process": lambda frames, seq_name: frames.T}, r"'post_process' returned the shape \(40, 26\)"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(UserError, match=message):
        extract(**options)
