"""What each command does. The engine is imported late, because it brings TensorFlow."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from returnn_tf import __version__
from returnn_tf.base import Config, UserError
from returnn_tf.base.errors import unknown
from returnn_tf.base.files import PathLike
from returnn_tf.base.log import configure
from returnn_tf.base.outputs import claimed
from returnn_tf.base.process import redirected_descriptor
from returnn_tf.cli.launching import launch
from returnn_tf.cli.loading import import_tensorflow_quietly, load_config
from returnn_tf.recipes import RECIPES

__all__ = ["COMMANDS"]


def _run(arguments: argparse.Namespace) -> None:
    config = _logged_config(arguments.configs, arguments.overrides)
    from returnn_tf.engine import run_task

    run_task(config)


def _summary(arguments: argparse.Namespace) -> None:
    if arguments.net_dict and (arguments.search or arguments.draw):
        raise UserError("--net-dict goes with neither --search nor --draw.", where="the command line")
    drawing = claimed(arguments.draw, overwrite=arguments.overwrite, inputs=arguments.configs)
    with drawing, redirect_stdout(sys.stderr), redirected_descriptor(1, 2):
        config = load_config(arguments.configs, arguments.overrides)
        from returnn_tf.engine import as_net_dict_config, summarize

        if arguments.net_dict:
            summary: Any = as_net_dict_config(config, arguments.epoch)
        else:
            summary = summarize(config, arguments.epoch, search=arguments.search)
        if arguments.draw:
            summary.draw(arguments.draw)
    print(json.dumps(summary.as_json(), indent=1) if arguments.json else summary)


def _check(arguments: argparse.Namespace) -> int:
    with redirect_stdout(sys.stderr), redirected_descriptor(1, 2):
        config = load_config(arguments.configs, arguments.overrides)
        from returnn_tf.check import check_config
        from returnn_tf.engine.devices import select_device

        select_device(config)
        report = check_config(config, export=arguments.export)
    print(json.dumps(report.as_json(), indent=1) if arguments.json else report)
    return report.exit_status


def _launch(arguments: argparse.Namespace) -> int:
    return launch(arguments.workers, arguments.configs, arguments.overrides)


def _replay(arguments: argparse.Namespace) -> int:
    config = load_config(arguments.configs, arguments.overrides)
    from returnn_tf.check.replay import replay

    has_finding, report = replay(config, arguments.step)
    print(report)
    return int(has_finding)


def _export(arguments: argparse.Namespace) -> None:
    config = _logged_config(arguments.configs, arguments.overrides)
    from returnn_tf.api import load
    from returnn_tf.engine.devices import select_device

    config.set("device", "cpu")
    select_device(config)
    load(config, task="forward").export(
        arguments.output,
        format=arguments.format,
        signatures=arguments.signatures,
        native_ops=arguments.native_ops,
        from_audio=arguments.from_audio,
        weights=arguments.weights,
        rasr=arguments.rasr,
        overwrite=arguments.overwrite,
    )


def _speech(arguments: argparse.Namespace) -> int:
    from returnn_tf.cli.transcribing import transcribe_or_align

    return transcribe_or_align(arguments)


def _demo(arguments: argparse.Namespace) -> None:
    if arguments.name not in RECIPES:
        raise unknown("recipe", arguments.name, RECIPES)
    import_tensorflow_quietly()
    folder = Path(arguments.dir or Path("runs", arguments.name))
    RECIPES[arguments.name].run(
        folder, lambda path, overrides: _logged_config([path], arguments.overrides | overrides), arguments.corpus
    )


def _doctor(arguments: argparse.Namespace) -> int:
    if arguments.overrides:
        raise UserError("doctor has no config to override.", where="the command line")
    import_tensorflow_quietly()
    from returnn_tf.check.doctor import examine

    return int(not examine(lambda line: print(line, flush=True), __version__, is_quick=arguments.quick))


def _logged_config(paths: Sequence[PathLike], overrides: Mapping[str, str]) -> Config:
    """Load the config, and from now on log as it says."""
    config = load_config(paths, overrides)
    configure(config)
    return config


COMMANDS: dict[str, Callable[[argparse.Namespace], int | None]] = {
    "run": _run,
    "summary": _summary,
    "check": _check,
    "launch": _launch,
    "replay": _replay,
    "export": _export,
    "transcribe": _speech,
    "align": _speech,
    "demo": _demo,
    "doctor": _doctor,
}
