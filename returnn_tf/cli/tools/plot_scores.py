"""Plot the scores and the learning rate of each epoch, for one run or for several."""

from __future__ import annotations

import argparse
import re
from collections.abc import Sequence
from typing import Any

from returnn_tf.base import UserError
from returnn_tf.base.errors import unknown
from returnn_tf.base.files import read_text, require_file
from returnn_tf.base.log import RESULT, log
from returnn_tf.base.outputs import claimed
from returnn_tf.cli.loading import import_tensorflow_quietly, load_config
from returnn_tf.cli.tools.common import add_overwrite_flag, run
from returnn_tf.cli.tools.figures import figure

__all__ = ["main"]

_RATE = "learning rate"
_COLUMNS = 3

_Curve = dict[int, float]


def main(words: Sequence[str] | None = None, prog: str | None = None) -> int:
    parser = argparse.ArgumentParser(prog=prog, description=__doc__)
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a learning-rate file, or a config that names one")
    parser.add_argument("--output", default="scores.png", help="a .png, .svg or .pdf file (default: %(default)s)")
    parser.add_argument("--keys", nargs="+", metavar="KEY", help="such as dev_score (default: all)")
    add_overwrite_flag(parser)
    return run(parser, _claim_and_plot, words)


def _claim_and_plot(arguments: argparse.Namespace) -> None:
    with claimed(arguments.output, overwrite=arguments.overwrite, inputs=arguments.runs):
        _plot(arguments)


def _plot(arguments: argparse.Namespace) -> None:
    runs = {source: _curves(source) for source in arguments.runs}
    known = list(dict.fromkeys(key for curves in runs.values() for key in curves))
    panels: dict[str, dict[str, _Curve]] = {}
    for key in dict.fromkeys([*(arguments.keys or sorted(known, key=lambda key: key == _RATE)), _RATE]):
        if key not in known:
            raise unknown("score", key, known)
        # The datasets' values of one measure, such as train_score_ctc and dev_score_ctc, share a panel.
        match = re.fullmatch(r"(.+?)_((?:score|error|loss).*)", key)
        dataset, measure = match.groups() if match else ("", key)
        for source in (source for source in runs if key in runs[source]):
            label = f"{source} {dataset}".strip() if len(runs) > 1 else dataset
            panels.setdefault(measure, {})[label] = runs[source][key]
    rows, columns = -(-len(panels) // _COLUMNS), min(len(panels), _COLUMNS)
    with figure(arguments.output, 4.5 * columns, 3.2 * rows) as picture:
        for number, (measure, curves) in enumerate(panels.items(), start=1):
            _draw(picture.add_subplot(rows, columns, number), measure, curves)
    log.log(RESULT, "wrote %s", arguments.output)


def _draw(axes: Any, measure: str, curves: dict[str, _Curve]) -> None:
    lines = [axes.plot([*curve], [*curve.values()], marker=".")[0] for curve in curves.values()]
    axes.set(title=measure, xlabel="epoch")
    axes.locator_params(axis="x", integer=True)
    axes.grid(alpha=0.3)
    if any(curves):
        axes.legend(lines, [*curves])


def _curves(source: str) -> dict[str, _Curve]:
    """The value in each epoch, by key. Epochs that only have their learning rate planned are left out."""
    import_tensorflow_quietly()
    from returnn_tf.engine.optim.learning_rate_file import History

    is_history = re.match(r"\s*(\{\s*(\d|\})|$)", read_text(source))
    path = source if is_history else load_config([source], {}).value("learning_rate_file")
    if not path:
        raise UserError("it sets no 'learning_rate_file', which would hold the scores.", where=f"config {source!r}")
    curves: dict[str, _Curve] = {}
    for epoch, data in sorted(History(str(require_file(path))).items()):
        for key, value in (data.scores and data.scores | {_RATE: data.learning_rate}).items():
            curves.setdefault(key, {})[epoch] = value
    if not curves:
        raise UserError("it has no scores yet.", where=f"learning-rate file {path!r}")
    return curves
