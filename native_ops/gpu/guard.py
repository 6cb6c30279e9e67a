"""Compares an op's CUDA kernel with its fallback on made-up inputs, before the kernel is trusted with real ones."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
import tree

from returnn_tf.native_ops.fallbacks import automata, ctc, edit_distance, lstm, rnnt

# Of the error's norm, relative to the result's. TensorFlow may multiply float32 in TF32, which is as coarse as float16.
_TOLERANCES = {tf.float32: 3e-3, tf.float16: 1e-2, tf.bfloat16: 5e-2}


class MismatchError(Exception):
    """A kernel and its fallback disagree."""


class _Probe(NamedTuple):
    fallback: Callable[..., Any]
    inputs: Sequence[Any]  # floats as float64 arrays
    flags: dict[str, bool]
    differentiable: tuple[int, ...] = ()  # which inputs


def check(name: str, ops: Any, dtype: tf.DType, device: str, units: int | None = None) -> None:
    """Raise unless `ops` on `device` gives the results and gradients of the fallback of `name` in float64.

    A tiny input has the edge cases. Larger ones make a kernel take the forms that real sizes do: for an LSTM, those of
    its number of `units`.
    """
    for probe in _probes()[name], *_large_probes(name, units):
        _check(probe, getattr(ops, f"returnn_{name}"), dtype, device)


def _check(probe: _Probe, op: Callable[..., Any], dtype: tf.DType, device: str) -> None:
    with tf.device("CPU"):
        inputs = [tf.cast(x, dtype if np.asarray(x).dtype == np.float64 else tf.int32) for x in probe.inputs]
        exact = [tf.cast(x, tf.float64) if x.dtype.is_floating else x for x in inputs]
        wanted = _evaluate(probe.fallback, probe, exact)
    with tf.device(device):
        actual = _evaluate(op, probe, inputs, len(wanted) - len(probe.differentiable))
    for index, (ours, theirs) in enumerate(zip(actual, wanted, strict=True)):
        error = np.linalg.norm(ours.astype(np.float64) - theirs) / np.linalg.norm(theirs)
        if not error <= (0 if theirs.dtype == np.int32 else _TOLERANCES[dtype]):
            raise MismatchError(f"result {index + 1} of {len(wanted)} differs from the fallback's by {error:.2%}")


def _evaluate(
    function: Callable[..., Any], probe: _Probe, inputs: list[tf.Tensor], count: int | None = None
) -> list[np.ndarray]:
    """The first `count` outputs, and then the gradients."""
    sources = [inputs[index] for index in probe.differentiable]
    with tf.GradientTape() as tape:
        tape.watch(sources)
        outputs = tree.flatten(function(*inputs, **probe.flags))[:count]
    if sources:
        # Of Baum-Welch's outputs, only the first has a gradient.
        targets = outputs[:1] if probe.fallback is automata.baum_welch else outputs
        weights = [tf.constant(np.cos(np.arange(np.prod(y.shape))).reshape(y.shape), y.dtype) for y in targets]
        outputs += tape.gradient(targets, sources, weights)
    return [y.numpy() for y in outputs]


def _lstm_probe(batch: int, units: int, *, reverse: bool) -> _Probe:
    rng = np.random.default_rng(0)
    shapes = (3, batch, 4 * units), (units, 4 * units), 4 * units, (batch, units), (batch, units)
    x, w, bias, h0, c0 = (rng.normal(size=shape) for shape in shapes)
    inputs = [x, w / np.sqrt(units), bias, np.arange(batch) % 4, h0, c0]
    return _Probe(lstm.lstm, inputs, {"reverse": reverse}, (0, 1, 2, 4, 5))


def _large_probes(name: str, units: int | None) -> list[_Probe]:
    if name == "lstm":
        # With few sequences a block has one tile of units. With many it has two, and several tiles of rows.
        return [_lstm_probe(7, units, reverse=True), _lstm_probe(131, units, reverse=False)] if units else []
    if name not in ("ctc_loss", "rnnt_loss"):
        return []
    # A row of logits takes a warp several rounds, a lattice spans several warps, and its steps several rounds of loads.
    frames, labels, classes = 41, 34, 300
    rng, tiny = np.random.default_rng(0), _probes()[name]
    shape = (frames, 2, classes) if name == "ctc_loss" else (2, frames, labels + 1, classes)
    targets = rng.integers(classes - 1, size=(2, labels))
    return [tiny._replace(inputs=[rng.normal(size=shape), [frames, 19], targets, [labels, 9], -1])]


@functools.cache
def _probes() -> dict[str, _Probe]:
    """Sizes are odd and lengths uneven. The LSTM's are large enough for blocks to wait for each other."""
    rng = np.random.default_rng(0)

    def normal(*shape: int) -> np.ndarray:
        return rng.normal(size=shape)

    labels = [[5, 3, 4], [[1, 1, 0], [2, 0, 0], [0, 0, 0]], [3, 1, 0], -1]
    ctc_inputs, rnnt_inputs = [normal(5, 3, 37), *labels], [normal(3, 5, 4, 37), *labels]
    topology = {"monotonic": False, "label_repeats": False, "logits_normalized": False}
    graphs = [normal(4, 2, 3), [4, 2], rng.integers(3, size=(2, 40, 3)), normal(2, 40), [40, 17], *normal(2, 2, 3)]
    strings = [rng.integers(3, size=(3, 40)), [40, 0, 7], rng.integers(3, size=(3, 35)), [35, 4, 9]]
    return {
        "lstm": _lstm_probe(11, 21, reverse=True),
        "ctc_loss": _Probe(ctc.ctc_loss, ctc_inputs, {"label_loop": True, "logits_normalized": False}, (0,)),
        "ctc_best_path": _Probe(ctc.ctc_best_path, ctc_inputs, {"label_loop": True}),
        "rnnt_loss": _Probe(rnnt.rnnt_loss, rnnt_inputs, topology, (0,)),
        "rnnt_best_path": _Probe(rnnt.rnnt_best_path, rnnt_inputs, topology),
        "baum_welch": _Probe(automata.baum_welch, graphs, {}, (0,)),
        "viterbi": _Probe(automata.viterbi, graphs, {}),
        "edit_distance": _Probe(edit_distance.edit_distance, strings, {}),
    }
