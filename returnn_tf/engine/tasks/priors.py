"""`task = "compute_priors"`: the mean posterior of each class, which a hybrid decoder divides by."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from returnn_tf.base import Config, UserError
from returnn_tf.base.files import has_extension
from returnn_tf.base.log import RESULT, log
from returnn_tf.base.outputs import write_text
from returnn_tf.engine.data import train_source
from returnn_tf.engine.epoch_runner import EpochRunner
from returnn_tf.engine.inference_target import inference_target
from returnn_tf.engine.model import ModelRuntime
from returnn_tf.engine.nan_check import find_nan, refuse_nan
from returnn_tf.engine.outputs import claim_output
from returnn_tf.network import Mode, Network
from returnn_tf.tensor import RunContext, Template, ops

__all__ = ["Priors"]

_TOLERANCE = 1e-2


class Priors:
    """Averages `forward_output_layer` over the frames of one epoch of `train`, and writes the logs to `output_file`."""

    def __init__(self, config: Config) -> None:
        self._path = config.settings.output_file or ""
        if not self._path:
            raise UserError(
                "the task needs a file to write.", "Add ++output_file prior.txt", "config key 'output_file'"
            )
        claim_output(config, self._path, "train")
        self._epoch = max(config.settings.epoch, 1)
        self._layer = config.settings.forward_output_layer
        source, model = train_source(config), ModelRuntime.trained(config)
        self._graph = model.resolve(Mode(losses=False), [self._layer])
        step = model.prepare(self._graph, self._fetch, target=inference_target(model.config, self._graph))
        self._runner = EpochRunner(model, step, source)

    def _fetch(self, run: RunContext, network: Network) -> Any:
        """The real frames, as [frames, classes] or, for labels, as [frames]."""
        output = network[self._layer]
        classes = output.sparse_dim or output.feature_dim
        if not classes or not classes.size or output.beam_dim:
            raise UserError(f"its output {output} is no posterior of a fixed number of classes.", where=self._where)
        self._num_classes = classes.size
        outer = output.dims_without(output.feature_dim)
        is_real = ops.masked(ops.full(Template(outer, "bool"), True), False)
        frames = ops.flatten(output, [outer, *([] if output.sparse_dim else [[classes]])])
        has_nan = find_nan(network, self._graph.nodes, [self._layer])
        return tf.boolean_mask(frames, ops.flatten(is_real, [outer])), has_nan

    def run(self) -> None:
        sums, sums_of_exp, count = np.zeros(1), np.zeros(1), 0

        def add(batch: object, fetched: Any) -> None:
            nonlocal sums, sums_of_exp, count
            frames, has_nan = fetched
            refuse_nan(has_nan)
            count += len(frames)
            if frames.ndim == 1:
                sums = sums + np.bincount(frames, minlength=self._num_classes)
                return
            sums = sums + frames.sum(0, np.float64)
            if frames.max(initial=0) < _TOLERANCE:
                sums_of_exp = sums_of_exp + np.exp(frames).sum(0, np.float64)

        self._runner.run(self._epoch, "priors", add)
        if not count:
            raise UserError("it has no frames to average.", where="dataset 'train'")
        is_log = abs(sums_of_exp.sum() / count - 1) < _TOLERANCE
        self._write((sums_of_exp if is_log else sums) / count)
        log.log(RESULT, "wrote %s, the log prior of %d classes on %d frames", self._path, len(sums), count)

    def _write(self, prior: np.ndarray) -> None:
        hint = "Name a softmax or a log softmax in 'forward_output_layer'."
        if not (np.isfinite(prior) & (prior >= 0)).all():
            raise UserError(f"its means, down to {prior.min():.3g}, are no probabilities.", hint, self._where)
        if abs(prior.sum() - 1) > _TOLERANCE:
            raise UserError(f"its means sum to {prior.sum():.4g}, and not to 1.", hint, self._where)
        if unseen := np.count_nonzero(prior == 0):
            log.warning("%d classes never occur, so their log prior is -inf.", unseen)
        with np.errstate(divide="ignore"):
            text = "".join(f"{value:.18e}\n" for value in np.log(prior))
        if has_extension(self._path, ".xml", ".xml.gz"):
            text = f'<?xml version="1.0" encoding="UTF-8"?>\n<vector-f32 size="{len(prior)}">\n{text}</vector-f32>\n'
        write_text(self._path, text)

    @property
    def _where(self) -> str:
        return f"layer {self._layer!r}"
