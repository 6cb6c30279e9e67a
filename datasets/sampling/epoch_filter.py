"""The option `epoch_wise_filter`: keep the shorter sequences in some epochs, as a curriculum."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np

from returnn_tf.base.errors import UserError, located
from returnn_tf.base.registry import check_options

__all__ = ["EpochWiseFilter", "shortest_with_mean"]

_log = logging.getLogger(__name__)

_Epochs = tuple[int | None, int | None]


class EpochWiseFilter:
    """`epochs_opts` maps (first epoch, last epoch) to options. None, or -1 as the last epoch, sets no bound."""

    def __init__(
        self,
        epochs_opts: Mapping[_Epochs, Mapping[str, Any]] | EpochWiseFilter | None,
        *,
        more_options: Collection[str] = (),
    ) -> None:
        self.epochs_opts: Any = (
            epochs_opts.epochs_opts if isinstance(epochs_opts, EpochWiseFilter) else epochs_opts or {}
        )
        with located("option 'epoch_wise_filter'"):
            if not isinstance(self.epochs_opts, Mapping):
                raise UserError(f"expected a dict, not {self.epochs_opts!r:.60}.")
            self._stages = sorted(((_span(key), opts) for key, opts in self.epochs_opts.items()), key=lambda s: s[0])
            for _, options in self._stages:
                if not isinstance(options, Mapping):
                    raise UserError(f"expected a dict such as {{'max_mean_len': 200}}, not {options!r:.60}.")
                check_options(options, {}, also=["max_mean_len", *more_options])

    def stages(self, epoch: int) -> Iterator[Mapping[str, Any]]:
        """The options that hold in this epoch. They act one after the other."""
        return (options for (first, last), options in self._stages if first <= epoch <= last)

    def apply(self, epoch: int, order: np.ndarray, get_lengths: Callable[[], np.ndarray]) -> np.ndarray:
        """What is left of `order`, which holds indices into the lengths."""
        for options in self.stages(epoch):
            if limit := options.get("max_mean_len"):
                order = order[np.isin(order, shortest_with_mean(order, get_lengths(), limit))]
        return order


def shortest_with_mean(order: np.ndarray, lengths: np.ndarray, limit: float, *, early: bool = False) -> np.ndarray:
    """The shortest entries of `order`, sorted, up to the first that brings their mean length to `limit`.

    With `early`, the bisection stops at the first count that it tries whose mean is within the limit. That is what
    LibriSpeechCorpus does without `use_new_filter`.
    """
    by_length = order[np.lexsort((order, lengths[order]))]
    means = np.cumsum(lengths[by_length]) / np.arange(1, len(order) + 1)
    low, high = 1, len(order) + 1
    while low < high:
        middle = (low + high) // 2
        if means[middle - 1] == limit or (early and means[middle - 1] < limit):
            low = high = middle
        elif means[middle - 1] < limit:
            low = middle + 1
        else:
            high = middle
    _log.info("max_mean_len %s keeps %d of %d sequences.", limit, min(low, len(order)), len(order))
    return by_length[:low]


def _span(key: object) -> tuple[int, float]:
    match key:
        case (int() | None as first, int() | None as last):
            span = 1 if first is None else first, math.inf if last is None or last == -1 else last
            if 1 <= span[0] <= span[1]:
                return span
    raise UserError(f"expected the first and the last epoch as a key, as in (1, 5), not {key!r:.40}.")
