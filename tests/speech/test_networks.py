"""Each kind of model gives the words of a tone language at the times where they were put."""

import functools

import numpy as np
import pytest
import tone_models as tones
from tone_models import ATTENTION_CONFIDENCE, CTC_CONFIDENCE, TONE_SECONDS, speak

import returnn_tf
from returnn_tf import UserError

MODELS = {
    "dict CTC": (tones.dict_ctc, CTC_CONFIDENCE),
    "dict CTC with a lexicon": (functools.partial(tones.dict_ctc, search_lexicon=list(tones.PITCHES)), CTC_CONFIDENCE),
    "dict CTC by argmax": (tones.dict_best_classes, CTC_CONFIDENCE),
    "dict transducer": (tones.dict_transducer, CTC_CONFIDENCE),
    "dict attention in a loop": (tones.dict_attention, ATTENTION_CONFIDENCE),
    "dict attention moved out": (functools.partial(tones.dict_attention, in_loop=False), ATTENTION_CONFIDENCE),
    "dict attention with CTC": (functools.partial(tones.dict_attention, with_ctc=True), CTC_CONFIDENCE),
    "rf CTC": (tones.rf_ctc, CTC_CONFIDENCE),
    "rf transducer": (tones.rf_transducer, CTC_CONFIDENCE),
    "rf attention": (tones.rf_attention, ATTENTION_CONFIDENCE),
    "rf attention in a scan": (functools.partial(tones.rf_attention, in_loop=True), ATTENTION_CONFIDENCE),
}
CLIPS = [(["mi", "do", "do", "re"], [0.5, 0.2, 0.7, 0.1, 0.3]), (["re"], [0.2, 0.9])]


def assert_times(transcript, starts):
    times = [(word.start, word.end) for word in transcript.words]
    np.testing.assert_allclose(times, np.stack([starts, starts + TONE_SECONDS], axis=1), atol=0.03)


@pytest.mark.parametrize("kind", MODELS)
def test_words_times_and_confidences(kind):
    make, confidence = MODELS[kind]
    model, spoken = returnn_tf.load(make()), [speak(*clip) for clip in CLIPS]
    transcripts = model.transcribe([samples for samples, _ in spoken])
    assert [each.text for each in transcripts] == ["mi do do re", "re"]
    assert model.transcribe(np.tile(spoken[0][0], 3)).text == " ".join(["mi do do re"] * 3)
    aligned = model.align(spoken[0][0], "Mi, do DO re!")
    assert aligned.text == "Mi, do DO re!"
    for transcript, (_, starts) in zip([*transcripts, aligned], [*spoken, spoken[0]], strict=True):
        assert_times(transcript, starts)
        assert [word.confidence for word in transcript.words] == pytest.approx([confidence] * len(starts), abs=1e-3)


@pytest.fixture(scope="module")
def model():
    return returnn_tf.load(tones.dict_ctc())


def long_recording(pauses, count=150):
    words = tones.random_words(count)
    return words, *speak(words, np.random.default_rng(1).choice(pauses, count + 1))


@pytest.mark.parametrize("pauses", [[0.0], [0.0, 0.1, 0.5], [0.1, 0.1, 0.3, 6.0]], ids=["no pause", "some", "long"])
def test_no_word_is_lost_or_doubled_in_a_long_recording(model, pauses):
    words, samples, starts = long_recording(pauses)
    transcript = model.transcribe(samples)
    assert transcript.text.split() == words
    np.testing.assert_allclose([(w.start + w.end) / 2 for w in transcript.words], starts + TONE_SECONDS / 2, atol=0.1)


@pytest.mark.parametrize("pauses", [[0.0], [0.1, 0.1, 0.5, 3.0]], ids=["no pause", "pauses"])
def test_a_long_text_is_aligned_though_it_has_faults(model, pauses):
    words, samples, starts = long_recording(pauses, 100)
    text = [word.upper() + "," for word in words]
    text[20], text[61] = "1984", "Zoë"
    aligned = model.align(samples, " ".join(text))
    assert [word.text for word in aligned.words] == text
    middles, is_known = np.array([(w.start + w.end) / 2 for w in aligned.words]), np.char.endswith(text, ",")
    np.testing.assert_allclose(middles[is_known], starts[is_known] + TONE_SECONDS / 2, atol=0.15)
    assert (np.diff(middles) > 0).all()
    assert [word.confidence > 0 for word in aligned.words] == is_known.tolist()


def test_a_lexicon_of_pronunciations_gives_the_words(tmp_path):
    (tmp_path / "lexicon").write_text("up do re mi\ndown mi re do\n")
    model = returnn_tf.load(tones.dict_ctc(search_lexicon=str(tmp_path / "lexicon")))
    samples, _ = speak(["mi", "re", "do", "re", "do", "re", "mi"], [0.3, 0, 0, 0.3, 0.3, 0, 0, 0.3])
    assert (
        model.transcribe(np.delete(samples, slice(round(1.1 * tones.RATE), round(1.6 * tones.RATE)))).text == "down up"
    )
    words = model.align(samples, "Down,\N{NO-BREAK SPACE}unheard-of UP!").words
    np.testing.assert_allclose([(w.start, w.end) for w in words], [(0.3, 1.02), (1.32, 1.56), (1.86, 2.58)], atol=0.03)
    assert [word.confidence > 0 for word in words] == [True, False, True]


def test_arrays_of_any_rate_type_and_layout(model):
    samples, starts = speak(*CLIPS[0], rate=22050)
    stereo = np.stack([0 * samples, 1.9 * samples])
    for transcript in model.transcribe([stereo, stereo.T, np.int16(samples * 2**15)], sample_rate=22050):
        assert transcript.text == "mi do do re"
        assert_times(transcript, starts)


def test_nothing_is_heard_in_nothing():
    """This model hears "do" in every frame."""
    layer = {"class": "softmax", "from": "data", "loss": "ctc", "bias_init": np.float32([0, 1e9, 0, 0, 0])}
    model, noise = returnn_tf.load(tones.config(network={"output": layer})), np.random.default_rng(0).normal(size=10**5)
    clips = [np.zeros(0), np.ones(5), np.zeros(8000), noise[:9000] / 9, noise / 9, speak(*CLIPS[1])[0]]
    assert [each.text for each in model.transcribe(clips)] == ["", "", "", "", "", "do"]


def test_a_bad_recording_spares_the_others(model):
    good = speak(*CLIPS[1])[0]
    first, bad, last = model.transcribe([good, np.append(good, np.nan), good], return_errors=True)
    assert first.text == last.text == "re" and "audio 1" in str(bad) and "NaN" in str(bad)


def test_a_clip_that_fails_its_batch_spares_the_others():
    def features(*, audio, **_):
        return tones.features(audio=audio) * (np.nan if len(audio) == 9000 else 1)

    config = tones.dict_ctc()
    model = returnn_tf.load(config, transcribe_audio=config["dev"]["audio"] | {"features": features})
    good = speak(*CLIPS[1])[0]
    bad, other = model.transcribe([good[:9000], good], return_errors=True)
    assert "audio 0" in str(bad) and other.text == "re"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.transcribe("missing.wav"), "'missing.wav' does not exist"),
        (lambda model: model.transcribe("."), "Use `transcribe_corpus`"),
        (lambda model: model.transcribe([0.1, 0.2]), "audio 0:\n  expected the path of an audio file or an array"),
        (lambda model: model.transcribe(np.zeros((100, 40))), r"got the shape \(100, 40\)"),
        (lambda model: model.transcribe(np.arange(9000.0)), "expected floats from -1 to 1"),
        (lambda model: model.transcribe(np.arange(9000)), "not int64"),
        (lambda model: model.transcribe(np.zeros(9), sample_rate=0.5), "whole number of hertz"),
        (lambda model: model.transcribe(np.zeros(9), sample_rate=np.nan), "whole number of hertz"),
        (lambda model: model.align([np.zeros(9)], "do"), "expected a list of 1 strings"),
        (
            lambda model: model.align(speak(*CLIPS[1])[0], "do " * 70),
            "1.34 s of audio are too short for these 70 words",
        ),
        (lambda model: model.align(np.zeros(10**5), "do"), "hears no word"),
    ],
)
def test_bad_calls(model, call, message):
    with pytest.raises(UserError, match=message):
        call(model)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"dev": None}, "no dataset of the config says how 'data' is made from audio.\n  Set 'transcribe_audio'"),
        ({"dev": None, "train": {"class": "OggZipDataset", "audio": {"pre_process": abs}}}, "may augment the audio"),
        ({"transcribe_max_seconds": 0}, "expected from 1 to 600 seconds"),
        ({"sample_rate": 16000}, "its 'sample_rate' is 8000, but"),
    ],
)
def test_bad_configs(keys, message):
    with pytest.raises(UserError, match=message):
        returnn_tf.load(tones.dict_ctc(**keys)).transcribe(speak(*CLIPS[1])[0], return_errors=True)


def test_a_search_without_its_losses_is_refused():
    with pytest.raises(UserError, match="nothing tells the times of words"):
        returnn_tf.load(tones.rf_attention() | {"train_step": None}).transcribe(speak(*CLIPS[1])[0])
