"""Copy the sequences of any dataset to an HDF file."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Iterator

import numpy as np

from returnn_tf.base.errors import UserError, located
from returnn_tf.base.files import PathLike
from returnn_tf.datasets.core.dataset import Dataset
from returnn_tf.datasets.core.sequence import DatasetSeq
from returnn_tf.datasets.hdf.writer import HDFWriter

__all__ = ["chosen_sequences", "dump_epoch"]

_log = logging.getLogger(__name__)
_TRANSCRIPT_KEYS = "orth", "raw"


def dump_epoch(dataset: Dataset, path: PathLike, *, epoch: int = 1, first: int = 0, last: int = -1) -> int:
    """Write the sequences of an epoch from position `first` to `last`, and return how many there were."""
    dataset.init_seq_order(epoch)
    if dataset.partition_epoch > 1:
        _log.warning("with partition_epoch = %d, this epoch is only a part of the corpus.", dataset.partition_epoch)
    sequences = chosen_sequences(dataset, first, last)
    if (head := next(sequences, None)) is None:
        raise UserError(f"there is no sequence to write from position {first} on.")

    names = _names_in_file(dataset)
    dims = {name: dataset.get_data_dim(key) for key, name in names.items()}
    labels = {
        name: dataset.labels[key] for key, name in names.items() if len(dataset.labels.get(key, ())) == dims[name]
    }
    floats = {key: dtype for key in names if (dtype := dataset.get_data_dtype(key)).startswith("float")}
    count = 0
    with HDFWriter(path, dims=dims, labels=labels) as writer:
        for seq in itertools.chain([head], sequences):
            writer.add(
                seq.seq_tag, {name: np.asarray(seq.features[key], floats.get(key)) for key, name in names.items()}
            )
            count += 1
    dataset.finish_epoch(free_resources=True)
    return count


def chosen_sequences(dataset: Dataset, first: int, last: int) -> Iterator[DatasetSeq]:
    """Those of the current epoch from position `first` to `last`. A negative `last` means no end."""
    with located(f"dataset {dataset.name!r}"):
        # Streams cannot jump, and some make each sequence from the state that the one before has left.
        start = first if dataset.have_get_corpus_seq() else 0
        stop = None if last < 0 else max(last + 1 - start, 0)
        # Called through the class, because a user's subclass may keep its data under that name.
        yield from itertools.islice(Dataset.sequences(dataset, start), first - start, stop)


def _names_in_file(dataset: Dataset) -> dict[str, str]:
    """As in RETURNN: the only key that is no target becomes "data", and a target named "data" becomes "classes"."""
    names = {key: key for key in dataset.get_data_keys() if key not in _TRANSCRIPT_KEYS}
    if left_out := [key for key in dataset.get_data_keys() if key not in names]:
        _log.info("leaving out the transcripts in %s.", left_out)
    inputs = [key for key in names if key not in dataset.get_target_list()]
    if "data" in names and "data" not in inputs and "classes" not in names:
        names["data"] = "classes"
    if len(inputs) == 1 and "data" not in names.values():
        names[inputs[0]] = "data"
    for key, name in names.items():
        if key != name:
            _log.info("the key %r becomes %r.", key, name)
    return names
