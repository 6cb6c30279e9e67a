"""What the benchmarks share: timing of calls and processes, the machine's limits, and tables.

Importing this module holds the peers to AVX2 if `RETURNN_TF_ISA=avx2` holds our ops to it. Their libraries read these
settings at their first computation, so import it before that.
"""

from __future__ import annotations

import functools
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

__all__ = ["Usage", "best_times", "format_ms", "matmul_peak", "memory_bandwidth", "print_table", "run_process"]

# RapidFuzz needs no entry: it has no code beyond AVX2.
_AVX2_SETTINGS = {
    "ATEN_CPU_CAPABILITY": "avx2",  # PyTorch's own kernels
    "CT2_FORCE_CPU_ISA": "AVX2",  # CTranslate2's own kernels
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",  # in PyTorch, CTranslate2 and TensorFlow
    "OPENBLAS_CORETYPE": "Haswell",  # NumPy, which measures the machine's limits
}
if os.environ.get("RETURNN_TF_ISA") == "avx2":
    os.environ.update(_AVX2_SETTINGS)

# Linux starts a process's peak memory at that of its parent. So a small process stands between us and the command.
_LAUNCHER = """
import os, sys, time
report, *command = sys.argv[1:]
start = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawnp(command[0], command, os.environ), 0)
with open(report, "w") as file:
    print(time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6, file=file)
sys.exit(status != 0)
"""


class Usage(NamedTuple):
    """What a process took from its start to its exit, and what it printed."""

    seconds: float
    peak_megabytes: float
    output: str


def best_times(
    contenders: Mapping[str, Callable[[], object]], *, rounds: int = 5, seconds_per_turn: float = 0.2
) -> dict[str, float]:
    """The shortest time in seconds of each contender, after one call to warm up.

    They take turns, so a slow spell of the machine hits all alike. A turn repeats its call for `seconds_per_turn`.
    """
    for run in contenders.values():
        run()
    best = dict.fromkeys(contenders, math.inf)
    for _ in range(rounds):
        for name, run in contenders.items():
            time.sleep(0.05)  # The last contender's threads may still be spinning.
            best[name] = min(best[name], _best_of_turn(run, seconds_per_turn))
    return best


def run_process(command: Sequence[object], *, cwd: Path | None = None, **environment: str) -> Usage:
    """Run a command, by default in a new, empty folder. If it fails, exit with the end of its output."""
    words = [str(word) for word in command]
    with tempfile.TemporaryDirectory() as folder, tempfile.NamedTemporaryFile("r") as report:
        result = subprocess.run(
            [sys.executable, "-S", "-c", _LAUNCHER, report.name, *words],
            cwd=cwd or folder,
            env=os.environ | environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            check=False,
        )
        if result.returncode:
            sys.exit(f"{words} failed:\n{result.stdout[-3000:]}")
        seconds, megabytes = map(float, report.read().split())
    return Usage(seconds, megabytes, result.stdout)


@functools.cache
def matmul_peak() -> float:
    """The float32 operations a second that NumPy's BLAS reaches on all cores, in a large square product."""
    size = 2048
    return 2 * size**3 / _best_numpy_time(f"a = b = ones(({size}, {size}), float32)")


@functools.cache
def memory_bandwidth() -> float:
    """The bytes a second that all cores read from memory, in a product of a 1 GB matrix with a vector."""
    rows, columns = 2**16, 2**12
    seconds = _best_numpy_time(f"a, b = ones(({rows}, {columns}), float32), ones({columns}, float32)")
    return 4 * rows * columns / seconds


def format_ms(seconds: float) -> str:
    """Milliseconds with at least three digits."""
    ms = seconds * 1000
    return f"{ms:.{0 if ms >= 100 else 1 if ms >= 10 else 2}f}"


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Print a Markdown table whose columns also line up in a terminal."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    for row in [header, ["-" * width for width in widths], *rows]:
        print("| " + " | ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) + " |")


def _best_of_turn(run: Callable[[], object], seconds: float) -> float:
    best, deadline = math.inf, time.perf_counter() + seconds
    while True:
        start = time.perf_counter()
        run()
        end = time.perf_counter()
        best = min(best, end - start)
        if end >= deadline:
            return best


def _best_numpy_time(operands: str) -> float:
    """Times `a @ b` in a new process, because NumPy chooses its instruction set when it is imported."""
    program = f"from numpy import *; import timeit; {operands}; print(amin(timeit.repeat(lambda: a @ b, number=1)))"
    return float(run_process([sys.executable, "-c", program]).output.split()[-1])
