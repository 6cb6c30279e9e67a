"""What an experiment has stored outlasts evaluations, restarts, damage and clean-up, and is never mistaken."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from returnn_tf.base import Config, UserError
from returnn_tf.base.locks import history_locked
from returnn_tf.engine.checkpoints.files import Checkpoint
from returnn_tf.engine.checkpoints.restarts import Abandoned
from returnn_tf.engine.checkpoints.resuming import Start
from returnn_tf.engine.optim.learning_rate import LearningRateControl
from returnn_tf.engine.optim.learning_rate_file import EpochData, History

EVAL = "++task", "eval"


def rates(path="rates"):
    return {epoch: data.learning_rate for epoch, data in History(path).items()}


def test_evaluation_adds_only_what_is_missing_for_the_configured_data(experiment):
    experiment.run()
    before = Path("rates").read_text()
    other_dev = "dev = train; learning_rates = [1, 2, 3]; calculate_exp_loss = True"
    chosen_by_code = "eval_datasets = {'more': config.value('part', 'dev') + '.hdf'}"
    for config, words in [(other_dev, ()), ("", ("++eval", "train.hdf")), (chosen_by_code, ("++part", "train"))]:
        experiment.run(config, *EVAL, *words)
        assert Path("rates").read_text() == before
    trained = experiment.scores(1)
    experiment.run(chosen_by_code, *EVAL, "++load_epoch", "1")
    added = {"more_score": pytest.approx(trained["dev_score"]), "more_error": trained["dev_error"]}
    assert experiment.scores(1) == trained | added


def test_writers_of_the_history_keep_each_others_entries(tmp_path):
    path = tmp_path / "rates"
    training = LearningRateControl(Config({"learning_rate_file": path, "learning_rates": [0.1, 0.2, 0.3]}))
    training.record(1, {"train_score": 3.0})
    evaluation = History(str(path))
    training.record(2, {"train_score": 2.0})
    evaluation[1].scores["test_score"] = 4.0
    evaluation.save()
    path.write_text(path.read_text().replace("{\n", "{\n3: EpochData(learningRate=0.5, error={}),\n", 1))
    training.record(2, {"dev_score": 2.5})
    assert History(str(path)) == training.history
    assert [data.scores for _, data in sorted(training.history.items())] == [
        {"train_score": 3.0, "test_score": 4.0},
        {"train_score": 2.0, "dev_score": 2.5},
        {},
    ]
    assert training.rate(3) == 0.5


def test_a_learning_rate_file_serves_one_model(experiment):
    with history_locked(Path("rates")):
        assert "is training there" in experiment.error()
    experiment.run()
    before = Path("rates").read_text()
    assert "scores of another model" in experiment.error("model = 'other'")
    experiment.run("model = 'other'; start_epoch = 1; learning_rate = 0.5")
    assert Path("rates.abandoned-1").read_text() == before
    assert "scores of another model" in experiment.error("num_epochs = 2")


def test_a_restart_sets_the_later_epochs_aside(experiment):
    experiment.run("learning_rates = [0.1, 0.2, 0.3, 0.4]; num_epochs = 4")
    abandoned = experiment.weights("model.004")
    assert "unknown" in experiment.error("start_epoch = 2; num_epochs = 2; network['output']['class'] = 'sofmax'")
    Checkpoint("model.002").delete()
    assert "'model.004' is further already" in experiment.error("num_epochs = 2")
    assert not list(Path().glob("*abandoned*"))

    Path("rates").write_text(Path("rates").read_text().replace("learningRate=0.3", "learningRate=0.03"))
    experiment.run("start_epoch = 2; num_epochs = 2")
    assert sorted(path.name for path in Path().glob("*.index")) == ["model.001.index", "model.002.index"]
    assert "model.002" in Path("checkpoint").read_text()
    np.testing.assert_equal(experiment.weights("model.abandoned-1/model.004"), abandoned)
    assert rates("rates.abandoned-1")[4] == 0.4
    assert rates() == {1: 0.1, 2: 0.1, 3: 0.03} and not experiment.scores(3)


def test_a_fresh_run_has_the_configs_rates(experiment):
    experiment.run("model = 'net/model'; learning_rates = [0.1, 0.2]")
    shutil.rmtree("net")
    experiment.run("model = 'net/model'; num_epochs = 2")
    assert rates() == {1: 0.05, 2: 0.05}


def test_a_fresh_run_from_a_loaded_model_takes_only_that_models_past(experiment):
    experiment.run("model, learning_rate_file = 'pre/model', None")
    experiment.run("model = 'net/model'")
    os.rename("net", "moved")
    before = Path("rates").read_text()
    fresh = "model, num_epochs, learning_rate = 'net/model', 2, 0.001\n"
    experiment.run(fresh + "load = 'pre/model.001'")
    assert rates() == {1: 0.001, 2: 0.001} and Path("rates.abandoned-1").read_text() == before
    shutil.rmtree("net")
    Path("rates").write_text(before)
    experiment.run(fresh + "load = 'moved/model.001'")
    assert rates() == {1: 0.05, 2: 0.05}


def test_a_restart_does_not_abandon_what_it_starts_from(experiment):
    experiment.run()
    for source in "load = 'model.001'", "preload_from_files = {'a': {'filename': 'model.001', 'init_for_train': True}}":
        assert "load a copy" in experiment.error(f"start_epoch = 1; {source}")
    assert Path("model.001.index").exists()


def test_evaluation_with_a_second_config_adds_nothing(experiment):
    experiment.run("dev = None")
    Path("other.config").write_text("#!rnn.py\ntask, dev = 'eval', train")
    experiment.run("", "other.config")
    assert "dev_score" not in experiment.scores(1)


def trained(rate, source, **meta):
    return EpochData(
        rate, {"train_score": 1.0}, {"effective_learning_rate": rate, "learning_rate_source": source} | meta
    )


@pytest.mark.parametrize(
    ("entries", "first_epoch", "kept"),
    [
        ({1: EpochData(0.1), 2: EpochData(0.2)}, 1, {1: 0.1, 2: 0.2}),
        ({1: trained(0.1, "file"), 2: trained(0.1, "config"), 3: EpochData(0.3)}, 1, {1: 0.1, 3: 0.3}),
        ({1: trained(0.1, "file", checkpoint="model.001")}, 1, None),
        ({1: EpochData(0.1, {"train_score": 1.0}), 2: EpochData(0.2)}, 1, {}),
        ({1: trained(0.1, "config"), 2: trained(0.2, "assumed"), 3: trained(0.2, "config")}, 3, {1: 0.1}),
    ],
    ids=["written ahead", "died before a save", "unclear", "of another program", "from a loaded model"],
)
def test_which_rates_a_run_without_checkpoints_takes(tmp_path, entries, first_epoch, kept):
    history = History(str(tmp_path / "rates"))
    history.update(entries)
    arguments = Config({"model": tmp_path / "model"}), Start(None, first_epoch), history, bool
    if kept is None:
        with pytest.raises(UserError, match="rates set by hand"):
            Abandoned(*arguments)
    else:
        Abandoned(*arguments)
        assert {epoch: data.learning_rate for epoch, data in history.items()} == kept


def test_a_damaged_optimizer_file_costs_no_parameters(experiment):
    experiment.run("adam = True")
    before = experiment.weights("model.001")
    os.truncate("model.001.optimizer.npz", 100)
    _, out, err = experiment.run("adam = True; num_epochs = 2")
    assert "optimizer starts afresh" in err and "loading model.001" in out and "epoch 1 train" not in out
    np.testing.assert_equal(experiment.weights("model.001"), before)


def test_cleanup_spares_what_the_config_loads(experiment):
    os.symlink("model.002.index", "best.index")
    experiment.run("""
num_epochs, dev, load_epoch = 7, None, None
cleanup_old_models = {"keep": [], "keep_best_n": 0, "keep_last_n": 1}
preload_from_files = {"a": {"filename": "./model.001"}, "b": {"filename": "best"}}
def get_network(epoch, **_):
    inner = {"output": {"class": "linear", "from": "data", "n_out": 4}}
    old = {"filename": "model.003", "params_prefix": "late/"}
    late = {"class": "subnetwork", "from": "data", "subnetwork": inner, "is_output_layer": True}
    late["load_on" + "_init"] = old  # The config's text does not show it, as with an imported function.
    return network | ({"late": late} if epoch == 7 else {})
""")
    assert sorted(path.name[6:9] for path in Path().glob("model.*.index")) == ["001", "002", "003", "007"]


@pytest.mark.parametrize(
    ("how", "variable"), [("task = 'Train'", "Train"), ("task = config.value('task', 'TRAIN')", "train")]
)
def test_the_task_counts_in_any_letter_case(tmp_path, how, variable):
    (tmp_path / "config").write_text(f"{how}\nseen = [task, config.value('task')]")
    assert Config.from_files([tmp_path / "config"]).list("seen") == [variable, "train"]
    assert Config.from_files([tmp_path / "config"], {"task": "Search"}).value("task") == "search"
    assert Config({"task": "Eval"}).value("task") == "eval"
