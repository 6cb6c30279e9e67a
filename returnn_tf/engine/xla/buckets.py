"""Run a step with XLA, on batches that are padded to a few shapes."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from returnn_tf.base import UserError
from returnn_tf.base.log import log
from returnn_tf.datasets.batching.options import round_size
from returnn_tf.engine.devices import exact_float32, gpu_in_use
from returnn_tf.engine.model import ModelRuntime, Step
from returnn_tf.network import Mode
from returnn_tf.tensor.tf_internals import xla_clustering

__all__ = ["compiled"]

_Batch = Mapping[str, tf.Tensor]
_Bucket = tuple[tuple[int, ...], ...]
"""The shape of each data key."""

_SHORTEST = 16
_TOLERANCE = 2e-5


def compiled(model: ModelRuntime, step: Step, *, reads_padding: bool) -> Step:
    """`step` with XLA. If the network `reads_padding`, more of that would change its results, so none is added."""
    return dataclasses.replace(step, on_devices=_Buckets(model, step, reads_padding).run)


class _Buckets:
    """A bucket is a number of sequences with a length for each key. Only the lengths are padded.

    Rows of padding would count as sequences, in a loss or in a mean over the batch.
    """

    def __init__(self, model: ModelRuntime, step: Step, reads_padding: bool) -> None:
        self._model, self._step = model, step
        self._most = model.config.settings.jit_max_buckets
        self._is_on_cpu = not gpu_in_use(model.config)
        self._compiled: set[_Bucket] = set()
        self._verified: set[_Bucket] = set()
        self._has_overflowed = False
        self._pads = True
        if not model.config.settings.mask_padding:
            self._stop_padding("the config has mask_padding = False")
        elif reads_padding:
            self._stop_padding("a layer reads padded frames")

    def run(self, batches: Sequence[_Batch], number: tf.Tensor, batch_number: int) -> list[tuple[Any, Any]]:
        (batch,) = batches
        bucket = self._bucket(batch)
        if bucket not in self._compiled and len(self._compiled) >= self._most:
            self._report_overflow()
            return self._step.on_devices(batches, number, batch_number)
        padded = self._padded(batch, bucket)
        if bucket not in self._verified and any(padded[key] is not batch[key] for key in batch):
            if cause := self._effect_of_padding(batch, padded, number):
                self._stop_padding(cause)
                return self.run(batches, number, batch_number)
            self._verified.add(bucket)
        if bucket not in self._compiled:
            self._compiled.add(bucket)
            shapes = ", ".join(f"{key} {list(shape)}" for key, shape in zip(self._step.templates, bucket, strict=True))
            log.info("XLA compiles the step for bucket %d: %s.", len(self._compiled), shapes)
        with xla_clustering(on_cpu=self._is_on_cpu):
            return self._step.on_devices([padded], number, batch_number)

    def _bucket(self, batch: _Batch) -> _Bucket:
        return tuple(
            tuple(
                round_size(max(size, _SHORTEST), up=True) if self._pads and dim.is_dynamic else size
                for dim, size in zip(template.dims, batch[key].shape, strict=True)
            )
            for key, template in self._step.templates.items()
        )

    def _padded(self, batch: _Batch, bucket: _Bucket) -> _Batch:
        padded = dict(batch)
        for key, shape in zip(self._step.templates, bucket, strict=True):
            if (x := batch[key]).shape != shape:
                amounts = [[0, wanted - size] for size, wanted in zip(x.shape, shape, strict=True)]
                with tf.device(x.device):
                    padded[key] = tf.pad(x, amounts, constant_values=tf.zeros([], x.dtype))
        return padded

    def _effect_of_padding(self, batch: _Batch, padded: _Batch, number: tf.Tensor) -> str | None:
        """Our layers ignore padding, but the config's own code may not. So compare the losses, without dropout."""
        if not (evaluation := self._evaluation) or evaluation.templates.keys() - batch.keys():
            return "the effect of padding cannot be tested, since the network runs only in training"
        with exact_float32():
            wanted, _ = evaluation.function(batch, number)
            try:
                found, _ = evaluation.function(padded, number)
            except (tf.errors.InvalidArgumentError, UserError):
                return "the network fails on a batch with more padding"
        for quantity, name in wanted:
            pair = found[quantity, name], wanted[quantity, name]
            if quantity in ("score", "count") and not np.allclose(*pair, _TOLERANCE, _TOLERANCE, equal_nan=True):
                return f"more padding changes the loss {name!r}"
        return None

    @functools.cached_property
    def _evaluation(self) -> Step | None:
        try:
            return self._model.stateless().compile(self._model.resolve(Mode(losses=True)))
        except UserError:
            return None

    def _stop_padding(self, cause: str) -> None:
        self._pads = False
        log.warning("jit_compile adds no padding, so each length is a bucket of its own: %s.", cause)

    def _report_overflow(self) -> None:
        if not self._has_overflowed:
            self._has_overflowed = True
            advice = "Set round_num_seqs = True, or raise jit_max_buckets."
            log.warning(
                "XLA has compiled %d buckets, so batches of other shapes run without it. %s", self._most, advice
            )
