"""Write a config's model as a TensorFlow graph for RASR. A fresh process checks it against the model first."""

from __future__ import annotations

import argparse
import json
from collections.abc import Sequence

from returnn_tf.base.log import RESULT, log
from returnn_tf.cli.loading import load_config
from returnn_tf.cli.tools.common import add_overwrite_flag, run

__all__ = ["TASK", "main"]

TASK = "compile_tf_graph.py"
"""What a config sees as its `task`. Many build their network for recognition unless that is "train"."""


def main(words: Sequence[str] | None = None, prog: str | None = None) -> int:
    parser = argparse.ArgumentParser(prog=prog, description=__doc__)
    add = parser.add_argument
    add("config")
    add("--epoch", type=epoch, help="whose network to take, with get_network or pretrain (default: the last)")
    add("--train", type=int, choices=[0, 1, -1], default=0, help="the train flag; -1 makes it a placeholder")
    add("--eval", type=int, choices=[0, 1], default=0, help="build the losses")
    add("--search", type=int, choices=[0, 1], default=0, help="build the beam search")
    add("--device", choices=["cpu", "gpu"], default="cpu", help="what to optimize for")
    add("--verbosity", type=int, default=4)
    add("--summaries_tensor_name", metavar="NAME", help="a name for the merged summaries")
    add("--rec_step_by_step", metavar="LAYER", help="the decoder that the caller is to run step by step")
    add("--rec_step_by_step_output_file", metavar="FILE", help="for its description as JSON, which is else printed")
    add("--update_i_in_graph", action="store_true", help="keep the variable i at the number of steps taken")
    add("--output_file", metavar="FILE", help="ending in .meta, .metatxt, .pb, .pbtxt or .logdir")
    add("--output_file_model_params_list", metavar="FILE", help="for the names of the parameters")
    add("--output_file_state_vars_list", metavar="FILE", help="for the names of the state variables")
    add_overwrite_flag(parser)
    return run(parser, _compile, words)


def epoch(text: str) -> int:
    """The type of a flag that counts from 1."""
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def _compile(arguments: argparse.Namespace) -> None:
    config = load_config([arguments.config], {"task": TASK, "device": arguments.device})
    from returnn_tf.export.exporter import run_export  # TensorFlow is now loaded, quietly.
    from returnn_tf.export.rasr import GraphOptions, OutputFiles, RasrExporter

    options = GraphOptions(
        epoch=arguments.epoch,
        train=None if arguments.train < 0 else bool(arguments.train),
        losses=bool(arguments.eval),
        search=bool(arguments.search),
        for_cpu=arguments.device == "cpu",
        summaries_name=arguments.summaries_tensor_name,
        decoder=arguments.rec_step_by_step,
        update_i=arguments.update_i_in_graph,
    )
    files = OutputFiles(
        arguments.output_file,
        arguments.rec_step_by_step_output_file,
        arguments.output_file_model_params_list,
        arguments.output_file_state_vars_list,
        overwrite=arguments.overwrite,
    )
    exporter = RasrExporter(config, options, files)
    difference, built = run_export(exporter), exporter.built
    if built.description and not files.description:
        print(json.dumps(built.description, indent=2, sort_keys=True))
    sizes = len(built.meta.graph_def.node), len(built.params), len(built.state_vars)
    log.info("the graph has %d ops, %d parameters and %d state variables.", *sizes)
    log.log(RESULT, "checked in a fresh process: the largest difference from the model is %.2g.", difference)
    if exporter.rasr_texts:
        log.log(RESULT, "for RASR: %s", ", ".join(exporter.rasr_texts))
    if built.libraries:
        log.log(RESULT, "required-libraries = %s", ":".join(built.libraries))
    log.log(RESULT, "%s", f"wrote {files.graph}" if files.graph else "there is no --output_file, so it is not written.")
