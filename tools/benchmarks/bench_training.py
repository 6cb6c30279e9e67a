"""Training rf models, beside upstream RETURNN on PyTorch with the same config and data.

Each side runs a job twice: on one small batch, and on all its data. The difference is the time of the training itself.
The short run of the Conformer is also the row "first step". The exit status is 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import functools
import math
import pickle
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from timing import Usage, matmul_peak, print_table, run_process

SPEED_TARGET, FIRST_STEP_TARGET = 1.3, 0.8
FIRST_STEP = "Conformer, from the command to the end of the first step"
SIDES = {"returnn_tf": "tensorflow-net-dict", "returnn": "torch"}
"""The module to run, and its `backend`."""

COMMON = """#!rnn.py
import pickle

import returnn.frontend as rf
from returnn.tensor import Dim, batch_dim

behavior_version = 24
device = "cpu"
model = "./model"
num_epochs = 1
optimizer = {"class": "adamw"}
learning_rate = 1e-4
log_verbosity = 2
torch_dataloader_opts = {"num_workers": 0}


def dataset(sizes):
    with open("sequences.pickle", "rb") as file:
        return {"class": "StaticDataset", "data": pickle.load(file), "output_dim": sizes, "seq_ordering": "sorted"}
"""

CONFORMER = """
from returnn.frontend.encoder.conformer import ConformerConvSubsample, ConformerEncoder

time_dim, mel_dim = Dim(None, name="time"), Dim(80, name="mel")
text_dim, label_dim = Dim(None, name="text"), Dim(1000, name="label")
extern_data = {
    "data": {"dims": [batch_dim, time_dim, mel_dim], "dtype": "float32"},
    "classes": {"dims": [batch_dim, text_dim], "dtype": "int32", "sparse_dim": label_dim},
}
train = dataset({"data": (80, 2), "classes": (1000, 1)})
batch_size = 8000


def get_model(**_):
    channels = [Dim(32, name="first"), Dim(64, name="second"), Dim(64, name="third")]
    windows = {"filter_sizes": [(3, 3), (3, 3), (3, 3)], "strides": [(1, 1), (3, 1), (2, 1)], "pool_sizes": [(1, 2)]}
    options = {"num_layers": layer_count, "num_heads": 4, "ff_dim": Dim(1024, name="hidden")}
    subsampling = ConformerConvSubsample(mel_dim, out_dims=channels, **windows)
    network = rf.Module()
    network.encoder = ConformerEncoder(mel_dim, Dim(256, name="width"), input_layer=subsampling, **options)
    network.output = rf.Linear(network.encoder.out_dim, label_dim + 1)
    return network


def train_step(*, model, extern_data, **_):
    encoded, encoded_dim = model.encoder(extern_data["data"], in_spatial_dim=time_dim)
    dims = {"input_spatial_dim": encoded_dim, "targets_spatial_dim": text_dim}
    loss = rf.ctc_loss(logits=model.output(encoded), targets=extern_data["classes"], blank_index=1000, **dims)
    loss.mark_as_loss("ctc")
"""

LANGUAGE_MODEL = """
from returnn.frontend.decoder.transformer import TransformerDecoder

text_dim, word_dim = Dim(None, name="text"), Dim(8000, name="word")
extern_data = {"data": {"dims": [batch_dim, text_dim], "dtype": "int32", "sparse_dim": word_dim}}
train = dataset({"data": (8000, 1)})
batch_size = 2000


def get_model(**_):
    return TransformerDecoder(None, word_dim, Dim(512, name="width"), num_layers=layer_count)


def train_step(*, model, extern_data, **_):
    words = extern_data["data"]
    history = rf.shift_right(words, axis=text_dim, pad_value=0)
    logits = model(history, spatial_dim=text_dim, state=model.default_initial_state(batch_dims=[batch_dim]))[0]
    loss = rf.cross_entropy(target=words, estimated=logits, estimated_type="logits", axis=word_dim)
    loss.mark_as_loss("ce")
"""

Example = dict[str, np.ndarray]


class Job(NamedTuple):
    """`products(length, layers)` counts the multiply-adds of one sequence's forward pass."""

    name: str
    config: str
    layers: int
    num_seqs: int
    draw: Callable[[np.random.Generator], Example]
    products: Callable[[int, int], float]


def utterance(rng: np.random.Generator) -> Example:
    frames = rng.integers(400, 800)
    return {"data": rng.standard_normal((frames, 80), "float32"), "classes": rng.integers(1, 1000, frames // 24, "i4")}


def sentence(rng: np.random.Generator) -> Example:
    return {"data": rng.integers(1, 8000, rng.integers(20, 100), "i4")}


def conformer_products(length: int, layers: int) -> float:
    frames, width = length / 6, 256
    front = 9 * (length * 80 * 32 + length / 3 * 40 * 32 * 64 + frames * 40 * 64 * 64)
    layer = width * (4 * 1024 + 7 * width + 32 + 3 * frames)
    return front + frames * (layers * layer + width * (40 * 64 + 1001))


def language_model_products(length: int, layers: int) -> float:
    return length * 512 * (layers * (12 * 512 + length) + 8000)


JOBS = [
    Job("Conformer with CTC", CONFORMER, 12, 150, utterance, conformer_products),
    Job("Transformer LM", LANGUAGE_MODEL, 6, 400, sentence, language_model_products),
]


def write_job(job: Job, sequences: list[Example], backend: str, folder: Path) -> None:
    (folder / "sequences.pickle").write_bytes(pickle.dumps(sequences))
    (folder / "job.config").write_text(f"{COMMON}\n\nbackend = {backend!r}\nlayer_count = {job.layers}\n{job.config}")


def train(job: Job, sequences: list[Example], module: str) -> Usage:
    print(f"{module}: {job.name}, {len(sequences)} sequences", file=sys.stderr)
    with tempfile.TemporaryDirectory() as folder:
        write_job(job, sequences, SIDES[module], Path(folder))
        return run_process([sys.executable, "-m", module, "job.config"], cwd=Path(folder))


def compared(name: str, seconds: list[float], usages: list[Usage], target: float, share: str) -> tuple[list[str], bool]:
    """A row of the table, and whether it meets its targets. The lists have our side, and then the peer's."""
    ratio, (ours, peer) = seconds[1] / seconds[0], (each.peak_megabytes for each in usages)
    allowed = peer + import_megabytes()
    verdict = f"{ratio:.2f}x ({target}x {'met' if ratio >= target else 'MISSED'})"
    memory = f"{ours:.0f} / {peer:.0f}{'' if ours <= allowed else ' MISSED'}"
    return [name, *(f"{each:.1f}" for each in seconds), verdict, share, memory], ratio >= target and ours <= allowed


@functools.cache
def import_megabytes() -> float:
    """What TensorFlow takes before it has done anything."""
    return run_process([sys.executable, "-c", "import tensorflow"]).peak_megabytes


def measure(job: Job, rows: list[str], scale: float) -> Iterator[tuple[list[str], bool]]:
    """The results of the `rows`, which are this job's name, FIRST_STEP, or both."""
    rng = np.random.default_rng(0)
    sequences = [job.draw(rng) for _ in range(max(math.ceil(job.num_seqs * scale), 3))]
    short = [train(job, sequences[:2], module) for module in SIDES]
    if job.name in rows:
        long = [train(job, sequences, module) for module in SIDES]
        seconds = [whole.seconds - start.seconds for whole, start in zip(long, short, strict=True)]
        # Two operations for each multiply-add, and two products backward for each one forward.
        flops = 6 * sum(job.products(len(each["data"]), job.layers) for each in sequences[2:])
        name = f"{job.name}, {job.layers} layers, {len(sequences)} sequences"
        yield compared(name, seconds, long, SPEED_TARGET, f"{flops / seconds[0] / matmul_peak():.0%}")
    if FIRST_STEP in rows:
        yield compared(FIRST_STEP, [each.seconds for each in short], short, FIRST_STEP_TARGET, "")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="the rows whose name contains this, such as 'CTC' or 'first step'")
    parser.add_argument("--scale", type=float, default=1, help="a factor on the number of sequences")
    parser.add_argument("--layers", type=int, help="another number of layers, for a quick look")
    options, results = parser.parse_args(), []
    for job in JOBS:
        names = [job.name, FIRST_STEP] if job.config is CONFORMER else [job.name]
        if rows := [name for name in names if options.only in name]:
            results += measure(job._replace(layers=options.layers or job.layers), rows, options.scale)
    if not results:
        parser.error(f"no row has {options.only!r} in its name")
    print(
        f"The matmul peak is {matmul_peak() / 1e9:.0f} GFLOP/s. Importing TensorFlow takes {import_megabytes():.0f} MB."
    )
    header = ["Job", "Ours, s", "PyTorch, s", "Ratio", "Share of matmul peak", "Peak MB, ours / PyTorch"]
    print_table(header, [row for row, _ in results])
    return int(not all(is_met for _, is_met in results))


if __name__ == "__main__":
    sys.exit(main())
