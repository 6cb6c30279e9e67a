"""NumPy primitives that have native ops in a graph. They take one sequence at a time, by the textbook."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from returnn_tf.frontend.numpy_backend.arrays import grouped, sizes, ungrouped, values, width
from returnn_tf.frontend.tensor import Tensor
from returnn_tf.tensor import Dim

__all__ = ["ctc_best_path", "ctc_loss", "edit_distance", "rnnt_loss", "weighted_lstm"]


def _sequences(x: Tensor, rows: Sequence[Dim], time: Dim, *rest: Dim) -> list[np.ndarray]:
    array = grouped(x, rows, [time], *([dim] for dim in rest))
    return [row[:length] for row, length in zip(array, grouped(sizes(time), rows), strict=True)]


def weighted_lstm(
    x: Tensor, *, axis: Dim, h: Tensor, c: Tensor, weights: Tensor, recurrent_weights: Tensor, bias: Tensor
) -> list[Tensor]:
    *rows, hidden = h.dims
    inputs = _sequences(x, rows, axis, weights.dims[1])
    hs, cs = grouped(h, rows, [hidden]).copy(), grouped(c, rows, [hidden]).copy()
    y = np.zeros([len(inputs), width(axis), width(hidden)], x.dtype)
    for row, sequence in enumerate(inputs):
        for t, frame in enumerate(sequence):
            gates = np.split(values(weights) @ frame + values(recurrent_weights) @ hs[row] + values(bias), 4)
            input_gate, forget_gate, _, output_gate = (1 / (1 + np.exp(-gate)) for gate in gates)
            cs[row] = forget_gate * cs[row] + input_gate * np.tanh(gates[2])
            y[row, t] = hs[row] = output_gate * np.tanh(cs[row])
    return [ungrouped(y, [*rows, axis, hidden]), ungrouped(hs, h.dims), ungrouped(cs, h.dims)]


def _lattices(
    logits: Tensor,
    targets: Tensor,
    input_spatial_dim: Dim,
    targets_spatial_dim: Dim,
    class_dim: Dim,
    blank_index: int,
    logits_normalized: bool,
    label_loop: bool,
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """For each sequence: the states' labels, their log probabilities in each frame, and the moves [3, states].

    A move is 0 if a path may come to the state from 0, 1 or 2 states back, and -infinity otherwise.
    """
    rows = logits.remaining_dims([input_spatial_dim, class_dim])
    pairs = _sequences(logits, rows, input_spatial_dim, class_dim), _sequences(targets, rows, targets_spatial_dim)
    for scores, labels in zip(*pairs, strict=True):
        scores = scores if logits_normalized else scores - np.logaddexp.reduce(scores, -1, keepdims=True)
        states = np.full(2 * len(labels) + 1, blank_index)
        states[1::2] = labels
        is_label = np.arange(len(states)) % 2 == 1
        skips = is_label & ((states != np.roll(states, 2)) | (not label_loop))
        allowed = np.stack([label_loop | ~is_label, np.ones_like(is_label), skips])
        yield states, scores[:, states].astype(float), np.where(allowed, 0, -np.inf)


def _arrivals(before: np.ndarray, moves: np.ndarray) -> np.ndarray:
    padded = np.concatenate([[-np.inf] * 2, before])
    return np.stack([padded[2:], padded[1:-1], padded[:-2]]) + moves


def _forward(scores: np.ndarray, moves: np.ndarray, add: np.ufunc) -> list[np.ndarray]:
    """The score of each state before the first frame, and after each."""
    table = [np.where(np.arange(moves.shape[1]) == 0, 0, -np.inf)]
    for frame in scores:
        table.append(add.reduce(_arrivals(table[-1], moves)) + frame)
    return table


def ctc_loss(
    *, logits: Tensor, input_spatial_dim: Dim, class_dim: Dim, max_approx: bool, use_native: bool, **options: Any
) -> Tensor:
    add, losses = np.maximum if max_approx else np.logaddexp, []
    for _, scores, moves in _lattices(logits, input_spatial_dim=input_spatial_dim, class_dim=class_dim, **options):
        total = add.reduce(_forward(scores, moves, add)[-1][-2:])
        is_unalignable = total == -np.inf and _forward(np.zeros_like(scores), moves, add)[-1][-2:].max() == -np.inf
        losses.append(0 if is_unalignable else -total)
    return ungrouped(np.array(losses), logits.remaining_dims([input_spatial_dim, class_dim]), logits.dtype)


def ctc_best_path(*, logits: Tensor, input_spatial_dim: Dim, class_dim: Dim, **options: Any) -> Tensor:
    paths = []
    lattices = _lattices(logits, input_spatial_dim=input_spatial_dim, class_dim=class_dim, **options)
    for states, scores, moves in lattices:
        path, table = np.full(width(input_spatial_dim), states[0]), _forward(scores, moves, np.maximum)
        state = len(states) - 1 - table[-1][:-3:-1].argmax()
        for t in reversed(range(len(scores) if table[-1][state] > -np.inf else 0)):
            path[t] = states[state]
            state -= _arrivals(table[t], moves)[:, state].argmax()
        paths.append(path)
    rows = logits.remaining_dims([input_spatial_dim, class_dim])
    return ungrouped(np.array(paths), [*rows, input_spatial_dim], "int32")


def rnnt_loss(
    *,
    logits: Tensor,
    targets: Tensor,
    input_spatial_dim: Dim,
    targets_spatial_dim: Dim,
    class_dim: Dim,
    blank_index: int,
    logits_normalized: bool,
    monotonic: bool,
) -> Tensor:
    rows, losses = targets.remaining_dims(targets_spatial_dim), []
    [positions] = logits.remaining_dims([*rows, input_spatial_dim, class_dim])
    lattices = _sequences(logits, rows, input_spatial_dim, positions, class_dim)
    for scores, labels in zip(lattices, _sequences(targets, rows, targets_spatial_dim), strict=True):
        scores = scores[:, : len(labels) + 1].astype(float)
        scores = scores if logits_normalized else scores - np.logaddexp.reduce(scores, -1, keepdims=True)
        forward = np.where(np.arange(len(labels) + 1) == 0, 0, -np.inf)  # by the number of labels so far
        for frame in scores:
            emitting = frame[np.arange(len(labels)), labels]
            for position in range(0 if monotonic else len(labels)):
                forward[position + 1] = np.logaddexp(forward[position + 1], forward[position] + emitting[position])
            by_label = np.append(-np.inf, forward[:-1] + emitting) if monotonic else -np.inf
            forward = np.logaddexp(forward + frame[:, blank_index], by_label)
        is_unalignable = len(scores) < (len(labels) if monotonic else 1)
        losses.append(0 if is_unalignable else -forward[-1])
    return ungrouped(np.array(losses), rows, logits.dtype)


def edit_distance(*, a: Tensor, b: Tensor, a_spatial_dim: Dim, b_spatial_dim: Dim) -> Tensor:
    rows, distances = a.remaining_dims(a_spatial_dim), []
    for first, second in zip(_sequences(a, rows, a_spatial_dim), _sequences(b, rows, b_spatial_dim), strict=True):
        costs = list(range(len(second) + 1))
        for label in first:
            previous, costs = costs, [costs[0] + 1]
            for index, other in enumerate(second):
                costs.append(min(previous[index] + (label != other), previous[index + 1] + 1, costs[-1] + 1))
        distances.append(costs[-1])
    return ungrouped(np.array(distances), rows, "int32")
