"""Only tf_internals.py uses TensorFlow's private API, and what it does with that works."""

import ast
import re
from pathlib import Path

import tensorflow as tf

from returnn_tf.tensor import tf_internals

ROOT = Path(__file__).parents[2]
FOLDERS = "returnn_tf", "layers", "datasets", "native_ops"
PRIVATE_MODULE = re.compile(r"tensorflow\.(python|core|compiler|_api)\b|.*\b__internal__\b")
UNDOCUMENTED = {"__internal__", "outer_graph"}
# RASR's test client is copied to machines that have TensorFlow alone.
EXEMPT = {"returnn_tf/tensor/tf_internals.py", "returnn_tf/export/rasr/client.py"}


def defined_names(trees):
    """What our own source defines or assigns. A private attribute of any other name is some library's."""
    for node in (node for tree in trees for node in ast.walk(tree)):
        match node:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name) | ast.Name(id=name, ctx=ast.Store()):
                yield name
            case ast.Attribute(attr=name, ctx=ast.Store()):
                yield name


def private_uses(tree, own_names):
    for node in ast.walk(tree):
        match node:
            case ast.ImportFrom(module=str(module), names=names):
                found = any(PRIVATE_MODULE.match(f"{module}.{each.name}") for each in names)
            case ast.alias(name=text) | ast.Constant(value=str(text)):
                found = PRIVATE_MODULE.match(text) or (text in UNDOCUMENTED and isinstance(node, ast.Constant))
            case ast.Attribute(attr=name):
                is_private = re.match("_[a-z]", name) and name not in own_names
                found = is_private or (name in UNDOCUMENTED and ast.unparse(node.value) != "tf_internals")
            case _:
                found = False
        if found:
            yield node.lineno


def test_no_other_file_uses_the_private_api():
    wrong = "from tensorflow.python import x\nfrom tensorflow import core\ntf.__internal__\ng._stack\nself._own"
    assert sorted(private_uses(ast.parse(wrong), {"_own"})) == [1, 2, 3, 4]
    paths = [path for folder in FOLDERS for path in (ROOT / folder).rglob("*.py")]
    trees = {str(path.relative_to(ROOT)): ast.parse(path.read_text()) for path in paths}
    standard = {
        "_replace",
        "_asdict",
        "_fields",
        "_make",
        "_getframe",
        "_current_frames",
        "_exit",
    }  # of named tuples, sys and os
    own_names = {*defined_names(trees.values()), *standard}
    found = [f"{name}:{line}" for name in trees.keys() - EXEMPT for line in private_uses(trees[name], own_names)]
    assert sorted(found) == []


def test_equal_arguments_and_shapes_share_an_op():
    @tf.function(autograph=False)
    def function(x):
        with tf_internals.small_ops_shared():
            with tf.control_dependencies([tf.debugging.Assert(x[0] > 0, [x])]):
                checked = x * 2.0
            own = [tf.constant(2.0), tf.constant(2.0)]
            assert own[0] is not own[1] and tf.shape(x) is tf.shape(x)
            doubled, again, tripled = x * 2.0, x * 2.0, x * 3.0
            assert doubled.op.inputs[1] is again.op.inputs[1] is not checked.op.inputs[1]
            return doubled + again + tripled + checked

    assert function.get_concrete_function(tf.TensorSpec([None]))(tf.constant([1.0])).numpy().tolist() == [9]
