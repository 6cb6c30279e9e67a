"""One sequence with all its data."""

from __future__ import annotations

from collections.abc import KeysView, Mapping

import numpy as np
from numpy.typing import ArrayLike

__all__ = ["DatasetSeq", "dtype_name", "fits_dtype"]


class DatasetSeq:
    """One sequence with all its data. Its attribute `features` is a dict with the array of each data key.

    Args:
        seq_idx: Its position in the epoch.
        features: A dict of data key to array, with time as axis 0, or just the array of "data".
        targets: A dict of further keys, or just the array of "classes".
        seq_tag: Its name, by default "seq-" and its position.
        complete_frac: The share of the epoch that is done after it, for a stream that can tell.

    Example:
        >>> from returnn_tf.datasets import DatasetSeq
        >>> seq = DatasetSeq(0, np.zeros((5, 40)), targets=[7, 3])
        >>> seq.seq_tag, seq.num_frames
        ('seq-0', {'data': 5, 'classes': 2})
    """

    def __init__(
        self,
        seq_idx: int,
        features: Mapping[str, ArrayLike] | ArrayLike,
        targets: Mapping[str, ArrayLike] | ArrayLike | None = None,
        *,
        seq_tag: str | None = None,
        complete_frac: float | None = None,
    ) -> None:
        self.seq_idx = int(seq_idx)
        self.seq_tag = seq_tag or f"seq-{seq_idx}"
        self.complete_frac = complete_frac
        self.features = _by_key(features, "data")
        if targets is not None:
            self.features |= _by_key(targets, "classes")

    def __repr__(self) -> str:
        return f"<DatasetSeq {self.seq_idx} {self.seq_tag!r}>"

    @property
    def num_frames(self) -> dict[str, int]:
        """For each key the size of axis 0; a scalar counts as 1."""
        return {key: len(array) if array.ndim else 1 for key, array in self.features.items()}

    def get_data(self, key: str) -> np.ndarray:
        """The array of `key`."""
        return self.features[key]

    def get_data_keys(self) -> KeysView[str]:
        """The names of its arrays."""
        return self.features.keys()


def dtype_name(dtype: np.dtype) -> str:
    """As `extern_data` spells it."""
    return "string" if dtype.kind in "SUO" else dtype.name


def fits_dtype(array: np.ndarray, dtype: np.dtype) -> bool:
    """Whether numbers can be stored as `dtype` without a change beyond the rounding of floats."""
    if array.dtype.hasobject or dtype.hasobject:
        return False
    with np.errstate(invalid="ignore"):
        return dtype.kind == "f" or np.array_equal(array.astype(dtype), array)


def _by_key(data: Mapping[str, ArrayLike] | ArrayLike, default_key: str) -> dict[str, np.ndarray]:
    items = data.items() if isinstance(data, Mapping) else [(default_key, data)]
    return {key: np.asarray(value) for key, value in items}
