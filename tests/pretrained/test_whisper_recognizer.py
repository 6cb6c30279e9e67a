"""The seams and the guards, with a decoder that hears each burst of sound as the letter that its level stands for."""

import numpy as np
import pytest
import tiny_whisper as tiny

from returnn_tf.pretrained.whisper.network import Framing
from returnn_tf.pretrained.whisper.recognizer import WhisperRecognizer
from returnn_tf.pretrained.whisper.request import DETECT
from returnn_tf.pretrained.whisper.tokens import WhisperTokenizer
from returnn_tf.pretrained.whisper.windows import Decoded

RATE, SPACE, A, UNCLEAR = 1000, *map(tiny.BYTES.index, "Ġa?")


class Decoder:
    """Like Whisper, it mishears a word that is cut off, and invents one for silence. In long clips it may loop."""

    framing = Framing(RATE, 30 * RATE, 25, 10, 1)

    def __init__(self, tokenizer, *, words_per_segment=5, loops_above=np.inf):
        self.tokenizer, self.words_per_segment, self.loops_above = tokenizer, words_per_segment, loops_above

    def decode(self, clips, language=DETECT, *, timestamps=False):
        return [self._decoded(clip, timestamps) for clip in clips]

    def room(self, *, timestamps):
        return 100

    def align(self, clip, tokens):
        count = len(tokens)
        return Decoded(np.array(tokens), np.ones(count), np.zeros((count, 2)), tiny.GERMAN, 0.1, 0, False)

    def _decoded(self, clip, timestamps):
        assert 0 < len(clip) <= self.framing.window
        bursts = np.flatnonzero(np.diff(clip != 0, prepend=False, append=False)).reshape(-1, 2)
        words = [
            (A + round(abs(clip[start]) * 100) - 50 if start > 0 and end < len(clip) else UNCLEAR, start, end)
            for start, end in bursts
        ] or [(UNCLEAR, 0, len(clip))]
        loops = len(bursts) > 0 and len(clip) > self.loops_above * RATE
        rows = []
        for count, (token, start, end) in enumerate(words[:1] * 200 if loops else words, 1):
            rows += [(SPACE, start, start), (token, start, end)]
            rows += [(tiny.TIME + 1, end, end)] * (2 if timestamps and count % self.words_per_segment == 0 else 0)
        rows, no_speech = np.array(rows), 0.1 if len(bursts) else 0.9
        return Decoded(rows[:, 0], np.ones(len(rows)), rows[:, 1:] / RATE, tiny.GERMAN, no_speech, -0.2, loops)


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    folder = tiny.write(tmp_path_factory.mktemp("whisper"))
    return WhisperTokenizer(folder, tiny.CONFIG["vocab_size"], is_multilingual=True)


def recording(rng, pauses):
    """Its samples, and each word's letter, start and end."""
    parts, words = [], []
    for pause in pauses:
        letter, length = rng.integers(26), 10 * rng.integers(20, 70)
        parts.append(np.zeros(10 * round(pause * 100)))
        start = sum(map(len, parts))
        parts.append(np.resize([1, -1], length) * (50 + letter) / 100)
        words.append((chr(ord("a") + letter), start / RATE, (start + length) / RATE))
    return np.float32(np.concatenate([*parts, np.zeros(300)])), words


def assert_heard(transcript, words):
    assert transcript.text == " ".join(letter for letter, _, _ in words)
    times = [(word.start, word.end) for word in transcript.words]
    np.testing.assert_allclose(times, [word[1:] for word in words], atol=0.011)


@pytest.mark.parametrize("options", [{}, {"words_per_segment": 1000}, {"loops_above": 12}])
@pytest.mark.parametrize("seed", range(5))
def test_no_word_is_lost_or_doubled_at_a_seam(tokenizer, seed, options):
    rng = np.random.default_rng(seed)
    samples, words = recording(rng, rng.choice([0.15, 0.3, 1, 4, 70], 150, p=[0.5, 0.3, 0.14, 0.05, 0.01]))
    blocks = np.split(samples, np.sort(rng.integers(len(samples), size=20)))
    transcript = WhisperRecognizer(Decoder(tokenizer, **options)).recognize_recording(blocks)
    assert_heard(transcript, words)
    assert transcript.language == "de"


def test_silence_has_no_words_and_no_language(tokenizer):
    recognizer, silence = WhisperRecognizer(Decoder(tokenizer)), np.zeros(70 * RATE, "float32")
    for transcript in [recognizer.recognize_recording([silence]), *recognizer.recognize([silence[:2000]])]:
        assert (transcript.text, transcript.words, transcript.language) == ("", [], None)


def test_a_known_word_with_a_no_break_space_stays_one(tokenizer):
    """The pieces of a long recording are joined by the numbers of their words."""
    known = ["oui\N{NO-BREAK SPACE}!", "non"]
    aligned = WhisperRecognizer(Decoder(tokenizer)).align(np.ones(RATE, "float32"), " ".join(known))
    assert [word.text for word in aligned.words] == known


def test_a_loop_that_cutting_does_not_cure_is_kept_once(tokenizer):
    samples, words = recording(np.random.default_rng(0), [0.5])
    (transcript,) = WhisperRecognizer(Decoder(tokenizer, loops_above=0)).recognize([samples])
    assert_heard(transcript, words)
