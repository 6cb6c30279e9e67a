"""Building, finding and loading the library."""

import functools
import logging
import os
import shutil
import subprocess
import sys

import pytest

from returnn_tf import native_ops
from returnn_tf.native_ops import _library

needs_library = pytest.mark.skipif(not native_ops.library_path(), reason="the native ops are not built")

WITHOUT_TENSORFLOW = """
import ctypes as c, sys
kernels = c.CDLL(sys.argv[1])
kernels.rtf_isa.restype = kernels.rtf_last_error.restype = c.c_char_p
buffers = [(c.c_int32 * len(x))(*x) for x in (b"kitten", [6], b"sitting", [7], [-1])]
status = kernels.rtf_edit_distance((c.c_int64 * 8)(1, 6, 7, *map(c.addressof, buffers)))
print(kernels.rtf_last_error().decode() if status else f"{kernels.rtf_isa().decode()} {buffers[-1][0]}")
"""


def run_without_tensorflow(isa):
    command = [sys.executable, "-c", WITHOUT_TENSORFLOW, native_ops.library_path()]
    return subprocess.check_output(command, env=os.environ | {"RETURNN_TF_ISA": isa}, text=True).strip()


@pytest.mark.skipif(not shutil.which("c++"), reason="no compiler")
def test_a_machine_with_a_compiler_has_the_library():
    assert native_ops.is_set_up(), "reinstall with `pip install -v -e .` to see why the build failed"


def test_the_c_abi_needs_no_tensorflow_and_obeys_the_environment(kernel):
    assert run_without_tensorflow(kernel) == f"{kernel} 3"


@needs_library
def test_an_unknown_instruction_set_is_an_error():
    assert run_without_tensorflow("mmx").startswith("RETURNN_TF_ISA is 'mmx', but this machine runs only: ")


@pytest.mark.parametrize(("content", "reason"), [(None, "were not built"), (b"not a library", "do not load")])
def test_without_a_library_the_fallbacks_run_with_one_warning(tmp_path, monkeypatch, content, reason):
    path = tmp_path / "library.so"
    if content:
        path.write_bytes(content)
    warnings = []
    monkeypatch.setattr(logging.getLogger("returnn_tf"), "warning", warnings.append)
    monkeypatch.setattr(_library, "_PATH", path)
    monkeypatch.setattr(_library, "_load_once", functools.cache(_library._load_once.__wrapped__))

    assert native_ops.edit_distance([[1, 2]], [2], [[2]], [1]).numpy().tolist() == [1]
    assert native_ops.ctc_greedy_decode([[[1.0, 0.0]]], [1])[0].numpy().tolist() == [[0]]
    assert not native_ops.is_set_up()
    assert len(warnings) == 1
    assert reason in warnings[0]
