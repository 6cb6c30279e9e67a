"""Every public name of rf: the same values on all back ends, with any padding, and as an independent source has."""

import ast
import doctest
import inspect
import operator
import sys
import types

import numpy as np
import pytest
import tensorflow as tf
from rf_cases import FOLDER, RECORDING, Case, Inputs, as_arrays, as_list, collect, objective

import returnn_tf.frontend as rf
from returnn_tf import tensor as core
from returnn_tf.engine.eager import LoadedParameters
from returnn_tf.frontend.backend import current
from returnn_tf.frontend.eager.backend import EagerLayers
from returnn_tf.frontend.eager.replay import Replays
from returnn_tf.frontend.lowering.backend import variable_name
from returnn_tf.frontend.lowering.places import Entry
from returnn_tf.frontend.run_context import RunCtx, running

CASES, TESTED_ELSEWHERE = collect()
REPLAYS = Replays()  # One for all cases, so that a call which is taken for another kind shows.
NAMESPACES = ["audio", "init", "nested"]
PUBLIC = {*rf.__all__, *(f"{space}.{name}" for space in NAMESPACES for name in getattr(rf, space).__all__)}
PUBLIC -= {*NAMESPACES, "init.ParamInitType"}  # Neither a namespace nor a type alias can be called.
PUBLIC -= {
    "CausalSelfAttentionState",
    "Loss",
    "SearchResult",
    "TransducerResult",
}  # Only rf makes these. The tests of their makers check them.
TESTED_BY_THEIR_EXAMPLES = [
    *("IEncoder", "ISeqDownsamplingEncoder", "RunCtx", "init.ParamInit", "with_kept_state"),
    *("get_tensor_consumers", "get_tensor_dependencies", "walk_tensor_consumers"),
]


class Watched:
    """A namespace that notes which of its names are looked up."""

    def __init__(self, namespace, seen, prefix=""):
        self._namespace, self._seen, self._prefix = namespace, seen, prefix

    def __getattr__(self, name):
        self._seen.add(self._prefix + name)
        value = getattr(self._namespace, name)
        return Watched(value, self._seen, f"{name}.") if name in NAMESPACES else value


def surroundings(case):
    """Where upstream's results are those of a whole batch, so must ours be. test_padding.py has the default."""
    config = {"behavior_version": case.version, "mask_padding": not case.sees_padding}
    return running(RunCtx(stage="train_step", train_flag=case.train)), rf.use_config(config)


def gradient_in_graph(results, x):
    graph, total = current(), objective(rf, results)
    [raw] = tf.gradients(graph.value(rf.convert_to_tensor(total) + 0.0).raw, [graph.value(x).raw])
    if raw is None:
        return rf.zeros_like(x)
    graph.assembly.give("gradient", core.Tensor(tf.convert_to_tensor(raw), x.dims))
    return graph.tensor(Entry("gradient", graph.top))


def run_eagerly(function, module, train):
    """The arrays of the results of `function`, from the back end that runs layers at once."""
    parameters = module.named_parameters() if module is not None else ()
    variables = {variable_name(path): tf.Variable(parameter.raw_tensor) for path, parameter in parameters}
    rules = {"behavior_version": rf.behavior_version(), "exact_dims": True, "mask_padding": False}
    with core.RunContext(LoadedParameters(variables), train=train, **rules), EagerLayers(module, {}, REPLAYS).active():
        return arrays_of(function())


def arrays_of(results):
    return [as_arrays(rf, x) for x in results]


def assert_same(found, wanted, what):
    assert len(found) == len(wanted), what
    for index, (ours, theirs) in enumerate(zip(found, wanted, strict=True)):
        assert [x.shape for x in ours] == [np.shape(x) for x in theirs], f"{what}, result {index}"
        assert ours[0].dtype.kind == np.asarray(theirs[0]).dtype.kind, f"{what}, result {index}"
        for x, y in zip(ours, theirs, strict=True):
            np.testing.assert_allclose(x, y, rtol=2e-4, atol=2e-4, err_msg=f"{what}, result {index}")


def recorded(name):
    results = {}
    with np.load(RECORDING) as file:
        for key in (key for key in file if key.startswith(f"{name} ")):
            results.setdefault(key.split()[1], []).append(file[key])
    return list(results.values())


@pytest.mark.parametrize("name", CASES)
def test_case(name):
    case = CASES[name]
    assert case.recorded or case.expected, "the back ends share much code, so a case needs an independent answer"
    step, config = surroundings(case)
    with step, config:
        inputs = case.inputs(rf)
        module, function = case.make(rf, inputs)

        def call(named):
            results = as_list(function(types.SimpleNamespace(**named)))
            in_graph = case.recorded and not rf.is_executing_eagerly()
            return [*results, gradient_in_graph(results, named["x"])] if in_graph else results

        compiled = rf.compile(call, vars(inputs), model=module, train=case.train)
        from_graph = arrays_of(compiled(vars(inputs)))
        from_layers = run_eagerly(lambda: call(vars(inputs)), module, case.train)
        assert_same(from_layers, from_graph[: len(from_layers)], "eager layers against the graph")
        on_numpy = call(vars(inputs))
        eager = arrays_of(on_numpy)
        assert_same(from_graph[: len(eager)], eager, "the graph against NumPy")
        if case.recorded:
            assert_same(from_graph, recorded(name), "against upstream")
        if case.expected:
            values = [[case.as_array(x)] for x in on_numpy] if case.as_array else [arrays[:1] for arrays in eager]
            assert_same(values, [[x] for x in as_list(case.expected(inputs))], "expected")
        if case.inputs is Inputs and not case.sees_padding:
            other = vars(Inputs(rf, junk=7.0, extra=2))
            assert_same(arrays_of(compiled(other)), from_graph, "the graph with other padding")
            assert_same(arrays_of(call(other)), eager, "NumPy with other padding")


def names_called_by(case):
    """The public names that the case looks up, and that then run: a function, or the constructor of a class."""
    looked_up, functions, classes = set(), set(), set()

    def note(frame, event, _):
        if event == "call":
            functions.add(frame.f_code)
            if frame.f_code.co_name == "__init__":
                classes.add(type(frame.f_locals.get("self")))

    step, config = surroundings(case)
    before = sys.getprofile()
    sys.setprofile(note)
    try:
        with step, config:
            inputs = case.inputs(Watched(rf, looked_up))
            case.make(Watched(rf, looked_up), inputs)[1](inputs)
    finally:
        sys.setprofile(before)

    def has_run(value):
        if inspect.isclass(value):
            return value in classes
        return value.__code__ in functions if inspect.isfunction(value) else True  # A constant can only be read.

    return {name for name in looked_up if has_run(operator.attrgetter(name)(rf))}


def names_called_in(code):
    """The names of rf that `code` calls, or derives a class from."""
    nodes = list(ast.walk(ast.parse(code)))
    used = [node.func for node in nodes if isinstance(node, ast.Call)]
    used += [base for node in nodes if isinstance(node, ast.ClassDef) for base in node.bases]
    return {text.removeprefix("rf.") for text in map(ast.unparse, used) if text.startswith("rf.")}


def test_every_public_name_is_called():
    called = set().union(*map(names_called_by, CASES.values()))
    for file, names in TESTED_ELSEWHERE:
        called |= set(names.split()) & names_called_in((FOLDER / file).read_text())
    for name in TESTED_BY_THEIR_EXAMPLES:
        called |= {name} & names_called_in(doctest.script_from_examples(operator.attrgetter(name)(rf).__doc__))
    assert sorted(PUBLIC - called) == []


def test_a_name_that_is_only_looked_up_does_not_count():
    case = Case(lambda rf, _: (None, lambda d: [rf.exp, rf.Linear, rf.tanh(d.x)]))
    assert names_called_by(case) & {"exp", "Linear", "tanh"} == {"tanh"}
