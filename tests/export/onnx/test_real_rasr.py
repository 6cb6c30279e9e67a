"""The files and configs that an export writes, in RASR itself. Scores are compared with the model's teacher forcing."""

import re
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from onnx_exports import exported
from rasr_models import (
    CTC,
    CTC_HEAD,
    DECODERS,
    LABELS,
    LANGUAGE_MODELS,
    SELF_ATTENTION,
    TRANSDUCER,
    cheap_checks,
    features,
)
from real_rasr import needs_rasr, program, recognize, run, word_scores, write_corpus

from returnn_tf.datasets import init_dataset
from returnn_tf.export.rasr.config_text import config_text
from returnn_tf.export.rasr.search_config import search_sections

pytestmark = [needs_rasr, pytest.mark.slow]

SEGMENTS = features(6, 14, 1)
NO_FEEDBACK = """
unit["match"]["from"].remove("feedback")
del unit["feedback"], unit["coverage"]
"""
ALIGNED = """
extern_data["frames"] = {"dim": 5, "sparse": True}
network["output"]["unit"]["output"]["target"] = "frames"
network["output"]["unit"]["last"]["out_type"] = {"shape": (3,), "dtype": "float32"}
"""


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with cheap_checks(monkeypatch):
        yield


def recognized(name, labels_file="labels.txt"):
    """The label of each step, and the score, for each segment."""
    names = Path("out/rasr", labels_file).read_text().split()
    found = recognize(f"out/rasr/{name}.config", SEGMENTS)
    if "labelsync" in Path(f"out/rasr/{name}.config").read_text():
        found = [(labels, 1, score) for labels, _, score in found]
    paths = [np.repeat([names.index(label) for label in labels], frames) for labels, frames, _ in found]
    return paths, [score for *_, score in found]


def forced(model, paths, key="classes"):
    """The log probability of each step."""
    outputs = model.forward("output/probs", data=SEGMENTS, **{key: paths})
    return [np.log(probs[np.arange(len(path)), path]) for probs, path in zip(outputs, paths, strict=True)]


def test_ctc():
    log_probs = [np.log(each) for each in exported(LABELS + CTC).forward(data=SEGMENTS)]
    paths, scores = recognized("ctc", "ctc_labels.txt")
    np.testing.assert_equal(paths, [each.argmax(1) for each in log_probs])
    np.testing.assert_allclose(scores, [each.max(1).sum() for each in log_probs], atol=1e-4)

    log = run(program("flf-tool"), "--config=out/rasr/ctc.config", *write_corpus(SEGMENTS, "abc"))
    texts = re.findall(r'<orth source="recognized">(.*?)</orth>', log, re.DOTALL)
    assert [len(text.split()) for text in texts] == [1 + np.count_nonzero(np.diff(path)) for path in paths]


@pytest.mark.parametrize(
    ("kind", "changes", "scale", "scorer"),
    [
        ("attention", "", 1, "stateful-onnx"),
        ("transformer", "", 0.8, "state-managed-onnx"),
        ("attention", SELF_ATTENTION + NO_FEEDBACK, 1, "state-managed-onnx"),
    ],
    ids=["lstm", "transformer", "both"],
)
def test_attention(kind, changes, scale, scorer):
    model = exported(DECODERS[kind] + changes + '\nnetwork["output"]["include_eos"] = True', signatures=["step"])
    assert scorer in Path("out/rasr/attention.config").read_text()
    paths, scores = recognized("attention")
    limits = [len(each) if kind == "attention" else 6 for each in SEGMENTS]  # beyond which the end costs nothing
    wanted = forced(model, [path[:limit] for path, limit in zip(paths, limits, strict=True)])
    np.testing.assert_allclose(scores, [scale * steps.sum() for steps in wanted], atol=1e-4)
    assert [path[-1] for path in paths] == [0, 0, 0]


def test_an_rf_decoder():
    model = exported(DECODERS["rf"], signatures=["search", "step"])
    assert "state-managed-onnx" in Path("out/rasr/attention.config").read_text()
    paths, _ = recognized("attention")
    assert [path[:-1].tolist() for path in paths] == [best.labels for best, *_ in model.search(data=SEGMENTS)]


def test_a_transformer_in_a_joint_search():
    """Its share of the score is what remains without CTC's, which is the sum over all paths of the labels."""
    config = DECODERS["transformer"] + CTC_HEAD + 'network["output"]["include_eos"] = True'
    model = exported(config, signatures=["forward", "step"])
    paths, scores = recognized("attention_ctc")
    steps = forced(model, [path[:6] for path in paths])
    for path, score, own, probs in zip(paths, scores, steps, model.forward("ctc", data=SEGMENTS), strict=True):
        labels = path[None, :-1].astype("int32")
        loss = tf.nn.ctc_loss(labels, np.log(probs)[:, None], [labels.size], [len(probs)], blank_index=-1)
        np.testing.assert_allclose(score, 0.7 * own.sum() - 0.3 * loss[0], atol=1e-4)


def test_a_hybrid_model():
    """Its flow node reads one cache and fills another, while a search without a model pulls the frames."""
    model = exported(LABELS + 'network = {"output": {"class": "softmax", "from": "data", "loss": "ce"}}')
    corpus, flow = write_corpus(SEGMENTS, "abc"), Path("cache.flow")
    nodes = """<node name="onnx-fwd" filter="onnx-forward" id="$(id)"/><link from="features" to="onnx-fwd:features"/>
    <node name="sink" filter="generic-cache" id="$(id)" path="scores.cache"/><link from="onnx-fwd:output" to="sink"/>
    <link from="sink" to="network:features"/>"""
    flow.write_text(flow.read_text().replace('<link from="features" to="network:features"/>', nodes))
    Path("labels").write_text("a\nb\nc\nd\n")
    search = search_sections("timesync", "labels", 1, {}) | {"*.label-scorer": {"type": "no-op"}}
    Path("all.config").write_text(Path("out/rasr/hybrid.config").read_text() + config_text("", search))
    run(program("flf-tool"), "--config=all.config", *corpus)
    cache = init_dataset({"class": "SprintCacheDataset", "data": {"data": {"filename": "scores.cache"}}})
    for found, wanted in zip(cache.sequences(), model.forward(data=SEGMENTS), strict=True):
        np.testing.assert_allclose(found.features["data"], np.log(wanted), atol=1e-5)


@pytest.mark.parametrize("config", [LABELS + TRANSDUCER + ALIGNED, DECODERS["transducer"]], ids=["limited", "full"])
def test_transducers(config):
    model = exported(config, signatures=["step"])
    paths, scores = recognized("transducer")
    assert list(map(len, paths)) == list(map(len, SEGMENTS))
    np.testing.assert_allclose(scores, [steps.sum() for steps in forced(model, paths, "frames")], atol=1e-4)


@pytest.mark.parametrize("kind", LANGUAGE_MODELS)
def test_language_models(kind):
    model, sentences = exported(LANGUAGE_MODELS[kind]), [[1, 2, 3, 4, 1, 1], [4], [1, 2, 2]]
    Path("text").write_text("".join(" ".join(map(str, words)) + "\n" for words in [*sentences, ["other"]]))
    known = {"known": [0]} if kind == "transformer" else {}
    outputs = [model.forward(delayed=[[0, *words]], **known)[0] for words in sentences]
    wanted = [
        row[word] for x, words in zip(outputs, sentences, strict=True) for row, word in zip(x, [*words, 0], strict=True)
    ]
    *found, unknown, _ = word_scores("out/rasr", "text")
    np.testing.assert_allclose(found, np.log(wanted), atol=1e-4)
    assert unknown == -1e4
