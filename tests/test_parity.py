"""From a checkpoint of upstream's, training, forwarding and search give upstream's recorded results."""

import shutil

import numpy as np
import pytest
from parity_cases import CASES, FOLDER, START, read_results, write_config

from returnn_tf.cli import main


@pytest.mark.parametrize(("case", "task"), [(case, task) for case in CASES for task in ("train", CASES[case])])
def test_agrees_with_upstream(case, task, tmp_path, monkeypatch):
    for name in START:
        shutil.copyfile(FOLDER / "recorded" / case / name, tmp_path / name)
    monkeypatch.chdir(tmp_path)
    assert main([write_config(case, task, tmp_path)]) == 0
    found = read_results(task, tmp_path)
    with np.load(FOLDER / "recorded" / case / f"{task}.npz") as recorded:
        assert sorted(found) == sorted(recorded) != []
        for name, expected in recorded.items():
            assert found[name].shape == expected.shape, name
            if expected.dtype.kind == "f":
                np.testing.assert_allclose(found[name], expected, rtol=1e-4, atol=1e-5, err_msg=name)
            else:
                assert found[name].tolist() == expected.tolist(), name
