"""Words from labels of each kind, and forced alignment."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest

from returnn_tf.datasets import CharacterTargets, Vocabulary
from returnn_tf.datasets.vocabulary import Utf8ByteTargets
from returnn_tf.network import ExternData
from returnn_tf.speech.ctc import force_align
from returnn_tf.speech.labels import Labels


def labels_of(vocabulary):
    extern_data = ExternData({"classes": {"dim": vocabulary.num_labels, "sparse": True, "vocab": vocabulary}})
    return Labels(SimpleNamespace(extern_data=extern_data, labels=SimpleNamespace(recorded=dict)), "classes")


def listed(*labels):
    return Vocabulary(labels=labels, unknown_label=None)


@pytest.mark.parametrize(
    ("vocabulary", "ids", "words"),
    [
        (listed("</s>", "ab", "ba"), [1, 2], [("ab", 0, 1), ("ba", 1, 2)]),
        (listed("</s>", "a@@", "b", "ba"), [1, 2, 3], [("ab", 0, 2), ("ba", 2, 3)]),
        (listed("</s>", "▁a", "b", "▁ba"), [1, 2, 3], [("ab", 0, 2), ("ba", 2, 3)]),
        (listed("</s>", "a", "b", "|"), [1, 2, 3, 2, 1], [("ab", 0, 2), ("ba", 3, 5)]),
        (
            CharacterTargets(labels=["</s>", "A", "B", " "], unknown_label=None),
            [1, 2, 3, 2],
            [("AB", 0, 2), ("B", 3, 4)],
        ),
        (Utf8ByteTargets(seq_postfix=[0]), list("é b".encode()), [("é", 0, 2), ("b", 3, 4)]),
    ],
    ids=["words", "BPE", "SentencePiece", "letters", "capitals", "bytes"],
)
def test_words_and_spelling(vocabulary, ids, words):
    labels = labels_of(vocabulary)
    assert labels.words([*ids, 0]) == words
    assert labels.spell([word for word, _, _ in words]) == (ids, words)


def test_a_text_is_spelt_as_far_as_the_labels_allow():
    labels = labels_of(CharacterTargets(labels=" 'abe", unknown_label=None))
    ids, places = labels.spell(["«Bé,", "12", "a\N{RIGHT SINGLE QUOTATION MARK}b»"])
    assert labels.vocabulary.get_seq_labels(ids) == "be a'b"
    assert [place[1:] for place in places] == [(0, 2), (2, 2), (3, 6)]


def test_each_character_is_a_word_in_a_script_without_spaces():
    labels = labels_of(CharacterTargets(labels="你好", unknown_label=None))
    assert labels.words([0, 1]) == [("你", 0, 1), ("好", 1, 2)] and labels.text(labels.words([0, 1])) == "你好"


@pytest.mark.parametrize("labels", [[0], [0, 0], [2, 0, 0], [0, 2, 0]])
def test_forced_alignment_is_the_best_of_all_paths(labels):
    probabilities = np.random.default_rng(len(labels)).dirichlet(np.ones(3), 6).astype("float32")

    def runs(path):
        groups = [(label, [*frames]) for label, frames in itertools.groupby(range(6), path.__getitem__)]
        return [(label, frames) for label, frames in groups if label != 1]

    paths = [path for path in itertools.product(range(3), repeat=6) if [each for each, _ in runs(path)] == labels]
    best = runs(max(paths, key=lambda path: probabilities[range(6), path].prod()))
    found = force_align(np.log(probabilities), labels, blank=1)
    np.testing.assert_allclose(found.spans * 6, [(frames[0], frames[-1] + 1) for _, frames in best])
    np.testing.assert_allclose(found.probabilities, [probabilities[at, label].max() for label, at in best], rtol=1e-5)
    assert found.fits and not force_align(np.log(probabilities), [0] * 4, blank=1).fits
