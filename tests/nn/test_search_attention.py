"""The native ops that stand in for several layers in a search give what those layers give."""

import runpy
from collections import Counter
from pathlib import Path

import pytest
from nets import Net, RandomStore, assert_close, sequences

from returnn_tf import native_ops

DECODERS = runpy.run_path(str(Path(__file__).parents[2] / "tools" / "benchmarks" / "decoders.py"))
ENERGY, PRODUCT, FUSED = "ReturnnAdditiveEnergy", "ReturnnBeamProduct", "ReturnnFusedStep"

pytestmark = pytest.mark.skipif(not native_ops.is_set_up(), reason="the native ops are not built")


def attention(**changes):
    network = DECODERS["attention"](4, 1, 3, 4)
    for name, options in changes.items():
        network["output"]["unit"][name] |= options
    return network


def checked_ops(network):
    """How often each type of op runs in the search's loop. Its results must be those of the stock ops."""
    store = RandomStore()
    fused = Net(network, search=True, store=store)
    with native_ops.twins_only():
        plain = Net(network, search=True, store=store)(sequences())
    found = fused(sequences(), padding=float("nan"))
    assert_close([found.output, found.scores], [plain.output, plain.scores])
    return Counter(node.op for node in nodes_that_run(fused.function.graph).values())


def nodes_that_run(graph):
    """Those that the results of the step need, by name."""
    functions = graph.as_graph_def().library.function
    [step] = [each for each in functions if any(node.op == "TopKV2" for node in each.node_def)]
    nodes, needed, pending = {node.name: node for node in step.node_def}, {}, list(step.ret.values())
    while pending:
        if (name := pending.pop().lstrip("^").partition(":")[0]) in nodes and name not in needed:
            needed[name] = nodes[name]
            pending += nodes[name].input
    return needed


@pytest.mark.parametrize(
    ("network", "expected"),
    [
        (attention(energy={"with_bias": True}), {ENERGY, PRODUCT}),
        (attention(match={"from": ["query", "base:keys"]}), {ENERGY, PRODUCT}),
        (attention(match={"activation": "tanh"}, energy={"from": "match"}), {ENERGY, PRODUCT}),
        (attention(feedback={"with_bias": True}), {PRODUCT}),
        (attention(feedback={"activation": "sigmoid"}), {PRODUCT}),
        (attention(match={"kind": "average"}), {PRODUCT}),
        (attention(match={"with_bias": True}), {PRODUCT}),
        (attention(match={"from": ["base:keys", "query", "query"]}), {PRODUCT}),
        (attention(match={"activation": "tanh"}), {PRODUCT}),
        (attention(match={"batch_norm": True}), {PRODUCT}),
    ],
)
def test_additive_attention(network, expected):
    assert checked_ops(network).keys() & {ENERGY, PRODUCT} == expected


DROPPED = {
    "dropped": {"class": "dropout", "from": "cross0_weights", "dropout": 0.1},
    "cross0_heads": {"weights": "dropped"},
}
GATED = {
    "wide": DECODERS["linear"]("hidden0_in", 8),
    "hidden0_out": {"class": "gating", "from": "wide", "activation": "swish"},
}
SHIFTS = {"class": "relative_positional_encoding", "from": "self0_in", "n_out": 2, "clipping": 2}


@pytest.mark.parametrize(
    ("changes", "runs", "is_attention_fused"),
    [
        (DROPPED | GATED, 2, True),
        ({"shifts": SHIFTS, "self0_out": {"key_shift": "shifts"}, "self0_projected": {"batch_norm": True}}, 4, True),
        ({"cross0_weights": {"window_start": 1, "window_size": 2}}, 2, False),
    ],
)
def test_runs_of_a_transformers_layers_are_one_op_each(changes, runs, is_attention_fused):
    network = DECODERS["transformer"](4, 1, 3, 4, heads=2)
    unit = network["output"]["unit"]
    unit |= {name: options if "class" in options else unit[name] | options for name, options in changes.items()}
    ops = checked_ops(network)
    assert (ops[FUSED], not ops[PRODUCT]) == (runs, is_attention_fused)


def test_a_hypothesis_that_has_ended_is_skipped_only_if_nothing_can_tell():
    def is_independent(**layers):
        network = DECODERS["attention"](4, 1, 3, 4)
        network["output"]["unit"] |= layers
        nodes = nodes_that_run(Net(network, search=True).function.graph)
        masks = [nodes[node.input[1].partition(":")[0]] for node in nodes.values() if node.op == FUSED]
        return any(mask.op == "Cast" for mask in masks)

    centred = {"class": "eval", "from": "readout", "eval": "source(0) - tf.reduce_mean(source(0), 0)"}
    maxout = {"class": "reduce_out", "mode": "max", "num_pieces": 2, "from": "centred"}
    assert is_independent()
    assert not is_independent(centred=centred, maxout=maxout)
