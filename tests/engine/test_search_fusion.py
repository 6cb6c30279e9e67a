"""Transducers, joint CTC and attention, and neural language models, from a config. Wide beams find all texts."""

import functools
from pathlib import Path

import numpy as np
import pytest
from fusion_models import (
    DECODER,
    LM,
    LOGITS,
    PREDICTION,
    WORDS,
    attention_model,
    ctc_model,
    ctc_texts,
    language_model,
    next_log_probs,
    text_log_prob,
    transducer_log_probs,
    transducer_model,
)
from path_sums import log_softmax
from rasr_models import cheap_checks
from transducer_paths import all_hypotheses

import returnn_tf
from returnn_tf.base import UserError

KINDS = ["dict", "rf"]
FUSED = {"search_neural_lm_scale": 0.4, "search_label_bonus": 0.2}


@pytest.fixture(autouse=True)
def cheap(monkeypatch):
    with cheap_checks(monkeypatch):
        yield


def assert_finds(model, scores_of):
    """`scores_of(logits)` gives the score of each text."""
    for n_best, logits in zip(model.search(data=LOGITS), LOGITS, strict=True):
        wanted = sorted(scores_of(logits).items(), key=lambda item: -item[1])
        assert [tuple(each.labels) for each in n_best] == [labels for labels, _ in wanted]
        assert [each.score for each in n_best] == pytest.approx([score for _, score in wanted], abs=1e-4)
        assert all(each.text == " ".join(WORDS[label] for label in each.labels) for each in n_best)


def fused(labels):
    return 0.4 * text_log_prob(LM, labels) + 0.2 * len(labels)


@pytest.mark.parametrize("kind", KINDS)
def test_ctc_with_a_language_model(kind, tmp_path):
    model = returnn_tf.load(ctc_model(kind), search_neural_lm=language_model(kind, tmp_path), beam_size=20, **FUSED)
    assert_finds(model, lambda logits: {text: score + fused(text) for text, score in ctc_texts(logits).items()})


@pytest.mark.parametrize("kind", KINDS)
def test_attention_with_ctc_and_a_language_model(kind, tmp_path):
    def scores_of(logits):
        texts = ctc_texts(logits).items()
        return {text: 0.6 * score + 0.4 * text_log_prob(DECODER, text) + fused(text) for text, score in texts}

    lm = language_model(kind, tmp_path)
    assert_finds(returnn_tf.load(attention_model(kind), search_neural_lm=lm, search_ctc_weight=0.6, **FUSED), scores_of)


@pytest.mark.parametrize("kind", KINDS)
def test_transducer_with_a_language_model_in_place_of_its_own(kind, tmp_path):
    def extra(labels):
        total = 0.4 * next_log_probs(LM, labels)[0] if labels[-1:] != (0,) else 0
        for index, label in enumerate(labels):
            internal = log_softmax(np.float64(PREDICTION[[3, *labels[:index]]].sum(0)[:3]))[label]
            total += 0.4 * next_log_probs(LM, labels[:index])[label] - 0.1 * internal + 0.2
        return total

    def scores_of(logits):
        found = all_hypotheses(functools.partial(transducer_log_probs, logits), len(logits), 3, 1, True, extra)
        return {each.labels: each.score for each in found}

    keys = {"search_neural_lm": language_model(kind, tmp_path), "search_internal_lm_scale": 0.1, **FUSED}
    assert_finds(returnn_tf.load(transducer_model(kind), beam_size=45, **keys), scores_of)


def test_the_loss_of_the_layer_transducer_sums_over_all_paths():
    logits, targets = [LOGITS[0], LOGITS[2]], [(2,), (1, 1)]
    model = returnn_tf.load(transducer_model("dict", monotonic=False))
    for loss, x, labels in zip(
        model.forward(data=logits, classes=list(map(list, targets))), logits, targets, strict=True
    ):
        found = all_hypotheses(functools.partial(transducer_log_probs, x), len(x), 3, 2)
        assert -loss == pytest.approx({each.labels: each.score for each in found}[labels], abs=1e-4)


def test_the_task_writes_a_transducer_s_best_text(experiment):
    frames = 30 * np.eye(4, dtype="float32")[[1, 3, 2]]
    experiment.write("dev", [{"data": frames, "classes": np.int32([1, 1])}], WORDS)
    config = """
from fusion_models import transducer_model
globals().update(transducer_model("dict"))
task, search_data, search_output_file, train = "search", "dev", "out", None
"""
    assert "error rate 50.00% (1 errors in 2 labels)" in experiment.run(config).out
    assert Path("out").read_text("utf-8") == "a b\n"


@pytest.mark.parametrize(
    ("config", "lm", "keys", "message"),
    [
        (ctc_model("dict"), ("dict", ["</s>", "b", "a"]), {}, "language model: the id 1 is 'a' and 'b'"),
        (transducer_model("rf"), ("rf", [*WORDS, "c"]), {}, "has 4 labels, but the model that it is fused with has 3"),
        (transducer_model("rf"), ("dict", WORDS), {}, "it is a layer dict, which cannot be fused with an rf model"),
        (transducer_model("rf"), None, {"search_ctc_weight": 0.5}, "the model's search does not use it"),
        (attention_model("dict"), None, {"search_internal_lm_scale": 0.5}, "an attention decoder does not use it"),
        (attention_model("dict"), None, {"search_ctc_weight": 2}, "it is from 0 to 1, not 2"),
        (ctc_model("dict"), None, {"search_label_bonus": 1}, "CTC takes it only with 'search_neural_lm'"),
        (transducer_model("dict", joint={"output": {"class": "linear", "n_out": 3}}), None, {}, "logits for 4 classes"),
    ],
)
def test_errors(config, lm, keys, message, tmp_path):
    given = lm and language_model(lm[0], tmp_path, lm[1])
    with pytest.raises(UserError, match=message):
        returnn_tf.load(config, search_neural_lm=given, **keys).search(data=LOGITS)


@pytest.mark.slow
def test_an_onnx_file_holds_the_whole_search(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model = returnn_tf.load(transducer_model("dict"), search_neural_lm=language_model("dict", tmp_path))
    model.export(tmp_path / "out", format="onnx")
    session = onnxruntime.InferenceSession(tmp_path / "out/model.onnx")
    inputs = {"data": LOGITS[0][None], "data_lengths": np.int32([3])}
    labels, lengths, scores = session.run(["output", "output_lengths", "scores"], inputs)
    best = model.search(data=LOGITS[:1])[0][0]
    assert (labels[0, 0, : lengths[0, 0]].tolist(), scores[0, 0]) == (best.labels, pytest.approx(best.score, abs=1e-4))
