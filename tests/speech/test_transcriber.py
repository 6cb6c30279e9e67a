"""The pieces of a long recording become one transcript."""

import types

import pytest
from tone_models import RATE, random_words, speak

from returnn_tf.speech.recordings import recording_of
from returnn_tf.speech.transcriber import Transcriber
from returnn_tf.speech.transcript import Transcript, Word


@pytest.mark.parametrize(("language", "space"), [("en", " "), ("zh", "")])
def test_it_keeps_their_language_and_their_way_with_spaces(language, space):
    heard = Transcript(f"a{space}b", [Word("a", 0.1, 0.2, 1), Word("b", 0.3, 0.4, 1)], language)
    lengths = {"sample_rate": RATE, "usual_seconds": 1, "max_seconds": 2}
    recognizer = types.SimpleNamespace(recognize=lambda clips: [heard] * len(clips), word_separator=" ", **lengths)
    samples, _ = speak(random_words(8), [0.5] * 9)
    (whole,) = Transcriber(recognizer).transcribe([recording_of(samples, RATE, "clip")])
    assert len(whole.words) > 4 and whole.language == language
    assert whole.text == space.join("ab" * (len(whole.words) // 2))
