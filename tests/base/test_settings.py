"""`Settings` is the one place that declares a config key, and the only way in which the source reads one."""

import ast
import dataclasses
import re
from pathlib import Path

import pytest

from returnn_tf.base import Config, Settings, UserError
from returnn_tf.base.settings import IGNORED_KEYS, KEYS, ONLY_VALUES, REFUSED_KEYS

ROOT = Path(__file__).parents[2]
FILES = [
    path for folder in ("returnn_tf", "layers", "datasets", "native_ops") for path in (ROOT / folder).rglob("*.py")
]
GETTERS = {"has", "typed_value", "opt_typed_value", "is_true", "value", "int", "float", "bool", "list"}


def reads_by_string(source):
    """The lines that name a key in a getter of a config, or that look into its namespace."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Call(func=ast.Attribute(value=owner, attr=method), args=[ast.Constant() | ast.JoinedStr(), *_]):
                is_getter = method in GETTERS and ast.unparse(owner).lower().endswith("config")
                if is_getter or method == "config_flag" or (method == "get" and "typed_dict" in ast.unparse(owner)):
                    yield node.lineno
            case ast.Call(func=ast.Name("config_flag"), args=[ast.Constant() | ast.JoinedStr(), *_]):
                yield node.lineno
            case ast.Subscript(value=ast.Attribute(attr="typed_dict"), slice=ast.Constant(), ctx=ast.Load()):
                yield node.lineno


def test_the_source_reads_no_key_by_string():
    wrong = 'config.int("a")\nself._config.value(f"b_{x}")\nrf.config_flag("c")\nc.typed_dict["d"]\nconfig.value(name)'
    assert sorted(reads_by_string(wrong)) == [1, 2, 3, 4]
    assert [f"{path}:{line}" for path in FILES for line in reads_by_string(path.read_text())] == []


def test_the_source_uses_each_key():
    """By its name, or by a name that is put together."""
    words = {word for path in FILES if path.parts[-2:] != ("base", "settings.py") for word in _words(path)}
    prefixes = "rf_use_mask_", "pretrain_", "learning_rate_", "newbob_learning_rate_"
    computed = {prefix + word for prefix in prefixes if prefix in words for word in words}
    computed |= {word + suffix for suffix in ("_train", "_dev") if suffix in words for word in words}
    assert sorted(KEYS.keys() - words - computed) == []


def _words(path):
    return re.findall(r"\w+", path.read_text())


def test_no_key_is_declared_twice():
    (cls,) = (n for n in ast.parse((ROOT / "returnn_tf/base/settings.py").read_text()).body if type(n) is ast.ClassDef)
    names = [node.targets[0].id for node in cls.body if isinstance(node, ast.Assign) and node.targets[0].id != "_key"]
    names += [*REFUSED_KEYS, *ONLY_VALUES, *IGNORED_KEYS]
    assert sorted(names) == sorted(set(names))


def test_a_value_is_converted_when_it_is_asked_for():
    config = Config({"window": "hann", "learning_rate": 1}, {"num_epochs": "7", "pretrain": "false"})
    settings = config.settings
    assert (settings.num_epochs, repr(settings.learning_rate), settings.pretrain) == (7, "1.0", None)
    assert (settings.save_interval, settings.is_set(Settings.save_interval)) == (1, False)
    with pytest.raises(UserError, match="config key 'window':\n  expected a whole number, got 'hann'"):
        _ = settings.window
    config.typed_dict["window"] = 3
    assert settings.window == 3
    with pytest.raises(dataclasses.FrozenInstanceError):
        settings.window = 5


def test_a_typo_is_found_whatever_the_task_has_read():
    config = Config({"serch_output_file": "out", "search_data": "dev", "extra_update": [], "my_size": 3})
    assert dict(config.suspicious_keys()) == {
        "serch_output_file": "search_output_file",
        "extra_update": "extra_updates",
    }


def test_a_lacking_key_is_refused_by_the_tasks_that_it_would_change():
    settings = Config({"extra_updates": {"x": 1}, "tf_jit": True, "seq_drop": 0}).settings
    settings.check_supported("forward")
    with pytest.raises(UserError, match=r"not supported yet: 'extra_updates'\."):
        settings.check_supported("train")
    assert settings.ignored_keys() == ["tf_jit"]


def test_changes_that_leave_the_config_as_it_is(tmp_path):
    (tmp_path / "my.config").write_text("task = 'train'\ndef seen(): return task")
    config = Config.from_files([tmp_path / "my.config"])
    before = dict(config.typed_dict)
    copied = config.copy(task="eval")
    copied.set("batch_size", 9)
    assert (copied.settings.task, config.typed_dict) == ("eval", before)
    with config.temporarily(task="search"):
        config.set("batch_size", 9)
        assert config.typed_value("seen")() == "search"
    assert config.typed_dict == before
