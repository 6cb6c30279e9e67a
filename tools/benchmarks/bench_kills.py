"""Kill a training run at random moments, restart it each time, and compare its end with that of a straight run.

The runs save after every step, so that many kills come in the middle of a write. They are forked from this process,
which has imported TensorFlow but runs no op.
"""

from __future__ import annotations

import argparse
import collections
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from tiny_job import write_job

from returnn_tf.base.stopping import RUN_AGAIN
from returnn_tf.cli import main as run_command
from returnn_tf.cli.loading import import_tensorflow_quietly

EPOCHS = 4
LONGEST_SECONDS = 300


class Run:
    def __init__(self, config: Path, folder: Path, *words: str) -> None:
        folder.mkdir(exist_ok=True)
        self._output = folder / "output.txt"
        self._output.write_text("")
        words = str(config), "++num_epochs", str(EPOCHS), *words
        self.process = multiprocessing.get_context("fork").Process(target=self._main, args=(folder, words))
        self.process.start()

    def _main(self, folder: Path, words: list[str]) -> None:
        os.chdir(folder)
        descriptor = os.open(self._output, os.O_WRONLY)
        os.dup2(descriptor, 1)
        os.dup2(descriptor, 2)
        sys.exit(run_command(words))

    def await_network(self) -> None:
        while self.process.is_alive() and "parameters with" not in self._output.read_text():
            time.sleep(0.01)

    def end(self, number: int | None = None) -> int:
        """The exit status, after the signal `number` if one is given."""
        if number and self.process.is_alive():
            os.kill(self.process.pid, number)
        self.process.join(LONGEST_SECONDS)
        self.process.kill()
        status, output = self.process.exitcode, self._output.read_text()
        if status not in (0, RUN_AGAIN, -signal.SIGKILL) or "warning" in output.replace("warning: native", ""):
            sys.exit(f"a run ended with status {status}:\n{output}")
        return status


def result(folder: Path) -> Any:
    from returnn_tf.engine.optim.learning_rate_file import History

    scores = {epoch: (data.learning_rate, data.scores) for epoch, data in History(str(folder / "rates")).items()}
    return scores, (folder / f"model.{EPOCHS:03d}.data-00000-of-00001").read_bytes()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    import_tensorflow_quietly()
    import returnn_tf.engine  # noqa: F401 (once, for all runs)

    rng, counts = random.Random(arguments.seed), collections.Counter[str]()
    saving = "++save_interval_seconds", "1e-6"
    with tempfile.TemporaryDirectory() as name:
        config, start = write_job(root := Path(name), 60), time.monotonic()
        Run(config, root / "straight").end()
        seconds = time.monotonic() - start
        while counts["kills"] < arguments.kills:
            folder, status = root / f"killed-{counts['finished runs']}", None
            while status != 0:
                run, number = Run(config, folder, *saving), None
                if counts["kills"] < arguments.kills:
                    number = signal.SIGKILL
                    if rng.random() < 0.9:  # The other kills come while it starts.
                        run.await_network()
                        number = signal.SIGTERM if rng.random() < 0.1 else number
                    run.process.join(rng.uniform(0, seconds * 0.75))
                status = run.end(number)
                counts["kills"] += status == -signal.SIGKILL
                counts["kills during a write"] += any(folder.glob(".*.partial"))
                counts["stops by SIGTERM"] += status == RUN_AGAIN
            counts["finished runs"] += 1
            if result(folder) != result(root / "straight"):
                sys.exit(f"run {counts['finished runs']} ended with other weights or scores than the straight one.")
    print(", ".join(f"{what}: {count}" for what, count in counts.items()))
    print("Every restart succeeded, and every run ended with the straight run's weights and scores, bit for bit.")


if __name__ == "__main__":
    main()
