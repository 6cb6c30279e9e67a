"""The base of datasets that compute their sequences."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from returnn_tf.base.errors import UserError
from returnn_tf.datasets.batching.windows import sliding_window
from returnn_tf.datasets.core.cached import CachedDataset2
from returnn_tf.datasets.core.dataset import Dataset
from returnn_tf.datasets.core.options import dims_and_ranks
from returnn_tf.datasets.core.sequence import DatasetSeq

__all__ = ["GeneratingDataset"]


class GeneratingDataset(CachedDataset2):
    """A subclass defines `generate_seq` and draws from `self.random`, which is seeded by the epoch and corpus index.

    Lengths are not known in advance, so the orderings "sorted" and "sorted_reverse" count as "default".
    """

    applies_window = True
    get_data_keys = Dataset.get_data_keys
    get_target_list = Dataset.get_target_list
    get_data_dtype = Dataset.get_data_dtype

    def __init__(
        self, input_dim: int | None, output_dim: int | Mapping[str, Any], num_seqs: float = math.inf, **options: Any
    ) -> None:
        super().__init__(**options)
        self.num_inputs = input_dim or 0
        self.num_outputs = ({"data": (input_dim * self.window, 2)} if input_dim else {}) | dims_and_ranks(output_dim)
        self.random = np.random.RandomState(1)
        self._total: Any = num_seqs
        self._order: Sequence[int] | None = None
        if self.seq_ordering in ("sorted", "sorted_reverse"):
            self.seq_ordering = "default"
        if math.isinf(num_seqs) and self.seq_ordering != "default":
            raise UserError(
                f"an endless dataset cannot have the seq_ordering {self.seq_ordering!r}.", "Set 'num_seqs'."
            )

    def generate_seq(self, seq_idx: int) -> DatasetSeq:
        """The sequence with this corpus index."""
        raise self._lacks("generate_seq")

    def init_seq_order(
        self, epoch: int | None = None, seq_list: Sequence[str] | None = None, seq_order: Sequence[int] | None = None
    ) -> bool:
        super().init_seq_order(epoch)
        self.random.seed(self._get_random_seed_for_epoch(epoch))
        if seq_list is not None:
            seq_order = list(map(self._index_of_tag, seq_list))
        if seq_order is None and not math.isinf(self._total):
            seq_order = self.get_seq_order_for_epoch(epoch, int(self._total))
        self._order = seq_order
        self._num_seqs = self._total if seq_order is None else len(seq_order)
        return True

    def _index_of_tag(self, tag: str) -> int:
        number = tag.removeprefix("seq-")
        if number == tag or not number.isdecimal() or int(number) >= self._total:
            raise UserError(
                f"no sequence has the tag {tag!r}.", "The tags look like 'seq-0'.", f"dataset {self.name!r}"
            )
        return int(number)

    def get_current_seq_order(self) -> Sequence[int]:
        if self._order is None:
            raise NotImplementedError(f"the epoch of {self!r} has no end")
        return self._order

    def supports_sharding(self) -> bool:
        return True

    def get_total_num_seqs(self, *, fast: bool = False) -> int:
        return self._total

    def get_all_tags(self) -> list[str]:
        if math.isinf(self._total):
            raise NotImplementedError(f"{self!r} has no end")
        return [f"seq-{index}" for index in range(int(self._total))]

    def have_corpus_seq_idx(self) -> bool:
        return True

    def get_corpus_seq_idx(self, seq_idx: int) -> int:
        return seq_idx * self._num_shards + self._shard_index if self._order is None else int(self._order[seq_idx])

    def have_get_corpus_seq(self) -> bool:
        return True

    def get_corpus_seq(self, corpus_seq_idx: int) -> DatasetSeq:
        self.random.seed([self._get_random_seed_for_epoch(self.epoch), corpus_seq_idx])
        seq = self.generate_seq(corpus_seq_idx)
        if self.window > 1:
            seq.features["data"] = sliding_window(seq.features["data"], self.window)
        return seq

    def _collect_single_seq(self, seq_idx: int) -> DatasetSeq:
        seq = self.get_corpus_seq(self.get_corpus_seq_idx(seq_idx))
        seq.seq_idx = seq_idx
        return seq
