"""The `>>>` examples in the docstrings of the public names give what they show.

An example runs in an empty folder. It sees `np`, `tf`, `returnn_tf`, `rf`, `Dim` and `Tensor`, and imports the rest.
"""

import contextvars
import doctest
import importlib
import inspect
import re

import numpy as np
import pytest
import tensorflow as tf
import tiny_llama
import tiny_wav2vec2
import tiny_whisper

import returnn_tf
import returnn_tf.frontend as rf

RF_PACKAGES = [f"returnn_tf.frontend{part}" for part in ("", ".audio", ".init", ".nested")]
PUBLIC_PACKAGES = ["returnn_tf", *RF_PACKAGES, "returnn_tf.datasets", "returnn_tf.native_ops"]
LLAMA = "HuggingFaceTB/SmolLM2-135M-Instruct"
WAV2VEC2 = "facebook/wav2vec2-base-960h"
WHISPER = "openai/whisper-tiny"
NAMES = {"np": np, "tf": tf, "returnn_tf": returnn_tf, "rf": rf, "Dim": rf.Dim, "Tensor": rf.Tensor}


def examples():
    """The docstrings with examples of each public package, of the names in its `__all__`, and of their methods."""
    found = {}
    for package in map(importlib.import_module, PUBLIC_PACKAGES):
        tests = doctest.DocTestFinder(recurse=False).find(package, globs={})
        for name in getattr(package, "__all__", ()):
            value = getattr(package, name)
            if inspect.isroutine(value) or inspect.isclass(value):
                tests += doctest.DocTestFinder().find(value, f"{package.__name__}.{name}", module=False, globs={})
        for test in tests:
            if test.examples:
                found.setdefault(test.docstring, test)
    return list(found.values())


@pytest.mark.parametrize("test", examples(), ids=lambda test: test.name)
def test_example(test, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    test.globs = dict(NAMES)
    report = []
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    if LLAMA in test.docstring:  # A folder of that name comes before the Hub, so nothing is fetched.
        (tmp_path / LLAMA).mkdir(parents=True)
        tiny_llama.write(tmp_path / LLAMA, tiny_llama.CONFIG, tiny_llama.random_weights(tiny_llama.CONFIG))
    if WAV2VEC2 in test.docstring:
        (tmp_path / WAV2VEC2).mkdir(parents=True)
        config = tiny_wav2vec2.POST_NORM
        tiny_wav2vec2.write(tmp_path / WAV2VEC2, config, tiny_wav2vec2.random_weights(config))
    if WHISPER in test.docstring:
        tiny_whisper.write(tmp_path / WHISPER)
    # In a context of its own, so that an example which sets a default leaves no trace.
    assert not contextvars.Context().run(runner.run, test, out=report.append).failed, "".join(report)


def public_callables():
    for package in map(importlib.import_module, PUBLIC_PACKAGES):
        for name in package.__all__:
            value = getattr(package, name)
            if inspect.isfunction(value) or inspect.isclass(value):
                yield f"{package.__name__}.{name}", value


def test_each_public_name_has_an_example():
    assert [name for name, value in public_callables() if ">>>" not in (value.__doc__ or "")] == []


def explained_words(value):
    """Those in its docstring, and in that of any name to which it refers for its arguments."""
    text = value.__doc__.partition(">>>")[0]
    words = set(re.findall(r"\w+", text))
    for other in re.findall(r"(?:those|arguments)\s+of\s+`(\w+)`", text):
        if referred := getattr(rf, other, None) or getattr(rf.init, other, None):
            words |= explained_words(referred)
    return words


def test_rf_explains_each_argument():
    unexplained = {}
    for name, value in public_callables():
        if name.startswith("returnn_tf.frontend."):
            parameters = inspect.signature(value).parameters.values()
            named = {each.name for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)}
            unexplained[name] = named - explained_words(value)
    assert {name: arguments for name, arguments in unexplained.items() if arguments} == {}
