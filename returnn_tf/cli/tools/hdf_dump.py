"""Write one epoch of any dataset to an HDF file."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from returnn_tf.base.log import RESULT, log
from returnn_tf.base.outputs import claimed
from returnn_tf.cli.tools.common import SOURCE_HELP, add_overwrite_flag, open_dataset, position, run
from returnn_tf.datasets.hdf.dumping import dump_epoch

__all__ = ["main"]


def main(words: Sequence[str] | None = None, prog: str | None = None) -> int:
    parser = argparse.ArgumentParser(prog=prog, description=__doc__)
    parser.add_argument("source", help=f"{SOURCE_HELP}; of a config, 'train' is taken")
    parser.add_argument("hdf_filename", help="the file to write; it appears only when it is complete")
    parser.add_argument("--start_seq", type=position, default=0, help="the first position to write")
    parser.add_argument("--end_seq", type=int, default=-1, help="the last position to write (default: the end)")
    parser.add_argument("--epoch", type=int, default=1)
    add_overwrite_flag(parser)
    return run(parser, _dump, words)


def _dump(arguments: argparse.Namespace) -> None:
    with claimed(arguments.hdf_filename, overwrite=arguments.overwrite, inputs=arguments.source):
        dataset, span = open_dataset(arguments.source), {"first": arguments.start_seq, "last": arguments.end_seq}
        count = dump_epoch(dataset, arguments.hdf_filename, epoch=arguments.epoch, **span)
    log.log(RESULT, "wrote %d sequences to %s.", count, arguments.hdf_filename)
