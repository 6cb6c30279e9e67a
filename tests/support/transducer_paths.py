"""Transducer searches in plain Python. `log_probs(frame, labels)` gives the joint network's scores of the classes."""

from typing import NamedTuple

import numpy as np


class Found(NamedTuple):
    """`score` sums over the paths of the labels, and the rest is of the best path."""

    labels: tuple
    score: float
    frames: tuple
    log_probs: tuple


def all_hypotheses(log_probs, num_frames, blank, limit, monotonic=False, extra=lambda labels: 0.0):
    """By listing every path with at most `limit` labels in a frame. `extra(labels)` is added to a score."""
    paths = {}

    def go_on(frame, count, labels, score, frames, values):
        if frame == num_frames:
            paths.setdefault(labels, []).append((score, frames, values))
            return
        for label, value in enumerate(log_probs(frame, labels)):
            if label == blank:
                go_on(frame + 1, 0, labels, score + value, frames, values)
            elif monotonic or count < limit:
                go_on(frame + monotonic, count + 1, (*labels, label), score + value, (*frames, frame), (*values, value))

    go_on(0, 0, (), 0.0, (), ())
    found = [
        Found(labels, np.logaddexp.reduce([path[0] for path in own]) + extra(labels), *max(own)[1:])
        for labels, own in paths.items()
    ]
    return sorted(found, key=lambda each: -each.score)


def greedy(log_probs, num_frames, blank, limit, monotonic=False):
    labels, score, frames, values = (), 0.0, (), ()
    for frame in range(num_frames):
        for count in range(1 if monotonic else limit + 1):
            scores = log_probs(frame, labels)
            label = blank if count == limit else int(scores.argmax())
            score += scores[label]
            if label == blank:
                break
            labels, frames, values = (*labels, label), (*frames, frame), (*values, scores[label])
    return [Found(labels, score, frames, values)]


def pruned(log_probs, num_frames, blank, limit, beam_size, monotonic=False):
    """The labels and scores of a beam that is merged and pruned after each label or blank."""
    beam = {((), False): 0.0}
    for frame in range(num_frames):
        for count in range(1 if monotonic else limit + 1):
            following = {}
            for (labels, waits), score in beam.items():
                for label, value in [(blank, 0.0)] if waits else enumerate(log_probs(frame, labels)):
                    if label == blank or count < limit:
                        key = (labels, True) if label == blank else ((*labels, label), monotonic)
                        following[key] = np.logaddexp(following.get(key, -np.inf), score + value)
            beam = dict(sorted(following.items(), key=lambda item: -item[1])[:beam_size])
        beam = {(labels, False): score for (labels, _), score in beam.items()}
    return [(labels, score) for (labels, _), score in beam.items()]


def assert_same_hypotheses(found, wanted):
    """Entries of `wanted` may have just labels and a score. Those of `found` beyond them must only fill up the beam."""
    assert [tuple(each[0]) for each in found[: len(wanted)]] == [each[0] for each in wanted]
    for ours, theirs in zip(found, wanted, strict=False):
        for x, y in zip(ours[1:], theirs[1:], strict=False):
            np.testing.assert_allclose(x, y, rtol=1e-4, atol=1e-4)
    assert all(len(each[0]) == 0 and each[1] == np.float32(-1e30) for each in found[len(wanted) :])
