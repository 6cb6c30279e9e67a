"""The mock GPU must be there before TensorFlow's first op, so its tests get a process of their own."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("c++"), reason="needs a compiler, and CUDA's kernels")
def test_on_the_mock():
    files = sorted(map(str, Path(__file__).with_name("mock").glob("check_*.py")))
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests/support"), "RETURNN_TF_CUDA": "0"}
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "mock_gpu", *files]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-8000:] + result.stderr[-2000:]
