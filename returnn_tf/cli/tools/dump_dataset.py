"""Show, save, plot or measure the sequences of a dataset."""

from __future__ import annotations

import argparse
import io
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack

import numpy as np

from returnn_tf.base.errors import UserError, located, unknown
from returnn_tf.base.log import RESULT, log
from returnn_tf.base.moments import Moments
from returnn_tf.base.outputs import atomic_path, claimed, write_text
from returnn_tf.cli.tools.common import SOURCE_HELP, add_overwrite_flag, open_dataset, position, run
from returnn_tf.datasets import Dataset, DatasetSeq, Vocabulary
from returnn_tf.datasets.hdf.dumping import chosen_sequences

__all__ = ["main"]

_Seqs = Iterable[DatasetSeq]
_LIST_NAMES = {"dump_tag": "seq-tags.txt", "dump_seq_len": "seq-lens.txt"}


def main(words: Sequence[str] | None = None, prog: str | None = None) -> int:
    parser = argparse.ArgumentParser(prog=prog, description=__doc__)
    add = parser.add_argument
    add("source", help=SOURCE_HELP)
    add("--dataset", help="which dataset of the config (default: train)")
    add("--epoch", type=int, default=1)
    add("--startseq", type=position, default=0, help="the first position")
    add("--endseq", type=int, default=10, help="the last position, or -1 for all (default: 10)")
    add("--seqtags", nargs="+", metavar="TAG", help="the sequences to take, in place of the epoch's")
    add("--get_num_seqs", action="store_true", help="only count the sequences of the epoch")
    add("--type", default="stdout", choices=_OUTPUTS, help="what to do with each sequence (default: stdout)")
    add("--key", default="data", help="the data key to plot, save as 'data' or take statistics of")
    add("--stdout_limit", type=float, default=300, help="shorten arrays of more values than this; inf for never")
    add("--stdout_as_bytes", action="store_true", help="show arrays of uint8 as bytes")
    add("--dump_prefix", default="/tmp/returnn.dump-dataset.", help="how the names of written files start")
    add("--dump_postfix", default=".txt.gz", help="how the names of the files of type numpy end")
    add("--stats", action="store_true", help="show the mean and standard deviation of each feature")
    add("--dump_stats", metavar="PREFIX", help="save those to PREFIX.mean.txt and PREFIX.std_dev.txt")
    add("--verbosity", type=int, default=4)
    add_overwrite_flag(parser)
    return run(parser, _claim_and_dump, words)


def _claim_and_dump(arguments: argparse.Namespace) -> None:
    """Files of single sequences are claimed when their turn comes."""
    paths = [*_stats_paths(arguments)] if arguments.dump_stats else []
    paths += [_list_path(arguments)] if arguments.type in _LIST_NAMES else []
    with ExitStack() as claims:
        for path in () if arguments.get_num_seqs else paths:
            claims.enter_context(_claimed(path, arguments))
        _dump(arguments)


def _claimed(path: str, arguments: argparse.Namespace) -> AbstractContextManager[None]:
    return claimed(path, overwrite=arguments.overwrite, inputs=arguments.source)


def _stats_paths(arguments: argparse.Namespace) -> tuple[str, str]:
    return f"{arguments.dump_stats}.mean.txt", f"{arguments.dump_stats}.std_dev.txt"


def _list_path(arguments: argparse.Namespace) -> str:
    return arguments.dump_prefix + _LIST_NAMES[arguments.type]


def _dump(arguments: argparse.Namespace) -> None:
    dataset = open_dataset(arguments.source, arguments.dataset)
    dataset.init_seq_order(arguments.epoch, seq_list=arguments.seqtags)
    if arguments.get_num_seqs:
        print(f"num_seqs: {_count(dataset)}")
    else:
        if arguments.key not in dataset.get_data_keys():
            with located("--key"):
                raise unknown("data key", arguments.key, dataset.get_data_keys())
        last = -1 if arguments.seqtags else arguments.endseq
        seqs = _measured(chosen_sequences(dataset, arguments.startseq, last), arguments)
        _OUTPUTS[arguments.type](seqs, dataset, arguments)
    dataset.finish_epoch(free_resources=True)


def _count(dataset: Dataset) -> int:
    try:
        return dataset.num_seqs
    except NotImplementedError:
        return sum(1 for _ in chosen_sequences(dataset, 0, -1))


def _measured(seqs: _Seqs, arguments: argparse.Namespace) -> Iterator[DatasetSeq]:
    """Pass the sequences on, and at their end report the statistics."""
    lengths: dict[str, Moments] = defaultdict(Moments)
    values = Moments() if arguments.stats or arguments.dump_stats else None
    for seq in seqs:
        for key, length in seq.num_frames.items():
            lengths[key].add(length)
        if values:
            values.add(_numbers(seq, arguments.key))
        yield seq
    if not lengths:
        raise UserError(f"there is no sequence from position {arguments.startseq} on.")
    for key, moments in lengths.items():
        log.log(RESULT, "lengths of %r in %d sequences: %s", key, moments.count, moments)
    if values:
        log.log(RESULT, "values of %r in %d frames: %s", arguments.key, values.count, values)
    if values and arguments.dump_stats:
        for path, array in zip(_stats_paths(arguments), (values.mean, values.std_dev), strict=True):
            _save(path, array)


def _numbers(seq: DatasetSeq, key: str) -> np.ndarray:
    """A vector or a matrix: further axes become rows."""
    data = np.atleast_1d(seq.features[key])
    if data.dtype.kind not in "biuf":
        raise UserError(f"{key!r} holds text, not numbers.", "Choose another --key.", f"sequence {seq.seq_tag!r}")
    return data.reshape(-1, data.shape[-1]) if data.ndim > 2 else data


def _save(path: str, array: np.ndarray) -> None:
    text = io.StringIO()
    np.savetxt(text, np.atleast_1d(array), "%.18e" if array.dtype.kind == "f" else "%d")
    write_text(path, text.getvalue())


# The values of --type


def _print_data(seqs: _Seqs, dataset: Dataset, arguments: argparse.Namespace) -> None:
    labelled = filter(dataset.can_serialize_data, filter(dataset.is_data_sparse, dataset.get_data_keys()))
    vocabs = {key: Vocabulary.create_vocab_from_labels(dataset.labels[key]) for key in labelled}
    for seq in seqs:
        print(f"seq {seq.seq_idx} tag: {seq.seq_tag}")
        for key, data in seq.features.items():
            if arguments.stdout_as_bytes and data.dtype == np.uint8:
                text = repr(data.tobytes())
            else:
                text = np.array2string(data, threshold=int(min(arguments.stdout_limit, sys.maxsize)))
            with located(f"sequence {seq.seq_tag!r}, key {key!r}"):
                words = f" ({vocabs[key].serialize_labels(data)!r})" if key in vocabs else ""
            print(f"seq {seq.seq_idx} {key}: {text}{words}")


def _print_tags(seqs: _Seqs, *_: object) -> None:
    for seq in seqs:
        print(f"seq {seq.seq_idx} tag: {seq.seq_tag}")


def _print_shapes(seqs: _Seqs, *_: object) -> None:
    for seq in seqs:
        print(f"seq {seq.seq_idx} shapes:", {key: data.shape for key, data in seq.features.items()})


def _write_tags(seqs: _Seqs, _: Dataset, arguments: argparse.Namespace) -> None:
    write_text(path := _list_path(arguments), "".join(f"{seq.seq_tag}\n" for seq in seqs))
    log.log(RESULT, "wrote %s.", path)


def _write_lengths(seqs: _Seqs, _: Dataset, arguments: argparse.Namespace) -> None:
    entries = "".join(f"{seq.seq_tag!r}: {seq.num_frames[arguments.key]},\n" for seq in seqs)
    write_text(path := _list_path(arguments), f"{{\n{entries}}}\n")
    log.log(RESULT, "wrote %s.", path)


def _write_arrays(seqs: _Seqs, dataset: Dataset, arguments: argparse.Namespace) -> None:
    targets = [key for key in dataset.get_target_list() if dataset.get_data_dtype(key) != "string"]
    for seq in seqs:
        for name, key in ({"data": arguments.key} | {f"targets.{key}": key for key in targets}).items():
            with _claimed(path := f"{arguments.dump_prefix}{seq.seq_idx}.{name}{arguments.dump_postfix}", arguments):
                _save(path, _numbers(seq, key))
    log.log(RESULT, "wrote %s*%s.", arguments.dump_prefix, arguments.dump_postfix)


def _plot(seqs: _Seqs, _: Dataset, arguments: argparse.Namespace) -> None:
    """In a window, or without a display into PNG files."""
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise UserError("plots need matplotlib.", "pip install matplotlib") from error
    for seq in seqs:
        data = _numbers(seq, arguments.key)
        figure, axes = pyplot.subplots(figsize=(10, 4), layout="constrained")
        if data.ndim == 2 and data.shape[1] > 1:
            figure.colorbar(axes.imshow(data.T, origin="lower", aspect="auto", interpolation="nearest"))
        else:
            axes.plot(data)
        axes.set_title(seq.seq_tag, parse_math=False)
        axes.set(xlabel="frame", ylabel=arguments.key)
        if pyplot.get_backend().lower() == "agg":
            path = f"{arguments.dump_prefix}{seq.seq_idx}.{arguments.key}.png"
            with _claimed(path, arguments), atomic_path(path) as partial:
                figure.savefig(partial, format="png")
            log.log(RESULT, "wrote %s.", path)
        else:
            pyplot.show()
        pyplot.close(figure)


def _only_read(seqs: _Seqs, *_: object) -> None:
    for _seq in seqs:
        pass


_OUTPUTS: dict[str, Callable[[_Seqs, Dataset, argparse.Namespace], None]] = {
    "stdout": _print_data,
    "print_tag": _print_tags,
    "print_shape": _print_shapes,
    "dump_tag": _write_tags,
    "dump_seq_len": _write_lengths,
    "numpy": _write_arrays,
    "plot": _plot,
    "null": _only_read,
}
