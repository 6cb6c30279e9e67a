"""What replicas send to each other."""

from __future__ import annotations

import contextvars
import copy
import dataclasses
import itertools
import json
import time
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf
import tree

from returnn_tf.base import UserError
from returnn_tf.base.stalls import waiting_for
from returnn_tf.engine.distributed.options import Options
from returnn_tf.engine.optim.optimizers import Gradient
from returnn_tf.engine.strategy import Strategy
from returnn_tf.tensor import RunContext

__all__ = ["Devices", "Workers"]

T = TypeVar("T")
_Copies = Sequence[Mapping[str, tf.Variable]]

_EXCHANGE_GROUP = 7_000_001  # far from the keys that `tf.distribute` counts up
_BROADCAST_GROUP = _EXCHANGE_GROUP + 1
_SAME_CONFIG = "All workers need the same config. Does it depend on the worker's rank?"
_SHORT_MESSAGE = 64
_SAMPLE_SIZE = 8
_DRIFT_TOLERANCE = 1e-3  # Different hardware rounds the same update differently.


class Devices(Strategy):
    """Replicas that stay the same by making the same updates, unless they average parameters.

    Variables are plain ones, a set for each device, because TensorFlow's mirrored ones could not drift apart between
    two averages, nor hold state whose shape follows the batch.
    """

    def __init__(self, tf_strategy: tf.distribute.Strategy, options: Options) -> None:
        self.devices = tf_strategy.extended.worker_devices
        self.data_split = options.data
        self.rate_factor = tf_strategy.num_replicas_in_sync if options.scale_learning_rate else 1
        self._tf_strategy = tf_strategy
        self._options = options
        self._averaged_at = time.monotonic()
        self._averagers: dict[tuple[Any, ...], Callable[[], None]] = {}
        self._num_batches = len(self.devices)
        self._weights = []
        for device in self.devices:
            with tf.device(device):
                self._weights.append(tf.Variable(1.0, trainable=False))

    def expect_batches(self, count: int) -> None:
        if count != self._num_batches:
            self._num_batches = count
            for device, weight in enumerate(self._weights):
                weight.assign(float(device < count))

    def average_is_due(self, steps_done: int) -> bool:
        steps, seconds = self._options.average_steps, self._options.average_seconds
        return bool(steps and steps_done % steps == 0) or 0 < seconds <= time.monotonic() - self._averaged_at

    def average(self, copies: _Copies) -> None:
        self._average([[each[name] for name in sorted(each) if each[name].trainable] for each in copies], tf.float32)
        self._averaged_at = time.monotonic()

    def align(self, params: _Copies, state: _Copies) -> None:
        drifts = self._options.averages_parameters
        for copies in (params, state) if drifts else (params,):
            variables = [[each[name] for name in sorted(each) if _can_differ(each[name], drifts)] for each in copies]
            # In double precision, the mean of equal values is exactly that value.
            self._average(variables, tf.float64)

    def _average(self, copies: list[list[tf.Variable]], dtype: tf.DType) -> None:
        if not copies[0]:
            return

        def on_device(device: int) -> None:
            variables = copies[device]
            for variable, total in zip(variables, _total([tf.cast(each, dtype) for each in variables]), strict=True):
                variable.assign(tf.cast(total / self._tf_strategy.num_replicas_in_sync, variable.dtype))

        if (key := (dtype, *(variable.ref() for variable in copies[0]))) not in self._averagers:
            function = tf.function(lambda: self.on_devices(on_device), autograph=False)
            self._averagers[key] = function.get_concrete_function()
        with waiting_for("the other replicas, to average with them"):
            self._averagers[key]()

    def begin_network(self, settings: Mapping[str, Any]) -> None:
        if fixed := [key for key in settings if "horovod" in key or key == "tf_distribute"]:
            raise UserError(f"{fixed[0]!r} cannot change during a run.", "Set it at the top level.", "'#config'")
        self._averagers.clear()

    def on_devices(self, function: Callable[[int], T]) -> list[T]:
        results: dict[int, T] = {}
        context = contextvars.copy_context()  # Each replica is traced in a thread of its own.

        def on_device(device: int) -> None:
            results[device] = context.copy().run(function, device)

        numbers = self._tf_strategy.experimental_distribute_values_from_function(
            lambda replica: replica.replica_id_in_sync_group % len(self.devices)
        )
        self._tf_strategy.run(tf.autograph.experimental.do_not_convert(on_device), [numbers])
        return [results[device] for device in sorted(results)]

    def sum_over_replicas(self, device: int, x: tf.Tensor) -> tf.Tensor:
        weight = tf.cast(self._weights[device].read_value(), x.dtype)

        @tf.custom_gradient
        def total(x: tf.Tensor) -> Any:
            return _total(weight * x), lambda gradient: _total(weight * gradient)

        return total(x)

    def objective(self, run: RunContext) -> tf.Tensor:
        """Normalised losses are divided by the count of all replicas, and penalties are shared out."""
        if self._options.averages_parameters:
            return run.objective()
        weight, share = self._weight(run), copy.copy(run)
        if self._options.own_normalization:
            return run.objective() / _total(weight)
        normalized = sorted(name for name, loss in run.losses.items() if loss.normalized)
        num_batches, *counts = _total(
            [weight, *(weight * tf.stop_gradient(run.losses[name].count) for name in normalized)]
        )
        divisor = self._tf_strategy.num_replicas_in_sync if self._options.mean_gradients else 1
        share.penalties = [penalty / num_batches for penalty in run.penalties]
        share.losses = {
            name: dataclasses.replace(loss, scale=loss.scale / divisor) for name, loss in run.losses.items()
        }
        for name, count in zip(normalized, counts, strict=True):
            share.losses[name] = dataclasses.replace(run.losses[name], count=count)
        return share.objective()

    def combine(self, run: RunContext, gradients: dict[str, Gradient]) -> dict[str, Gradient]:
        weight, variables = self._weight(run), [variable for variable, _ in run.updates]
        sums = weight, [weight * value for _, value in run.updates]
        if not self._options.averages_parameters:
            gradients, sums = _total(({name: _weighted(each, weight) for name, each in gradients.items()}, sums))
        count, values = sums
        run.updates[:] = [
            (old, tf.where(count > 0, new / count, old)) for old, new in zip(variables, values, strict=True)
        ]
        return gradients

    def may_update(self, run: RunContext) -> tf.Tensor | None:
        return self._weight(run) > 0 if self._options.averages_parameters else None

    def _weight(self, run: RunContext) -> tf.Tensor:
        return self._weights[self.device(run)].read_value()


class Workers(Devices):
    """The replicas of several processes."""

    def __init__(self, tf_strategy: tf.distribute.Strategy, options: Options, rank: int, num_workers: int) -> None:
        super().__init__(tf_strategy, options)
        self.rank, self.num_workers = rank, num_workers
        self._broadcast_keys = itertools.count(1)

    def take_from_chief(self, params: Mapping[str, tf.Variable]) -> None:
        names = sorted(params)
        layout = zlib.crc32(repr([(name, str(params[name].shape), params[name].dtype.name) for name in names]).encode())
        self.require_same(layout, "the checksum of the parameters' names and shapes", _SAME_CONFIG)
        checksums = self.exchange([zlib.crc32(params[name].numpy().tobytes()) for name in names])
        for name, *of_workers in zip(names, *checksums, strict=True):
            if len(set(of_workers)) > 1:
                params[name].assign(self._broadcast(np.asarray(params[name].numpy())))

    def align(self, params: _Copies, state: _Copies) -> None:
        super().align(params, state)
        # Only the chief's parameters are saved. If the others' differ, their gradients were those of another model.
        own = {name: _sample(variable) for name, variable in params[0].items() if variable.trainable}
        first, *others = self.exchange(own)
        for rank, other in enumerate(others, start=1):
            for name, values in first.items():
                tolerance = _DRIFT_TOLERANCE * max(map(abs, np.nan_to_num(values, posinf=0, neginf=0)), default=0)
                if not np.allclose(other[name], values, rtol=0, atol=tolerance, equal_nan=True):
                    raise UserError(f"the parameter {name!r} differs between worker 0 and worker {rank}.", _SAME_CONFIG)

    def exchange(self, value: Any) -> list[Any]:
        message = np.frombuffer(json.dumps(value).encode(), np.uint8)
        rows = self._gather(message, _SHORT_MESSAGE)
        if (longest := int(rows[:, 0].max())) > _SHORT_MESSAGE:
            rows = self._gather(message, 1 << longest.bit_length())
        return [json.loads(row[1:].tobytes()[: row[0]]) for row in rows]

    def _gather(self, message: np.ndarray, size: int) -> np.ndarray:
        """A row for each worker: the length of its message, and then the first `size` bytes."""
        row = np.zeros([1, 1 + size // 4], np.int32)
        row[0, 0] = len(message)
        row[0, 1:].view(np.uint8)[: len(message)] = message[:size]
        # TensorFlow keeps a record for each instance key, so a new one for each call would leak.
        keys = {"group_key": _EXCHANGE_GROUP, "instance_key": size.bit_length(), "ordering_token": []}
        with waiting_for("the other workers"), tf.device("CPU:0"):
            return tf.raw_ops.CollectiveGatherV2(input=row, group_size=self.num_workers, **keys).numpy()

    def _broadcast(self, array: np.ndarray) -> np.ndarray:
        """The chief's `array`. It travels as bytes, because TensorFlow's op takes only a few types."""
        words = np.frombuffer(array.tobytes() + bytes(-array.nbytes % 4), np.int32)
        keys = {"group_size": self.num_workers, "group_key": _BROADCAST_GROUP}
        keys["instance_key"] = next(self._broadcast_keys)
        with waiting_for("the chief's parameters"), tf.device("CPU:0"):
            if self.is_chief:
                received = tf.raw_ops.CollectiveBcastSendV2(input=words, **keys)
            else:
                received = tf.raw_ops.CollectiveBcastRecvV2(shape=words.shape, T=tf.int32, **keys)
        return np.frombuffer(received.numpy(), array.dtype, array.size).reshape(array.shape)


def _sample(variable: tf.Variable) -> list[float]:
    """A few of its values, from all over it."""
    values = variable.numpy().ravel()
    return values[:: max(values.size // _SAMPLE_SIZE, 1)].astype(float).tolist()


def _total(values: T) -> T:
    """The sum of a nest of tensors over all replicas."""
    # The sum goes to the device that each tensor names, and the value of a variable names none.
    placed = tree.map_structure(tf.identity, values)
    return tf.distribute.get_replica_context().all_reduce("SUM", placed)


def _can_differ(variable: tf.Variable, drifts: bool) -> bool:
    """A random seed is the same everywhere, and too long for a double."""
    return (drifts or not variable.trainable) and (variable.dtype.is_floating or not variable.shape.rank)


def _weighted(gradient: Gradient, weight: tf.Tensor) -> Gradient:
    if not isinstance(gradient, tf.IndexedSlices):
        return weight * gradient
    # Some optimizers change each row that is named, even if its gradient is 0.
    count = tf.size(gradient.indices) * tf.cast(weight, tf.int32)
    return tf.IndexedSlices(gradient.values[:count], gradient.indices[:count], gradient.dense_shape)
