"""Turn the pieces of a batch into padded arrays, and check on the way that they fit `extern_data`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn

import numpy as np

from returnn_tf.base.errors import UserError
from returnn_tf.datasets.batching.pieces import Pieces
from returnn_tf.datasets.core.ragged import offsets
from returnn_tf.datasets.core.reader import EpochReader
from returnn_tf.datasets.core.sequence import dtype_name

__all__ = ["Collator"]


@dataclass(frozen=True)
class Collator:
    """Makes the batches of one data key. `shape` is that of one sequence, with None for each dynamic axis."""

    reader: EpochReader
    key: str
    shape: tuple[int | None, ...]
    dtype: str
    num_classes: int | None = None

    @property
    def is_timed(self) -> bool:
        """Whether axis 0 is dynamic, so that a sequence can be cut."""
        return self.shape[:1] == (None,)

    def rows(self, batch: Pieces) -> tuple[np.ndarray, list[np.ndarray]]:
        """The zero-padded array with a row for each piece, and the int32 lengths of each dynamic axis."""
        if None in self.shape[1:]:
            return self._irregular_rows(batch)
        if not self.is_timed:
            return self._fixed_rows(batch), []
        frames, counts = self._read(batch, self.shape[1:]), batch.counts[self.key]
        padded = self._zeros(len(batch), counts.max(), *frames.shape[1:])
        padded[np.arange(padded.shape[1]) < counts[:, None]] = frames
        return padded, [counts.astype(np.int32)]

    def joined(self, batch: Pieces) -> tuple[np.ndarray, list[np.ndarray]]:
        """The same, with all pieces in one row."""
        frames = self._read(batch, self.shape[1:])
        return frames[None], [np.array([len(frames)], np.int32)]

    def _fixed_rows(self, batch: Pieces) -> np.ndarray:
        """Files store a value of fixed shape either as it is or as a sequence of one frame."""
        counts = batch.counts[self.key]
        expected = self.shape[0] if self.shape and counts[0] != 1 else 1
        if (differs := counts != expected).any():
            self._refuse_shape(batch[differs])
        frames = self._read(batch, self.shape[1:], *([self.shape] if expected == 1 else []))
        if frames.size != len(batch) * np.prod(np.array(self.shape, np.int64)):
            self._refuse_shape(batch)
        return frames.reshape(len(batch), *np.array(self.shape, np.int64))

    def _irregular_rows(self, batch: Pieces) -> tuple[np.ndarray, list[np.ndarray]]:
        arrays = [self._read(batch[row : row + 1], self.shape[1:]) for row in range(len(batch))]
        shapes = np.array([array.shape for array in arrays], np.int32)
        if not self.is_timed and (differs := shapes[:, 0] != self.shape[0]).any():
            self._refuse_shape(batch[differs])
        padded = self._zeros(len(batch), *shapes.max(axis=0))
        for row, array in zip(padded, arrays, strict=True):
            row[tuple(map(slice, array.shape))] = array
        return padded, [shapes[:, axis] for axis, size in enumerate(self.shape) if size is None]

    def _zeros(self, *shape: int) -> np.ndarray:
        return np.full(shape, b"", object) if self.dtype == "string" else np.zeros(shape, self.dtype)

    def _read_unchecked(self, batch: Pieces) -> np.ndarray:
        return self.reader.frames(self.key, batch.seqs, batch.starts[self.key], batch.counts[self.key])

    def _read(self, batch: Pieces, *frame_shapes: Sequence[int | None]) -> np.ndarray:
        """The frames of all pieces in the declared dtype. They must have one of the `frame_shapes`."""
        frames = self._read_unchecked(batch)
        if not len(frames):
            return self._zeros(0, *(size or 0 for size in frame_shapes[0]))
        if self.shape == (None,) and self.num_classes is None and frames.shape[1:] == (1,):
            frames = frames[:, 0]  # The audio features "raw" have an axis of size 1.
        if not any(_matches(frames.shape[1:], shape) for shape in frame_shapes):
            self._refuse_shape(batch[batch.counts[self.key] > 0])
        frames = self._converted(frames, batch)
        if self.num_classes is not None and frames.size and not 0 <= frames.min() <= frames.max() < self.num_classes:
            is_outside = (frames < 0) | (frames >= self.num_classes)
            message = f"the label {frames[is_outside][0]} is outside the range 0 to {self.num_classes - 1}."
            hint = f"Set 'dim' in extern_data to at least {int(frames.max()) + 1}, or correct the data."
            self._refuse(batch, is_outside, message, hint if frames.min() >= 0 else "Labels cannot be negative.")
        return frames

    def _converted(self, frames: np.ndarray, batch: Pieces) -> np.ndarray:
        found = dtype_name(frames.dtype)
        hint = f"Set 'dtype' in extern_data to {found!r}, or correct the data."
        if (found == "string") != (self.dtype == "string"):
            message = f"it holds {found} values, but extern_data expects {self.dtype}."
            self._refuse(batch, np.ones(len(frames), bool), message, hint)
        if found == "string":
            return frames.astype(object)
        with np.errstate(invalid="ignore"):
            converted = frames.astype(self.dtype, copy=False)
        # Rounding between floats is wanted. Any other change would be a silent loss.
        is_exact_type = converted.dtype.kind in "iub"
        if is_exact_type and converted is not frames and (changed := converted != frames).any():
            message = f"the {found} value {frames[changed][0]!s} does not fit the dtype {self.dtype} in extern_data."
            self._refuse(batch, changed, message, hint)
        return converted

    def _refuse_shape(self, batch: Pieces) -> NoReturn:
        """Report the first piece."""
        frames = self._read_unchecked(batch[:1])
        if frames.ndim == 1 and frames.dtype.kind in "iu" and self.num_classes is None:
            hint = "These look like labels: set 'sparse': True and 'dim' to their number in extern_data."
        elif frames.ndim == 2 and self.is_timed and self.num_classes is not None:
            hint = f"These look like features: set 'sparse': False and 'dim': {frames.shape[1]} in extern_data."
        elif frames.ndim == 2 == len(self.shape) and self.is_timed:
            hint = f"Set 'dim' in extern_data to {frames.shape[1]}."
        else:
            hint = f"Set 'shape' in extern_data to {(None, *frames.shape[1:])}."
        message = f"it has the shape {frames.shape}, but extern_data expects {self.shape}."
        raise UserError(message, hint, self._where(batch.seqs[0]))

    def _refuse(self, batch: Pieces, is_bad: np.ndarray, message: str, hint: str) -> NoReturn:
        """Report the piece with the first bad frame."""
        piece = np.searchsorted(offsets(batch.counts[self.key]), np.nonzero(is_bad)[0][0], side="right") - 1
        raise UserError(message, hint, self._where(batch.seqs[piece]))

    def _where(self, seq: int) -> str:
        return f"{self.reader.locate(int(seq))}, key {self.key!r}"


def _matches(shape: Sequence[int], pattern: Sequence[int | None]) -> bool:
    return len(shape) == len(pattern) and all(want in (None, size) for size, want in zip(shape, pattern, strict=True))
