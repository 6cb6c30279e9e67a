"""The glue, the guard, and which op serves on a machine with a GPU. All of it runs on the CPU."""

import logging
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf
from cuda_library import ROOT

from returnn_tf import native_ops
from returnn_tf.base import UserError
from returnn_tf.native_ops import _library
from returnn_tf.native_ops.gpu import guard
from returnn_tf.native_ops.gpu.placement import DTYPES, Gpu

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not native_ops.library_path(), reason="the native ops are not built"),
]


@pytest.fixture
def warnings(monkeypatch):
    messages = []
    monkeypatch.setattr(logging.getLogger("returnn_tf"), "warning", messages.append)
    return messages


@pytest.fixture
def pretend_gpu(monkeypatch, tmp_path):
    """Makes the ops act as if there were a GPU. Given `ops`, those stand for the CUDA kernels."""

    def pretend(setting, ops=None):
        library = _library._library()
        gpu = Gpu(ops or library.ops, library.kernels, tmp_path / "kernels.so", "CPU")
        if ops:
            monkeypatch.setattr(gpu, "_register", lambda op, function: None)
        monkeypatch.setattr(_library, "gpu", lambda: gpu)
        monkeypatch.setenv("RETURNN_TF_CUDA", setting)

    return pretend


def native_ops_in_a_trace():
    def function(logits):
        y, _, c = native_ops.lstm_layer(logits, tf.ones([4, 12]), tf.ones([3, 12]), None, [2])
        labels = native_ops.ctc_greedy_decode(y, [2])
        step = native_ops.lstm_step(tf.ones([1, 12]), c)
        return step, native_ops.ctc_loss(y, [2], [[0]], [1]), native_ops.edit_distance(*labels, [[0]], [1])

    graph = tf.function(function, autograph=False).get_concrete_function(tf.zeros([2, 1, 4])).graph
    return {op.type for op in graph.get_operations() if op.type.startswith("Returnn")}


def uniform_ctc_loss():
    """Three of the four paths over two frames spell the label."""
    return native_ops.ctc_loss(tf.zeros([2, 1, 2]), [2], [[0]], [1]).numpy()[0]


@pytest.mark.parametrize("setting", ["", "0"])
def test_by_default_products_stay_on_the_card_and_losses_go_to_the_cpu(pretend_gpu, warnings, setting):
    pretend_gpu(setting)
    assert native_ops_in_a_trace() == {"ReturnnCtcLoss", "ReturnnEditDistance"}
    assert not warnings


def test_an_unknown_name_in_the_switch_is_an_error(pretend_gpu):
    pretend_gpu("lstm,ctc_los")
    with pytest.raises(UserError, match=r"(?s)RETURNN_TF_CUDA.*'ctc_los' has no CUDA kernel.*Did you mean 'ctc_loss'"):
        uniform_ctc_loss()


def test_without_the_kernels_the_fallback_serves_with_one_warning(pretend_gpu, warnings):
    pretend_gpu("ctc_loss")
    assert native_ops_in_a_trace() == {"ReturnnEditDistance"}
    assert uniform_ctc_loss() == pytest.approx(-np.log(0.75))
    assert len(warnings) == 1 and "ctc_loss (float32): the kernels were not built" in warnings[0]


def test_a_failed_build_of_the_glue_is_tried_once(pretend_gpu, warnings, monkeypatch, tmp_path):
    (tmp_path / "kernels.so").touch()
    (tmp_path / "c++").write_text(f"echo ran >> {tmp_path}/log; echo 'error: no such header' >&2; exit 1")
    monkeypatch.setenv("CXX", f"sh {tmp_path}/c++")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    pretend_gpu("1")
    assert native_ops_in_a_trace() == set()
    assert len(warnings) == 3 and all("error: no such header" in warning for warning in warnings)
    assert (tmp_path / "log").read_text() == "ran\n"


def wrong_gradient(loss):
    return 2 * loss - tf.stop_gradient(loss)


def crash(loss):
    raise tf.errors.InternalError(None, None, "no kernel image")


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda loss: loss, None),
        (lambda loss: 1.01 * loss, "result 1 of 2 differs from the fallback's by 1.00%"),
        (lambda loss: np.nan * loss, "by nan%"),
        (wrong_gradient, "result 2 of 2 differs"),
        (crash, "no kernel image"),
    ],
)
def test_the_guard_lets_only_a_right_kernel_pass(pretend_gpu, warnings, spoil, reason):
    def ctc_loss(*inputs, **flags):
        loss, log_norm = _library.ops().returnn_ctc_loss(*inputs, **flags)
        return spoil(loss), log_norm

    pretend_gpu("ctc_loss", SimpleNamespace(returnn_ctc_loss=ctc_loss))
    with tf.Graph().as_default() as graph:
        native_ops.ctc_loss(tf.zeros([2, 1, 2]), [2], [[0]], [1])
    assert ("ReturnnCtcLoss" in {op.type for op in graph.get_operations()}) == (reason is None)
    assert uniform_ctc_loss() == pytest.approx(-np.log(0.75))
    assert [reason in warning for warning in warnings] == ([True] if reason else [])


@pytest.mark.parametrize(("name", "units"), [("lstm", 48), ("ctc_loss", None), ("rnnt_loss", None)])
def test_the_guard_sees_a_fault_that_only_larger_inputs_show(name, units):
    def spoilt(x, *inputs, **flags):
        first, *rest = getattr(_library.ops(), f"returnn_{name}")(x, *inputs, **flags)
        return first * (1.02 if max(x.shape) > 100 else 1.0), *rest

    guard.check(name, _library.ops(), tf.float32, "CPU", units)
    with pytest.raises(guard.MismatchError, match=r"by 2\.00%"):
        guard.check(name, SimpleNamespace(**{f"returnn_{name}": spoilt}), tf.float32, "CPU", units)


@pytest.mark.exhaustive
def test_the_real_glue_runs_the_emulated_kernels(emulated_path):
    paths = [str(ROOT / "tests/support"), *filter(None, [os.environ.get("PYTHONPATH")])]
    settings = {"RETURNN_TF_CUDA": "1", "CUDA_VISIBLE_DEVICES": "", "XDG_CACHE_HOME": str(ROOT / "build/cache")}
    command = [sys.executable, Path(__file__).with_name("through_tensorflow.py")]
    environment = os.environ | settings | {"PYTHONPATH": os.pathsep.join(paths)}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("agrees with its fallback") == sum(map(len, DTYPES.values()))
