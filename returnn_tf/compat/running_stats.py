"""`Stats`, in which config code collects the mean and the spread of features."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, TextIO

import numpy as np
from numpy.typing import ArrayLike

from returnn_tf.base.moments import Moments
from returnn_tf.base.outputs import atomic_path, write_text


class Stats:
    """Statistics over the frames of all sequences that were collected, for each feature."""

    def __init__(self, *, format_str: Callable[[Any], str] | None = None) -> None:
        self.format_str = format_str or str
        self.num_seqs = 0
        self._moments = Moments()

    def collect(self, data: ArrayLike) -> None:
        """Add a sequence, with time as axis 0."""
        self._moments.add(data)
        self.num_seqs += bool(np.size(data))

    def get_mean(self) -> np.ndarray:
        return self._moments.mean

    def get_std_dev(self) -> np.ndarray:
        return self._moments.std_dev

    mean = property(get_mean)
    min = property(lambda self: self._moments.least)
    max = property(lambda self: self._moments.most)
    total_data_len = property(lambda self: self._moments.count)

    def _measures(self) -> dict[str, np.ndarray]:
        measures = {"mean": self.get_mean(), "std_dev": self.get_std_dev(), "min": self.min, "max": self.max}
        return measures if self.num_seqs else {}

    def __str__(self) -> str:
        measures = "".join(f", {name} {self.format_str(value)}" for name, value in self._measures().items())
        return f"{self.num_seqs} sequences of {self.total_data_len} frames{measures}"

    def dump(
        self, output_file_prefix: str | None = None, stream: TextIO | None = None, stream_prefix: str = ""
    ) -> None:
        """Print them, and with a prefix write the files PREFIX.mean.txt, .std_dev.txt, .min.txt and .max.txt."""
        print(f"{stream_prefix}{self}", file=stream or sys.stdout)
        if output_file_prefix:
            for name, values in self._measures().items():
                with atomic_path(f"{output_file_prefix}.{name}.txt") as path:
                    np.savetxt(path, np.atleast_1d(values))
            counts = {"num_seqs": self.num_seqs, "total_data_len": self.total_data_len}
            write_text(f"{output_file_prefix}.info.txt", f"{counts}\n")
