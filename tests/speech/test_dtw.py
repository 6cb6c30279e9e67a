"""Dynamic time warping against a search of all paths."""

import numpy as np
import pytest

from returnn_tf.speech.dtw import label_spans


def paths(label, frame):
    if (label, frame) == (0, 0):
        yield [(0, 0)]
    for before in [(label - 1, frame), (label, frame - 1), (label - 1, frame - 1)]:
        if min(before) >= 0:
            yield from ([*path, (label, frame)] for path in paths(*before))


@pytest.mark.parametrize("shape", [(1, 1), (1, 4), (4, 1), (3, 6), (5, 3)])
def test_the_spans_are_those_of_the_best_path(shape):
    for seed in range(5):
        similarity = np.random.default_rng(seed).normal(size=shape)
        best = max(paths(shape[0] - 1, shape[1] - 1), key=lambda path: sum(similarity[cell] for cell in path))
        starts = [min(frame for own, frame in best if own == label) for label in range(shape[0])]
        assert label_spans(similarity).T.tolist() == [starts, [*starts[1:], shape[1]]]


def test_no_labels_or_no_frames():
    assert label_spans(np.zeros((0, 3))).shape == (0, 2)
    assert label_spans(np.zeros((2, 0))).tolist() == [[0, 0], [0, 0]]
