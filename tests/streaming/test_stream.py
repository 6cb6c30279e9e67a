"""`Model.stream`, against the search of the whole recording."""

import numpy as np
import pytest
import soxr
from stream_models import AUDIO, RATE, ChunkedTransducer, of_layers, of_module, pieces_of, sound, unoptimized  # noqa: F401

from returnn_tf import UserError
from returnn_tf.datasets.audio import ExtractAudioFeatures

CONVOLUTION = {"encoder": {"class": "conv", "from": "data", "filter_size": [3], "padding": "same", "n_out": 4}}


def whole_text(model, samples):
    [[best, *_]] = model.search(data=[ExtractAudioFeatures(**AUDIO).get_audio_features(samples, RATE)])
    return " ".join("".join("abc "[label] for label in best.labels).split())


def assert_hears(model, samples, rng):
    stream, settled = model.stream(), [""]
    for piece in pieces_of(samples, rng, 300):
        assert stream.feed(piece).text.startswith(stream.settled_text) and stream.settled_text.startswith(settled[-1])
        settled.append(stream.settled_text)
    assert stream.finish().text == stream.settled_text == whole_text(model, samples)
    assert stream.text.startswith(settled[-1])
    return settled


@pytest.fixture(scope="module")
def ctc():
    return of_layers(CONVOLUTION, transcribe_audio=AUDIO, beam_size=3)


def test_a_transducer_in_rf():
    model, rng = (
        of_module(ChunkedTransducer, ChunkedTransducer.search, transcribe_audio=AUDIO),
        np.random.default_rng(0),
    )
    for length in 1, 3001:
        settled = assert_hears(model, sound(length, length), rng)
    assert len(set(settled)) > 3


def test_ctc(ctc):
    assert len(set(assert_hears(ctc, sound(2000), np.random.default_rng(0)))) > 3
    long = sound(9000)  # It takes several steps.
    assert ctc.stream().feed(long).finish().text == whole_text(ctc, long)
    assert ctc.stream().finish().text == ""


def test_ctc_with_a_lexicon():
    words = ["a", "ab", "ba", "c", "cb", "bc"]
    model = of_layers(CONVOLUTION, transcribe_audio=AUDIO, beam_size=5, search_lexicon=words, search_word_score=3)
    stream, clip = model.stream(), sound(2000)
    for piece in pieces_of(clip, np.random.default_rng(0), 300):
        stream.feed(piece)
    [[best, *_]] = model.search(data=[ExtractAudioFeatures(**AUDIO).get_audio_features(clip, RATE)])
    assert stream.finish().text == best.text and {"ab", "ba"} <= set(best.text.split()) <= set(words)


def test_streams_do_not_disturb_each_other(ctc):
    clips, streams = [sound(900, seed) for seed in (1, 2)], [ctc.stream(), ctc.stream()]
    for start in range(0, 900, 300):
        for stream, clip in zip(streams, clips, strict=True):
            stream.feed(clip[start : start + 300])
    assert [stream.finish().text for stream in streams] == [whole_text(ctc, clip) for clip in clips]


def test_stereo_integers_at_another_rate(ctc):
    stereo = np.int16(np.stack([sound(6000, 1), sound(6000, 2)], 1) * 30_000)
    stream = ctc.stream(sample_rate=22_050)
    for piece in pieces_of(stereo, np.random.default_rng(0), 900):
        stream.feed(piece)
    expected = whole_text(ctc, soxr.resample(np.float32(stereo.mean(1) / 32768), 22_050, RATE))
    assert stream.finish().text == expected != ""


def test_a_bad_piece_loses_nothing(ctc):
    stream, clip = ctc.stream(), sound(900)
    stream.feed(clip[:400])
    for piece, message in [(b"ab", "got bytes"), (np.float32([np.nan]), "NaN"), (np.float32([9000]), "from -1 to 1")]:
        with pytest.raises(UserError, match=message):
            stream.feed(piece)
    assert stream.feed(clip[400:]).finish().finish().text == whole_text(ctc, clip)
    with pytest.raises(UserError, match="has ended"):
        stream.feed(clip)


@pytest.mark.parametrize("rate", [0, 44.1, "8000"])
def test_a_bad_rate(ctc, rate):
    with pytest.raises(UserError, match="whole number of hertz"):
        ctc.stream(sample_rate=rate)
