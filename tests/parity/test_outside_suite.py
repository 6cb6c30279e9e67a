"""A larger suite of recordings from upstream, if a folder beside the checkout has it."""

import importlib.util
import shutil
from pathlib import Path

import pytest

from returnn_tf.cli import main

SUITE = Path(__file__).resolve().parents[3] / "shared" / "parity"
CASES = sorted(path.stem for path in SUITE.glob("cases/*.config"))
RF_CASES = [case for case in CASES if case.startswith("rf-")]


@pytest.mark.slow
@pytest.mark.skipif(not CASES, reason="the recordings from upstream are not at ../shared/parity")
@pytest.mark.parametrize(("case", "as_dict"), [(case, False) for case in CASES] + [(case, True) for case in RF_CASES])
def test_agrees_with_upstream(case, as_dict, tmp_path, monkeypatch, capsys):
    """With `as_dict`, an rf config is first written as layer dicts."""
    spec = importlib.util.spec_from_file_location("parity", SUITE / "parity.py")
    parity = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(parity)

    def run_step(module, case_file, step, folder):
        """In this process, because each start of TensorFlow takes seconds."""
        parts = [(SUITE / "base.config").read_text(), case_file.read_text(), parity.STEPS[step]]
        (folder / "step.config").write_text("\n".join(parts))
        if as_dict:
            capsys.readouterr()
            assert main(["summary", "step.config", "--net-dict"]) == 0
            (folder / "step.config").write_text(capsys.readouterr().out)
        assert main(["step.config"]) == 0

    parity.run_step = run_step
    shutil.copytree(SUITE / "data", tmp_path, dirs_exist_ok=True, copy_function=shutil.copyfile)
    monkeypatch.chdir(tmp_path)
    parity.compare("returnn_tf", SUITE / "cases" / f"{case}.config", SUITE / "recorded" / case, tmp_path)
