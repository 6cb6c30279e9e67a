"""The conformance suites on a GPU. As tracing takes the time, the cases of layers share a graph, and run once.

By default that is one case for each layer class, and a sample of rf's. With ALL_CASES=1 it is all of them.
"""

import os
import runpy
import types
from pathlib import Path

import pytest
import rf_cases
from nets import Net, all_nodes, assert_close

import returnn_tf.frontend as rf

pytestmark = pytest.mark.usefixtures("unoptimized")
LAYERS, RF = (
    types.SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / suite / "test_conformance.py")))
    for suite in ("layers", "frontend")
)
# The only ops of ours that a graph for a GPU may hold: their fallbacks would read back in each frame.
RECURSIONS = ("ReturnnCtc", "ReturnnRnnt", "ReturnnBaumWelch", "ReturnnViterbi", "ReturnnEditDistance")


ALL_CASES = bool(os.environ.get("ALL_CASES"))


def one_for_each_class(cases):
    """Those with the most classes come first."""
    chosen, covered = [], set()
    classes = {case.name: set(LAYERS.classes_in(LAYERS.layers_of(case))) for case in cases}
    for case in sorted(cases, key=lambda case: -len(classes[case.name])):
        if classes[case.name] - covered:
            chosen.append(case)
            covered |= classes[case.name]
    return chosen


def assert_no_detour(graph):
    ours = {node.op for node in all_nodes(graph) if node.op.startswith("Returnn") and "CPU" not in node.device}
    assert not {op for op in ours if not op.startswith(RECURSIONS)}


@pytest.mark.parametrize("cases", LAYERS.shared_networks(1000), ids=lambda cases: f"from {cases[0].name}")
def test_layers(cases):
    layers, cases = {"input": LAYERS.INPUT}, cases if ALL_CASES else one_for_each_class(cases)
    for number, case in enumerate(cases):
        inner = {"x": {"class": "copy", "from": "base:input"}, **LAYERS.layers_of(case)}
        inner["output"] = {"class": "copy", "from": "it"}
        layers[f"case{number}"] = {"class": "subnetwork", "from": [], "subnetwork": inner}
    net = Net(layers, outputs=list(layers)[1:], behavior_version=cases[0].behavior_version, train=cases[0].train)
    assert_no_detour(net.function.graph)
    result, params = net(LAYERS.BATCH, padding=30.0), net.params
    for number, case in enumerate(cases):
        assert_close(result.outputs[f"case{number}"], LAYERS.expected(case, params, f"case{number}/"))


@pytest.mark.parametrize("name", list(RF.CASES)[:: 1 if ALL_CASES else 16])
def test_rf(name):
    case = RF.CASES[name]
    step, config = RF.surroundings(case)
    with step, config:
        inputs = case.inputs(rf)
        module, function = case.make(rf, inputs)

        def call(named):
            return rf_cases.as_list(function(types.SimpleNamespace(**named)))

        compiled = rf.compile(call, vars(inputs), model=module, train=case.train)
        assert_no_detour(compiled.graph)
        RF.assert_same(RF.arrays_of(compiled(vars(inputs))), RF.arrays_of(call(vars(inputs))), "against NumPy")
