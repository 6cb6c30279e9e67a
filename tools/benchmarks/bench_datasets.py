"""Times large corpora from their files to padded batches, beside upstream RETURNN. Needs the `bench` extra.

Each measurement has a fresh process. Time and memory count from when its imports are done, and memory is the peak
up to the first batch. Ours runs through `tf.data`; upstream's batches stay NumPy arrays, which spares it a copy.
Both must give the same batches. The exit status is 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import itertools
import multiprocessing
import os
import resource
import sys
import tempfile
import time
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ["CUDA_VISIBLE_DEVICES"] = ""

import h5py
import numpy as np
from timing import print_table

BATCH_SIZE, MAX_SEQS = 4000, 200
NUM_LABELS, NUM_FEATURES = 10_000, 8
SEQS_COMPARED, SECONDS_OF_FLOW = 3000, 2
# Each with the factor by which ours must be better.
FIGURES = [
    ("first batch, s", "first_batch_seconds", ".2f", 5),
    ("memory, MB", "megabytes", ",.0f", 2),
    ("sequences a second", "seqs_per_second", ",.0f", 3),
]
# Of time and memory, from a tenth of the corpus to all of it.
MAX_GROWTH = 10
# Each side counts with the run in which its first batch came soonest.
ROUNDS = 3

Spec = dict[str, Any]
Batches = Iterator[tuple[list[str], dict[str, Any]]]
Keys = dict[str, bool]
"""For each data key, whether it is sparse."""


class Result(NamedTuple):
    first_batch_seconds: float
    megabytes: float
    seqs_per_second: float
    checksum: int


def write_text(folder: Path, num_lines: int) -> tuple[Spec, Keys]:
    """Lines of 1 to 30 words with a Zipf distribution."""
    rng, words = np.random.default_rng(0), [f"w{number}" for number in range(NUM_LABELS - 1)]
    chances = 1 / np.arange(1, NUM_LABELS)
    stream = iter(rng.choice(words, 30 * 50_000, p=chances / chances.sum()).tolist())
    pool = np.array([" ".join(itertools.islice(stream, size)) + "\n" for size in rng.integers(1, 31, 50_000)], object)
    with (folder / "corpus.txt").open("w") as file:
        for start in range(0, num_lines, len(pool)):
            file.writelines(rng.choice(pool, min(len(pool), num_lines - start)))
    (folder / "words.txt").write_text("".join(f"{word} {number}\n" for number, word in enumerate(["<s>", *words])))
    return {
        "class": "LmDataset",
        "corpus_file": str(folder / "corpus.txt"),
        "orth_symbols_map_file": str(folder / "words.txt"),
        "word_based": True,
        "seq_end_symbol": "<s>",
        "add_delayed_seq_data": True,
        "delayed_seq_data_start_symbol": "<s>",
    }, {"data": True, "delayed": True}


def write_hdf(folder: Path, num_seqs: int) -> tuple[Spec, Keys]:
    """Sequences of 1 to 30 frames, each with a label, in the layout that upstream's hdf_dump.py writes."""
    rng = np.random.default_rng(0)
    lengths = rng.integers(1, 31, num_seqs, np.int32)
    with h5py.File(folder / "corpus.hdf", "w") as file:
        file["inputs"] = rng.random((lengths.sum(), NUM_FEATURES), np.float32)
        file["targets/data/classes"] = rng.integers(0, NUM_LABELS, lengths.sum(), np.int32)
        file["targets/labels/classes"] = np.arange(NUM_LABELS).astype("S")
        file.create_group("targets/size").attrs["classes"] = NUM_LABELS, 1
        file["seqLengths"] = np.stack([lengths, lengths], axis=1)
        file["seqTags"] = np.array([f"corpus/recording/{number}" for number in range(num_seqs)], "S")
        file.attrs["inputPattSize"] = NUM_FEATURES
    return {"class": "HDFDataset", "files": [str(folder / "corpus.hdf")]}, {"data": False, "classes": True}


def ours(keys: Keys) -> Callable[[Spec], Batches]:
    import tensorflow as tf

    from returnn_tf.datasets import BatchOptions, init_dataset
    from returnn_tf.datasets.batching.feed import Feed
    from returnn_tf.tensor import Dim, Template, batch_dim

    tf.zeros(1)  # The model would have started TensorFlow's runtime.
    labels = Template([batch_dim, Dim(None)], "int32", sparse_dim=Dim(NUM_LABELS))
    features = Template([batch_dim, Dim(None), Dim(NUM_FEATURES)], "float32")
    templates = {key: labels if is_sparse else features for key, is_sparse in keys.items()}

    def batches(spec: Spec) -> Batches:
        dataset = init_dataset(spec)
        dataset.init_seq_order(1)
        for batch in Feed(dataset, templates, BatchOptions(BATCH_SIZE, MAX_SEQS)):
            yield batch.tags, batch.tensors

    return batches


def upstream(keys: Keys) -> Callable[[Spec], Batches]:
    from returnn.datasets.basic import get_dataset_class, init_dataset
    from returnn.engine.batch import batch_to_raw_dict
    from returnn.log import log
    from returnn.tensor import Tensor, TensorDict

    log.initialize(verbosity=[0])
    get_dataset_class("HDFDataset")  # This imports all its dataset modules.
    dims = {key: NUM_LABELS if is_sparse else NUM_FEATURES for key, is_sparse in keys.items()}
    extern_data = TensorDict({key: Tensor(key, dim=dims[key], sparse=keys[key]) for key in keys})

    def batches(spec: Spec) -> Batches:
        dataset = init_dataset(spec)
        dataset.init_seq_order(1)
        plan = dataset.generate_batches(
            recurrent_net=True, batch_size=BATCH_SIZE, max_seqs=MAX_SEQS, used_data_keys=set(keys)
        )
        while plan.has_more():
            arrays = batch_to_raw_dict(plan.peek_next_n(1)[0], dataset=dataset, extern_data=extern_data, data_keys=keys)
            yield list(arrays["seq_tag"]), arrays
            plan.advance(1)

    return batches


def measure(contender: Callable[[Keys], Any], spec: Spec, keys: Keys, clock: Callable[[], float]) -> Result:
    make_batches = contender(keys)
    forget_peak()
    memory_before, start = peak_megabytes(), clock()
    batches = make_batches(spec | {"seq_ordering": "laplace:.1000"})
    next(batches)
    first_batch, megabytes = clock(), peak_megabytes() - memory_before
    num_seqs = checksum = 0
    for tags, arrays in batches:
        if num_seqs < SEQS_COMPARED:
            content = b"".join([" ".join(tags).encode(), *(np.asarray(arrays[key]).tobytes() for key in keys)])
            checksum = zlib.crc32(content, checksum)
        if (num_seqs := num_seqs + len(tags)) >= SEQS_COMPARED and clock() - first_batch >= SECONDS_OF_FLOW:
            break
    return Result(first_batch - start, megabytes, num_seqs / (clock() - first_batch), checksum)


def forget_peak() -> None:
    """Without this, a small corpus hides under the peak of the imports. Only Linux can do it."""
    if sys.platform == "linux":
        Path("/proc/self/clear_refs").write_text("5")


def peak_megabytes() -> float:
    if sys.platform == "linux":
        return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1e3
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def in_fresh_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def compare(name: str, write: Callable[..., Any], size: int, clock: Callable[[], float]) -> Iterator[list[str]]:
    """Table rows. The last cell says whether the target is met."""
    with tempfile.TemporaryDirectory() as folder:
        tenth = in_fresh_process(measure, ours, *in_fresh_process(write, Path(folder), size // 10), clock)
        corpus = in_fresh_process(write, Path(folder), size)
        os.sync()  # or the first contender would share the machine with the writing
        rounds = [[in_fresh_process(measure, side, *corpus, clock) for side in (ours, upstream)] for _ in range(ROUNDS)]
    we, they = (min(results) for results in zip(*rounds, strict=True))
    if we.checksum != they.checksum:
        sys.exit(f"{name}: the batches differ from upstream's.")
    for label, field, form, target in FIGURES:
        small, our, their = (max(getattr(result, field), 1e-3) for result in (tenth, we, they))
        gain, growth = (our / their, 0) if field == "seqs_per_second" else (their / our, our / small)
        verdict = "met" if gain >= target and growth <= MAX_GROWTH else "MISSED"
        figures = [format(value, form) for value in (small, our, their)]
        yield [f"{size:,} {name}", label, *figures, f"{gain:.1f}x", f"{target}x", verdict]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1, help="a factor on the size of both corpora")
    parser.add_argument("--cpu-time", action="store_true", help="count the CPU time of all threads, on a busy machine")
    arguments = parser.parse_args()
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    rows = [
        *compare("lines of text", write_text, round(10**7 * arguments.scale), clock),
        *compare("HDF sequences", write_hdf, round(10**6 * arguments.scale), clock),
    ]
    print_table(["corpus", "figure", "ours at a tenth", "ours", "upstream", "better by", "target", ""], rows)
    return int(any(row[-1] != "met" for row in rows))


if __name__ == "__main__":
    sys.exit(main())
