"""Mean and spread of more values than fit into memory."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

__all__ = ["Moments"]


class Moments:
    """Statistics over axis 0 of all the arrays added, merged by the formula of Chan, Golub and LeVeque (1979)."""

    def __init__(self) -> None:
        self.count = 0
        self.mean = self._squared_deviations = np.zeros(())
        self.least, self.most = np.array(np.inf), np.array(-np.inf)

    def add(self, rows: ArrayLike) -> None:
        values = np.array(rows, np.float64, ndmin=1)
        if not len(values):
            return
        mean, share = values.mean(axis=0), len(values) / (self.count + len(values))
        between = (mean - self.mean) ** 2 * self.count * share
        self._squared_deviations = self._squared_deviations + ((values - mean) ** 2).sum(axis=0) + between
        self.mean = self.mean + (mean - self.mean) * share
        self.count += len(values)
        self.least, self.most = np.minimum(self.least, values.min(axis=0)), np.maximum(self.most, values.max(axis=0))

    @property
    def std_dev(self) -> np.ndarray:
        return np.sqrt(self._squared_deviations / max(self.count, 1))

    def __str__(self) -> str:
        mean, std_dev = (np.array2string(np.asarray(values), precision=4) for values in (self.mean, self.std_dev))
        return f"mean {mean}, standard deviation {std_dev}, from {self.least.min():g} to {self.most.max():g}"
