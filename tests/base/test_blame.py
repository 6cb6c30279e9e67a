"""Our own bugs keep their traceback and exit with status 1; the user's mistakes are short, with status 2."""

import textwrap

import pytest
from nets import Net

from returnn_tf import compat
from returnn_tf.base import UserError
from returnn_tf.base.blame import user_code
from returnn_tf.cli.program import main
from returnn_tf.network import params
from returnn_tf.network.spec import LAYERS

DATA = "extern_data = {'data': {'dim': 4}, 'classes': {'dim': 3, 'sparse': True}}\n"
LINEAR = "{'class': 'linear', 'from': 'data', 'n_out': 2}"
MODELS = {
    "layer": f"network = {{'output': {LINEAR}}}",
    "loop": """network = {'output': {'class': 'rec', 'from': 'data', 'unit': {
        'output': {'class': 'linear', 'from': ['data:source', 'prev:output'], 'n_out': 2}}}}""",
    "under config code": """
        import tensorflow as tf
        def scaled(source, **_):
            return source(0) * tf.get_variable("scale", [4])
        network = {"output": {"class": "eval", "from": "data", "eval": scaled}}""",
    "rf": """
        import returnn.frontend as rf
        def get_model(**_):
            return rf.Linear(rf.Dim(4), rf.Dim(2))
        def train_step(*, model, extern_data, **_):
            x, _ = rf.replace_dim(extern_data["data"], in_dim=extern_data["data"].feature_dim, out_dim=model.in_dim)
            rf.reduce_sum(model(x), axis=model.out_dim).mark_as_loss("sum")""",
}
BUGS = {"AssertionError": "assert not a", "KeyError": "{}['lost']", "TypeError": "None + 1", "ValueError": "x, y = []"}


@pytest.fixture
def summary(tmp_path, monkeypatch, capsys):
    """The exit status and stderr of `returnn-tf summary` on a config's text."""
    monkeypatch.chdir(tmp_path)

    def summary(text):
        (tmp_path / "my.config").write_text(DATA + textwrap.dedent(text))
        return main(["summary", "my.config"]), capsys.readouterr().err

    return summary


def our_function(statement):
    """A function with this body, as if it stood in one of our modules."""
    namespace = {"__name__": params.__name__}
    exec(f"def broken(*a, **k):\n    {statement}", namespace)
    return namespace["broken"]


@pytest.mark.parametrize("bug", BUGS)
@pytest.mark.parametrize("model", MODELS)
def test_our_bug_keeps_its_traceback(summary, monkeypatch, model, bug):
    assert summary(MODELS[model]) == (0, "")
    monkeypatch.setattr(params.ShapeStore, "get", our_function(BUGS[bug]))
    status, err = summary(MODELS[model])
    assert status == 1
    assert "Traceback" in err
    assert f"in broken\n{bug}" in err


def test_finding_the_shapes_of_a_loop_does_not_swallow_a_bug(monkeypatch):
    """`combine` fails only on the scalar that stands in for `prev:output` in the first trace."""
    spec = LAYERS["combine"]
    assert spec.annotated_with("eval", str)  # The hints are read from the real function, once.
    broken = our_function("assert all(x.dims for x in a[1:]); return real(*a, **k)")
    broken.__globals__["real"] = spec.function
    monkeypatch.setattr(spec, "function", broken)
    unit = {"output": {"class": "combine", "kind": "add", "from": ["data:source", "prev:output"]}}
    with pytest.raises(AssertionError) as caught:
        Net({"output": {"class": "rec", "from": "data", "unit": unit}})
    assert caught.value.__notes__ == ["while building layer 'output/output' (combine)"]


def layer(options):
    return f"network = {{'output': {{'from': 'data', {options}}}}}"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (layer("'class': 'linear', 'n_out': 2, 'L2': 0.1, 'param_dropout': [1], 'name_scope': 3"), "takes"),
        (layer("'class': 'pool', 'mode': 'max', 'pool_size': 2.5"), "layer 'output' (pool)"),
        (layer("'class': 'copy', 'target': 3"), "'target' takes str or list of str or None, not 3"),
        (layer("'class': 'softmax', 'loss': 'ce', 'loss_opts': 3"), "'loss_opts' takes dict or None"),
        (layer("'class': 'eval', 'eval': 'source(0) +'"), "SyntaxError"),
        (layer("'class': 'eval', 'eval': 'source(0) + {}[1]'"), "KeyError: 1"),
        (layer("'class': 'eval', 'eval': 'tf.matmul(source(0), tf.ones([7, 2]))'"), "Dimensions must be equal"),
        (layer("'class': 'eval', 'eval': lambda source, **_: [][0]"), "line 2:\n  IndexError"),
        (layer("'class': 'eval', 'eval': lambda x: x"), "unexpected keyword argument 'source'"),
        (layer("'class': 'eval', 'eval': lambda source, **_: source(0, as_data=True).get_dim_tag(9)"), "IndexError"),
        ("def get_network(): pass", "unexpected keyword argument 'epoch'"),
        ("def get_network(epoch, **_): assert epoch > 99", "line 2:\n  AssertionError"),
        ("import returnn.frontend as rf\nrf.softmax(3, axis=rf.Dim(2))", "takes Tensor"),
        ("import returnn.frontend as rf\nrf.Module()(1)", "defines no __call__"),
        ("import json\njson.loads('{')", "line 3:\n  JSONDecodeError"),
    ],
)
def test_a_mistake_is_short(summary, text, words):
    status, err = summary(text)
    assert status == 2, err
    assert words in err
    assert "Traceback" not in err


def test_a_function_of_the_calling_program_counts_as_the_users():
    with pytest.raises(UserError, match=r"layer 'output' \(eval\):\n  KeyError: 'mine'"):
        Net({"output": {"class": "eval", "from": "data", "eval": lambda **_: {}["mine"]}})
    with pytest.raises(UserError, match="in dataset 'train':\n  KeyError"), user_code("dataset 'train'"):
        (lambda: {}["mine"])()
    with pytest.raises(KeyError), user_code("dataset 'train'"):
        (lambda: our_function(BUGS["KeyError"])())()


def test_a_bug_while_the_config_loads(tmp_path, monkeypatch):
    monkeypatch.setattr(compat.ShellConfig, "int_list", our_function(BUGS["KeyError"]))
    (tmp_path / "my.config").write_text("sizes = config.int_list('sizes')")
    with pytest.raises(KeyError, match="lost"):
        compat.load_config(tmp_path / "my.config")
