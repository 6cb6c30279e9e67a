"""`tf_log_dir`: scores and norms as event files for TensorBoard."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import tensorflow as tf

from returnn_tf.base import Config, UserError
from returnn_tf.base.log import log
from returnn_tf.engine.checkpoints.files import file_error_cause
from returnn_tf.engine.optim.optimizers import Gradient

__all__ = ["TensorBoard"]


class TensorBoard:
    """Writes nothing unless the config names a folder. It needs no TensorBoard to be installed."""

    def __init__(self, config: Config) -> None:
        self._has_details = config.settings.debug_grad_summaries
        self._has_norm = self._has_details or config.settings.log_grad_norm
        self._writer = None
        is_torch = config.settings.backend == "torch"
        if folder := config.settings.tf_log_dir or ("runs" if is_torch and config.settings.use_tensorboard else None):
            try:
                self._writer = tf.summary.create_file_writer(str(folder))
            except tf.errors.OpError as error:
                message = f"cannot write there: {file_error_cause(error)}."
                raise UserError(message, where="config key 'tf_log_dir'") from error
        elif self._has_details or (self._has_norm and not is_torch):
            log.warning("debug_grad_summaries and log_grad_norm have no effect without tf_log_dir.")

    def __bool__(self) -> bool:
        return self._writer is not None

    def norms(self, gradients: Mapping[str, Gradient]) -> dict[str, tf.Tensor]:
        """What a training step should fetch for `write`."""
        if not (self and self._has_norm):
            return {}
        each = {f"gradient_norm/{name}": [gradient] for name, gradient in gradients.items() if self._has_details}
        groups = {"gradient_norm": list(gradients.values()), **each}
        return {tag: tf.linalg.global_norm(group) for tag, group in groups.items()}

    def write(self, step: int, values: Mapping[str, float]) -> None:
        if self._writer:
            summary = tf.compat.v1.Summary(value=[{"tag": tag, "simple_value": x} for tag, x in values.items()])
            with self._giving_up_on_errors(), self._writer.as_default():
                tf.summary.experimental.write_raw_pb(summary.SerializeToString(), step)

    def flush(self) -> None:
        if self._writer:
            with self._giving_up_on_errors():
                self._writer.flush()

    @contextmanager
    def _giving_up_on_errors(self) -> Iterator[None]:
        """A full disk costs the curves, with one line to say so, but not the epoch."""
        try:
            yield
        except tf.errors.OpError as error:
            self._writer = None
            log.warning("cannot write to tf_log_dir any longer: %s.", file_error_cause(error))
