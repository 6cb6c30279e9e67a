"""Stop a step whose loss is NaN or infinite before it changes the parameters, and keep what it takes to replay it."""

from __future__ import annotations

import dataclasses
import glob
import os
import re
import zipfile
from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from returnn_tf.base import UserError
from returnn_tf.base.outputs import atomic_path
from returnn_tf.datasets.batching.feed import Batch
from returnn_tf.engine.checkpoints.files import BATCH, Checkpoint
from returnn_tf.engine.model import ModelRuntime
from returnn_tf.tensor import Template, feed_spec

__all__ = ["ADVICE", "FailedStep", "Guard"]

ADVICE = "Check the data for NaN and inf, lower the learning rate, or set gradient_clip_global_norm."
_FORMAT = 1


class Guard:
    """Makes the op that fails in such a step, and understands its error."""

    def __init__(self) -> None:
        self._names: list[str] = []

    def check(self, values: Mapping[str, tf.Tensor], device: int) -> tf.Operation:
        """Whatever must not happen unless all `values` are finite has to depend on this."""
        self._names, stacked = list(values), tf.stack(list(values.values()))
        is_finite = tf.reduce_all(tf.math.is_finite(stacked))
        return tf.raw_ops.Assert(condition=is_finite, data=[f"not finite on {device}", stacked], summarize=len(values))

    def finding(self, error: BaseException | None) -> tuple[int, str] | None:
        """If the check raised `error`: on which device, and what was not finite."""
        if not (match := re.search(r"\[not finite on (\d+)\] \[(.*?)\]", getattr(error, "message", ""))):
            return None
        values = zip(self._names, map(float, match[2].split()), strict=False)
        broken = (f"{name} is {value}" for name, value in values if not np.isfinite(value))
        # TensorFlow cuts a long message short.
        return int(match[1]), next(broken, "a gradient is not finite")


@dataclasses.dataclass(frozen=True)
class FailedStep:
    """`checkpoint` has the parameters from before the step."""

    checkpoint: Checkpoint
    replica: int
    tags: list[str]
    arrays: dict[str, np.ndarray]

    def batch_for(self, templates: Mapping[str, Template]) -> dict[str, tf.Tensor]:
        for key, spec in (specs := feed_spec(templates)).items():
            if key not in self.arrays or not spec.shape.is_compatible_with(self.arrays[key].shape):
                raise UserError(f"the saved batch has no fitting {key!r}.", "Use the config of the run that saved it.")
        return {key: tf.constant(self.arrays[key], spec.dtype) for key, spec in specs.items()}

    @classmethod
    def save(cls, prefix: str, model: ModelRuntime, epoch: int, device: int, batch: Batch) -> Checkpoint:
        replica = model.strategy.replica(device)
        checkpoint = Checkpoint(
            f"{Checkpoint.of_epoch(prefix, epoch).prefix}.nan{replica or ''}", model.checkpoint_ending
        )
        checkpoint.save(model.to_save(device), model.steps_done)
        arrays = {key: tensor.numpy() for key, tensor in batch.tensors.items()}
        arrays = {f"data/{key}": x.astype(bytes) if x.dtype == object else x for key, x in arrays.items()}
        with checkpoint.writing(), atomic_path(checkpoint.prefix + BATCH) as path, path.open("wb") as file:
            np.savez(file, format_version=_FORMAT, replica=replica, tags=np.array(batch.tags, str), **arrays)
        return checkpoint

    @classmethod
    def newest(cls, prefix: str) -> Checkpoint | None:
        paths = glob.glob(f"{glob.escape(prefix)}.[0-9]*.nan*{BATCH}")
        return Checkpoint.named(max(paths, key=os.path.getmtime)) if paths else None

    @classmethod
    def load(cls, checkpoint: Checkpoint) -> FailedStep:
        where = f"file {checkpoint.prefix + BATCH!r}"
        try:
            with np.load(checkpoint.prefix + BATCH, allow_pickle=False) as file:
                if file["format_version"] > _FORMAT:
                    raise UserError("it is from a later release of returnn_tf.", where=where)
                arrays = {key.removeprefix("data/"): file[key] for key in file if key.startswith("data/")}
                return cls(checkpoint, int(file["replica"]), file["tags"].tolist(), arrays)
        except (OSError, EOFError, ValueError, KeyError, zipfile.BadZipFile) as error:
            raise UserError(f"cannot read it: {error}", where=where) from error
