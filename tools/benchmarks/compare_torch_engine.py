#!/usr/bin/env python3
"""Train small rf models with `backend = "torch"` here and in RETURNN, and compare the weights and the scores.

Each side also goes on from the other's first epoch, with that one's `.pt` and `.opt.pt` files. This needs the extra
`bench`, and PyTorch. With --record, RETURNN's results replace those that the tests compare with.
"""

from __future__ import annotations

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[2] / "tests" / "support"))
from torch_cases import CASES, RECORDINGS, config_of

TOLERANCE = 1e-4
RESUMED_IN_TESTS = "recipe"


def train_in(side: str, folders: list[str]) -> None:
    """Each training gets a fork of this process, which has imported what takes long."""
    if side == "returnn":
        import returnn.torch.engine  # noqa: F401
        import torch._dynamo  # noqa: F401
        from returnn.__main__ import main

        for folder in folders:
            if not (child := os.fork()):
                os.chdir(folder)
                main(["rnn.py", "my.config"])
                return
            if os.waitpid(child, 0)[1]:
                sys.exit(f"RETURNN failed in {folder}")
    else:
        import returnn_tf

        for folder in folders:
            os.chdir(folder)
            returnn_tf.train("my.config")


def train(side: str, folders: list[Path]) -> None:
    command = [sys.executable, __file__, "--side", side, *map(str, folders)]
    run = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)
    if run.returncode:
        sys.exit(run.stdout[-6000:])


def results(folder: Path) -> dict[str, Any]:
    """The weights after the last epoch, and the scores of all epochs."""
    from returnn_tf.engine.checkpoints.files import saved_checkpoints
    from returnn_tf.engine.optim.learning_rate_file import History

    *_, last = saved_checkpoints(str(folder / "model")).values()
    with last.arrays() as stored:
        weights = {name: stored[name].tolist() for name in stored}
    return {
        "weights": weights,
        "scores": {str(n): data.scores for n, data in History(str(folder / "rates")).items() if data.scores},
    }


def difference(ours: Any, theirs: Any) -> float:
    """The greatest one between two nests of numbers, relative for those above 1. With other keys it is infinite."""
    if not isinstance(ours, dict):
        return float(np.max(np.abs(np.subtract(ours, theirs)) / np.maximum(np.abs(theirs), 1)))
    return max(difference(ours[key], theirs[key]) for key in ours) if ours.keys() == theirs.keys() else np.inf


def new_run(folder: Path, case: str, first_epoch_of: Path | None = None) -> Path:
    folder.mkdir(parents=True)
    (folder / "my.config").write_text(config_of(case))
    if first_epoch_of:
        for name in ("model.001.pt", "model.001.opt.pt"):
            shutil.copy(first_epoch_of / name, folder)
        (folder / "rates").write_text((first_epoch_of / "rates").read_text().partition("\n2: ")[0] + "\n}\n")
    return folder


def compare(root: Path, cases: list[str], records: bool) -> bool:
    sides = "returnn", "returnn_tf"
    # A resumed run calls the hooks once more, and RETURNN's other engine saves no optimizer.
    resumable = [case for case in cases if case not in ("hooks", "tensorflow")]
    first = {case: new_run(root / "returnn" / case, case) for case in cases}
    for case in resumable:  # RETURNN would delete the optimizer's file of the first epoch.
        with (first[case] / "my.config").open("a") as file:
            file.write("apply_cleanup_old_models_to_optim_states = True\n")
    train("returnn", list(first.values()))
    resumed = [new_run(root / "resumed by returnn_tf" / case, case, first[case]) for case in resumable]
    train("returnn_tf", [*(new_run(root / sides[1] / case, case) for case in cases), *resumed])
    train("returnn", [new_run(root / "resumed by returnn" / case, case, root / sides[1] / case) for case in resumable])

    expected, worst = {case: results(folder) for case, folder in first.items()}, 0.0
    runs = "returnn_tf", "resumed by returnn_tf", "resumed by returnn"
    print("The greatest difference from RETURNN's unbroken run, in the weights / in the scores:")
    print(f"{'':12}", *(f"{run:>22}" for run in runs))
    for case in cases:
        found = [results(root / run / case) for run in runs if (root / run / case).exists()]
        gaps = [[difference(each[part], expected[case][part]) for part in ("weights", "scores")] for each in found]
        print(f"{case:12}", *(f"{weights:12.1e} / {scores:7.1e}" for weights, scores in gaps))
        worst = max(worst, np.max(gaps))
    if records:
        RECORDINGS.mkdir(exist_ok=True)
        for case in cases:
            rounded = json.loads(json.dumps(expected[case]), parse_float=lambda text: round(float(text), 6))
            (RECORDINGS / f"{case}.json").write_text(json.dumps(rounded, sort_keys=True) + "\n")
        for name in ("model.001.pt", "model.001.opt.pt") if RESUMED_IN_TESTS in cases else ():
            shutil.copy(first[RESUMED_IN_TESTS] / name, RECORDINGS)
    return bool(worst < TOLERANCE)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"by default all: {', '.join(CASES)}")
    parser.add_argument("--record", action="store_true")
    parser.add_argument("--keep", type=Path, help="a new folder to work in, which stays")
    parser.add_argument("--side", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.side:
        train_in(arguments.side, arguments.cases)
        return 0
    with tempfile.TemporaryDirectory() as scratch:
        root = (arguments.keep or Path(scratch)).absolute()
        return 0 if compare(root, arguments.cases or list(CASES), arguments.record) else 1


if __name__ == "__main__":
    sys.exit(main())
