"""Every layer class against NumPy: padded, empty, by finite differences, in and out of a loop, saved and exported."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from nets import Net, RandomStore, all_nodes, assert_close, assert_gradients_match_differences, sequences

from returnn_tf.engine.checkpoints.files import Checkpoint
from returnn_tf.export.portability import ops_watched
from returnn_tf.network.spec import LAYERS
from returnn_tf.tensor import Target, ops

FILES = sorted(Path(__file__).parent.glob("cases_*.py"))
CASES = [case for path in FILES for case in runpy.run_path(str(path))["CASES"]]
# These need a beam: see test_search.py and test_access.py.
SEARCH_LAYERS = {"choice", "decide", "decide_keep_beam", "choice_get_beam_scores", "choice_get_src_beams"}
SEARCH_LAYERS |= {"split_batch_beam", "select_search_sources"}
SEARCH_LAYERS |= {"ctc_search"}  # in tests/engine/test_ctc_search.py
SEARCH_LAYERS |= {"transducer", "ctc_prefix_scores", "lm_input", "fuse_scores"}  # in test_search_fusion.py there
INPUT = {"class": "linear", "from": "data", "n_out": 4}
BATCH = sequences()
EMPTY = [sequence | {"classes": sequence["classes"][:0]} for sequence in sequences((0, 0))]


def layers_of(case):
    layer = case.layer if "from" in case.layer else {"from": "x", **case.layer}
    return {**case.others, "it": layer}


@pytest.fixture(autouse=True, scope="module")
def cheap_tracing():
    """Nearly all the time goes into making graphs that run a few times on a few numbers."""
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
    tf.debugging.disable_traceback_filtering()
    yield
    tf.debugging.enable_traceback_filtering()
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": False})


class ScoredNet(Net):
    """Its objective depends on every real entry of the output, and on none linearly."""

    def _fetch(self, run, names, with_gradients):
        if with_gradients:
            run.penalties.append(tf.reduce_sum(tf.sin(ops.masked(self.network["output"]).raw)))
        return super()._fetch(run, names, with_gradients)


def network(case, layers, gradients, store=None):
    return ScoredNet(layers, gradients=gradients, store=store, behavior_version=case.behavior_version, train=case.train)


def expected(case, params, scope):
    inputs = [sequence["data"] for sequence in BATCH]
    if "input/W" in params:  # Some cases read labels alone.
        inputs = [x @ params["input/W"] + params["input/b"] for x in inputs]
    params = {name.removeprefix(scope).removeprefix("it/"): value for name, value in params.items()}
    return [case.reference(x, params, s) for x, s in zip(inputs, BATCH, strict=True)]


def checked_result(case, net, scope, by_differences):
    result = net(BATCH)
    assert_close(result.output, expected(case, net.params, scope))
    noisy = net(BATCH, padding=30.0)
    assert_close([noisy.output, noisy.gradients], [result.output, result.gradients])
    assert_close(net(BATCH[2:]).output, result.output[2:])
    # Without a longer sequence beside them, empty ones do not even have padding.
    alone = net(EMPTY)
    assert_close(alone.output, net([*EMPTY, BATCH[0]]).output[:2])
    assert all(np.isfinite(gradient).all() for gradient in alone.gradients.values())
    if by_differences:
        assert_gradients_match_differences(net, BATCH)
    return result


def classes_in(value):
    if isinstance(value, dict):
        yield value.get("class")
        for item in value.values():
            yield from classes_in(item)


def test_every_layer_class_has_a_case():
    covered = {value for case in CASES for value in classes_in(layers_of(case))}
    ours = {name for name in LAYERS if str(LAYERS[name].function.__module__).startswith("returnn_tf.layers")}
    assert sorted(ours - SEARCH_LAYERS - covered) == []


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_layer(case):
    """If the case runs in a loop too, its gradients are checked there."""
    passed = {"x": {"class": "copy", "from": "input"}, "output": {"class": "copy", "from": "it"}}
    net = network(case, {"input": INPUT, **passed, **layers_of(case)}, case.differentiable and not case.in_loop)
    checked_result(case, net, "", by_differences=case.differentiable and not case.in_loop)


@pytest.mark.parametrize("case", [case for case in CASES if case.in_loop], ids=lambda case: case.name)
def test_layer_in_a_loop(case):
    unit = {"x": {"class": "copy", "from": "data:source"}, **layers_of(case), "output": {"class": "copy", "from": "it"}}
    results, store = [], RandomStore()
    for move_out in (False, True):
        loop = {"class": "rec", "from": "input", "unit": unit, "optimize_move_layers_out": move_out}
        net = network(case, {"input": INPUT, "output": loop}, case.differentiable, store)
        results.append(checked_result(case, net, "output/rec/", by_differences=case.differentiable and move_out))
    assert_close(results[0].gradients, results[1].gradients)


def shared_networks(size=40):
    """The cases that can be exported, in groups that can be built together."""
    groups = {}
    for case in CASES:
        if not case.calls_python:
            groups.setdefault((case.behavior_version, case.train), []).append(case)
    return [cases[start : start + size] for cases in groups.values() for start in range(0, len(cases), size)]


def sampled(groups):
    """Every fourth always runs."""
    return [pytest.param(each, marks=pytest.mark.exhaustive if n % 4 != 1 else ()) for n, each in enumerate(groups)]


@pytest.mark.parametrize("cases", sampled(shared_networks()), ids=lambda cases: f"{len(cases)} from {cases[0].name}")
@pytest.mark.slow
def test_checkpoint_and_export(cases, tmp_path):
    """The parameters go through a checkpoint, and then with stock ops alone into a SavedModel."""
    layers = {"input": INPUT}
    for number, case in enumerate(cases):
        inner = {
            "x": {"class": "copy", "from": "base:input"},
            **layers_of(case),
            "output": {"class": "copy", "from": "it"},
        }
        layers[f"case{number}"] = {"class": "subnetwork", "from": [], "subnetwork": inner}
    with ops_watched(Target(ops="stock")):
        net = Net(
            layers,
            outputs=list(layers)[1:],
            behavior_version=cases[0].behavior_version,
            train=cases[0].train,
            target=Target(ops="stock"),
        )
    assert "Returnn" not in str({node.op for node in all_nodes(net.function.graph)})
    params, checkpoint = net.params, Checkpoint(str(tmp_path / "model"))
    checkpoint.save(net.store.variables, step=0)
    for variable in net.store.variables.values():
        variable.assign(tf.zeros_like(variable))
    checkpoint.restore(net.store.variables)

    root = tf.Module()
    root.function, root.captured = net.function, list(net.function.variables)
    tf.saved_model.save(root, tmp_path / "export", {}, tf.saved_model.SaveOptions(experimental_custom_gradients=False))
    loaded = tf.saved_model.load(tmp_path / "export")
    net.function = loaded.function
    result = net(BATCH, padding=30.0)
    for number, case in enumerate(cases):
        assert_close(result.outputs[f"case{number}"], expected(case, params, f"case{number}/"))
