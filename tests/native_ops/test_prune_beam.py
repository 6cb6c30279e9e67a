import numpy as np
import pytest

from returnn_tf.native_ops import prune_beam


@pytest.mark.parametrize("is_normalized", [False, True])
@pytest.mark.parametrize("shape", [(3, 4, 700), (2, 5, 3), (1, 1, 1), (0, 2, 2)])
def test_finds_the_best_of_all_continuations(variant, rng, shape, is_normalized):
    batch, beam, classes = shape
    logits, scores = np.float32(rng.normal(0, 3, shape)), np.float32(rng.normal(size=shape[:2]))
    logits[..., 1::7] = -np.inf
    ended, weights = np.int32(rng.random(shape[:2]) < 0.3), np.float32(rng.uniform(0.5, 1, shape[:2]))
    log_probs = np.float64(logits) - (0 if is_normalized else np.log(np.exp(np.float64(logits)).sum(-1, keepdims=True)))
    log_probs[ended == 1], logits[ended == 1] = np.where(np.arange(classes) == classes - 1, 0, -np.inf), np.nan
    totals = scores[..., None] + log_probs
    best = np.argsort(-(totals * weights[..., None]).reshape(batch, beam * classes))[:, :beam]
    found, sources, labels = prune_beam(logits, scores, ended, weights, classes - 1, logits_normalized=is_normalized)
    np.testing.assert_array_equal(sources * classes + labels, best)
    np.testing.assert_allclose(found, np.take_along_axis(totals.reshape(batch, beam * classes), best, 1), atol=1e-5)


def test_gradients(backend, value_and_gradients):
    def new_scores(logits, scores):
        return prune_beam(logits, scores, [[0, 1]], [[1.0, 1.0]], 0)[0]

    _, (d_logits, d_scores) = value_and_gradients(
        new_scores, [np.log([[[1, 3], [1, 1]]]), [[0, -1]]], np.array([[2, 5]])
    )
    np.testing.assert_allclose(d_logits, [[[-0.5, 0.5], [0, 0]]], atol=1e-6)
    np.testing.assert_allclose(d_scores, [[2, 5]])


def test_a_beam_that_is_too_wide_is_filled_up(backend):
    scores = [[0.0, -1e30, -1e30]]
    found, sources, labels = prune_beam(np.zeros((1, 3, 2), "f"), scores, [[0] * 3], np.ones((1, 3), "f"), 0)
    np.testing.assert_allclose(found, [[np.log(0.5), np.log(0.5), -1e30]], rtol=1e-6)
    assert sources.numpy()[0, :2].tolist() == [0, 0] and labels.numpy()[0, :2].tolist() == [0, 1]


@pytest.mark.parametrize("is_normalized", [False, True])
def test_nan_ranks_first(variant, is_normalized):
    logits, ones = np.zeros((2, 2, 40), "f"), np.ones((2, 2), "f")
    logits[1, 1, 33] = np.nan
    found, _, _ = prune_beam(logits, -ones, [[0, 0]] * 2, ones, 0, logits_normalized=is_normalized)
    assert np.isnan(found).tolist() == [[False, False], [True, False]]


def test_refuses_an_end_label_that_is_no_class():
    with pytest.raises(ValueError, match="end_label is 2, but the number of classes is 2"):
        prune_beam([[[0.0, 0.0]]], [[0.0]], [[0]], [[1.0]], 2)
