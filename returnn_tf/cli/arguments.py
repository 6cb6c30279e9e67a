"""The grammar of the command line."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from typing import NoReturn

from returnn_tf import __version__
from returnn_tf.base import UserError
from returnn_tf.base.command_line import FLAGS, OVERRIDES_HELP, split_overrides, split_settings
from returnn_tf.cli.tools import TOOLS
from returnn_tf.recipes import RECIPES

__all__ = ["add_overwrite_flag", "parse_arguments"]

_COMMANDS = """other commands (each has its own --help):
  returnn-tf summary CONFIG   list the network's layers and parameters
  returnn-tf check CONFIG     test the model in seconds, before training it
  returnn-tf launch CONFIG    train with several workers on this machine
  returnn-tf replay CONFIG    find where the NaN that stopped a run arose
  returnn-tf export CONFIG    write the trained model as a SavedModel or as ONNX
  returnn-tf transcribe MODEL turn recordings into text, subtitles or word times
  returnn-tf align MODEL      find the times of a known transcript's words
  returnn-tf doctor           describe this machine, and test and time its GPU
  returnn-tf demo NAME        train and score a ready-made model

tools:""" + "".join(f"\n  returnn-tf {name:<23}{description}" for name, description in TOOLS.items())


class _Parser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str, epilog: str = "") -> None:
        super().__init__(
            prog=f"returnn-tf {command}".strip(),
            description=f"{description}\n{OVERRIDES_HELP}",
            epilog=epilog,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}.", f"See `{self.prog} --help`. {OVERRIDES_HELP}", "the command line")


def add_overwrite_flag(parser: argparse.ArgumentParser) -> None:
    """For each command and tool that writes. Hand `arguments.overwrite` to `outputs.claimed`."""
    parser.add_argument("--overwrite", action="store_true", help="replace output files that exist already")


def _run_parser() -> _Parser:
    parser = _Parser("", "Run the task of a RETURNN config: train, eval, forward, search or compute_priors.", _COMMANDS)
    parser.add_argument("configs", nargs="+", metavar="CONFIG", help="a Python config; several are run in turn")
    add_overwrite_flag(parser)
    parser.add_argument("-V", "--version", action="version", version=f"returnn-tf {__version__}")
    flags = parser.add_argument_group("the flags of rnn.py")  # for the help alone: `split_settings` takes them out
    flags.add_argument("--config", help="one more CONFIG")
    for forms, key in FLAGS.items():
        flags.add_argument(*forms, metavar="X", help=f"++{key} X")
    parser.usage, parser.allow_abbrev = "%(prog)s CONFIG [CONFIG ...] [FLAG ...] [++key value ...]", False
    return parser


def _summary_parser() -> _Parser:
    parser = _Parser("summary", "List the layers and parameters of the training network. Needs no data or checkpoint.")
    parser.add_argument("configs", nargs="+", metavar="CONFIG")
    parser.add_argument("--epoch", type=int, metavar="N", help="the network of this epoch (default: the last)")
    parser.add_argument("--search", action="store_true", help="the network of a search, and not of training")
    parser.add_argument("--draw", metavar="FILE", help="also draw it, as .svg or for Graphviz as .dot")
    add_overwrite_flag(parser)
    forms = parser.add_mutually_exclusive_group()
    forms.add_argument("--json", action="store_true", help="print JSON, and nothing else, to stdout")
    forms.add_argument("--net-dict", action="store_true", help="print an rf model as a config with layer dicts")
    return parser


def _check_parser() -> _Parser:
    statuses = "Exit status 0: all is well. 1: there are findings. 2: the model cannot take a training step."
    parser = _Parser("check", "Test the model on its first sequences or, without a dataset, on random ones.", statuses)
    parser.add_argument("configs", nargs="+", metavar="CONFIG")
    parser.add_argument("--export", action="store_true", help="also compare the model with its SavedModel")
    parser.add_argument("--json", action="store_true", help="print JSON, and nothing else, to stdout")
    return parser


def _launch_parser() -> _Parser:
    parser = _Parser("launch", "Train or evaluate with several workers on this machine, which share out its GPUs.")
    parser.add_argument("configs", nargs="+", metavar="CONFIG")
    parser.add_argument("-n", "--workers", type=int, required=True, metavar="N", help="the number of processes")
    add_overwrite_flag(parser)
    return parser


def _replay_parser() -> _Parser:
    parser = _Parser("replay", "Run the step that a NaN stopped again, and name the first layer that is not finite.")
    parser.add_argument("configs", nargs="+", metavar="CONFIG")
    parser.add_argument("--step", metavar="PREFIX", help="a saved step, such as model.003.nan (default: the newest)")
    return parser


def _export_parser() -> _Parser:
    parser = _Parser("export", "Write the trained model as a SavedModel or as ONNX, and check that in a fresh process.")
    parser.add_argument("configs", nargs="+", metavar="CONFIG", help="or a pretrained model's name or folder")
    parser.add_argument("--output", required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument("--format", choices=["saved_model", "onnx"], default="saved_model")
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier export in that folder")
    parser.add_argument(
        "--signatures",
        type=lambda text: text.split(","),
        metavar="KIND,...",
        help="some of forward, search, step and stream (default: all that the model has)",
    )
    parser.add_argument("--native-ops", action="store_true", help="use our faster ops, and ship their library")
    parser.add_argument("--from-audio", action="store_true", help="take samples, and make the features in the graph")
    parser.add_argument("--weights", choices=["float32", "int8"], help="for ONNX: the type of the large matrices")
    parser.add_argument("--no-rasr", dest="rasr", action="store_const", const=False, help="for ONNX: no files for RASR")
    return parser


def _speech_parser(command: str, description: str, default_format: str) -> _Parser:
    parser = _Parser(command, description, "A recording that fails is reported and skipped. The exit status is then 2.")
    add = parser.add_argument
    add("model", metavar="MODEL", help="a config, or a pretrained model's name or folder")
    add("inputs", nargs="+", metavar="FILE", help="an audio or video file, a folder of them, or a corpus")
    formats = ["txt", "kaldi", "json", "ctm", "srt", "textgrid"]
    add("--format", type=str.lower, choices=formats, help=f"default: by the name of --output, or {default_format}")
    outputs = parser.add_mutually_exclusive_group()
    outputs.add_argument("--output", metavar="FILE", help="write to this file, and not to stdout")
    outputs.add_argument("--output-dir", metavar="DIR", help="write a file for each recording")
    add_overwrite_flag(parser)
    add("--allow-commands", action="store_true", help="run the shell commands that a corpus gives in place of files")
    return parser


def _transcribe_parser() -> _Parser:
    return _speech_parser("transcribe", "Transcribe recordings of any length, format and sample rate.", "txt")


def _align_parser() -> _Parser:
    parser = _speech_parser("align", "Find when each word of a known transcript is spoken.", "ctm")
    texts = parser.add_mutually_exclusive_group()
    texts.add_argument("--text", help="the transcript of one FILE (default: that of the corpus, or X.txt beside X.wav)")
    texts.add_argument("--text-file", metavar="PATH", help="a file that holds it")
    return parser


def _demo_parser() -> _Parser:
    recipes = "".join(f"\n  {name:<16}{recipe.description}" for name, recipe in RECIPES.items())
    parser = _Parser("demo", "Write a recipe's config and data, train, and score the test set.", f"recipes:{recipes}")
    parser.add_argument("name", metavar="NAME")
    parser.add_argument("--dir", help="the folder to work in (default: runs/NAME)")
    parser.add_argument("--corpus", metavar="DIR", help="your copy of the data, for a recipe that needs one")
    return parser


def _doctor_parser() -> _Parser:
    statuses = "Exit status 0: all is well. 1: a card is unusable, a library is missing, or a result is wrong."
    parser = _Parser(
        "doctor", "Print versions and devices, compare the GPU's ops with the CPU's, and time them.", statuses
    )
    parser.add_argument("--quick", action="store_true", help="use small inputs, whose times mean little")
    return parser


_SUBCOMMANDS = {
    "summary": _summary_parser,
    "check": _check_parser,
    "launch": _launch_parser,
    "replay": _replay_parser,
    "export": _export_parser,
    "transcribe": _transcribe_parser,
    "align": _align_parser,
    "demo": _demo_parser,
    "doctor": _doctor_parser,
}


def parse_arguments(words: Sequence[str]) -> argparse.Namespace:
    """The options, with `command` ("run" for a bare config) and `overrides` (the text of each ++key)."""
    rest, overrides = split_overrides(words)
    command = rest.pop(0) if rest and rest[0] in _SUBCOMMANDS else "run"
    if command == "run":
        rest, overrides = split_settings(words)
    parser = _SUBCOMMANDS.get(command, _run_parser)()
    parse = parser.parse_intermixed_args if command in ("transcribe", "align") else parser.parse_args
    arguments = parse(rest, argparse.Namespace(command=command, overrides=overrides))
    if command in ("run", "launch") and arguments.overwrite:
        overrides["overwrite_outputs"] = "True"
    return arguments
