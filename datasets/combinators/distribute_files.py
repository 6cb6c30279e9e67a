"""A corpus too large to index at once: each epoch is a dataset of its own, made of some of the files."""

from __future__ import annotations

import contextvars
import logging
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.random import RandomState

from returnn_tf.base.errors import UserError
from returnn_tf.base.files import PathLike, require_file
from returnn_tf.base.json_text import read_json
from returnn_tf.base.literals import read_literal
from returnn_tf.datasets.combinators.wrapper import Wrapper
from returnn_tf.datasets.core.dataset import Dataset
from returnn_tf.datasets.core.labels import require_same_labels
from returnn_tf.datasets.core.options import at_least
from returnn_tf.datasets.core.reader import EpochReader
from returnn_tf.datasets.core.sequence import DatasetSeq
from returnn_tf.datasets.files.lists import read_items

__all__ = ["DistributeFilesDataset"]

_log = logging.getLogger(__name__)

_MAX_DEPTH = 32


class DistributeFilesDataset(Wrapper):
    """Spreads `files` over the `partition_epoch` epochs of a pass, and over the shards, in bins of even size.

    `get_sub_epoch_dataset` turns a bin into a dataset. A thread makes those of the next epochs meanwhile. They stay
    in this process, where they are read in bulk, so `use_worker_proc` only decides whether to preload by default and
    `buffer_size` has no effect. Sharding always goes by files, with or without `distrib_shard_files`.
    """

    def __init__(
        self,
        *,
        files: Any,
        get_sub_epoch_dataset: Callable[[list[Any]], Any],
        preload_next_n_sub_epochs: int | None = None,
        use_worker_proc: bool = True,
        buffer_size: int = 1,
        distrib_shard_files: bool = False,
        sharding_fix: bool | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        if self.seq_ordering not in ("default", "random"):
            hint = "Set it to 'default' or 'random'; the dataset of each epoch orders the sequences."
            raise UserError(f"files cannot be put in the seq_ordering {self.seq_ordering!r}.", hint)
        self.selection.refuse_unused_filters("this class chooses files", "Set it in 'get_sub_epoch_dataset'.")
        for option in self.selection.unused_options() + ["repeat_epoch"] * (self.repeat_epoch > 1):
            _log.warning("%r has no effect on a DistributeFilesDataset: set it in 'get_sub_epoch_dataset'.", option)
        if not callable(get_sub_epoch_dataset):
            raise UserError("'get_sub_epoch_dataset' must be a function from a list of files to a dataset.")
        self.files = file_trees(files)
        self.distrib_shard_files = distrib_shard_files
        self._describe = get_sub_epoch_dataset
        self._wants_double_sharding = sharding_fix is False
        preload = int(use_worker_proc) if preload_next_n_sub_epochs is None else preload_next_n_sub_epochs
        self._num_preloaded = at_least(0, "preload_next_n_sub_epochs", preload)
        self._preloads: dict[tuple[int, tuple[int, ...]], Future[Dataset]] = {}
        example = self._open(self._describe(self.files[:1]), "first file", None)
        self._add_keys_of(example)
        self.rate_choice.include(example.rate_choice)
        example.finish_epoch(free_resources=True)

    @cached_property
    def _sizes(self) -> np.ndarray:
        return np.array([tree_size(tree) for tree in self.files])

    def _bin(self, epoch: int) -> tuple[int, ...]:
        """The positions in `files` that this shard reads in this epoch."""
        if self._wants_double_sharding and self._num_shards > 1:
            raise UserError("'sharding_fix': False would shard twice, and so leave data out.", "Remove it.")
        if len(self.files) < (num_bins := self._num_shards * self.partition_epoch):
            message = f"{len(self.files)} files cannot fill {self.partition_epoch} epochs"
            shards = f" for each of {self._num_shards} shards" if self._num_shards > 1 else ""
            raise UserError(f"{message}{shards}.", "Lower 'partition_epoch', or split the files.")
        order = np.arange(len(self.files))
        if self.seq_ordering == "random":
            RandomState(self._get_random_seed_for_epoch(epoch)).shuffle(order)
        bins = even_bins(self._sizes[order].tolist(), num_bins)
        return tuple(
            order[bins[self._shard_index * self.partition_epoch + (epoch - 1) % self.partition_epoch]].tolist()
        )

    def _open(self, spec: Any, name: str, number_of_pass: int | None) -> Dataset:
        dataset = self._make_part(spec, name)
        _refuse_partitions(dataset)
        if number_of_pass:
            dataset.init_seq_order(epoch=number_of_pass)
            dataset._finite_num_seqs()  # Some classes put off their indexing and ordering until this is asked.
        return dataset

    def _start(
        self, epoch: int, seq_list: Sequence[str] | None, seq_order: Sequence[int] | None
    ) -> Iterator[DatasetSeq]:
        self._refuse_given_order(seq_list, seq_order, "it has only some of its files open")
        wanted = [(ahead, self._bin(ahead)) for ahead in range(epoch, epoch + self._num_preloaded + 1)]
        self._drop_preloads(self._preloads.keys() - wanted)
        preloaded = self._preloads.pop(wanted[0], None)
        dataset = preloaded.result() if preloaded else self._opener(*wanted[0])()
        self.parts = [dataset]
        for data_key, labels in dataset.labels.items():
            between = f"the first file and the files of epoch {epoch}"
            require_same_labels(data_key, self.labels.get(data_key, ()), labels, between)
        thread = ThreadPoolExecutor(1, "preload")
        for key in wanted[1:]:
            if key not in self._preloads:
                self._preloads[key] = thread.submit(contextvars.copy_context().run, self._opener(*key))
        thread.shutdown(wait=False)
        self._num_seqs, self._estimated_num_seqs = dataset._finite_num_seqs(), dataset.estimated_num_seqs
        return dataset.sequences()

    def _opener(self, epoch: int, positions: Sequence[int]) -> Callable[[], Dataset]:
        """The config's function is called at once: it need not be fit for another thread."""
        files = [self.files[position] for position in positions]
        _log.debug("%r reads in epoch %d: %s", self, epoch, files)
        spec, number_of_pass = self._describe(files), (epoch - 1) // self.partition_epoch + 1
        return lambda: self._open(spec, f"files of epoch {epoch}", number_of_pass)

    def _drop_preloads(self, keys: Collection[tuple[int, tuple[int, ...]]]) -> None:
        for future in map(self._preloads.pop, list(keys)):
            if not future.cancel() and not future.exception():
                future.result().finish_epoch(free_resources=True)

    def _stop(self) -> None:
        super()._stop()
        while self.parts:
            self.parts.pop().finish_epoch(free_resources=True)

    def finish_epoch(self, *, free_resources: bool = False) -> None:
        super().finish_epoch(free_resources=free_resources)
        if free_resources:
            self._drop_preloads(self._preloads)

    def epoch_reader(self, keys: Collection[str]) -> EpochReader:
        return self.parts[0].epoch_reader(keys) if self.parts else super().epoch_reader(keys)

    def have_seqs(self) -> bool:
        return self.epoch is None or super().have_seqs()

    def get_all_tags(self) -> list[str]:
        return self._whole_corpus().get_all_tags()

    def get_total_num_seqs(self, *, fast: bool = False) -> int:
        if fast and not self.parts:
            raise NotImplementedError(f"{self!r} has not opened its files yet")
        return self._whole_corpus().get_total_num_seqs(fast=fast)

    def _whole_corpus(self) -> Dataset:
        if self.partition_epoch * self._num_shards > 1:
            raise NotImplementedError(f"{self!r} never has all its files open")
        if not self.parts:
            self.init_seq_order(epoch=1)
        return self.parts[0]


def _refuse_partitions(dataset: Dataset) -> None:
    if dataset.partition_epoch > 1:
        raise UserError(
            f"the dataset {dataset.name!r} has a 'partition_epoch', so a pass would leave some of its sequences out.",
            "Set it on the DistributeFilesDataset alone.",
        )
    for part in dataset.parts if isinstance(dataset, Wrapper) else ():
        _refuse_partitions(part)


def file_trees(files: Any) -> list[Any]:
    """The entries of a list, of a function's result, or of a .txt, .json or .py file."""
    where = f"file {str(files)!r}" if isinstance(files, str | os.PathLike) else None
    trees = _read_list(files) if where else files() if callable(files) else files
    if not isinstance(trees, list | tuple) or not trees:
        raise UserError(f"'files' must give a list of one or more files, not {trees!r:.60}.", where=where)
    return list(trees)


def _read_list(path: PathLike) -> Any:
    match Path(str(path).lower().removesuffix(".gz")).suffix:
        case ".txt":
            return read_items(path)
        case ".json":
            return read_json(path)
        case ".py":
            return read_literal(path)
    raise UserError(f"a list of files must be a .txt, .json or .py file, not {str(path)!r}.", "Put a data file in [].")


def tree_size(tree: Any) -> int:
    """The bytes in a file, or in all files of nested lists, tuples and dicts."""
    return sum(path.stat().st_size if path.is_dir() else require_file(path).stat().st_size for path in _paths(tree, 0))


def _paths(tree: Any, depth: int) -> Iterator[Path]:
    if depth > _MAX_DEPTH:
        raise UserError(f"an entry of 'files' is nested more than {_MAX_DEPTH} deep.")
    if isinstance(tree, str | os.PathLike):
        yield Path(tree)
    elif isinstance(tree, list | tuple | Mapping):
        for branch in tree.values() if isinstance(tree, Mapping) else tree:
            yield from _paths(branch, depth + 1)
    else:
        raise UserError(f"'files' holds {tree!r:.60}, which is not a file name.")


def even_bins(sizes: Sequence[int], num_bins: int) -> list[range]:
    """Cut the positions of `sizes` into runs, none empty, whose sums are about equal. The cuts are RETURNN's.

    Each bin aims at an equal share of what was left when it was opened. The file that crosses this mark goes to the
    side that brings the bin nearer to it.
    """
    cuts, filled, left = [0], 0, sum(sizes)
    aim = left / num_bins
    for position, size in enumerate(sizes):
        left -= size
        unopened = num_bins - len(cuts)
        is_needed_further_on = len(sizes) - position <= unopened
        if not is_needed_further_on and (not unopened or filled + size <= aim):
            filled += size
            continue
        stays = not is_needed_further_on and (position == cuts[-1] or abs(filled + size - aim) <= abs(filled - aim))
        cuts.append(position + stays)
        filled, aim = 0 if stays else size, left / unopened
    return [range(start, end) for start, end in zip(cuts, [*cuts[1:], len(sizes)], strict=True)]
