"""CTC beam search against the sum over all paths, and against TensorFlow's decoder."""

import collections
import itertools

import numpy as np
import pytest
import tensorflow as tf

from returnn_tf import native_ops


def search(logits, lengths, blank=-1, **options):
    specs = tf.TensorSpec([None, None, logits.shape[2]]), tf.TensorSpec([None], tf.int32)
    function = tf.function(lambda *x: native_ops.ctc_beam_search(*x, blank, **options), specs, autograph=False)
    labels, counts = map(np.array, function(np.float32(logits), np.int32(lengths)))
    assert not any(row[count:].any() for row, count in zip(labels, counts, strict=True))
    return [row[:count].tolist() for row, count in zip(labels, counts, strict=True)]


def test_a_wide_beam_finds_the_likeliest_labels(backend, rng):
    lengths, logits = [0, 1, 2, *[5] * 9], rng.normal(size=(5, 12, 3))
    logits[1:, 1], logits[2, 3, 0] = np.nan, -np.inf
    wanted = []
    for b, length in enumerate(lengths):
        sums = collections.Counter()
        for path in itertools.product(range(3), repeat=length):
            labels = tuple(label for label, _ in itertools.groupby(path) if label != 1)
            sums[labels] += np.exp(logits[range(length), b, path].sum())
        wanted.append(list(sums.most_common(1)[0][0]))
    assert search(logits, lengths, 1, beam_width=64) == wanted


@pytest.mark.parametrize(("classes", "width"), [(10, 4), (5, 30), (70, 8)])
def test_a_narrow_beam_prunes_as_tensorflow_does(backend, rng, classes, width):
    logits, lengths = np.float32(rng.normal(size=(25, 24, classes))), rng.integers(15, 26, 24, np.int32)
    [found], _ = tf.nn.ctc_beam_search_decoder(logits, lengths, width)
    assert search(logits, lengths, beam_width=width) == tf.RaggedTensor.from_sparse(found).to_list()


def test_nothing_to_find(backend):
    logits = np.float32([[[5, 0], [5, 0]], [[np.nan, 0], [0, 5]]])
    assert search(logits, [2, 2]) == [[], [0]]
    assert search(logits[:0], [0, 0]) == [[], []]
    assert search(logits[:, :0], []) == []
