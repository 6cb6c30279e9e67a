"""Index arithmetic for sequences that lie end to end in one array."""

from __future__ import annotations

import numpy as np

__all__ = ["joined", "offsets", "ranges"]


def joined(arrays: list[np.ndarray]) -> np.ndarray:
    """Like `np.concatenate`, but a single array is not copied."""
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


def offsets(counts: np.ndarray) -> np.ndarray:
    """Where each sequence starts, and last the total: [2, 3] -> [0, 2, 5]."""
    result = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, dtype=np.int64, out=result[1:])
    return result


def ranges(starts: np.ndarray | int, counts: np.ndarray) -> np.ndarray:
    """All the `range(start, start + count)` joined: [10, 0], [2, 3] -> [10, 11, 0, 1, 2]."""
    bounds = offsets(counts)
    return np.arange(bounds[-1]) + np.repeat(starts - bounds[:-1], counts)
