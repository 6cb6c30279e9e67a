"""Copy and list the op libraries that RASR must load. They were built when returnn-tf was installed."""

from __future__ import annotations

import argparse
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from returnn_tf.base import UserError
from returnn_tf.base.log import RESULT, log
from returnn_tf.base.outputs import atomic_path, claimed, write_text
from returnn_tf.cli.loading import import_tensorflow_quietly, load_config
from returnn_tf.cli.tools.common import add_overwrite_flag, run
from returnn_tf.cli.tools.compile_tf_graph import TASK

__all__ = ["main"]


def main(words: Sequence[str] | None = None, prog: str | None = None) -> int:
    parser = argparse.ArgumentParser(prog=prog, description=__doc__)
    add = parser.add_argument
    add("--config", metavar="FILE", help="list what the graphs of this config need")
    add("--native_op", metavar="NAME", help="list what does the work of this op of RETURNN, such as NativeLstm2")
    add("--blas_lib", metavar="PATH", help="has no effect: the ops use no BLAS")
    add("--search_for_numpy_blas", action="store_true", help="has no effect")
    add("--no_search_for_numpy_blas", action="store_false", dest="search_for_numpy_blas")
    add("--verbosity", type=int, default=4)
    add("--output_file", metavar="FILE", help="for the paths, one in each line, of copies in the folder FILE.libraries")
    add_overwrite_flag(parser)
    return run(parser, _list_libraries, words)


def _list_libraries(arguments: argparse.Namespace) -> None:
    if not arguments.config and not arguments.native_op:
        raise UserError("nothing is asked for.", "Give --config or --native_op.", "the command line")
    for flag in ("blas_lib", "search_for_numpy_blas"):
        if getattr(arguments, flag):
            log.warning("--%s has no effect: the ops use no BLAS library.", flag)
    # A job manager may run this again after an interruption, and then finds the same files.
    rules = {"overwrite": arguments.overwrite, "inputs": arguments.config, "may_repeat": True}
    with claimed(arguments.output_file, **rules):
        libraries = _libraries(arguments)
        if not libraries:
            log.log(RESULT, "no library is needed: TensorFlow's own ops do the work.")
        if not arguments.output_file:
            for installed in dict.fromkeys(libraries.values()):
                log.log(RESULT, "the library is installed as %s. For a copy, give --output_file.", installed)
            return
        # i6_core's CompileNativeOpJob moves whatever is listed, so that must not be the installed library.
        copies = {
            Path(os.path.abspath(f"{arguments.output_file}.libraries"), name): libraries[name] for name in libraries
        }
        for copy, installed in copies.items():
            with claimed(copy, **rules), atomic_path(copy) as partial:
                shutil.copy(installed, partial)
            log.log(RESULT, "%s", copy)
        write_text(arguments.output_file, "".join(f"{copy}\n" for copy in copies))


def _libraries(arguments: argparse.Namespace) -> dict[str, str]:
    """The installed library for each copy's file name."""
    import_tensorflow_quietly()
    from returnn_tf.export.rasr.libraries import libraries_for_config, libraries_for_op

    libraries = libraries_for_op(arguments.native_op) if arguments.native_op else {}
    if arguments.config:
        needed = libraries_for_config(load_config([arguments.config], {"task": TASK, "device": "cpu"}))
        libraries |= {Path(path).name: path for path in needed if path not in libraries.values()}
    return libraries
