"""Average the parameters of several checkpoints. Integers, such as the step, are those of the last one."""

from __future__ import annotations

import argparse
import glob
import os
import re
import tempfile
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from returnn_tf.base import UserError
from returnn_tf.base.log import RESULT, log
from returnn_tf.base.outputs import reserved
from returnn_tf.cli.loading import import_tensorflow_quietly
from returnn_tf.cli.tools.common import add_overwrite_flag, position, run

if TYPE_CHECKING:
    from returnn_tf.engine.checkpoints.files import Checkpoint

__all__ = ["main"]


def main(words: Sequence[str] | None = None, prog: str | None = None) -> int:
    parser = argparse.ArgumentParser(prog=prog, description=__doc__)
    parser.add_argument(
        "--checkpoints", nargs="+", default=[], help="their prefixes or files, apart or joined by commas"
    )
    parser.add_argument("--num_last_checkpoints", type=position, help="without --checkpoints, the newest of --prefix")
    parser.add_argument("--prefix", default="", help="put before each of --checkpoints; or the config's `model`")
    parser.add_argument("--postfix", default="", help="put after each of --checkpoints")
    default = os.path.join(tempfile.gettempdir(), "averaged.ckpt")
    parser.add_argument(
        "--output_path", default=default, help="the prefix, or the .pt file, to write (default: %(default)s)"
    )
    add_overwrite_flag(parser)
    return run(parser, _average, words)


def _average(arguments: argparse.Namespace) -> None:
    import_tensorflow_quietly()
    from returnn_tf.engine.checkpoints.files import Checkpoint
    from returnn_tf.engine.checkpoints.formats import TORCH
    from returnn_tf.engine.sample_rates import common_record

    names = [name.strip() for name in ",".join(arguments.checkpoints).split(",") if name.strip()]
    names = [arguments.prefix + name + arguments.postfix for name in names]
    names = names or _newest(arguments.prefix, arguments.num_last_checkpoints)
    checkpoints, path = [Checkpoint.named(name) for name in names], arguments.output_path
    output = Checkpoint(path.removesuffix(TORCH), TORCH) if path.endswith(TORCH) else Checkpoint(path)
    if any(output.shares_files_with(each) for each in checkpoints):
        raise UserError(f"{output.prefix!r} is one of the checkpoints to average.", where="--output_path")
    with reserved(output.prefix):
        if not arguments.overwrite:
            output.require_absent()
        values = common_record(checkpoints) | _renamed(_means(checkpoints), last := checkpoints[-1], output)
        output.save(values, last.step(), notes=_kept(last), epoch=last.stored_epoch(), replace=arguments.overwrite)
    log.log(RESULT, "wrote %s, the mean of %s.", output.name, ", ".join(each.name for each in checkpoints))


def _renamed(values: dict[str, np.ndarray], source: Checkpoint, output: Checkpoint) -> dict[str, np.ndarray]:
    """An rf model's parameters get the names that are usual in the format of `output`, if that is another."""
    from returnn_tf.engine.checkpoints.conversions import dotted_name
    from returnn_tf.engine.checkpoints.formats import BUNDLE
    from returnn_tf.frontend.lowering.backend import variable_name

    if output.ending != BUNDLE:
        return {dotted_name(name): value for name, value in values.items()}
    return values if source.ending == BUNDLE else {variable_name(name): value for name, value in values.items()}


def _kept(checkpoint: Checkpoint) -> dict[str, object]:
    """Of its notes, only the labels and the lengths of the sequences hold for an average too."""
    return {key: value for key, value in checkpoint.notes().items() if key in ("labels", "lengths")}


def _newest(prefix: str, count: int | None) -> list[str]:
    """`prefix` may also be a folder with the checkpoints of one model."""
    from returnn_tf.engine.checkpoints.files import saved_checkpoints

    if not count or not prefix:
        hint = "Give --checkpoints, or both --num_last_checkpoints and --prefix."
        raise UserError("there is nothing to average.", hint, "the command line")
    models = {prefix.removesuffix(".")}
    if os.path.isdir(prefix) and not saved_checkpoints(prefix):
        files = glob.glob(os.path.join(glob.escape(prefix), "*"))
        models = {
            match[1] for file in files if (match := re.fullmatch(r"(.*?)(\.pretrain)?\.\d{3,}\.(index|pt)", file))
        }
    if len(models) > 1:
        raise UserError(f"{prefix!r} holds the models {sorted(models)}.", "Name one of them.", "--prefix")
    saved = saved_checkpoints(next(iter(models), None))
    if len(saved) < count:
        raise UserError(f"{prefix!r} has the epochs {list(saved)}, which are fewer than {count}.", where="--prefix")
    return [checkpoint.name for checkpoint in saved.values()][-count:]


def _means(checkpoints: Sequence[Checkpoint]) -> dict[str, np.ndarray]:
    """One checkpoint is in memory at a time."""
    from returnn_tf.engine.checkpoints.formats import BUNDLE, EPOCH, STEP
    from returnn_tf.engine.sample_rates import RECORD

    sums: dict[str, np.ndarray] = {}
    first: dict[str, tuple[int, ...]] = {}
    for checkpoint in checkpoints:
        with checkpoint.arrays() as stored:
            counters = [STEP, *([] if stored.epoch is None else [EPOCH])] if checkpoint.ending == BUNDLE else []
            arrays = {name: stored[name] for name in stored if name not in (*counters, RECORD)}
        shapes = {name: array.shape for name, array in arrays.items()}
        first = first or shapes
        for name, _ in sorted(first.items() ^ shapes.items()):
            here, there = (
                f"of the shape {list(each[name])}" if name in each else "missing" for each in (shapes, first)
            )
            message = f"{name!r} is {here} here, but {there} in {checkpoints[0].prefix!r}."
            raise UserError(
                message, "Only checkpoints of one network can be averaged.", f"checkpoint {checkpoint.prefix!r}"
            )
        sums = {name: sums.get(name, 0) + x.astype(np.float64) for name, x in arrays.items() if x.dtype.kind == "f"}
    return arrays | {name: np.asarray(total / len(checkpoints), arrays[name].dtype) for name, total in sums.items()}
