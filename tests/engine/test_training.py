from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

RECURRENT = "network['output']['from'] = 'r'; network['r'] = {'class': 'rec', 'unit': 'nativelstm2', 'n_out': 2}\n"


def epochs_saved():
    return sorted(int(path.suffixes[0][1:]) for path in Path().glob("model.???.index"))


def cross_entropy(posteriors, labels):
    return -np.log(posteriors[range(len(labels)), labels]).mean()


def test_one_step_and_its_scores_by_hand(experiment):
    out = experiment.run("save_epoch1_initial_model = True").out
    x, y = experiment.joined("train", "data"), experiment.joined("train", "classes")
    posteriors = experiment.posteriors("model.000", x)
    before, after = experiment.weights("model.000"), experiment.weights("model.001")
    gradient = x.T @ (posteriors - np.eye(4)[y])
    np.testing.assert_allclose(after["output/W"], before["output/W"] - 0.05 * gradient, atol=1e-5)
    assert (before["global_step"], after["global_step"]) == (0, 1)
    dev = experiment.posteriors("model.001", experiment.joined("dev", "data")), experiment.joined("dev", "classes")
    expected = {
        "train_score": cross_entropy(posteriors, y),
        "train_error": np.mean(posteriors.argmax(1) != y),
        "dev_score": cross_entropy(*dev),
        "dev_error": np.mean(dev[0].argmax(1) != dev[1]),
    }
    assert experiment.scores(1) == pytest.approx(expected, rel=1e-5)
    assert f"dev_score {expected['dev_score']:.4f}" in out
    assert "5 sequences in 1 batch" in out


def test_the_seed_offset_reaches_the_datasets(experiment):
    config = "batching = 'random'; batch_size = 7; start_epoch = 1\n"
    for model, setting in enumerate(["", "dataset_random_seed_offset = 3", "train['random_seed_offset'] = 3"]):
        experiment.run(config + setting, "++model", f"m{model}")
    plain, by_config, by_dataset = (experiment.weights(f"m{model}.001")["output/W"].tolist() for model in range(3))
    assert plain != by_config == by_dataset


def test_a_missed_evaluation_is_made_up_for(experiment):
    experiment.run("dev = None")
    assert "nothing to train" in experiment.run().out
    assert set(experiment.scores(1)) == {"train_score", "train_error", "dev_score", "dev_error"}


def test_names_of_several_scores(experiment):
    experiment.run("""
network["aux"] = {"class": "linear", "activation": "sigmoid", "from": "data", "n_out": 1, "loss": "as_is"}
eval_datasets = {"again": dev}
calculate_exp_loss = True
""")
    scores = experiment.scores(1)
    ends = ["error", "score_aux", "score_aux:exp", "score_output", "score_output:exp"]
    assert sorted(scores) == [f"{name}_{end}" for name in ("again", "dev", "train") for end in ends]
    assert scores["dev_score_output:exp"] == pytest.approx(np.exp(scores["again_score_output"]))


def test_save_interval_and_cleanup(experiment):
    experiment.run("num_epochs = 5; save_interval = 2")
    assert epochs_saved() == [2, 4, 5]
    experiment.run("num_epochs = 6; cleanup_old_models = {'keep': [2], 'keep_best_n': 0, 'keep_last_n': 1}")
    assert epochs_saved() == [2, 6]
    assert not list(Path().glob("model.004*"))


def test_load_with_start_epoch_1_begins_a_new_run(experiment):
    experiment.run("num_epochs = 2")
    experiment.run("load = 'model.002'; start_epoch = 1; model = 'new'; learning_rate_file = None; learning_rate = 0")
    np.testing.assert_equal(experiment.weights("new.001")["output/W"], experiment.weights("model.002")["output/W"])
    assert "no checkpoint of epoch 4" in experiment.error("start_epoch = 5")


def test_a_nan_loss_names_the_loss_and_the_batch(experiment):
    sequences = list(experiment.data["train"].values())
    sequences[2]["data"][0, 0] = np.nan
    experiment.write("train", sequences)
    message = experiment.error(RECURRENT + "max_seqs = 2")
    assert "the batch of 'train-2', 'train-3'" in message
    assert "the loss of layer 'output' is nan in step 2" in message
    assert "holds NaN" in experiment.error(RECURRENT + "stop_on_nonfinite_train_score = False")
    assert epochs_saved() == []


def test_an_error_of_an_op_is_short_and_names_the_batch(experiment):
    experiment.write("train", [{"data": np.zeros((3, 3), "float32"), "classes": np.int32([1, 2])}])
    message = experiment.error(RECURRENT)
    assert "the batch of 'train-0'" in message
    assert "lengths" in message
    assert "File " not in message


def test_dev_data_that_does_not_fit_shows_before_training(experiment):
    experiment.write("dev", [{"data": np.zeros((2, 3), "float32")}])
    assert "dataset 'dev'" in experiment.error()
    assert epochs_saved() == []


def test_unalignable_sequences_are_counted(experiment):
    features = np.zeros((2, 3), "float32")
    experiment.write("train", [{"data": features, "classes": np.int32(y)} for y in ([1], [1, 2, 3], [1, 1])])
    assert "unalignable sequences in 'output': 2" in experiment.run("network['output']['loss'] = 'ctc'").out


def test_an_epoch_whose_sequences_are_all_dropped_is_an_error(experiment):
    message = experiment.error("network['output']['loss'] = 'ctc'; max_seq_length = 1")
    assert "dataset 'train'" in message
    assert "max_seq_length" in message


def test_later_epochs_trace_nothing(experiment, monkeypatch):
    graphs, make_graph = [], tf.Graph.__init__
    monkeypatch.setattr(tf.Graph, "__init__", lambda graph: graphs.append(epochs_saved()) or make_graph(graph))
    experiment.run(RECURRENT + "num_epochs = 3; max_seqs = 2; accum_grad_multiple_step = 2; batching = 'random'")
    assert graphs[-1] in ([], [1])


def test_layers_that_training_builds_for_search_too(experiment):
    config = """
unit = {
    "probs": {"class": "softmax", "from": "data:source", "target": "classes", "loss": "ce"},
    "output": {"class": "choice", "from": "probs", "target": "classes", "beam_size": 2, "initial_output": 0},
}
network = {"output": {"class": "rec", "from": "data", "unit": unit, "target": "classes"}}
risk = {"class": "copy", "target": "classes", "loss": "expected_loss"}
risk["loss_opts"] = {"loss": {"class": "edit_distance"}, "loss_kind": "error"}
"""
    experiment.run(config + "network['risk'] = risk | {'from': 'extra.search:output'}; model = 'named'")
    experiment.run(
        config
        + """
network |= {"between": {"class": "copy", "from": "output"}, "risk": risk | {"from": "between", "only_on_search": True}}
search_train_network_layers, learning_rate_file = ["output", "risk"], "listed"
"""
    )
    assert experiment.scores(1, "listed")["dev_score_risk"] == experiment.scores(1)["dev_score_risk"]
    np.testing.assert_equal(experiment.weights("model.001"), experiment.weights("named.001"))
