"""`returnn.util.math`."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from returnn_tf.base import UserError

__all__ = ["PiecewiseLinear", "StepFunction", "ceil_div", "next_power_of_two"]


def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


def next_power_of_two(n: int) -> int:
    """The smallest that is at least `n`."""
    return 1 << int(n - 1).bit_length()


@dataclasses.dataclass(eq=False)
class _Schedule:
    """A function through the points in `values`. It takes its argument by position, or as the keyword `kw_name`."""

    values: Mapping[float, Any]
    _: dataclasses.KW_ONLY
    kw_name: str | None = None
    ignore_other_kwargs: bool = False

    def __call__(self, *positional: float, **named: Any) -> Any:
        given = [*positional, *([named.pop(self.kw_name)] if self.kw_name in named else [])]
        if len(given) != 1 or given[0] is None:
            raise UserError(f"{self} takes one number{f', as {self.kw_name!r}' if self.kw_name else ''}, not {given}.")
        if named and not self.ignore_other_kwargs:
            raise UserError(f"{self} got the keywords {sorted(named)}.", "Give it ignore_other_kwargs=True.")
        return self._at(given[0], sorted(self.values))

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        """Serialized configs call this, with the options that are not at their defaults."""
        vars(self).update(state)

    def _at(self, x: float, points: list[float]) -> Any:
        raise NotImplementedError


class PiecewiseLinear(_Schedule):
    """Straight between the points, and constant before the first and after the last."""

    def _at(self, x: float, points: list[float]) -> Any:
        return np.interp(x, points, [self.values[point] for point in points])


class StepFunction(_Schedule):
    """The value at the nearest point. Of two that are equally near, the lower counts."""

    def _at(self, x: float, points: list[float]) -> Any:
        return self.values[min(points, key=lambda point: abs(point - x))]
