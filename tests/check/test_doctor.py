"""`returnn-tf doctor`. Soft placement runs what is meant for a GPU on the CPU."""

import re

import pytest
import tensorflow as tf

from returnn_tf import native_ops
from returnn_tf.check.doctor import measuring, report
from returnn_tf.check.doctor.workloads import workloads
from returnn_tf.cli import main


@pytest.fixture(autouse=True)
def one_run(monkeypatch):
    monkeypatch.setattr(measuring, "_MOST_RUNS", 1)


@pytest.mark.skipif(not native_ops.library_path(), reason="the native ops are not built")
def test_it_names_the_versions_and_what_serves_each_op(capsys):
    assert main(["doctor", "--quick"]) == 0
    out = capsys.readouterr().out
    assert tf.__version__ in out and "FAULT" not in out
    assert re.search(r"ctc_loss \(T, B, V, L\) = .*\n  CPU  ReturnnCtcLoss +[\d.]+ ms", out)
    assert len(re.findall("  CPU .* ms", out)) == len(workloads(is_quick=True))


@pytest.mark.parametrize(("slope", "verdict"), [(1.0, "agrees"), (1.01, "FAULT: differs, by 1.0e-02")])
def test_a_wrong_gradient_is_a_fault(slope, verdict):
    right = workloads(is_quick=True)[2]

    def with_slope(*inputs):
        loss = right.function(*inputs)
        return tf.stop_gradient(loss) + slope * (loss - tf.stop_gradient(loss))

    lines = []
    on_cpu = measuring.measure(right, "CPU:0")
    assert report._compare(lines.append, right._replace(function=with_slope), on_cpu) == (slope == 1)
    assert verdict in lines[0]
