"""Whole jobs, from the command to its exit, beside upstream RETURNN on the same config and data, and beside PyTorch.

Upstream first runs each job on two sequences, so that its ops are compiled. The exit status is 1 if a target is missed.
With `--attention-config`, the last job runs that file, with one sequence of 40 features and labels as its data.
`--peers --baseline OTHER/.venv/bin/python --scale 0.25` compares with another checkout alone, in a few minutes.
The targets are for whole jobs: in a job that is scaled down, start-up weighs more.
"""

from __future__ import annotations

import argparse
import compileall
import math
import os
import sys
import tempfile
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ["CUDA_VISIBLE_DEVICES"] = ""

import jobs
from timing import matmul_peak, print_table, run_process

import returnn_tf.layers
from returnn_tf import datasets, native_ops
from returnn_tf.base import Config
from returnn_tf.datasets import HDFWriter
from returnn_tf.engine import summarize

PEERS = ["upstream", "pytorch"]
PYTORCH_TARGET = 1.2


def write_job(job: jobs.Job, num_seqs: int, folder: Path) -> tuple[Path, int]:
    """Returns the config, and the number of frames."""
    folder.mkdir()
    labels = {key: [*map(str, range(data["dim"]))] for key, data in job.extern_data.items() if data.get("sparse")}
    frames = 0
    with HDFWriter(folder / "data.hdf", dims={k: v["dim"] for k, v in job.extern_data.items()}, labels=labels) as file:
        for index, sequence in enumerate(job.data(num_seqs)):
            file.add(f"seq-{index}", sequence)
            frames += len(sequence["data"])
    dataset = {"class": "HDFDataset", "files": [str(folder / "data.hdf")], "seq_ordering": "sorted"}
    settings = {"use_tensorflow": True, "device": "cpu", "extern_data": job.extern_data, "network": job.network}
    if job.is_search:
        settings |= {"search_data": dataset, "search_output_layer": "decision", "search_output_file": "out.txt"}
    else:
        settings |= {"train": dataset, "num_epochs": 1, "optimizer": {"class": "adam"}, "learning_rate": 1e-4}
        settings |= {"model": "model"} if job.num_seqs > 1 else {"batch_size": 1000}
    if job.config:
        settings = {"train": dataset, "dev": None, "num_epochs": 1, "model": None, "device": "cpu"}
        settings |= {"learning_rate_file": None, "log": None, "cleanup_old_models": False}
    lines = [f"{key} = {value!r}\n" for key, value in (settings | job.settings).items()]
    (folder / "job.config").write_text("".join([job.config or "#!rnn.py", "\n", *lines]))
    return folder / "job.config", frames


def training_flops(job: jobs.Job, frames: int) -> float:
    """Six for each weight and frame. That leaves out attention, and so understates the share of the peak."""
    params = summarize(Config({"extern_data": job.extern_data, "network": job.network})).params
    rate = {name: next((r for start, r in job.rates.items() if name.startswith(start)), 1) for name in params}
    return 6 * frames * sum(rate[name] * math.prod(shape) for name, shape in params.items())


def contenders(job: jobs.Job, config: Path, options: argparse.Namespace) -> dict[str, list[object]]:
    """The commands that run the job: ours, and those of the chosen peers that can."""
    commands: dict[str, list[object]] = {"ours": [sys.executable, "-m", "returnn_tf", config]}
    if "upstream" in options.peers:
        commands["upstream"] = [sys.executable, "-m", "returnn", config]
    if "pytorch" in options.peers and job.pytorch:
        script, labels = Path(__file__).with_name("jobs_pytorch.py"), job.extern_data["classes"]["dim"]
        arguments = [job.pytorch, config.with_name("data.hdf"), job.settings["batch_size"], labels]
        commands["pytorch"] = [sys.executable, script, *arguments]
    if options.baseline:
        commands["baseline"] = [options.baseline.absolute(), "-m", "returnn_tf", config]
    return commands


def compare(job: jobs.Job, options: argparse.Namespace, folder: Path) -> tuple[list[list[str]], bool]:
    """A row of the table for each program, and whether the job meets its targets."""
    print(f"timing {job.name}", file=sys.stderr)
    config, frames = write_job(job, math.ceil(job.num_seqs * options.scale), folder / "job")
    commands = contenders(job, config, options)
    if "upstream" in commands and not options.compiled:
        run_process([sys.executable, "-m", "returnn", write_job(job, 2, folder / "warm-up")[0]])
    rounds = [{name: run_process(command) for name, command in commands.items()} for _ in range(options.rounds)]
    best = {name: min(usages[name] for usages in rounds) for name in commands}
    if options.fresh and job.num_seqs == 1:
        best["upstream, no op compiled"] = run_process([sys.executable, "-m", "returnn", config], TMPDIR=str(folder))

    flops = None if job.is_search or job.num_seqs == 1 else training_flops(job, frames)
    targets = {"upstream": job.target, "pytorch": PYTORCH_TARGET}
    is_met = "upstream" not in best or best["ours"].peak_megabytes <= best["upstream"].peak_megabytes
    rows = []
    for name, usage in best.items():
        ratio = usage.seconds / best["ours"].seconds
        verdict = "" if name == "ours" else f"{ratio:.2f}x"
        if name in targets:
            verdict += f" ({targets[name]}x {'met' if ratio >= targets[name] else 'MISSED'})"
            is_met &= ratio >= targets[name]
        share = f"{flops / usage.seconds / matmul_peak():.0%}" if flops else ""
        title = job.name if name == "ours" else ""
        rows.append([title, name, f"{usage.seconds:.1f}", verdict, f"{usage.peak_megabytes:.0f}", share])
    return rows, is_met


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--an4", type=Path, metavar="DIR", help="cmusphinx/an4 (default: random data of its lengths)")
    parser.add_argument("--only", nargs="+", default=[""], metavar="TEXT", help="run the jobs with one in their name")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS, help="default: both")
    parser.add_argument("--baseline", type=Path, metavar="PYTHON", help="another checkout's Python, as a further peer")
    parser.add_argument("--scale", type=float, default=1, help="a factor on the number of sequences")
    parser.add_argument("--rounds", type=int, default=1, help="run each program so often, and take its best time")
    parser.add_argument("--attention-config", type=Path, metavar="FILE", help="default: a 6x1024 model of our own")
    parser.add_argument("--labels", type=int, default=1000, help="the size of that config's vocabulary")
    parser.add_argument("--compiled", action="store_true", help="upstream's ops are compiled already")
    parser.add_argument("--fresh", action="store_true", help="also time upstream's first step with no op compiled")
    return parser.parse_args()


def main() -> int:
    options, results = parse_options(), []
    for package in (returnn_tf, returnn_tf.layers, datasets, native_ops):  # as pip has done for the peers
        compileall.compile_dir(package.__path__[0], quiet=1)
    published = options.attention_config and options.attention_config.read_text()
    with tempfile.TemporaryDirectory() as lists:
        utterances = jobs.an4(options.an4, Path(lists)) if options.an4 else jobs.speech(270, jobs.LETTERS)
        all_jobs = jobs.all_jobs(utterances, published, options.labels)
        for text in options.only:
            if not any(text in job.name for job in all_jobs):
                sys.exit(f"no job's name contains {text!r}. The jobs are: {'; '.join(job.name for job in all_jobs)}")
        for job in all_jobs:
            if any(text in job.name for text in options.only):
                with tempfile.TemporaryDirectory() as folder:
                    results.append(compare(job, options, Path(folder)))
    print(f"The machine's matmul peak is {matmul_peak() / 1e9:.0f} GFLOP/s")
    header = ["Job", "Program", "Seconds", "Ours is faster by", "Peak MB", "Share of the peak"]
    print_table(header, [row for rows, _ in results for row in rows])
    return int(not all(is_met for _, is_met in results))


if __name__ == "__main__":
    sys.exit(main())
