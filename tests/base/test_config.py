import pytest

from returnn_tf.base import Config, UserError


@pytest.fixture
def load(tmp_path):
    def load(text, **overrides):
        (tmp_path / "my.config").write_bytes(text if isinstance(text, bytes) else text.encode())
        return Config.from_files([tmp_path / "my.config"], overrides)

    return load


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_as_editors_save_it(load, encoding):
    assert load('#!rnn.py\r\nname = """é\r\n"""'.encode(encoding)).value("name") == "é\n"


@pytest.mark.parametrize(
    ("old", "text", "new"),
    [
        ("'a'", "12", "12"),
        ("1", "2 * 100", 200),
        ("0.1", "1e-3", 0.001),
        ("0.1", "inf", float("inf")),
        ("True", "false", False),
        ("[1]", "[0.5] * 2", [0.5, 0.5]),
        ("{}", "{'classes': 3}", {"classes": 3}),
        ("['a.log']", "b.log", "b.log"),
        ("None", "net/model.080", "net/model.080"),
        ("None", "3", 3),
    ],
)
def test_an_override_takes_the_type_of_the_value_it_replaces(load, old, text, new):
    config = load(f"key = {old}\ndef later(): return key", key=text)
    assert config.typed_value("key") == new
    assert config.typed_value("later")() == new


def test_the_config_sees_overrides_while_it_runs(load):
    text = """
task = config.value("task", "train")
seen = config.has("beam"), config.has("other"), config.int("beam", 1), config.bool("on", False), config.list("sets")
config.set("made", config.float("scale", 1.0) * 2)
"""
    config = load(text, task="search", beam="012", on="True", sets="a,b", scale="0.25")
    assert config.value("task") == "search"
    assert config.typed_value("seen") == (True, False, 12, True, ["a", "b"])
    assert config.typed_value("made") == 0.5
    assert config.value("beam") == "012"


def test_getters_convert_or_name_the_key():
    config = Config({"none": None, "pair": (1, 2), "one": 1, "half": 0.5, "text": "inf"})
    assert [config.value(key, "default") for key in ("none", "pair", "one")] == ["default", "1,2", "1"]
    assert [config.list(key) for key in ("none", "pair", "one")] == [[], [1, 2], [1]]
    assert (config.bool("one"), config.float("text"), config.int("absent", 3)) == (True, float("inf"), 3)
    for getter, key in [(config.int, "half"), (config.bool, "text"), (config.float, "pair")]:
        with pytest.raises(UserError, match=f"config key '{key}'"):
            getter(key)


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("a = 1\nb = (1,\n", ["my.config', line 2", "SyntaxError"]),
        ("def f():\n    return 1 / 0\nf()", ["my.config', line 2", "ZeroDivisionError", "return 1 / 0"]),
        ("import json\njson.loads('{')", ["my.config', line 2", "JSONDecodeError"]),
        ("config.load_file('absent.config')", ["my.config', line 1", "'absent.config' does not exist"]),
        ('{"task": "train", /* a\nb */\n"x": 1,}', ["my.config', line 3", "not JSON"]),
        ('{"a": ' + "[" * 100_000, ["my.config", "nested too deeply"]),
        ("task train\nlearning_rate = 1", ["my.config', line 2", "#!rnn.py"]),
        ("task train\nlog", ["my.config', line 2", "a key, a space and a value"]),
        ("a = 1\0", ["my.config", "null bytes"]),
    ],
    ids=lambda value: str(value)[:30],
)
def test_errors_name_the_file_and_the_line(load, text, parts):
    with pytest.raises(UserError) as caught:
        load(text)
    assert [part for part in parts if part not in str(caught.value)] == []
    assert len(str(caught.value).splitlines()) <= 3


def test_a_word_cannot_replace_a_number(load):
    with pytest.raises(UserError, match=r"\+\+num_epochs"):
        load("num_epochs = 3", num_epochs="many")


def test_misspelt_keys_are_told_from_helper_variables(load):
    config = load("num_epoch = 3\nmax_seq = 2\nsize = max_seq\nunused = 1", lerning_rate="1", tone="2", unused="2")
    for key in ("num_epochs", "max_seqs", "learning_rate"):
        config.has(key)
    assert dict(config.suspicious_keys()) == {"num_epoch": "num_epochs", "lerning_rate": "learning_rate", "tone": None}
