"""What the registries refuse is listed in the manual, with its reason."""

import re
from pathlib import Path

import pytest
from nets import Net

from returnn_tf.base import UserError
from returnn_tf.layers.rec.cells import CELLS
from returnn_tf.network.spec import LAYERS, LOSSES

ROOT = Path(__file__).parents[2]


def test_all_that_is_refused_is_listed():
    listed = set(re.findall(r"`(\w+)`", (ROOT / "docs/reference/upstream.md").read_text().lower()))
    assert {*LAYERS.refused, *LOSSES.refused, *CELLS.refused} - listed == set()


def test_a_refusal_gives_its_reason():
    with pytest.raises(UserError, match=r"layer 'output':\s+the layer class 'upsample' .* only for Theano"):
        Net({"output": {"class": "upsample", "factor": 2}})
