"""PyTorch's `.pt` files: zip archives of one pickle and the raw values of its tensors."""

from __future__ import annotations

import errno
import math
import os
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, BinaryIO

import numpy as np
import tensorflow as tf

from returnn_tf.base.files import PathLike
from returnn_tf.engine.checkpoints import torch_pickle
from returnn_tf.engine.checkpoints.torch_pickle import Opaque, Storage, TensorView

__all__ = ["Archive", "BadArchive", "describe", "opened_archive", "read_archive", "write_archive"]

MAX_PICKLE_BYTES = 2**26
MAX_GROWTH = 16
"""A member, or all tensors together, may be this many times as large as the file. PyTorch does not compress."""

_DTYPES = {
    "FloatStorage": np.dtype("<f4"),
    "DoubleStorage": np.dtype("<f8"),
    "HalfStorage": np.dtype("<f2"),
    "BFloat16Storage": np.dtype(tf.bfloat16.as_numpy_dtype),
    "LongStorage": np.dtype("<i8"),
    "IntStorage": np.dtype("<i4"),
    "ShortStorage": np.dtype("<i2"),
    "CharStorage": np.dtype("i1"),
    "ByteStorage": np.dtype("u1"),
    "BoolStorage": np.dtype("?"),
    "ComplexFloatStorage": np.dtype("<c8"),
    "ComplexDoubleStorage": np.dtype("<c16"),
}
_KINDS = {dtype: kind for kind, dtype in _DTYPES.items()}


class BadArchive(Exception):
    """The file is damaged, or is none that we can read. The message says how."""


class Archive:
    """`content` is what was saved, with a `TensorView` for each tensor. `array` reads the values of one."""

    def __init__(self, file: zipfile.ZipFile, size: int) -> None:
        self._file, self._limit = file, max(MAX_GROWTH * size, 2**24)
        self._latest: tuple[Storage, np.ndarray] | None = None  # Many tensors may be views of one storage.
        self._views_read: set[TensorView] = set()
        self._bytes_read = 0
        pickles = [name for name in file.namelist() if name.partition("/")[2] == "data.pkl"]
        if len(pickles) != 1:
            raise BadArchive("it is a zip file, but none that torch.save has written")
        self._folder = pickles[0].removesuffix("data.pkl")
        if f"{self._folder}byteorder" in file.namelist() and self._read("byteorder", 8) != b"little":
            raise BadArchive("it is from a big-endian machine")
        with _damage_reported():
            self.content = torch_pickle.loads(self._read("data.pkl", MAX_PICKLE_BYTES))

    def array(self, view: TensorView) -> np.ndarray:
        """The values of a tensor. Those in bfloat16 come as float32."""
        storage, dtype = view.storage, self.dtype(view)
        if not (count := math.prod(view.shape)):
            with _damage_reported():
                return np.zeros(view.shape, dtype)
        last = view.offset + sum((size - 1) * stride for size, stride in zip(view.shape, view.strides, strict=True))
        if last >= storage.size:
            raise BadArchive("a tensor reaches beyond its storage")
        self._bytes_read += 0 if view in self._views_read else count * dtype.itemsize
        self._views_read.add(view)
        if self._bytes_read > self._limit:
            raise BadArchive(f"its tensors are more than {MAX_GROWTH} times as large as the file")
        values = self._values(storage)[view.offset :]
        strides = [stride * values.itemsize for stride in view.strides]
        return np.array(np.lib.stride_tricks.as_strided(values, view.shape, strides), dtype, order="C")

    def dtype(self, view: TensorView) -> np.dtype:
        """The type that `array` gives."""
        if (kind := view.storage.kind) not in _DTYPES:
            raise BadArchive(f"a tensor is in a {kind:.60}, which is not supported")
        return np.dtype("float32") if kind == "BFloat16Storage" else _DTYPES[kind]

    def _values(self, storage: Storage) -> np.ndarray:
        if not self._latest or self._latest[0] != storage:
            data, dtype = self._read(f"data/{storage.key}", self._limit), _DTYPES[storage.kind]
            if len(data) != storage.size * dtype.itemsize:
                raise BadArchive(f"its storage {storage.key!r:.40} has not the size that the pickle states")
            self._latest = storage, np.frombuffer(data, dtype)
        return self._latest[1]

    def _read(self, name: str, limit: int) -> bytes:
        with _damage_reported():
            member = self._file.getinfo(self._folder + name)
            if member.file_size > limit:
                raise BadArchive(
                    f"its member {name!r:.40} has {member.file_size:,} bytes, above the limit of {limit:,}"
                )
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise BadArchive(f"its member {name!r:.40} is compressed in a way that PyTorch does not read")
            with self._file.open(member) as stream:
                return stream.read(member.file_size + 1)


def read_archive(stream: BinaryIO) -> Archive:
    """The archive in a file, which has to stay open. Raises `BadArchive`, and `OSError` if the file may be intact."""
    if stream.read(2) == b"\x80\x02":
        raise BadArchive("it is a bare pickle, as before PyTorch 1.6. Load and save it with a later PyTorch")
    with _damage_reported():
        file = zipfile.ZipFile(stream)
    return Archive(file, os.fstat(stream.fileno()).st_size)


@contextmanager
def opened_archive(path: PathLike) -> Iterator[Archive]:
    """`read_archive` of the file at `path`."""
    with open(path, "rb") as stream:
        yield read_archive(stream)


@contextmanager
def _damage_reported() -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, ValueError, KeyError, EOFError, RuntimeError, OverflowError) as error:
        raise BadArchive(f"{str(error).strip(chr(34)) or 'it ends too early':.200}") from error
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        raise BadArchive("it points to a place outside itself") from error


def write_archive(path: PathLike, content: Mapping[str, Any]) -> None:
    """Save as `torch.save` does. `content` is a nest of plain values, arrays and TensorFlow's variables.

    One object in several places is stored once. The variables are read one at a time.
    """
    views: dict[int, TensorView] = {}
    with zipfile.ZipFile(path, "w") as file:

        def store(tensor: Any) -> TensorView:
            if id(tensor) not in views:
                array, key = np.asarray(tensor), str(len(views))
                with file.open(zipfile.ZipInfo(f"archive/data/{key}"), "w", force_zip64=array.nbytes > 2**30) as stream:
                    stream.write(array.tobytes())
                strides = tuple(math.prod(array.shape[axis + 1 :]) for axis in range(array.ndim))
                views[id(tensor)] = TensorView(Storage(_KINDS[array.dtype], key, array.size), 0, array.shape, strides)
            return views[id(tensor)]

        members = {"data.pkl": torch_pickle.dumps(content, store), "byteorder": b"little", "version": b"3\n"}
        for name, data in members.items():
            file.writestr(zipfile.ZipInfo(f"archive/{name}"), data)


def describe(value: Any) -> str:
    """What a part of an archive's content is, for a message. It may be nested too deeply to be shown."""
    return f"an object of {value.name:.80}" if isinstance(value, Opaque) else f"a {type(value).__name__}"
