"""The n-best search of labels, against a sum over all paths and against the textbook's pruned search."""

import collections
import math

import numpy as np
import pytest
import tensorflow as tf
from ctc_paths import label_sequences
from path_sums import log_softmax

from returnn_tf import native_ops


def n_best_lists(log_probs, lengths, blank, **options):
    found = tf.function(native_ops.ctc_prefix_search, autograph=False)(log_probs, lengths, blank, **options)
    rows = zip(found.labels.numpy().tolist(), found.lengths.numpy(), found.scores.numpy(), strict=True)
    return [{tuple(x[:n]): score for x, n, score in zip(*row, strict=True) if not score < -1e29} for row in rows]


def pruned_search(log_probs, blank, width, threshold):
    beam = {(): (0.0, -np.inf)}
    for frame in log_probs.astype(float):
        following = collections.defaultdict(lambda: np.full(2, -np.inf))
        for labels, (silent, voiced) in beam.items():
            total = np.logaddexp(silent, voiced)
            gains = [(labels, 0, total + frame[blank]), *((labels, 1, voiced + frame[k]) for k in labels[-1:])]
            for k in set(range(len(frame))) - {blank}:
                gains.append(((*labels, k), 1, (silent if labels[-1:] == (k,) else total) + frame[k]))
            for key, part, score in gains:
                following[key][part] = np.logaddexp(following[key][part], score)
        totals = {key: np.logaddexp(*parts) for key, parts in following.items()}
        best = sorted(totals, key=totals.get, reverse=True)[:width]
        beam = {key: following[key] for key in best if totals[key] >= totals[best[0]] - threshold}
    return {key: np.logaddexp(*parts) for key, parts in beam.items()}


def assert_same(found, wanted):
    assert list(found) == list(wanted)
    assert list(found.values()) == pytest.approx(list(wanted.values()), abs=1e-4)


def frames(*shape):
    return log_softmax(2 * np.random.default_rng(shape).normal(size=shape)).astype("float32")


@pytest.mark.parametrize(("blank", "label_loop"), [(-1, True), (0, False)])
def test_a_wide_beam_sums_all_paths(backend, blank, label_loop):
    log_probs, lengths = frames(5, 3, 3), [5, 0, 2]
    log_probs[2:, 2] = np.nan
    lists = n_best_lists(log_probs, lengths, blank, beam_size=70, label_loop=label_loop)
    for row, length in enumerate(lengths):
        assert_same(lists[row], label_sequences(log_probs[:length, row], blank % 3, label_loop))


@pytest.mark.parametrize(("width", "threshold"), [(2, math.inf), (9, 1.5)])
def test_pruning(backend, width, threshold):
    log_probs, lengths = frames(25, 4, 7), [25, 11, 1, 19]
    lists = n_best_lists(log_probs, lengths, 2, beam_size=width, beam_threshold=threshold)
    for row, length in enumerate(lengths):
        assert_same(lists[row], pruned_search(log_probs[:length, row], 2, width, threshold))


def test_impossible_classes_and_nan(backend):
    certain = np.where(np.eye(3)[[0, 2, 0]], 0, -np.inf).astype("float32")
    first, second = n_best_lists(np.stack([certain, certain * np.nan], 1), [3, 3], 2, beam_size=4)
    assert first == {(0, 0): 0}
    assert np.isnan(list(second.values())).all()
