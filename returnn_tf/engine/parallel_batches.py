"""Inference on several batches at once. The steps of one search leave cores idle that another one can use."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import tensorflow as tf

from returnn_tf import native_ops
from returnn_tf.base import UserError
from returnn_tf.base.cpus import num_threads
from returnn_tf.datasets.batching.feed import Batch
from returnn_tf.engine.data import Source
from returnn_tf.engine.devices import on_device
from returnn_tf.engine.epoch_runner import EpochRunner
from returnn_tf.engine.model import ModelRuntime, Step
from returnn_tf.engine.sharding import BatchSharding
from returnn_tf.layers.search.choice import beam_size_of
from returnn_tf.network import Graph
from returnn_tf.tensor import Target

__all__ = ["ParallelRunner"]

_THREADS_PER_SEARCH = 4
_MOST_BY_DEFAULT = 4


class ParallelRunner(EpochRunner):
    """Reads batches ahead, and has up to `parallel_batches` of them under way. The results keep the batches' order.

    The first batch runs alone, because TensorFlow optimises the graph then. So do all of them if the step keeps state,
    changes or writes anything, or calls Python.
    """

    def __init__(self, model: ModelRuntime, step: Step, source: Source, graph: Graph) -> None:
        super().__init__(model, step, source, whole_sequences=True)
        self._wanted = _parallel_batches(model.config.settings.parallel_batches, graph)
        self._waiting: deque[tuple[list[Batch], Future[Any]]] = deque()
        self._current: Future[Any] | None = None
        self._data_error: Exception | None = None

    def run(self, *args: Any, **options: Any) -> None:
        with ThreadPoolExecutor(self._wanted, "batch") as self._threads:
            try:
                super().run(*args, **options)
            finally:
                self._waiting.clear()
                self._current = self._data_error = None

    @functools.cached_property
    def _count(self) -> int:
        is_alone = self._strategy.num_workers * len(self._strategy.devices) == 1
        return self._wanted if self._wanted > 1 and is_alone and not self._step.dumps and self._step.is_pure() else 1

    def _next(self, sharding: BatchSharding, goes_on: Callable[[bool], bool]) -> list[Batch]:
        """An error in the data waits until the batches before it have given their results."""
        if not self._steps or self._count == 1:
            return super()._next(sharding, goes_on)
        while len(self._waiting) < self._count and not self._data_error:
            try:
                batches = super()._next(sharding, goes_on)
            except UserError as error:
                self._data_error = error
                break
            if not batches:
                break
            number = self._steps + len(self._waiting)
            self._waiting.append((batches, self._threads.submit(self._compute_beside_others, batches, number)))
        if not self._waiting and self._data_error:
            raise self._data_error
        batches, self._current = self._waiting.popleft() if self._waiting else ([], None)
        return batches

    def _compute_beside_others(self, batches: Sequence[Batch], batch_number: int) -> list[tuple[Any, Any]]:
        with on_device(self._model.config), native_ops.sharing_threads():  # A device holds for one thread only.
            return super()._compute(batches, batch_number)

    def _compute(self, batches: Sequence[Batch], batch_number: int) -> list[tuple[Any, Any]]:
        return self._current.result() if self._current else super()._compute(batches, batch_number)


def _parallel_batches(setting: int | None, graph: Graph) -> int:
    """By default, only searches on a CPU run side by side. One from a layer dict has more ops that use one core."""
    if setting is not None:
        if setting < 1:
            raise UserError(f"it must be at least 1, not {setting}.", where="config key 'parallel_batches'")
        return setting
    has_choice = any(map(beam_size_of, graph.nodes))
    if Target().device != "cpu" or not (has_choice or any(node.spec.name == "beam_search" for node in graph.nodes)):
        return 1
    threads = tf.config.threading.get_intra_op_parallelism_threads() or num_threads()
    count = max(threads // _THREADS_PER_SEARCH, 2 if has_choice else 1)
    return min(count, threads, tf.config.threading.get_inter_op_parallelism_threads() or count, _MOST_BY_DEFAULT)
