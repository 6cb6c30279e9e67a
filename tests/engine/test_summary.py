"""The places of layers around a loop, and the pictures of a network."""

import json
import re
from pathlib import Path
from xml.etree import ElementTree

from returnn_tf.cli import main

DECODER = """
network = {"<a>&": {"class": "copy", "from": "data"}, "output": {"class": "rec", "from": "<a>&", "unit": {
    "embed": {"class": "linear", "from": "prev:output", "activation": None, "n_out": 3},
    "sum": {"class": "combine", "kind": "add", "from": ["data:source", "embed", "prev:sum"], "n_out": 3},
    "probs": {"class": "softmax", "from": "sum", "target": "classes", "loss": "ce"},
    "output": {"class": "choice", "from": "probs", "target": "classes", "beam_size": 2, "initial_output": 0},
}, "target": "classes"}}
"""


def test_places(experiment):
    def places(*words):
        layers = json.loads(experiment.run(DECODER, "--json", *words, command=["summary"]).out)["layers"]
        return {name.removeprefix("output/"): layer["loop"] for name, layer in layers.items() if name != "output"}

    assert places() == {"<a>&": None, "output": "before", "embed": "before", "sum": "inside", "probs": "after"}
    assert places("--search") == {"<a>&": None, **dict.fromkeys(["output", "embed", "sum", "probs"], "inside")}
    assert re.search(r"output/probs +softmax +after", experiment.run(DECODER, command=["summary"]).out)


def test_pictures(experiment):
    experiment.run(DECODER, "--search", "--draw", "net.dot", command=["summary"])
    graph = Path("net.dot").read_text()
    names = dict(re.findall(r"(\d+) \[label=<(.*?)<br/>", graph))
    edges = {(names[a], names[b], bool(rest)) for a, b, rest in re.findall(r"(\d+) -> (\d+)(.*)", graph)}
    assert edges == {
        ("data:data", "&lt;a&gt;&amp;", False),
        ("&lt;a&gt;&amp;", "output/sum", False),
        ("output/output", "output/embed", True),
        ("output/embed", "output/sum", False),
        ("output/sum", "output/sum", True),
        ("output/sum", "output/probs", False),
        ("output/probs", "output/output", False),
        ("output/output", "output", False),
    }
    experiment.run(DECODER, "--search", "--draw", "net.svg", command=["summary"])
    picture = ElementTree.parse("net.svg")
    assert {"<a>&", "output/sum", "inside the loop"} <= {text.text for text in picture.iterfind("{*}text")}
    assert sum(path.get("d").count("m-4") for path in picture.iterfind("{*}path")) == len(edges)
    assert experiment.attempt(DECODER, "--draw", "net.png", command=["summary"]).status == 2


def test_a_config_without_a_model_has_an_empty_summary(tmp_path, capsys):
    (tmp_path / "data.config").write_text("train = 'train.hdf'")
    assert main(["summary", str(tmp_path / "data.config")]) == 0
    assert "has no model" in capsys.readouterr().err
