"""What a step changes in Python is seen wherever the user's code keeps it, and can be undone."""

import types

import numpy as np
import pytest

import returnn_tf.frontend as rf
from returnn_tf.base.blame import CONFIG_CODE
from returnn_tf.frontend.lowering.python_state import PythonState

HELPER = """
n = 0
def count():
    global n
    n += 1
    return n
"""
CODE = """
class Base:
    n, log = 0, [0]
class Tally(Base):
    pass
class Model(rf.Module):
    n = 0
model, tally, pair = Model(), Tally(), (np.array([0, np.nan]), [0])
def step():
"""


@pytest.mark.parametrize(
    ("lines", "name"),
    [
        ("model.n += 1; return model.n", "model.n"),
        ("Model.n += 1; return Model.n", "model.n"),
        ("tally.n += 1; return tally.n", "tally.n"),
        ("Base.log[0] += 1; return Base.log[0]", "Base.log.0"),
        ("pair[1][0] += 1; return pair[1][0]", "pair.1.0"),
        ("pair[0][0] += 1; return pair[0][0]", "pair.0"),
        ("return helper.count()", "helper.n"),
        ("return 1 + model.n + tally.n + helper.n", None),
    ],
)
def test_a_counter_is_seen_and_set_back(lines, name):
    helper = types.ModuleType("helper")
    vars(helper)[CONFIG_CODE] = True
    exec(HELPER, vars(helper))
    exec(f"{CODE}    {lines}", names := {"__name__": "mine", "np": np, "rf": rf, "helper": helper})
    state = PythonState(names["model"], names["step"])
    assert names["step"]() == 1
    assert state.first_change() == (name and f"the step changes the Python value {name!r}")
    state.restore()
    assert names["step"]() == 1
