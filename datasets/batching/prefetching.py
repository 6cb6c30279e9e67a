"""Make batches ahead of time in a thread of `tf.data`, which turns their arrays into tensors.

Plain `from_generator(...).prefetch(...)` is too slow for small models. It costs about 0.3 ms more for each batch, which
is a fifth of a step of 2 ms, and 10 ms more for each epoch. So an element here holds several batches, and pipelines are
used again. It would also turn a dataset's exceptions into TensorFlow's, read on after the loop has been left, and in
TensorFlow 2.22 change the settings of the process's C allocator.
"""

from __future__ import annotations

import atexit
import contextvars
import dataclasses
import threading
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Generator, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from returnn_tf.tensor.tf_internals import flat_elements

if TYPE_CHECKING:
    from returnn_tf.datasets.batching.feed import Batch

# To fetch an element takes several percent of a short step. So one holds a bundle of batches, if they come quickly.
_BUNDLE_SIZE, _BUNDLE_SECONDS = 8, 0.005
_PREFETCHED_BUNDLES = 4
_HEAD_START_SECONDS = 0.002

_running: weakref.WeakSet[Generator[Batch, None, None]] = weakref.WeakSet()
_idle_pipelines: defaultdict[frozenset[Any], list[_Pipeline]] = defaultdict(list)


def prefetched(batches: Iterator[Batch], spec: Mapping[str, tf.TensorSpec]) -> Generator[Batch, None, None]:
    """`batches`, with tensors in place of their arrays. An exception comes out after the batches before it."""
    generator = _prefetched(batches, spec)
    _running.add(generator)
    return generator


class _Pipeline:
    """Making one traces several functions, so each serves epoch after epoch with other `bundles`."""

    bundles: Iterator[list[Batch]]

    def __init__(self, spec: Mapping[str, tf.TensorSpec]) -> None:
        self._keys, specs = list(spec), tuple(spec.values()) * _BUNDLE_SIZE
        self._blanks = [np.zeros([size or 0 for size in s.shape], s.dtype.as_numpy_dtype) for s in specs]
        element_spec = tf.TensorSpec([], tf.bool), *specs

        def element(_: tf.Tensor) -> tuple[tf.Tensor, ...]:
            tensors = tf.numpy_function(self._next, [], [each.dtype for each in element_spec])
            for tensor, each in zip(tensors, element_spec, strict=True):
                tensor.set_shape(each.shape)
            return tuple(tensors)

        as_written = tf.autograph.experimental.do_not_convert
        endless = tf.data.Dataset.range(2**62).map(as_written(element))
        elements = endless.take_while(as_written(lambda has_batches, *_: has_batches))
        self._dataset = elements.prefetch(_PREFETCHED_BUNDLES).with_options(_options())

    def __iter__(self) -> Iterator[list[dict[str, tf.Tensor]]]:
        """The tensors of each bundle, followed by blanks."""
        for _, *flat in flat_elements(self._dataset):
            tensors = iter(flat)
            yield [{key: next(tensors) for key in self._keys} for _ in range(_BUNDLE_SIZE)]

    def _next(self) -> list[Any]:
        """Whether there is another bundle, and its arrays."""
        bundle = next(self.bundles, [])
        arrays = [batch.tensors[key] for batch in bundle for key in self._keys]
        return [bool(bundle), *arrays, *self._blanks[len(arrays) :]]


def _prefetched(batches: Iterator[Batch], spec: Mapping[str, tf.TensorSpec]) -> Generator[Batch, None, None]:
    # Python objects go round TensorFlow, which would turn an exception into one of its own.
    made: deque[list[Batch]] = deque()
    failures: list[BaseException] = []
    reading, stopped = threading.Lock(), threading.Event()

    context = contextvars.copy_context()  # The dataset's code must find the caller's global config.

    def next_bundle() -> list[Batch]:
        bundle: list[Batch] = []
        end = time.monotonic() + _BUNDLE_SECONDS
        try:
            while not (stopped.is_set() or failures) and (batch := next(batches, None)):
                bundle.append(batch)
                if len(bundle) == _BUNDLE_SIZE or time.monotonic() > end:
                    break
        except BaseException as error:
            failures.append(error)
        return bundle

    def bundles() -> Iterator[list[Batch]]:
        while True:
            if len(made) >= _PREFETCHED_BUNDLES:
                # The loop has just taken one. It needs Python's lock to start its step, and this thread can wait.
                stopped.wait(_HEAD_START_SECONDS)
            with reading:
                bundle = context.run(next_bundle)
            if not bundle:
                return
            made.append(bundle)
            yield bundle

    idle = _idle_pipelines[frozenset(spec.items())]
    pipeline = idle.pop() if idle else _Pipeline(spec)
    pipeline.bundles = bundles()
    try:
        for fetched in pipeline:
            for batch, tensors in zip(made.popleft(), fetched, strict=False):
                yield dataclasses.replace(batch, tensors=tensors)
        del pipeline.bundles
        idle.append(pipeline)
    finally:
        # If the loop is left early, the caller must be free to use the dataset at once.
        stopped.set()
        with reading:
            pass
    if failures:
        raise failures[0]


@atexit.register
def _stop_running() -> None:
    """TensorFlow's thread must not call into an interpreter that is shutting down."""
    for batches in list(_running):
        batches.close()


def _options() -> tf.data.Options:
    options = tf.data.Options()
    # Two stages leave nothing to tune, and a slow dataset must not block a thread that the training step needs.
    options.autotune.enabled = False
    options.experimental_optimization.apply_default_optimizations = False
    options.threading.private_threadpool_size = 1
    return options
