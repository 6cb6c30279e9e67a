"""Write HDF files that `HDFDataset` reads, ours and RETURNN's."""

from __future__ import annotations

import json
import math
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from types import TracebackType

import h5py
import numpy as np
from numpy.typing import ArrayLike

from returnn_tf.base.errors import UserError, located
from returnn_tf.base.files import PathLike
from returnn_tf.base.outputs import atomic_path
from returnn_tf.datasets.core.labels import require_same_labels
from returnn_tf.datasets.hdf.fail_safe_file import FailSafeFile
from returnn_tf.datasets.hdf.file import LABELS_WITH_NUL, NO_LABELS, TAGS, HDFFile, decode, reading

__all__ = ["HDFWriter"]

_BUFFER_BYTES = 8 * 2**20
_CHUNK_BYTES = 2**16
_STRING = h5py.string_dtype()


class HDFWriter:
    """A context manager that writes sequences to a file for `HDFDataset`.

    The file appears, or replaces an old one, only when the block ends without an error. The key "data" becomes the
    file's `inputs` and all others its targets. A key is stored in the type of its first sequence. No value changes:
    floats get a wider type if a later sequence needs it, and any other misfit is an error.

    Args:
        path: The file to write.
        dims: For sparse keys, the number of classes. By default that of their `labels`, or else the largest id plus 1.
        labels: For sparse keys, the name of each class.

    Example:
        >>> from returnn_tf.datasets import HDFDataset, HDFWriter
        >>> with HDFWriter("train.hdf", labels={"classes": ["no", "yes"]}) as writer:
        ...     writer.add("first", {"data": [[0.1, 0.2], [0.3, 0.4]], "classes": [1]})
        >>> HDFDataset("train.hdf").labels["classes"]
        ['no', 'yes']
    """

    def __init__(
        self,
        path: PathLike,
        *,
        dims: Mapping[str, int | None] | None = None,
        labels: Mapping[str, Sequence[str] | None] | None = None,
    ) -> None:
        self._path = path
        self._labels = {key: list(names) for key, names in (labels or {}).items() if names}
        self._dims = {key: len(names) for key, names in self._labels.items()}
        self._dims |= {key: dim for key, dim in (dims or {}).items() if dim}
        self._tags: list[str] = []
        self._sink: FailSafeFile | None = None
        self._columns: dict[str, _GrowingArray] = {}

    def __enter__(self) -> HDFWriter:
        with self._writing(), ExitStack() as stack:
            partial = stack.enter_context(atomic_path(self._path))
            for label in (label for names in self._labels.values() for label in names):
                _check_text(label.replace("\0", "") if isinstance(label, str) else label, "the label")
            self._sink = sink = stack.enter_context(closing(FailSafeFile(partial)))
            self._file = h5py.File(sink, "w")
            # HDF5 would close a forgotten file only after Python has ended, and then it cannot call the sink.
            stack.callback(weakref.finalize(self, self._file.close))
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        if error is not None:
            self._cleanup.__exit__(type(error), error, traceback)
            return
        with self._writing(), self._cleanup:
            self._finish()

    def add(self, tag: str, data: Mapping[str, ArrayLike]) -> None:
        """Append one sequence: for each key an array with time as axis 0, or a scalar or string."""
        with self._writing(), located(f"sequence {tag!r}"):
            _check_text(tag, "its tag")
            arrays = {key: _frames(value) for key, value in data.items()}
            if not self._tags:
                self._columns = {key: _GrowingArray(self._file, _path_of(key)) for key in arrays}
            if arrays.keys() != self._columns.keys():
                raise UserError(f"it has the keys {sorted(arrays)}, but earlier ones have {sorted(self._columns)}.")
            dtypes = {key: self._columns[key].dtype_for(array) for key, array in arrays.items()}
            for key, array in arrays.items():
                self._columns[key].append(array, dtypes[key])
        self._tags.append(tag)

    def add_file(self, path: PathLike) -> None:
        """Append all sequences of an HDF file, which may be the one that is to be replaced."""
        source = HDFFile(path)
        for key, column in source.columns.items():
            require_same_labels(key, column.labels, self._labels.get(key, ()), f"the {source.where} and the new data")
            if len(column.labels) == self._dims.get(key, column.dim):
                self._labels.setdefault(key, column.labels)
        ends = {key: np.cumsum([0, *column.lengths]) for key, column in source.columns.items()}
        with reading(source.where), h5py.File(path, "r") as file:
            arrays = {key: file[column.path] for key, column in source.columns.items()}
            for number, tag in enumerate(decode(file[TAGS][...])):
                self.add(tag, {key: x[ends[key][number] : ends[key][number + 1]] for key, x in arrays.items()})
        for key in self._columns.keys() & source.columns.keys():
            self._columns[key].largest_id = max(self._columns[key].largest_id, source.columns[key].dim - 1)

    def add_batch(
        self,
        tags: Sequence[str],
        padded: np.ndarray,
        lengths: Sequence[ArrayLike] = (),
        targets: Mapping[str, Sequence[ArrayLike]] | None = None,
    ) -> None:
        """Append a network's output [B, dynamic axes..., static axes...] as "data"; `lengths` has a [B] for each axis.

        Several dynamic axes are flattened into one, and their sizes go to the target "sizes". `targets` has an array
        for each row, which is written whole.
        """
        sizes = np.array(lengths, np.int32).reshape(len(lengths), len(tags)).T
        if len(lengths) > 1:
            self._dims["sizes"] = 1
        for number, (tag, row, row_sizes) in enumerate(zip(tags, padded, sizes, strict=True)):
            frames = np.asarray(row)[tuple(map(slice, row_sizes))]
            frames = np.reshape(frames, (math.prod(row_sizes.tolist()), *padded.shape[1 + len(lengths) :]))
            data = {"data": frames} | ({"sizes": row_sizes} if len(lengths) > 1 else {})
            self.add(tag, {**data, **{key: rows[number] for key, rows in (targets or {}).items()}})

    def _finish(self) -> None:
        file, targets = self._file, sorted(self._columns.keys() - {"data"})
        for column in self._columns.values():
            column.flush()
        lengths = [self._columns[key].lengths for key in ["data", *targets] if key in self._columns]
        if not targets:  # RETURNN's reader expects a column for targets even so.
            lengths.append([0] * len(self._tags))
        file["seqLengths"] = np.array(lengths, np.int32).T
        file.create_dataset(TAGS, data=np.array(self._tags, object), dtype=_STRING)
        self._write_labels("labels", self._labels.get("data", []))
        dim = self._dim("data") if "data" in self._columns else 1
        counts = {"numSeqs": len(self._tags), "numTimesteps": sum(lengths[0])}
        file.attrs.update(counts | {"inputPattSize": dim, "numLabels": dim, "numDims": 1})
        for key in targets:
            file.require_group("targets/size").attrs[key] = [self._dim(key), file[_path_of(key)].ndim]
            self._write_labels(f"targets/labels/{key}", self._labels.get(key, [NO_LABELS]))
        file.close()
        assert self._sink
        self._sink.raise_failure()

    def _write_labels(self, path: str, labels: Sequence[str]) -> None:
        """An HDF string ends at a NUL, so an attribute has such labels in full. Byte labels begin with one."""
        cut = {index: label for index, label in enumerate(labels) if isinstance(label, str) and "\0" in label}
        texts = [label.partition("\0")[0] if index in cut else label for index, label in enumerate(labels)]
        array = self._file.create_dataset(path, data=np.array(texts, object), dtype=_STRING)
        if cut:
            array.attrs[LABELS_WITH_NUL] = json.dumps(cut)

    def _dim(self, key: str) -> int:
        shape = self._file[_path_of(key)].shape
        dim = shape[-1] if len(shape) > 1 else self._dims.get(key, self._columns[key].largest_id + 1)
        if len(self._labels.get(key, range(dim))) != dim:
            raise UserError(f"{key!r} has the dim {dim}, but {len(self._labels[key])} labels.")
        return dim

    @contextmanager
    def _writing(self) -> Iterator[None]:
        with located(f"file {str(self._path)!r}"):
            try:
                yield
                if self._sink:
                    self._sink.raise_failure()
            except (OSError, RuntimeError) as error:
                raise UserError(f"cannot write it: {getattr(error, 'strerror', None) or error}.") from error


def _path_of(key: str) -> str:
    if "/" in key:
        raise UserError(f"HDF cannot store the data key {key!r}.", "Choose a name without '/'.")
    return "inputs" if key == "data" else f"targets/data/{key}"


def _frames(value: ArrayLike) -> np.ndarray:
    """A copy as an array. Strings are objects, because NumPy's own string types drop a NUL at the end."""
    try:
        frames = np.array(value, ndmin=1)
    except ValueError as error:
        raise UserError(f"it holds no array: {error}") from error
    if frames.dtype.kind in "SUO":
        frames = np.array(value, object, ndmin=1)
        for text in frames.flat:
            _check_text(text, "the value")
    # NumPy makes floats of a list that mixes them with integers, and so rounds those that are very large.
    is_list = frames.dtype == np.float64 and isinstance(value, list | tuple)
    if is_list and (large := np.abs(frames) >= 2**53).any() and (np.array(value, object) != frames)[large].any():
        raise UserError(f"no type of number holds all of {value!r:.60}.")
    return frames


def _check_text(text: object, what: str) -> None:
    try:
        is_storable = isinstance(text, str | bytes) and b"\0" not in (text.encode() if isinstance(text, str) else text)
    except UnicodeEncodeError:
        is_storable = False
    if not is_storable:
        raise UserError(f"HDF cannot store {what} {text!r:.60}.", "It takes numbers, and UTF-8 text without NUL.")


def _holds(dtype: np.dtype, frames: np.ndarray) -> bool:
    """Whether all `frames` keep their values as `dtype`."""
    if frames.dtype == dtype:
        return True
    if frames.dtype.kind not in "biuf" or dtype.kind not in "biuf":
        return False
    with np.errstate(invalid="ignore", over="ignore"):
        stored = frames.astype(dtype)
        # The first test sees a change of sign, the second the rounding of large integers.
        return all(np.array_equal(x, frames, equal_nan=True) for x in (stored, stored.astype(frames.dtype)))


class _GrowingArray:
    """Appends sequences to an array in the file, many at a time because each write is slow."""

    def __init__(self, file: h5py.File, path: str) -> None:
        self.lengths: list[int] = []
        self.largest_id = 0
        self._file = file
        self._path = path
        self._array: h5py.Dataset | None = None
        self._model: np.ndarray | None = None  # has no rows, but the frame shape and the dtype of the array
        self._pending: list[np.ndarray] = []
        self._pending_bytes = 0

    def dtype_for(self, frames: np.ndarray) -> np.dtype:
        """The type that holds both the array so far and `frames`. Raises a `UserError` if there is none."""
        if (model := self._settled_model()) is None:
            return frames.dtype
        if not len(frames):
            return model.dtype
        wider = [np.dtype(each) for each in ("f4", "f8") if model.dtype.kind == "f" and np.can_cast(model.dtype, each)]
        for dtype in [model.dtype, *wider]:
            if frames.shape[1:] == model.shape[1:] and _holds(dtype, frames):
                return dtype
        raise UserError(
            f"{self._path!r} gets {frames.dtype} frames of shape {frames.shape[1:]}, "
            f"but earlier ones are {model.dtype} of shape {model.shape[1:]}."
        )

    def append(self, frames: np.ndarray, dtype: np.dtype) -> None:
        """`dtype` is the result of `dtype_for`."""
        if (model := self._settled_model()) is None:
            self._model = frames[:0].copy()
        elif dtype != model.dtype:
            self._widen(dtype)
        if len(frames):
            self._pending.append(frames)
            self._pending_bytes += frames.nbytes
        self.lengths.append(len(frames))
        if self._pending_bytes >= _BUFFER_BYTES:
            self.flush()

    def _settled_model(self) -> np.ndarray | None:
        """An empty sequence made from `[]` says nothing about shape and dtype, so a later one may overrule it."""
        return self._model if self._pending or self._array is not None else None

    def _widen(self, dtype: np.dtype) -> None:
        assert self._model is not None
        self._model = self._model.astype(dtype)
        if (old := self._array) is not None:
            del self._file[self._path]  # It can be read for as long as it is open.
            self._array, rows = None, _BUFFER_BYTES // _CHUNK_BYTES * old.chunks[0]
            for start in range(0, len(old), rows):
                self._write(old[start : start + rows].astype(dtype))

    def flush(self) -> None:
        assert self._model is not None
        frames = np.concatenate([self._model, *self._pending], dtype=self._model.dtype, casting="unsafe")
        self._pending, self._pending_bytes = [], 0
        if frames.dtype.kind in "iu":
            self.largest_id = int(frames.max(initial=self.largest_id))
        self._write(frames)

    def _write(self, frames: np.ndarray) -> None:
        array = self._array = self._create(frames) if self._array is None else self._array
        array.resize(len(array) + len(frames), axis=0)
        array[len(array) - len(frames) :] = frames

    def _create(self, frames: np.ndarray) -> h5py.Dataset:
        shape = frames.shape[1:]
        chunk_rows = max(min(_CHUNK_BYTES // max(math.prod(shape) * frames.itemsize, 1), len(frames)), 1)
        dtype = _STRING if frames.dtype.hasobject else frames.dtype
        layout = {"maxshape": (None, *shape), "chunks": (chunk_rows, *shape)}
        return self._file.create_dataset(self._path, (0, *shape), dtype, **layout)
