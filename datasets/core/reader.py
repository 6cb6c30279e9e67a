"""How the feed reads an epoch: lengths first, in blocks, and then the frames that each batch needs."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Callable, Collection, Iterator
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from returnn_tf.base.errors import UserError

if TYPE_CHECKING:
    from returnn_tf.datasets.core.dataset import Dataset

__all__ = ["EpochReader", "Lengths", "SequentialReader"]

Lengths = dict[str, np.ndarray]
"""For each data key, the number of frames of some sequences."""

_log = logging.getLogger(__name__)

_READ_AHEAD = 64


class EpochReader(Protocol):
    """One pass over an epoch. `seqs` are positions in the epoch whose lengths were given and that are not released."""

    def length_blocks(self) -> Iterator[Lengths]:
        """The lengths of all keys, used or not, for one run of sequences after the other. This need not end."""

    def frames(self, key: str, seqs: np.ndarray, starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Of each sequence `count` frames from `start` on, joined along axis 0."""

    def tags(self, seqs: np.ndarray) -> list[str]: ...

    def corpus_indices(self, seqs: np.ndarray) -> np.ndarray | None: ...

    def fraction_done(self, seq: int) -> float | None: ...

    def locate(self, seq: int) -> str:
        """Name the sequence for an error message."""

    def release(self, seq: int) -> None:
        """The sequences before `seq` will not be asked for again."""


class _Loaded(NamedTuple):
    data: dict[str, np.ndarray]
    lengths: dict[str, int]
    tag: str
    corpus_index: int | None
    fraction_done: float | None


class SequentialReader:
    """Reads any dataset through RETURNN's methods, each sequence once and in order, so streams work too."""

    def __init__(self, dataset: Dataset, keys: Collection[str]) -> None:
        self._dataset = dataset
        self._keys = keys
        self._loaded: dict[int, _Loaded] = {}
        self._first_kept = 0

    def length_blocks(self) -> Iterator[Lengths]:
        sequences = map(self._load, itertools.takewhile(self._dataset.is_less_than_num_seqs, itertools.count()))
        keys: list[str] = []
        while block := list(itertools.islice(sequences, _READ_AHEAD)):
            if not keys and (unused := self._dataset.selection.unused_options()):
                hint = "Filter in the dataset itself, or order its epochs by get_seq_order_for_epoch."
                self._dataset.selection.refuse_unused_filters(f"{self._dataset!r} chooses its own sequences", hint)
                _log.warning("%r chooses its own order, so %s has no effect.", self._dataset, " and ".join(unused))
            keys = keys or list(block[0].lengths)
            yield {key: np.array([loaded.lengths.get(key, 0) for loaded in block], np.int64) for key in keys}

    def _load(self, seq: int) -> _Loaded:
        dataset = self._dataset
        dataset.load_seqs(seq, seq + 1)
        # A copy, because the dataset may reuse its buffer for the next sequence.
        data = {key: np.array(dataset.get_data(seq, key), ndmin=1) for key in self._keys}
        self._loaded[seq] = _Loaded(
            data,
            dict(dataset.get_seq_length(seq).items()) | {key: len(value) for key, value in data.items()},
            dataset.get_tag(seq),
            dataset.get_corpus_seq_idx(seq) if dataset.have_corpus_seq_idx() else None,
            dataset.exact_complete_frac(seq),
        )
        return self._loaded[seq]

    def frames(self, key: str, seqs: np.ndarray, starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
        spans = zip(seqs.tolist(), starts.tolist(), counts.tolist(), strict=True)
        parts = [(seq, self._loaded[seq].data[key][start : start + count]) for seq, start, count in spans]
        # An empty sequence made from `[]` has neither the rank nor the dtype of the others.
        parts = [(seq, part) for seq, part in parts if len(part)] or parts[:1]
        first_seq, first = parts[0]
        for seq, part in parts:
            if part.shape[1:] != first.shape[1:]:
                raise UserError(
                    f"its frames have the shape {part.shape[1:]}, "
                    f"but those of {self.locate(first_seq)} have {first.shape[1:]}.",
                    "If the size of an axis varies, give it as None in the 'shape' in extern_data.",
                    f"{self.locate(seq)}, key {key!r}",
                )
        return np.concatenate([part for _, part in parts])

    def tags(self, seqs: np.ndarray) -> list[str]:
        return [self._loaded[seq].tag for seq in seqs.tolist()]

    def corpus_indices(self, seqs: np.ndarray) -> np.ndarray | None:
        indices = [self._loaded[seq].corpus_index for seq in seqs.tolist()]
        return None if None in indices else np.array(indices, np.int64)

    def fraction_done(self, seq: int) -> float | None:
        return self._loaded[seq].fraction_done

    def locate(self, seq: int) -> str:
        return f"sequence {self._loaded[seq].tag!r}"

    def release(self, seq: int) -> None:
        for old in range(self._first_kept, seq):
            del self._loaded[old]
        self._first_kept = seq

    def keep_only(self, is_needed: Callable[[int], bool]) -> None:
        """In place of `release`, for a caller that takes the sequences out of order."""
        self._loaded = {seq: loaded for seq, loaded in self._loaded.items() if is_needed(seq)}
