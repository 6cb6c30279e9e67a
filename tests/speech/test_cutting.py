"""Pieces, and the seams between them."""

import functools
import itertools

import numpy as np
import pytest
from tone_models import RATE, TONE_SECONDS, VOCAB, features, random_words, speak

from returnn_tf.speech.cutting import ClipLengths, likeliest_pieces, pieces
from returnn_tf.speech.loudness import Loudness
from returnn_tf.speech.seams import extend_over_seam, in_order
from returnn_tf.speech.transcript import Word


@pytest.mark.parametrize("seed", range(12))
def test_each_word_is_whole_in_a_piece_however_the_blocks_fall(seed):
    random = np.random.default_rng(seed)
    pauses = [[0], [0, 0.05, 0.4], [0, 0, 0, 0.1, 2, 9], [0] * 30 + [45]][seed % 4]
    rate, longest = [RATE, 11025, 22050][seed % 3], random.uniform(2, 9)
    samples, starts = speak(random_words(140), random.choice(pauses, 141), rate)
    lengths = ClipLengths(random.uniform(1, longest), longest)
    cut = functools.partial(pieces, sample_rate=rate, lengths=lengths, at_all_pauses=seed > 7)
    found = list(cut([samples]))
    blocks = np.split(samples, np.sort(random.integers(len(samples), size=20)))
    assert [piece[1:] for piece in cut(blocks)] == [piece[1:] for piece in found]
    for piece in found:
        assert 0 < len(piece.samples) <= longest * rate
        np.testing.assert_array_equal(piece.samples, samples[round(piece.start * rate) : round(piece.end * rate)])
    assert all(a.start < b.start and a.end < b.end for a, b in itertools.pairwise(found))
    for start in starts:
        assert any(piece.start <= start + 0.01 and start + TONE_SECONDS - 0.01 <= piece.end for piece in found)


def test_cuts_fall_between_sentences_of_unequal_loudness():
    sentences = [speak(random_words(n), [0.3, *[0.1] * (n - 1), 0.3])[0] for n in [5, 8, 4, 6, 9, 5, 7] * 3]
    gains = np.random.default_rng(0).uniform(0.25, 1, len(sentences))
    found = list(pieces(map(np.multiply, sentences, gains), RATE, ClipLengths(2.5, 6)))
    np.testing.assert_allclose([p.end for p in found], np.cumsum(list(map(len, sentences))) / RATE, atol=0.2)


def test_a_voice_in_hiss_is_no_silence():
    """The hiss is weaker than the voice, but far stronger in the differences of samples."""
    times = np.arange(12 * 16000) / 16000
    hiss = np.random.default_rng(0).normal(0, 0.01, len(times))
    voice = 0.03 * np.sin(2 * np.pi * 400 * times) * ((times % 0.6 < 0.3) & (times < 6))
    assert Loudness(hiss, 16000).is_empty and not Loudness(hiss + voice, 16000).is_empty
    assert not Loudness(voice[:3200], 16000).is_empty
    bang = 30 * hiss * (times < 0.2)
    (piece,) = pieces([hiss + voice + bang], 16000, ClipLengths(10, 20))
    assert piece.start == 0 and 5.7 < piece.end < 6.5


def test_a_model_chooses_among_equal_pauses():
    """It knows only sentences that begin with "do" and end with "mi"."""
    sentences = [["do", *["re"] * count, "mi"] for count in np.random.default_rng(0).integers(3, size=40)]
    spoken = list(itertools.chain(*sentences))

    def heard(clip):
        return [VOCAB["labels"][label] for label in features(audio=clip)[:, :5].argmax(axis=1) if label < 4]

    def score(clips):
        return [0 if heard(clip) in sentences else -20 for clip in clips]

    found = likeliest_pieces([speak(spoken, [0.45] * (len(spoken) + 1))[0]], RATE, ClipLengths(2, 4), score)
    assert [heard(piece.samples) for piece in found] == sentences


def test_blocks_are_read_only_as_they_are_needed():
    second, count = speak(["do"], [0.4, 0.36])[0], itertools.count()
    *_, piece = itertools.islice(pieces((second for _ in count), RATE, ClipLengths(2, 4)), 100)
    assert next(count) < piece.end + 35


def words(text):
    """Each is a name and the time of its middle, as in "a@1.5"."""
    return [Word(name, float(at) - 0.1, float(at) + 0.1, 1) for name, at in (w.split("@") for w in text.split())]


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ("a@3 b@4.4 c@4.95 d@5.5 x@5.95", "y@4.05 b@4.4 c@5.05 d@5.5 e@6.1", "a b c d e"),
        ("a@4.6 a@4.95 a@5.3", "a@4.7 a@5.05 a@5.4 a@6.5", "a a a a"),
        ("a@3 b@4.95", "B@5.05 c@7", "a B c"),
        ("a@3", "", "a"),
    ],
    ids=["parts of words at the edges", "repeats", "heard differently", "empty"],
)
def test_seams(before, after, expected):
    joined = words(before)
    extend_over_seam(joined, words(after), 4, 6)
    assert " ".join(word.text for word in joined).lower() == expected.lower()


def test_words_get_durations_and_do_not_overlap():
    found = in_order([Word("a", 0, 1, 1), Word("b", 0.8, 2, 1), Word("c", 2, 2, 1), Word("d", 2, 2, 1)])
    assert [(word.start, word.end) for word in found] == [(0, 0.9), (0.9, 2), (2, 2.001), (2.001, 2.002)]
