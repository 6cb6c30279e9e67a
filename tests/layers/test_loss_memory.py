"""Losses on inputs for which a quadratic table would take a gigabyte or more."""

import re
from pathlib import Path

import numpy as np
import pytest
from nets import Net

from returnn_tf import native_ops

pytestmark = pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="needs Linux to measure the peak")


def within_200_mb(function, *arguments):
    def kilobytes(name):
        return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    Path("/proc/self/clear_refs").write_text("5")  # The peak starts afresh.
    before, result = kilobytes("VmRSS"), function(*arguments)
    assert kilobytes("VmHWM") - before < 200_000
    return result


def test_the_error_of_ctc_with_many_classes():
    extern_data = {"data": {"dim": 1001}, "classes": {"dim": 1000, "sparse": True}}
    layer = {"class": "copy", "loss": "ctc", "target": "classes", "loss_opts": {"output_in_log_space": True}}
    logits = np.random.default_rng(0).normal(0, 0.1, (100, 1001)) + 5 * np.eye(100, 1001)
    sequence = {"data": np.float32(logits), "classes": np.arange(99, dtype="int32")}
    assert within_200_mb(Net({"output": layer}, extern_data=extern_data), [sequence]).losses["output"]["error"] == 1


@pytest.mark.skipif(not native_ops.is_set_up(), reason="the fallback takes seconds")
def test_a_transducer_with_one_frame_and_many_labels():
    inputs = np.zeros((1, 1, 8001, 2), "float32"), [1], np.zeros((1, 8000), "int32"), [8000]
    assert within_200_mb(native_ops.rnnt_loss, *inputs).numpy()[0] == pytest.approx(8001 * np.log(2))
    assert within_200_mb(native_ops.rnnt_best_path, *inputs)[0].numpy().tolist() == [[0] * 8000 + [1]]


def test_bleu_and_the_edit_distance_table_of_a_long_target():
    table = {"class": "edit_distance_table", "from": "data:source", "target": "layer:base:data:classes"}
    layers = {
        "output": {"class": "rec", "from": "data:frames", "unit": {"output": table}},
        "bleu": {"class": "copy", "from": "data:classes", "loss": "bleu", "target": "classes"},
    }
    result = within_200_mb(Net(layers), [{"frames": np.int32([2, 1]), "classes": np.ones(10_000, "int32")}])
    assert result.output[0][-1].tolist() == [2, 1, *range(1, 10_000)]
    assert result.losses["bleu"]["error"] == pytest.approx(-1)
