"""Datasets side by side: each holds other keys of the same sequences."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from returnn_tf.base.errors import UserError, located, unknown
from returnn_tf.base.files import PathLike
from returnn_tf.base.json_text import read_json_object
from returnn_tf.datasets.combinators.by_tag import TagListDataset, TagLookup, find_tags
from returnn_tf.datasets.combinators.readers import CombinedReader, Cursor, sort_lengths
from returnn_tf.datasets.combinators.wrapper import current_order
from returnn_tf.datasets.core.lazy import lazy
from returnn_tf.datasets.core.reader import EpochReader, Lengths
from returnn_tf.datasets.core.sequence import DatasetSeq
from returnn_tf.datasets.files.lists import examples, read_seq_list
from returnn_tf.datasets.files.pickles import is_pickle, read_pickle

__all__ = ["MetaDataset"]


class MetaDataset(TagListDataset):
    """Joins the sequences of `datasets` by their tags. `data_map` maps each key to a dataset's name and its key.

    The main dataset is `seq_order_control_dataset`, or else the dataset of "data". Its tags are those of the whole.
    """

    def __init__(
        self,
        datasets: Mapping[str, Any],
        data_map: Mapping[str, tuple[str, str]],
        *,
        seq_list_file: PathLike | Mapping[str, PathLike] | None = None,
        seq_order_control_dataset: str | None = None,
        seq_lens_file: PathLike | None = None,
        data_dims: Mapping[str, Any] | None = None,
        data_dtypes: Mapping[str, str] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self._control = seq_order_control_dataset
        self._list_file = seq_list_file
        self._lengths_file = seq_lens_file
        self._names = _names_in_use(datasets, data_map, self._control)
        self.datasets = {
            name: self._add_part(datasets[name], name, sharded=name == self._control) for name in self._names
        }
        self._keys_of_parts = [
            {key: part_key for key, (origin, part_key) in data_map.items() if origin == name} for name in self._names
        ]
        for key, (name, part_key) in data_map.items():
            self._add_key(key, self.datasets[name], part_key)
        self._declare_dims(data_dims)
        for key, dtype in (data_dtypes or {}).items():
            if key in data_map and dtype != self.get_data_dtype(key):
                message = f"'data_dtypes' gives {dtype} for {key!r}, which holds {self.get_data_dtype(key)}."
                raise UserError(message, "Remove 'data_dtypes'; the dtype in extern_data converts the values.")
        self._main = self.parts[0]
        if self._control:
            self._warn_of_own_order(f"its seq_order_control_dataset {self._control!r}")

    # What is read on first need

    @lazy
    def _tag_lists(self) -> dict[str, list[str]]:
        if self._list_file:
            return _read_tag_lists(self._list_file, self._names)
        try:
            return dict.fromkeys(self._names, self._main.get_all_tags())
        except NotImplementedError:
            hint = "Give a 'seq_list_file', or make another dataset the 'seq_order_control_dataset'."
            raise UserError(f"the dataset {self._main.name!r} cannot list its tags.", hint) from None

    @lazy
    def _lookups(self) -> list[TagLookup]:
        return [TagLookup(part, self._tag_lists[name], self._source(name)) for name, part in self.datasets.items()]

    def _source(self, name: str) -> str:
        path = self._list_file[name] if isinstance(self._list_file, Mapping) else self._list_file
        return f"the file {str(path)!r}" if path else f"the dataset {self._main.name!r}"

    @lazy
    def _rows_of_control(self) -> np.ndarray:
        """For each sequence in the corpus of the control dataset, its row in the list, or -1."""
        try:
            return find_tags(self._main.get_all_tags() if self._list_file else self.get_all_tags(), self.get_all_tags())
        except NotImplementedError:
            return np.arange(self.get_total_num_seqs())  # The tags that come will show whether this holds.

    @lazy
    def _file_lengths(self) -> dict[str, np.ndarray]:
        assert self._lengths_file
        return _read_lengths(self._lengths_file, self.get_all_tags())

    @lazy
    def _lengths_to_sort_by(self) -> np.ndarray:
        if self._lengths_file:
            return self._file_lengths.get("data", next(iter(self._file_lengths.values())))
        lookup, total = self._lookups[0], self.get_total_num_seqs()
        lookup.init_seq_order(self.epoch or 1, np.arange(total))
        if len(lengths := sort_lengths(self._main)[:total]) < total:
            raise lookup.mismatch(len(lengths), None)
        return lengths

    # Epochs

    def _start_parts(self, epoch: int, given: np.ndarray | None) -> np.ndarray:
        others = self._lookups
        if given is not None:
            order = given
        elif self._control:
            control, *others = others
            order = control.rows = self._order_of_control(epoch)
        else:
            order = self._order_of_epoch(epoch, self.get_total_num_seqs(), lambda: self._lengths_to_sort_by)
        for lookup in others:
            lookup.init_seq_order(epoch, order)
        return order

    def _order_of_control(self, epoch: int) -> np.ndarray:
        self._main.init_seq_order(epoch=epoch)
        indices = current_order(self._main, needed_for="'seq_order_control_dataset'", otherwise="Choose another.")
        rows = np.append(self._rows_of_control, -1).take(indices, mode="clip")
        if (rows < 0).any():
            self._main.load_seqs(position := int(rows.argmin()), position + 1)
            raise UserError(
                f"{self._source(self._names[0])} lacks the sequence {self._main.get_tag(position)!r} "
                f"of the dataset {self._main.name!r}.",
                "To leave sequences out, give that dataset a 'seq_list_filter_file'.",
            )
        return rows

    def _sequences_of_epoch(self) -> Iterator[DatasetSeq]:
        for seq_idx in range(len(self._order)):
            data: dict[str, np.ndarray] = {}
            for lookup, keys in zip(self._lookups, self._keys_of_parts, strict=True):
                data |= lookup.load(seq_idx, keys).features
            yield DatasetSeq(seq_idx, data, seq_tag=self.get_tag(seq_idx))

    def epoch_reader(self, keys: Collection[str]) -> EpochReader:
        cursors = [
            lookup.cursor([part_keys[key] for key in keys if key in part_keys])
            for lookup, part_keys in zip(self._lookups, self._keys_of_parts, strict=True)
        ]
        return _MetaReader(cursors, self._keys_of_parts, self._order[: self.num_seqs])

    # The corpus

    def get_all_tags(self) -> list[str]:
        return self._tag_lists[self._names[0]]

    def get_total_num_seqs(self, *, fast: bool = False) -> int:
        if fast and "_tag_lists" not in vars(self):
            if self._list_file:
                raise NotImplementedError(f"{self!r} has not read its seq_list_file yet")
            return self._main.get_total_num_seqs(fast=True)
        return len(self.get_all_tags())

    def get_num_timesteps(self) -> Any:
        if self._lengths_file:
            return {key: int(lengths.sum()) for key, lengths in self._file_lengths.items()}
        return super().get_num_timesteps() if self._list_file else self._main.get_num_timesteps()


def _names_in_use(datasets: object, data_map: object, control: str | None) -> list[str]:
    """The names of the datasets to make, with the main one first."""
    example = "For example: 'datasets': {'audio': {...}}, 'data_map': {'data': ('audio', 'data')}"
    if not isinstance(datasets, Mapping) or not isinstance(data_map, Mapping) or not data_map:
        raise UserError("'datasets' and 'data_map' must be dicts.", example)
    for key, origin in data_map.items():
        if not isinstance(key, str) or not isinstance(origin, tuple | list) or len(origin) != 2:
            raise UserError(f"'data_map' must map a key to a dataset and its key, not {key!r} to {origin!r}.", example)
    if not control and "data" not in data_map:
        raise UserError("nothing says which dataset leads.", "Set 'seq_order_control_dataset', or map the key 'data'.")
    names = list(dict.fromkeys([control or data_map["data"][0], *(name for name, _ in data_map.values())]))
    for name in names:
        if name not in datasets:
            raise unknown("dataset", name, datasets)
    return names


class _MetaReader(CombinedReader):
    def __init__(self, cursors: list[Cursor], keys_of_parts: list[Mapping[str, str]], order: np.ndarray) -> None:
        super().__init__(cursors, len(order), order)
        self._origins = {
            key: (number, part_key) for number, keys in enumerate(keys_of_parts) for key, part_key in keys.items()
        }

    def length_blocks(self) -> Iterator[Lengths]:
        for span in self._spans():
            blocks = [cursor.take(span.stop - span.start) for cursor in self.cursors]
            yield {key: blocks[number][name] for key, (number, name) in self._origins.items() if name in blocks[number]}

    def frames(self, key: str, seqs: np.ndarray, starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
        number, part_key = self._origins[key]
        return self.cursors[number].reader.frames(part_key, seqs, starts, counts)

    def tags(self, seqs: np.ndarray) -> list[str]:
        return self.cursors[0].reader.tags(seqs)

    def locate(self, seq: int) -> str:
        return " and ".join(dict.fromkeys(cursor.reader.locate(seq) for cursor in self.cursors))

    def release(self, seq: int) -> None:
        for cursor in self.cursors:
            cursor.reader.release(seq)


def _read_tag_lists(files: PathLike | Mapping[str, PathLike], names: Sequence[str]) -> dict[str, list[str]]:
    """For each named dataset its tags, all equally many: from one list, a pickled dict of lists, or a file each."""
    if isinstance(files, Mapping):
        lists: Any = {name: read_seq_list(files[name]) for name in names if name in files}
    else:
        lists = read_pickle(files) if is_pickle(files) else read_seq_list(files)
    if not isinstance(lists, Mapping):
        lists = dict.fromkeys(names, lists)
    with located("'seq_list_file'" if isinstance(files, Mapping) else f"file {str(files)!r}"):
        for name in names:
            if name not in lists:
                raise UserError(f"it has no list for the dataset {name!r}.")
            tags = lists[name]
            if not isinstance(tags, list | tuple) or not tags or not all(isinstance(tag, str) for tag in tags):
                raise UserError(f"expected a list of sequence tags for the dataset {name!r}, found {tags!r:.60}.")
            if len(tags) != (expected := len(lists[names[0]])):
                raise UserError(f"it lists {expected} sequences for {names[0]!r}, but {len(tags)} for {name!r}.")
    return {name: list(lists[name]) for name in names}


def _read_lengths(path: PathLike, tags: Sequence[str]) -> dict[str, np.ndarray]:
    """From a JSON object of tag to data key to length: for each key that the first tag has, the lengths of `tags`."""
    entries = read_json_object(path)
    with located(f"file {str(path)!r}"):
        columns: dict[str, list[float]] = {}
        for tag in tags:
            if tag not in entries:
                raise UserError(f"it has no lengths for the sequence {tag!r}.", f"It has {examples(entries)}.")
            entry = entries[tag] if isinstance(entries[tag], dict) else {}
            columns = columns or {key: [] for key in entry or ["data"]}
            for key, column in columns.items():
                if not isinstance(length := entry.get(key), int | float) or not 0 <= length < 2**63:
                    message = f"expected a length for the key {key!r}, found {entries[tag]!r:.60}."
                    raise UserError(message, where=f"sequence {tag!r}")
                column.append(float(length))
    return {key: np.array(column) for key, column in columns.items()}
