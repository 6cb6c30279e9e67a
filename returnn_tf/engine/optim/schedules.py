"""Functions of the config that the back ends "torch" and "tensorflow" call with plain numbers at each step."""

from __future__ import annotations

import dataclasses
import inspect
import math
import numbers
from collections.abc import Callable
from typing import Any

from returnn_tf.base import Config, Settings, UserError
from returnn_tf.base.blame import user_code

__all__ = ["Accumulation", "Moment", "RateSchedule"]


@dataclasses.dataclass(frozen=True)
class Moment:
    """The step that is about to run, from 0, and the share of its epoch that is done `before` and `after` it.

    The shares are None if the dataset cannot tell.
    """

    step: int
    epoch: int
    before: float | None = 0.0
    after: float | None = None

    def arguments(self, share: float | None) -> dict[str, Any]:
        continuous = None if share is None else self.epoch - 1 + share
        return {"global_train_step": self.step, "epoch": self.epoch, "epoch_continuous": continuous}


class RateSchedule:
    """`dynamic_learning_rate`. It is false if the rate stays, or follows a function in the graph."""

    _WHERE = "config key 'dynamic_learning_rate'"

    def __init__(self, config: Config) -> None:
        backend = config.settings.backend
        self._function = None if config.settings.has_net_dict_rules else config.settings.dynamic_learning_rate
        self._counts_own_batch = backend == "tensorflow"
        if self._function is not None and not callable(self._function):
            raise UserError(
                f"backend = {backend!r} needs a function here, got {self._function!r:.60}.", None, self._WHERE
            )
        if self._function and "network" in inspect.signature(self._function).parameters:
            hint = "It gets the numbers global_train_step, epoch, epoch_continuous and learning_rate."
            raise UserError(f"with backend = {backend!r}, the function gets no 'network'.", hint, self._WHERE)

    def __bool__(self) -> bool:
        return self._function is not None

    def __call__(self, moment: Moment, epoch_rate: float) -> float:
        if self._function is None:
            return epoch_rate
        arguments = moment.arguments(moment.after if self._counts_own_batch else moment.before)
        with user_code(self._WHERE):
            rate = self._function(**arguments, learning_rate=epoch_rate)
        if not (hasattr(rate, "__float__") and math.isfinite(rate)):
            raise UserError(f"it gave {rate!r:.60} for step {moment.step}, and no finite number.", where=self._WHERE)
        return float(rate)


class Accumulation:
    """`accum_grad_multiple_step` of the back end "torch": a number, or a function of the step."""

    _WHERE = "config key 'accum_grad_multiple_step'"

    def __init__(self, config: Config) -> None:
        given = config.settings.given(Settings.accum_grad_multiple_step)
        self._function: Callable[..., Any] | None = given if callable(given) else None
        self._count = 0 if self._function else config.settings.accum_grad_multiple_step

    def __bool__(self) -> bool:
        """Whether any update may take more than one batch."""
        return bool(self._function) or self._count > 1

    def __call__(self, moment: Moment) -> float:
        """How many batches an update needs by now."""
        if not self._function:
            return self._count
        with user_code(self._WHERE):
            count = self._function(**moment.arguments(moment.after))
        if not isinstance(count, numbers.Real) or math.isnan(count):
            raise UserError(f"it gave {count!r:.60} for step {moment.step}, and no number.", where=self._WHERE)
        return float(count)
