import runpy

import numpy as np
import pytest

from returnn_tf.export import verification
from returnn_tf.export.verification import Draft, Mismatch, Trial, largest_difference, run_fresh, verify


def test_largest_difference():
    expected = {"x": np.float32([100, -1e30, -np.inf]), "ids": np.int32([1, 2])}
    assert largest_difference(expected, expected | {"x": np.float32([100.0625, -2e30, -np.inf])}) == 0.0625
    wrong = [[100.25, -1e30, -np.inf], [np.nan, -1e30, -np.inf], [100, 0, -np.inf], [100]]
    for changes in [*({"x": np.float32(each)} for each in wrong), {"ids": np.int32([1, 3])}, {"more": 1}]:
        with pytest.raises(Mismatch):
            largest_difference(expected, expected | changes)


def test_a_fresh_process_must_succeed_without_this_package(tmp_path):
    script = tmp_path / "script.py"
    script.write_text("def divide(a, b):\n    return a / b\n\ndef cheat():\n    import returnn_tf\n")
    names = runpy.run_path(str(script))
    assert run_fresh(names["divide"], 6, 3) == 2
    with pytest.raises(Mismatch, match="ZeroDivisionError"):
        run_fresh(names["divide"], 1, 0)
    with pytest.raises(Mismatch, match="imported returnn_tf"):
        run_fresh(names["cheat"])


def test_other_labels_pass_only_as_a_tie_among_batches_that_agree(monkeypatch, caplog):
    monkeypatch.setattr(verification, "run_fresh", lambda function, *arguments: function(*arguments))

    def verified(exported, before_saving):
        """The model gives the label 0 for each of three batches."""
        trials = [
            Trial("search", "call", {}, {"labels": np.int32(0)}, before_saving=lambda x=x: {"labels": np.int32(x)})
            for x in before_saving
        ]
        return verify(Draft(lambda files, calls: [{"labels": np.int32(x)} for x in exported], {}, trials))

    assert verified([0, 1, 0], [0, 1, 0]) == 0
    assert "in 1 of 3 batches" in caplog.text
    for labels in [([1, 1, 1], [1, 1, 1]), ([0, 1, 0], [0, 0, 0])]:
        with pytest.raises(Mismatch):
            verified(*labels)
