"""Long sequences made of several sequences of another dataset, end to end."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from returnn_tf.base.errors import UserError
from returnn_tf.base.files import PathLike
from returnn_tf.base.text import trim
from returnn_tf.datasets.combinators.boundaries import Boundaries, JoinedReader
from returnn_tf.datasets.combinators.by_tag import TagListDataset, TagLookup
from returnn_tf.datasets.combinators.readers import count_of
from returnn_tf.datasets.core.lazy import lazy
from returnn_tf.datasets.core.ragged import offsets, ranges
from returnn_tf.datasets.core.sequence import DatasetSeq
from returnn_tf.datasets.files.lists import lengths_of_tags, read_seq_list
from returnn_tf.datasets.sampling.epoch_filter import EpochWiseFilter

__all__ = ["ConcatSeqsDataset"]


class _Lines(NamedTuple):
    tags: list[str]
    bounds: np.ndarray  # the rows of `members` that each line starts at, and last their number
    members: TagLookup


class ConcatSeqsDataset(TagListDataset):
    """Each line of `seq_list_file` is a sequence and its tag: tags of `dataset`, joined by `seq_tag_delim`.

    `seq_len_file` gives the lengths of those, for sorting. `use_cache_manager` has no effect. `Boundaries` has the
    options that change where the members meet.
    """

    def __init__(
        self,
        dataset: Any,
        seq_list_file: PathLike,
        seq_len_file: PathLike,
        *,
        seq_tag_delim: str = ";",
        remove_in_between_postfix: Mapping[str, int] | None = None,
        repeat_in_between_last_frame_up_to_multiple_of: Mapping[str, int] | None = None,
        pad_narrow_data_to_multiple_of_target_len: Mapping[str, tuple[str, int]] | None = None,
        epoch_wise_filter: Any = None,
        use_cache_manager: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.dataset = self._add_part(dataset, "members")
        self._add_keys_of(self.dataset)
        self._list_file, self._lengths_file, self._delimiter = seq_list_file, seq_len_file, seq_tag_delim
        self._boundaries = Boundaries(
            postfixes=remove_in_between_postfix or {},
            multiples=repeat_in_between_last_frame_up_to_multiple_of or {},
            rates=pad_narrow_data_to_multiple_of_target_len or {},
        )
        self._boundaries.check(self.get_data_keys())
        self._filter = EpochWiseFilter(epoch_wise_filter)

    @lazy
    def _lines(self) -> _Lines:
        if not (lines := read_seq_list(self._list_file)):
            raise UserError("it lists no sequences.", where=f"file {str(self._list_file)!r}")
        bounds = offsets(np.array([line.count(self._delimiter) + 1 for line in lines]))
        members = [trim(tag) for line in lines for tag in line.split(self._delimiter)]
        return _Lines(lines, bounds, TagLookup(self.dataset, members, f"the file {str(self._list_file)!r}"))

    @lazy
    def _lengths(self) -> np.ndarray:
        return np.add.reduceat(lengths_of_tags(self._lengths_file, self._lines.members.tags), self._lines.bounds[:-1])

    def _start_parts(self, epoch: int, given: np.ndarray | None) -> np.ndarray:
        if (order := given) is None:
            order = self._order_of_epoch(epoch, self.get_total_num_seqs(), lambda: self._lengths)
            order = self._filter.apply(epoch, order, lambda: self._lengths)
        bounds = self._lines.bounds
        self._lines.members.init_seq_order(epoch, ranges(bounds[order], np.diff(bounds)[order]))
        return order

    def epoch_reader(self, keys: Collection[str]) -> JoinedReader:
        cursor = self._lines.members.cursor(list(keys))
        num_members = np.diff(self._lines.bounds)[self._order]
        return JoinedReader(cursor, self._boundaries, num_members, self._order, self._lines.tags)

    def _sequences_of_epoch(self) -> Iterator[DatasetSeq]:
        keys = self.get_data_keys()
        reader, position = self.epoch_reader(keys), 0
        for block in reader.length_blocks():
            for row in range(count_of(block)):
                reader.release(position)
                seqs, starts = np.array([position]), np.zeros(1, np.int64)
                data = {key: reader.frames(key, seqs, starts, block[key][[row]]) for key in keys}
                yield DatasetSeq(position, data, seq_tag=self.get_tag(position))
                position += 1

    def get_all_tags(self) -> list[str]:
        return self._lines.tags

    def get_total_num_seqs(self, *, fast: bool = False) -> int:
        if fast and "_lines" not in vars(self):
            raise NotImplementedError(f"{self!r} has not read its seq_list_file yet")
        return len(self._lines.tags)
