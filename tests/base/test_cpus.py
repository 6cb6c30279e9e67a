"""The number of threads, from the job's request and the system's limits."""

import os

import pytest

from returnn_tf.base import cpus

V2_MOUNT = "30 23 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw"
V1_MOUNT = "37 36 0:33 /docker/ab /sys/fs/cgroup/cpu,cpuacct ro - cgroup cgroup rw,cpu,cpuacct"
V1_GROUPS = "5:cpuset:/other\n4:cpu,cpuacct:/docker/ab"


@pytest.mark.parametrize(
    ("groups", "mount", "files", "wanted"),
    [
        ("0::/", V2_MOUNT, {"cpu.max": "250000 100000"}, 3),
        ("0::/", V2_MOUNT, {"cpu.max": "max 100000"}, None),
        ("0::/job/task", V2_MOUNT, {"job/cpu.max": "50000 100000", "job/task/cpu.max": "400000 100000"}, 1),
        ("0::/job", V2_MOUNT, {"other/cpu.max": "100000 100000"}, None),
        (V1_GROUPS, V1_MOUNT, {"cpu,cpuacct/cpu.cfs_quota_us": "200000", "cpu,cpuacct/cpu.cfs_period_us": "50000"}, 4),
        (V1_GROUPS, V1_MOUNT, {"cpu,cpuacct/cpu.cfs_quota_us": "-1", "cpu,cpuacct/cpu.cfs_period_us": "50000"}, None),
        ("", "", {}, None),
    ],
)
def test_the_quota_of_a_cgroup(tmp_path, groups, mount, files, wanted):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": groups, "proc/self/mountinfo": mount}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cpus.cgroup_cpus(tmp_path) == wanted


@pytest.mark.parametrize(
    ("environment", "quota", "wanted"),
    [
        ({}, None, (None, None)),
        ({}, 6, ("6", "6")),
        ({"OMP_NUM_THREADS": "1"}, None, ("1", "2")),
        ({"OMP_NUM_THREADS": "4,2"}, None, ("4", "4")),
        ({"OMP_NUM_THREADS": "12"}, 6, ("6", "6")),
        ({"OMP_NUM_THREADS": "many"}, None, (None, None)),
        ({"OMP_NUM_THREADS": "4", "SGE_ROOT": "/sge", "JOB_ID": "17"}, None, ("3", "3")),
        ({"OMP_NUM_THREADS": "4", "SGE_ROOT": "/sge", "JOB_ID": "18"}, None, ("4", "4")),
        ({"OMP_NUM_THREADS": "4", "TF_NUM_INTRAOP_THREADS": "9", "TF_NUM_INTEROP_THREADS": "1"}, 6, ("9", "1")),
    ],
)
def test_the_threads_of_tensorflow_on_16_cores(tmp_path, monkeypatch, environment, quota, wanted):
    qstat = tmp_path / "qstat"
    qstat.write_text('#!/bin/sh\n[ "$2" = 17 ] && echo "hard resource_list:   h_vmem=4G,num_proc=3,gpu=1"\n')
    qstat.chmod(0o755)
    monkeypatch.setattr(os, "environ", environment := environment | {"PATH": str(tmp_path)})
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    monkeypatch.setattr(cpus, "cgroup_cpus", lambda _: quota)
    monkeypatch.setattr(cpus, "num_threads", cpus.num_threads.__wrapped__)
    cpus.limit_tensorflow_threads()
    assert (environment.get("TF_NUM_INTRAOP_THREADS"), environment.get("TF_NUM_INTEROP_THREADS")) == wanted
