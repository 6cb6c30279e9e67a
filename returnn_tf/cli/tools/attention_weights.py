"""Write the attention weights of a decoder, or any other layers of its unit, as arrays or as pictures."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path

from returnn_tf.base import UserError
from returnn_tf.base.literals import parse_literal
from returnn_tf.cli.loading import load_config
from returnn_tf.cli.tools.common import add_overwrite_flag, position, run

__all__ = ["main"]


def main(words: Sequence[str] | None = None, prog: str | None = None) -> int:
    parser = argparse.ArgumentParser(prog=prog, description=__doc__)
    add = parser.add_argument
    add("config_file")
    add("--epoch", type=position, help="by default the newest")
    add("--device", help="cpu or gpu")

    add = parser.add_argument_group("the layers").add_argument
    add("--rec_layer", default="output", help="the decoder (default: %(default)s)")
    add("--layers", action="append", help="a layer of its unit; may be repeated (default: att_weights)")
    add("--enc_layer", help="no effect: the weights have their own lengths")
    add("--do_search", action="store_true", help="follow the best hypothesis, and not the target")
    add("--beam_size", type=position, help="for --do_search (default: the config's)")
    add("--train_flag", action="store_true", help="run the network as in training")
    add("--dropout", type=float, help="the same, with this in place of each dropout rate")

    add = parser.add_argument_group("the sequences").add_argument
    add("--data", default="train", help="train (default), dev, eval, config:EXPRESSION, or HDF files")
    add("--seq_list", action="append", metavar="TAG", help="only this sequence; may be repeated")
    add("--num_seqs", type=int, default=-1, help="stop after so many")
    add("--min_seq_len", default="0", help="skip shorter ones: a number, or a dict of data key to one")
    add("--batch_size", type=position, default=5000)
    add("--reset_partition_epoch", type=position, default=1, help="0 keeps the config's")
    add("--reset_seq_ordering", default="sorted_reverse", help="'' keeps the config's")
    add("--reset_epoch_wise_filter", default="None", help="a dict in place of the config's, which is not applied")

    add = parser.add_argument_group("the output").add_argument
    add("--output_format", default="npy", choices=["npy", "png", "hdf"])
    add("--dump_dir", type=Path, help="the folder for npy and png")
    add("--output_file", help="the file for hdf")
    add_overwrite_flag(parser)
    return run(parser, _dump, words)


def _dump(arguments: argparse.Namespace) -> None:
    is_hdf = arguments.output_format == "hdf"
    if not (arguments.output_file if is_hdf else arguments.dump_dir):
        flag = "--output_file" if is_hdf else "--dump_dir"
        raise UserError(f"the format {arguments.output_format!r} needs {flag}.", where="the command line")
    if is_hdf and len(arguments.layers or ()) > 1:
        raise UserError("an HDF file holds one of --layers.", where="the command line")
    for flag in ("min_seq_len", "reset_epoch_wise_filter"):
        setattr(arguments, flag, parse_literal(getattr(arguments, flag), f"--{flag}"))
    config = load_config([arguments.config_file], {})
    config.set("task", "eval")
    config.update({"load_epoch": arguments.epoch, "load": None} if arguments.epoch else {})
    config.update({"device": arguments.device} if arguments.device else {})
    from returnn_tf.cli.tools.attention_files import write_weights

    write_weights(config, arguments)
