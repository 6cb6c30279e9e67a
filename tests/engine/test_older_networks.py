"""Checkpoints of version 0.1, which named the parameters in a `cond` otherwise, and left some layers out."""

import numpy as np

SCOPED = """
branch = {"class": "subnetwork", "from": "data", "subnetwork": {"output": {"class": "linear", "n_out": 3}}}
network["choose"] = {"class": "cond", "from": [], "condition": {"class": "constant", "value": True}}
network["choose"] |= {"true_layer": branch, "false_layer": "data", "name_scope": "old"}
network["output"]["from"] = "choose"
optimizer = {"class": "adam"}
"""
AS_BEFORE = "branch['name_scope'] = '/old'\n"  # gives the names of version 0.1


def test_the_name_scope_of_a_cond_does_not_count_and_older_checkpoints_go_on(experiment):
    experiment.run(SCOPED + AS_BEFORE + "model, num_epochs, learning_rate_file = 'unbroken', 2, None")
    experiment.run(SCOPED + AS_BEFORE)
    experiment.run(SCOPED + "num_epochs = 2")
    wanted = experiment.weights("unbroken.002")
    assert "old/output/W" in wanted
    np.testing.assert_equal(experiment.weights("model.002"), {k.replace("old/", "choose/"): wanted[k] for k in wanted})

    preload = "preload_from_files = {'a': {'filename': 'model.001', 'init_for_train': True, 'ignore_missing': True}}\n"
    experiment.run(SCOPED + preload + "model, learning_rate, learning_rate_file = 'preloaded', 0, None")
    np.testing.assert_equal(
        experiment.weights("preloaded.001")["choose/output/W"], experiment.weights("model.001")["old/output/W"]
    )


def test_two_older_parameters_are_never_taken_for_one(experiment):
    config = SCOPED + "network['first'] = {'class': 'linear', 'n_out': 3, 'name_scope': 'choose/output'}\n"
    config += "branch['from'] = 'first'\n"
    experiment.run(config + AS_BEFORE)
    assert "once more as 'old/output/" in experiment.error(config + "num_epochs = 2")


def test_a_loss_that_a_checkpoint_lacks_is_an_error_until_it_may_start_afresh(experiment):
    config = """
inner = {"output": {"class": "linear", "n_out": 3}}
network["enc"] = {"class": "subnetwork", "from": "data", "subnetwork": inner}
network["output"]["from"] = "enc/output"
"""
    experiment.run(config)
    config += "inner['aux'] = {'class': 'softmax', 'loss': 'ce'}; num_epochs = 2\n"
    experiment.run(config + "task, forward_data, output_file = 'forward', dev, 'out.hdf'")
    assert "'enc/aux/" in experiment.error(config)
    experiment.run(config + "inner['aux']['custom_param_importer'] = 'subset'")
    assert "dev_score_enc/aux" in experiment.scores(2)
