"""Train for 50 epochs of batches whose shapes keep changing, and watch for new traces and for growing memory.

oneDNN is off unless `TF_ENABLE_ONEDNN_OPTS=1` is set. It keeps a kernel for each shape that it meets, and a small leak
would hide behind the growth of that cache.
"""

from __future__ import annotations

import argparse
import logging
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from timing import print_table
from tiny_job import write_job

from returnn_tf.cli.loading import load_config

SEQS_PER_STEP = 2.5
TOLERATED_MEGABYTES = 5


class Sample(NamedTuple):
    graphs: int
    megabytes: float
    cpu_seconds: float


class Sampler(logging.Handler):
    """Takes a sample whenever an epoch's evaluation has been logged."""

    def __init__(self) -> None:
        import tensorflow as tf

        super().__init__()
        self.samples: list[Sample] = []
        self._graphs, make_graph = 0, tf.Graph.__init__

        def make_and_count(graph: tf.Graph) -> None:
            self._graphs += 1
            make_graph(graph)

        tf.Graph.__init__ = make_and_count  # Every trace makes a graph.

    def emit(self, record: logging.LogRecord) -> None:
        if ": dev_score" in record.getMessage() and record.levelno > logging.INFO:
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            self.samples.append(Sample(self._graphs, pages * os.sysconf("SC_PAGE_SIZE") / 1e6, time.process_time()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=50)
    parser.add_argument("--steps", type=int, default=21_000, help="about this many in all")
    arguments = parser.parse_args()
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        path = write_job(Path(folder), round(arguments.steps / arguments.epochs * SEQS_PER_STEP))
        config = load_config([path], {"num_epochs": str(arguments.epochs)})
        from returnn_tf.base.log import RESULT, log
        from returnn_tf.engine import run_task
        from returnn_tf.engine.optim.learning_rate_file import History

        log.addHandler(sampler := Sampler())
        sampler.setLevel(RESULT)
        log.setLevel(RESULT)
        run_task(config)
        steps = [
            data.meta["global_train_step"] + data.meta["epoch_num_train_steps"] for data in History("rates").values()
        ]
    samples, settled = sampler.samples, arguments.epochs // 5
    shown = sorted({0, settled, *range(9, arguments.epochs, 10), arguments.epochs - 1})
    rows = [[str(n + 1), f"{steps[n]:,}", str(samples[n].graphs), f"{samples[n].megabytes:.1f}"] for n in shown]
    print_table(["Epoch", "Steps", "Graphs traced", "Resident MB"], rows)
    first, last = samples[0], samples[-1]
    print(f"{(last.cpu_seconds - first.cpu_seconds) / (steps[-1] - steps[0]) * 1e3:.2f} ms of CPU time a step")
    if last.graphs > first.graphs or last.megabytes - samples[settled].megabytes > TOLERATED_MEGABYTES:
        sys.exit("It traced again, or its memory grew.")


if __name__ == "__main__":
    main()
