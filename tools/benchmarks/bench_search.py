"""Beam search in rf beside CTranslate2: a Transformer for translation, and a Llama. See search_jobs.py for the sizes.

Each program runs in a process of its own, and its best batch counts. The peer's models are converted once, into
build/peer-models. Needs the `bench` extra. The exit status is 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import functools
import json
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import search_jobs
from timing import matmul_peak, memory_bandwidth, print_table, run_process

PEER_MODELS = Path(__file__).resolve().parents[2] / "build" / "peer-models"
LLAMA_WEIGHTS = 134.5e6
BYTES = {"float32": 4, "bfloat16": 2, "int8": 1}


class Row(NamedTuple):
    model: str
    dtype: str
    peer_dtype: str
    target: float

    @property
    def name(self) -> str:
        return f"{self.model} {self.dtype}"


ROWS = [
    Row("translation", "float32", "float32", 1.2),
    Row("translation", "int8", "int8", 1.1),
    Row("llama", "float32", "float32", 1.2),
    Row("llama", "bfloat16", "float32", 1.8),
    Row("llama", "int8", "int8", 1.3),
]


class Result(NamedTuple):
    seconds: float
    first_token_seconds: float
    peak_megabytes: float


def peer_model(model: str) -> Path:
    folder = PEER_MODELS / model
    if not folder.exists():
        PEER_MODELS.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=PEER_MODELS) as scratch:
            (partial := Path(scratch, model)).mkdir()
            run_process([sys.executable, search_jobs.__file__, "convert", model, "float32", partial, 0])
            partial.rename(folder)
    return folder


@functools.cache
def measure(program: str, model: str, dtype: str, rounds: int) -> Result:
    print(f"timing {model} in {dtype}: {program}", file=sys.stderr)
    folder = peer_model(model) if program == "peer" else "."
    command, start = [sys.executable, search_jobs.__file__, program, model, dtype, folder, rounds], time.time()
    usage = run_process(command, CUDA_VISIBLE_DEVICES="", TF_CPP_MIN_LOG_LEVEL="3")
    times = json.loads(next(line for line in usage.output.splitlines() if line.startswith('{"first_token"')))
    return Result(times["seconds"], times["first_token"] - start, usage.peak_megabytes)


def share_of_limit(row: Row, seconds: float) -> str:
    if row.model == "translation":
        return f"{search_jobs.translation_flops() / seconds / matmul_peak():.0%} of float32 matmul"
    read = LLAMA_WEIGHTS * BYTES[row.dtype] * search_jobs.LLAMA_TOKENS
    return f"{read / seconds / memory_bandwidth():.0%} of bandwidth"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run the rows whose name contains this, such as 'llama int8'")
    parser.add_argument("--rounds", type=int, default=3, help="the number of batches that each program is timed on")
    options, lines, all_met = parser.parse_args(), [], True
    tensorflow = run_process([sys.executable, "-c", "import tensorflow"]).peak_megabytes
    for row in (row for row in ROWS if options.only in row.name):
        ours = measure("ours", row.model, row.dtype, options.rounds)
        peer = measure("peer", row.model, row.peer_dtype, options.rounds)
        ratio, fits = peer.seconds / ours.seconds, ours.peak_megabytes <= peer.peak_megabytes + tensorflow
        all_met &= ratio >= row.target and fits
        lines.append(
            [
                row.name,
                f"{ours.seconds:.2f} / {peer.seconds:.2f}",
                f"{ratio:.2f}x ({row.target}x {'met' if ratio >= row.target else 'MISSED'})",
                share_of_limit(row, ours.seconds),
                f"{ours.first_token_seconds:.1f} / {peer.first_token_seconds:.1f}",
                f"{ours.peak_megabytes:.0f} / {peer.peak_megabytes:.0f} ({'met' if fits else 'MISSED'})",
            ]
        )
    print(f"Ours / CTranslate2. Our memory may exceed its by that of importing TensorFlow, {tensorflow:.0f} MB.")
    print_table(["Search", "Batch, s", "Ratio", "Share of the limit", "Start to first token, s", "Peak MB"], lines)
    return int(not all_met)


if __name__ == "__main__":
    sys.exit(main())
