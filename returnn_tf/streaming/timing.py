"""How many frames each layer of a stream has, and which frames of its input it needs for them.

All counts run from the start of the stream. They are integers, arrays of them, or int64 tensors in a graph.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable
from fractions import Fraction
from typing import Any

import numpy as np
import tensorflow as tf

__all__ = ["Clock", "Clocks", "Length", "Window"]

Count = Any


def _max(a: Count, b: Count) -> Count:
    return max(a, b) if isinstance(a, int) else np.maximum(a, b) if isinstance(a, np.ndarray) else tf.maximum(a, b)


def _min(a: Count, b: Count) -> Count:
    return min(a, b) if isinstance(a, int) else tf.minimum(a, b)


def _scaled(count: Count, factor: int, add: int, divisor: int) -> Count:
    """max(count * factor + add, 0) // divisor, without the ops that would change nothing."""
    count = count * factor if factor != 1 else count
    count = count + add if add else count
    count = _max(count, 0) if add < 0 else count
    return count // divisor if divisor != 1 else count


@dataclasses.dataclass(frozen=True)
class Length:
    """The length of a time dim as a function of that of the stream. Each step is a factor, a summand and a divisor."""

    steps: tuple[tuple[int, int, int], ...] = ()

    def then(self, factor: int = 1, add: int = 0, divisor: int = 1) -> Length:
        steps = self.steps
        if factor == 1 and steps and steps[-1][::2] == (1, 1) and steps[-1][1] > 0:  # Padding, which may be undone.
            steps, add = steps[:-1], add + steps[-1][1]
        return Length(steps if (factor, add, divisor) == (1, 0, 1) else (*steps, (factor, add, divisor)))

    def of(self, total: Count) -> Count:
        for step in self.steps:
            total = _scaled(total, *step)
        return total

    @property
    def rate(self) -> Fraction:
        """The frames for each one of the stream."""
        return math.prod((Fraction(factor, divisor) for factor, _, divisor in self.steps), start=Fraction(1))

    @property
    def period(self) -> int:
        """From the `onset` on, so many more frames of the stream always add the same number."""
        return math.prod(divisor for _, _, divisor in self.steps)

    @property
    def onset(self) -> int:
        """From this length of the stream on, no step is cut off at 0."""
        return sum(
            (abs(add) + divisor) * Length(self.steps[:index]).period
            for index, (_, add, divisor) in enumerate(self.steps)
        )


@dataclasses.dataclass(frozen=True)
class Window:
    """Output frame t reads the input from `t * stride - before` to just before `t * stride + reach`.

    Attributes:
        before: None stands for the whole past.
        chunk: The output comes in chunks of this size, whose frames all read what any of them does.
        min_width: The fewest frames that the layer can be run on.
    """

    before: int | None = 0
    reach: int = 1
    stride: int = 1
    chunk: int = 1
    min_width: int = 1

    def ready(self, given: Count) -> Count:
        """The output frames that no later input changes."""
        return _scaled(_scaled(given, 1, self.stride - self.reach, self.stride * self.chunk), self.chunk, 0, 1)

    def first(self, done: Count, given: Count) -> Count:
        """The output frame at which to restart, so that those after `done` come out right. Some input is kept."""
        if self.before is None:
            return done * 0
        start = _min(_scaled(done, 1, min(-self.before // self.stride, 0), 1), _scaled(given, 1, -1, self.stride))
        return _scaled(_scaled(start, 1, 0, self.chunk), self.chunk, 0, 1)

    def needed(self, count: Count) -> Count:
        """The input frames that so many output frames read."""
        return _scaled(count, self.stride, self.reach - self.stride, 1)


@dataclasses.dataclass(frozen=True, eq=False)
class Clock:
    """Counts the frames that some layers have so far: the output of a `window`, or else the least of the `sources`.

    Attributes:
        length: What the count comes to when the stream ends.
        ahead: Clocks that never count less.
        multiple: Until the stream ends, the count is a multiple of this.
    """

    length: Length
    sources: tuple[Clock, ...] = ()
    window: Window | None = None
    ahead: frozenset[Clock] = frozenset()
    multiple: int = 1


class Clocks:
    """The clocks of a model. Layers that are known to keep step share one, and so need no buffer between them."""

    def __init__(self) -> None:
        self.stream = Clock(Length())
        self._made: dict[object, Clock] = {(): self.stream}

    @property
    def all(self) -> list[Clock]:
        """Each after its sources."""
        return list(self._made.values())

    def after(self, source: Clock, window: Window, length: Length, keeps_length: bool) -> Clock:
        """That of a window's output, which has the `length`."""
        if keeps_length and window.reach == 1 and source.multiple % window.chunk == 0:
            return source
        window = dataclasses.replace(window, before=0, min_width=1)
        ahead = source.ahead | {source} if keeps_length else frozenset()
        return self._made.setdefault((source, window, length), Clock(length, (source,), window, ahead, window.chunk))

    def slowest(self, clocks: Iterable[Clock]) -> Clock:
        """That of the frames which all of `clocks` have."""
        given = list(dict.fromkeys(clocks))
        last = tuple(clock for clock in given if not any(clock in other.ahead for other in given))
        if len(last) == 1:
            return last[0]
        ahead = frozenset(last).union(*(clock.ahead for clock in last))
        multiple = math.gcd(*(clock.multiple for clock in last))
        return self._made.setdefault(frozenset(last), Clock(last[0].length, last, None, ahead, multiple))

    def counts(self, total: Count, is_last: tf.Tensor | None = None) -> dict[Clock, Count]:
        """What each counts once the stream has had `total` frames or samples, and perhaps has ended."""
        counts = {self.stream: total}
        for clock in self.all[1:]:
            count, *others = (counts[source] for source in clock.sources)
            for other in others:
                count = _min(count, other)
            if clock.window:
                length = clock.length.of(total)
                count = _min(clock.window.ready(count), length)
                count = count if is_last is None else tf.where(is_last, length, count)
            counts[clock] = count
        return counts
