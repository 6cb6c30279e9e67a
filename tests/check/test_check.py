"""Each check finds a fault that a model really has, and nothing where it has none."""

import json

import numpy as np
import pytest

DECODER = """
unit = {
    "embed": {"class": "linear", "from": "prev:output", "n_out": 3},
    "att": {"class": "self_attention", "from": "embed", "num_heads": 1, "total_key_dim": 2, "n_out": 2,
            "attention_left_only": True},
    "probs": {"class": "softmax", "from": ["att", "base:mean"], "target": "classes", "loss": "ce"},
    "output": {"class": "choice", "from": "probs", "target": "classes", "beam_size": 2, "initial_output": 0},
}
network = {
    "mean": {"class": "reduce", "mode": "mean", "axes": "T", "from": "data"},
    "output": {"class": "rec", "from": [], "unit": unit, "target": "classes", "max_seq_len": 4},
}
"""
ONLY_IN_SEARCH = """
unit["bias"] = {"class": "eval", "from": "probs", "eval": "source(0) * tf.nn.softmax(source(0)[:, ::-1])"}
unit["output"]["from"] = "bias"
"""
CONV = """
network["output"]["from"] = "conv"
network["linear"] = {"class": "linear", "from": "data", "n_out": 3, "bias_init": 1}
network["conv"] = {"class": "conv", "from": "linear", "n_out": 3, "filter_size": (3,), "padding": "same"}
"""
CTC = """
network["output"] |= {"loss": "ctc", "from": "pool"}
network["pool"] = {"class": "pool", "from": "data", "mode": "max", "pool_size": (3,), "padding": "same"}
"""


def hidden(code):
    return f"""
network["output"]["from"] = "code"
network["linear"] = {{"class": "linear", "from": "data", "n_out": 3}}
network["code"] = {{"class": "eval", "from": "linear", "eval": {code!r}}}
"""


def check(experiment, config, *words):
    status, out, err = experiment.attempt(config, "--json", *words, command=["check"])
    assert out, err
    report = json.loads(out)
    assert report["exit_status"] == status
    return status, report["checks"]


def findings(checks):
    return {name: each["layer"] for name, each in checks.items() if each["status"] in ("finding", "failed")}


@pytest.mark.parametrize(
    ("config", "passed"),
    [
        (DECODER, ["data", "gradients", "alone = batched", "in loop = moved out", "search = forced"]),
        (DECODER + ONLY_IN_SEARCH, ["search = forced"]),
        (CTC + "train = None", ["gradients", "alone = batched"]),
        (CTC + "train = None; network['output']['loss'] = 'ce'", ["gradients"]),
        (CONV + "pretrain = 'default'; num_epochs = 2", ["pretraining", "alone = batched"]),
    ],
    ids=["decoder", "code for one step", "random CTC", "random pooled frames", "masked"],
)
def test_sound_models(experiment, config, passed):
    status, checks = check(experiment, config)
    assert status == 0, checks
    assert {checks[name]["status"] for name in passed} == {"ok"}


@pytest.mark.parametrize(
    ("config", "expected", "words"),
    [
        ("extern_data['classes']['dim'] = 2", {"data": None}, "train-0"),
        (CONV + "max_seq_length = 5", {"filters": None}, "2 of 5 sequences"),
        (CTC, {"CTC alignment": "output", "gradients": None}, "5 of 5 sequences"),
        (hidden("tf.math.log(source(0))"), {"training step": "code"}, "nan"),
        (hidden("tf.sqrt(0 * source(0))"), {"gradients": "linear"}, "not finite"),
        (hidden("tf.stop_gradient(source(0))"), {"gradients": "linear"}, "'linear/W'"),
        (CONV + "mask_padding = False", {"alone = batched": "conv"}, "Remove mask_padding = False"),
        (
            hidden("source(0) - tf.reduce_min(source(0), 1, True)") + "network['linear']['class'] = 'rec'",
            {"alone = batched": "code"},
            "padded frames",
        ),
        (
            DECODER + "unit['att']['attention_left_only'] = False",
            {"in loop = moved out": None, "search = forced": None},
            "attention_left_only",
        ),
        (
            DECODER + "unit['att'] = {'class': 'eval', 'from': 'embed', 'eval': 'tf.cumsum(source(0), -2)'}",
            {"in loop = moved out": "output/att", "search = forced": "output/att"},
            "step by step",
        ),
        (
            DECODER
            + "unit['att'] = {'class': 'eval', 'from': 'embed', 'eval': 'source(0) * (1 + self.node.mode.search)'}",
            {"search = forced": "output/att"},
            "in a search",
        ),
        (
            DECODER + ONLY_IN_SEARCH + "unit['bias']['eval'] += ' * (1 + self.node.mode.search)'",
            {"search = forced": "output/bias"},
            "in a search",
        ),
    ],
    ids=["data", "filter", "CTC", "NaN", "NaN gradient", "stop", "conv", "eval", "ahead", "axes", "search", "bias"],
)
def test_planted_faults(experiment, config, expected, words):
    status, checks = check(experiment, config)
    assert (status, findings(checks)) == (1, expected), checks
    assert words in json.dumps(checks)


def test_a_stage_that_does_not_build(experiment):
    config = "get_network = lambda epoch: {'output': network['output'] | {'from': 'x' if epoch == 2 else 'data'}}\n"
    status, checks = check(experiment, config + "num_epochs = 3")
    assert (status, list(findings(checks))) == (2, ["pretraining"])
    assert "the network of epoch 2" in checks["pretraining"]["detail"]


def test_a_step_that_fails_and_the_table(experiment):
    experiment.write("train", [{"data": np.ones((3, 3), "float32"), "classes": np.int32([1, 2])}])
    status, out, _ = experiment.attempt(CONV, command=["check"])
    assert status == 2
    assert "training step        FAILED   in op " in out


def test_with_a_checkpoint_and_an_export(experiment):
    experiment.run()
    status, out, _ = experiment.attempt("", "--export", command=["check"])
    assert status == 0
    assert "checked with the checkpoint 'model.001', on real sequences" in out
    assert "exported = trained   ok" in out
    config = hidden("tf.ensure_shape(tf.numpy_function(abs, [source(0)], 'float32'), [None, None, 3]) + source(0)")
    assert list(findings(check(experiment, config + "model = None", "--export")[1])) == ["exported = trained"]


FORWARD_ONLY = """
import returnn.frontend as rf
network = None
get_model = lambda **_: rf.Module()
def forward_step(*, extern_data, **_):
    x = extern_data["data"]
    rf.reduce_sum(x, axis=x.dims[1], use_mask=config.bool("masks", True)).mark_as_default_output()
"""


def test_a_model_that_cannot_be_trained(experiment):
    status, checks = check(experiment, FORWARD_ONLY)
    assert (status, checks["alone = batched"]["status"]) == (0, "ok")
    assert checks["gradients"]["detail"] == "there is no train_step"
    assert list(findings(check(experiment, FORWARD_ONLY, "++masks", "False")[1])) == ["alone = batched"]
    compiled = experiment.attempt(FORWARD_ONLY, "--net-dict", command=["summary"]).out
    assert check(experiment, compiled) == (status, checks)


RF_SEARCH = """
import returnn.frontend as rf
network, labels = None, rf.Dim(4, name="labels")
def get_model(**_):
    model = rf.Module()
    model.table = rf.Parameter([rf.Dim(4, name="last"), labels], initial=rf.init.Glorot())
    return model
def forward_step(*, model, extern_data, **_):
    def step(label, total):
        total = total + rf.gather(model.table, indices=rf.set_sparse_dim(label, model.table.dims[0]))
        if config.bool("mixes", False):
            total = total + rf.reduce_mean(total, axis=label.remaining_dims(rf.batch_dim))
        return rf.log_softmax(total - rf.where(rf.range_over_dim(labels) == 0, 9.0, 0.0), axis=labels), total
    x = extern_data["data"]
    start = rf.combine_bc(rf.reduce_mean(x, axis=x.dims[1:]), "*", rf.cast(rf.range_over_dim(labels), "float32"))
    found = rf.beam_search(
        step, initial_state=start, batch_dims=[rf.batch_dim], vocab_dim=labels, beam_size=3, bos_label=1, eos_label=0,
        max_seq_len=4,
    )
    found.labels.mark_as_default_output()
    found.scores.mark_as_output("scores")
"""


def test_an_rf_search_that_mixes_its_hypotheses(experiment):
    status, checks = check(experiment, RF_SEARCH)
    assert (status, checks["search = forced"]["detail"]) == (0, "along 3 hypotheses of up to 4 labels"), checks
    assert list(findings(check(experiment, RF_SEARCH, "++mixes", "True")[1])) == ["search = forced"]
    dumped = experiment.attempt(RF_SEARCH, "--net-dict", command=["summary"]).out
    assert "cannot run step by step" in check(experiment, dumped)[1]["search = forced"]["detail"]
