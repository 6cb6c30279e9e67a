"""The devices that share a task. This is the strategy for one device; distributed/ has those for more."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import tensorflow as tf

from returnn_tf.base import UserError
from returnn_tf.engine.optim.optimizers import Gradient
from returnn_tf.tensor import RunContext

__all__ = ["ONE_DEVICE", "Strategy"]

T = TypeVar("T")


class Strategy:
    """A worker is a process. Each of its `devices` runs a replica, which has its own copy of all variables.

    All workers must call these methods in the same order.
    """

    rank = 0
    num_workers = 1
    devices: Sequence[str | None] = (None,)
    data_split = "batches"
    rate_factor = 1

    @property
    def is_chief(self) -> bool:
        """Only this worker writes checkpoints and scores."""
        return self.rank == 0

    def replica(self, device: int) -> int:
        """The number of this worker's `device` among those of all workers."""
        return self.rank * len(self.devices) + device

    def device(self, run: RunContext) -> int:
        return run.replica % len(self.devices)

    # Between steps

    def exchange(self, value: Any) -> list[Any]:
        """Each worker's `value`, by rank. It travels as JSON."""
        return [value]

    def all_reduce_max(self, *wishes: Any) -> list[Any]:
        """For each wish the greatest of all workers' values: true if any is true."""
        return [max(values) for values in zip(*self.exchange(wishes), strict=True)]

    def require_same(self, value: Any, what: str, hint: str) -> None:
        first, *others = self.exchange(value)
        for rank, other in enumerate(others, start=1):
            if other != first:
                raise UserError(f"{what} is {first!r:.100} for worker 0, but {other!r:.100} for worker {rank}.", hint)

    def take_from_chief(self, params: Mapping[str, tf.Variable]) -> None:
        """Give these new parameters the chief's values. Config code may have drawn others in each worker."""

    def expect_batches(self, count: int) -> None:
        """In the next steps only the first `count` devices have a batch of their own. The others must not count."""

    def average_is_due(self, steps_done: int) -> bool:
        return False

    def average(self, copies: Sequence[Mapping[str, tf.Variable]]) -> None:
        """Set the parameters, of which each device has one of the `copies`, to their mean over all replicas."""

    def align(self, params: Sequence[Mapping[str, tf.Variable]], state: Sequence[Mapping[str, tf.Variable]]) -> None:
        """Make all replicas the same, the optimizers' `state` included, so that any one can stand for all."""

    def begin_network(self, settings: Mapping[str, Any]) -> None:
        """Training goes on with another network, which overrides these `settings` of the config."""

    # While a step is traced

    def on_devices(self, function: Callable[[int], T]) -> list[T]:
        """Call `function` for each device, with its position in `devices`."""
        return [function(0)]

    def sum_over_replicas(self, device: int, x: tf.Tensor) -> tf.Tensor:
        """The sum of `x` over the replicas that have a batch. Gradients flow back to all of them."""
        return x

    def objective(self, run: RunContext) -> tf.Tensor:
        """This replica's share of the objective of all replicas."""
        return run.objective()

    def combine(self, run: RunContext, gradients: dict[str, Gradient]) -> dict[str, Gradient]:
        """The gradients to apply. This also brings `run.updates` into line with those of the other replicas."""
        return gradients

    def may_update(self, run: RunContext) -> tf.Tensor | None:
        """Whether this replica updates its parameters in this step. None means in every step."""
        return None


ONE_DEVICE = Strategy()
