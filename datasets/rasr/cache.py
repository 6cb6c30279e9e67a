"""A corpus in RASR's feature and alignment caches, read without RASR."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from returnn_tf.base.errors import UserError, located, unknown
from returnn_tf.base.files import PathLike
from returnn_tf.base.registry import check_options, keyword_options
from returnn_tf.datasets.core.lazy import forget, lazy
from returnn_tf.datasets.core.on_demand import OnDemandDataset
from returnn_tf.datasets.files.lists import examples
from returnn_tf.datasets.rasr.archive import Entry, read_index
from returnn_tf.datasets.rasr.labeling import AllophoneLabeling
from returnn_tf.datasets.rasr.payloads import parse_alignments, parse_features

__all__ = ["SprintCacheDataset"]


class SprintCacheDataset(OnDemandDataset):
    """`data` gives each data key its archive or bundle. All must hold the same segments.

    The key "data", or else the first, sets the corpus order, and orderings sort by the bytes of its entries.
    """

    def __init__(self, data: Mapping[str, Mapping[str, Any]], **options: Any) -> None:
        super().__init__(**options)
        if not isinstance(data, Mapping) or not data or not all(isinstance(each, Mapping) for each in data.values()):
            raise UserError(f"'data' is a dict such as {{'data': {{'filename': 'mfcc.bundle'}}}}, not {data!r:.60}.")
        self._streams: dict[str, _Stream] = {}
        for key in sorted(data, key=lambda key: key != "data"):
            with located(f"key {key!r}"):
                check_options(data[key], keyword_options(_Stream))
                self._streams[key] = stream = _Stream(key, **data[key])
            self.num_outputs[key] = stream.dim, 1 if stream.labeling else 2
        self._lead, *others = self._streams.values()
        for other in others:
            self._lead.check_covered_by(other)
            other.check_covered_by(self._lead)
        self.num_inputs = self._streams["data"].dim if "data" in data else 0

    @lazy
    def _tags(self) -> list[str]:
        return list(self._lead.entries)

    def get_total_num_seqs(self, *, fast: bool = False) -> int:
        return len(self._tags)

    def corpus_tags(self, indices: np.ndarray) -> list[str]:
        return [self._tags[index] for index in indices.tolist()]

    def _sort_lengths(self) -> np.ndarray:
        return np.array([entry.size for entry in self._lead.entries.values()], np.int64)

    def get_data_dtype(self, key: str) -> str:
        return self._streams[key].dtype

    def _read(self, indices: np.ndarray) -> Iterator[dict[str, np.ndarray]]:
        for index in indices:
            with located(f"dataset {self.name!r}"):
                data = {key: stream.read(self._tags[index]) for key, stream in self._streams.items()}
            yield data

    def finish_epoch(self, *, free_resources: bool = False) -> None:
        super().finish_epoch(free_resources=free_resources)
        if free_resources:
            for stream in self._streams.values():
                forget(stream)


class _Stream:
    """The features ("feat") or the alignments ("align") of one data key."""

    def __init__(
        self,
        key: str,
        *,
        filename: PathLike,
        data_type: str | None = None,
        allophone_labeling: Mapping[str, Any] | None = None,
    ) -> None:
        self._filename = str(filename)
        data_type = data_type or ("align" if key == "classes" or allophone_labeling else "feat")
        if data_type not in ("feat", "align"):
            raise unknown("data_type", data_type, ["feat", "align"])
        if (data_type == "align") != bool(allophone_labeling):
            raise UserError("alignments need 'allophone_labeling', and features take none.", "Check 'data_type'.")
        if not self.entries:
            raise UserError("it holds no sequences.", where=f"file {self._filename!r}")
        self.labeling, self.dim, self.dtype = None, 0, "float32"
        if allophone_labeling:
            with located("option 'allophone_labeling'"):
                check_options(allophone_labeling, keyword_options(AllophoneLabeling))
                self.labeling = AllophoneLabeling(**allophone_labeling)
            self.dim = self.labeling.num_labels
            self.dtype = np.min_scalar_type(-self.dim - 1).name
        else:
            self.dim = next(filter(None, (self.read(tag).shape[1] for tag in self.entries)), 0)

    @lazy
    def entries(self) -> dict[str, Entry]:
        return read_index(self._filename)

    def check_covered_by(self, other: _Stream) -> None:
        if missing := [tag for tag in self.entries if tag not in other.entries]:
            message = f"it lacks {len(missing)} of the sequences in {self._filename!r}: {examples(missing)}."
            hint = "To use only those that both have, give each its own SprintCacheDataset in a MetaDataset."
            raise UserError(message, hint, f"file {other._filename!r}")

    def read(self, tag: str) -> np.ndarray:
        entry = self.entries[tag]
        with located(entry.where), located(f"sequence {tag!r}"):
            if self.labeling:
                parts = map(self.labeling.classes, parse_alignments(entry.read()))
                return np.concatenate([np.zeros(0, np.int64), *parts]).astype(self.dtype)
            vectors, _ = parse_features(entry.read())
            if len(vectors) and self.dim not in (0, vectors.shape[1]):
                raise UserError(
                    f"its vectors have {vectors.shape[1]} values, but the first sequence's have {self.dim}."
                )
            return vectors if len(vectors) else np.zeros((0, self.dim), np.float32)
