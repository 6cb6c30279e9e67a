"""Compare the tags and data of every ordering and combinator with RETURNN's, over five epochs.

With --record, RETURNN's results replace those that the tests check against. The exit status is 1 if any case differs.
"""

from __future__ import annotations

import argparse
import importlib.metadata
import json
import logging
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[2] / "tests/datasets/combinators"))

import parity_cases
from parity_cases import EPOCHS, RECORDING, fingerprint, read_epoch, read_epoch_in_bulk
from timing import print_table

from returnn_tf.base.outputs import write_text
from returnn_tf.base.process import redirected_descriptor

Epochs = list[list[tuple[str, dict[str, Any]]]]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", metavar="TEXT", help="run the cases whose names hold this text")
    parser.add_argument("--record", action="store_true", help=f"write RETURNN's results to {RECORDING.name}")
    arguments = parser.parse_args()
    logging.getLogger("returnn_tf").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder:
        parity_cases.write_corpus(Path(folder))
        theirs, differences = compare(Path(folder), arguments.only)
    if not theirs:
        parser.error(f"no case has {arguments.only!r} in its name")
    version = importlib.metadata.version("returnn")
    print(f"Datasets against RETURNN {version}, {len(EPOCHS)} epochs each\n")
    kinds = [name.split()[0] for name in theirs]
    differing = [name.split()[0] for name in differences]
    rows = [[kind, str(kinds.count(kind)), str(differing.count(kind))] for kind in dict.fromkeys(kinds)]
    print_table(["Dataset", "Cases", "Differ"], rows)
    for name, difference in differences.items():
        print(f"{name}: {difference}")
    if arguments.record:
        kept = json.loads(RECORDING.read_text())["cases"] if arguments.only else {}
        write_text(RECORDING, json.dumps({"returnn": version, "cases": kept | theirs}, indent=1) + "\n")
    return 1 if differences else 0


def compare(folder: Path, only: str) -> tuple[dict[str, str], dict[str, str]]:
    """RETURNN's fingerprints, and how ours differ, by case."""
    # Not at the top: each of RETURNN's workers imports this file, and would load TensorFlow with it.
    import returnn.datasets.postprocessing

    from returnn_tf.compat.modules import datasets__postprocessing
    from returnn_tf.datasets import init_dataset

    our_cases = parity_cases.cases(folder, datasets__postprocessing)
    fingerprints, differences = {}, {}
    for name, spec in parity_cases.cases(folder, returnn.datasets.postprocessing).items():
        if only not in name:
            continue
        with open(os.devnull, "w") as nowhere, redirected_descriptor(1, nowhere.fileno()):
            expected = read_all(their_dataset(spec), read_epoch)
        fingerprints[name] = fingerprint(expected)
        for read in (read_epoch, read_epoch_in_bulk):
            found = read_all(init_dataset(our_cases[name]), read)
            if fingerprint(found) != fingerprints[name]:
                differences[name] = f"{read.__name__}, {first_difference(expected, found)}"
    return fingerprints, differences


def their_dataset(spec: dict[str, Any]) -> Any:
    import returnn.datasets.meta

    if spec["class"] != "CombinedDataset":
        return returnn.datasets.init_dataset(spec)
    # Their init_dataset tries an empty epoch, which fails for this class with sampling sizes or streams.
    dataset = returnn.datasets.meta.CombinedDataset(**{key: spec[key] for key in spec if key != "class"})
    # It takes the sizes of its datasets to be 0 until it has been through them once. We use them from the start.
    read_epoch(dataset, 1)
    return dataset


def read_all(dataset: Any, read: Callable[..., Any]) -> Epochs:
    epochs = [read(dataset, epoch) for epoch in EPOCHS]
    dataset.finish_epoch(free_resources=True)
    return epochs


def first_difference(expected: Epochs, found: Epochs) -> str:
    for epoch, theirs, ours in zip(EPOCHS, expected, found, strict=True):
        for position, pair in enumerate(zip(theirs, ours, strict=False)):
            if fingerprint([pair[:1]]) != fingerprint([pair[1:]]):
                return f"epoch {epoch}, sequence {position}: RETURNN has {pair[0]}, we have {pair[1]}"
        if len(theirs) != len(ours):
            return f"epoch {epoch}: RETURNN has {len(theirs)} sequences, we have {len(ours)}"
    raise AssertionError("the fingerprints differ, but no sequence does")


if __name__ == "__main__":
    sys.exit(main())
