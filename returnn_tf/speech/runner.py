"""Run a loaded model on arrays in memory. Recognizers do all their computing through this."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from returnn_tf.datasets import BatchOptions
from returnn_tf.datasets.batching.feed import Batch
from returnn_tf.datasets.sources.static import StaticDataset
from returnn_tf.engine.data import Source, sort_by_length
from returnn_tf.engine.inference import BatchOutput, Inference
from returnn_tf.engine.model import ModelRuntime
from returnn_tf.frontend.lowering.steps import graph_of_step
from returnn_tf.network import ExternData

__all__ = ["Row", "StepRunner", "run_rows"]

Row = tuple[Mapping[str, BatchOutput], int]
"""The outputs of a batch, and a sequence's row in them."""


def run_rows(
    inference: Inference,
    inputs: Mapping[str, Sequence[np.ndarray]],
    options: BatchOptions,
    side_outputs: Callable[[], Mapping[str, BatchOutput]] = dict,
) -> list[Row]:
    """Compute the sequences of `inputs` in batches of similar lengths. The results are in the order given.

    `side_outputs` is called after each batch, for what that has handed to Python on its way.
    """
    sequences = [dict(zip(inputs, arrays, strict=True)) for arrays in zip(*inputs.values(), strict=True)]
    if not sequences:
        return []
    rows: dict[int, Row] = {}

    def collect(batch: Batch, outputs: Mapping[str, BatchOutput]) -> None:
        outputs = {**outputs, **side_outputs()}
        rows.update({index: (outputs, row) for row, index in enumerate(batch.corpus_indices or ())})

    dataset = StaticDataset(sequences, name="clips")
    sort_by_length(dataset)
    inference.run(Source("clips", dataset, options, prefetch=False), None, collect)
    return [rows[index] for index in range(len(sequences))]


class StepRunner:
    """A function of rf in place of the config's `forward_step`, on the parameters of the loaded model.

    It is traced once, at the first call.

    Args:
        runtime: The model.
        step: Gets `model` and `extern_data`, and marks outputs, as `forward_step` does.
        outputs: The names of those to give. Each has the batch dim, and its lengths depend on nothing else.
        extern_data: Describes the step's inputs, as the config key does. By default they are the config's.
        options: How many sequences a batch may have.
    """

    def __init__(
        self,
        runtime: ModelRuntime,
        step: Callable[..., None],
        outputs: Sequence[str],
        *,
        extern_data: Mapping[str, Any] | None = None,
        options: BatchOptions,
    ) -> None:
        self._runtime, self._step, self._outputs, self._options = runtime, step, outputs, options
        self._extern_data = runtime.extern_data if extern_data is None else ExternData(extern_data)

    def __call__(self, **inputs: Sequence[np.ndarray]) -> list[dict[str, np.ndarray]]:
        """For each sequence its outputs without padding. Axes whose length varies come first, and features last."""
        with self._as_forward_step():
            rows = run_rows(self._inference, inputs, self._options)
        return [{name: outputs[name].unpadded(row) for name in self._outputs} for outputs, row in rows]

    @functools.cached_property
    def _inference(self) -> Inference:
        runtime = self._runtime
        assert runtime.module is not None
        graph = graph_of_step(
            runtime.config, runtime.module, self._extern_data, "forward_step", self._outputs, runtime.loaded_epoch
        )
        return Inference(runtime, graph, self._outputs)

    def _as_forward_step(self) -> AbstractContextManager[Any]:
        return self._runtime.config.temporarily(forward_step=self._step, model_outputs=None)
