"""Run a workload forward and backward on one device."""

from __future__ import annotations

import time
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from returnn_tf.check.doctor.workloads import Workload
from returnn_tf.engine.devices import exact_float32

__all__ = ["Measurement", "difference", "measure"]

_SECONDS, _MOST_RUNS = 0.5, 20
_STOCK_KERNELS = {"CudnnRNNV3": "cuDNN", "BlockLSTM": "BlockLSTM"}


class Measurement(NamedTuple):
    """`results` are the output and the gradients, without TF32. `seconds` is the fastest run, as training has it."""

    kernels: list[str]
    results: list[np.ndarray]
    seconds: float


def measure(workload: Workload, device: str) -> Measurement:
    """`kernels` are the ops of note that the forward pass holds."""
    kernels: list[str] = []

    def step(*inputs: tf.Tensor) -> tuple[list[tf.Tensor], tf.Tensor]:
        y = workload.function(*inputs)
        types = [op.type for op in tf.compat.v1.get_default_graph().get_operations()]
        kernels[:] = [_STOCK_KERNELS.get(name, name) for name in types if name in _STOCK_KERNELS or "Returnn" in name]
        results = [y]
        if y.dtype.is_floating:
            weights = tf.reshape(tf.cos(tf.cast(tf.range(tf.size(y)) % 7, y.dtype)), tf.shape(y))
            results += map(tf.convert_to_tensor, tf.gradients(y, [x for x in inputs if x.dtype.is_floating], weights))
        # To read this makes the host wait for all results, without a copy of them.
        return results, tf.stack([tf.cast(tf.reshape(each, [-1])[0], tf.float32) for each in results])

    with tf.device(device):
        inputs = [tf.identity(array) for array in workload.inputs()]
        function = tf.function(step, autograph=False)
        with exact_float32():
            results = [each.numpy() for each in function(*inputs)[0]]
        if device.startswith("GPU"):  # A kernel may keep the precision of its first run, so these are new ones.
            function = tf.function(step, autograph=False)
            function(*inputs)[1].numpy()
        times: list[float] = []
        while sum(times) < _SECONDS and len(times) < _MOST_RUNS:
            start = time.perf_counter()
            function(*inputs)[1].numpy()
            times.append(time.perf_counter() - start)
    return Measurement(list(dict.fromkeys(kernels)), results, min(times))


def difference(found: Measurement, wanted: Measurement) -> float:
    """The largest error of a result, as a share of its norm. It is NaN if a result has that."""
    pairs = zip(found.results, wanted.results, strict=True)
    return float(np.max([np.linalg.norm(ours - theirs) / np.linalg.norm(theirs) for ours, theirs in pairs]))
