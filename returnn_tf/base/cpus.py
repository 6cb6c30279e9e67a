"""How many threads the process should compute on: what its job has asked for, within what the system grants."""

from __future__ import annotations

import functools
import math
import os
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

__all__ = ["limit_tensorflow_threads", "num_threads"]

_INTRA_OP, _INTER_OP = "TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS"
_QSTAT_SECONDS = 10


@functools.cache
def num_threads() -> int:
    """`TF_NUM_INTRAOP_THREADS`; else Grid Engine's `num_proc` or `OMP_NUM_THREADS`, up to the usable CPUs."""
    if own := _count(os.environ.get(_INTRA_OP, "")):
        return own
    # For nested parallelism, OpenMP takes a list.
    requested = _grid_engine_cpus() or _count(os.environ.get("OMP_NUM_THREADS", "").partition(",")[0])
    return min(filter(None, [requested, _schedulable_cpus(), cgroup_cpus(Path("/"))]))


def limit_tensorflow_threads() -> None:
    """Size TensorFlow's thread pools, which must not have started yet. By itself it sees only the CPU affinity."""
    if (count := num_threads()) != _schedulable_cpus():
        os.environ[_INTRA_OP] = str(count)
        os.environ.setdefault(_INTER_OP, str(max(count, 2)))  # An op that waits for another must not hold the only one.


def cgroup_cpus(root: Path) -> int | None:
    """The CPU quota of the process's container or job, rounded up, from the files below `root`. None if it has none."""
    quotas = []
    for folder in _cgroup_folders(root):
        words = (
            _text(folder / "cpu.max") or f"{_text(folder / 'cpu.cfs_quota_us')} {_text(folder / 'cpu.cfs_period_us')}"
        )
        quota, period = (_count(word) for word in words.partition(" ")[::2])
        if quota and period:
            quotas.append(math.ceil(quota / period))
    return min(quotas, default=None)


def _cgroup_folders(root: Path) -> Iterator[Path]:
    """Those of the process's groups that may limit its CPU time, in versions 1 and 2, and of their parents."""
    groups = {}
    for _, controllers, path in re.findall(r"^(\d+):([^:\n]*):(.*)$", _text(root / "proc/self/cgroup"), re.MULTILINE):
        if not controllers or "cpu" in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = Path(path)
    mounts = re.findall(r"^(?:\S+ ){3}(\S+) (\S+) .* - (\S+) ", _text(root / "proc/self/mountinfo"), re.MULTILINE)
    for mounted_group, mount_point, kind in mounts:
        if kind in groups and groups[kind].is_relative_to(mounted_group):
            group = groups[kind].relative_to(mounted_group)
            yield from (root / mount_point.lstrip("/") / each for each in (group, *group.parents))


def _grid_engine_cpus() -> int | None:
    job = _count(os.environ.get("SGE_JOB_ID") or os.environ.get("JOB_ID", ""))
    if not (job and os.environ.get("SGE_ROOT")):
        return None
    try:
        report = subprocess.run(["qstat", "-j", str(job)], capture_output=True, timeout=_QSTAT_SECONDS, check=False)
    except (OSError, subprocess.TimeoutExpired):
        return None  # Many nodes cannot ask the scheduler.
    found = re.search(rb"^hard resource_list:.*\bnum_proc=(\d+)", report.stdout, re.MULTILINE)
    return int(found[1]) if found else None


def _schedulable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _count(text: str) -> int | None:
    return int(text) if text.strip().isdecimal() else None


def _text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except OSError:
        return ""
