"""A CTC model is searched without glue. Its input is its logits here, so the right answers are known."""

import ast
import importlib.util
import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
from ctc_paths import collapsed, label_sequences
from path_sums import log_softmax
from rasr_models import cheap_checks

import returnn_tf
import returnn_tf.frontend as rf
from returnn_tf.base import UserError
from returnn_tf.datasets import BatchOptions
from returnn_tf.datasets.vocabulary import as_vocabulary
from returnn_tf.engine.ctc_search import ctc_decoder, ctc_graph
from returnn_tf.engine.inference import Inference
from returnn_tf.speech.runner import run_rows

LETTERS = [" ", "a", "ü"]
VOCAB = {"class": "CharacterTargets", "labels": LETTERS, "unknown_label": None}
DATA = {"data": {"dim": 4}, "classes": {"dim": 3, "sparse": True, "vocab": VOCAB}}
LOGITS = [3 * np.random.default_rng(size).normal(size=(size, 4)).astype("float32") for size in (4, 1, 3)]
SOFTMAX = {"class": "activation", "activation": "softmax", "from": "data"}
CTC = {"loss": "ctc", "target": "classes"}


def load(**config):
    return returnn_tf.load({"extern_data": DATA, "allow_random_model_init": True, **config})


def rf_config(blank=3, targets=lambda labels: labels, forward=None, trains=True):
    def train_step(*, model, extern_data):
        x, labels = extern_data["data"], extern_data["classes"]
        dims = {"input_spatial_dim": x.dims[1], "targets_spatial_dim": labels.dims[1], "blank_index": blank}
        rf.ctc_loss(logits=model.scale * x * 1.0, targets=targets(labels), **dims).mark_as_loss("ctc")
        rf.ctc_loss(logits=-x, targets=targets(labels), **dims).mark_as_loss("shallower")

    def get_model(**_):
        model = rf.Module()
        model.scale = rf.Parameter([])
        model.scale.initial = 1.0
        return model

    def forward_step(*, model, extern_data):
        forward(extern_data["data"])

    steps = {"train_step": train_step if trains else None, "forward_step": forward and forward_step}
    return {"get_model": get_model, "behavior_version": 21, **steps}


def marks(function, name="output"):
    return lambda x: function(x, axis=x.feature_dim).mark_as_output(name)


def own_search(x, **options):
    found = rf.ctc_search(x, in_spatial_dim=x.dims[1], blank_index=3, **options)
    found.labels.mark_as_default_output()
    found.scores.mark_as_output("scores")


def eagerly(x):
    assert rf.reduce_sum(x, axis=x.dims).item()
    x.mark_as_default_output()


LOSS_LAYER = {"class": "ctc_loss", "from": [], "logits": "data", "targets": "data:classes", "loss": "as_is"}
MODELS = {
    "softmax": {"network": {"output": SOFTMAX | CTC}},
    "loss on a copy": {"network": {"output": SOFTMAX, "ctc": {"class": "copy", "from": "output", **CTC}}},
    "no output layer": {"network": {"ctc": SOFTMAX | CTC}},
    "loss layer": {"network": {"ctc": LOSS_LAYER}},
    "no loss": {"network": {"output": SOFTMAX}, "ctc_blank_index": 3},
    "layer": {"network": {"output": {"class": "ctc_search", "from": "data"}}},
    "train_step": rf_config(),
    "probabilities": rf_config(forward=marks(rf.softmax)),
    "other name": rf_config(forward=marks(rf.log_softmax, "log_probs")),
    "no frames": rf_config(forward=marks(rf.reduce_max)),
    "forward_step": rf_config(forward=marks(rf.log_softmax), trains=False),
    "eager": rf_config(forward=eagerly),
    "rf.ctc_search": rf_config(forward=own_search),
}


@pytest.mark.parametrize("name", MODELS)
def test_greedy_search(name):
    for (found,), logits in zip(load(**MODELS[name]).search(data=LOGITS), LOGITS, strict=True):
        assert tuple(found.labels) == collapsed(logits.argmax(1), 3)
        assert found.text == "".join(LETTERS[label] for label in found.labels)
        assert found.score == pytest.approx(log_softmax(logits).max(1).sum(), abs=1e-4)


@pytest.mark.parametrize("name", ["softmax", "probabilities"])
def test_n_best_lists_sum_over_paths(name):
    for n_best, logits in zip(load(**MODELS[name], beam_size=130).search(data=LOGITS), LOGITS, strict=True):
        wanted = label_sequences(log_softmax(logits), 3)
        assert [tuple(each.labels) for each in n_best] == list(wanted)
        assert [each.score for each in n_best] == pytest.approx(list(wanted.values()), abs=1e-4)


@pytest.mark.parametrize(
    ("config", "blank", "shift"),
    [
        ({"network": {"output": SOFTMAX | CTC | {"loss_opts": {"ctc_opts": {"blank_index": 1}}}}}, 1, 0),
        (rf_config(blank=1), 1, 0),
        (rf_config(blank=0, targets=lambda labels: labels + 1), 0, 1),
    ],
)
def test_other_blanks(config, blank, shift):
    wanted = [[label - shift for label in collapsed(logits.argmax(1), blank)] for logits in LOGITS]
    assert [found.labels for (found,) in load(**config).search(data=LOGITS)] == wanted


def test_labels_that_the_step_computes_are_not_guessed():
    with pytest.raises(UserError, match="computed from 'classes'"):
        load(**rf_config(targets=lambda labels: 2 - labels)).search(data=LOGITS)


def test_nan_is_refused():
    with pytest.raises(UserError, match="NaN"):
        load(**MODELS["softmax"], beam_size=2).search(data=[np.full((2, 4), np.nan, "float32")])


LEXICON = ["Ah a", "Oh ü a", "Uh ü"]
SAID = [log_softmax(5 * np.eye(4, dtype="float32")[path]) for path in ([2, 1, 0, 1, 3], [2])]  # "üa a" and "ü"


@pytest.mark.parametrize("name", ["softmax", "layer", "train_step", "probabilities", "eager", "rf.ctc_search"])
def test_the_keys_for_words_reach_each_kind_of_model(name):
    model = load(**MODELS[name], search_lexicon=LEXICON, search_boost={"Oh Ah": 2}, search_word_score=0.5)
    first, second = model.search(data=SAID)
    assert (first[0].text, first[0].labels, second[0].text, len(second)) == ("Oh Ah", [1, 0], "Uh", 3)
    assert second[0].score == pytest.approx(SAID[1][0, 2] + 0.5, abs=1e-5)


def test_a_search_on_numpy():
    time, classes = rf.Dim(5, name="time"), rf.Dim(4, name="classes")
    logits = rf.convert_to_tensor(SAID[0], dims=[time, classes])
    found = rf.ctc_search(logits, in_spatial_dim=time, blank_index=3, beam_size=1, lexicon=LEXICON, vocab=VOCAB)
    assert found.labels.vocab.get_seq_labels(found.labels.raw_tensor[0]) == "Oh Ah"


OWN_OPTIONS = {
    "layer": {"network": {"output": {"class": "ctc_search", "from": "data", "lexicon": LEXICON}}},
    "rf.ctc_search": rf_config(forward=lambda x: own_search(x, lexicon=LEXICON), trains=False),
}


@pytest.mark.parametrize("name", ["softmax", "train_step", "probabilities", *OWN_OPTIONS])
def test_log_probs_and_their_decoder(name):
    model = load(**OWN_OPTIONS.get(name) or MODELS[name] | {"search_lexicon": LEXICON})
    with model._scope.entered():
        graph = ctc_graph(model._runtime)
        inference = Inference(model._runtime, graph, ["log_probs"])
        [(outputs, row)] = run_rows(inference, {"data": [SAID[0] + 3]}, BatchOptions(max_seqs=1))
        decoder = ctc_decoder(model._runtime, graph, as_vocabulary(VOCAB), 4)
    np.testing.assert_allclose(outputs["log_probs"].unpadded(row), SAID[0], atol=1e-5)
    assert graph.ctc_targets["log_probs"] == "classes"
    assert decoder.decode(SAID[:1])[0].words == [("Oh", 0, 2), ("Ah", 3, 4)]


@pytest.mark.parametrize(
    "config",
    [
        {"network": {"output": {"class": "reduce", "mode": "argmax", "axis": "F", "from": "data"}}},
        rf_config(forward=marks(rf.reduce_argmax)),
    ],
)
def test_another_search_does_not_ignore_the_keys(config):
    with pytest.raises(UserError, match="config key 'search_boost'"):
        load(**config, search_boost=["a"]).search(data=SAID)


@pytest.mark.parametrize("format", ["saved_model", "onnx"])
def test_stock_ops_refuse_words(format, tmp_path):
    with pytest.raises(UserError, match="cannot hold a CTC search with 'search_lexicon'"):
        load(**MODELS["softmax"], search_lexicon=LEXICON).export(tmp_path / "out", format=format)
    assert not (tmp_path / "out").exists()


def test_onnx_holds_a_search_of_labels_and_the_frames(tmp_path, monkeypatch):
    with cheap_checks(monkeypatch):
        load(**MODELS["train_step"], beam_size=3).export(
            tmp_path / "out", format="onnx", signatures=["forward", "search"]
        )
    inputs = {"data": LOGITS[0][None], "data_lengths": np.int32([4])}
    [frames] = onnxruntime.InferenceSession(tmp_path / "out/model.onnx").run(["output"], inputs)
    np.testing.assert_allclose(frames[0], log_softmax(LOGITS[0]), atol=1e-5)
    labels, lengths = onnxruntime.InferenceSession(tmp_path / "out/search.onnx").run(
        ["output", "output_lengths"], inputs
    )
    assert tuple(labels[0, 0, : lengths[0, 0]]) == next(iter(label_sequences(log_softmax(LOGITS[0]), 3)))


@pytest.mark.slow
def test_an_export_holds_its_lexicon_and_n_gram(tmp_path, monkeypatch):
    """With KenLM, the export's own check runs too: its fresh process has to find that library."""
    lm = tmp_path / "lm.arpa" if importlib.util.find_spec("kenlm") else None
    if lm:
        returnn_tf.estimate_ngram(["Oh Ah", "Uh"], lm)
    else:
        monkeypatch.setattr("returnn_tf.export.exporter.verify", lambda draft: 0.0)
    model = load(**MODELS["train_step"], search_lexicon=LEXICON, search_lm=lm, beam_size=3)
    wanted = model.search(data=SAID[:1])[0]
    model.export(tmp_path / "out", native_ops=True, signatures=["search"])
    if lm:
        lm.unlink()
    search = tf.saved_model.load(str((tmp_path / "out").rename(tmp_path / "moved"))).signatures["search_text"]
    found = search(data=SAID[0][None], data_lengths=[5])
    assert found["text"][0, 0] == "Oh Ah"
    assert found["scores"].numpy()[0] == pytest.approx([each.score for each in wanted], abs=1e-5)
    assert json.loads((tmp_path / "moved/assets/search_lexicon.vocab.json").read_text()) == {"Ah": 0, "Oh": 1, "Uh": 2}


def test_the_task_writes_text_and_counts_errors(experiment):
    frames = 9 * np.eye(4, dtype="float32")[[1, 1, 3, 1, 0, 2]]
    experiment.write("dev", [{"data": frames, "classes": np.int32([1, 1, 0, 1])}], LETTERS)
    config = f"""
task, search_data, allow_random_model_init, search_output_file, train = "search", "dev", True, "out", None
extern_data = {{"data": {{"dim": 4}}, "classes": {{"dim": 3, "sparse": True}}}}
network = {{"output": {SOFTMAX | CTC}}}
beam_size, overwrite_outputs = 3, True
"""
    assert "error rate 50.00% (1 errors in 2 words)" in experiment.run(config).out
    assert Path("out").read_text("utf-8") == "aa ü\n"
    experiment.run(config + "search_output_file_format = 'py'")
    n_best = ast.literal_eval(Path("out").read_text("utf-8"))["dev-0"]
    assert (len(n_best), n_best[0][1]) == (3, "aa ü")
    experiment.run(config + "search_lexicon = ['aa', 'a']")
    assert Path("out").read_text("utf-8").split() == ["aa"]
    assert "returnn-tf score" in experiment.run(config + f"search_lexicon = {[*LEXICON, 'Aha a a']}").out
    assert Path("out").read_text("utf-8") == "Aha Uh\n"
