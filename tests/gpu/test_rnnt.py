"""The CUDA kernels for the transducer against a float64 recursion."""

import itertools

import numpy as np
import pytest
from cuda_devices import TOLERANCES, assert_close, rounded
from cuda_library import FLOAT_TYPES
from path_sums import log_softmax, only, path_sums

TOPOLOGIES = [{}, {"monotonic": True}, {"monotonic": True, "label_repeats": True}]
SMALL = list(itertools.product(range(5), range(4)))


def make_inputs(rng, sizes, classes, blank=-1, dtype="float32", **flags):
    """`sizes` holds each sequence's frames and labels. The padding is NaN or no label."""
    lengths, counts = np.array(sizes, int).reshape(-1, 2).T
    frames, max_labels = lengths.max(initial=0), counts.max(initial=0)
    logits = rounded(2 * rng.normal(size=(len(sizes), frames, max_labels + 1, classes)), dtype)
    targets = rng.choice(np.delete(np.arange(classes), blank), (len(sizes), max_labels))
    for b, (length, count) in enumerate(sizes):
        logits[b, length:], logits[b, :, count + 1 :], targets[b, count:] = np.nan, np.nan, 1 << 30
    inputs = {"batch": len(sizes), "frames": frames, "max_labels": max_labels, "classes": classes, "blank_index": blank}
    return inputs | flags | {"logits": logits, "logit_lengths": lengths, "targets": targets, "target_lengths": counts}


def reference(inputs, b):
    """The log probabilities, each step's arcs as (frame, source, target, class), and the sums over the paths."""
    length, count, labels = inputs["logit_lengths"][b], inputs["target_lengths"][b], inputs["targets"][b]
    logits, monotonic = inputs["logits"][b, :length, : count + 1], inputs.get("monotonic")
    log_probs = logits if inputs.get("logits_normalized") else log_softmax(logits)
    arcs = [[] for _ in range(length if monotonic else length + count)]
    for t, u in itertools.product(range(length), range(count + 1)):
        step = arcs[t if monotonic else t + u]
        step.append((t, u, u, inputs["blank_index"] % inputs["classes"]))
        if u < count:
            step.append((t, u, u + 1, labels[u]))
        if u and inputs.get("label_repeats"):
            step.append((t, u, u, labels[u - 1]))
    arcs = [np.array(step, int).reshape(-1, 4).T for step in arcs]
    steps = [(sources, targets, log_probs[t, sources, classes]) for t, sources, targets, classes in arcs]
    return log_probs, arcs, path_sums(steps, only(count + 1, 0), only(count + 1, count))


def loss_and_gradient(device, inputs, d_loss, dtype="float32"):
    nodes = inputs["logits"].shape[:3]
    kept = {"log_norm": np.empty((*nodes, 2), np.float32), "occupancy": np.empty((*nodes, 3), np.float32)}
    out = device.run("rnnt_loss", dtype, **inputs, loss=d_loss, **kept)
    kept = {name: getattr(out, name).astype(np.float32) for name in kept}
    return out.loss, device.run("rnnt_loss_grad", dtype, **inputs, **kept, d_loss=d_loss, d_logits="logits").d_logits


def best_path(device, inputs, dtype="float32"):
    path = np.empty((inputs["batch"], inputs["frames"] + inputs["max_labels"]), int)
    return device.run("rnnt_best_path", dtype, **inputs, path=path, log_prob=np.empty(len(path), np.float32))


def check(device, rng, inputs, dtype="float32"):
    d_loss, blank = rng.normal(size=inputs["batch"]).astype(np.float32), inputs["blank_index"] % inputs["classes"]
    (loss, gradient), best = loss_and_gradient(device, inputs, d_loss, dtype), best_path(device, inputs, dtype)
    for b in range(inputs["batch"]):
        log_probs, arcs, sums = reference(inputs, b)
        arcs = arcs if sums.total > -np.inf else []
        assert loss[b] == pytest.approx(-sums.total if arcs else 0, rel=2e-6, abs=1e-5)
        wanted = np.zeros_like(gradient[b])
        inside = wanted[: log_probs.shape[0], : log_probs.shape[1]]
        for (t, sources, _, classes), shares in zip(arcs, sums.shares, strict=False):
            np.subtract.at(inside, (t, sources, classes), shares)
        if not inputs.get("logits_normalized"):
            inside -= inside.sum(-1, keepdims=True) * np.exp(log_probs)
        assert_close(gradient[b], d_loss[b] * wanted, TOLERANCES[dtype] + 5e-7 * len(arcs))

        assert best.log_prob[b] == pytest.approx(sums.best, rel=2e-6, abs=1e-5)
        assert (best.path[b, len(arcs) :] == blank).all()
        # Of the arcs, only those with the path's classes are left. They must still hold a best path.
        steps = [
            (sources, targets, np.where(classes == label, log_probs[t, sources, classes], -np.inf))
            for (t, sources, targets, classes), label in zip(arcs, best.path[b], strict=False)
        ]
        states = log_probs.shape[1]
        assert not arcs or path_sums(steps, only(states, 0), only(states, states - 1)).best == pytest.approx(sums.best)


@pytest.mark.parametrize("normalized", [False, True])
@pytest.mark.parametrize("topology", TOPOLOGIES, ids=str)
def test_all_small_sizes(device, rng, topology, normalized):
    inputs = make_inputs(rng, SMALL, 3, blank=int(normalized), logits_normalized=normalized, **topology)
    inputs["logits"][:, 1, 1, 2] = -np.inf
    check(device, rng, inputs)


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_many_classes(device, rng, dtype):
    check(device, rng, make_inputs(rng, [(4, 35), (9, 2)], 301, 7, dtype), dtype)


@pytest.mark.parametrize("sizes", [[], [(0, 0), (0, 2)], [(1030, 1)], [(2, 515)], [(6, 40), (3, 9), (5, 2)]], ids=str)
def test_empty_batches_many_frames_and_more_states_than_threads(device, rng, sizes):
    check(device, rng, make_inputs(rng, sizes, 5))


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_bad_logit_spoils_its_own_sequence_even_in_a_dead_end(device, rng, value):
    inputs = make_inputs(rng, [(3, 3), (3, 3)], 4, monotonic=True, logits_normalized=True)
    inputs["logits"][0, 1, 1, -1] = value
    loss, gradient = loss_and_gradient(device, inputs, np.ones(2, np.float32))
    assert np.isnan(loss[0]) and np.isnan(gradient[0]).any() and np.isnan(best_path(device, inputs).log_prob[0])
    assert np.isfinite(loss[1]) and np.isfinite(gradient[1]).all()


@pytest.mark.parametrize("topology", TOPOLOGIES, ids=str)
def test_ties_go_as_on_the_cpu(device, cpu_kernels, rng, topology):
    inputs = make_inputs(rng, SMALL, 3, logits_normalized=True, **topology)
    inputs["logits"] = np.sign(inputs["logits"])
    np.testing.assert_equal(vars(best_path(device, inputs)), vars(best_path(cpu_kernels, inputs)))


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize("topology", TOPOLOGIES, ids=str)
@pytest.mark.parametrize(("sizes", "classes"), [([(200, 40), (171, 33)], 1025), ([(1100, 520)], 6)])
def test_real_sizes(card, rng, sizes, classes, topology, dtype):
    check(card, rng, make_inputs(rng, sizes, classes, dtype=dtype, **topology), dtype)
