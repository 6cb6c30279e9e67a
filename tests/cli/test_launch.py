import os
import select
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from returnn_tf.base.stopping import StopSignals
from returnn_tf.cli import launching

pytestmark = pytest.mark.slow


def test_two_workers_train_and_end(experiment):
    _, out, _ = experiment.run("", "--workers", "2", "++batch_size", "5", command=["launch"])
    assert "5 sequences in 5 batches" in out
    assert experiment.weights("model.001")["global_step"] == 3
    assert Path("log.txt.worker1").exists()


def test_a_worker_that_hangs_after_another_has_failed_is_killed(experiment, monkeypatch):
    started, popen = [], subprocess.Popen

    def start(command, **options):
        started.append(
            popen([sys.executable, "-c", "raise SystemExit(3)" if started else "import time; time.sleep(300)"])
        )
        return started[-1]

    monkeypatch.setattr(subprocess, "Popen", start)
    monkeypatch.setattr(launching, "_GRACE_SECONDS", 0)
    status, _, err = experiment.attempt("", "-n", "2", command=["launch"])
    assert (status, err) == (3, "worker 1 ended with status 3.\n")
    assert started[0].returncode == -signal.SIGKILL


def test_workers_end_when_launch_is_killed(tmp_path):
    (worker := tmp_path / "worker").write_text("#!/bin/sh\ntrap '' TERM\necho $$\nexec sleep 300\n")
    worker.chmod(0o700)
    code = f"from returnn_tf.cli.launching import launch; import sys; sys.executable = '{worker}'; launch(2, [], {{}})"
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as launch:
        pids = [int(launch.stdout.readline()) for _ in range(2)]
        launch.kill()
        have_ended = select.select([launch.stdout], [], [], 60)[0]  # The pipe closes with the last of them.
        if not have_ended:
            for pid in pids:
                os.kill(pid, signal.SIGKILL)
        assert have_ended
        assert launch.stdout.read() == b""


def test_a_signal_is_passed_on():
    code = "import signal, time; signal.signal(15, lambda *_: exit(75)); print(flush=True); time.sleep(300)"
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as worker, StopSignals() as signals:
        worker.stdout.readline()
        signal.raise_signal(signal.SIGUSR1)
        assert launching._supervise([worker], signals) == 75
