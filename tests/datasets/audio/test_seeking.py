import numpy as np
import pytest
from audio_files import RATE, encoded, encoded_by_ffmpeg

from returnn_tf.base import UserError
from returnn_tf.datasets.audio import decoded_recordings, decoding
from returnn_tf.datasets.audio.utterances import UtteranceReader
from returnn_tf.datasets.corpora import Utterance

TIME = np.arange(5 * RATE) / RATE
SWEEP = 0.4 * np.sin(2 * np.pi * (100 + 60 * TIME) * TIME)
# How to make each file, and how often it is decoded from its start.
FILES = {
    "wav": (lambda: encoded(SWEEP), 0),
    "flac": (lambda: encoded(SWEEP, "FLAC"), 0),
    "vorbis": (lambda: encoded(SWEEP, "OGG"), 0),
    "opus": (lambda: encoded(SWEEP, "OGG", "OPUS"), 0),
    "mp3": (lambda: encoded(SWEEP, "MP3", "MPEG_LAYER_III"), 0),
    "m4a": (lambda: encoded_by_ffmpeg(SWEEP, "ipod", "aac"), 0),
    "webm": (lambda: encoded_by_ffmpeg(SWEEP, "webm", "libopus"), 0),
    "aac": (lambda: encoded_by_ffmpeg(SWEEP, "adts", "aac"), 1),
    "chained": (lambda: encoded(SWEEP[:9000], "OGG") + encoded(SWEEP[9000:], "OGG"), 1),
    "gsm": (lambda: encoded(SWEEP, "WAV", "GSM610"), 1),
}


@pytest.fixture
def decodings(monkeypatch):
    calls, blocks = [], decoding.decoded_blocks
    monkeypatch.setattr(decoding, "decoded_blocks", lambda file: calls.append(file) or blocks(file))
    return calls


@pytest.mark.parametrize("kind", FILES)
def test_a_segment_is_that_part_of_the_whole(tmp_path, kind, decodings):
    make, expected_decodings = FILES[kind]
    (path := tmp_path / "recording").write_bytes(make())
    (whole, rate), reader = decoding.decode(path.read_bytes()), UtteranceReader()
    decodings.clear()
    for start, end in (3.337, 3.5), (0.01, 1), (4.5, None):
        samples = reader.read(Utterance("u", None, str(path), start, end)).samples
        slack = rate // 1000 if kind == "webm" else 0  # Its times are whole milliseconds.
        assert abs(len(samples) - len(whole[round(start * rate) : end and round(end * rate)])) <= slack
        firsts = range(round(start * rate) - slack, round(start * rate) + slack + 1)
        assert min(np.abs(samples[:999] - whole[first:][:999]).max() for first in firsts) < 2e-3
    for start, end in (4.5, 6), (5.5, None), (50, 51):
        with pytest.raises(UserError, match="does not lie within"):
            reader.read(Utterance("u", None, str(path), start, end))
    assert len(decodings) == expected_decodings


@pytest.mark.parametrize("kind", ["wav", "flac", "vorbis", "mp3", "m4a"])
def test_a_segment_in_what_was_cut_off(tmp_path, kind):
    content = FILES[kind][0]()
    (tmp_path / "cut").write_bytes(content[: len(content) * 4 // 5])
    with pytest.raises(UserError, match=r"cut off|not a whole"):
        UtteranceReader().read(Utterance("u", None, str(tmp_path / "cut"), 3, 4.9))


def test_decoded_recordings_are_kept_up_to_a_limit(tmp_path, decodings, monkeypatch):
    monkeypatch.setattr(decoded_recordings, "MAX_KEPT_BYTES", 6 * len(SWEEP))
    reader = UtteranceReader()
    for name in "ababca":
        (tmp_path / name).write_bytes(encoded(SWEEP * (1 if name == "a" else -1), "WAV", "GSM610"))
        samples = reader.read(Utterance("u", None, str(tmp_path / name), 1, 2)).samples
        assert (samples @ SWEEP[RATE : 2 * RATE] > 0) == (name == "a")
    assert [file.name[-1] for file in decodings] == ["a", "b", "c", "a"]
