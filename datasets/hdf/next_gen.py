"""A corpus in HDF files that hold an array of its own for each sequence and stream."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import h5py
import numpy as np

from returnn_tf.base.errors import UserError, unknown
from returnn_tf.base.files import PathLike
from returnn_tf.base.registry import Registry
from returnn_tf.datasets.core.indexed import IndexedDataset
from returnn_tf.datasets.core.labels import require_same_labels
from returnn_tf.datasets.core.options import file_names
from returnn_tf.datasets.hdf.file import Handle, decode, reading

__all__ = ["NextGenHDFDataset"]


def _expand_segments(segments: np.ndarray) -> np.ndarray:
    """Rows of (label, duration) become label and end-of-segment flag by turns, for each frame."""
    frames = np.zeros((segments[:, 1].sum(), 2), segments.dtype)
    frames[:, 0] = np.repeat(segments[:, 0], segments[:, 1])
    frames[np.cumsum(segments[:, 1]) - 1, 1] = 1
    return frames.ravel()


def _feature_names(streams: h5py.Group) -> Iterator[tuple[str, list[str]]]:
    for name, stream in streams.items():
        if "feature_names" in stream and stream["feature_names"].dtype.kind in "SO":
            yield name, decode(stream["feature_names"][...].ravel())


_PARSERS: Registry[Callable[[np.ndarray], np.ndarray]] = Registry(
    "parser", {"feature_sequence": np.asarray, "sparse": np.asarray, "segment_alignment": _expand_segments}
)


class NextGenHDFDataset(IndexedDataset):
    """The sequences in HDF files that hold an array for each sequence and stream. Each stream is a data key.

    Args:
        input_stream_name: The stream that is also the key "data".
        files: One file, or several that are read one after the other. The first decides the streams.
        **options: Those of `Dataset`.

    Example:
        >>> import h5py
        >>> from returnn_tf.datasets import NextGenHDFDataset
        >>> with h5py.File("train.hdf", "w") as file:
        ...     file["seq_names"] = ["first"]
        ...     file["streams/mfcc/data/first"] = np.zeros((5, 13), "float32")
        ...     file["streams/mfcc"].attrs["parser"] = "feature_sequence"
        >>> [seq.features["data"].shape for seq in NextGenHDFDataset("mfcc", ["train.hdf"]).sequences()]
        [(5, 13)]
    """

    def __init__(self, input_stream_name: str, files: PathLike | Iterable[PathLike], **options: Any) -> None:
        super().__init__(**options)
        self.files = file_names(files)
        self._handles = {path: Handle(path) for path in self.files}
        self._seqs: list[tuple[PathLike, str]] = []
        self._lengths: dict[str, np.ndarray] = {}
        first_labels: dict[str, tuple[PathLike, list[str]]] = {}
        for path in self.files:
            with reading(f"file {str(path)!r}"):
                self._seqs += [(path, tag) for tag in decode(self._handles[path]["/"]["seq_names"][...])]
                for name, labels in _feature_names(self._handles[path]["streams"]):
                    first, known = first_labels.setdefault(name, (path, labels))
                    require_same_labels(name, known, labels, f"the files {str(first)!r} and {str(path)!r}")
        if not self._seqs:
            raise UserError("it holds no sequences.", where=f"file {str(self.files[0])!r}")
        with reading(self.locate(0)):
            self._describe_streams(self._handles[self._seqs[0][0]]["streams"], input_stream_name)

    def _describe_streams(self, streams: h5py.Group, input_stream_name: str) -> None:
        if input_stream_name not in streams:
            raise unknown("input_stream_name", input_stream_name, streams)
        self._streams = {"data": input_stream_name} | {name: name for name in streams if name != "data"}
        self._dtypes = {}
        for key, name in self._streams.items():
            example = self._read(name, 0)
            dim = example.shape[-1] if example.ndim > 1 else len(streams[name]["feature_names"])
            self.num_outputs[key], self._dtypes[key] = (dim, example.ndim), example.dtype.name
        self.num_inputs = self.num_outputs["data"][0]

    def _array(self, name: str, index: int) -> tuple[h5py.Dataset, Callable[[np.ndarray], np.ndarray]]:
        path, tag = self._seqs[index]
        stream = self._handles[path]["streams"][name]
        parser = stream.attrs["parser"]
        # A slash would start a group.
        return stream["data"][tag.replace("/", "\\")], _PARSERS[
            parser.decode() if isinstance(parser, bytes) else parser
        ]

    def _read(self, name: str, index: int) -> np.ndarray:
        with reading(self.locate(index)):
            array, parse = self._array(name, index)
            return parse(array[...])

    def _length(self, name: str, index: int) -> int:
        with reading(self.locate(index)):
            array, parse = self._array(name, index)
            return len(array if parse is np.asarray else parse(array[...]))

    def get_total_num_seqs(self, *, fast: bool = False) -> int:
        return len(self._seqs)

    def get_data_dtype(self, key: str) -> str:
        return self._dtypes[key]

    def corpus_lengths(self, key: str) -> np.ndarray:
        name = self._streams[key]
        if name not in self._lengths:
            self._lengths[name] = np.array([self._length(name, index) for index in range(len(self._seqs))], np.int64)
        return self._lengths[name]

    def corpus_tags(self, indices: np.ndarray) -> list[str]:
        return [self._seqs[index][1] for index in indices]

    def corpus_frames(self, key: str, indices: np.ndarray, starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
        parts = []
        for index, start, count in zip(indices, starts, counts, strict=True):
            parts.append(self._read(self._streams[key], index)[start : start + count])
            if list(parts[-1].shape[1:]) != self.get_data_shape(key):
                message = f"its frames have the shape {parts[-1].shape[1:]}, unlike those of the first sequence."
                raise UserError(message, where=f"{self.locate(index)}, key {key!r}")
        return np.concatenate(parts)

    def locate(self, index: int) -> str:
        return f"file {str(self._seqs[index][0])!r}, {super().locate(index)}"

    def finish_epoch(self, *, free_resources: bool = False) -> None:
        super().finish_epoch(free_resources=free_resources)
        if free_resources:
            for handle in self._handles.values():
                handle.close()
