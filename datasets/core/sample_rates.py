"""Which sample rate a corpus of audio is converted to: that of the model, or else that of most clips."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from returnn_tf.base.errors import UserError

__all__ = ["RateChoice", "Rates", "count_by_rate"]

_CLIPS_TO_POLL = 51


@dataclass(frozen=True)
class Rates:
    """Sample rates in Hz, and for messages the `origin` that has them, such as "the checkpoint 'model.003'".

    There is one, unless the corpora of a training set state several, as for an input and a target of another bandwidth.
    """

    hertz: frozenset[int] = frozenset()
    origin: str = ""

    def __bool__(self) -> bool:
        return bool(self.hertz)

    def __str__(self) -> str:
        return f"{' and '.join(map(str, sorted(self.hertz)))} Hz"


def count_by_rate(total: int, rate_of: Callable[[int], int]) -> dict[int, float]:
    """About how many of a corpus's `total` clips have each sample rate, judging by some that are drawn once for all."""
    polled = np.random.RandomState(0).permutation(total)[:_CLIPS_TO_POLL].tolist()
    counts: Counter[int] = Counter()
    for index in sorted(polled):
        with suppress(UserError):  # A bad clip is reported when its turn comes.
            counts[rate_of(index)] += 1
    return {rate: count * total / len(polled) for rate, count in counts.items()}


class RateChoice:
    """Each dataset has one, and follows that of the dataset which wraps it. The outermost one decides for all.

    It takes the rates that a model has `imposed`, or else those that corpora have `stated` in their option
    `sample_rate`, or else the most common among their clips. `count_clips` tells how many a corpus has at each rate.
    A corpus whose options do not show whether it is audio gives `is_audio` too.
    """

    def __init__(
        self,
        stated: int | None = None,
        count_clips: Callable[[], Mapping[int, float]] | None = None,
        is_audio: Callable[[], bool] = lambda: True,
    ) -> None:
        self.stated = stated
        self.imposed: Callable[[], Rates] = Rates
        self._count_clips, self._is_audio = count_clips, is_audio
        self._outer: RateChoice | None = None
        self._parts: list[RateChoice] = []

    def follow(self, outer: RateChoice) -> None:
        self._outer = outer

    def include(self, part: RateChoice) -> None:
        """Give the corpora of `part` a say. Parts that are made later, in a worker or for an epoch, only follow."""
        self._parts.append(part)

    def corpora(self) -> list[RateChoice]:
        """The choices of all corpora of audio that have a say in this one."""
        if self._count_clips:
            return [self] if self._is_audio() else []
        return [corpus for part in self._parts for corpus in part.corpora()]

    def stated_rates(self, origin: str) -> Rates:
        return Rates(frozenset(corpus.stated for corpus in self.corpora() if corpus.stated), origin)

    def own_rates(self, origin: str) -> Rates:
        """What the dataset would take without a model. There are none if it has no audio."""
        return self.stated_rates(origin) or Rates(self._most_common, origin)

    @cached_property
    def _most_common(self) -> frozenset[int]:
        """Of equally common rates the lowest, because all clips can fill its band."""
        counts: Counter[int] = Counter()
        for corpus in self.corpora():
            counts.update(corpus._count_clips() if corpus._count_clips else {})
        return frozenset([max(sorted(counts), key=counts.__getitem__)] if counts else [])

    def rate(self) -> int | None:
        """The rate for this corpus. None if no clip that was looked at could be read."""
        outermost = self
        while outermost._outer:
            outermost = outermost._outer
        imposed = outermost.imposed()
        if self.stated:
            if imposed and self.stated not in imposed.hertz:
                message = f"its 'sample_rate' is {self.stated}, but {imposed.origin} has {imposed}."
                raise UserError(message, "Remove the option: clips are then resampled to the model's rate.")
            return self.stated
        rates = imposed or outermost.own_rates("the dataset") or self.own_rates("the dataset")
        if len(rates.hertz) > 1:
            raise UserError(
                f"{rates.origin} has audio at {rates}.", "Choose one as 'sample_rate' in the audio options."
            )
        return next(iter(rates.hertz), None)
