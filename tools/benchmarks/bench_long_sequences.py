"""The memory that training takes on one long sequence: it must be linear in the length.

A narrow rf Conformer with relative positions and dropout trains on 16, 1,000, 2,000 and 4,000 encoder frames, one step
each. A figure is the growth of the process's peak memory since the step on 16 frames.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import logging
import resource
import sys
from pathlib import Path

from timing import print_table, run_process

LENGTHS = [16, 1000, 2000, 4000]
WIDTH, LAYERS, HEADS = 64, 6, 2
VARIANTS = {"native": "Native ops", "recomputed": "With a checkpoint scope for each block", "stock": "Stock ops"}
MOST_GROWTH = 2.3  # from 2,000 frames to 4,000; quadratic memory would give 4


def peaks_in_training(variant: str, lengths: list[int]) -> list[float]:
    """The peak memory in MB after the step on each length."""
    import numpy as np

    import returnn_tf
    import returnn_tf.frontend as rf
    from returnn_tf import native_ops

    native_ops.set_enabled(variant != "stock")
    scope = rf.gradient_checkpoint_scope if variant == "recomputed" else contextlib.nullcontext
    time, width, peaks = rf.Dim(None, name="time"), rf.Dim(WIDTH, name="width"), []

    def get_model(**_: object) -> rf.Module:
        return rf.Sequential(rf.ConformerEncoderLayer(width, num_heads=HEADS) for _ in range(LAYERS))

    def train_step(*, model: rf.Sequential, extern_data: rf.TensorDict) -> None:
        x = extern_data["data"]
        for block in model:
            with scope():
                x = block(x, spatial_dim=time)
        rf.reduce_mean(rf.square(x - extern_data["data"]), axis=width).mark_as_loss("error")

    class EpochEnds(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if "train_score" in record.getMessage():
                peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000)

    logging.getLogger("returnn_tf").addHandler(EpochEnds())
    logging.getLogger("returnn_tf").setLevel(logging.INFO)
    data = [{"data": np.random.default_rng(0).normal(size=(length, WIDTH)).astype("float32")} for length in lengths]
    returnn_tf.train(
        {
            "extern_data": {"data": {"dims": [rf.batch_dim, time, width], "dtype": "float32"}},
            "train": {"class": "StaticDataset", "data": data, "partition_epoch": len(lengths)},
            "num_epochs": len(lengths),
            "batch_size": max(lengths),
            "behavior_version": 24,
            "get_model": get_model,
            "train_step": train_step,
        }
    )
    return peaks


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--child", choices=VARIANTS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        # With stock ops, the longest would take several GB.
        print(
            "peaks", json.dumps(peaks_in_training(options.child, LENGTHS[:-1] if options.child == "stock" else LENGTHS))
        )
        return 0
    rows, is_linear = [], True
    for variant in options.variants:
        output = run_process([sys.executable, Path(__file__).resolve(), "--child", variant]).output
        first, *peaks = json.loads(output.partition("peaks ")[2].splitlines()[0])
        growths = [peak - first for peak in peaks]
        cells = [f"{growth:.0f} MB" for growth in growths] + ["not run"] * (len(LENGTHS) - 1 - len(growths))
        rows.append([VARIANTS[variant], *cells, f"{growths[-1] / growths[-2]:.1f}x"])
        is_linear &= variant == "stock" or growths[-1] <= MOST_GROWTH * growths[-2]
    print_table(["Training step", *(f"{length:,} frames" for length in LENGTHS[1:]), "Last doubling"], rows)
    return int(not is_linear)


if __name__ == "__main__":
    sys.exit(main())
