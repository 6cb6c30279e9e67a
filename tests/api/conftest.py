import pytest
from experiment import Experiment


@pytest.fixture
def experiment(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    return Experiment(capfd)
