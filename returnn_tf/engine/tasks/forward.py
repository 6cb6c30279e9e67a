"""`task = "forward"`: write a layer's output for each sequence to an HDF file or a RASR cache."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from returnn_tf.base import Config
from returnn_tf.base.errors import located, unknown
from returnn_tf.base.log import RESULT, log
from returnn_tf.datasets import HDFWriter
from returnn_tf.datasets.batching.feed import Batch
from returnn_tf.datasets.rasr import writing_cache
from returnn_tf.engine.data import inference_source
from returnn_tf.engine.inference import BatchOutput, Inference
from returnn_tf.engine.model import ModelRuntime
from returnn_tf.engine.outputs import claim_output
from returnn_tf.network import Mode

__all__ = ["Forwarding"]

_FORMATS = "hdf", "rasr"


class Forwarding:
    """Runs `forward_output_layer` on `forward_data`, and writes `output_file`."""

    def __init__(self, config: Config) -> None:
        model = ModelRuntime.trained(config)
        self._path = config.settings.output_file or f"dump-fwd-epoch-{model.loaded_epoch}.hdf"
        overwrite = config.settings.forward_override_hdf_output
        claim_output(config, self._path, "forward_data", overwrite=overwrite)
        self._source = inference_source(config, "forward_data", config.settings.forward_batch_size)
        is_named_cache = re.search(r"\.cache(\.\d+)?$", self._path, re.IGNORECASE)
        self._format = config.settings.output_file_format or ("rasr" if is_named_cache else "hdf")
        if self._format not in _FORMATS:
            with located("config key 'output_file_format'"):
                raise unknown("format", self._format, _FORMATS)
        self._frame_seconds = config.settings.output_frame_seconds
        self._layer = config.settings.forward_output_layer
        mode = Mode(losses=False, search=config.settings.forward_use_search)
        self._inference = Inference(model, model.resolve(mode, [self._layer], dumps=True), [self._layer])
        self._labels = self._source.dataset.labels.get(model.extern_data.default_target, [])

    def _writer(self) -> AbstractContextManager[Any]:
        if self._format == "rasr":
            return writing_cache(self._path, self._frame_seconds)
        size = self._inference.sizes.get(self._layer)
        labels = self._labels if len(self._labels) == size else None
        return HDFWriter(self._path, dims={"data": size}, labels={"data": labels})

    def run(self) -> None:
        with ExitStack() as files:
            writer = functools.cache(lambda: files.enter_context(self._writer()))
            if not self._inference.step.is_eager:  # Otherwise only the first batch shows the size of the output.
                writer()

            def write(batch: Batch, outputs: Mapping[str, BatchOutput]) -> None:
                writer().add_batch(batch.tags, outputs[self._layer].values, outputs[self._layer].lengths)

            self._inference.run(self._source, "forward", write)
            writer()
        log.log(RESULT, "wrote %s", self._path)
