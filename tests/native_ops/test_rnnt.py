"""The transducer ops against the enumeration of all paths."""

import functools

import numpy as np
import pytest
import tensorflow as tf

from returnn_tf import native_ops

TOPOLOGIES = [{}, {"monotonic": True}, {"monotonic": True, "label_repeats": True}]
topologies = pytest.mark.parametrize("topology", TOPOLOGIES, ids=["rnnt", "rna", "repeats"])


def all_paths(frames, labels, blank, monotonic=False, label_repeats=False, t=0, u=0):
    """Each path as a list of (frame, position, class)."""
    if t == frames:
        return [[]] if u == len(labels) else []
    arcs = [(blank, t + 1, u)]
    if u < len(labels):
        arcs.append((labels[u], t + monotonic, u + 1))
    if label_repeats and u:
        arcs.append((labels[u - 1], t + 1, u))
    onward = functools.partial(all_paths, frames, labels, blank, monotonic, label_repeats)
    return [[(t, u, label), *rest] for label, *node in arcs for rest in onward(*node)]


def enumerated(logits, frames, labels, blank, normalized, topology):
    """The loss, its gradient, the best path and its score."""
    log_probs = logits if normalized else logits - np.logaddexp.reduce(logits, -1, keepdims=True)
    paths = all_paths(frames, labels, blank, **topology)
    scores = np.array([sum(log_probs[arc] for arc in path) for path in paths])
    total, occupancy = np.logaddexp.reduce(scores, initial=-np.inf), np.zeros_like(logits)
    if total == -np.inf:
        return 0, occupancy, [], total
    for path, score in zip(paths, scores, strict=True):
        for arc in path:
            occupancy[arc] += np.exp(score - total)
    gradient = -occupancy if normalized else np.exp(log_probs) * occupancy.sum(-1, keepdims=True) - occupancy
    return -total, gradient, [label for *_, label in paths[scores.argmax()]], scores.max()


@topologies
@pytest.mark.parametrize(("normalized", "blank", "classes"), [(False, 2, 19), (True, -1, 3)])
def test_against_all_paths(variant, rng, value_and_gradients, topology, normalized, blank, classes):
    frames, counts = np.int32([(t, n) for t in (0, 1, 2, 5) for n in range(4)] + [(5, 3)]).T
    targets = rng.integers(0, 2, (len(frames), 3), np.int32)
    logits = 3 * rng.normal(size=(len(frames), 5, 4, classes))
    logits[-1, :, 1, targets[-1, 1]] = logits[-2, 0, 0, blank] = -np.inf
    padded, scales = logits.copy(), rng.normal(size=len(frames))
    for b, (t, n) in enumerate(zip(frames, counts, strict=True)):
        padded[b, t:], padded[b, :, n + 1 :], targets[b, n:] = np.nan, np.inf, 99
    inputs, flags = (frames, targets, counts, blank), {"logits_normalized": normalized, **topology}
    loss, [gradient] = value_and_gradients(lambda x: native_ops.rnnt_loss(x, *inputs, **flags), [padded], scales)
    path, score = map(np.array, native_ops.rnnt_best_path(np.float32(padded), *inputs, **flags))
    assert path.shape[1] == (5 if topology else 8)
    for b, (t, n) in enumerate(zip(frames, counts, strict=True)):
        wanted = enumerated(logits[b], t, targets[b, :n], blank % classes, normalized, topology)
        np.testing.assert_allclose([loss[b], score[b]], [wanted[0], wanted[3]], 1e-5, 1e-5)
        np.testing.assert_allclose(gradient[b], scales[b] * wanted[1], atol=1e-5)
        assert path[b].tolist() == wanted[2] + [blank % classes] * (path.shape[1] - len(wanted[2]))


@functools.cache
def long_case(index):
    rng = np.random.default_rng(index)
    inputs = np.int32([90, 41, 70]), rng.integers(0, 36, (3, 32), np.int32), np.int32([32, 16, 31])
    logits = tf.constant(np.float32(8 * rng.normal(size=(3, 90, 33, 37))), tf.float64)
    return logits, inputs, results(logits, inputs, TOPOLOGIES[index])


def results(logits, inputs, topology):
    @tf.function(autograph=False)
    def run(x):
        loss = native_ops.rnnt_loss(2 * x, *inputs, **topology)  # The gradient may overwrite this product.
        return loss, tf.gradients(loss, x)[0], *native_ops.rnnt_best_path(x, *inputs, **topology)

    return run(logits)


@pytest.mark.parametrize("index", [0, 2])
def test_long_sequences_match_the_fallback_in_float64(kernel, index):
    logits, inputs, wanted = long_case(index)
    for found, expected in zip(results(tf.cast(logits, tf.float32), inputs, TOPOLOGIES[index]), wanted, strict=True):
        np.testing.assert_allclose(found, expected, 1e-5, 1e-4)


@pytest.mark.parametrize(("frames", "labels"), [(1, 40), (3, 21), (17, 18)])
def test_more_labels_than_frames_match_the_plain_recursion(variant, rng, value_and_gradients, frames, labels):
    lengths, counts = np.int32([frames, max(frames - 1, 1)]), np.int32([labels, labels - 4])
    targets, logits = rng.integers(0, 2, (2, labels), np.int32), rng.normal(size=(2, frames, labels + 1, 3))

    def recursion(x, b, add):
        alpha = np.full((lengths[b] + 1, counts[b] + 2), -np.inf)
        alpha[0, 0] = 0
        for t, u in np.ndindex(lengths[b], counts[b] + 1):
            alpha[t + 1, u] = alpha[t, u] + x[b, t, u, 2]
            alpha[t, u + 1] = add(alpha[t, u + 1], alpha[t, u] + x[b, t, u, targets[b, u % labels]])
        return alpha[-1, -2]

    inputs, flags = (lengths, targets, counts), {"logits_normalized": True}
    loss, [gradient] = value_and_gradients(lambda x: native_ops.rnnt_loss(x, *inputs, **flags), [logits], np.ones(2))
    path, best = map(np.array, native_ops.rnnt_best_path(np.float32(logits), *inputs, **flags))
    step = 1e-5 * rng.normal(size=logits.shape)
    for b in range(2):
        wanted = [recursion(logits, b, add) for add in (np.logaddexp, max)]
        np.testing.assert_allclose([-loss[b], best[b]], wanted, 1e-5, 1e-4)
        change = wanted[0] - recursion(logits + step, b, np.logaddexp)
        assert (gradient[b] * step[b]).sum() == pytest.approx(change, abs=1e-8)
        steps = path[b, : lengths[b] + counts[b]]
        t, u = (np.cumsum([0, *moves[:-1]]) for moves in (steps == 2, steps != 2))
        assert logits[b, t, u, steps].sum() == pytest.approx(wanted[1], abs=1e-4)


def test_ties_go_to_the_path_that_emits_earliest(backend):
    path, _ = native_ops.rnnt_best_path(tf.zeros([1, 3, 3, 3]), [3], [[0, 1]], [2], logits_normalized=True)
    assert path.numpy().tolist() == [[0, 1, 2, 2, 2]]


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_broken_logit_spoils_its_own_sequence_alone(variant, value_and_gradients, bad):
    logits, inputs = np.zeros((2, 3, 2, 3), np.float32), ([3, 3], [[0], [0]], [1, 1])
    logits[0, 1, 0, 1] = bad
    loss, [gradient] = value_and_gradients(lambda x: native_ops.rnnt_loss(x, *inputs), [logits], np.ones(2))
    assert np.isnan([loss[0], native_ops.rnnt_best_path(logits, *inputs)[1][0]]).all()
    assert loss[1] == pytest.approx(-np.log(3 / 3**4))
    assert np.isfinite(gradient).all((1, 2, 3)).tolist() == [False, True]


@pytest.mark.parametrize(("batch", "frames", "labels"), [(0, 2, 1), (2, 0, 1), (2, 0, 0)])
def test_empty_axes(backend, value_and_gradients, batch, frames, labels):
    logits, zeros = np.zeros((batch, frames, labels + 1, 3), np.float32), np.zeros(batch, np.int32)
    inputs = zeros, np.zeros((batch, labels), np.int32), zeros
    loss, [gradient] = value_and_gradients(lambda x: native_ops.rnnt_loss(x, *inputs), [logits], zeros)
    assert (loss.tolist(), gradient.shape) == ([0] * batch, logits.shape)
    assert native_ops.rnnt_best_path(logits, *inputs)[0].shape == (batch, frames + labels)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"logit_lengths": [4]}, r"logit_lengths holds\D*4"),
        ({"target_lengths": [2]}, r"target_lengths holds\D*2"),
        ({"targets": [[2]]}, r"targets holds\D*2.*not the blank"),
        ({"targets": [[0, 1]]}, r"targets has shape"),
    ],
)
@pytest.mark.parametrize("op", ["rnnt_loss", "rnnt_best_path"])
def test_errors_when_no_size_is_static(backend, op, change, message):
    values = {"logits": tf.zeros([1, 3, 2, 3]), "logit_lengths": [3], "targets": [[0]], "target_lengths": [1], **change}
    values = {name: tf.constant(value) for name, value in values.items()}
    specs = {name: tf.TensorSpec([None] * value.shape.rank, value.dtype) for name, value in values.items()}
    function = tf.function(lambda named: getattr(native_ops, op)(**named), input_signature=[specs], autograph=False)
    with pytest.raises(tf.errors.InvalidArgumentError, match=f"{op}: {message}"):
        function(values)


def test_errors_before_running():
    with pytest.raises(ValueError, match=r"rnnt_loss: targets has shape \[1, 2\], but must be \[B, L\], B = 1, L = 1"):
        native_ops.rnnt_loss(tf.zeros([1, 3, 2, 3]), [3], [[0, 1]], [1])
    with pytest.raises(ValueError, match="label_repeats needs monotonic"):
        native_ops.rnnt_loss(tf.zeros([1, 3, 2, 3]), [3], [[0]], [1], label_repeats=True)
