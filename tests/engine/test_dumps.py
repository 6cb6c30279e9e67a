"""The `hdf_dump` layer, through the command line."""

from pathlib import Path

import numpy as np

from returnn_tf.datasets import init_dataset

DUMP = """
network["mean"] = {"class": "reduce", "from": "data", "mode": "mean", "axes": "TF"}
network["best"] = {"class": "reduce", "from": "data", "mode": "argmax", "axis": "F"}
network["dump"] = {"class": "hdf_dump", "from": "data", "filename": "seen.hdf", "is_output_layer": True}
network["dump"]["extra"] = {"mean": "mean", "best": "best"}
"""
FORWARD = "task = 'forward'; forward_data = 'dev'; allow_random_model_init = True; forward_override_hdf_output = True\n"


def read(path):
    dataset = init_dataset({"class": "HDFDataset", "files": [path]})
    dataset.init_seq_order(1)
    dataset.load_seqs(0, dataset.num_seqs)
    return [
        (dataset.get_tag(n), {key: dataset.get_data(n, key) for key in dataset.get_data_keys()})
        for n in range(dataset.num_seqs)
    ]


def test_one_file_gets_all_passes(experiment):
    experiment.run(DUMP)
    given, found = experiment.data["train"] | experiment.data["dev"], read("seen.hdf")
    assert sorted(tag for tag, _ in found) == sorted(given)
    for tag, arrays in found:
        x = given[tag]["data"]
        np.testing.assert_array_equal(arrays["data"], x)
        np.testing.assert_array_equal(arrays["best"], x.argmax(1))
        np.testing.assert_allclose(arrays["mean"], [x.mean()], atol=1e-6)


def test_a_file_for_each_pass(experiment):
    experiment.run(DUMP + "network['dump'] |= {'filename': '{dataset_name}.{epoch}.hdf', 'dump_per_run': True}")
    assert (len(read("train.1.hdf")), len(read("dev.1.hdf"))) == (5, 3)


def test_forwarding_extends_a_file_only_if_told_to(experiment):
    experiment.run(DUMP + FORWARD)
    before = Path("seen.hdf").read_bytes()
    assert "'seen.hdf':\n  it exists already" in experiment.attempt(DUMP + FORWARD).err
    assert Path("seen.hdf").read_bytes() == before
    experiment.run(DUMP + FORWARD + "network['dump']['extend_existing_file'] = True")
    assert sorted(tag for tag, _ in read("seen.hdf")) == sorted([*experiment.data["dev"]] * 2)


def test_a_resumed_training_extends_the_file(experiment):
    experiment.run(DUMP)
    experiment.run(DUMP + "num_epochs = 2")
    assert sorted(tag for tag, _ in read("seen.hdf")) == sorted(
        [*experiment.data["train"], *experiment.data["dev"]] * 2
    )
