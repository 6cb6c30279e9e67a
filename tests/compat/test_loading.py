"""Configs in a program of the user's: several at once, and without a trace in the process."""

import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest
from nets import Net, assert_close, sequences

from returnn_tf.base import UserError
from returnn_tf.compat import load_config

ASKING = """
from returnn.config import get_global_config
import shared_helper
size = config.int("size", 1)
def own_size(): return get_global_config().int("size")
"""
SCALING = """
from returnn.tf.layers.base import _ConcatInputLayer, register_layer_class
class Scale(_ConcatInputLayer):
    layer_class = "{name}"
    def __init__(self, **options):
        super().__init__(**options)
        self.output.placeholder = self.input_data.placeholder * {factor}
register_layer_class(Scale)
"""


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)

    def write(name, text):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return write


def test_each_config_is_the_global_one_for_its_own_code(write):
    write("shared_helper.py", "from returnn.config import get_global_config as ask\nsize = lambda: ask().int('size')")
    first, second = (load_config(write("my.config", ASKING), size=size) for size in (2, 3))
    with ThreadPoolExecutor(1) as thread:
        assert [thread.submit(each.typed_value("own_size")).result() for each in (first, second)] == [2, 3]
    with first.as_global():
        assert first.typed_value("shared_helper").size() == 2
    assert first.typed_value("shared_helper").size() == 3


def test_keywords_replace_keys_and_a_dict_is_copied(write):
    text = "beam = 4\nseen = config.typed_value('rates'), config.value('task')\nrates = None"
    config = load_config(write("my.config", text), beam=[8], rates=(1, 2), task="Search")
    assert [config.typed_dict[key] for key in ("beam", "seen", "rates")] == [[8], ((1, 2), "search"), (1, 2)]
    given = {"num_epochs": 3}
    assert load_config(given, num_epochs=4).settings.num_epochs == 4
    assert given == {"num_epochs": 3}


def factor_of(config, name):
    batch = sequences()
    with config.as_global():
        output = Net({"output": {"class": name, "from": "data"}}, config=config)(batch).output
    return float(output[0][0, 0] / batch[0]["data"][0, 0])


def test_layer_classes_belong_to_their_config(write):
    two, three = (load_config(write("my.config", SCALING.format(name="copy", factor=n))) for n in (2, 3))
    assert_close([factor_of(config, "copy") for config in (two, three, load_config({}))], [2.0, 3.0, 1.0])


def test_each_config_that_imports_a_module_gets_its_layer_classes(write):
    write("shared_layers.py", SCALING.format(name="fivefold", factor=5))
    configs = [load_config(write("my.config", "import shared_layers")) for _ in range(2)]
    assert_close([factor_of(config, "fivefold") for config in configs], [5.0, 5.0])
    with pytest.raises(UserError, match="unknown layer class 'fivefold'"):
        factor_of(load_config({}), "fivefold")


def test_the_program_keeps_its_own_modules(tmp_path):
    (packages := tmp_path / "site-packages").mkdir()
    (packages / "returnn.py").write_text("whose = 'the program'")
    (packages / "installed.py").write_text("from returnn.util.basic import hms")
    text = "import installed\ndef later():\n    from Util import hms\n    return hms(61), hms is installed.hms"
    (tmp_path / "my.config").write_text(text)
    script = """
        import sys, returnn
        from returnn_tf.compat import load_config
        finders = list(sys.meta_path)
        print(load_config("my.config").typed_value("later")())
        import returnn as again
        print(again.whose, sys.meta_path == finders, [n for n in sys.modules if n.startswith(("returnn.", "Util"))])
    """
    command, environment = [sys.executable, "-c", textwrap.dedent(script)], os.environ | {"PYTHONPATH": str(packages)}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.stdout.splitlines() == ["('0:01:01', True)", "the program True []"], done.stderr
