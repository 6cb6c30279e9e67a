"""Copy the next step's batches to their GPUs while a step runs."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor

import tensorflow as tf

from returnn_tf.datasets.batching.feed import Batch

__all__ = ["copied", "copied_ahead"]


def copied(batch: Batch, gpu: str) -> Batch:
    """`batch` with its features on `gpu`. Lengths and labels stay, because TensorFlow reads int32 on the host."""
    with tf.device(gpu):
        tensors = {key: tf.identity(x) if x.dtype.is_floating else x for key, x in batch.tensors.items()}
    return dataclasses.replace(batch, tensors=tensors)


def copied_ahead(take: Callable[[], list[Batch]], gpus: Sequence[str]) -> Generator[list[Batch], None, None]:
    """What `take` gives, which is a batch for each of the `gpus` or fewer, until that is nothing.

    A thread fetches and copies one step ahead. Its exception comes out after the batches before it.
    """

    def fetch() -> list[Batch]:
        return [copied(batch, gpu) for batch, gpu in zip(take(), gpus, strict=False)]

    batches = fetch()  # In this thread, because the feed takes the global config from the one that starts it.
    with ThreadPoolExecutor(1, "copy to device") as thread:
        while batches:
            coming = thread.submit(fetch)
            yield batches
            batches = coming.result()
