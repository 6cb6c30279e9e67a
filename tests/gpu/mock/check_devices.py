"""`device = "cuda:1"`, the copies ahead of a step, and the doctor, on the mock."""

import numpy as np
import tensorflow as tf

import returnn_tf
from returnn_tf.check.doctor import measuring, report
from returnn_tf.check.doctor.workloads import workloads
from returnn_tf.engine.epoch_runner import EpochRunner


def test_a_numbered_card_has_the_parameters_and_gets_the_features_before_the_step(monkeypatch):
    places, compute = set(), EpochRunner._compute

    def noting(runner, batches, number):
        tensors = {**batches[0].tensors, **runner._model.store.variables}
        places.update((name, tf.DeviceSpec.from_string(x.device).to_string()[-5:]) for name, x in tensors.items())
        return compute(runner, batches, number)

    monkeypatch.setattr(EpochRunner, "_compute", noting)
    sequence = {"data": np.eye(2, dtype="float32"), "classes": np.int32([1, 0])}
    config = {
        "train": {"class": "StaticDataset", "data": [sequence] * 3, "output_dim": {"classes": (2, 1)}},
        "extern_data": {"data": {"dim": 2}, "classes": {"dim": 2, "sparse": True}},
        "network": {"output": {"class": "softmax", "from": "data", "loss": "ce"}},
    }
    returnn_tf.train(config, batch_size=2, num_epochs=1, device="cuda:1")
    assert {place for name, place in places if name in ("data", "output/W")} == {"GPU:1"}
    assert {place for name, place in places if name == "data_lengths"} == {"CPU:0"}


def test_the_doctor_compares_the_gpus_kernel_with_the_cpus(monkeypatch):
    monkeypatch.setattr(measuring, "_MOST_RUNS", 1)
    monkeypatch.setattr(report, "workloads", lambda is_quick: workloads(is_quick=True)[:1])
    monkeypatch.setattr(report, "_has_cuda_kernels", lambda: False)
    lines = []
    assert report.examine(lines.append, "0")
    on_cpu, on_gpu = (line for line in lines if " ms" in line)
    assert "ReturnnLstm" in on_cpu and "BlockLSTM" in on_gpu and "agrees" in on_gpu
